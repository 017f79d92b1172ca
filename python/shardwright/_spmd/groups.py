"""The ranks along some mesh axes, and their collectives. These can be traced by torch.compile."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

from shardwright._spmd import dtensors, muon, owned
from shardwright._spmd.layout import Axes, Coordinates, Mesh

_ops = torch.ops._c10d_functional


# Waits for what has been started, and returns its result.
Pending = Callable[[], Tensor]


# By group, the result of the last collective that was started on the CPU.
_last_started: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()


@dataclass
class Group:
    name: str
    size: int

    def all_reduce(self, x: Tensor, operation: str = "sum") -> Tensor:
        return self.start_all_reduce(x, operation)()

    def _start(self, collective: Callable[..., Tensor], x: Tensor, *arguments: object) -> Pending:
        if x.is_complex():
            pairs = self._start(collective, torch.view_as_real(x.resolve_conj()), *arguments)
            return lambda: torch.view_as_complex(pairs())
        # Gloo's worker threads corrupt the heap if two collectives of a group end together.
        in_turn = type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu  # Not while it is traced.
        if in_turn and (last := _last_started.get(self.name)) is not None:
            with _disable_current_modes():
                _ops.wait_tensor(last)
        result = collective(x.contiguous(), *arguments, self.name)
        if in_turn:
            _last_started[self.name] = result
        return lambda: _ops.wait_tensor(result)

    def start_all_reduce(self, x: Tensor, operation: str = "sum") -> Pending:
        return self._start(_ops.all_reduce, x, operation)

    def start_all_gather(self, flat: Tensor) -> Pending:
        return self._start(_ops.all_gather_into_tensor, flat, self.size)

    def start_reduce_scatter(self, flat: Tensor) -> Pending:
        return self._start(_ops.reduce_scatter_tensor, flat, "sum", self.size)

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Pending:
        """The sizes are along the first dimension."""
        return self._start(_ops.all_to_all_single, x, received, sent)


def _own_group(rows: list[list[int]], by_members: bool) -> dist.ProcessGroup:
    """Of the row that this rank is in. Every rank must call this alike, and be in one."""
    if not by_members:
        return cast(dist.ProcessGroup, dist.new_subgroups_by_enumeration(rows)[0])
    row = next(row for row in rows if dist.get_rank() in row)
    return cast(dist.ProcessGroup, dist.new_group(row, use_local_synchronization=True))


class Rank:
    """This process's place in its stage's mesh, and along the pipeline."""

    def __init__(self, mesh: Mesh, whole: DeviceMesh, device: torch.device) -> None:
        """`whole` has the pipeline's axis first, if there is one."""
        self.mesh, self.device = mesh, device
        self.at: Coordinates = mesh.coordinates(dist.get_rank())
        self.alone = whole.size() == 1 or device.type == "meta" or dist.get_backend() == "fake"
        self.pipeline_size = whole.size() // mesh.devices
        self.pipeline_rank = dist.get_rank() // mesh.devices
        self.pipeline = whole.get_group(0) if self.pipeline_size > 1 else None
        self.device_mesh = whole[mesh.names] if self.pipeline else whole
        self._grid = torch.arange(whole.size(), device="cpu").view(-1, *mesh.sizes)
        self._peers = tuple(range(dist.get_rank() % mesh.devices, whole.size(), mesh.devices))
        self._groups: dict[Axes, Group] = {}
        self._across: dict[tuple[int, ...], Group] = {}
        dtensors.adopt(self.device_mesh, self.pipeline is not None)
        muon.adopt(self)
        if self.pipeline:
            owned.pipelines[self._peers] = self.pipeline, device
            # NCCL makes a group's communicator at its first call, in which all must take part.
            dist.all_reduce(torch.zeros(1, device=device), group=self.pipeline)

    def group(self, axes: Axes) -> Group:
        """One of several axes cannot be used before the next `connect`."""
        if axes not in self._groups:
            size, name = math.prod(self.mesh.sizes[axis] for axis in axes), ""
            if len(axes) == 1:
                name = self.device_mesh.get_group(axes[0]).group_name
            elif size == self._grid.numel():
                name = dist.distributed_c10d._get_default_group().group_name
            self._groups[axes] = Group(name, size)
        return self._groups[axes]

    def is_connected(self) -> bool:
        """Whether `connect` has nothing to do. Another stage may have asked for a group."""
        return self.pipeline is None and all(group.name for group in self._groups.values())

    def connect(self, across: Iterable[tuple[int, ...]]) -> None:
        """Makes the groups that any rank has asked for, and one `across` each of these sets of
        pipeline ranks. Every rank must call this alike."""
        count = len(self.mesh.sizes)
        subsets = [c for n in range(2, count + 1) for c in itertools.combinations(range(count), n)]
        asked = [int(axes in self._groups and not self._groups[axes].name) for axes in subsets]
        # Members who make a group by themselves name it after the number that they have made.
        made = [dist.get_pg_count(), len(dist.distributed_c10d._world.pg_names)]
        own = [*asked, *made, *(-number for number in made)]
        if not self.alone:
            with _disable_current_modes():
                most = torch.tensor(own, device=self.device)
                dist.all_reduce(most, dist.ReduceOp.MAX)
                own = most.tolist()
        by_members = own[-4:-2] == [-number for number in own[-2:]]
        for axes in itertools.compress(subsets, own):
            rows = self._grid.movedim([axis + 1 for axis in axes], list(range(-len(axes), 0)))
            group = self.group(axes)
            group.name = _own_group(rows.reshape(-1, group.size).tolist(), by_members).group_name
        for ranks in sorted({each for each in across if len(each) > 1} - self._across.keys()):
            if len(ranks) == self.pipeline_size:
                assert self.pipeline is not None
                self._across[ranks] = Group(self.pipeline.group_name, len(ranks))
                continue
            others = [each for each in range(self.pipeline_size) if each not in ranks]
            ours, rest = (self._grid[each].flatten(1).T.tolist() for each in (list(ranks), others))
            name = _own_group(ours + rest, by_members).group_name
            self._across[ranks] = Group(name, len(ranks))

    def across(self, ranks: tuple[int, ...]) -> Group | None:
        return self._across.get(ranks) if self.pipeline_rank in ranks else None

    def owners(self, ranks: tuple[int, ...]) -> owned.Owners | None:
        """Of what these pipeline ranks hold. None if that is all of them."""
        if len(ranks) == self.pipeline_size:
            return None
        own = tuple(self._peers[each] for each in ranks)
        return owned.Owners(own, self._peers, self.pipeline_rank in ranks)
