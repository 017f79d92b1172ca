"""Constants such as masks, when the sizes vary.

Translation looks at their values at the traced sizes: it recognises a causal mask, or leaves out a
dimension along which nothing changes. Each such finding becomes a check for other sizes. Most
constants are then just the leading corner of what they were, which keeps all findings true.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from shardwright._capture import sizes
from shardwright._capture.aten import aten, is_pointwise, name_of
from shardwright._capture.constants import Band, Constants
from shardwright._capture.ir import Formula, Value, values_in
from shardwright._capture.sizes import Symbols, Values

_KEEPING_PLACES = {"alias", "clone", "contiguous", "detach", "tril", "triu", "unsqueeze"}
_ADDING_ONES = {"view", "reshape", "_unsafe_view", "squeeze"}


def _keeps_places(value: Value, formula: Formula) -> bool:
    """Whether each element follows from its own index, and from the operands' elements there."""
    name, args = name_of(formula.target), formula.args
    if name == "expand":
        return True
    if name == "arange":
        return not sizes.sizes_in([args[:1], args[2:]] if len(args) > 1 else [])
    if name == "slice":
        start, _, step = (*args[2:], None, None, None)[:3]
        return not sizes.sizes_in([start, step]) and (start or 0) >= 0
    if name in _ADDING_ONES:
        ends = ([repr(n) for n in x.shape if repr(n) != "1"] for x in (value, args[0]))
        return next(ends) == next(ends)
    plain = not sizes.sizes_in([args, formula.kwargs])
    return plain and (name in _KEEPING_PLACES or is_pointwise(formula.target))


class Corners:
    """Tells whether constants at smaller sizes are corners of those at the traced sizes."""

    def __init__(self, traced: Values) -> None:
        self._traced = Constants(traced)
        self._varies: dict[Value, bool] = {}
        self._leaves: dict[Value, frozenset[Value]] = {}

    def varies(self, value: Value) -> bool:
        if value not in self._varies:
            arguments = value.formula[1:3] if value.formula else ()
            own = bool(sizes.sizes_in([list(value.shape), arguments]))
            self._varies[value] = own or any(map(self.varies, values_in(arguments)))
        return self._varies[value]

    def _unsure(self, value: Value) -> frozenset[Value]:
        """It is a corner if these are, which only their values can tell."""
        if value not in self._leaves:
            found: frozenset[Value] = frozenset()
            if value.formula and self.varies(value):
                operands = values_in(value.formula[1:3])
                own = _keeps_places(value, value.formula)
                found = found.union(*map(self._unsure, operands)) if own else frozenset([value])
            self._leaves[value] = found
        return self._leaves[value]

    def holds(self, value: Value, now: Constants) -> bool:
        shape = now.shape(value)
        fits = all(n <= most for n, most in zip(shape, self._traced.shape(value), strict=True))
        return fits and all(self._is_equal(each, now) for each in self._unsure(value))

    def _is_equal(self, value: Value, now: Constants) -> bool:
        shape, whole = now.shape(value), self._traced.smallest(value)
        if any(n > most for n, most in zip(shape, self._traced.shape(value), strict=True)):
            return False
        corner = whole[tuple(map(slice, shape))]
        return torch.equal(*torch.broadcast_tensors(corner, now.smallest(value)))


class GuardedConstants:
    """What Constants is to a translation in which sizes vary."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols, self._traced = symbols, Constants(symbols.hints)
        self.corners = Corners(symbols.hints)
        self._checked: set[Hashable] = set()

    def _check(self, key: Hashable, value: Value, again: Callable[[Constants], bool]) -> None:
        corners = self.corners
        if corners.varies(value) and (key, value) not in self._checked:
            self._checked.add((key, value))
            self._symbols.checks.append(lambda now: corners.holds(value, now) or again(now))

    def smallest(self, value: Value) -> Tensor:
        found = self._traced.smallest(value)
        if self.corners.varies(value):
            for symbol, size in self._symbols.hints.items():
                self._symbols.require(f"{symbol} == {size}")
        return found

    def full(self, value: Value) -> Tensor:
        return self.smallest(value).expand(sizes.hints(value.shape))

    def table(self, value: Value) -> Value | None:
        """Of a value that varies: the least that broadcasts to it."""
        if not self.corners.varies(value):
            return None
        table, kept = value, self._traced.smallest(value).shape
        dims = [d for d, n in enumerate(value.shape) if kept[d] == 1 < sizes.hint(n)]
        for dim in dims:
            shape = (*table.shape[:dim], 1, *table.shape[dim + 1 :])
            formula = Formula(aten.slice.Tensor, [table, dim, 0, 1], {}, 0)
            table = Value(shape, value.dtype, "constant", formula=formula)
        if dims:
            self._check(
                "table", value, lambda now: all(now.smallest(value).shape[d] == 1 for d in dims)
            )
        copy = Formula(aten.alias.default, [table], {}, 0)
        return Value(table.shape, table.dtype, "constant", formula=copy)

    def _ask(self, question: str, value: Value, *numbers: Any) -> Any:
        """No answer guards nothing, since translation then takes the way that is always right."""
        found = getattr(self._traced, question)(value, *sizes.hints(numbers))

        def again(now: Constants) -> bool:
            return bool(
                getattr(now, question)(value, *sizes.evaluate(numbers, now.values)) == found
            )

        if found is not None:
            self._check(question, value, again)
        return found

    def uniform(self, value: Value) -> float | None:
        number: float | None = self._ask("uniform", value)
        return number

    def band(self, mask: Value, queries: Any, keys: Any) -> Band | None:
        found: Band | None = self._ask("band", mask, queries, keys)
        return found if found is None or not found.causal or queries == keys else None

    def repeats(self, index: Value, size: Any) -> int | None:
        times: int | None = self._ask("repeats", index, size)
        return times if times and index.numel() == times * size else None

    def is_identity_index(self, index: Value, size: Any) -> int | None:
        dim: int | None = self._ask("is_identity_index", index, size)
        return dim if dim is not None and index.numel() == size else None
