"""Puts a model's parameters into their layouts, and its buffers on this rank's device."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardwright._capture import state
from shardwright._errors import BadInputError
from shardwright._runtime import constructors
from shardwright._runtime.initialization import Initializer, unset
from shardwright._runtime.replacement import Replacement
from shardwright._spmd.groups import Rank
from shardwright._spmd.layout import Layout, Split
from shardwright._spmd.owned import Owned

Init = Callable[[Any], object] | Mapping[str, Tensor] | None


def placements(layout: Layout) -> list[Placement]:
    return [Shard(p.dim) if isinstance(p, Split) else Replicate() for p in layout.placements]


def own_part(whole: Tensor, layout: Layout, rank: Rank) -> Tensor:
    """A view. The layout must split only the outermost factor of a dimension."""
    for dim in {split.dim for split in layout.splits().values()}:
        (run,) = layout.runs(dim, rank.at) or [range(0)]
        whole = whole.narrow(dim, run.start, len(run))
    return whole


def as_dtensor(local: Tensor, layout: Layout, mesh: DeviceMesh) -> DTensor:
    stride = torch.empty(layout.shape, device="meta").stride()
    return DTensor.from_local(
        local, mesh, placements(layout), shape=torch.Size(layout.shape), stride=stride
    )


class Source:
    """Gives each tensor's whole value in turn. Making one changes nothing, and checks `init`."""

    def __init__(self, model: nn.Module, init: Init, seed: int, device: torch.device) -> None:
        self.tensors = state.held_tensors(model)
        self._device = device
        self._given = init if isinstance(init, Mapping) else {}
        self._initializer = None
        self._skip_saved = isinstance(init, Mapping)
        if not (init is None or callable(init) or isinstance(init, Mapping)):
            raise BadInputError(f"init is {init!r}; give a function, or tensors by name")
        absent = [held for held in self.tensors.values() if held.get().is_meta]
        if init is not None and not absent:
            raise BadInputError("init is for a model on the meta device; this one has its weights")
        for held in absent:
            given = self._find(held)
            if given is not None and given.shape != held.get().shape:
                raise BadInputError(
                    f"init has {list(given.shape)} for {held.name!r}, "
                    f"which is {list(held.get().shape)} in the model"
                )
        needed = any(not (self._skip_saved and held.persistent) for held in absent)
        if needed and device.type != "meta":
            self._initializer = Initializer(model, None if self._skip_saved else init, seed)  # type: ignore[arg-type]
        for held in absent:
            own = self._initializer
            if own and not held.persistent and self._find(held) is None and not own.sets(held.name):
                raise BadInputError(
                    f"nothing initializes {held.name!r}, which is on the meta device and in no "
                    "checkpoint; make it on a real device, or give it a value through `init`"
                )
        if init is None and self._initializer:
            self._refuse_unknown_values(model, absent, self._initializer)
        self.unset: list[state.Held] = []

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

    def _find(self, held: state.Held) -> Tensor | None:
        return next((self._given[name] for name in held.aliases if name in self._given), None)

    def whole(self, held: state.Held) -> Tensor | None:
        tensor = held.get().detach()
        if self._device.type == "meta":
            return tensor.to("meta")
        if not tensor.is_meta:
            # Ranks that seeded themselves differently must still start from one model.
            tensor = tensor.to(self._device, memory_format=torch.contiguous_format, copy=True)
            dist.broadcast(tensor, 0)
            return tensor
        found = self._find(held)
        if found is None and self._initializer and not (self._skip_saved and held.persistent):
            found = self._initializer.value(held.name, self._device)
        if found is None:
            self.unset.append(held)
        return found


def shard(
    source: Source,
    layouts: Mapping[str, Layout],
    dtypes: Mapping[str, torch.dtype],
    holders: Mapping[str, tuple[int, ...]],
    rank: Rank,
) -> None:
    """A tensor that has no layout is a buffer, and stays whole."""
    replacement = Replacement({id(x := source.tensors[name].get()): x for name in layouts})
    for name, held in source.tensors.items():
        old, whole = held.get(), source.whole(held)
        layout = layouts.get(name) or Layout.whole(old.shape, rank.mesh)
        owners = rank.owners(holders[name]) if name in layouts else None
        device = rank.device if owners is None or owners.here else torch.device("meta")
        if whole is None:
            local = unset(layout.local_shape(rank.at), dtypes[name], device)
        else:
            local = own_part(whole.detach(), layout, rank).to(
                device, dtypes[name], copy=True, memory_format=torch.contiguous_format
            )
        if name in layouts:
            local = Owned(local, owners, rank.device) if owners else local
            new: Any = nn.Parameter(as_dtensor(local, layout, rank.device_mesh), old.requires_grad)
            replacement.replace(old, new)
            held.set(new)
        elif old.device == local.device and old.is_leaf:
            old.data = local  # Whoever else holds it goes on sharing it.
        else:
            held.set(local)
