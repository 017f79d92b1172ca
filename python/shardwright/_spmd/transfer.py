"""Moves a tensor between meshes. Each slice goes straight to the ranks that need it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright._spmd.layout import Coordinates, Layout, Shape
from shardwright._spmd.pieces import shared_runs

Region = list[list[slice]]  # Of a shard: some runs of each dimension.
_GRADIENT_STATES: dict[Any, str] = {"R": "P", "P": "I"}


class Window(NamedTuple):
    """Along `dim`, a mesh has only `length` indices from `start` of each `period`."""

    dim: int
    start: int
    length: int
    period: int

    def widen(self, run: range) -> list[range]:
        """The whole tensor's indices for these of the mesh's."""
        periods = range(run.start // self.length, (run.stop - 1) // self.length + 1) if run else ()
        return [
            range(
                i * self.period + self.start + max(run.start - i * self.length, 0),
                i * self.period + self.start + min(run.stop - i * self.length, self.length),
            )
            for i in periods
        ]


class Placed(NamedTuple):
    """A tensor on some ranks of the world."""

    layout: Layout
    ranks: tuple[int, ...]  # In the mesh's order.
    window: Window | None = None

    def gradient(self) -> "Placed":
        states = tuple(_GRADIENT_STATES.get(each, each) for each in self.layout.placements)
        return self._replace(layout=replace(self.layout, placements=states))

    def at(self, rank: int) -> Coordinates:
        return self.layout.mesh.coordinates(self.ranks.index(rank))

    def runs(self, at: Coordinates) -> list[list[range]]:
        found = [self.layout.runs(dim, at) for dim in range(len(self.layout.shape))]
        if window := self.window:
            found[window.dim] = [part for run in found[window.dim] for part in window.widen(run)]
        return found

    def axes_in(self, states: str) -> list[int]:
        return [a for a in range(len(self.layout.placements)) if self.layout.state(a) in states]


def _serves(source: Placed, sender: int, target: Placed, receiver: int) -> bool:
    """Copies share out the receivers. A partial sum is received by one of its ranks."""
    if any(target.at(receiver)[axis] for axis in target.axes_in("P")):
        return False
    mesh, axes = source.layout.mesh, source.axes_in("IR")
    chosen = target.ranks.index(receiver) % math.prod(mesh.sizes[axis] for axis in axes)
    if receiver in source.ranks:
        chosen = mesh.position(source.at(receiver), axes)
    return mesh.position(source.at(sender), axes) == chosen


def _regions(
    own: Placed, others: Sequence[Placed], rank: int, sends: bool
) -> list[tuple[int, Region]]:
    mine, found = own.runs(own.at(rank)), []
    for other in others:
        for peer in other.ranks:
            if _serves(own, rank, other, peer) if sends else _serves(other, peer, own, rank):
                pairs = zip(mine, other.runs(other.at(peer)), strict=True)
                found.append((peer, [shared_runs(*pair) for pair in pairs]))
    return [(peer, region) for peer, region in found if all(region)]


class _Route(NamedTuple):
    sends: list[tuple[int, Region]]
    receives: list[tuple[int, Region]]
    shape: Shape | None  # Of this rank's shard, if it gets one.


@functools.lru_cache(maxsize=1024)
def _route(sources: tuple[Placed, ...], targets: tuple[Placed, ...], rank: int) -> _Route:
    source, target = (next((x for x in own if rank in x.ranks), None) for own in (sources, targets))
    return _Route(
        _regions(source, targets, rank, sends=True) if source else [],
        _regions(target, sources, rank, sends=False) if target else [],
        target.layout.local_shape(target.at(rank)) if target else None,
    )


def _shape(region: Region) -> Shape:
    return tuple(sum(run.stop - run.start for run in runs) for runs in region)


def _index(region: Region, device: torch.device) -> tuple[Any, ...]:
    if all(len(runs) == 1 for runs in region):
        return tuple(runs[0] for runs in region)
    lines = [[i for run in runs for i in range(run.start, run.stop)] for runs in region]
    return tuple(
        torch.tensor(line, device=device).view(-1, *[1] * (len(region) - dim - 1))
        for dim, line in enumerate(lines)
    )


class Transfer(NamedTuple):
    """Each of the `targets` gets the sum of what the `sources` have, added in their order."""

    sources: tuple[Placed, ...]
    targets: tuple[Placed, ...]
    dtype: torch.dtype  # In which it travels.

    def gradient(self) -> "Transfer":
        sources, targets = (
            tuple(x.gradient() for x in own) for own in (self.targets, self.sources)
        )
        return Transfer(sources, targets, self.dtype)


def as_bytes(x: Tensor) -> Tensor:
    """A view of a contiguous tensor."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def start(
    transfers: Sequence[Transfer],
    shards: Sequence[Tensor | None],
    device: torch.device,
    group: dist.ProcessGroup | None = None,
) -> Callable[[], list[Tensor | None]]:
    """`shards` are this rank's, where it is a source. Calling the result waits, and returns its
    shards where it is a target."""
    rank, messages = dist.get_rank(), []

    def post(how: Any, x: Tensor, peer: int) -> Tensor:
        if not x.is_meta:
            messages.append(dist.P2POp(how, as_bytes(x), peer, group))
        return x

    arriving = []
    for each, x in zip(transfers, shards, strict=True):
        route, pieces = _route(each.sources, each.targets, rank), {}
        for peer, region in route.sends:
            assert x is not None
            piece = x.detach()[_index(region, device)].to(each.dtype).contiguous()
            if peer == rank:
                pieces[peer] = piece
            else:
                post(dist.isend, piece, peer)
        for peer, region in route.receives:
            if peer != rank:
                room = torch.empty(_shape(region), dtype=each.dtype, device=device)
                pieces[peer] = post(dist.irecv, room, peer)
        arriving.append((each.dtype, route, pieces))
    works = dist.batch_isend_irecv(messages) if messages else []

    def wait() -> list[Tensor | None]:
        while works:
            works.pop().wait()
        messages.clear()
        return [_join(*arriving.pop(0), device) for _ in range(len(arriving))]

    return wait


def _join(
    dtype: torch.dtype, route: _Route, pieces: dict[int, Tensor], device: torch.device
) -> Tensor | None:
    if route.shape is None:
        return None
    if len(pieces) == 1 and (only := next(iter(pieces.values()))).shape == route.shape:
        return only
    shard = torch.zeros(route.shape, dtype=dtype, device=device)
    for peer, region in route.receives:
        shard[_index(region, device)] += pieces.pop(peer)
    return shard
