"""Keeps a model's own autograd.Functions whole, and names foreign operators.

torch.export traces such a function's forward and forgets its backward, which would give wrong
gradients. During a capture, each call is therefore recorded as one operator.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import Function
from torch.utils import _pytree as pytree

from shardwright._capture.objects import is_library
from shardwright._errors import BadInputError
from shardwright._runtime.kernels.basic import Slot, fill_slots

_APPLY = vars(Function)["apply"]


@dataclass
class _Recorded:
    function: Any
    arguments: Any  # With a Slot for each tensor.
    result: Any = None
    running: bool = False


_recorded: list[_Recorded] = []


def _apply(cls: Any) -> Any:
    """PyTorch's own, even during a recording."""
    return _APPLY.__get__(None, cls)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


@torch.library.custom_op("shardwright::function", mutates_args=())
def _marker(tensors: list[Tensor], index: int) -> list[Tensor]:
    raise RuntimeError("this operator is only ever traced")


@_marker.register_fake
def _marker_shapes(tensors: list[Tensor], index: int) -> list[Tensor]:
    call = _recorded[index]
    args, kwargs = fill_slots(call.arguments, tensors, torch.device("cpu"))
    call.running = True
    try:
        call.result = _apply(call.function)(*args, **kwargs)
    finally:
        call.running = False
    return [result.new_empty(result.shape) for result in _tensors(call.result)]


def _record(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if cls is torch.utils.checkpoint.CheckpointFunction:
        return args[0](*args[2:])
    if cls.__module__.startswith("torch.") or any(call.running for call in _recorded):
        return _apply(cls)(*args, **kwargs)
    tensors = _tensors((args, kwargs))
    slots = map(Slot, range(len(tensors)))
    call = _Recorded(cls, pytree.tree_map_only(Tensor, lambda _: next(slots), (args, kwargs)))
    _recorded.append(call)
    results = iter(_marker(tensors, len(_recorded) - 1))
    return pytree.tree_map_only(Tensor, lambda _: next(results), call.result)


def _subclasses(cls: type) -> set[Any]:
    return {each for own in cls.__subclasses__() for each in (own, *_subclasses(own))}


def _recording_forward(cls: Any) -> Callable[..., Any]:
    """For calls of an `apply` that was looked up earlier, as in `reverse = Reverse.apply`."""
    forward, takes_context = cls.forward, cls.setup_context is Function.setup_context

    @functools.wraps(forward)
    def record(*args: Any, **kwargs: Any) -> Any:
        if any(call.running for call in _recorded):
            return forward(*args, **kwargs)
        return _record(cls, *args[takes_context:], **kwargs)

    return record


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Covers the trace and its translation."""
    users = [cls for cls in _subclasses(Function) if not is_library(cls.__module__)]
    with contextlib.ExitStack() as undo:
        undo.callback(_recorded.clear)
        undo.enter_context(mock.patch.object(Function, "apply", classmethod(_record)))
        for cls, forward in [(cls, _recording_forward(cls)) for cls in users]:
            undo.enter_context(mock.patch.object(cls, "forward", staticmethod(forward)))
        yield


def recorded() -> list[Any]:
    return list(_recorded)


@contextlib.contextmanager
def recalling(calls: Sequence[Any]) -> Iterator[None]:
    """Covers a later translation of the trace in which these were `recorded`."""
    _recorded.extend(calls)
    try:
        yield
    finally:
        _recorded.clear()


def type_name(operator: Any) -> str:
    """Of an operator in any of the forms that a user has it in, or of an autograd.Function."""
    if isinstance(operator, type) and issubclass(operator, Function):
        return f"torch.autograd.{operator.__name__}"
    for attribute in ("_qualname", "_qualified_op_name", "_name"):
        operator = getattr(operator, attribute, operator)
    if not isinstance(operator, str):
        raise BadInputError(
            f"a rule is for {operator!r}; give a torch.library operator or an autograd.Function"
        )
    if operator.startswith("torch.autograd."):
        return operator
    return ".".join(
        ["torch.ops", *operator.removeprefix("torch.ops.").replace("::", ".").split(".")[:2]]
    )


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    results = _tensors(function(*args, **kwargs))
    return results[0] if len(results) == 1 else results


def describe(
    target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[str, Callable[..., Any], Any]:
    """A traced call's type, what to call to run it, and with which arguments."""
    if target is not torch.ops.shardwright.function.default:
        return type_name(target), functools.partial(_call, target), (args, dict(kwargs))
    call = _recorded[args[1]]
    arguments = fill_slots(call.arguments, args[0], torch.device("cpu"))
    return type_name(call.function), functools.partial(_call, _apply(call.function)), arguments
