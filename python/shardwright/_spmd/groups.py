"""The ranks along some mesh axes, and their collectives. These can be traced by torch.compile."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

from shardwright._spmd import adam, dtensors, muon, owned
from shardwright._spmd.layout import Axes, Coordinates, Mesh

if TYPE_CHECKING:
    from shardwright._spmd.sections import WorldRank

_ops = torch.ops._c10d_functional
_UNSET = (_ops.reduce_scatter_tensor, _ops.reduce_scatter_tensor_coalesced, _ops.all_to_all_single)
# Callers give a collective its gradient. Autograd's own rules for them are slow Python.
_without_autograd = torch._C._AutoDispatchBelowAutograd


# Waits for what has been started, and returns its result.
Pending = Callable[[], Tensor]
PendingList = Callable[[], list[Tensor]]


# By group, the result of the last collective that was started on the CPU.
_last_started: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()


def _is_plain(x: Tensor) -> bool:
    """Not while it is traced."""
    return type(x) in (Tensor, torch.nn.Parameter)


def _wait(x: Tensor) -> Tensor:
    with _without_autograd():
        result: Tensor = _ops.wait_tensor(x)
    return result


def _echo(x: Tensor, result: Tensor) -> None:
    """Fills the result with copies of x."""
    own, flat = x.detach().view(-1), result.detach().view(-1)
    if not len(own):
        flat.zero_()
    for part in flat.split(len(own)) if len(own) else ():
        part.copy_(own[: len(part)])


@dataclass
class Group:
    name: str
    size: int
    # PyTorch's fake group leaves some results unset, which may be indices or counts.
    echoes: bool = field(default_factory=lambda: dist.get_backend() == "fake")

    def all_reduce(self, x: Tensor, operation: str = "sum") -> Tensor:
        return self.start_all_reduce(x, operation)()

    def _launch(self, collective: Callable[..., Any], x: Any, *arguments: object) -> Any:
        """`x` and the result are both a tensor, or both a list."""
        first = x[0] if isinstance(x, list) else x
        # Gloo's worker threads corrupt the heap if two collectives of a group end together.
        in_turn = _is_plain(first) and first.is_cpu
        if in_turn and (last := _last_started.get(self.name)) is not None:
            with _disable_current_modes():
                _wait(last)
        with _without_autograd():
            result = collective(x, *arguments, self.name)
        if self.echoes and _is_plain(first) and not first.is_meta and collective in _UNSET:
            for pair in zip(x, result, strict=True) if isinstance(x, list) else [(x, result)]:
                _echo(*pair)
        if in_turn:
            _last_started[self.name] = result[0] if isinstance(x, list) else result
        return result

    def _start(self, collective: Callable[..., Tensor], x: Tensor, *arguments: object) -> Pending:
        if x.is_complex():
            pairs = self._start(collective, torch.view_as_real(x.resolve_conj()), *arguments)
            return lambda: torch.view_as_complex(pairs())
        result = self._launch(collective, x.contiguous(), *arguments)
        return lambda: _wait(result)

    def _start_coalesced(
        self, collective: Callable[..., Any], flats: Sequence[Tensor], *arguments: object
    ) -> PendingList:
        results = self._launch(collective, [x.contiguous() for x in flats], *arguments)
        return lambda: [_wait(x) for x in results]

    def start_all_gathers(self, flats: Sequence[Tensor]) -> PendingList:
        """In one call, and each into storage of its own. Their types may differ."""
        collective, dtypes = _ops.all_gather_into_tensor_coalesced, [x.dtype for x in flats]
        if len(set(dtypes)) == 1 and not dtypes[0].is_complex:
            return self._start_coalesced(collective, flats, self.size)
        as_bytes = [x.resolve_conj().contiguous().view(torch.uint8) for x in flats]
        wait = self._start_coalesced(collective, as_bytes, self.size)
        return lambda: [x.view(dtype) for x, dtype in zip(wait(), dtypes, strict=True)]

    def start_reduce_scatters(self, flats: Sequence[Tensor]) -> PendingList:
        """In one call, of one type."""
        if not (flats[0].is_cpu or flats[0].is_complex()):  # Gloo would reduce each by itself.
            collective = _ops.reduce_scatter_tensor_coalesced
            return self._start_coalesced(collective, flats, "sum", self.size)
        sizes = [x.numel() // self.size for x in flats]
        rows = [x.reshape(self.size, n) for x, n in zip(flats, sizes, strict=True)]
        wait = self.start_reduce_scatter(torch.cat(rows, 1).view(-1))
        return lambda: list(wait().split(sizes))

    def start_all_reduces(self, tensors: Sequence[Tensor]) -> PendingList:
        """In one call, of one type."""
        shapes, flat = [x.shape for x in tensors], torch.cat([x.reshape(-1) for x in tensors])
        wait = self._start(_ops.all_reduce_ if _is_plain(flat) else _ops.all_reduce, flat, "sum")

        def apart() -> list[Tensor]:
            parts = wait().split([shape.numel() for shape in shapes])
            return [x.view(shape) for x, shape in zip(parts, shapes, strict=True)]

        return apart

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

    world: "WorldRank | None" = None  # If not all ranks are on one such mesh.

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
        adam.adopt()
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
