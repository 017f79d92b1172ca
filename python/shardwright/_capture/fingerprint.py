"""Digests that are equal, in any process, for values that are computed alike."""

import ctypes
import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shardwright._capture import functions
from shardwright._capture.aten import name_of
from shardwright._capture.ir import Value, values_in
from shardwright._capture.objects import is_scalar


def digest(content: object) -> str:
    return hashlib.blake2b(repr(content).encode(), digest_size=16).hexdigest()


def tensor_digest(x: torch.Tensor) -> str:
    """Of its elements, bit for bit."""
    own = x.detach().to("cpu").contiguous()
    content = (ctypes.c_char * own.nbytes).from_address(own.data_ptr()) if own.nbytes else b""
    return hashlib.blake2b(content, digest_size=16).hexdigest()


class Fingerprints:
    def __init__(self) -> None:
        self._known: dict[Value, str] = {}

    def note(self, target: Any, args: Any, kwargs: Any, result: Any) -> None:
        """The result is of this call of the traced program."""
        kind, _, arguments = functions.describe(target, args, kwargs)
        leaves = [self._leaf(each) for each in pytree.tree_leaves(arguments)]
        call = digest((kind, getattr(target, "_overloadname", ""), leaves))
        for index, value in enumerate(values_in(result)):
            own = leaves[0] if name_of(target) == "clone" else f"{call}{index}"
            self._known.setdefault(value, own)

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return self._value(leaf)
        return leaf if is_scalar(leaf) else type(leaf).__name__

    def _value(self, value: Value) -> str:
        if value not in self._known:
            origin: Any = value.name
            if value.op is not None:
                origin = value.op.type, [self._value(each) for each in value.op.inputs]
            elif value.data is not None:
                origin = tensor_digest(value.data)
            self._known[value] = digest((origin, value.type, value.trained))
        return self._known[value]

    def of(self, values: Iterable[Value | None]) -> str:
        return digest([value and self._value(value) for value in values])
