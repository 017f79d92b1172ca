"""A plan's layouts at other sizes than its own.

A split names the factors outside and inside the one that it splits by their planned sizes, and
leaves out the inner ones if it is even. The graph's reshapes say which symbols those numbers are.
"""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardwright._capture.ir import Unsupported
from shardwright._capture.sizes import Size, Values, evaluate, hint
from shardwright._runtime.batch_rows import BatchRows
from shardwright._runtime.late import Late, SizeVariesError
from shardwright._spmd.layout import Axes, Layout, Split

Number = Any  # An int or a Size.


def _prefixes(shape: Sequence[Number]) -> list[Number]:
    return list(itertools.accumulate(shape, operator.mul, initial=1))


def _divides(part: Number, whole: Number) -> bool:
    return not hint(whole) % hint(part)


class Cuts:
    """For each size that varies, the products of the factors that it may start with."""

    def __init__(self, reshapes: Iterable[tuple[Sequence[Number], Sequence[Number]]]) -> None:
        self._direct: dict[str, dict[str, Number]] = collections.defaultdict(dict)
        for pair in {repr(pair): pair for pair in reshapes}.values():
            for own, other in (pair, pair[::-1]) if 0 not in map(hint, pair[0]) else ():
                for before, size in zip(_prefixes(own), own, strict=False):
                    self._note(before, size, _prefixes(other))

    def _note(self, before: Number, size: Number, ends: Sequence[Number]) -> None:
        for end in ends if type(size) is Size else ():
            cut = end // before
            if _divides(before, end) and 1 < hint(cut) < hint(size) and _divides(cut, size):
                self._direct[repr(size)][repr(cut)] = cut

    def of(self, size: Number) -> list[Number]:
        found = {"1": 1, repr(size): size}
        for cut in self._direct.get(repr(size), {}).values():
            own = [*self.of(cut), *(cut * each for each in self.of(size // cut))]
            found |= {repr(each): each for each in own}
        return list(found.values())

    def at(self, size: Size, number: int, values: Values, pick: Any) -> Number:
        """The cut that is so large when the symbols have these values. A factor that is then 1
        makes several so, of which `pick` takes the min or the max."""
        found = [cut for cut in self.of(size) if evaluate(cut, values) == number]
        if not found and repr(size // number * number) == repr(size):
            return number
        if not found:
            raise Unsupported(f"the plan splits a factor of {size} that no reshape has")
        best = pick(found, key=hint)
        for cut in found:
            if cut is not best and hint(cut) == hint(best):
                size.symbols.require(f"({cut}) == ({best})")
        return best


class Part(NamedTuple):
    """A Split, with the factor that it splits."""

    dim: int
    outer: Number
    factor: Number
    inner: Number
    order: int


def parts_of(
    layout: Layout, shape: Sequence[Number], cuts: Cuts, values: Values
) -> dict[int, Part]:
    """By axis. The layout has this `shape` at those values."""
    found, splits = {}, layout.splits()
    for axis, (dim, outer, inner, order, _) in splits.items():
        size, end = shape[dim], layout.shape[dim] // inner
        if type(size) is not Size:
            found[axis] = Part(dim, outer, end // outer, inner, order)
            continue
        nested = (a for a, other in splits.items() if other[:3] == (dim, outer, inner))
        ways = math.prod(layout.mesh.sizes[a] for a in nested)
        ends = [evaluate(cut, values) for cut in cuts.of(size)]
        end = min([end, *(n for n in ends if n % (outer * ways) == 0 and end % n == 0)])
        first = cuts.at(size, outer, values, max)
        last = cuts.at(size, end, values, min) if end < layout.shape[dim] else size
        found[axis] = Part(dim, first, last // first, size // last, order)
    return found


class _Shape(Sequence[int]):
    """It gives only the sizes that do not vary."""

    def __init__(self, sizes: Sequence[Number]) -> None:
        self._sizes = tuple(sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, index: Any) -> Any:
        found = self._sizes[index]
        if Size in map(type, found if isinstance(index, slice) else [found]):
            raise SizeVariesError
        return found

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, tuple) and self[:] == other)


@dataclass(frozen=True)
class VaryingLayout(Layout):
    """For generating code. Reading a size that varies raises SizeVariesError."""

    sizes: tuple[Number, ...]
    parts: dict[int, Part]
    by_rows: Axes  # That split the batch as it is fed, outermost first.
    micro_dim: int | None  # The one that micro-batches divide.

    __hash__, __eq__ = object.__hash__, object.__eq__

    @staticmethod
    def of(
        layout: Layout,
        shape: Sequence[Number],
        parts: dict[int, Part],
        batch: Number,
        fed: Axes,
        micro_dim: int | None,
    ) -> "VaryingLayout":
        def is_fed(numbered: tuple[int, int]) -> bool:
            part = parts.get(numbered[1])
            return part is not None and part.order == numbered[0] and part.factor is batch

        varies = type(batch) is Size
        axes = tuple(axis for _, axis in itertools.takewhile(is_fed, enumerate(fed * varies)))
        hidden: Any = _Shape(shape)
        own = tuple(shape), parts, axes, micro_dim
        return VaryingLayout(layout.mesh, hidden, layout.placements, *own)

    @functools.cached_property
    def late(self) -> Late:
        return Late(lambda sizes: sizes.layout(self))

    def at(self, whole: Values, micro: Values, rows: BatchRows) -> Layout:
        """For a micro-batch that has these `rows`, and in which the symbols are `micro`."""
        some = {symbol: max(size, 1) for symbol, size in micro.items()}

        def plain(number: Number, dim: int, values: Values) -> int:
            own = values if dim == self.micro_dim else whole
            found: int = number.at(own) if type(number) is Size else number
            return found

        placements = list(self.placements)
        for axis, (dim, outer, _, inner, order) in self.parts.items():
            counts = rows.split_counts(order) if axis in self.by_rows else ()
            ends = plain(outer, dim, some), plain(inner, dim, some)
            placements[axis] = Split(dim, *ends, order, counts)
        shape = tuple(plain(size, dim, micro) for dim, size in enumerate(self.sizes))
        return Layout(self.mesh, shape, tuple(placements))

    def position(self, axis: int) -> tuple[Number, Number]:
        """Of a split, among all the tensor's factors: the product of those outside, and its own."""
        part = self.parts[axis]
        return _prefixes(self.sizes)[part.dim] * part.outer, part.factor
