"""The ranks along some mesh axes, and their collectives. These can be traced by torch.compile."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwright._layout import Axes, Coordinates, Mesh

_ops = torch.ops._c10d_functional


def _wait(pending: Tensor) -> Tensor:
    result: Tensor = _ops.wait_tensor(pending)
    return result


@dataclass(frozen=True)
class Group:
    name: str
    size: int

    def all_reduce(self, x: Tensor, operation: str = "sum") -> Tensor:
        return _wait(_ops.all_reduce(x.contiguous(), operation, self.name))

    def all_gather(self, flat: Tensor) -> Tensor:
        return _wait(_ops.all_gather_into_tensor(flat.contiguous(), self.size, self.name))

    def reduce_scatter(self, flat: Tensor) -> Tensor:
        return _wait(_ops.reduce_scatter_tensor(flat.contiguous(), "sum", self.size, self.name))

    def all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return _wait(_ops.all_to_all_single(flat.contiguous(), received, sent, self.name))


class Rank:
    """This process's place in the mesh. All ranks must ask for groups in the same order."""

    def __init__(self, mesh: Mesh, device_mesh: DeviceMesh, device: torch.device) -> None:
        self.mesh = mesh
        self.device_mesh = device_mesh
        self.device = device
        self.at: Coordinates = mesh.coordinates(dist.get_rank())
        self._groups: dict[Axes, Group] = {}

    def group(self, axes: Axes) -> Group:
        if axes not in self._groups:
            size = math.prod(self.mesh.sizes[axis] for axis in axes)
            self._groups[axes] = Group(self._process_group(axes, size).group_name, size)
        return self._groups[axes]

    def _process_group(self, axes: Axes, size: int) -> dist.ProcessGroup:
        if len(axes) == 1:
            return self.device_mesh.get_group(axes[0])
        if size == self.mesh.devices:
            return dist.distributed_c10d._get_default_group()
        grid = torch.arange(self.mesh.devices, device="cpu").view(self.mesh.sizes)
        rows = grid.movedim(axes, tuple(range(-len(axes), 0))).reshape(-1, size)
        own: dist.ProcessGroup = dist.new_subgroups_by_enumeration(rows.tolist())[0]
        return own
