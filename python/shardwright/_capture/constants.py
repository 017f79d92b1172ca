"""Evaluates the constants that need no buffer, such as masks and position tables.

A model builds these for the whole global batch. So a dimension along which a constant does not vary
is kept at size 1, and a mask is examined a few rows at a time.
"""

import bisect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from shardwright._capture import sizes
from shardwright._capture.aten import is_pointwise, name_of
from shardwright._capture.ir import Formula, Value
from shardwright._runtime.kernels.complex_numbers import as_complex
from shardwright._spmd.layout import Shape

_BLOCK_ELEMENTS = 1 << 22
_FILLED_WITH = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0}


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]


def _smallest(x: Tensor) -> Tensor:
    x = _unexpanded(x)
    for dim, size in enumerate(x.shape):
        if size > 1 and torch.equal(x.narrow(dim, 0, 1).expand_as(x), x):
            x = x.narrow(dim, 0, 1)
    return x


def fill_value(target: Any, args: Any, kwargs: Any) -> Any:
    """The number that a call such as zeros_like or new_full fills its result with, or None."""
    kind = name_of(target).removeprefix("new_").removesuffix("_like")
    if kind == "full":
        return kwargs["fill_value"] if "fill_value" in kwargs else args[-1]
    return _FILLED_WITH.get(kind)


class Band(NamedTuple):
    """What a mask shows each query: all keys, or those up to its own that are near enough."""

    causal: bool
    window: int = 0
    chunk: int = 0


class Constants:
    def __init__(self, values: sizes.Values | None = None) -> None:
        """`values` are those of the symbols, if sizes vary."""
        self.values = values or {}
        self._known: dict[Value, Tensor] = {}
        self._bands: dict[Value, Band | None] = {}

    def _plain(self, leaf: Any) -> Any:
        return leaf.at(self.values) if type(leaf) is sizes.Size else leaf

    def shape(self, value: Value) -> Shape:
        return tuple(map(self._plain, value.shape))

    def _call(self, formula: Formula, operand: Any) -> Tensor:
        def real(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return operand(leaf)
            return torch.device("cpu") if isinstance(leaf, torch.device) else self._plain(leaf)

        args, kwargs = pytree.tree_map(real, (formula.args, dict(formula.kwargs)))
        with torch.device("cpu"):
            result: Tensor = pytree.tree_leaves(formula.target(*args, **kwargs))[formula.result]
        return result

    def smallest(self, value: Value) -> Tensor:
        """The least tensor of the value's rank that broadcasts to it."""
        if value not in self._known:
            self._known[value] = _smallest(self._evaluate(value))
        return self._known[value]

    def full(self, value: Value) -> Tensor:
        return self.smallest(value).expand(self.shape(value))

    def _evaluate(self, value: Value) -> Tensor:
        formula = value.formula
        if formula is None:
            assert value.data is not None
            return value.data
        if is_pointwise(formula.target):
            return self._call(formula, self.smallest).to(value.dtype).expand(self.shape(value))
        if name_of(formula.target) in ("view", "_unsafe_view", "view_as"):
            return self.full(formula.args[0]).reshape(self.shape(value))
        if name_of(formula.target) == "view_as_complex":
            return as_complex(self.full(formula.args[0]))
        return self._call(formula, self.full).to(value.dtype)

    def _rows(self, value: Value, rows: slice, done: dict[Value, Tensor]) -> Tensor:
        """Like `smallest`, for some indices of the last dimension but one."""
        formula = value.formula
        if value.rank < 2 or min(self.shape(value)[-2:]) == 1:
            formula = None
        if value in done:
            return done[value]
        if formula is not None and name_of(formula.target) == "expand":
            own = self._rows(formula.args[0], rows, done)
        elif formula is not None and is_pointwise(formula.target):
            own = self._call(formula, lambda operand: self._rows(operand, rows, done)).to(
                value.dtype
            )
        else:
            own = self.smallest(value)
            own = own[..., rows, :] if own.dim() > 1 and own.shape[-2] > 1 else own
        done[value] = own
        return own

    def uniform(self, value: Value) -> float | None:
        """The number that all its elements are, if there is one."""
        own = self.smallest(value).flatten()
        return float(own[0]) if len(own) and bool((own == own[0]).all()) else None

    def band(self, mask: Value, queries: int, keys: int) -> Band | None:
        """None if the mask does anything else."""
        if mask not in self._bands:
            self._bands[mask] = self._find_band(mask, queries, keys)
        return self._bands[mask]

    def _find_band(self, mask: Value, queries: int, keys: int) -> Band | None:
        def visible(start: int, stop: int) -> Tensor | None:
            block = self._rows(mask, slice(start, stop), {})
            if block.dtype == torch.bool:
                return block
            hidden = block <= torch.finfo(block.dtype).min / 2
            return ~hidden if bool((hidden | (block == 0)).all()) else None

        def sees(query: int, which: slice) -> bool:
            found = visible(query, query + 1)
            return found is not None and bool(torch.atleast_1d(found)[..., which].all())

        causal = not sees(0, slice(None))
        # The first query that does not see the first key. It starts a chunk if it sees no second.
        reach = bisect.bisect(range(queries), False, key=lambda query: not sees(query, slice(1)))
        if causal and (queries != keys or reach == 0):
            return None
        chunked = causal and 1 < reach < keys and not sees(reach, slice(1, 2))
        step = max(_BLOCK_ELEMENTS // keys, 1)
        columns = torch.arange(keys, device="cpu")
        for start in range(0, queries, step):
            found = visible(start, min(start + step, queries))
            rows = torch.arange(start, min(start + step, queries), device="cpu")[:, None]
            earliest = rows - rows % reach if chunked else rows - reach + 1
            wanted = (columns <= rows) & (columns >= earliest) if causal else True
            if found is None or not bool((found == wanted).all()):
                return None
        reach = reach if causal and reach < keys else 0
        return Band(causal, chunk=reach) if chunked else Band(causal, window=reach)

    def repeats(self, index: Value, size: int) -> int | None:
        """If the index is a vector that has each of 0 to size - 1 in turn: how many times."""
        if not index.known or index.rank != 1 or not size or 0 in self.shape(index):
            return None
        times, rest = divmod(self.shape(index)[0], size)
        counting = torch.arange(size, dtype=index.dtype, device="cpu").repeat_interleave(times)
        return times if not rest and torch.equal(self.full(index), counting) else None

    def is_identity_index(self, index: Value, size: int) -> int | None:
        """If the index counts from 0 to size - 1 along one dimension: that one, from the end."""
        shape = self.shape(index)
        if not index.known or math.prod(shape) != size or size not in shape:
            return None
        counting = torch.arange(size, dtype=index.dtype, device="cpu")
        if not torch.equal(self.full(index).reshape(-1), counting):
            return None
        return shape.index(size) - index.rank
