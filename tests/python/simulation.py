"""Ranks as threads of this process, for tests that need very many runs."""

import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import torch


class Group:
    def __init__(self, size):
        self.size = size
        self.barrier = threading.Barrier(size, timeout=60)
        self.slots = [None] * size


class Member:
    """One rank's end of a group, with the methods of the real one."""

    def __init__(self, group, index):
        self.group, self.index, self.size = group, index, group.size

    def _share(self, own):
        self.group.slots[self.index] = own
        self.group.barrier.wait()
        everyone = list(self.group.slots)
        self.group.barrier.wait()
        return everyone

    def all_reduce(self, x, operation="sum"):
        reduce = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[operation]
        return reduce(torch.stack(self._share(x)), 0).to(x.dtype)

    def start_all_reduce(self, x):
        return self.all_reduce(x).clone

    def start_all_gather(self, flat):
        return torch.stack(self._share(flat)).view(-1).clone

    def start_reduce_scatter(self, flat):
        return self.all_reduce(flat).view(self.size, flat.numel() // self.size)[self.index].clone

    def _each(self, start, tensors):
        return [start(x)() for x in tensors].copy

    def start_all_reduces(self, tensors):
        return self._each(self.start_all_reduce, tensors)

    def start_all_gathers(self, flats):
        return self._each(self.start_all_gather, flats)

    def start_reduce_scatters(self, flats):
        return self._each(self.start_reduce_scatter, flats)

    def start_all_to_all(self, flat, sent, received):
        pieces = [each[self.index] for each in self._share(flat.split(sent))]
        assert [len(piece) for piece in pieces] == received
        return torch.cat(pieces).clone


class World:
    def __init__(self, mesh):
        self.mesh, self.groups, self.lock = mesh, {}, threading.Lock()
        self.ranks = [Rank(self, mesh.coordinates(rank)) for rank in range(mesh.devices)]

    def run(self, function):
        """Returns function(rank) for each rank."""

        def guarded(rank):
            try:
                return function(rank)
            except threading.BrokenBarrierError:
                return threading.BrokenBarrierError
            except BaseException:
                for group in list(self.groups.values()):
                    group.barrier.abort()
                raise

        results = list(_pool().map(guarded, self.ranks))
        assert all(each is not threading.BrokenBarrierError for each in results), "ranks hung"
        return results


@functools.cache
def _pool():
    return ThreadPoolExecutor(12)


class Rank:
    device = torch.device("cpu")
    pipeline_rank, pipeline_size = 0, 1
    world = None  # A real rank has one only under groups of devices.

    def __init__(self, world, at):
        self._world, self.mesh, self.at = world, world.mesh, at

    def group(self, axes):
        key = (axes, tuple(c for axis, c in enumerate(self.at) if axis not in axes))
        with self._world.lock:
            size = math.prod(self.mesh.sizes[axis] for axis in axes)
            group = self._world.groups.setdefault(key, Group(size))
        return Member(group, self.mesh.position(self.at, axes))


def indices(layout, dim, at):
    """The indices that a rank has, worked out with torch.chunk and not by the package."""
    size = layout.shape[dim]
    kept = torch.ones(size, dtype=torch.bool)
    parts = {}
    for axis, split in sorted(layout.splits([dim]).items(), key=lambda item: item[1].order):
        own = parts.get(split[:3], torch.arange(size // (split.outer * split.inner)))
        chunks = own.chunk(layout.mesh.sizes[axis])
        parts[split[:3]] = chunks[at[axis]] if at[axis] < len(chunks) else own[:0]
    for (_, outer, inner), own in parts.items():
        kept &= torch.isin(torch.arange(size) // inner % (size // (outer * inner)), own)
    return kept.nonzero()[:, 0]


def shard(whole, layout, at):
    for dim in {split.dim for split in layout.splits().values()}:
        whole = whole.index_select(dim, indices(layout, dim, at))
    return whole


def distribute(whole, layout, partial):
    """Each rank's tensor. Along axes in the state `partial`, uneven shares of mixed sign."""
    mesh, shares = layout.mesh, {(): whole}
    draw = torch.Generator().manual_seed(1)
    for axis, size in enumerate(mesh.sizes):
        longer = {}
        for at, total in shares.items():
            own = [total] * size
            if layout.state(axis) == partial:
                own = [torch.randn(total.shape, generator=draw).to(total.dtype) for _ in own[1:]]
                own.append(total - sum(own))
            longer |= {(*at, index): each for index, each in enumerate(own)}
        shares = longer
    return {at: shard(total, layout, at) for at, total in shares.items()}


def assert_is(locals_by_rank, whole, layout, partial, tolerance=1e-9):
    """The ranks' tensors, summed along axes in the state `partial`, are their shards of `whole`."""
    axes = tuple(a for a in range(len(layout.mesh.sizes)) if layout.state(a) == partial)
    for at in locals_by_rank:
        members = [locals_by_rank[each] for each in layout.mesh.group(at, axes)]
        found = sum(members[1:], members[0])
        torch.testing.assert_close(found, shard(whole, layout, at), rtol=tolerance, atol=tolerance)
