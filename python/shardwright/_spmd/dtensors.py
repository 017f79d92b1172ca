"""Makes the DTensors on a plan's mesh behave as the plain tensors that they stand for.

PyTorch's own silently do not: `x.data = y` keeps the old shard, `x.norm().item()` is that of one
shard, `x[3] = 0` is lost, and a loss scaler overlooks another rank's overflow. They also know
nothing of the shards that a pipeline's stage owns. DTensors on any other mesh are left as they are.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils import _pytree as pytree

from shardwright._errors import BadInputError
from shardwright._spmd import elementwise, gathered, owned
from shardwright._spmd.gathered import GatheredView
from shardwright._spmd.hosted import Hosted
from shardwright._spmd.owned import Owned

aten = torch.ops.aten
Handler = Callable[[Any, Any, Any], Any]

_REDUCTIONS = "all amax amin any count_nonzero dot linalg_vector_norm max mean min norm prod sum"
_ON_WHOLE = ("allclose", "argmax", "argmin")
# In the errors with which DTensor declines an operator, on all ranks and before it runs anything.
_DECLINES = re.compile("dtensor|sharding|placement|redistribut", re.IGNORECASE)
_PYTORCHS = {
    name: getattr(DTensor, name)
    for name in (
        "data",
        "redistribute",
        "to_local",
        "__create_write_items__",
        "__create_chunk_list__",
    )
}
_handlers: dict[Any, Handler] = DTensor._op_dispatcher._custom_op_handlers  # type: ignore[assignment]
_meshes: set[DeviceMesh] = set()
_nesting: set[DeviceMesh] = set()  # Those whose tensors hold a group's DTensors; see sections.py.


def with_local(like: DTensor, local: Tensor) -> DTensor:
    """Laid out as `like`, and outside autograd."""
    spec = like._spec
    assert spec.tensor_meta is not None
    if local.dtype != like.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype))
    return DTensor(local, spec, requires_grad=False)


def owners_of(x: DTensor) -> owned.Owners | None:
    return x._local_tensor.owners if isinstance(x._local_tensor, Owned) else None


def in_group(x: DTensor) -> DTensor:
    """On the mesh of this rank's group of devices, if that has one and owns x."""
    local = x._local_tensor if type(x) is not GatheredView else None
    return local.shard if isinstance(local, Owned) and isinstance(local.shard, DTensor) else x


def is_adopted(x: DTensor) -> bool:
    return x.device_mesh in _meshes


def is_whole(x: DTensor) -> bool:
    """Whether every rank has all of it."""
    sizes = zip(x.device_mesh.shape, x.placements, strict=True)
    return owners_of(x) is None and all(n == 1 or each.is_replicate() for n, each in sizes)


def is_first_owner(x: DTensor) -> bool:
    """Whether this rank is on the first of the meshes that store x."""
    owners, ranks = owners_of(x), in_group(x).device_mesh.mesh
    if owners is None:
        return 0 in ranks
    if owners.meshes:
        return owners.here and owners.ranks[0] in ranks
    return owners.ranks[0] == dist.get_rank()


def copies_of(x: DTensor) -> int:
    """How many ranks store each element, if they all lay it out as this one does."""
    owners, own = owners_of(x), in_group(x)
    stages = dist.get_world_size() // own.device_mesh.size()
    sizes = zip(own.device_mesh.shape, own.placements, strict=True)
    copies = math.prod(n for n, each in sizes if each.is_replicate())
    return copies * ((owners.meshes or len(owners.ranks)) if owners else stages)


def is_dense_like(like: Tensor, x: Tensor) -> bool:
    """Whether both are on a plan's mesh and laid out alike, and the shard of x is contiguous."""
    if not (isinstance(like, DTensor) and isinstance(x, DTensor) and x.device_mesh in _meshes):
        return False
    if (x.dtype, x.device_mesh, owners_of(x)) != (like.dtype, like.device_mesh, owners_of(like)):
        return False
    return in_group(x).placements == in_group(like).placements and shard_of(x).is_contiguous()


def shard_of(x: DTensor) -> Tensor:
    """Outside autograd. It is on the meta device if other stages own it."""
    local = in_group(x)._local_tensor
    return (local.shard if isinstance(local, Owned) else local).detach()


def _is_hosted(x: DTensor) -> bool:
    local = x._local_tensor
    return isinstance(local.shard if isinstance(local, Owned) else local, Hosted)


