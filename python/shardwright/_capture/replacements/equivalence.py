"""Tells whether a function of transformers' may be replaced.

It may if it is that library's own code, and if on small random tensors it has the results and the
gradients of the replacement. So another release, or a user's patch, is captured as it is written.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from shardwright._capture.objects import is_library
from shardwright._capture.watching import unwatched

Function = Callable[..., Any]
_Result = TypeVar("_Result")

# The second holds a hub's remote code, and the third wraps functions that a hub has kernels for.
_PACKAGES = ("transformers", "transformers_modules", "kernels")
# Some functions work in fp32 whatever they are given.
SINGLE_PRECISION = 2e-4


def is_published(function: Any) -> bool:
    """Whether no user wrote it, what it wraps, or the functions that it calls in a model's file."""
    waiting, seen = [getattr(function, "__func__", function)], set()
    while waiting:
        each = waiting.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        plain = isinstance(each, types.FunctionType)
        home = each.__globals__.get("__name__", "") if plain else type(each).__module__
        if plain and is_library(home):
            continue
        if home.partition(".")[0] not in _PACKAGES:
            return False
        waiting += [each.__wrapped__] if hasattr(each, "__wrapped__") else []
        if plain and ".modeling_" in home:
            named = map(each.__globals__.get, each.__code__.co_names)
            waiting += [x for x in named if isinstance(x, types.FunctionType)]
    return True


def is_plain(module: nn.Module) -> bool:
    """Whether calling it runs a library's forward, and nothing else."""
    hooked = module._forward_hooks or module._forward_pre_hooks
    return not hooked and is_published(module.forward)


def stand_in(module: nn.Module, **members: Any) -> nn.Module:
    """A copy that has these in the place of its own attributes, and shares the rest."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module) | members)
    return copy


def opaque(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For the arguments that a replacement ignores. A function that uses one of them will fail."""
    return {k: x if x is None or isinstance(x, bool) else object() for k, x in settings.items()}


def bind(function: Function, args: Any, kwargs: Any) -> dict[str, Any] | None:
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    return bound.arguments


class Trial:
    """Runs functions on real tensors, in the middle of a trace."""

    def __init__(self, watcher: Any) -> None:
        self._watcher = watcher
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=dtype, device="cpu")

    def watched(self, function: Function) -> Function:
        """The model's own code, so that what it reads is guarded as if it had been traced."""

        def run(*args: Any) -> Any:
            sys.setprofile(self._watcher)
            try:
                return function(*args)
            finally:
                sys.setprofile(None)

        return run

    def outcome(self, function: Function, inputs: Sequence[Tensor]) -> list[Any]:
        """Its results, and then its inputs' gradients."""
        leaves = [x.clone().requires_grad_() for x in inputs]
        results = pytree.tree_leaves(function(*leaves))
        tensors = [y for y in results if y is not None]
        back = [torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape) for y in tensors]
        return [*results, *torch.autograd.grad(tensors, leaves, back, materialize_grads=True)]


def alike(found: Sequence[Any], wanted: Sequence[Any], tolerance: float) -> bool:
    def close(one: Any, two: Any) -> bool:
        if one is None or two is None:
            return one is two
        near = one.shape == two.shape and (one - two).abs().max() <= tolerance * two.abs().max()
        return bool(near)

    return len(found) == len(wanted) and all(map(close, found, wanted))


class DoublePrecision(TorchFunctionMode):
    """Whatever asks for fp32 gets fp64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(
            lambda x: torch.float64 if x is torch.float32 else x, (args, kwargs or {})
        )
        return (Tensor.double if func is Tensor.float else func)(*args, **kwargs)


def widened(
    replace: Function, trials: "Trials", original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Where it would be replaced in an fp64 model, the original without its steps in fp32."""
    if not any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in args):
        return None
    with torch.no_grad():
        ours = replace(trials, original, *args, **kwargs)
    if ours is None:
        return None
    args, kwargs = pytree.tree_map_only(
        Tensor, lambda x: x.double() if x.dtype == torch.float32 else x, (args, kwargs)
    )
    with DoublePrecision():
        theirs = original(*args, **kwargs)
    return pytree.tree_map(lambda y, like: y if y is None else y.to(like.dtype), theirs, ours)


class Trials:
    """Those of one trace."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def run(self, check: Callable[[Trial], _Result], key: Hashable = None) -> _Result | None:
        """None if it fails in any way. Checks that have the same `key` run only once."""
        if torch.is_autocast_enabled("cpu"):  # It would change the types of what is replaced.
            return None
        if key is None or key not in self._known:
            watcher = sys.getprofile()
            # The modes that trace, and make tensors fake, belong to this thread.
            with unwatched(), ThreadPoolExecutor(1) as pool:
                future = pool.submit(lambda: check(Trial(watcher)))
                self._known[key] = None if future.exception() else future.result()
        result: _Result | None = self._known[key]
        return result

    def replacing(self, original: Function, replace: Function) -> Function:
        """`replace` takes these trials, the original and its arguments. None declines."""

        @functools.wraps(original, updated=())
        def replaced(*args: Any, **kwargs: Any) -> Any:
            result = replace(self, original, *args, **kwargs)
            return original(*args, **kwargs) if result is None else result

        return replaced
