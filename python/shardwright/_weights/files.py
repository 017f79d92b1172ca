"""Writes files of tensors one tensor at a time, and puts them in place only once all are whole.

The libraries' own writers take all of a file's tensors at once, which would be the whole model.
"""

import contextlib
import ctypes
import json
import os
import pickle
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from shardwright._errors import BadInputError
from shardwright._weights import collective

_WEIGHTS = re.compile(r"(.+?)(-\d{5}-of-\d{5})?\.safetensors")
_INDEX = re.compile(r"(.+)\.safetensors\.index(\..+)?\.json")


class Slot(NamedTuple):
    """The room for one tensor."""

    path: Path
    offset: int

    def write(self, x: Tensor) -> None:
        x = x.contiguous()
        with self.path.open("r+b") as file:
            file.seek(self.offset)
            file.write((ctypes.c_char * x.nbytes).from_address(x.data_ptr()) if x.nbytes else b"")


def start_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Slot]:
    """Only the tensors' shapes and types are used."""
    from safetensors.torch import _TYPES

    names = {dtype: name for name, dtype in _TYPES.items()}
    header: dict[str, Any] = {}
    end = 0
    for name, x in sorted(tensors.items(), key=lambda pair: -pair[1].itemsize):  # So all align.
        start, end = end, end + x.nbytes
        header[name] = {"dtype": names[x.dtype], "shape": x.shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {n: Slot(path, 8 + len(text) + each["data_offsets"][0]) for n, each in header.items()}


def tensors_in(saved: Any, pickle_module: Any = pickle) -> list[Tensor]:
    """All that pickling it would write, wherever they are in it."""
    found = []

    class Finder(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, x: Any) -> int | None:
            if isinstance(x, Tensor):
                found.append(x)
            return 0 if isinstance(x, Tensor) or torch.is_storage(x) else None

    with open(os.devnull, "wb") as nowhere:
        Finder(nowhere, protocol=pickle.HIGHEST_PROTOCOL).dump(saved)
    return found


def start_pickle(path: Path, tree: Any) -> list[Slot]:
    """As `torch.save` writes it, with a slot for each of the tree's tensors in turn."""
    for leaf in pytree.tree_leaves(tree):
        if not isinstance(leaf, Tensor) and tensors_in(leaf):  # It would get no slot.
            raise BadInputError(
                f"a {type(leaf).__name__} holds tensors, and cannot be saved beside sharded ones; "
                "save its state as tensors in dictionaries and lists, or in a file of its own"
            )
    with FakeTensorMode():
        empty = pytree.tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype), tree)
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(empty, path)
    with FakeTensorMode():  # It may hold any object, such as a learning rate that NumPy has made.
        found = pytree.tree_leaves(torch.load(path, weights_only=False))
    storages: list[Any] = [x.untyped_storage() for x in found if isinstance(x, Tensor)]
    return [Slot(path, each._checkpoint_offset) for each in storages]


def _weights_of(name: str) -> str | None:
    """The model and variant whose weights a file holds or lists, such as "model.fp16"."""
    if found := _INDEX.fullmatch(name):
        return found[1] + (found[2] or "")
    return found[1] if (found := _WEIGHTS.fullmatch(name)) else None


def _publish(staging: Path, folder: Path) -> None:
    """What makes a folder load, which is its index or else its one file of weights, comes last."""
    written = sorted(x.relative_to(staging) for x in staging.rglob("*") if x.is_file())
    for name in written:
        with (staging / name).open("rb") as file:
            os.fsync(file.fileno())
    names = {str(name) for name in written}
    replaced = {_weights_of(name) for name in names} - {None}
    earlier = [x for x in folder.iterdir() if _weights_of(x.name) in replaced]
    overwritten = [x for x in earlier if x.name in names]
    for path in overwritten if len(overwritten) > 1 else ():
        if _INDEX.fullmatch(path.name):
            path.unlink()  # It would list some old files and some new.
    for name in sorted(written, key=lambda x: (".index." in x.name, ".safetensors" in x.name)):
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    for path in earlier:
        if path.name not in names:
            path.unlink()


@contextlib.contextmanager
def staged(target: str | os.PathLike[str], suffix: str = "") -> Iterator[Path]:
    """A folder for rank 0, whose files move to `target` if the block succeeds on all ranks. The
    `suffix` sets it apart from those of jobs that save other files there."""
    folder, first = Path(target), collective.is_first()
    staging = folder / f".unfinished{suffix}"
    with collective.failing_together():
        if first:
            shutil.rmtree(staging, ignore_errors=True)  # Left by a save that was killed.
            staging.mkdir(parents=True)
    try:
        yield staging
    except BaseException:
        if first:
            shutil.rmtree(staging, ignore_errors=True)
        raise
    with collective.failing_together():
        if first:
            _publish(staging, folder)
            shutil.rmtree(staging)
