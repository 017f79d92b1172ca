"""Runs an elementwise operator straight on the shards of DTensors that are laid out alike.

An optimizer's step is made of those, and autograd detaches every gradient. The general way, through
DTensor's dispatcher, takes the host several times as long as a small kernel does.
"""

import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwright._spmd.owned import Owned

# Takes an operator's arguments. Returns NotImplemented if they need the general way.
Shortcut = Callable[[Sequence[Any], Mapping[str, Any]], Any]
_is_partial = operator.methodcaller("is_partial")
_ALSO = ("detach", "_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_")


def _is_elementwise(func: Any) -> bool:
    name = func._opname
    if name.startswith("_foreach_"):
        plain = getattr(torch.ops.aten, name.removeprefix("_foreach_"), None)
        own = [getattr(plain, each) for each in plain.overloads()] if plain else []
        return name != "_foreach_max" and any(torch.Tag.pointwise in each.tags for each in own)
    return name in _ALSO or torch.Tag.pointwise in func.tags


def _form(x: DTensor) -> tuple[Any, ...]:
    spec, local = x._spec, x._local_tensor
    owners = local.owners if type(local) is Owned else None
    return spec.mesh, spec.placements, (spec.tensor_meta or ())[:2], owners


def _shards(
    operands: Sequence[Any], meshes: Container[DeviceMesh]
) -> tuple[DTensor | None, list[Any]] | None:
    """The first DTensor with a dimension, if all are alike; and the operands' local parts."""
    like, form, found = None, None, []
    for x in operands:
        if type(x) is DTensor:
            spec, local = x._spec, x._local_tensor
            if like is not None and (spec.shape or type(local) is Owned):
                if form != _form(x):
                    return None
            elif spec.mesh not in meshes or any(map(_is_partial, spec.placements)):
                return None
            elif spec.shape or type(local) is Owned:
                like, form = x, _form(x)
            x = local.shard if type(local) is Owned else local
            if type(x) is not Tensor:
                return None
        elif isinstance(x, Tensor) and (type(x) is not Tensor or x.dim()):
            return None
        found.append(x)
    return like, found


def _is_elsewhere(x: DTensor) -> bool:
    return type(x._local_tensor) is Owned and not x._local_tensor.owners.here


def shortcut(
    func: Any, meshes: Container[DeviceMesh], stored_like: Callable[[DTensor, Tensor], DTensor]
) -> Shortcut | None:
    schema = func._schema
    special = any(each.is_out or each.name == "memory_format" for each in schema.arguments)
    if special or torch.Tag.nondeterministic_seeded in func.tags or not _is_elementwise(func):
        return None
    on_lists = func._opname.startswith(("_foreach_", "_fused_"))
    returns = [str(each.type) for each in schema.returns]
    if returns not in (([], ["List[Tensor]"]) if on_lists else (["Tensor"],)):
        return None
    in_place = schema.is_mutable

    def on_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        like, own = _shards(args, meshes) or (None, [])
        if like is None or any(isinstance(x, Tensor) for x in kwargs.values()):
            return NotImplemented
        if in_place and args[0] is not like:
            return NotImplemented
        if not _is_elsewhere(like):
            result = func(*own, **kwargs)
        elif not in_place:
            result = func(*(x.to("meta") if isinstance(x, Tensor) else x for x in own), **kwargs)
        return args[0] if in_place else stored_like(like, result)

    def on_each(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        lists = [i for i, x in enumerate(args) if isinstance(x, list | tuple) and x]
        others = [None if i in lists else x for i, x in enumerate(args)]
        like, rest = _shards([*others, *kwargs.values()], meshes) or (args, [])
        if like is not None or len({len(args[i]) for i in lists}) != 1:
            return NotImplemented
        likes, rows = [], []
        for row in zip(*(args[i] for i in lists), strict=True):
            like, own = _shards(row, meshes) or (None, [])
            if like is None or row[0] is not like:
                return NotImplemented
            if _is_elsewhere(like):
                if not in_place:
                    return NotImplemented
                continue
            likes.append(like)
            rows.append(own)
        if not rows:
            return None
        for i, column in zip(lists, zip(*rows, strict=True), strict=True):
            rest[i] = list(column)
        results = func(*rest[: len(args)], **dict(zip(kwargs, rest[len(args) :], strict=True)))
        return None if in_place else list(map(stored_like, likes, results))

    return on_each if on_lists else on_tensors
