"""Keeps `torch.save` from writing one rank's shards as if they were the whole tensors."""

import contextlib
import copy
import functools
import io
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardwright._errors import BadInputError
from shardwright._spmd import dtensors
from shardwright._weights import checkpoints, collective


def _tensors_in(saved: Any) -> list[Tensor]:
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, x: Any) -> int | None:
            if isinstance(x, Tensor):
                found.append(x)
            return 0 if isinstance(x, Tensor) or torch.is_storage(x) else None

    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):  # It may need dill.
        Finder(io.BytesIO()).dump(saved)
    return found


def _name_of(file: Any) -> str | None:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.path.abspath(name) if isinstance(name, str | os.PathLike) else None


def _save_together(saved: Any, file: Any, shards: list[DTensor]) -> bool:
    """Returns False if each rank has a file of its own, so that no shard is lost."""
    if not dist.is_initialized():
        raise BadInputError(
            "torch.save of a sharded model needs every rank, and the process group is gone; "
            "save before destroy_process_group()"
        )
    collective.meet("torch.save")
    names = collective.from_all(_name_of(file))
    if all(name is None or names.count(name) == 1 for name in names):
        return False
    is_tree = {*map(id, shards)} <= {*map(id, pytree.tree_leaves(saved))}
    if len(set(names)) > 1 or not is_tree or not isinstance(file, str | os.PathLike):
        raise BadInputError(
            "ranks would overwrite each other's shards; give torch.save on every rank the same "
            "path, not an open file, and the sharded tensors in dictionaries and lists"
        )
    checkpoints.save_tensors(saved, Path(file))
    return True


def _save(usual: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    tensors = _tensors_in(obj)
    ours = [x for x in tensors if isinstance(x, DTensor) and dtensors.is_adopted(x)]
    if shards := [x for x in ours if not dtensors.is_whole(x)]:
        if _save_together(obj, f, shards):
            return
    elif ours:  # As plain tensors, they load without a process group.
        plain = {id(x): x for x in tensors} | {id(x): dtensors.shard_of(x) for x in ours}
        obj = copy.deepcopy(obj, plain)
    usual(obj, f, *args, **kwargs)


@functools.cache
def adopt() -> None:
    """It has no hook, and empties the file before it pickles the first tensor."""
    usual = torch.save

    @functools.wraps(usual)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        _save(usual, obj, f, *args, **kwargs)

    torch.save = torch.serialization.save = save
