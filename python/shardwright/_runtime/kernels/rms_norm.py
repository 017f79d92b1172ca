"""RMS normalization, over rows that may be split."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from shardwright._runtime.kernels.compiled import fused, traceable
from shardwright._runtime.kernels.rows import Rows, at_least_32_bits
from shardwright._runtime.op_context import Kernel, Site

aten = torch.ops.aten


@dataclass(frozen=True)
class Precision:
    """The types that a model's own RMS norm goes through, which we follow to round as it does."""

    statistic: torch.dtype  # Of the mean square.
    operand: torch.dtype  # Of x when it is scaled by that.
    normalized: torch.dtype  # Of the scaled x when it meets the weight.


class _Norm(NamedTuple):
    dims: tuple[int, ...]
    size: int  # The elements of a whole row.
    eps: float
    precision: Precision
    result: torch.dtype


def _squares(x: Tensor, norm: _Norm) -> Tensor:
    return x.to(norm.precision.statistic).square().sum(norm.dims, keepdim=True)


@fused
def _forward(
    x: Tensor, weight: Tensor | None, sums: Tensor | None, norm: _Norm
) -> tuple[Tensor, Tensor]:
    """If the rows are split, it is given the `sums` of all their shards' `_squares`."""
    scale = torch.rsqrt((_squares(x, norm) if sums is None else sums) / norm.size + norm.eps)
    y = (x.to(norm.precision.operand) * scale).to(norm.precision.normalized)
    return (y if weight is None else y * weight).to(norm.result), scale


def _terms(
    gradient: Tensor, x: Tensor, weight: Tensor | None, scale: Tensor, norm: _Norm
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalized x, its gradient, and their product's sums."""
    wide = at_least_32_bits(x.dtype)
    normalized, gradient = x.to(wide) * scale, gradient.to(wide)
    gradient = gradient if weight is None else gradient * weight
    return normalized, gradient, (gradient * normalized).sum(norm.dims, keepdim=True)


@fused
def _backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    scale: Tensor,
    norm: _Norm,
    sums: Tensor | None,
    trained: bool,
) -> tuple[Tensor, Tensor | None]:
    normalized, returned, own = _terms(gradient, x, weight, scale, norm)
    means = (own if sums is None else sums) / norm.size
    to_x = torch.addcmul(returned, normalized, means, value=-1).mul_(scale).to(x.dtype)
    if weight is None or not trained:
        return to_x, None
    return to_x, (gradient * normalized).sum_to_size(weight.shape)


_own_squares = fused(_squares)


@fused
def _own_products(gradient: Tensor, *rest: Any) -> Tensor:
    return _terms(gradient, *rest)[2]


def _is_plain(x: Tensor, weight: Tensor | None, rows: Rows) -> bool:
    """Whether it is for the CPU's shorter ways."""
    if type(x) is not Tensor or weight is None or rows.group or not (x.is_cpu and x.numel()):
        return False
    return x.itemsize >= 4 and weight.dtype == x.dtype and weight.dim() == len(rows.dims) == 1


def _forward_on_cpu(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """With one temporary of x's size, which becomes the result."""
    y = x * x
    scale = y.mean(-1, keepdim=True).add_(eps).rsqrt_()
    return torch.mul(x, scale, out=y).mul_(weight), scale


def _backward_on_cpu(
    gradient: Tensor, x: Tensor, weight: Tensor, scale: Tensor, trained: bool
) -> tuple[Tensor, Tensor | None]:
    """The CPU has a kernel for layer norms only. That also takes away the gradient's mean."""
    gradient, wanted = gradient.contiguous(), [True, trained, False]
    to_x, to_weight, _ = aten.native_layer_norm_backward.default(
        gradient, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
    )
    means = (gradient @ weight).unsqueeze(-1)
    return to_x.add_(means.mul_(scale), alpha=1 / len(weight)), to_weight


class _Normalize(torch.autograd.Function):
    """Keeps only its input and a scale for each row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, rows: Rows, norm: _Norm) -> Tensor:
        types = {x.dtype, norm.result, *vars(norm.precision).values()}
        ctx.is_plain = len(types) == 1 and _is_plain(x, weight, rows)
        if ctx.is_plain and weight is not None:
            y, scale = _forward_on_cpu(x, weight, norm.eps)
        else:
            sums = rows.combine(_own_squares(x, norm)) if rows.group else None
            y, scale = _forward(x, weight, sums, norm)
        ctx.save_for_backward(x, weight, scale)
        ctx.rows, ctx.norm = rows, norm
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, scale), rows, trained = ctx.saved_tensors, ctx.rows, ctx.needs_input_grad[1]
        given = (gradient, x, weight, scale)
        if ctx.is_plain and type(gradient) is Tensor:
            return *_backward_on_cpu(*given, trained), None, None
        sums = rows.combine(_own_products(*given, ctx.norm)) if rows.group else None
        return *_backward(*given, ctx.norm, sums, trained), None, None


@traceable(lambda rows, norm: rows.group is None)
def _rms_norm(x: Tensor, weight: Tensor | None, *, rows: Rows, norm: _Norm) -> Tensor:
    if x.is_cuda and x.numel() and rows.group is None:
        types = {x.dtype, norm.result, x.dtype if weight is None else weight.dtype}
        if len(types) == 1 and norm.precision.statistic == at_least_32_bits(x.dtype):
            return functional.rms_norm(x, list(x.shape[rows.dims[0] :]), weight, norm.eps)
    y: Tensor = _Normalize.apply(x, weight, rows, norm)
    return y


def kernel(dims: tuple[int, ...], eps: float, precision: Precision) -> Kernel:
    def run(site: Site, x: fx.Node, weight: fx.Node | None = None) -> fx.Node:
        norm = _Norm(dims, site.count(dims), eps, precision, site.output_dtypes[0])
        return site.call(_rms_norm, x, weight, rows=Rows.at(site, dims), norm=norm)

    return run