def stored_like(like: DTensor, shard: Tensor) -> DTensor:
    owners, inner = owners_of(like), in_group(like)
    shard = shard if inner is like else with_local(inner, shard)
    return with_local(like, Owned(shard, owners, like.device) if owners else shard)


def is_laid_out_like(like: DTensor, x: Tensor) -> bool:
    return (
        isinstance(x, DTensor)
        and (x.device_mesh, x.placements) == (like.device_mesh, like.placements)
        and owners_of(x) == owners_of(like)
    )


def laid_out_like(like: DTensor, x: Tensor) -> DTensor:
    """x is a DTensor in any layout, or the whole tensor."""
    mesh, x = like.device_mesh, x.detach()
    if isinstance(x, DTensor) and x.device_mesh != mesh:
        x = x.full_tensor()
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x.to(like.device), mesh, [Replicate()] * mesh.ndim)
    if x.placements != like.placements:
        x = _PYTORCHS["redistribute"](x, mesh, like.placements)
    assert isinstance(x, DTensor)
    local = x._local_tensor
    if isinstance(local, Owned):
        local = local.shard if local.owners == owners_of(like) else owned.shared([local])[0]
    if (inner := in_group(like)) is not like:
        local = shard_of(laid_out_like(inner, local))
    return stored_like(like, local.contiguous())


def everywhere(local: Tensor, mesh: DeviceMesh) -> DTensor:
    """Replicated, and outside autograd."""
    meta = TensorMeta(local.shape, local.stride(), local.dtype)
    return DTensor(local, DTensorSpec(mesh, (Replicate(),) * mesh.ndim, meta), requires_grad=False)


def held_by(x: DTensor, owners: owned.Owners | None) -> DTensor:
    """On other stages, or on all; outside autograd."""
    local = x._local_tensor.detach()
    local = owned.shared([local])[0] if isinstance(local, Owned) else local
    return with_local(x, Owned(local, owners, x.device) if owners else local)


def _set_data(x: DTensor, new: Tensor) -> None:
    if x.device_mesh not in _meshes or not isinstance(new, Tensor):
        _PYTORCHS["data"].__set__(x, new)
        return
    if new.shape != x.shape:
        raise BadInputError(
            f"a sharded tensor of shape {list(x.shape)} cannot take data of shape "
            f"{list(new.shape)}; resize the model before it is planned"
        )
    own = laid_out_like(x, new)
    if isinstance(shard := shard_of(x), Hosted) and own.dtype == x.dtype:
        shard.copy_(shard_of(own))  # It stays where it is stored.
        return
    _PYTORCHS["data"].__set__(x, own)
    x._local_tensor, x._spec = own._local_tensor, own._spec


class _Everywhere(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor) -> DTensor:
        assert isinstance(x._local_tensor, Owned)
        ctx.like = x.detach()
        return with_local(x, owned.shared([x._local_tensor])[0])

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> DTensor:
        return laid_out_like(ctx.like, gradient)


def _redistribute(x: DTensor, *args: Any, **kwargs: Any) -> Any:
    """What is to be on every rank of a stage is on every stage too."""
    if not isinstance(x, GatheredView) and _is_hosted(x):
        x = aten._to_copy.default(x)
    if owners_of(x) is None:
        return _PYTORCHS["redistribute"](x, *args, **kwargs)
    if x.device_mesh in _nesting:
        return _PYTORCHS["redistribute"](_Everywhere.apply(x), *args, **kwargs)
    result = _PYTORCHS["redistribute"](x, *args, **kwargs | {"async_op": False})
    whole = all(placement.is_replicate() for placement in result.placements)
    return _Everywhere.apply(result) if whole else result


class _Absent(Tensor):
    """An empty shard. Whoever fills each rank's shard from the whole tensor may fill this too."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        return self


class _OfGroup(Tensor):
    """The shard of a tensor that looks replicated, which may thus be filled from the whole one."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    whole: DTensor

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        if other.shape == self.whole.shape:
            other = shard_of(laid_out_like(self.whole, other))
        return super().copy_(other, non_blocking)


class _Stored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Owned) -> Tensor:
        ctx.like = x.detach()
        return x.stored().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        owners, shard = ctx.like.owners, ctx.like.shard
        gradient = with_local(shard, gradient) if isinstance(shard, DTensor) else gradient
        return Owned(gradient if owners.here else shard, owners, ctx.like.device)


