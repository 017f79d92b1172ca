"""Gives a sharded model, and the models inside it, their libraries' methods in forms that work."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from shardwright._weights import adapters, generation, saving, shards

Method = Callable[..., Any]

_CHANGES = dict.fromkeys(["add_adapter", "load_adapter", "delete_adapter"], adapters.change)
_BY_CLASS: dict[str, dict[str, Method]] = {
    "Module": {"generate": generation.generate},
    "PreTrainedModel": {"save_pretrained": saving.save_pretrained, **_CHANGES},
    "PeftModel": {
        "save_pretrained": saving.save_pretrained,
        "disable_adapter": adapters.disable_prompt,
        **_CHANGES,
    },
    "BaseTuner": {
        "add_weighted_adapter": adapters.change,
        "delete_adapter": adapters.change,
        "disable_adapter_layers": adapters.disable,
        "merge_and_unload": adapters.unload,
        "unload": adapters.unload,
    },
}


def _override(module: nn.Module, name: str, sharded: Method) -> None:
    """`sharded` takes the module, its class's method, and the arguments. A module whose shards
    have been swapped for plain tensors, as it is while `sharded` runs, has its class's."""

    @functools.wraps(getattr(type(module), name))
    def method(own: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        usual = getattr(type(own), name).__get__(own)
        call = functools.partial(sharded, own, usual) if shards.has_shards(own) else usual
        return call(*args, **kwargs)

    vars(module)[name] = types.MethodType(method, module)
    vars(module)[shards.ROOT] = ()


def install(model: nn.Module) -> None:
    for module in model.modules():
        for kind in type(module).__mro__:
            for name, sharded in _BY_CLASS.get(kind.__name__, {}).items():
                if callable(getattr(type(module), name, None)):
                    _override(module, name, sharded)
    shards.note_root(model, model.modules())
