"""A shard that only some ranks of a pipeline store, and yet all of them can compute with.

Every rank has every parameter, as a DTensor whose local tensor is an `Owned`. An operator on it
runs where it is stored, and elsewhere only works out shapes. Whatever leaves its owners, such as a
norm, or the operands of an operator that spans stages, is first sent along the pipeline. So a loop
over all parameters gives each rank the same result, provided that all of them run it.

Where groups of devices have their own meshes, what is owned is itself a DTensor; see sections.py.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

from shardwright._errors import InternalError
from shardwright._spmd import gathered

_META = torch.device("meta")
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)

# By their ranks: the group, and the device that it sends from.
pipelines: dict[tuple[int, ...], tuple[dist.ProcessGroup, torch.device]] = {}


class Owners(NamedTuple):
    ranks: tuple[int, ...]  # Of the world.
    pipeline: tuple[int, ...]  # Those, and the ranks at the same place in the other stages.
    here: bool
    meshes: int = 0  # Where `ranks` are all those of so many meshes, and not one of each.


class Owned(Tensor):
    shard: Tensor  # On the meta device, but for its owners.
    owners: Owners

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shard: Tensor, owners: Owners, device: torch.device) -> "Owned":
        shard = shard if owners.here else shard.to(_META)
        own: Owned = Tensor._make_wrapper_subclass(
            cls,
            shard.shape,
            strides=shard.stride(),
            storage_offset=shard.storage_offset(),
            dtype=shard.dtype,
            device=device,
        )
        own.shard, own.owners = shard, owners
        return own

    def stored(self) -> Tensor:
        """What this rank has of it, which may be nothing."""
        if not self.owners.here:
            return torch.empty(0, dtype=self.dtype, device=self.device)
        return self.shard._local_tensor if isinstance(self.shard, DTensor) else self.shard

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.stored().untyped_storage()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.shard) if self.owners.here else f"<on rank {self.owners.ranks[0]}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Owned":
        return Owned(self.shard.clone(), self.owners, self.device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        own = self.shard if self.owners.here else self.stored()
        return _rebuild, (own, tuple(self.shape), tuple(self.owners))

    # What torch.distributed.checkpoint asks of a DTensor's local tensor.
    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.stored()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if func._opname.startswith(("_foreach_", "_fused_")):
            return _for_each(func, args, kwargs)
        result, is_reduced = _run(func, args, kwargs)
        if is_reduced:
            return _shared_tree(result)
        if torch.Tag.inplace_view in func.tags:
            return return_and_correct_aliasing(func, args, kwargs, result)
        return result


def _rebuild(stored: Tensor, shape: tuple[int, ...], owners: tuple[Any, ...]) -> Owned:
    own = Owners(*owners)
    shard = stored if own.here else torch.empty(shape, dtype=stored.dtype, device=_META)
    return Owned(shard, own, stored.device)


torch.serialization.add_safe_globals([_rebuild])


def _whole(x: Tensor, source: int) -> Tensor:
    if not (isinstance(x, DTensor) and source in x.device_mesh.mesh):
        return x
    return gathered.whole_of(x)


def shared(tensors: Sequence[Owned]) -> list[Tensor]:
    """Plain tensors, on every rank. It takes one broadcast for each owner and type."""
    together = collections.defaultdict(list)
    for x in tensors:
        together[x.owners.ranks[0], x.owners.pipeline, x.dtype, x.device].append(x)
    found: dict[int, Tensor] = {}
    for (source, pipeline, dtype, device), own in together.items():
        sizes = [x.numel() for x in own]
        wholes = [_whole(x.shard, source) for x in own]
        if dist.get_rank() == source:
            flat = torch.cat([x.reshape(-1) for x in wholes])
        else:
            flat = torch.empty(sum(sizes), dtype=dtype, device=device)
        del wholes
        if flat.numel():
            group, own_device = pipelines[pipeline]
            flat = flat.to(own_device)  # It may have been moved to the CPU.
            dist.broadcast(flat, source, group)
            flat = flat.to(device)
        found |= {id(x): part.view(x.shape) for x, part in zip(own, flat.split(sizes), strict=True)}
    return [found[id(x)] for x in tensors]


def _owned_in(tree: Any) -> list[Owned]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Owned)]


def _shared_tree(tree: Any, but_for: Owners | None = None) -> Any:
    """The tree with plain tensors, but for those that these owners have already."""

    def travels(x: Owned) -> bool:
        return but_for is None or not set(but_for.ranks) <= set(x.owners.ranks)

    leaving = [x for x in _owned_in(tree) if travels(x)]
    if not leaving:
        return tree
    arrived = iter(shared(leaving))
    return pytree.tree_map_only(Owned, lambda x: next(arrived) if travels(x) else x, tree)


def _runner(func: Any, operands: list[Owned], written: list[Any]) -> Owners | None:
    """Those who run an operator; None for all."""
    if written:
        targets = [x for x in pytree.tree_leaves(written) if isinstance(x, Tensor)]
        owners = {x.owners if isinstance(x, Owned) else None for x in targets}
        if len(owners) > 1:
            raise InternalError(f"{func} writes to the tensors of several pipeline stages")
        return owners.pop()
    fewest = min((x.owners for x in operands), key=lambda own: len(own.ranks))
    common = all(set(fewest.ranks) <= set(x.owners.ranks) for x in operands)
    return fewest if common and not any(tag in func.tags for tag in _READS_VALUES) else None


def _run(func: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
    """Also says whether it has reduced tensors to numbers that are still with their owners."""
    operands = _owned_in((args, kwargs))
    if not operands:
        return func(*args, **kwargs), False
    written = gathered.written(func, args, kwargs)
    owners = _runner(func, operands, written)
    args, kwargs = _shared_tree((args, kwargs), owners)
    if owners is None:
        return func(*args, **kwargs), False

    like = next((x.shard for x in _owned_in((args, kwargs)) if isinstance(x.shard, DTensor)), None)

    def operand(leaf: Any) -> Any:
        leaf = leaf.shard if isinstance(leaf, Owned) else leaf
        if like is not None and type(leaf) is Tensor and leaf.dim():
            return gathered.replicated(leaf, like)
        if owners.here or not isinstance(leaf, Tensor | torch.device):
            return leaf
        return leaf.to(_META) if isinstance(leaf, Tensor) else _META

    def wrap(x: Tensor) -> Owned:
        x = x.wait() if isinstance(x, AsyncCollectiveTensor) else x
        return Owned(x, owners, kwargs.get("device") or operands[0].device)

    if owners.here or not written or torch.Tag.inplace_view in func.tags:
        own_args, own_kwargs = pytree.tree_map(operand, (args, kwargs))
        if not owners.here:
            own_kwargs.pop("pin_memory", None)
        result = func(*own_args, **own_kwargs)
    if written:
        result = (written[0] if len(written) == 1 else written) if func._schema.returns else None
    else:
        result = pytree.tree_map_only(Tensor, wrap, result)
    results = _owned_in(written or result)
    if torch.Tag.nondeterministic_seeded in func.tags and len(owners.ranks) > 1:
        for x, first in zip(results, shared(results), strict=True):  # Tied copies stay equal.
            x.shard.copy_(first)
    is_reduced = bool(results) and not func.is_view and all(x.dim() == 0 for x in results)
    return result, is_reduced and not written and any(x.dim() for x in operands)


def _for_each(func: Any, args: Any, kwargs: Any) -> Any:
    """An operator on lists runs once for each set of owners."""
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple) and each]
    count, positions = len(lists[0]), collections.defaultdict(list)
    for i in range(count):
        positions[tuple(getattr(each[i], "owners", None) for each in lists)].append(i)
    results: list[Any] = [None] * count
    reduced: list[int] = []
    for own in positions.values():

        def part(each: Any, own: list[int] = own) -> Any:
            return [each[i] for i in own] if isinstance(each, list | tuple) and each else each

        found, is_reduced = _run(func, [*map(part, args)], {k: part(x) for k, x in kwargs.items()})
        reduced += own if is_reduced else []
        for i, x in zip(own, found or (), strict=False):
            results[i] = x
    for i, x in zip(reduced, shared([results[i] for i in reduced]), strict=True):
        results[i] = x
    return results if func._schema.returns else None
