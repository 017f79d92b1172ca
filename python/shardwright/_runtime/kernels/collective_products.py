"""Linear layers that run beside the collectives of their activations (Wang et al. 2023).

A collective that a product waits for, or that waits for a product, takes the features in chunks,
and one chunk travels while another is multiplied. Where a backward pass has a product that needs no
collective, that product hides all of it, as in Megatron.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright._runtime import deferral
from shardwright._runtime.kernels import float8
from shardwright._runtime.weight_gradients import flat_rows
from shardwright._spmd.groups import Pending, Rank
from shardwright._spmd.layout import Axes, Layout
from shardwright._spmd.resharding import Collective, Move, Step, refuse_second_derivatives

_CHUNKS = 4
_ALIGNMENT = 32  # Of a chunk's width, for tensor cores and block scales.


class Exchange:
    """A step between two layouts that keep the features whole."""

    def __init__(self, before: Layout, after: Layout, axes: Axes, rank: Rank) -> None:
        self.whole, features = Step(before, after, axes, rank), before.shape[-1]
        self.shape = after.local_shape(rank.at)
        width = max(-(-features // (_CHUNKS * _ALIGNMENT)), 1) * _ALIGNMENT
        self.chunks: list[tuple[slice, Step]] = []
        for start in range(0, max(features, 1), width):
            shape = (*before.shape[:-1], min(width, features - start))
            ends = [Layout(x.mesh, shape, x.placements) for x in (before, after)]
            self.chunks.append((slice(start, start + width), Step(ends[0], ends[1], axes, rank)))

    def arriving(self, x: Tensor, way: str) -> Iterator[tuple[slice, Tensor]]:
        """The rows of x as they come `forward` or `backward`, by chunks of features."""
        if not isinstance(getattr(self.whole, way), Collective):
            yield slice(None), flat_rows(x)
            return
        starts = (_start(getattr(step, way), x[..., own]) for own, step in self.chunks)
        coming = next(starts)
        for own, _ in self.chunks:
            part, coming = coming(), next(starts, coming)
            yield own, flat_rows(part)


class Form(NamedTuple):
    transposed: tuple[bool, ...]  # By layer: its weight is [in, out].
    recipe: str
    saves_narrow: bool
    regathers: bool = False


def _start(move: Move, x: Tensor) -> Pending:
    return move.start(x) if isinstance(move, Collective) else lambda: x


def _matrices(weights: Sequence[Tensor], form: Form) -> list[Tensor]:
    """As [out, in]."""
    return [x.T if own else x for x, own in zip(weights, form.transposed, strict=True)]


def _add_product(total: Tensor | None, a: Tensor, b: Tensor, form: Form, which: Any) -> Tensor:
    if total is not None and not form.recipe:
        return total.addmm_(a, b)
    part = float8.product(a, b, form.recipe, which)
    return part if total is None else total.add_(part)


def _with_chunk(whole: Tensor | None, features: int, own: slice, part: Tensor) -> Tensor:
    if part.shape[1] == features:
        return part
    whole = part.new_empty(len(part), features) if whole is None else whole
    whole[:, own] = part
    return whole


def _to_save(rows: Tensor, form: Form) -> Sequence[Tensor]:
    return float8.for_weight(rows, form.recipe) if form.saves_narrow and rows.numel() else [rows]


def _to_weight(gradient: Tensor, saved: Sequence[Tensor], recipe: str, transposed: bool) -> Tensor:
    if recipe and (len(saved) > 1 or (gradient.numel() and saved[0].numel())):
        found = float8.to_weight(gradient, *saved, recipe=recipe)
        return found.T if transposed else found
    return saved[0].T @ gradient if transposed else gradient.T @ saved[0]


def _weight_gradients(
    ctx: Any, gradients: Sequence[Tensor], saved: Sequence[Tensor]
) -> list[Tensor | None]:
    """The weights are the last inputs. A gradient waits if its weight comes from a cut."""
    found, needed = [], ctx.needs_input_grad[-len(gradients) :]
    for gradient, transposed, terms, own in zip(
        gradients, ctx.form.transposed, ctx.terms, needed, strict=True
    ):
        make = functools.partial(_to_weight, gradient, saved, ctx.form.recipe, transposed)
        if own and terms is not None:
            terms.append(make)
        found.append(make() if own and terms is None else None)
    return found


class _Gathering(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, form: Form, x: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.exchange, ctx.form, ctx.terms = exchange, form, list(map(deferral.terms_of, weights))
        trained, whole = any(ctx.needs_input_grad[3:]), None
        matrices, results = _matrices(weights, form), list[Any]([None] * len(weights))
        for own, part in exchange.arriving(x, "forward"):
            for i, matrix in enumerate(matrices):
                results[i] = _add_product(results[i], part, matrix[:, own].T, form, "output")
            if trained and not form.regathers:
                whole = _with_chunk(whole, x.shape[-1], own, part)
        ctx.save_for_backward(
            *weights, *([x] * trained if whole is None else _to_save(whole, form))
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        step, form, tensors = ctx.exchange.whole, ctx.form, ctx.saved_tensors
        weights, saved = tensors[: len(gradients)], tensors[len(gradients) :]
        coming = _start(step.forward, saved[0]) if form.regathers and saved else None
        to_x, leaving = None, None
        if ctx.needs_input_grad[2]:
            for gradient, matrix in zip(gradients, _matrices(weights, form), strict=True):
                to_x = _add_product(to_x, gradient, matrix, form, "grad_input")
        if coming is not None:
            saved, coming = [flat_rows(coming())], None
        if to_x is not None:
            leaving, to_x = _start(step.backward, to_x.view(ctx.exchange.shape)), None
        found = _weight_gradients(ctx, gradients, saved)
        return None, None, leaving() if leaving else None, *found


class _Reducing(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        exchange: Exchange,
        form: Form,
        adds: bool,
        x: Tensor,
        bias: Tensor | None,
        weight: Tensor,
    ) -> Tensor:
        ctx.exchange, ctx.form, ctx.terms = exchange, form, [deferral.terms_of(weight)]
        rows, (matrix,), ctx.shape = flat_rows(x), _matrices([weight], form), x.shape
        leaving = []
        for own, step in exchange.chunks:
            part = float8.product(rows, matrix[own].T, form.recipe, "output")
            part = part.add_(bias[own]) if adds and bias is not None else part
            leaving.append(_start(step.forward, part.view(*x.shape[:-1], part.shape[1])))
        ctx.save_for_backward(weight, *(_to_save(rows, form) if ctx.needs_input_grad[5] else ()))
        return torch.cat([wait() for wait in leaving], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        weight, *saved = ctx.saved_tensors
        (matrix,), to_x, whole = _matrices([weight], ctx.form), None, None
        for own, part in ctx.exchange.arriving(gradient, "backward"):
            if ctx.needs_input_grad[3]:
                to_x = _add_product(to_x, part, matrix[own], ctx.form, "grad_input")
            whole = _with_chunk(whole, len(matrix), own, part)
        assert whole is not None
        to_x = None if to_x is None else to_x.view(ctx.shape)
        to_bias = whole.sum(0) if ctx.needs_input_grad[4] else None
        return None, None, None, to_x, to_bias, *_weight_gradients(ctx, [whole], saved)


def gathered_linears(x: Tensor, *weights: Tensor, exchange: Exchange, form: Form) -> list[Tensor]:
    """Of x after the exchange. Each result is a matrix, with a row for each of x's."""
    return list(_Gathering.apply(exchange, form, x, *weights))


def reduced_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    exchange: Exchange,
    form: Form,
    adds: bool,
) -> Tensor:
    """Its result after the exchange. Of the ranks that split the sum, one `adds` the bias."""
    y: Tensor = _Reducing.apply(exchange, form, adds, x, bias, weight)
    return y
