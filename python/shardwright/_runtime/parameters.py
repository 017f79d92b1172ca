"""Where the generated code takes a parameter's shard, and hands back its gradient."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright._runtime.accumulation import WorkingCopy


@torch.library.custom_op("shardwright::own_copy", mutates_args=())
def _own_copy(x: Tensor, number: int) -> Tensor:
    """A copy that a compiler cannot merge with one of another `number`."""
    return x.clone(memory_format=torch.contiguous_format)


_own_copy.register_fake(lambda x, number: x.new_empty(x.shape))


class _GradientBuffer:
    """For a parameter's first gradient, so that a step takes the plan's memory whether or not the
    loop accumulates gradients."""

    def __init__(self, shard: Tensor) -> None:
        self.tensor: Tensor | None = torch.empty_like(shard)


_buffers: weakref.WeakValueDictionary[int, _GradientBuffer] = (
    weakref.WeakValueDictionary()
)  # By parameter.


class _Shard(torch.autograd.Function):
    """to_local() would give an uneven shard's gradient other strides than the parameter's, which
    autograd mends by gathering it whole."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor, number: int, needs_buffer: bool) -> Tensor:
        ctx.parameter, ctx.number, ctx.buffer = parameter, number, None
        shard = parameter.to_local().detach()
        if needs_buffer and type(shard) is Tensor and parameter.grad is None:
            ctx.buffer = _buffers.get(id(parameter))
            if ctx.buffer is None or ctx.buffer.tensor is None:
                ctx.buffer = _buffers[id(parameter)] = _GradientBuffer(shard)
        return shard

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[DTensor, None, None]:
        like: DTensor = ctx.parameter
        # Two parameters can get one tensor as their gradient. Unless it is only added, copy it.
        if ctx.buffer is not None and ctx.buffer.tensor is not None:
            gradient, ctx.buffer.tensor = ctx.buffer.tensor.copy_(gradient), None
        elif type(gradient) is not Tensor or like.grad is None:
            gradient = _own_copy(gradient, ctx.number)
        sizes: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
        return DTensor.from_local(gradient, like.device_mesh, like.placements, **sizes), None, None


def local(x: Tensor | WorkingCopy, *, number: int) -> Tensor:
    """`number` differs for each parameter. Any other tensor is returned as it is."""
    if isinstance(x, WorkingCopy):
        # Through a view, so that gradients arrive in one order whatever kernel a rank has run.
        return x.leaf().view_as(x.leaf())
    if not isinstance(x, DTensor):
        return x
    shard: Tensor = _Shard.apply(x, number, x.requires_grad and torch.is_grad_enabled())
    return shard


def detached(x: Tensor | WorkingCopy) -> Tensor:
    if isinstance(x, WorkingCopy):
        return x.leaf().detach()
    return (x.to_local() if isinstance(x, DTensor) else x).detach()
