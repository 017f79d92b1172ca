"""Python's objects as a graph: what each one links to, and which of those links were read."""

import collections
import contextvars
import copyreg
import enum
import functools
import numbers
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

MISSING: Any = object()

# Their code is trusted to keep no state that changes a model's results.
_LIBRARIES = {"numpy", "shardwright", "sympy", "torch", "typing_extensions"}
_LIBRARIES |= sys.stdlib_module_names
_SCALARS = (numbers.Number, str, bytes, range, type(None), torch.dtype, torch.device)
SEQUENCES = (list, tuple, collections.deque)
# Their objects are Python's and the tracer's own machinery, and change as any code runs.
_MACHINERY = re.compile(
    r"_frozen|builtins|contextlib|dataclasses|functools|importlib|inspect|logging|shardwright"
    r"|sympy|typing|weakref|torch(?!\.(amp|distributions|optim|utils\.data))"
)
_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")

# An entry of a container; an attribute; a class's own attribute; what a reference stands for.
Link = tuple[Literal["item", "field", "member", "target"], Hashable]


def is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def is_a(value: object, kinds: Any) -> bool:
    """isinstance() would run a proxy's code."""
    return issubclass(type(value), kinds)


def is_scalar(value: object) -> bool:
    return is_a(value, _SCALARS)


def alike(one: Any, two: Any) -> bool:
    """The same object, or equal scalars of one type."""
    return one is two or (type(one) is type(two) and is_scalar(one) and bool(one == two))


def has_attributes(value: object) -> bool:
    """Whether it is an instance whose attributes may hold state that a model reads."""
    if is_a(value, (type, types.ModuleType, enum.Enum, torch.Tensor, *_SCALARS)):
        return False
    module = type(value).__module__
    if is_a(value, nn.Module) or not is_library(module):
        return True
    followed_otherwise = is_a(value, (dict, set, Iterator, *SEQUENCES))
    return not (followed_otherwise or _MACHINERY.match(module) or dict_of(value) is None)


def dict_of(value: object) -> dict[str, Any] | None:
    """Without running any of its code."""
    base: Any = threading.local if is_a(value, threading.local) else object
    try:
        found = base.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def getter(value: Any, link: Link) -> Callable[[], Any]:
    """Follows the link as it is when this is called. It gives MISSING for one that is absent."""
    kind, key = link
    if kind == "member":
        return functools.partial(vars(value).get, key, MISSING)
    if kind == "target":
        return value if is_a(value, weakref.ref) else functools.partial(value.get, MISSING)
    if kind == "item":
        if is_a(value, dict):
            return functools.partial(dict.get, value, key, MISSING)
        if is_a(value, types.MappingProxyType):
            return functools.partial(value.get, key, MISSING)
        return lambda: value[key] if key < len(value) else MISSING  # type: ignore[operator]
    if key == "__class__":
        return functools.partial(type, value)
    if is_a(value, types.CellType):
        return functools.partial(_contents, value)
    return functools.partial(getattr, value, key, MISSING)


@dataclass
class Reads:
    """What some code has read. Objects are known by their id(), and are kept alive here."""

    seen: dict[int, Any] = field(default_factory=dict)
    # The keys that were read of an object's or a Python module's dict. Others are read whole.
    keys: dict[int, dict[Any, None]] = field(default_factory=dict)
    members: dict[int, dict[str, None]] = field(default_factory=dict)  # The same, of classes.
    globals: dict[int, dict[str, Any]] = field(default_factory=dict)  # Of the code that ran.
    names: set[str] = field(default_factory=set)  # That the user's code which ran has in it.
    measured: dict[int, Any] = field(default_factory=dict)  # Lists whose length or sum it took.
    environment: set[str] = field(default_factory=set)
    grad_mode: bool = False

    def links(self, value: Any) -> list[Link]:
        """Nothing for a scalar, a tensor, or an object that only a library looks into."""
        found: list[Link] = []
        if is_a(value, (dict, types.MappingProxyType)):
            keys = dict.keys(value) if is_a(value, dict) else value
            found += [("item", key) for key in self.keys.get(id(value), keys)]
        elif is_a(value, SEQUENCES):
            found += [("item", index) for index in range(len(value))]
        elif is_a(value, (weakref.ref, contextvars.ContextVar)):
            found.append(("target", None))
        elif is_a(value, type):
            found += [("member", name) for name in self.members.get(id(value), ())]
        return found + [("field", name) for name in _fields(value)]


def slots(value: object) -> list[str]:
    return list(copyreg._slotnames(type(value)))  # type: ignore[attr-defined]


def always_read(value: object) -> tuple[str, ...]:
    """The keys of its dict that count as read from the start."""
    return _MODULE_PARTS if is_a(value, nn.Module) else ()


def _fields(value: Any) -> list[str]:
    if is_a(value, type):
        return ["__bases__"]
    if is_a(value, types.FunctionType):
        names = ["__closure__"]
        if not is_library(value.__globals__.get("__name__")):
            names += ["__defaults__", "__kwdefaults__", "__dict__"]
        return [name for name in names if getattr(value, name)]
    if is_a(value, types.ModuleType):
        # People replace attention and other functions there.
        is_own = value is nn.functional or not is_library(vars(value).get("__name__"))
        return ["__dict__"] if is_own else []
    if has_attributes(value):
        return ["__class__", *slots(value)] + ["__dict__"] * (dict_of(value) is not None)
    return list(_FIELDS.get(type(value), ()))