def _to_local(x: DTensor, **kwargs: Any) -> Any:
    local = _PYTORCHS["to_local"](x, **kwargs)
    if not isinstance(local, Owned):
        return local
    stored = _Stored.apply(local)
    if isinstance(local.shard, DTensor):
        stored = stored.as_subclass(_OfGroup)
        stored.whole = local.shard
    return stored if local.owners.here else stored.as_subclass(_Absent)


def _only_for_owners(name: str) -> Callable[..., Any]:
    """Of the methods that list what a checkpoint writes and reads."""

    def listed(x: DTensor, *args: Any) -> Any:
        owners, inner = owners_of(x), in_group(x)
        if inner is x:
            return _PYTORCHS[name](x, *args) if owners is None or owners.here else []
        if not args:
            return _PYTORCHS[name](inner)
        # Other groups' shards would overlap the first's.
        return _PYTORCHS[name](inner, args[0], inner) if is_first_owner(x) else []

    return listed


def _on_owned(func: Any, *args: Any, **kwargs: Any) -> Any:
    """For tensors that look replicated. Their groups' DTensors then meet the same handlers."""
    mesh = next(x.device_mesh for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, DTensor))

    def local(x: DTensor) -> Tensor:
        is_whole = x.device_mesh == mesh and x.placements[0].is_replicate()
        return x._local_tensor if is_whole else gathered.whole_of(x)

    own_args, own_kwargs = pytree.tree_map_only(DTensor, local, (args, kwargs))
    result = func(*own_args, **own_kwargs)
    if targets := gathered.written(func, args, kwargs):
        return (targets[0] if len(targets) == 1 else targets) if func._schema.returns else None
    return pytree.tree_map_only(Tensor, lambda x: everywhere(x, mesh), result)


def _handle(func: Any, own: Callable[..., Any]) -> None:
    """`own` takes PyTorch's way of running the operator, and then its arguments."""
    before, shortcut = _handlers.get(func), elementwise.shortcut(func, _meshes, stored_like)

    @contextlib.contextmanager
    def unhandled() -> Iterator[None]:
        del _handlers[func]
        try:
            yield
        finally:
            _handlers[func] = handler

    def usual(*args: Any, **kwargs: Any) -> Any:
        if before is not None:
            return before(func, args, kwargs)
        with unhandled():
            return func(*args, **kwargs)

    def handler(_: Any, args: Any, kwargs: Any) -> Any:
        if shortcut and (result := shortcut(args, kwargs)) is not NotImplemented:
            return result
        found = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, DTensor)]
        if any(isinstance(x, GatheredView) for x in found):  # PyTorch 2.10 does not ask a subclass.
            return GatheredView.__torch_dispatch__(func, (), args, kwargs)
        if found[0].device_mesh in _nesting and any(map(owners_of, found)):
            return own(functools.partial(_on_owned, func), *args, **kwargs)
        ours = found[0].device_mesh in _meshes
        return own(usual, *args, **kwargs) if ours else usual(*args, **kwargs)

    _handlers[func] = handler


def _replicated(x: DTensor) -> DTensor:
    if all(placement.is_replicate() for placement in x.placements):
        return x
    return cast(DTensor, x.detach()).redistribute(placements=[Replicate()] * x.device_mesh.ndim)


def _reduce(usual: Any, *args: Any, **kwargs: Any) -> Any:
    """Partial results are completed at once, so that one rank alone can print a number."""
    result = usual(*args, **kwargs)
    if isinstance(result, DTensor) and any(each.is_partial() for each in result.placements):
        return _replicated(result)
    return result


def _whole(func: Any, usual: Any, *args: Any, **kwargs: Any) -> Any:
    return gathered.on_whole(func, args, kwargs)


