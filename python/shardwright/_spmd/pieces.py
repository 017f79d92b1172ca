"""Cuts a rank's shard into one piece for each member of a group, and joins such pieces.

Member j's piece is what this rank has under one layout and j has under another, in the tensor's own
row-major order. Every collective between two layouts is then an exchange of flat pieces.
"""

import itertools
import math
from typing import Protocol

import torch
from torch import Tensor

from shardwright._spmd.layout import Axes, Coordinates, Layout, Shape


class Pieces(Protocol):
    sizes: list[int]  # The elements of each piece.

    def pack(self, shard: Tensor, padded: bool) -> Tensor:
        """The pieces end to end; if `padded`, each filled up to the size of the largest."""

    def unpack(self, flat: Tensor, padded: bool) -> Tensor:
        """The inverse of `pack`."""

    def take(self, shard: Tensor, member: int) -> Tensor:
        """A copy of one piece."""

    def place(self, flat: Tensor, member: int) -> Tensor:
        """A shard that is zero but for one piece."""


def cut(own: Layout, other: Layout, axes: Axes, at: Coordinates) -> Pieces:
    return _Even.of(own, other, axes, at) or _Uneven(own, other, axes, at)


def pad(flat: Tensor, size: int) -> Tensor:
    missing = size - flat.numel()
    return torch.cat([flat, flat.new_zeros(missing)]) if missing else flat


def _digits(layout: Layout, dim: int) -> dict[int, int] | None:
    """If all splits are even, each axis picks a digit of the index: the size outside it."""
    outside: dict[int, int] = {}
    ways = 1
    for axis, split in sorted(layout.splits([dim]).items(), key=lambda item: item[1]):
        ways = ways if split.order else 1
        outside[axis] = split.outer * ways
        ways *= layout.mesh.sizes[axis]
        if split.counts or layout.shape[dim] // (split.outer * split.inner) % ways:
            return None
    return outside


