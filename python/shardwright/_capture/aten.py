"""One call of a PyTorch operator, with its arguments by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardwright._capture.ir import Type, Value
from shardwright._runtime.kernels import basic
from shardwright._runtime.op_context import Kernel
from shardwright._spmd.layout import Shape

aten = torch.ops.aten

# Those that PyTorch does not tag so.
_ALSO_POINTWISE = frozenset(
    [
        "to",
        "_to_copy",
        "__and__",
        "__or__",
        "__xor__",
        "floor_divide",
        "true_divide",
        "divide",
        "multiply",
        "subtract",
        "rsub",
        "where",
        "masked_fill",
        "gelu",
        "relu6",
        "hardswish",
        "hardsigmoid",
        "hardtanh",
        "leaky_relu",
        "elu",
        "selu",
        "celu",
        "mish",
        "softplus",
        "log_sigmoid",
        "softshrink",
        "hardshrink",
        "threshold",
        "square",
        "clip",
        "negative",
    ]
)


def name_of(target: Any) -> str:
    """The name of an ATen operator without its overload; "" for any other."""
    is_aten = isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"
    return str(target._opname) if is_aten else ""


def is_pointwise(target: Any) -> bool:
    name = name_of(target)
    if not name or target in (aten.where.default, aten.to.other) or is_random(target):
        return False
    extreme_of_two = target in (aten.min.other, aten.max.other)
    return torch.Tag.pointwise in target.tags or name in _ALSO_POINTWISE or extreme_of_two


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in target.tags


@dataclass
class AtenCall:
    target: Any
    arguments: dict[str, Any]  # Those of the schema, with its defaults.
    results: Sequence[Type]

    @staticmethod
    def bind(
        target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Type]
    ) -> "AtenCall":
        arguments = {}
        for position, declared in enumerate(target._schema.arguments):
            if position < len(args):
                arguments[declared.name] = args[position]
            else:
                arguments[declared.name] = kwargs.get(declared.name, declared.default_value)
        return AtenCall(target, arguments, results)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        found = self.arguments.get(name)
        return default if found is None else found

    @property
    def name(self) -> str:
        return name_of(self.target)

    @property
    def x(self) -> Value:
        """The first argument."""
        first: Value = next(iter(self.arguments.values()))
        return first

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype

    def dims(self, name: str = "dim") -> tuple[int, ...]:
        """Of the first argument, from 0. None or an empty list means all."""
        given = self.get(name, [])
        given = [given] if isinstance(given, int) else given or range(self.x.rank)
        return tuple(sorted(dim % max(self.x.rank, 1) for dim in given))

    def tensor_names(self) -> list[str]:
        return [name for name, each in self.arguments.items() if isinstance(each, Value)]

    def present(self, *names: str) -> list[str]:
        return [name for name in names if isinstance(self.arguments.get(name), Value)]

    def spelled_out(self, /, **changed: Any) -> tuple[list[Any], dict[str, Any]]:
        """Its arguments by position and by keyword. Changes to those that it lacks are ignored."""
        own, declared = self.arguments | changed, self.target._schema.arguments
        args = [own[each.name] for each in declared if not each.kwarg_only]
        kwargs = {e.name: own[e.name] for e in declared if e.kwarg_only and own[e.name] is not None}
        return args, kwargs

    def literal(self, *names: str, **changed: Any) -> Kernel:
        """This call as a kernel whose inputs are the named arguments."""
        slots = {name: basic.Slot(i) for i, name in enumerate(names)}
        args, kwargs = self.spelled_out(**changed | slots)
        return basic.literal(self.target, *args, **kwargs)
