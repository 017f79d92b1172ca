"""Layer, batch and group normalization, over rows that may be split."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from shardwright._runtime.kernels.basic import unless_empty
from shardwright._runtime.kernels.rows import Rows, at_least_32_bits
from shardwright._runtime.op_context import Kernel, Site


@dataclass(frozen=True)
class _Norm:
    rows: Rows
    count: int  # The elements of a whole row.
    eps: float
    result: torch.dtype

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance. Shards combine in fp64, since squares of a mean cancel."""
        count = math.prod(x.shape[dim] for dim in self.rows.dims)
        mean = x.sum(self.rows.dims, keepdim=True) / max(count, 1)
        spread = (x - mean).square_().sum(self.rows.dims, keepdim=True)
        sums = torch.stack([count * mean.double(), spread + count * mean.double().square()])
        mean, square = self.rows.combine(sums) / self.count
        return mean.to(x.dtype), (square - mean.square()).clamp_(min=0).to(x.dtype)


class _Normalize(torch.autograd.Function):
    """Keeps only its input and statistics. Also returns the mean and variance."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, norm: _Norm
    ) -> tuple[Tensor, Tensor, Tensor]:
        wide = x.to(at_least_32_bits(x.dtype))
        mean, variance = norm.moments(wide)
        scale = torch.rsqrt(variance + norm.eps)
        y = (wide - mean) * scale
        y = y if weight is None else y * weight
        y = y if bias is None else y + bias
        ctx.save_for_backward(x, weight, mean, scale)
        ctx.mark_non_differentiable(mean, variance)
        ctx.norm, ctx.bias_shape = norm, None if bias is None else bias.shape
        return y.to(norm.result), mean, variance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, scale = ctx.saved_tensors
        norm: _Norm = ctx.norm
        wide = at_least_32_bits(x.dtype)
        gradient = gradient.to(wide)
        normalized = (x.to(wide) - mean) * scale
        to_weight = to_bias = None
        if ctx.needs_input_grad[1]:
            to_weight = (gradient * normalized).sum_to_size(weight.shape)
        if ctx.needs_input_grad[2]:
            to_bias = gradient.sum_to_size(ctx.bias_shape)
        gradient = gradient if weight is None else gradient * weight
        terms = [gradient * normalized, gradient]
        sums = torch.stack([term.sum(norm.rows.dims, keepdim=True) for term in terms])
        means = norm.rows.combine(sums) / norm.count
        to_x = torch.addcmul(gradient, normalized, means[0], value=-1)
        return to_x.sub_(means[1]).mul_(scale), to_weight, to_bias, None


def _centered(site: Site, dims: tuple[int, ...], axes: Any, count: int, eps: float) -> _Norm:
    return _Norm(Rows(dims, site.group(axes), torch.float64), count, eps, site.output_dtypes[0])


def _normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, norm: _Norm) -> Any:
    return _Normalize.apply(x, weight, bias, norm)[0]


def _optional(inputs: tuple[fx.Node, ...], present: tuple[bool, ...]) -> list[fx.Node | None]:
    rest = iter(inputs)
    return [next(rest) if there else None for there in present]


def layer_norm(
    whole: Kernel, dims: tuple[int, ...], eps: float, affine: tuple[bool, ...]
) -> Kernel:
    def kernel(site: Site, x: fx.Node, *rest: fx.Node) -> fx.Node:
        axes = site.inputs[0].splits(dims)
        if not axes:
            return unless_empty(whole)(site, x, *rest)
        norm = _centered(site, dims, axes, site.count(dims), eps)
        return site.call(_normalize, x, *_optional(rest, affine), norm=norm)

    return kernel


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, groups: int, members: int, norm: _Norm
) -> Any:
    if norm.rows.group is None and x.numel():
        return torch.group_norm(x, groups, weight, bias, norm.eps)
    weight, bias = (None if t is None else t.reshape(groups, members, 1) for t in (weight, bias))
    apart = x.reshape(x.shape[0], groups, members, math.prod(x.shape[2:]))
    return _normalize(apart, weight, bias, norm=norm).reshape(x.shape)


def group_norm(groups: int, eps: float, affine: tuple[bool, ...]) -> Kernel:
    def kernel(site: Site, x: fx.Node, *rest: fx.Node) -> fx.Node:
        layout = site.inputs[0]
        axes = [axis for axis, s in layout.splits().items() if (s.dim, s.outer) >= (1, groups)]
        # The channels' factors are the groups', then their members'; one may span both.
        own_groups, own_members, outside = 1, 1, 1
        for size, _, length in layout.factors(1, site.rank.at):
            across = min(size, max(groups // outside, 1))
            inside = length if across == 1 else size // across
            own_groups *= 1 if across == 1 else length // inside
            own_members, outside = own_members * inside, outside * size
        count = site.count(range(1, len(layout.shape))) // groups
        norm = _centered(site, (2, 3), axes, count, eps)
        fixed = {"groups": own_groups, "members": own_members, "norm": norm}
        return site.call(_group_norm, x, *_optional(rest, affine), **fixed)

    return kernel


def _batch_norm(
    x: Tensor, *rest: Tensor | None, norm: _Norm, training: bool, momentum: float, results: int
) -> Any:
    weight, bias, old_mean, old_variance = rest
    by_channel = (x.shape[1], *[1] * (x.dim() - 2))
    if x.numel() and not (training and norm.rows.group):
        # Copies, which the kernel may change and keep.
        running = [None if t is None else t.clone() for t in (old_mean, old_variance)]
        if old_mean is not None:
            weight, bias = (None if t is None else t.to(old_mean.dtype) for t in (weight, bias))
        y = functional.batch_norm(x, *running, weight, bias, training, momentum, norm.eps)  # type: ignore[call-arg,arg-type]
    else:
        weight, bias = (None if t is None else t.reshape(by_channel) for t in (weight, bias))
        y, mean, variance = _Normalize.apply(x, weight, bias, norm)
        running = [old_mean, old_variance]
        if training and old_mean is not None and old_variance is not None:
            unbiased = variance * (norm.count / max(norm.count - 1, 1))
            running = [
                old.lerp(new.reshape(old.shape).to(old.dtype), momentum)
                for old, new in ((old_mean, mean), (old_variance, unbiased))
            ]
    return (
        y if results == 1 else [y, *(x.new_zeros(x.shape[1]) if t is None else t for t in running)]
    )


def batch_norm(present: tuple[bool, ...], training: bool, momentum: float, eps: float) -> Kernel:
    """Its results are y and, unless the plan is for inference, the next running statistics."""

    def kernel(site: Site, x: fx.Node, *rest: fx.Node) -> fx.Node:
        dims = (0, *range(2, len(site.inputs[0].shape)))
        axes = site.inputs[0].splits(dims) if training else ()
        norm = _centered(site, dims, axes, site.count(dims), eps)
        fixed = {"training": training, "momentum": momentum, "results": len(site.outputs)}
        return site.call(_batch_norm, x, *_optional(rest, present), norm=norm, **fixed)

    return kernel