class _Even:
    """The pieces are a view of the shard, whose leading dimensions are the group's axes."""

    def __init__(self, shape: Shape, view: list[int], leading: list[int]) -> None:
        self._shape, self._view = shape, view
        self._order = leading + [d for d in range(len(view)) if d not in leading]
        self._group = [view[d] for d in leading]
        self.sizes = [math.prod(view) // math.prod(self._group)] * math.prod(self._group)

    @staticmethod
    def of(own: Layout, other: Layout, axes: Axes, at: Coordinates) -> "_Even | None":
        shape = own.local_shape(at)
        view: list[int] = []
        leading = {}
        for dim, size in enumerate(own.shape):
            if not any(axis in axes for each in (own, other) for axis in each.splits([dim])):
                view.append(shape[dim])
                continue
            mine, theirs = _digits(own, dim), _digits(other, dim)
            if mine is None or theirs is None:
                return None
            digits = [(outside, axis, False) for axis, outside in mine.items()]
            digits += [(outside, axis, True) for axis, outside in theirs.items() if axis in axes]
            covered = 1
            for outside, axis, present in sorted(digits):
                if outside % covered:
                    return None
                view.append(outside // covered)
                if present:
                    leading[axis] = len(view)
                    view.append(own.mesh.sizes[axis])
                covered = outside * own.mesh.sizes[axis]
            view.append(size // covered)
        return _Even(shape, view, [leading[axis] for axis in axes])

    def _by_member(self, shard: Tensor) -> Tensor:
        return shard.reshape(self._view).permute(self._order)

    def _index(self, member: int) -> tuple[int, ...]:
        sizes = self._group
        return tuple(member // math.prod(sizes[i + 1 :]) % n for i, n in enumerate(sizes))

    def pack(self, shard: Tensor, padded: bool) -> Tensor:
        return self._by_member(shard).reshape(-1)

    def unpack(self, flat: Tensor, padded: bool) -> Tensor:
        back = sorted(range(len(self._order)), key=self._order.__getitem__)
        by_member = flat.view([self._view[d] for d in self._order])
        return by_member.permute(back).contiguous().view(self._shape)

    def take(self, shard: Tensor, member: int) -> Tensor:
        piece = self._by_member(shard)[self._index(member)]
        return piece.clone(memory_format=torch.contiguous_format).view(-1)

    def place(self, flat: Tensor, member: int) -> Tensor:
        shard = flat.new_zeros(self._shape)
        piece = self._by_member(shard)[self._index(member)]
        piece.copy_(flat.view(piece.shape))
        return shard


def shared_runs(mine: list[range], theirs: list[range]) -> list[slice]:
    """Where the indices that both have lie among mine."""
    shared: list[slice] = []
    offset = first = 0
    for run in mine:
        while first < len(theirs) and theirs[first].stop <= run.start:
            first += 1
        for other in itertools.islice(theirs, first, None):
            if other.start >= run.stop:
                break
            start = offset + max(other.start - run.start, 0)
            stop = offset + min(other.stop, run.stop) - run.start
            if shared and shared[-1].stop == start:
                start = shared.pop().start
            shared.append(slice(start, stop))
        offset += len(run)
    return shared


class _Uneven:
    """Each piece is a list of runs along each dimension of the shard."""

    def __init__(self, own: Layout, other: Layout, axes: Axes, at: Coordinates) -> None:
        self._shape = own.local_shape(at)
        mine = [own.runs(dim, at) for dim in range(len(own.shape))]
        self._runs = [
            [shared_runs(runs, other.runs(dim, member)) for dim, runs in enumerate(mine)]
            for member in own.mesh.group(at, axes)
        ]
        self._shapes = [
            [sum(run.stop - run.start for run in runs) for runs in piece] for piece in self._runs
        ]
        self.sizes = [math.prod(shape) for shape in self._shapes]
        # Chunks of the first dimension, of which only the last are short, need no copy.
        self._in_order = all(
            size == 0
            or (shape[1:] == list(self._shape[1:]) and len(piece[0]) == 1)
            and piece[0][0].start == member * self._shapes[0][0]
            for member, (size, shape, piece) in enumerate(
                zip(self.sizes, self._shapes, self._runs, strict=True)
            )
        ) and self.sizes[0] == max(self.sizes)

    def _piece(self, shard: Tensor, member: int) -> Tensor:
        if self.sizes[member] == 0:
            return shard.new_empty(0)
        for dim, runs in enumerate(self._runs[member]):
            parts = [shard.narrow(dim, run.start, run.stop - run.start) for run in runs]
            shard = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
        return shard.reshape(-1)

    def _write(self, shard: Tensor, flat: Tensor, member: int) -> None:
        if self.sizes[member] == 0:
            return
        piece = flat.view(self._shapes[member])
        by_dim = []
        for runs in self._runs[member]:
            ends = [0, *itertools.accumulate(run.stop - run.start for run in runs)]
            by_dim.append([(run, slice(ends[i], ends[i + 1])) for i, run in enumerate(runs)])
        for box in itertools.product(*by_dim):
            shard[tuple(there for there, _ in box)] = piece[tuple(here for _, here in box)]

    def pack(self, shard: Tensor, padded: bool) -> Tensor:
        widths = [max(self.sizes)] * len(self.sizes) if padded else self.sizes
        if self._in_order:
            return pad(shard.reshape(-1), sum(widths))
        return torch.cat([pad(self._piece(shard, j), width) for j, width in enumerate(widths)])

    def unpack(self, flat: Tensor, padded: bool) -> Tensor:
        if self._in_order:
            return flat[: sum(self.sizes)].view(self._shape)
        shard = flat.new_empty(self._shape)
        widths = [max(self.sizes)] * len(self.sizes) if padded else self.sizes
        for member, own in enumerate(flat.split(widths)):
            self._write(shard, own[: self.sizes[member]], member)
        return shard

    def take(self, shard: Tensor, member: int) -> Tensor:
        return self._piece(shard, member).clone(memory_format=torch.contiguous_format)

    def place(self, flat: Tensor, member: int) -> Tensor:
        shard = flat.new_zeros(self._shape)
        self._write(shard, flat, member)
        return shard
