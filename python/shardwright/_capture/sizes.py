"""Sizes that vary from call to call, and the guards under which a graph holds for them.

torch.export traces the inputs' sizes as symbols. Its own symbolic integers are slow, cannot be
hashed, and guard every inequality, so translation wraps them in `Size`.
"""

import itertools
import math
import operator
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

Values = Mapping[str, int]  # Of the symbols, by name.
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_NAMES = {"math": math, "torch": torch}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def is_backed(x: object) -> bool:
    """Whether it is a symbolic number that follows from the inputs' sizes, not from their data."""
    return isinstance(x, SYMBOLIC) and x.node.hint is not None


def varies(x: Any) -> bool:
    return is_backed(x) and bool(x.node.expr.free_symbols)


def hint(x: Any) -> Any:
    """The number that it was in the trace. Asking guards nothing."""
    return x.hint if type(x) is Size else x.node.hint if is_backed(x) else x


def hints(shape: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(hint, shape))


def evaluate(tree: Any, values: Values) -> Any:
    return pytree.tree_map_only(Size, lambda x: x.at(values), tree)


def sizes_in(tree: Any) -> list["Size"]:
    return [leaf for leaf in pytree.tree_leaves(tree) if type(leaf) is Size]


def pin(x: Any) -> Any:
    """The plain number, to which the graph is then bound."""
    if type(x) is Size:
        assert not x.symbols.closed, f"the size {x} has reached code that takes it to be fixed"
        x.symbols.require(f"({x}) == {x.hint}")
        return x.hint
    if is_backed(x):
        return type(x.node.hint)(x)
    return torch.Size(map(int, x)) if type(x) is torch.Size else x


def broadcast(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((n for n in own if n != 1), 1) for own in columns)[::-1]


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        return self.symbols.apply(function, *((other, self) if reflected else (self, other)))

    return method


def _ordering(sign: str) -> Any:
    def method(self: "Size", other: Any) -> bool:
        found = bool(_ORDERS[sign](self.hint, hint(other)))
        self.symbols.require(f"{'' if found else 'not '}({self}) {sign} ({other})")
        return found

    return method


class Size:
    """A number that acts as its `hint`. What is learned of it becomes a guard.

    That it differs from another does not: translation only ever takes equality as a short cut.
    """

    __slots__ = ("_code", "_source", "hint", "names", "symbolic", "symbols")

    def __init__(self, symbols: "Symbols", symbolic: Any) -> None:
        self.symbols, self.symbolic, self.hint = symbols, symbolic, symbolic.node.hint
        self.names = frozenset(map(str, symbolic.node.expr.free_symbols))
        self._source: str = PythonPrinter().doprint(symbolic.node.expr)
        self._code = compile(self._source, "<size>", "eval")

    def at(self, values: Values) -> Any:
        """Under torch.compile, the values may be symbols of its own."""
        found = eval(self._code, _NAMES, values)
        return found if isinstance(found, SYMBOLIC) else type(self.hint)(found)

    def __repr__(self) -> str:
        return self._source

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, int | float | Size):
            return NotImplemented
        found = bool(self.hint == hint(other))
        if found or hint(other) == 0:
            self.symbols.require(f"({self}) {'==' if found else '!='} ({other})")
        return found

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return operator.index(pin(self))

    def __float__(self) -> float:
        return float(pin(self))

    def __neg__(self) -> Any:
        return 0 - self

    __lt__, __le__, __gt__, __ge__ = map(_ordering, _ORDERS)
    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)


class VaryingShape(tuple[Any, ...]):
    """Sizes that happen to be equal guard nothing, unless the whole shapes are."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and hints(self) == hints(other) and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return VaryingShape(found) if isinstance(index, slice) else found


class Symbols:
    """Those of one trace."""

    def __init__(self) -> None:
        self.fake_mode: Any = None
        self.places: dict[str, tuple[str, int]] = {}  # By symbol: an input, and its dimension.
        self.hints: dict[str, int] = {}
        self.closed = False  # Calls are being judged by the guards.
        # Conditions that take longer than arithmetic. Each is given the Constants at some sizes.
        self.checks: list[Callable[[Any], bool]] = []
        self._guards: dict[str, types.CodeType] = {}
        self._sizes: dict[Any, Size] = {}
        self._results: dict[tuple[Any, ...], Any] = {}

    def bind(self, inputs: Mapping[str, torch.Tensor], batch_dims: Sequence[int | None]) -> None:
        """For the start of the trace. It makes one symbol of the inputs' batches."""
        batches = []
        for (name, x), batch_dim in zip(inputs.items(), batch_dims, strict=True):
            for dim, size in enumerate(x.shape):
                if is_backed(size):
                    symbol = str(size.node.expr)  # type: ignore[attr-defined]
                    self.places[symbol], self.hints[symbol] = (name, dim), hint(size)
                    self.fake_mode = x.fake_mode  # type: ignore[attr-defined]
                    batches += [size] * (dim == batch_dim)
        for size in batches[1:]:
            bool(size == batches[0])  # This guard makes them one.

    def of(self, x: Any) -> Any:
        """A Size for a symbolic number that varies, and else the plain number."""
        if not is_backed(x):
            return x
        expression = x.node.expr
        if expression not in self._sizes:
            if not expression.free_symbols:
                return x.node.hint
            self._sizes[expression] = Size(self, x)
        return self._sizes[expression]

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        key = function, *map(repr, operands)
        if key not in self._results:
            own = [x.symbolic if type(x) is Size else x for x in operands]
            self._results[key] = self.of(function(*own))
        return self._results[key]

    def require(self, condition: str) -> None:
        if condition not in self._guards:
            self._guards[condition] = compile(condition, "<guard>", "eval")

    def take_guards(self) -> None:
        """Those that PyTorch has taken so far."""
        known = self.fake_mode.shape_env
        found = [each.expr for each in known.guards]
        deferred = [x.expr for own in known.deferred_runtime_asserts.values() for x in own]
        for symbol, other in known.replacements.items():
            if str(symbol) in self.hints:
                self.require(f"{symbol} == {PythonPrinter().doprint(other)}")
        for symbol, bounds in known.var_to_range.items():
            deferred += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
            deferred += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
        found += [x for x in deferred if self.hints.keys() >= set(map(str, x.free_symbols))]
        for each in found:
            self.require(PythonPrinter().doprint(each))

    def values_at(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """`shapes` are by input."""
        return {symbol: shapes[name][dim] for symbol, (name, dim) in self.places.items()}

    def broken(self, values: Values) -> list[str]:
        """The guards that fail, without the `checks`."""
        found = []
        for condition, code in self._guards.items():
            try:
                holds = eval(code, _NAMES, values)
            except (ArithmeticError, NameError, ValueError):  # An earlier guard kept it from that.
                holds = False
            found += [] if holds else [condition]
        return found
