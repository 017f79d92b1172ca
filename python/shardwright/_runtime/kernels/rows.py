"""Reductions and softmax over rows that may be split, with all-reduces of their statistics."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from shardwright._runtime.kernels.basic import unless_empty
from shardwright._runtime.op_context import Kernel, Site
from shardwright._spmd.groups import Group

aten = torch.ops.aten


def at_least_32_bits(dtype: torch.dtype) -> torch.dtype:
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


@dataclass(frozen=True)
class Rows:
    """The rows along `dims`, whose shards lie in `group`. Statistics keep those dimensions."""

    dims: tuple[int, ...]
    group: Group | None
    wire: torch.dtype  # In which statistics travel.

    @staticmethod
    def at(site: Site, dims: tuple[int, ...]) -> "Rows":
        group = site.group(site.inputs[0].splits(dims))
        return Rows(dims, group, at_least_32_bits(site.input_dtypes[0]))

    def combine(self, own: Tensor, operation: str = "sum") -> Tensor:
        if self.group is None:
            return own
        return self.group.all_reduce(own.to(self.wire), operation).to(own.dtype)

    def sum(self, x: Tensor) -> Tensor:
        return self.combine(x.sum(self.dims, keepdim=True))

    def extreme(self, x: Tensor, operation: str = "max") -> Tensor:
        shape = [1 if d in self.dims else n for d, n in enumerate(x.shape)]
        wide = at_least_32_bits(x.dtype)
        if x.numel():
            own = (x.amax if operation == "max" else x.amin)(self.dims, keepdim=True).to(wide)
        else:
            most = math.inf if wide.is_floating_point else torch.iinfo(wide).max
            own = x.new_full(shape, -most if operation == "max" else most, dtype=wide)
        return self.combine(own, operation).to(x.dtype)

    def log_sum_exp(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """In two terms, of which the first is the largest element."""
        top = self.extreme(x).nan_to_num(posinf=0, neginf=0)
        return top, self.sum((x - top).exp_()).log_()


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows, log: bool, dtype: torch.dtype) -> Tensor:
        wide = x.to(dtype).to(at_least_32_bits(dtype))
        top, rest = rows.log_sum_exp(wide)
        y = (wide - top).sub_(rest)
        y = (y if log else y.exp_()).to(dtype)
        ctx.save_for_backward(y)
        ctx.rows, ctx.log = rows, log
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        wide = gradient.to(at_least_32_bits(y.dtype))
        if ctx.log:
            return wide - y.exp() * ctx.rows.sum(wide), None, None, None
        return y * (wide - ctx.rows.sum(wide * y)), None, None, None


class _Extreme(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows, operation: str) -> Tensor:
        y = rows.extreme(x, operation)
        ctx.save_for_backward(x, y)
        ctx.rows = rows
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        ties = x == y
        return ties * (gradient / ctx.rows.sum(ties)), None, None


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Rows, dtype: torch.dtype) -> Tensor:
        top, rest = rows.log_sum_exp(x.to(at_least_32_bits(dtype)))
        y = (top + rest).to(dtype)
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        return gradient * (x - y).exp(), None, None


def _over_rows(whole: Kernel, dims: tuple[int, ...], function: Callable[..., Tensor]) -> Kernel:
    def kernel(site: Site, x: fx.Node) -> fx.Node:
        rows = Rows.at(site, dims)
        if rows.group is None:
            return unless_empty(whole)(site, x)
        y = site.call(function, x, rows=rows, dtype=site.output_dtypes[0])
        return site.call(aten.reshape.default, y, list(site.result_shape))

    return kernel


def softmax(whole: Kernel, dim: int, log: bool) -> Kernel:
    def split_softmax(x: Tensor, rows: Rows, dtype: torch.dtype) -> Any:
        return _Softmax.apply(x, rows, log, dtype)

    return _over_rows(whole, (dim,), split_softmax)


def extreme(whole: Kernel, dims: tuple[int, ...], operation: str) -> Kernel:
    def split_extreme(x: Tensor, rows: Rows, dtype: torch.dtype) -> Any:
        return _Extreme.apply(x, rows, operation)

    return _over_rows(whole, dims, split_extreme)


def log_sum_exp(whole: Kernel, dims: tuple[int, ...]) -> Kernel:
    def split_log_sum_exp(x: Tensor, rows: Rows, dtype: torch.dtype) -> Any:
        return _LogSumExp.apply(x, rows, dtype)

    return _over_rows(whole, dims, split_log_sum_exp)


def mean(dims: tuple[int, ...], keep: bool) -> Kernel:
    """Each rank's share is its own mean, weighted by how many of the elements it has."""

    def kernel(site: Site, x: fx.Node) -> fx.Node:
        own = site.call(aten.mean.dim, x, list(dims), keep, dtype=site.output_dtypes[0])
        count = math.prod(site.local_shape(site.inputs[0])[dim] for dim in dims)
        if count == site.count(dims):
            return own
        return site.call(aten.mul.Tensor, own, count / site.count(dims))

    return kernel
