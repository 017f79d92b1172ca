"""Captures a model again for sizes at which its code takes another branch.

That may be at a length of 1, or below a sliding window. The capture is made at the largest sizes
that break the same guards, so that it serves the whole branch.
"""

import bisect
import contextlib
import dataclasses
import warnings

from shardwright._capture.arguments import Call
from shardwright._errors import BadInputError
from shardwright._runtime.feeding import Shapes
from shardwright._runtime.resizing import Resizing
from shardwright._runtime.variant_cache import Bound, Variants

_MOST_BRANCHES = 8
_MISSES_BEFORE_WARNING = 3


def _largest_alike(base: Resizing, shapes: Shapes) -> Shapes:
    """Sizes that are equal, and have the same limit, grow together."""
    limits, broken = [x.shape for x in base.call.inputs.values()], base.broken(shapes)
    pairs = [list(zip(*own, strict=True)) for own in zip(shapes, limits, strict=True)]
    sizes = {pair: pair[0] for own in pairs for pair in own}

    def at(changed: dict[tuple[int, int], int]) -> Shapes:
        return tuple(tuple((sizes | changed)[pair] for pair in own) for own in pairs)

    for pair in sizes:

        def differs(size: int, pair: tuple[int, int] = pair) -> bool:
            return base.broken(at({pair: size})) != broken

        now, most = pair
        top = next((n for n in (most, most - 1) if n > now and not differs(n)), None)
        found = top or now + bisect.bisect(range(now + 1, most), False, key=differs)
        sizes[pair] = now if differs(found) else found
    return at({})


def _readable(base: Resizing, condition: str) -> str:
    for symbol in sorted(base.symbols.places, key=len, reverse=True):
        name, dim = base.symbols.places[symbol]
        condition = condition.replace(symbol, f"{name}.shape[{dim}]")
    return condition


class Branches:
    """Those of one variant."""

    def __init__(self, variants: Variants, planned: Bound) -> None:
        self._variants, self._planned = variants, planned.variant
        self._base = planned.variant.resizing  # At the planned sizes, with the most symbols.
        self._known: list[tuple[Variants, Resizing]] = []  # The last to be used is first.
        self._tried: set[tuple[str, ...]] = set()
        self._misses = 0

    def _add(self, call: Call) -> Resizing:
        variants = self._variants.for_call(call, self._planned.places)
        self._known.insert(0, (variants, variants.current().variant.resizing))
        del self._known[_MOST_BRANCHES:]
        return self._known[0][1]

    def _find(self, shapes: Shapes) -> Bound | None:
        for index, (variants, resizing) in enumerate(self._known):
            if not resizing.broken(shapes):
                bound: Bound = variants.current()
                self._known.pop(index)
                self._known.insert(0, (variants, bound.variant.resizing))
                if not bound.variant.resizing.broken(shapes):
                    return bound
        return None

    def serving(self, shapes: Shapes) -> Bound:
        if found := self._find(shapes):
            return found
        call = self._base.call
        differing = {
            (name, dim)
            for (name, x), shape in zip(call.inputs.items(), shapes, strict=True)
            for dim, size in enumerate(shape)
            if size != x.shape[dim]
        }
        if not differing <= call.varying:
            call = dataclasses.replace(call, varying=call.varied().varying | differing)
            self._base = self._add(call)
            if found := self._find(shapes):
                return found
        broken = self._base.broken(shapes)
        if self._base.plan is None:
            call = dataclasses.replace(call, varying=frozenset())
        elif broken not in self._tried:
            self._tried.add(broken)
            with contextlib.suppress(BadInputError):  # The model need not run at those sizes.
                self._add(call.with_shapes(_largest_alike(self._base, shapes)))
            if found := self._find(shapes):
                return found
        self._misses += 1
        if self._misses == _MISSES_BEFORE_WARNING:
            cause = broken[0]
            if self._base.plan:
                cause = f"its code counts on {_readable(self._base, cause)}"
            warnings.warn(
                f"the model is captured again for each shape of batch, which is slow, because "
                f"{cause}; pad batches to a few shapes, or keep int() and range() off sizes",
                stacklevel=2,
            )
        self._add(call.with_shapes(shapes))
        exact: Bound = self._known[0][0].current()
        return exact
