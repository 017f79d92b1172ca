"""How the rows of one call's batch lie on the ranks."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from shardwright._spmd.layout import Axes, Coordinates, Layout, Mesh, Shape, Split


class Place(NamedTuple):
    """Where a tensor has the batch: the middle of `dim`, seen as [outer, batch, inner]."""

    dim: int
    outer: int = 1


def _chunks(total: int, ways: tuple[int, ...]) -> tuple[int, ...]:
    """As torch.chunk divides, by each of `ways` in turn."""
    counts = [total]
    for n in ways:
        steps = [(count, -(-count // n)) for count in counts]
        counts = [min(step, max(count - i * step, 0)) for count, step in steps for i in range(n)]
    return tuple(counts)


@dataclass(frozen=True)
class BatchRows:
    """Each position along `axes` has one run of the batch, of so many rows."""

    mesh: Mesh
    axes: Axes
    counts: tuple[int, ...]

    @staticmethod
    def planned(batch: int, mesh: Mesh, micro_batches: int) -> "BatchRows":
        axes = tuple(Layout.by_batch([batch], 0, mesh, micro_batches).splits())
        each = _chunks(batch // micro_batches, tuple(mesh.sizes[axis] for axis in axes))
        return BatchRows(mesh, axes, tuple(count * micro_batches for count in each))

    @property
    def total(self) -> int:
        return sum(self.counts)

    @property
    def _ways(self) -> tuple[int, ...]:
        return tuple(self.mesh.sizes[axis] for axis in self.axes)

    def with_counts(self, counts: tuple[int, ...]) -> "BatchRows":
        return BatchRows(self.mesh, self.axes, counts)

    def dealt(self, total: int) -> "BatchRows":
        """A batch of this size, which gives no rank more rows than the fullest has here."""
        return self if total == self.total else self.with_counts(_chunks(total, self._ways))

    def own(self, at: Coordinates) -> range:
        position = self.mesh.position(at, self.axes)
        start = sum(self.counts[:position])
        return range(start, start + self.counts[position])

    def split_counts(self, order: int) -> tuple[int, ...]:
        """Those of the split by axis number `order`: none if it divides as torch.chunk does."""
        run = math.prod(self._ways[order + 1 :])
        if self.counts == _chunks(self.total, self._ways):
            return ()
        ends = [0, *itertools.accumulate(self.counts)][::run]
        return tuple(end - start for start, end in itertools.pairwise(ends))

    def layout(self, shape: Shape, place: Place) -> Layout:
        inner = max(shape[place.dim] // max(place.outer * self.total, 1), 1)
        splits = {
            axis: Split(place.dim, place.outer, inner, order, self.split_counts(order))
            for order, axis in enumerate(self.axes)
        }
        placements = tuple(splits.get(axis, "I") for axis in range(len(self.mesh.sizes)))
        return Layout(self.mesh, tuple(shape), placements)
