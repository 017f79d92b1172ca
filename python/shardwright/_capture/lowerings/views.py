"""Operators that reshape, reorder, cut, join or repeat."""

import torch

from shardwright._capture.aten import AtenCall, aten
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Value
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import basic

RESHAPES = (
    "view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as ravel "
    "alias clone contiguous lift_fresh_copy"
)
TRANSPOSES = "permute transpose t swapaxes swapdims numpy_T mT"
SPLITS = "split split_with_sizes chunk unsafe_split unsafe_chunk tensor_split"


def permutation(call: AtenCall) -> list[int]:
    order = list(range(call.x.rank))
    if call.name == "permute":
        return [order[dim] for dim in call["dims"]]
    if call.name in ("t", "numpy_T") or call.x.rank < 2:
        return order[::-1]
    one, two = (-2, -1) if call.name == "mT" else list(call.arguments.values())[1:]
    order[one], order[two] = order[two], order[one]
    return order


@lowers(RESHAPES)
def _reshape(b: Builder, call: AtenCall) -> Lowered:
    return None if call.target is aten.view.dtype else b.reshape(call.x, call.shape)


@lowers(TRANSPOSES)
def _transpose(b: Builder, call: AtenCall) -> Lowered:
    return b.permute(call.x, permutation(call))


@lowers("expand expand_as broadcast_to")
def _expand(b: Builder, call: AtenCall) -> Lowered:
    return b.expand(call.x, call.shape)


@lowers("repeat")
def _repeat(b: Builder, call: AtenCall) -> Lowered:
    x = b.reshape(call.x, (1,) * (len(call.shape) - call.x.rank) + call.x.shape)
    if all(1 in pair for pair in zip(x.shape, call["repeats"], strict=True)):
        return b.expand(x, call.shape)
    return b.emit("tile", [x], call.results, basic.tile, repeats=list(call["repeats"]))


@lowers("slice")
def _slice(b: Builder, call: AtenCall) -> Lowered:
    (dim,) = call.dims()
    return b.slice(call.x, dim, call["start"], call["end"], call["step"], call.shape[dim])


@lowers("narrow")
def _narrow(b: Builder, call: AtenCall) -> Lowered:
    (dim,), start = call.dims(), call["start"]
    if isinstance(start, Value):
        return None
    start = start + call.x.shape[dim] if start < 0 else start
    return b.slice(call.x, dim, start, start + call["length"], count=call["length"])


@lowers("select")
def _select(b: Builder, call: AtenCall) -> Lowered:
    (dim,) = call.dims()
    index = call["index"]
    return b.reshape(b.slice(call.x, dim, index, index + 1 or None, count=1), call.shape)


@lowers(SPLITS + " unbind")
def _split(b: Builder, call: AtenCall) -> Lowered:
    (dim,) = call.dims()
    x = call.x
    sizes = [1 if call.name == "unbind" else each.shape[dim] for each in call.results]
    if sum(sizes) != x.shape[dim]:
        return None
    if len(sizes) > 1 and 0 in sizes and x.numel():  # An empty result would forbid every split.
        filled = iter(b.aten(aten.split_with_sizes.default, x, [n for n in sizes if n], dim))
        return [next(filled) if n else b.aten(aten.slice.Tensor, x, dim, 0, 0) for n in sizes]
    pieces = [x]
    if len(sizes) > 1:
        types = [x.type._replace(shape=(*x.shape[:dim], n, *x.shape[dim + 1 :])) for n in sizes]
        pieces = b.emit("split", [x], types, basic.split(dim), axis=dim, split=sizes)
    return [b.reshape(piece, own.shape) for piece, own in zip(pieces, call.results, strict=True)]


@lowers("cat concat concatenate stack")
def _concatenate(b: Builder, call: AtenCall) -> Lowered:
    dim = call["dim"] % len(call.shape)
    pieces: list[Value] = [b.cast(x, call.dtype) for x in call["tensors"] if x.numel()]
    if call.name == "stack":
        pieces = [b.aten(aten.unsqueeze.default, x, dim) for x in pieces]
    if len(pieces) < 2:
        return pieces or None
    kernel = basic.literal(aten.cat.default, [basic.Slot(i) for i in range(len(pieces))], dim)
    return b.emit("concat", pieces, call.results, kernel, axis=dim)


@lowers("slice_scatter select_scatter")
def _replace_slice(b: Builder, call: AtenCall) -> Lowered:
    (dim,) = call.dims()
    x, source = call.x, call["src"]
    if call.name == "select_scatter":
        start, end = call["index"], call["index"] + 1 or None
        source = b.aten(aten.unsqueeze.default, source, dim)
    else:
        start, end = call["start"], call["end"]
    if source.shape[dim] == 0:
        return x
    result: Value
    if call.get("step", 1) != 1:
        kept = range(x.shape[dim])[start : end : call["step"]]
        places = torch.arange(int(x.shape[dim]), device="cpu") - kept.start
        inside = (places >= 0) & (places % kept.step == 0) & (places // kept.step < len(kept))
        mask = b.table(inside.view(-1, *[1] * (x.rank - dim - 1)))
        index = b.table(places // kept.step * inside)
        spread = b.aten(aten.index_select.default, b.cast(source, x.dtype), dim, index)
        result = b.aten(aten.where.self, mask, spread, x)
        return result
    before = b.aten(aten.slice.Tensor, x, dim, 0, start or 0)
    after = b.aten(aten.slice.Tensor, x, dim, *((0, 0) if end is None else (end, None)))
    result = b.aten(aten.cat.default, [before, b.cast(source, x.dtype), after], dim)
    return result


@lowers("pad constant_pad_nd")
def _pad(b: Builder, call: AtenCall) -> Lowered:
    amounts = [*call["pad"], *[0] * (2 * call.x.rank - len(call["pad"]))]
    if not any(amounts):
        return call.x
    return b.as_is("pad", call, pads=amounts[-2::-2] + amounts[::-2])


@lowers("flip roll")
def _reorder(b: Builder, call: AtenCall) -> Lowered:
    return b.as_is(call.name, call, axes=sorted(set(call.dims("dims"))))


@lowers("tril triu")
def _triangle(b: Builder, call: AtenCall) -> Lowered:
    return b.as_is("triangle", call)
