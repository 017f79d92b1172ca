"""What a forward does in Python alone, which a graph cannot hold."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn

SCALARS = (bool, int, float, str, type(None))


@dataclass
class PythonState:
    read: dict[tuple[str, str], None] = field(default_factory=dict)  # Module paths and attributes.
    warnings: list[str] = field(default_factory=list)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)


def _changed(module: nn.Module, before: dict[str, Any]) -> list[str]:
    if module._forward_pre_hooks:  # Such as weight_norm's, which set what forward then reads.
        return []
    return [
        name
        for name, new in vars(module).items()
        if not name.startswith("_")
        and isinstance(new, (*SCALARS, torch.Tensor))
        and new is not before.get(name, ...)
        and (isinstance(new, torch.Tensor) or new != before.get(name, ...))
    ]


@contextlib.contextmanager
def watching(model: nn.Module, found: PythonState) -> Iterator[None]:
    """Notes the plain attributes that forward reads, and warns of those that it sets."""
    modules = dict(model.named_modules())
    before = {path: dict(vars(module)) for path, module in modules.items()}
    paths = {id(module): path for path, module in modules.items()}

    def read(module: nn.Module, name: str) -> Any:
        value = object.__getattribute__(module, name)
        if type(value) in SCALARS and name in before.get(paths.get(id(module), "."), ()):
            found.read[paths[id(module)], name] = None
        return value

    draws = random.getstate()
    with mock.patch.object(nn.Module, "__getattribute__", read):
        yield
    if random.getstate() != draws:
        found.warn("forward uses Python's random numbers, of which one draw is kept for every step")
    names = [
        f"{path}.{name}".lstrip(".")
        for path, module in modules.items()
        for name in _changed(module, before[path])
    ]
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        found.warn(
            f"forward sets the attribute {names[0]!r}{more}, which a sharded model will not; "
            "return the value, or keep it in a buffer"
        )
    if hooked := [
        p for p, m in modules.items() if p and (m._backward_hooks or m._backward_pre_hooks)
    ]:
        found.warn(f"the backward hooks of {hooked[0]!r} will not run")
