"""The captured graph: native operators, each with the kernel that runs it on a shard."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch.utils import _pytree as pytree

from shardwright._capture.sizes import Size, VaryingShape
from shardwright._errors import CaptureError
from shardwright._runtime.op_context import Kernel
from shardwright._spmd.layout import Shape

DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u8": torch.uint8,
    "bool": torch.bool,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Unsupported(Exception):  # noqa: N818
    """Says what cannot be captured and what to change. Whoever catches it names the module."""


def dtype_name(dtype: torch.dtype, owner: str) -> str:
    if dtype not in _NAMES:
        raise CaptureError(f"{owner} has the type {dtype}; use one of {', '.join(DTYPES)}")
    return _NAMES[dtype]


def declared_dtype(dtype: torch.dtype) -> torch.dtype:
    """A parameter's type in a graph, which has no complex ones. It is as wide."""
    return torch.float64 if dtype == torch.complex64 else dtype


class Type(NamedTuple):
    shape: Shape
    dtype: torch.dtype

    @property
    def real(self) -> "Type":
        """Of the tensor that holds it in the graph."""
        return Type((*self.shape, 2), self.dtype.to_real()) if self.dtype.is_complex else self


class Formula(NamedTuple):
    """How a constant follows from others: one `result` of an ATen call."""

    target: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: int


@dataclass(eq=False)
class Value:
    """A constant depends on no input or parameter. It is a buffer, `data`, or has a `formula`."""

    shape: Shape
    dtype: torch.dtype
    role: Literal["input", "parameter", "constant", "result"]
    name: str = ""
    op: "Op | None" = field(default=None, repr=False)
    trained: bool = False  # A gradient for some parameter can pass through it.
    from_buffers: bool = False  # A constant whose value is not known when it is captured.
    formula: Formula | None = field(default=None, repr=False)
    data: torch.Tensor | None = None
    # Of a complex value: the real one that holds its parts, in a last dimension of 2.
    pairs: "Value | None" = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if Size in map(type, self.shape):
            self.shape = VaryingShape(self.shape)

    @staticmethod
    def of_pairs(pairs: "Value") -> "Value":
        dtype = pairs.dtype.to_complex()
        return Value(pairs.shape[:-1], dtype, "result", trained=pairs.trained, pairs=pairs)

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def known(self) -> bool:
        return self.role == "constant" and not self.from_buffers

    def numel(self) -> int:
        return math.prod(self.shape)

    def made_by(self, kind: str) -> "Op | None":
        return self.op if self.op is not None and self.op.type == kind else None


@dataclass(eq=False)
class Op:
    type: str
    inputs: list[Value]
    outputs: list[Value]
    attrs: dict[str, Any]
    kernel: Kernel
    module: str
    foreign: bool = False  # Its type is not one of the planner's.
    detail: Any = None  # For the patterns that it may be part of.
    name: str = ""

    @property
    def draws(self) -> bool:
        """Whether it may draw random numbers."""
        if self.type == "attention":
            return bool(self.detail.dropout > 0)
        return self.foreign or self.type == "random" or (self.type == "dropout" and self.detail)


def values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Value)]
