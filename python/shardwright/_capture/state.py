"""A module's tensors: its parameters, its buffers, and those that are plain attributes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

# Its parameters, buffers, children and hooks.
_OWN_DICTS = [name for name, each in vars(nn.Module()).items() if isinstance(each, dict)]


@dataclass
class Held:
    """One tensor, and every place where a module holds it. Tied weights have several."""

    name: str
    is_parameter: bool
    persistent: bool  # It is in the state dict.
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)

    def get(self) -> torch.Tensor:
        holder, key = self.places[0]
        tensor: torch.Tensor = holder[key]
        return tensor

    def set(self, tensor: torch.Tensor) -> None:
        for holder, key in self.places:
            holder[key] = tensor


def held_tensors(model: nn.Module) -> dict[str, Held]:
    """By the first of their names, as named_parameters() gives them."""
    found: dict[int, Held] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        holders: tuple[dict[str, Any], ...] = (module._parameters, module._buffers, vars(module))
        for holder in holders:
            for key, tensor in holder.items():
                if not isinstance(tensor, torch.Tensor):
                    continue
                name = f"{prefix}.{key}" if prefix else key
                saved = holder is not holders[2] and key not in module._non_persistent_buffers_set
                held = found.setdefault(id(tensor), Held(name, holder is holders[0], saved))
                if not any(own is holder and key == k for own, k in held.places):
                    held.places.append((holder, key))
                held.aliases.append(name)
    return {held.name: held for held in found.values()}


@contextlib.contextmanager
def replaced(model: nn.Module, make: Callable[[Held], torch.Tensor]) -> Iterator[dict[str, Held]]:
    """Inside, the model has other tensors. After it, its modules are as they were."""
    before = [
        (holder, dict(holder))
        for module in model.modules()
        for holder in (vars(module), *(vars(module)[name] for name in _OWN_DICTS))
    ]
    tensors = held_tensors(model)
    try:
        for held in tensors.values():
            held.set(make(held))
        yield tensors
    finally:
        for holder, content in before:
            holder.clear()
            holder.update(content)


def compute_dtype(held: Held, dtype: torch.dtype | None) -> torch.dtype:
    """What a tensor is cast to under `dtype`. Vectors such as frequencies keep their precision."""
    tensor = held.get()
    cast = tensor.is_floating_point() and (held.is_parameter or tensor.dim() > 1)
    return dtype if dtype and cast else tensor.dtype
