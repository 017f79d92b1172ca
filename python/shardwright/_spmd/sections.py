"""A world whose ranks are not all on one mesh: groups of devices, and ranks that are idle.

To its caller such a model lies on one axis of all ranks. Each rank feeds rows of its own, and each
parameter is a replicated DTensor there. That one's local tensor is an `Owned`, which on the
parameter's owners holds the real DTensor, on their own mesh.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwright._spmd import dtensors, muon, owned
from shardwright._spmd.groups import Group, Rank
from shardwright._spmd.layout import Axes, Mesh
from shardwright._spmd.transfer import Placed


class Section(NamedTuple):
    """One group of devices. Each rank of its pipeline is a run of its `ranks`."""

    mesh: Mesh
    ranks: tuple[int, ...]


class Unit(NamedTuple):
    """The devices of one rank of a pipeline."""

    section: int
    pipeline_rank: int
    ranks: tuple[int, ...]


class WorldRank(Rank):
    """This process among all. Sections that are `chained` form one pipeline, and any others are
    replicas. Every rank must make this alike."""

    def __init__(self, sections: Sequence[Section], chained: bool, device: torch.device) -> None:
        kind, mesh = (
            "cpu" if device.type == "meta" else device.type,
            Mesh.line(dist.get_world_size()),
        )
        super().__init__(
            mesh, init_device_mesh(kind, mesh.sizes, mesh_dim_names=mesh.names), device
        )
        self.chained, self.everyone = chained, tuple(range(mesh.devices))
        # For the pipelines, whose messages have their own order.
        self.links = cast(dist.ProcessGroup, dist.new_group())
        dist.all_reduce(torch.zeros(1, device=device), group=self.links)
        owned.pipelines[self.everyone] = self.links, device
        dtensors.adopt(self.device_mesh, pipelined=True, nests=True)
        self.world = self
        self.stored: dict[str, tuple[Placed, ...]] = {}  # By parameter.
        self.units: list[Unit] = []
        for i, (own, ranks) in enumerate(sections):
            first = len(self.units) if chained else 0
            starts = enumerate(range(0, len(ranks), own.devices), first)
            self.units += [Unit(i, n, ranks[start : start + own.devices]) for n, start in starts]
        self.unit = next((each for each in self.units if dist.get_rank() in each.ranks), None)
        self.views = [SectionRank(self, i, each, kind) for i, each in enumerate(sections)]
        self.section = self.unit.section if self.unit else 0

    def connect(self, across: Iterable[tuple[int, ...]]) -> None:
        """All its groups have been made."""

    def unit_at(self, section: int, pipeline_rank: int) -> Unit:
        """Of the pipeline that the section is in."""
        own = (each for each in self.units if self.chained or each.section == section)
        return next(each for each in own if each.pipeline_rank == pipeline_rank)


class SectionRank(Rank):
    """This process in one section. Outside its own it runs no stage, and only knows the mesh."""

    world: WorldRank

    def __init__(self, world: WorldRank, index: int, section: Section, kind: str) -> None:
        mesh, unit = section.mesh, world.unit
        self.world, self.mesh, self.device, self.alone = world, mesh, world.device, world.alone
        self.pipeline_size = sum(world.chained or each.section == index for each in world.units)
        self.pipeline, self.pipeline_rank, self.at = None, -1, mesh.coordinates(0)
        grid = torch.tensor(section.ranks, device="cpu").view(-1, *mesh.sizes)
        whole = DeviceMesh(kind, grid, mesh_dim_names=("stages", *mesh.names))
        self._names: dict[Axes, str] = {}
        wide = [axis for axis, size in enumerate(mesh.sizes) if size > 1]
        for count in range(2, len(wide) + 1):
            for axes in itertools.combinations(wide, count):
                rows = grid.movedim([axis + 1 for axis in axes], list(range(-count, 0)))
                group, _ = dist.new_subgroups_by_enumeration(
                    rows.flatten(-count).flatten(0, -2).tolist()
                )
                self._names[axes] = getattr(group, "group_name", "")
        if unit is None or unit.section != index:
            return
        self.pipeline = world.links if self.pipeline_size > 1 else None
        self.pipeline_rank, self.device_mesh = unit.pipeline_rank, whole[mesh.names]
        self.at = mesh.coordinates(unit.ranks.index(dist.get_rank()))
        for axis in range(len(mesh.sizes)):
            self._names[axis,] = self.device_mesh.get_group(axis).group_name
        dtensors.adopt(self.device_mesh, pipelined=True)
        muon.adopt(self)

    def group(self, axes: Axes) -> Group:
        wide = tuple(axis for axis in axes if self.mesh.sizes[axis] > 1) or axes[:1]
        return Group(self._names.get(wide, ""), math.prod(self.mesh.sizes[axis] for axis in axes))

    def is_connected(self) -> bool:
        return True

    def connect(self, across: Iterable[tuple[int, ...]]) -> None:
        """All its groups have been made."""

    def owners(self, ranks: tuple[int, ...]) -> owned.Owners:
        """`ranks` are indices of the world's units."""
        own = tuple(rank for index in ranks for rank in self.world.units[index].ranks)
        return owned.Owners(own, self.world.everyone, dist.get_rank() in own, len(ranks))
