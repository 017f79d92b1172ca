"""Tells whether all that a trace read is still as it was.

The state is described once, as a tree of what was found at the end of each link that was read.
Matching a model with that tree also lists every place in it. While the same objects stay in those
places, which is quick to see, nothing has changed.
"""

import array
import ctypes
import functools
import itertools
import operator
import os
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwright._capture import objects
from shardwright._capture.capture import Captured
from shardwright._capture.effects import WHOLE
from shardwright._capture.objects import Link, is_a
from shardwright._capture.trace import GLOBAL_HOOKS

_signature = operator.attrgetter("requires_grad", "dtype", "shape")
_END = (object(),)
_FIXED = (tuple, frozenset, types.MethodType, types.BuiltinMethodType, functools.partial)
_CONTAINERS = (dict, types.MappingProxyType, set, frozenset, *objects.SEQUENCES)
_BUFFERS = (bytearray, array.array, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
_PLUMBING = ("__dict__", "_modules", "_parameters", "_buffers", "__class__", "__bases__")


@dataclass(eq=False)
class _Node:
    kind: type
    # "same": that very object, or an equal scalar. "held": any tensor of that signature, since it
    # is read at each call. "copy": those elements. "links": whatever its links and keys match.
    test: str
    expected: Any = None
    links: dict[Link, "_Node"] = field(default_factory=dict)
    origin: int = 0  # The id of the object that it describes.
    whole: bool = False  # A container all of which was read.
    written: frozenset[Any] = frozenset()  # The keys that each call sets, and none reads.


def _is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return is_a(value, (Tensor, *_BUFFERS)) or (numpy is not None and is_a(value, numpy.ndarray))


def _elements(x: Any) -> Any:
    """Equal for equal arrays. Where looking would stall an accelerator, its count of changes."""
    if is_a(x, _BUFFERS):
        return bytes(x)
    if not is_a(x, Tensor):
        return x.shape, x.dtype, x.tobytes()
    if type(x) is Tensor and x.is_cpu and x.layout is torch.strided:
        return _signature(x), _Bits(x.detach().contiguous().flatten().view(torch.uint8).clone())
    return _signature(x), id(x), x._version


@dataclass(eq=False)
class _Bits:
    content: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bits) and torch.equal(self.content, other.content)


def _keys(container: Any, written: frozenset[Any]) -> Any:
    if is_a(container, objects.SEQUENCES):
        return len(container)
    keys = (key for key in container if key not in written)
    return frozenset(keys) if is_a(container, (set, frozenset)) else tuple(keys)


class Description:
    """It holds no part of the model, so copies of a model can share it."""

    def __init__(self, captured: Captured, model: nn.Module, forward: Any, gradients: bool) -> None:
        """The model is as it was when it was captured, with `gradients` on or off."""
        reads = self._reads = captured.reads
        self.names = reads.names
        self._nodes: dict[int, _Node] = {}
        self._written: dict[int, set[Any]] = {}
        for effect in captured.effects:
            self._written.setdefault(id(effect.owner), set()).add(effect.key)
        self._holders = {
            id(each) for m in model.modules() for each in (vars(m), m._parameters, m._buffers)
        }
        self.outside = [*reads.globals.values(), *GLOBAL_HOOKS]
        self.roots = [self._describe(each) for each in (model, forward, *self.outside)]
        self.settings: dict[str, tuple[Callable[[], Any], Any]] = {
            f"${name}": (functools.partial(os.environ.get, name), os.environ.get(name))
            for name in reads.environment
        }
        self.settings["the default dtype"] = torch.get_default_dtype, torch.get_default_dtype()
        deterministic = torch.are_deterministic_algorithms_enabled
        self.settings["the use of deterministic algorithms"] = deterministic, deterministic()
        self.reads_grad_mode = reads.grad_mode
        if reads.grad_mode:
            self.settings["the grad mode"] = torch.is_grad_enabled, gradients
        self.origins = frozenset(self._nodes)  # The ids of the objects that it has looked into.
        del self._reads, self._nodes, self._written, self._holders

    def attributes_of(self, x: Tensor) -> dict[Link, Any]:
        """Those that the model's code may read."""
        return {("field", name): each for name, each in vars(x).items() if name in self.names}

    def _describe(self, value: Any, held: bool = False) -> _Node:
        kind = type(value)
        if held and is_a(value, Tensor):
            named = self.attributes_of(value).items()
            return _Node(kind, "held", _signature(value), {k: self._describe(x) for k, x in named})
        if _is_array(value):
            return _Node(kind, "copy", _elements(value))
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        links = self._reads.links(value)
        if not links and not is_a(value, _CONTAINERS):
            return _Node(kind, "same", value)
        written = frozenset(self._written.get(id(value), ()))
        node = self._nodes[id(value)] = _Node(kind, "links", origin=id(value), written=written)
        if is_a(value, (type, types.FunctionType, types.ModuleType)):
            node.test, node.expected = "same", value
        elif WHOLE in written:
            return node
        elif is_a(value, _CONTAINERS) and id(value) not in self._reads.keys:
            node.whole, node.expected = True, _keys(value, written)
        for link in links:
            if link[1] not in written:
                found = objects.getter(value, link)()
                node.links[link] = self._describe(found, id(value) in self._holders)
        return node


