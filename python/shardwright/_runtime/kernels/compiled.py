"""Runs a chain of PyTorch's plain kernels as one, where PyTorch has no kernel for the whole."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def fuses(x: Tensor) -> bool:
    """Whether a `fused` function of x is compiled. It is not on the CPU, or inside a compiler."""
    return type(x) is Tensor and x.is_cuda and x.numel() > 0


def fused(function: Function) -> Function:
    """For use where autograd is off. Its first argument is a tensor, and its sizes may vary."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=True))

    @functools.wraps(function)
    def run(x: Tensor, *rest: Any) -> Any:
        if not fuses(x):
            return function(x, *rest)
        # It would be compiled again for each set of tensors that need gradients.
        return compiled()(*(t.detach() if isinstance(t, Tensor) else t for t in (x, *rest)))

    return cast(Function, run)


_traceable: dict[Any, Callable[..., bool]] = {}


def traceable(when: Callable[..., bool] = lambda **fixed: True) -> Callable[[Function], Function]:
    """Marks a function that `compile=1` may take in with its neighbours, `when` its keywords allow.
    It may then have no collective, and must not choose by the sizes that vary."""

    def mark(function: Function) -> Function:
        _traceable[function] = when
        return function

    return mark


def is_traceable(call: "functools.partial[Any]") -> bool:
    return call.func in _traceable and _traceable[call.func](**call.keywords)
