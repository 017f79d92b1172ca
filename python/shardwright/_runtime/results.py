"""Returns a call's results in the form in which its inputs were fed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright._plan import Plan
from shardwright._runtime.batch_rows import BatchRows, Place
from shardwright._runtime.feeding import OWN_ROWS, WHOLE
from shardwright._runtime.sharding import as_dtensor
from shardwright._spmd import resharding
from shardwright._spmd.groups import Group, Rank
from shardwright._spmd.layout import Layout

_TOLERATED = 1.01  # Of the limit. No peak is estimated more closely.


def place_of(ending: Layout) -> Place | None:
    """An output is split by its samples alone."""
    splits = ending.splits().values()
    return min((Place(split.dim, split.outer) for split in splits), default=None)


class WholeResults(NamedTuple):
    """Those that a plan made for feeding rows does not count."""

    size: int  # In bytes, at the plan's own sizes.
    plan: Plan

    def excess(self, share: float, trains: bool) -> int:
        """The bytes by which they pass the limit, for inputs of that `share` of the plan's."""
        cost = self.plan._fields["cost"]
        limit, saved = int(cost["memory_limit_bytes"]), int(cost["memory"]["activation_bytes"])
        peak = self.plan.peak_memory_bytes - saved * (1 - share * trains) + share * self.size
        # A rank's own part of them shrinks too. Half of `size` may be their gradients.
        own = min(self.size / 2 / self.plan.world_size, int(cost["memory"]["temporary_bytes"]))
        peak -= own * max(1 - share, 0)
        return round(peak - limit) if self.plan.fits and peak > _TOLERATED * limit else 0


class Output:
    """Turns a shard of one output into what the caller gets."""

    def __init__(self, ending: Layout, place: Place | None, rows: BatchRows, rank: Rank) -> None:
        """The caller has these `rows` of the batch, which the output has at `place`."""
        self._ending, self._rank = ending, rank
        whole, axes = Layout.whole(ending.shape, rank.mesh), tuple(ending.splits())
        self._gather = resharding.Step(ending, whole, axes, rank) if axes else None
        self.has_rows = bool(place and rows.axes)
        self._to_own: list[resharding.Step] = []
        if place and rows.axes:
            own = rows.layout(ending.shape, place)
            members = rank.mesh.group(rank.at, rows.axes)
            if axes != rows.axes or any(
                own.local_shape(x) != ending.local_shape(x) for x in members
            ):
                self._to_own = [self._gather] if self._gather else []
                self._to_own.append(resharding.Step(whole, own, rows.axes, rank))
        self.share = len(rows.own(rank.at)) / max(rows.total, 1) if self.has_rows else 1.0
        self.feeders: Group | None = None  # The ranks over which its gradient is averaged.
        self._plain = all(x.inner == 1 and not x.counts for x in ending.splits().values())

    def give(self, x: Tensor, way: str) -> Tensor:
        if way == OWN_ROWS:
            for step in self._to_own:
                x = step(x)
            # As under DDP, each rank's loss is a mean over its own rows.
            return resharding.paired(x, resharding.unchanged, self._weigh)
        if self._gather is None:
            return x
        if way == WHOLE or not self._plain:
            return self._gather(x)
        return as_dtensor(x, self._ending, self._rank.device_mesh)

    def _weigh(self, gradient: Tensor) -> Tensor:
        own = gradient * self.share if self.share else torch.zeros_like(gradient)
        return self.feeders.all_reduce(own) if self.feeders else own


def share_gradients(results: Sequence[Output], rows: BatchRows, rank: Rank) -> None:
    """Once ranks get rows of their own, their losses differ, and so do the gradients that they
    return for the other results."""
    if not any(each.has_rows for each in results):
        return
    for each in results:
        if not each.has_rows:
            each.share = len(rows.own(rank.at)) / max(rows.total, 1)
            each.feeders = rank.group(rows.axes)
