"""The parts of a batch. Micro-batch j of m has the samples j, j + m, j + 2m and so on, so that a
rank's samples of all micro-batches are one run of the whole batch."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shardwright._capture.ir import Value
from shardwright._spmd.layout import Layout, Shape, Split

if TYPE_CHECKING:
    from shardwright._runtime.totals import Totals


class Share(NamedTuple):
    """What one group of devices has of a batch."""

    section: int
    rows: range
    total: int
    leads: bool  # No replica comes before it.


@dataclass(frozen=True)
class MicroBatch:
    index: int = 0
    # By operator number: the labels of the whole batch that its mean loss divides by.
    counts: Mapping[int, Tensor] = field(default_factory=dict)
    # If its backward pass through this stage is split: where the second part starts. See deferral.
    cuts: list[Tensor] | None = None
    totals: "Totals | None" = None
    settles: bool = True  # It is the one that has the gradients of what has no batch.
    share: Share | None = None
    notes: dict[Any, Any] = field(default_factory=dict)  # What one kernel leaves for the next.
    sizes: Any = field(default=None, kw_only=True)  # For code that runs at any size; see late.py.


class BatchPart(NamedTuple):
    """Where a tensor has the batch: the middle of `dim`, seen as [outer, batch, inner]."""

    dim: int
    outer: int
    inner: int
    parts: int

    def _apart(self, x: Tensor, parts: int) -> Tensor:
        samples = x.shape[self.dim] // (self.outer * parts * self.inner)
        return torch.unflatten(x, self.dim, (self.outer, samples, parts, self.inner))

    def take(self, x: Tensor, index: int) -> Tensor:
        own = self._apart(x, self.parts).select(self.dim + 2, index)
        return own.flatten(self.dim, self.dim + 2).contiguous()

    def room_for(self, part: Tensor) -> Tensor:
        shape = [n * self.parts if d == self.dim else n for d, n in enumerate(part.shape)]
        return part.new_empty(shape)

    def put(self, whole: Tensor, index: int, part: Tensor) -> None:
        self._apart(whole, self.parts).narrow(self.dim + 2, index, 1).copy_(self._apart(part, 1))


class UnevenPart(NamedTuple):
    """A BatchPart of any batch. The tensor has these `runs` of rows, each dealt by itself."""

    dim: int
    outer: int
    inner: int
    parts: int
    runs: tuple[int, ...]

    def _apart(self, x: Tensor, rows: int) -> Tensor:
        return torch.unflatten(x, self.dim, (self.outer, rows, self.inner))

    def _places(self, index: int) -> tuple[Any, ...]:
        ends = itertools.pairwise(itertools.accumulate(self.runs, initial=0))
        rows = [row for start, end in ends for row in range(start + index, end, self.parts)]
        own = (
            rows
            if len(self.runs) > 1 and rows
            else slice(index, None, self.parts)
            if rows
            else slice(0)
        )
        return (*[slice(None)] * (self.dim + 1), own)

    def take(self, x: Tensor, index: int) -> Tensor:
        own = self._apart(x, sum(self.runs))[self._places(index)]
        return own.flatten(self.dim, self.dim + 2).contiguous()

    def room_for(self, part: Tensor) -> Tensor:
        size = self.outer * sum(self.runs) * self.inner
        return part.new_empty([size if d == self.dim else n for d, n in enumerate(part.shape)])

    def put(self, whole: Tensor, index: int, part: Tensor) -> None:
        rows = part.shape[self.dim] // (self.outer * self.inner)
        self._apart(whole, sum(self.runs))[self._places(index)] = self._apart(part, rows)


def own_rows(x: Tensor, micro_batch: MicroBatch, *, where: BatchPart) -> Tensor:
    """A replica's, of a table for the whole batch."""
    assert micro_batch.share is not None
    _, rows, total, _ = micro_batch.share
    apart = torch.unflatten(x, where.dim, (where.outer, total, -1))
    return apart.narrow(where.dim + 1, rows.start, len(rows)).flatten(where.dim, where.dim + 2)


def take_part(x: Tensor, micro_batch: MicroBatch, *, where: BatchPart) -> Tensor:
    return where.take(x, micro_batch.index)


class Batching:
    """What a schedule says of the micro-batches."""

    def __init__(self, schedule: Mapping[str, Any]) -> None:
        self.count = max(int(schedule["micro_batches"]), 1)
        self.parts = max(int(schedule["batch_parts"]), 1)  # Of which a replica runs `count`.
        self.share: Share | None = None
        self.totals, self.late = set(schedule["totals"]), set(schedule["late_values"])
        self.nonlinear = set(schedule["nonlinear_outputs"])
        self._parts = {
            name: BatchPart(own["dim"], int(own["outer"]), int(own["inner"]), self.count)
            for name, own in schedule["batches"].items()
        }

    def sizes(self, index: int) -> Any:
        """Those of a micro-batch. The code for the planned ones needs none."""

    def where(self, value: Value) -> BatchPart | None:
        return self._parts.get(value.name)

    def shape(self, value: Value) -> Shape:
        where = self.where(value)
        return tuple(
            n // self.parts if where and d == where.dim else n for d, n in enumerate(value.shape)
        )

    def whole_layout(self, value: Value, layout: Layout) -> Layout:
        """Of all the micro-batches together, each being split by its samples alone."""
        where, ways = self.where(value), 1
        for axis in layout.splits():
            ways *= layout.mesh.sizes[axis]
        placements = layout.placements
        if where and layout.shape[where.dim] // where.inner % ways:
            inner = where.inner * self.count
            placements = tuple(
                p._replace(inner=inner) if isinstance(p, Split) else p for p in placements
            )
        sizes = enumerate(layout.shape)
        shape = tuple(n * self.count if where and d == where.dim else n for d, n in sizes)
        return replace(layout, shape=shape, placements=placements)

    def join(self, value: Value, joined: Tensor | None, index: int, part: Tensor) -> Tensor:
        """Adds a micro-batch's output to those before it. Without the batch, the last is right."""
        where = self.where(value)
        if where is None:
            return part
        joined = where.room_for(part) if joined is None else joined
        where.put(joined, index, part)
        return joined

    def settles(self, index: int) -> bool:
        return index + 1 == self.count and (self.share is None or self.share.leads)

    def gradients(
        self, values: Sequence[Value], whole: Sequence[Tensor | None], index: int
    ) -> list[Tensor | None]:
        """One micro-batch's share of the gradients of some outputs."""

        def share(value: Value, x: Tensor) -> Tensor:
            if where := self.where(value):
                return where.take(x, index)
            return x if value.name in self.late or self.settles(index) else torch.zeros_like(x)

        return [None if x is None else share(own, x) for own, x in zip(values, whole, strict=True)]
