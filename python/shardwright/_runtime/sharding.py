"""Puts a model's parameters into their layouts, and its buffers on this rank's device."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardwright._capture import fingerprint, state
from shardwright._errors import BadInputError
from shardwright._runtime import constructors
from shardwright._runtime.initialization import Initializer, check_adapters, unset
from shardwright._runtime.replacement import Replacement
from shardwright._spmd import dtensors, hosted
from shardwright._spmd.groups import Rank
from shardwright._spmd.layout import Layout, Split
from shardwright._spmd.owned import Owned, Owners
from shardwright._weights import collective, shards
from shardwright._weights.pretrained import Pretrained
from shardwright._weights.stored import Box, Stored, Whole

Init = Callable[[Any], object] | Mapping[str, Tensor] | str | os.PathLike[str] | None

_ROW_WORDS = 1021  # Odd, so that changing the top bit of every word changes a row's sum.


def placements(layout: Layout) -> list[Placement]:
    return [Shard(p.dim) if isinstance(p, Split) else Replicate() for p in layout.placements]


def _own_box(layout: Layout, rank: Rank) -> Box:
    """The layout must split only the outermost factor of a dimension."""
    runs = [layout.runs(dim, rank.at) or [range(0)] for dim in range(len(layout.shape))]
    return tuple(slice(run.start, run.stop) for (run,) in runs)


def as_dtensor(local: Tensor, layout: Layout, mesh: DeviceMesh) -> DTensor:
    stride = torch.empty(layout.shape, device="meta").stride()
    return DTensor.from_local(
        local, mesh, placements(layout), shape=torch.Size(layout.shape), stride=stride
    )


def _checksum(x: Tensor) -> int:
    """From the sums of the rows and columns of its bits, which take no longer than a copy."""
    own = x.detach().contiguous().view(-1).view(torch.uint8)
    own = own.clone() if own.storage_offset() % 8 else own
    end = len(own) - len(own) % (8 * _ROW_WORDS)
    words = own[:end].view(torch.int64).view(-1, _ROW_WORDS)
    parts = (words.sum(0), words.sum(1), own[end:])
    return int(fingerprint.digest([*map(fingerprint.tensor_digest, parts)])[:15], 16)


def _differing(tensors: Mapping[str, state.Held], device: torch.device) -> set[str]:
    """The real tensors that are not the same on all ranks."""
    real = {name: held.get() for name, held in tensors.items() if not held.get().is_meta}
    if not real or device.type == "meta" or collective.is_alone():
        return set()
    sums = torch.tensor([_checksum(x) for x in real.values()], device=device)
    dist.all_reduce(most := torch.stack([sums, -sums]), dist.ReduceOp.MAX)
    return {name for name, gap in zip(real, most.sum(0).tolist(), strict=True) if gap}


class Source:
    """Gives each tensor's value in turn. Making one changes nothing, and checks `init`."""

    def __init__(self, model: nn.Module, init: Init, seed: int, device: torch.device) -> None:
        self.tensors = state.held_tensors(model)
        self._device = device
        is_path = isinstance(init, str | os.PathLike)
        if not (init is None or callable(init) or isinstance(init, Mapping) or is_path):
            raise BadInputError(
                f"init is {init!r}; give a folder, a hub name, a function, or tensors by name"
            )
        absent = [held for held in self.tensors.values() if held.get().is_meta]
        if init is not None and not absent:
            raise BadInputError("init is for a model on the meta device; this one has its weights")
        self._given: Mapping[str, Stored] = {}
        self.pretrained = None
        if isinstance(init, str | os.PathLike):
            with collective.failing_together():
                self.pretrained = Pretrained(model, init)
            self._given, of_base = self.pretrained.tensors, self.pretrained.of_base
            check_adapters(
                model, [x.name for x in absent if x.persistent and x.name not in of_base]
            )
        elif isinstance(init, Mapping):
            self._given = self._entries(init, absent)
        self._skip_saved, self._initializer = isinstance(init, Mapping), None
        rest = [held for held in absent if held.name not in self._given]
        if any(not (self._skip_saved and x.persistent) for x in rest) and device.type != "meta":
            self._initializer = Initializer(model, init if callable(init) else None, seed)
        for held in rest:
            if self._initializer and not held.persistent and not self._initializer.sets(held.name):
                raise BadInputError(
                    f"nothing initializes {held.name!r}, which is on the meta device and in no "
                    "checkpoint; make it on a real device, or give it a value through `init`"
                )
        if init is None and self._initializer:
            self._refuse_unknown_values(model, absent, self._initializer)
        self._differing = _differing(self.tensors, device)
        self.unset: list[state.Held] = []

    @staticmethod
    def _entries(init: Mapping[str, Tensor], absent: list[state.Held]) -> dict[str, Stored]:
        entries: dict[str, Stored] = {}
        for held in absent:
            given = next((init[name] for name in held.aliases if name in init), None)
            if given is not None and given.shape != held.get().shape:
                raise BadInputError(
                    f"init has {list(given.shape)} for {held.name!r}, "
                    f"which is {list(held.get().shape)} in the model"
                )
            if given is not None:
                entries[held.name] = Whole.of(given)
        return entries

    @staticmethod
    def _refuse_unknown_values(
        model: nn.Module, absent: list[state.Held], initializer: Initializer
    ) -> None:
        reason = constructors.own_initialization(model)
        for held in absent:
            if not initializer.sets(held.name):
                reason = reason or f"nothing initializes {held.name!r}"
            elif held.is_parameter and held.get()._version > initializer.changes(held.name):
                reason = reason or f"{held.name!r} was changed after it was initialized"
        if reason:
            raise BadInputError(
                f"the model's initial weights cannot be worked out on the meta device: {reason}. "
                "Give plan.apply an `init`: a function that sets those weights, their values by "
                "name, or {} if a checkpoint is to be loaded"
            )

    def value(self, held: state.Held) -> Stored | None:
        """Every rank must ask for each in turn."""
        tensor, name = held.get().detach(), held.name
        if name in self._differing:  # Ranks with different seeds must still start from one model.
            tensor = tensor.to(self._device, memory_format=torch.contiguous_format, copy=True)
            dist.broadcast(tensor, 0)
        if not tensor.is_meta or self._device.type == "meta":
            return Whole.of(tensor)
        if name in self._given:
            return self._given[name]
        own = self._initializer
        if own and own.sets(name) and not (self._skip_saved and held.persistent):
            name = self.pretrained.originals.get(name, name) if self.pretrained else name
            return Whole(tensor.shape, functools.partial(own.value, name, self._device))
        self.unset.append(held)
        return None


