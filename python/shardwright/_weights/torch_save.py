"""Keeps `torch.save` from writing one rank's shards as if they were the whole tensors."""

import copy
import functools
import os
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardwright._errors import BadInputError
from shardwright._spmd import dtensors
from shardwright._weights import checkpoints, collective, files

_training_threads: set[int] = set()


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
    is_tree = {*map(id, shards)} <= {*map(id, pytree.tree_leaves(saved))}
    can_gather = is_tree and isinstance(file, str | os.PathLike)
    said = [_name_of(file), can_gather, threading.get_ident() in _training_threads]
    names, can_gather_each, in_turn = zip(*collective.meet("torch.save", said), strict=True)
    if all(name is None or names.count(name) == 1 for name in names):
        return False
    if len(set(names)) > 1 or not all(can_gather_each):
        raise BadInputError(
            "ranks would overwrite each other's shards; give torch.save on every rank the same "
            "path, not an open file, and the sharded tensors in dictionaries and lists"
        )
    if not all(in_turn):
        raise BadInputError(
            "torch.save would gather the shards amid the collectives of training; call it in the "
            "thread that applied the plan, or use torch.distributed.checkpoint.async_save"
        )
    checkpoints.save_tensors(saved, Path(file))
    return True


def _save(usual: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    tensors = files.tensors_in(obj, args[0] if args else kwargs.get("pickle_module", pickle))
    ours = [x for x in tensors if isinstance(x, DTensor) and dtensors.is_adopted(x)]
    if shards := [x for x in ours if not dtensors.is_whole(x)]:
        if _save_together(obj, f, shards):
            return
    elif ours:  # As plain tensors, they load without a process group.
        plain = {id(x): x for x in tensors} | {id(x): dtensors.shard_of(x) for x in ours}
        obj = copy.deepcopy(obj, plain)
    usual(obj, f, *args, **kwargs)


def adopt() -> None:
    _training_threads.add(threading.get_ident())
    _wrap()


@functools.cache
def _wrap() -> None:
    """It has no hook, and empties the file before it pickles the first tensor."""
    usual = torch.save

    @functools.wraps(usual)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        _save(usual, obj, f, *args, **kwargs)

    torch.save = torch.serialization.save = save
