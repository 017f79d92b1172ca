"""Takes a module's result apart into tensors, and puts another like it together."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardwright._capture.ir import Unsupported, Value
from shardwright._capture.sizes import pin
from shardwright._runtime.kernels.complex_numbers import as_complex, as_real

Assemble = Callable[[Sequence[Any]], Any]


def take_apart(result: Any, found: list[tuple[str, torch.Tensor]], key: str = "") -> Assemble:
    """Adds each tensor to `found`, with the key that it is under."""
    if isinstance(result, torch.Tensor) and result.is_complex():
        pairs = take_apart(as_real(result), found, key)
        return lambda tensors: None if (x := pairs(tensors)) is None else as_complex(x)
    if isinstance(result, torch.Tensor):
        index = len(found)
        found.append((key, result))
        return lambda tensors: tensors[index]
    result = pin(result)
    if result is None or isinstance(result, bool | int | float | str | torch.Size):
        return lambda tensors: result
    kind: Any = type(result)
    if isinstance(result, list) or (isinstance(result, tuple) and not hasattr(result, "_fields")):
        items = [take_apart(each, found) for each in result]
        return lambda tensors: kind([item(tensors) for item in items])
    if dataclasses.is_dataclass(result):
        fields = {f.name: getattr(result, f.name) for f in dataclasses.fields(result) if f.init}
    elif isinstance(result, Mapping | tuple):
        fields = dict(result) if isinstance(result, Mapping) else result._asdict()  # type: ignore[attr-defined]
    else:
        raise Unsupported(
            f"it returns a {kind.__name__}; return tensors, or tuples, dicts or dataclasses of "
            "them. For a key-value cache, set use_cache=False"
        )
    parts = {name: take_apart(each, found, str(name)) for name, each in fields.items()}
    if isinstance(result, Mapping) and not dataclasses.is_dataclass(result):
        return lambda tensors: kind({name: part(tensors) for name, part in parts.items()})
    return lambda tensors: kind(**{name: part(tensors) for name, part in parts.items()})


def is_loss(key: str, tensor: torch.Tensor | Value) -> bool:
    return key == "loss" and tensor.numel() == 1