def _or_whole(func: Any, usual: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return usual(*args, **kwargs)
    except RuntimeError as error:
        # A plain tensor that needs a gradient would get a DTensor.
        operands = pytree.tree_leaves((args, kwargs))
        traced = any(type(x) is Tensor and x.grad_fn for x in operands)
        if traced or not _DECLINES.search(str(error)):
            raise
    return gathered.on_whole(func, args, kwargs)


def _storage(x: DTensor) -> int:
    local = x._local_tensor
    return int((local.shard if isinstance(local, Owned) else local).untyped_storage()._cdata)


def _view(func: Any, usual: Any, *args: Any, **kwargs: Any) -> Any:
    traced = type(args[0]._local_tensor) not in (Tensor, Owned, Hosted)
    is_nested = args[0].device_mesh in _nesting and owners_of(args[0])
    if traced or is_nested or func._opname in ("detach", "alias"):
        return usual(*args, **kwargs)
    try:
        result = usual(*args, **kwargs)
        if all(_storage(x) == _storage(args[0]) for x in pytree.tree_leaves(result)):
            return result
    except RuntimeError as error:
        if not _DECLINES.search(str(error)):
            raise
    return gathered.view(func, args, kwargs)


def _item(usual: Any, x: DTensor) -> Any:
    return _replicated(x)._local_tensor.item()


def _copy(usual: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """A plain tensor is the whole one, as when a plain model's state dict is loaded."""
    if not isinstance(target, DTensor):
        return target.copy_(cast(DTensor, source.detach()).full_tensor(), non_blocking)
    if not isinstance(source, DTensor):
        source = laid_out_like(target, source.expand(target.shape))
    elif source.device_mesh.get_coordinate() is None:  # Another stage's, which its owners load.
        return target
    usual(target, source, non_blocking)
    return target


def _new_zeros(usual: Any, x: DTensor, size: list[int], **kwargs: Any) -> Any:
    """One number for each row of x, such as Adafactor's moments, is split as the rows are."""
    result = usual(x, size, **kwargs)
    kept = [dim for dim, n in enumerate(size[: x.dim()]) if n == x.shape[dim]]
    if len(size) != x.dim() or len(kept) != x.dim() - 1 or 1 not in size:
        return result
    placements = [
        p if isinstance(p, Shard) and p.dim in kept else Replicate() for p in x.placements
    ]
    return _PYTORCHS["redistribute"](result, x.device_mesh, placements)


def _unscale(usual: Any, gradients: list[Tensor], found: Tensor, factor: Tensor) -> None:
    """Every rank skips the step if any has a gradient that overflowed."""
    shards = [shard_of(x) if isinstance(x, DTensor) else x for x in gradients]
    if shards := [x for x in shards if not x.is_meta]:
        torch._amp_foreach_non_finite_check_and_unscale_(shards, found, factor)
    dist.all_reduce(found, dist.ReduceOp.MAX)


def _on_shards(func: Any, usual: Any, *args: Any, **kwargs: Any) -> None:
    """For an elementwise update of tensors that are laid out alike."""
    args, kwargs = pytree.tree_map_only(DTensor, lambda x: x._local_tensor, (args, kwargs))
    func(*args, **kwargs)


def _way_of(func: Any) -> Callable[..., Any] | None:
    """How an operator runs on a plan's mesh, if not just as DTensor has it."""
    name, changes = func._opname, func._schema.is_mutable
    special: dict[str, Callable[..., Any]] = {
        "_local_scalar_dense": _item,
        "copy_": _copy,
        "new_zeros": _new_zeros,
        "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    }
    if name in special:
        return special[name] if func._overloadname == "default" else None
    if name in _REDUCTIONS.split() and not changes:
        return _reduce
    if name in ("_fused_sgd_", "_fused_adagrad_"):
        return functools.partial(_on_shards, func)
    if name in _ON_WHOLE or torch.Tag.nondeterministic_seeded in func.tags:
        return functools.partial(_whole, func)
    if func.is_view:
        return None if name == "as_strided" else functools.partial(_view, func)
    if torch.Tag.inplace_view not in func.tags and (
        changes or torch.Tag.pointwise in func.tags or name.startswith("_foreach_")
    ):
        return functools.partial(_or_whole, func)
    return None


def adopt_offload() -> None:
    DTensor.redistribute = _redistribute  # type: ignore[method-assign, assignment]


def adopt(mesh: DeviceMesh, pipelined: bool, nests: bool = False) -> None:
    if not _meshes:
        DTensor.data = property(_PYTORCHS["data"].__get__, _set_data)  # type: ignore[assignment]
        for full_name in torch._C._dispatch_get_all_op_names():
            if full_name.startswith("aten::"):
                name, _, overload = full_name.removeprefix("aten::").partition(".")
                func = getattr(getattr(aten, name, None), overload or "default", None)
                if isinstance(func, torch._ops.OpOverload) and (way := _way_of(func)):
                    _handle(func, way)
    _meshes.add(mesh)
    if nests:
        _nesting.add(mesh)
    if pipelined:
        DTensor.redistribute, DTensor.to_local = _redistribute, _to_local  # type: ignore[method-assign, assignment]
        for name in ("__create_write_items__", "__create_chunk_list__"):
            setattr(DTensor, name, _only_for_owners(name))
