"""Matrix products in fp8, with torchao's recipes, casts and kernels.

A rank scales its own shards by their own largest values. Each product is scaled back before any
rank adds it to another's, so the scales need no collective.
"""

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardwright._errors import BadInputError
from shardwright._runtime import deferral
from shardwright._runtime.kernels.compiled import fused, traceable
from shardwright._runtime.weight_gradients import flat_rows

Product = Literal["output", "grad_input", "grad_weight"]  # As torchao names a layer's three.
_OPERANDS = {
    "output": ("input", "weight"),
    "grad_input": ("grad_output", "weight"),
    "grad_weight": ("grad_output", "input"),
}
_RECIPES = {"fp8": "tensorwise", "fp8-rowwise": "rowwise"}
_ALIGNMENT = 16  # Of the sizes that tensor cores take.
_BLOCK = 32  # The elements that share a scale under mxfp8.


class _Narrow(NamedTuple):
    # The matrix times `scale`. Under mxfp8 it is over its scales, and has the summed size last.
    data: Tensor
    scale: Tensor


def check_installed(recipe: str) -> None:
    if importlib.util.find_spec("torchao") is None:
        raise BadInputError(
            f"a plan in {recipe} needs torchao; run pip install 'shardwright[fp8]', or plan with "
            "--dtype bf16"
        )


@functools.cache
def _config(recipe: str) -> Any:
    from torchao.float8 import Float8LinearConfig

    return Float8LinearConfig.from_recipe_name(_RECIPES[recipe])


@fused
def _scaled(x: Tensor, cast: Any, dim: int | None, rounds: bool) -> tuple[Tensor, Tensor]:
    from torchao.float8 import float8_utils

    dtype = cast.target_dtype
    scale = float8_utils.tensor_to_scale(
        x, dtype, False, None, cast.scaling_granularity, dim, rounds
    )
    return float8_utils.to_fp8_saturated(x.float() * scale, dtype), scale


@fused
def _scaled_in_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    whole = functional.pad(x, (0, -x.shape[1] % _BLOCK)).contiguous()
    scale, data = to_mx(whole, torch.float8_e4m3fn, _BLOCK, ScaleCalculationMode.RCEIL)
    return data, scale


def _cast(x: Tensor, recipe: str, operand: str, dim: int) -> _Narrow:
    """For a product that sums over `dim`."""
    if recipe == "mxfp8":
        return _Narrow(*_scaled_in_blocks(x if dim else x.T))
    config = _config(recipe)
    cast, along = getattr(config, f"cast_config_{operand}"), None if recipe == "fp8" else dim
    return _Narrow(*_scaled(x, cast, along, config.round_scales_to_power_of_2))


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """Row by row in memory."""
    if rows or columns:
        return functional.pad(x.view(torch.uint8), (0, columns, 0, rows)).contiguous().view(x.dtype)
    return x.contiguous()


def _multiply_blocks(a: _Narrow, b: _Narrow, dtype: torch.dtype) -> Tensor:
    from torchao.prototype.mx_formats import mx_tensor, utils

    if not a.data.is_cuda:  # As torchao emulates it.
        left, right = (mx_tensor.to_dtype(*x, x.data.dtype, _BLOCK, dtype) for x in (a, b))
        return torch.mm(left, right.T)
    more = -len(b.data) % _ALIGNMENT
    scales = [a.scale, _padded(b.scale, more, 0)]
    left, right = (utils.to_blocked(x.view(torch.uint8)).view(x.dtype) for x in scales)
    y = torch._scaled_mm(a.data, _padded(b.data, more, 0).T, left, right, out_dtype=dtype)
    return y[:, : len(b.data)] if more else y


def _multiply(a: _Narrow, b: _Narrow, recipe: str, which: Product, dtype: torch.dtype) -> Tensor:
    if recipe == "mxfp8":
        return _multiply_blocks(a, b, dtype)
    if not a.data.is_cuda:  # As torchao emulates it.
        return torch.mm(a.data.float() / a.scale, b.data.float() / b.scale).to(dtype)
    from torchao.float8.float8_ops import addmm_float8_unwrapped

    inner, columns = (-size % _ALIGNMENT for size in b.data.shape)
    left, right = _padded(a.data, 0, inner), _padded(b.data.T, columns, inner).T
    scale = functional.pad(b.scale, (0, columns), value=1) if b.scale.dim() else b.scale
    fast = getattr(_config(recipe), f"gemm_config_{which}").use_fast_accum
    scales = [x.reshape(-1).view(x.shape) for x in (a.scale, scale)]  # With plain strides.
    y: Tensor = addmm_float8_unwrapped(left, scales[0], right, scales[1], dtype, None, None, fast)
    return y[:, : b.data.shape[1]] if columns else y


def product(a: Tensor, b: Tensor, recipe: str, which: Product) -> Tensor:
    """a @ b, as that one of a layer's products. Without a recipe it is not narrowed."""
    if not (recipe and a.numel() and b.numel()):
        return a @ b
    left, right = _OPERANDS[which]
    return _multiply(_cast(a, recipe, left, 1), _cast(b, recipe, right, 0), recipe, which, a.dtype)


@traceable()
def cast_input(x: Tensor, *, recipe: str, saves: bool) -> list[Tensor]:
    """A narrow copy and its scale. If it `saves` them, then those for the weights' gradients."""
    if not x.numel():
        return []
    rows = flat_rows(x.detach())
    own = _cast(rows, recipe, "input", 1)
    if not (saves and torch.is_grad_enabled()):
        return [*own]
    return [*own, *(own if recipe == "fp8" else for_weight(rows, recipe))]


def for_weight(x: Tensor, recipe: str) -> _Narrow:
    """A layer's input, as its weight's gradient reads it."""
    return _cast(flat_rows(x), recipe, "input", 0)


def to_weight(gradient: Tensor, *saved: Tensor, recipe: str) -> Tensor:
    """From the input as it was saved: narrow, with its scale, or else as it is."""
    x = _Narrow(*saved) if len(saved) == 2 else for_weight(saved[0], recipe)
    returned = _cast(flat_rows(gradient).T, recipe, "grad_output", 1)
    return _multiply(returned, x, recipe, "grad_weight", gradient.dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, casts: Sequence[Tensor], recipe: str
    ) -> Tensor:
        to_x, trained = ctx.needs_input_grad[:2]
        ctx.save_for_backward(weight if to_x else None, *(casts[2:] or [x] if trained else []))
        ctx.recipe, matrix = recipe, _cast(weight.T, recipe, "weight", 0)
        y = _multiply(_Narrow(*casts[:2]), matrix, recipe, "output", x.dtype)
        return y.reshape(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *saved), to_x = ctx.saved_tensors, None
        if weight is not None:
            to_x = product(flat_rows(gradient), weight, ctx.recipe, "grad_input")
            to_x = to_x.reshape(*gradient.shape[:-1], weight.shape[1])
        return to_x, to_weight(gradient, *saved, recipe=ctx.recipe) if saved else None, None, None


def linear(
    x: Tensor, weight: Tensor, casts: Sequence[Tensor], *, recipe: str, transposed: bool
) -> Tensor:
    """`casts` are from `cast_input`. The weight is [out, in], unless it is `transposed`."""

    def turned(matrix: Tensor) -> Tensor:
        return matrix.T if transposed else matrix

    if not (x.numel() and weight.numel()):
        return functional.linear(x, turned(weight))
    return deferral.product(
        lambda own: _Linear.apply(x, turned(own), casts, recipe),
        weight,
        (lambda *given: turned(to_weight(*given, recipe=recipe)), casts[2:] or [x]),
    )
