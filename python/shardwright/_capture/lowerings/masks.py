"""Takes an attention mask apart into a band, the keys that are padding, and documents.

Each of those needs at most a number for each token. The operators that join them into a mask of
queries times keys stay in the graph, and are dropped if nothing else reads them.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright._capture.aten import AtenCall, aten, name_of
from shardwright._capture.builder import Builder
from shardwright._capture.constants import Band
from shardwright._capture.ir import Type, Value
from shardwright._capture.lowerings.pointwise import pointwise
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import basic

_AND = ("__and__", "bitwise_and", "logical_and")


class Parts(NamedTuple):
    band: Band
    marks: Value | None  # The mask of padding or of documents, as _runtime/kernels/tiles.py has it.


@lowers(" ".join(_AND))
def _and(b: Builder, call: AtenCall) -> Lowered:
    """A constant of queries times keys is not worked out, unless the result is read after all."""
    for name in call.tensor_names():
        own = call[name]
        while own.formula and name_of(own.formula.target) == "expand":
            own = own.formula.args[0]
        is_square = own.rank > 1 and 1 not in own.shape[-2:] and all(n == 1 for n in own.shape[:-2])
        if own.known and own.dtype == torch.bool and is_square:
            call.arguments[name] = b.unevaluated(own)
    return pointwise(b, call)


def _factors(mask: Value, has_heads: bool = True) -> Iterator[tuple[Value, tuple[int, ...]]]:
    """Those whose conjunction it is, each with its shape as [batch, heads, queries, keys]."""
    op = mask.op
    if op and (op.type == "expand" or op.detail in _AND) and op.inputs[0].dtype == torch.bool:
        for each in op.inputs:
            yield from _factors(each, has_heads)
    elif op and op.type == "reshape" and mask.rank == 4 and _lacks_heads(op.inputs[0], mask):
        yield from _factors(op.inputs[0], False)
    else:
        shape = (1,) * (4 - mask.rank) + mask.shape
        yield mask, shape if has_heads else (shape[1], 1, *shape[2:])


def _lacks_heads(x: Value, whole: Value) -> bool:
    return x.rank == 3 and whole.shape == (x.shape[0], 1, *x.shape[1:])


def _documents(same: Value) -> Value | None:
    """The integers of which it says whether a query's is a key's."""
    if not same.op or same.op.detail != "eq" or len(same.op.inputs) != 2:
        return None
    sources = [op.inputs[0] if (op := x.made_by("reshape")) else x for x in same.op.inputs]
    ends = [(1, *x.shape)[-2:] for x in same.op.inputs]
    length = same.shape[-1]
    crossed = ends in ([(length, 1), (1, length)], [(1, length), (length, 1)])
    alike = sources[0] is sources[1] and not sources[0].dtype.is_floating_point
    batches = [x.shape[:-2] for x in same.op.inputs]
    return sources[0] if crossed and alike and batches[0] == batches[1] else None


def _shown(b: Builder, bias: Value) -> Value | None:
    """The condition of where(condition, 0, a number as good as minus infinity)."""
    op = bias.made_by("where")
    if not op or not all(x.known and x.numel() == 1 for x in op.inputs[1:]):
        return None
    shown, hidden = map(b.constants.uniform, op.inputs[1:])
    hides = hidden is not None and hidden <= torch.finfo(bias.dtype).min / 2
    return op.inputs[0] if shown == 0 and hides else None


def _marked(documents: Tensor, *valid: Tensor) -> Tensor:
    marks = documents.long() * 2
    return marks + ~valid[0] if valid else marks


def take_apart(b: Builder, mask: Value, queries: int, keys: int, sinks: bool) -> Parts | None:
    """None if the mask does anything else."""
    if mask.known:
        known = b.constants.band(mask, queries, keys)
        return None if known is None else Parts(known, None)
    condition = mask if mask.dtype == torch.bool else _shown(b, b.unexpanded(mask))
    if condition is None:
        return None
    bands, valid, documents = [], [], []
    for factor, shape in _factors(condition):
        if factor.dtype != torch.bool:
            return None
        if factor.known and (band := b.constants.band(factor, queries, keys)):
            bands += [band] if band.causal else []
        elif shape[1:] == (1, 1, keys):
            valid.append((factor, shape))
        elif shape[1:] == (1, queries, keys) and (own := _documents(factor)):
            documents.append((own, (shape[0], 1, 1, keys)))
        else:
            return None
    # A finite bias that hides every key of a query leaves it all of them alike, but for a sink.
    if len(set(bands)) > 1 or len(documents) > 1 or (valid and condition is not mask and not sinks):
        return None
    if (valid or documents) and (condition, torch.int64) not in b.attention_masks:
        both = functools.partial(b.aten, aten.logical_and.default)
        rows = [b.reshape(*each) for each in documents]
        rows += [functools.reduce(both, (b.reshape(*each) for each in valid))] if valid else []
        if documents:
            result = Type(
                (rows[-1 if rows[0].shape[0] == 1 else 0].shape[0], 1, 1, keys), torch.int64
            )
            kernel = basic.literal(_marked, *map(basic.Slot, range(len(rows))))
            rows = b.emit("elementwise", rows, [result], kernel)
        b.attention_masks[condition, torch.int64] = rows[0]
    marks = b.attention_masks.get((condition, torch.int64))
    return Parts(bands[0] if bands else Band(False), marks)
