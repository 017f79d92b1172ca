"""Kernels that run an ATen operator on the shards as it is, or with local sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from shardwright._runtime import randomness
from shardwright._runtime.op_context import Kernel, Site
from shardwright._spmd.layout import Shape

aten = torch.ops.aten


@dataclass(frozen=True)
class Slot:
    """Stands for an operator's input among the arguments of a call."""

    index: int


def fill_slots(arguments: Any, inputs: Sequence[Any], device: torch.device) -> Any:
    def fill(leaf: Any) -> Any:
        if isinstance(leaf, Slot):
            return inputs[leaf.index]
        return device if isinstance(leaf, torch.device) else leaf

    return pytree.tree_map(fill, arguments)


def literal(target: Callable[..., Any], *args: Any, **kwargs: Any) -> Kernel:
    def kernel(site: Site, *inputs: fx.Node) -> fx.Node:
        own_args, own_kwargs = fill_slots((args, kwargs), inputs, site.rank.device)
        return site.call(target, *own_args, **own_kwargs)

    return kernel


def _call_seeded(
    seed: Tensor,
    *inputs: Tensor,
    target: Callable[..., Any],
    arguments: tuple[Sequence[Any], Mapping[str, Any]],
    stream: int,
    device: torch.device,
) -> Any:
    args, kwargs = fill_slots(arguments, inputs, device)
    if type(seed) is not Tensor:
        raise RuntimeError(f"torch.compile cannot keep the ranks' random {target} alike")
    with randomness.seeded(int(seed), stream, device):
        return target(*args, **kwargs)


def _call(*inputs: Tensor, target: Callable[..., Any], arguments: Any, device: torch.device) -> Any:
    args, kwargs = fill_slots(arguments, inputs, device)
    return target(*args, **kwargs)


def foreign(target: Callable[..., Any], arguments: Any, random: bool) -> Kernel:
    """Calls what we do not know. It may draw random numbers whether or not it says so."""

    def call_foreign(seed: Tensor, *inputs: Tensor, stream: int, **fixed: Any) -> Any:
        if random or type(seed) is Tensor:
            return _call_seeded(seed, *inputs, stream=stream, **fixed)
        return _call(*inputs, **fixed)

    def kernel(site: Site, *inputs: fx.Node) -> fx.Node:
        fixed = {"target": target, "arguments": arguments, "device": site.rank.device}
        return site.call(call_foreign, site.writer.seed, *inputs, stream=site.stream(), **fixed)

    return kernel


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        results: Sequence[tuple[Shape, torch.dtype]],
        device: torch.device,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.inputs = [(x.shape, x.dtype) for x in inputs]
        ctx.device = device
        return tuple(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        zeros = [
            torch.zeros(shape, dtype=dtype, device=ctx.device) if needed else None
            for (shape, dtype), needed in zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *zeros


def _no_work(*inputs: Tensor, results: Sequence[Any], device: torch.device) -> Any:
    zeros = _Zeros.apply(results, device, *inputs)
    return zeros[0] if len(results) == 1 else zeros


def unless_empty(kernel: Kernel) -> Kernel:
    """Many kernels fail on an empty shard. Its gradients must still flow, to join collectives."""

    def guarded(site: Site, *inputs: fx.Node) -> fx.Node:
        if not site.empty:
            return kernel(site, *inputs)
        results = list(zip(map(site.local_shape, site.outputs), site.output_dtypes, strict=True))
        return site.call(_no_work, *inputs, results=results, device=site.rank.device)

    return guarded


def reshape(site: Site, x: fx.Node) -> fx.Node:
    return site.call(aten.reshape.default, x, list(site.result_shape))


def expand(site: Site, x: fx.Node) -> fx.Node:
    return site.call(aten.expand.default, x, list(site.result_shape))


def tile(site: Site, x: fx.Node) -> fx.Node:
    sizes = zip(site.result_shape, site.local_shape(site.inputs[0]), strict=True)
    return site.call(aten.repeat.default, x, [after // before for after, before in sizes])


def split(dim: int) -> Kernel:
    def kernel(site: Site, x: fx.Node) -> fx.Node:
        sizes = [site.local_shape(layout)[dim] for layout in site.outputs]
        return site.call(aten.split_with_sizes.default, x, sizes, dim)

    return kernel


def _draw(
    site: Site, kind: str, probability: float, shape: Shape, dtype: torch.dtype, stream: int
) -> fx.Node:
    arguments = (stream, kind, probability, list(shape), dtype, site.rank.device)
    return site.call(torch.ops.shardwright.draw.default, site.writer.seed, *arguments)


def random(kind: str, probability: float) -> Kernel:
    return lambda site: _draw(
        site, kind, probability, site.result_shape, site.output_dtypes[0], site.stream()
    )


def dropout(ratio: float, active: bool, independent_dims: int) -> Kernel:
    """Elements are dropped together along all but the first `independent_dims` dimensions."""

    def kernel(site: Site, x: fx.Node) -> fx.Node:
        if not active or not site.writer.dropout:
            return x
        shape = tuple(n if d < independent_dims else 1 for d, n in enumerate(site.result_shape))
        stream = site.stream(range(independent_dims))
        kept = site.call(
            aten.mul.Tensor, x, _draw(site, "bernoulli", 1 - ratio, shape, torch.bool, stream)
        )
        return site.call(aten.mul.Tensor, kept, 1 / (1 - ratio) if ratio < 1 else 0.0)

    return kernel
