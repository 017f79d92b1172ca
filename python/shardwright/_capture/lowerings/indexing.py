"""Lookups, gathers and scatters."""

import math

import torch

from shardwright._capture.aten import AtenCall, aten
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Value
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import lookup


@lowers("embedding")
def _embedding(b: Builder, call: AtenCall) -> Lowered:
    if call["scale_grad_by_freq"]:
        return None
    if call["sparse"]:
        b.warn(f"the embedding {b.module!r} gets a dense gradient, not a sparse one")
    kernel = lookup.lookup(0, padding=call["padding_idx"])
    return b.emit("embedding", [call["weight"], call["indices"]], call.results, kernel)


@lowers("index_select")
def _index_select(b: Builder, call: AtenCall) -> Lowered:
    (dim,) = call.dims()
    if call.x.rank == 0:
        return None
    index = b.reshape(call["index"], [call["index"].numel()])
    return b.emit("gather", [call.x, index], call.results, lookup.lookup(dim), axis=dim)


def _flat_index(b: Builder, indices: list[Value], sizes: tuple[int, ...]) -> Value:
    """One index into the dimensions merged. It is out of range if any of the others is."""
    if len(indices) == 1:
        return indices[0]
    flat, total = b.scalar(0, torch.int64), math.prod(sizes)
    for own, size in zip(indices, sizes, strict=True):
        index = b.cast(own, torch.int64)
        digit = b.aten(aten.remainder.Scalar, index, size)
        for outside in (b.aten(aten.ge.Scalar, index, size), b.aten(aten.lt.Scalar, index, -size)):
            digit = b.aten(aten.masked_fill.Scalar, digit, outside, total)
        flat = b.aten(aten.add.Tensor, b.aten(aten.mul.Tensor, flat, size), digit)
    return flat


@lowers("index")
def _index(b: Builder, call: AtenCall) -> Lowered:
    x = call.x
    indices: dict[int, Value] = {d: i for d, i in enumerate(call["indices"]) if i is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return None
    # Indices that only count along dimensions of their own, in order, make a view.
    along = [b.constants.is_identity_index(index, x.shape[d]) for d, index in indices.items()]
    first, adjacent = min(indices), max(indices) - min(indices) + 1 == len(indices)
    places = [place for place, d in zip(along, indices, strict=True) if x.shape[d] > 1]
    ordered = None not in along and places == sorted(set(places))  # type: ignore[type-var]
    if adjacent and ordered and x.numel() == math.prod(call.shape):
        return b.reshape(x, call.shape)
    if not adjacent:
        x, first = b.permute(x, [*indices, *(d for d in range(x.rank) if d not in indices)]), 0
    sizes = x.shape[first : first + len(indices)]
    index = _flat_index(b, list(indices.values()), sizes)
    x = b.reshape(x, [*x.shape[:first], math.prod(sizes), *x.shape[first + len(sizes) :]])
    return b.emit("gather", [x, index], call.results, lookup.lookup(first, wraps=True), axis=first)


@lowers("index_put")
def _index_put(b: Builder, call: AtenCall) -> Lowered:
    """x[mask] = number"""
    mask, *others = call["indices"]
    values = call["values"]
    if others or mask is None or mask.dtype != torch.bool or values.numel() != 1:
        return None
    if call["accumulate"]:
        return None
    mask = b.aten(aten.reshape.default, mask, [*mask.shape, *[1] * (call.x.rank - mask.rank)])
    value = b.cast(b.aten(aten.reshape.default, values, []), call.dtype)
    result: Value = b.aten(aten.where.self, mask, value, call.x)
    return result


@lowers("gather")
def _gather(b: Builder, call: AtenCall) -> Lowered:
    if call.x.rank == 0 or call["sparse_grad"]:
        return None
    return b.as_is("gather_elements", call, "self", "index", axis=call.dims()[0])


@lowers("scatter scatter_add")
def _scatter(b: Builder, call: AtenCall) -> Lowered:
    if call.x.rank == 0 or call.get("reduce") is not None:
        return None
    if "src" in call.arguments:
        return b.as_is("scatter_elements", call, "self", "index", "src", axis=call.dims()[0])
    source = b.expand(b.scalar(call["value"], call.dtype), call["index"].shape)
    result: Value = b.aten(aten.scatter.src, call.x, call["dim"], call["index"], source)
    return result
