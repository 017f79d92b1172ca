"""Where the generated code takes a parameter's shard, and hands back its gradient."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright._runtime.accumulation import WorkingCopy
from shardwright._spmd import dtensors
from shardwright._spmd.hosted import Hosted

# Gives a gradient that has come by another way than autograd's.
Incoming = Callable[[], Tensor | None]


@torch.library.custom_op("shardwright::own_copy", mutates_args=())
def _own_copy(x: Tensor, number: int) -> Tensor:
    """A copy that a compiler cannot merge with one of another `number`."""
    return x.clone(memory_format=torch.contiguous_format)


_own_copy.register_fake(lambda x, number: x.new_empty(x.shape))


class _GradientBuffer:
    """For a parameter's first gradient, so that a step takes the plan's memory whether or not the
    loop accumulates gradients."""

    def __init__(self, shard: Tensor) -> None:
        self.tensor: Tensor | None
        self.tensor = torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)


_buffers: weakref.WeakValueDictionary[int, _GradientBuffer] = (
    weakref.WeakValueDictionary()
)  # By parameter.


def _has_no_gradient(parameter: Tensor) -> bool:
    """An offloaded parameter's working weights are no leaf."""
    return not parameter.is_leaf or parameter.grad is None


class _Shard(torch.autograd.Function):
    """to_local() would give an uneven shard's gradient other strides than the parameter's, which
    autograd mends by gathering it whole."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor, number: int, incoming: Incoming | None) -> Tensor:
        ctx.parameter, ctx.number, ctx.buffer, ctx.incoming = parameter, number, None, incoming
        ctx.set_materialize_grads(incoming is None)
        shard = detached(parameter)
        if type(shard) in (Tensor, Hosted) and _has_no_gradient(parameter):
            ctx.buffer = _buffers.get(id(parameter))
            if ctx.buffer is None or ctx.buffer.tensor is None:
                ctx.buffer = _buffers[id(parameter)] = _GradientBuffer(shard)
        return shard

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[DTensor | None, None, None]:
        like: DTensor = ctx.parameter
        gradient = ctx.incoming() if ctx.incoming else gradient
        if gradient is None:
            return None, None, None
        # Two parameters can get one tensor as their gradient. Unless it is only added, copy it.
        if ctx.buffer is not None and ctx.buffer.tensor is not None:
            gradient, ctx.buffer.tensor = ctx.buffer.tensor.copy_(gradient), None
        elif type(gradient) is not Tensor or _has_no_gradient(like):
            gradient = _own_copy(gradient, ctx.number)
        if type(gradient) is Tensor:
            return dtensors.with_local(like, gradient), None, None
        sizes: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
        traced = DTensor.from_local(gradient, like.device_mesh, like.placements, **sizes)
        return traced, None, None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, incoming: Incoming) -> Tensor:
        ctx.incoming = incoming
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, absent: None) -> tuple[Tensor | None, None]:
        return ctx.incoming(), None


def local(x: Tensor | WorkingCopy, *, number: int, incoming: Incoming | None = None) -> Tensor:
    """`number` differs for each parameter. Any other tensor is returned as it is, unless its
    gradient is `incoming`."""
    shard: Tensor = x.leaf() if isinstance(x, WorkingCopy) else x
    if isinstance(x, WorkingCopy) and not incoming:
        # Through a view, so that gradients arrive in one order whatever kernel a rank has run.
        shard = shard.view_as(shard)
    elif not isinstance(shard, DTensor):
        shard = _Receive.apply(shard, incoming) if incoming else shard
    elif shard.requires_grad and torch.is_grad_enabled():
        shard = _Shard.apply(shard, number, incoming)
    else:
        shard = detached(shard)
    return shard


def detached(x: Tensor | WorkingCopy) -> Tensor:
    if isinstance(x, WorkingCopy):
        return x.leaf().detach()
    if isinstance(x, DTensor):  # to_local() is slow, but a compiler must see it.
        x = x._local_tensor if type(x._local_tensor) in (Tensor, Hosted) else x.to_local()
    return x.detach()
