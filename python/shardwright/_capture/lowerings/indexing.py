"""Lookups, gathers and scatters."""

import math

import torch

from shardwright._capture.aten import AtenCall, aten
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Value
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import basic, lookup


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


def _one_of_each_row(b: Builder, x: Value, index: Value) -> Value:
    """x[arange(n), index], as a classifier takes its last token, in a form that splits by row."""
    index = b.cast(index, torch.int64)
    wrapped = b.aten(aten.add.Tensor, index, x.shape[1])
    index = b.aten(aten.where.self, b.aten(aten.lt.Scalar, index, 0), wrapped, index)
    index = b.reshape(index, [x.shape[0], *[1] * (x.rank - 1)])
    index = b.expand(index, [x.shape[0], 1, *x.shape[2:]])
    result: Value = b.aten(aten.gather.default, x, 1, index)
    return result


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
    if len(indices) == 1 and (times := b.constants.repeats(indices[first], x.shape[first])):
        before, after = x.shape[: first + 1], x.shape[first + 1 :]
        repeated = b.expand(b.reshape(x, (*before, 1, *after)), (*before, times, *after))
        return b.reshape(repeated, call.shape)
    by_row = list(indices) == [0, 1] and all(each.rank == 1 for each in indices.values())
    if by_row and along[0] is not None and indices[1].shape[0] == x.shape[0]:
        return b.reshape(_one_of_each_row(b, x, indices[1]), call.shape)
    if not adjacent:
        x, first = b.permute(x, [*indices, *(d for d in range(x.rank) if d not in indices)]), 0
    sizes = x.shape[first : first + len(indices)]
    index = _flat_index(b, list(indices.values()), sizes)
    x = b.reshape(x, [*x.shape[:first], math.prod(sizes), *x.shape[first + len(sizes) :]])
    return b.emit("gather", [x, index], call.results, lookup.lookup(first, wraps=True), axis=first)


@lowers("index_put")
def _index_put(b: Builder, call: AtenCall) -> Lowered:
    """x[mask] = values"""
    mask, *others = call["indices"]
    if any(others) or mask is None or mask.dtype != torch.bool or call["accumulate"]:
        return None
    values, row = b.cast(call["values"], call.dtype), call.x.shape[mask.rank :]
    mask = b.aten(aten.reshape.default, mask, [*mask.shape, *[1] * len(row)])
    own = values.shape[max(values.rank - len(row), 0) :]
    result: Value
    if math.prod(own) == values.numel():
        result = b.aten(aten.where.self, mask, b.aten(aten.reshape.default, values, own), call.x)
    else:
        rows = b.aten(aten.reshape.default, values, [-1, *own])
        rows = b.aten(aten.expand.default, rows, [-1, *row])
        result = b.aten(aten.masked_scatter.default, call.x, mask, rows)
    return result


@lowers("index_add")
def _index_add(b: Builder, call: AtenCall) -> Lowered:
    x, source, (dim,) = call.x, call["source"], call.dims()
    if x.rank == 0 or source.rank != x.rank or call["alpha"] != 1:
        return None
    result: Value
    if times := b.constants.repeats(call["index"], x.shape[dim]):
        apart = b.reshape(source, (*x.shape[: dim + 1], times, *x.shape[dim + 1 :]))
        total = b.aten(aten.sum.dim_IntList, apart, [dim + 1], dtype=x.dtype)
        result = b.aten(aten.add.Tensor, x, total)
    else:
        along = [size if own == dim else 1 for own, size in enumerate(source.shape)]
        index = b.expand(b.reshape(b.cast(call["index"], torch.int64), along), source.shape)
        result = b.aten(aten.scatter_add.default, x, dim, index, source)
    return result


@lowers("unfold")
def _unfold(b: Builder, call: AtenCall) -> Lowered:
    if call.x.rank == 0:
        return None
    (dim,) = call.dims("dimension")
    places = torch.arange(int(call.x.shape[dim]), device="cpu").unfold(
        0, call["size"], call["step"]
    )
    windows = b.aten(aten.index.Tensor, call.x, [*[None] * dim, b.table(places.clone())])
    return b.permute(windows, [*(d for d in range(windows.rank) if d != dim + 1), dim + 1])


@lowers("shardwright::checked_places")
def _checked_places(b: Builder, call: AtenCall) -> Lowered:
    mask = b.unexpanded(call["mask"])
    kernel = basic.literal(lookup.check_places, basic.Slot(0), basic.Slot(1))
    (checked,) = b.emit("elementwise", [mask, call["condition"]], [mask.type], kernel)
    return b.expand(checked, call.shape)


@lowers("masked_scatter")
def _masked_scatter(b: Builder, call: AtenCall) -> Lowered:
    """Each place looks up the row of the source that the mask's running count names."""
    shape, source, mask = call.shape, call["source"], b.unexpanded(call["mask"])
    sizes = (1,) * (len(shape) - mask.rank) + mask.shape
    lead = max((dim + 1 for dim, size in enumerate(sizes) if size > 1), default=0)
    if source.numel() == 0:
        return b.expand(call.x, shape)
    if source.numel() % math.prod(shape[lead:]):
        lead = len(shape)
    hits = b.expand(b.reshape(mask, sizes[:lead]), shape[:lead])
    count = b.aten(aten.cumsum.default, b.reshape(hits, [hits.numel()]), 0)
    places = b.reshape(b.aten(aten.sub.Tensor, count, 1), shape[:lead])
    rows = b.aten(aten.reshape.default, source, [-1, *shape[lead:]])
    result: Value = b.aten(aten.where.self, mask, b.aten(aten.index.Tensor, rows, [places]), call.x)
    return result


@lowers("searchsorted bucketize")
def _search_sorted(b: Builder, call: AtenCall) -> Lowered:
    boundaries, x = call.get("boundaries", call.get("sorted_sequence")), call["self"]
    if call.get("sorter") is not None:
        boundaries = b.aten(aten.gather.default, boundaries, -1, call["sorter"])
    if not isinstance(x, Value):
        x = b.scalar(x, torch.float64 if isinstance(x, float) else torch.int64)
    right = call["right"] or call.get("side") == "right"
    kernel = lookup.search_sorted(right, out_int32=call["out_int32"])
    return b.emit("search_sorted", [boundaries, x], call.results, kernel)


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
        (dim,), x, updates = call.dims(), call.x, call["index"].shape
        alike = updates == call["src"].shape == (*x.shape[:dim], updates[dim], *x.shape[dim + 1 :])
        sums = call.name == "scatter_add" and alike and x.known
        attrs = {"adds_to_zeros": 1} if sums and b.constants.uniform(x) == 0 else {}
        return b.as_is("scatter_elements", call, "self", "index", "src", axis=dim, **attrs)
    source = b.expand(b.scalar(call["value"], call.dtype), call["index"].shape)
    result: Value = b.aten(aten.scatter.src, call.x, call["dim"], call["index"], source)
    return result