class _ChangedError(Exception):
    def __init__(self) -> None:
        self.path: list[Any] = []


class Guards:
    """A description, applied to one model."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self._clear()

    def _clear(self) -> None:
        self._seen: list[Any] | None = None
        self._bound: dict[int, Any] = {}
        self._taken: set[int] = set()
        self._getters: list[Callable[[], Any]] = []
        self._contents: list[Iterable[Any]] = []
        self._tensors: list[Tensor] = []
        self._signatures: list[Any] = []
        self._equal: list[tuple[Callable[[], Any], Any]] = []

    def _now(self) -> list[Any]:
        return [*[get() for get in self._getters], *itertools.chain.from_iterable(self._contents)]

    def hold(self) -> bool:
        """If not, they may yet `match`."""
        if self._seen is None:
            return False
        now = self._now()
        return (
            len(now) == len(self._seen)
            and all(map(operator.is_, now, self._seen))
            and list(map(_signature, self._tensors)) == self._signatures
            and all(get() == expected for get, expected in self._equal)
        )

    def match(self, model: nn.Module, forward: Any) -> str | None:
        """Names something that has changed, if anything has."""
        self._clear()
        description = self.description
        for name, (get, expected) in description.settings.items():
            if get() != expected:
                return name
            self._equal.append((get, expected))
        try:
            values = (model, forward, *description.outside)
            for node, value in zip(description.roots, values, strict=True):
                self._match(node, value)
        except _ChangedError as error:
            self._clear()
            return _name(error.path)
        self._seen = self._now()
        return None

    def has_the_same(self, origins: Iterable[int]) -> bool:
        """Whether the objects that had these ids are still the ones in their places."""
        return all(id(self._bound.get(origin)) == origin for origin in origins)

    def counterpart(self, traced: Any) -> Any:
        """The object that now stands where this one did in the trace."""
        return self._bound.get(id(traced), traced)

    def _match(self, node: _Node, value: Any) -> None:
        if node.origin in self._bound:
            if self._bound[node.origin] is not value and not is_a(value, _FIXED):
                raise _ChangedError
            if self._bound[node.origin] is value:
                return
        if not self._suits(node, value):
            raise _ChangedError
        if node.origin:
            if id(value) in self._taken and not is_a(value, _FIXED):
                raise _ChangedError
            self._bound[node.origin] = value
            self._taken.add(id(value))
        listed = self._list_contents(node, value)
        for link, child in node.links.items():
            get = objects.getter(value, link)
            if not (is_a(value, _FIXED) or (listed and link[0] == "item")):
                self._getters.append(get)
            try:
                self._match(child, get())
            except _ChangedError as error:
                error.path.insert(0, link[1])
                raise

    def _suits(self, node: _Node, value: Any) -> bool:
        if type(value) is not node.kind and not (node.test == "held" and is_a(value, Tensor)):
            return False
        if node.test == "held":
            self._tensors.append(value)
            self._signatures.append(node.expected)
            self._contents += [vars(value), _END]
            same_attributes = self.description.attributes_of(value).keys() == node.links.keys()
            return same_attributes and bool(_signature(value) == node.expected)
        if node.test == "copy":
            self._equal.append((functools.partial(_elements, value), node.expected))
            return bool(_elements(value) == node.expected)
        if node.test == "same":
            return objects.alike(value, node.expected)
        return not node.whole or bool(_keys(value, node.written) == node.expected)

    def _list_contents(self, node: _Node, value: Any) -> bool:
        """Returns whether that covers its entries."""
        if not node.whole or is_a(value, _FIXED):
            return False
        if node.written:
            self._equal.append((functools.partial(_keys, value, node.written), node.expected))
            return False
        self._contents += [value, _END]
        if is_a(value, (dict, types.MappingProxyType)) and node.links:
            self._contents.append(dict.values(value) if is_a(value, dict) else value.values())
        return True


def _name(path: Sequence[Any]) -> str:
    return repr(".".join(str(key) for key in path if key not in _PLUMBING) or "the model")
