"""Tensors in a checkpoint's files, of which a rank reads only the elements that it needs."""

import abc
import functools
import json
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright._errors import BadInputError

Box = tuple[slice, ...]

# In the order in which transformers looks for them.
_NAMES = [
    f"{name}{index}"
    for name in ("model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]


class Stored(abc.ABC):
    """`torch.stack` and `torch.cat` take it, and still read nothing."""

    shape: tuple[int, ...]

    @abc.abstractmethod
    def fill(self, target: Tensor, box: Box) -> None:
        """Copies these of its elements."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.stack, torch.cat):
            return NotImplemented
        return _Joined(func, *args, **(kwargs or {}))


class Whole(Stored):
    def __init__(self, shape: Sequence[int], load: Callable[[], Tensor]) -> None:
        """`load` is best a mapping of the file into memory, which reads only what is used."""
        self.shape, self.load = tuple(shape), load

    @staticmethod
    def of(x: Tensor) -> "Whole":
        return Whole(x.shape, x.detach)

    def fill(self, target: Tensor, box: Box) -> None:
        if target.numel():
            target.copy_(self.load()[box])


class _Joined(Stored):
    def __init__(self, join: Callable[..., Tensor], parts: Sequence[Stored], dim: int = 0) -> None:
        self.shape = tuple(join([torch.empty(x.shape, device="meta") for x in parts], dim).shape)
        self._parts, self._dim, self._stacked = parts, dim % len(self.shape), join is torch.stack

    def fill(self, target: Tensor, box: Box) -> None:
        dim, end = self._dim, 0
        for part in self._parts:
            start, end = end, end + (1 if self._stacked else part.shape[dim])
            low, high = max(start, box[dim].start), min(end, box[dim].stop)
            if low < high:
                own = target.narrow(dim, low - box[dim].start, high - low)
                rows = () if self._stacked else (slice(low - start, high - start),)
                own = own.squeeze(dim) if self._stacked else own
                part.fill(own, (*box[:dim], *rows, *box[dim + 1 :]))


def _mapped(path: Path, name: str) -> Tensor:
    """Each tensor has a mapping of its own, so that the pages which were read do not add up."""
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        found: Tensor = file.get_tensor(name)
        return found


def _tensors_in(path: Path) -> dict[str, Whole]:
    try:
        if path.suffix != ".safetensors":
            found = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            return {name: Whole.of(x) for name, x in found.items()}
        from safetensors import safe_open

        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except Exception as error:
        raise BadInputError(f"cannot read the weights in {str(path)!r}: {error}") from error
    return {n: Whole(shape, functools.partial(_mapped, path, n)) for n, shape in shapes.items()}


class Checkpoint(NamedTuple):
    name: str
    tensors: dict[str, Whole]
    find: Callable[[str], Path | None]  # A file beside them, by its name.

    def json(self, name: str) -> dict[str, Any]:
        path = self.find(name)
        return _read_json(path) if path else {}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise BadInputError(f"{str(path)!r} is not a JSON object: {error}") from None


def _in_folder(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _on_hub(model: str, name: str) -> Path | None:
    import huggingface_hub as hub

    repository, _, revision = model.partition("@")
    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision or None))
    except hub.errors.EntryNotFoundError:
        return None
    except (hub.errors.HFValidationError, hub.errors.HfHubHTTPError) as error:
        raise BadInputError(
            f"{model!r} is no folder or file, nor a model that the hub gives: {error}"
        ) from error


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """A folder, a file of weights, or a name on the hub. No tensor is read yet."""
    name, path = os.fspath(source), Path(source)
    find = functools.partial(_in_folder, path.parent if path.is_file() else path)
    if not path.exists() and isinstance(source, str) and not path.is_absolute():
        find = functools.partial(_on_hub, name)
    first = path if path.is_file() else next(filter(None, map(find, _NAMES)), None)
    if first is None and find("adapter_config.json"):
        raise BadInputError(
            f"{name!r} holds only adapters; load their base model, and then use PEFT's load_adapter"
        )
    if first is None:
        raise BadInputError(f"{name!r} is no folder or model that has one of {', '.join(_NAMES)}")
    if first.suffix != ".json":
        return Checkpoint(name, _tensors_in(first), find)
    files, tensors = _read_json(first).get("weight_map"), dict[str, Whole]()
    if not isinstance(files, dict):
        raise BadInputError(f"{str(first)!r} has no weight_map")
    for file in sorted(set(map(str, files.values()))):
        if (found := find(file)) is None:
            raise BadInputError(f"{name!r} lacks the file {file!r}, which its index lists")
        tensors |= _tensors_in(found)
    return Checkpoint(name, tensors, find)