def _distributed(local: Tensor, layout: Layout, owners: Owners | None, rank: Rank) -> DTensor:
    if owners is None:
        return as_dtensor(local, layout, rank.device_mesh)
    if rank.world is None:
        return as_dtensor(Owned(local, owners, rank.device), layout, rank.device_mesh)
    own = torch.empty(layout.shape, dtype=local.dtype, device="meta")
    own = as_dtensor(local, layout, rank.device_mesh) if owners.here else own
    return dtensors.everywhere(Owned(own, owners, rank.device), rank.world.device_mesh)


def shard(
    source: Source,
    layouts: Mapping[str, Layout],
    dtypes: Mapping[str, torch.dtype],
    computed: Mapping[str, torch.dtype],
    holders: Mapping[str, tuple[int, ...]],
    offloads: Mapping[str, hosted.Offload],
    rank: Rank,
) -> None:
    """A tensor that has no layout is a buffer, and stays whole. Each is stored in its type of
    `dtypes`."""
    replacement = Replacement({id(x := source.tensors[name].get()): x for name in layouts})
    if offloads:
        dtensors.adopt_offload()
    for name, held in source.tensors.items():
        old, value = held.get(), source.value(held)
        types = shards.Types(old.dtype, computed[name])
        layout = layouts.get(name) or Layout.whole(old.shape, rank.mesh)
        owners = rank.owners(holders[name]) if name in layouts else None
        device = rank.device if owners is None or owners.here else torch.device("meta")
        if value is None:
            local = unset(layout.local_shape(rank.at), dtypes[name], device)
        else:
            local = torch.empty(layout.local_shape(rank.at), dtype=dtypes[name], device=device)
            if not local.is_meta:
                value.fill(local, _own_box(layout, rank))
        if name in layouts:
            local = hosted.parameter(local, offloads.get(name))
            new: Any = nn.Parameter(_distributed(local, layout, owners, rank), old.requires_grad)
            replacement.replace(old, new)
            held.set(new)
        elif old.device == local.device and old.is_leaf:
            old.data = local  # Whoever else holds it goes on sharing it.
        else:
            held.set(local)
        shards.note(held.get(), types, name)
    if source.pretrained:
        source.pretrained.note_in_model()
