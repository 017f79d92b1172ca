"""What generated code finds out only when it runs, because it depends on the call's sizes."""

import functools
from collections.abc import Callable
from typing import Any

from shardwright._capture.sizes import Size


class SizeVariesError(Exception):
    """A size that varies has been read while code for all sizes was being generated."""


class Late:
    """`make` is given a micro-batch's Sizes, which keep what it returns."""

    def __init__(self, make: Callable[[Any], Any], name: str = "late") -> None:
        self.make, self.name = make, name


def is_in(tree: Any) -> bool:
    if isinstance(tree, list | tuple):
        return any(map(is_in, tree))
    if isinstance(tree, dict):
        return any(map(is_in, tree.values()))
    if isinstance(tree, functools.partial):
        return is_in((tree.func, tree.args, tree.keywords))
    return isinstance(tree, Late | Size)


def replace(tree: Any, function: Callable[[Any], Any]) -> Any:
    """With `function` of each Late and each Size."""
    if isinstance(tree, Late | Size):
        return function(tree)
    if not is_in(tree):
        return tree
    if isinstance(tree, dict):
        return {key: replace(each, function) for key, each in tree.items()}
    if isinstance(tree, functools.partial):
        target, args, keywords = replace((tree.func, tree.args, tree.keywords), function)
        return functools.partial(target, *args, **keywords)
    kind = list if isinstance(tree, list) else getattr(tree, "_make", tuple)
    return kind([replace(each, function) for each in tree])


def look_up(micro_batch: Any, *, key: Late | Size) -> Any:
    return micro_batch.sizes[key]


def caller(function: Any, fixed: dict[str, Any]) -> Callable[..., Any]:
    """It takes a MicroBatch, and then what the function does."""

    def bind(sizes: Any) -> Any:
        own, keywords = replace((function, fixed), sizes.__getitem__)
        return functools.partial(own, **keywords)

    key = function if isinstance(function, Late) and not fixed else Late(bind)
    return lambda micro_batch, *args: micro_batch.sizes[key](*args)
