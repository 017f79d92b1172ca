"""Gives a sharded model, and the models inside it, their libraries' methods in forms that work."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwright._runtime.constructors import is_pretrained_model
from shardwright._weights import saving, shards


def _override(module: nn.Module, name: str, sharded: Callable[..., Any]) -> None:
    """`sharded` takes the module, its class's method, and the arguments. A module whose shards
    have been swapped for plain tensors, as it is while `sharded` runs, has its class's."""

    @functools.wraps(getattr(type(module), name))
    def method(own: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        usual = types.MethodType(getattr(type(own), name), own)
        call = functools.partial(sharded, own, usual) if shards.has_shards(own) else usual
        return call(*args, **kwargs)

    vars(module)[name] = types.MethodType(method, module)


def install(model: nn.Module) -> None:
    for module in model.modules():
        if is_pretrained_model(module) or saving.has_adapters(module):
            _override(module, "save_pretrained", saving.save_pretrained)
