"""Looks for initial values that a meta model's initializers would not give it.

On the meta device, what a constructor does to a weight leaves no values. Two signs remain of it:
the constructor's code, and the tensor's count of changes in place.
"""

import dis
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardwright._capture.objects import is_library

INITIALIZERS = ("reset_parameters", "_reset_parameters")
_WRITING = {"data", "init", "load_state_dict", "from_pretrained", "detach"} | {
    name for name in dir(torch.Tensor) if name.endswith("_") and name[0] != "_"
}
_WRITING |= {name for name in dir(nn.init) if name.endswith("_") and name[0] != "_"}
_WRITING -= {"requires_grad_", "share_memory_"}
_WITH_VALUES = {"arange", "clone", "eye", "from_numpy", "full", "linspace", "normal", "tensor"} | {
    name + ending for name in ("ones", "rand", "randn", "zeros") for ending in ("", "_like")
}


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _codes(each)


def _is_trusted(function: Any) -> bool:
    """These libraries' constructors leave it all to initializers."""
    return is_library(function.__module__) or function.__module__.startswith("transformers.")


def _replaces_a_childs(code: types.CodeType, module: nn.Module) -> str | None:
    """As in `self.head.weight = nn.Parameter(...)`."""
    if "Parameter" not in code.co_names:
        return None
    childrens = {
        key for child in module.children() for m in child.modules() for key in m._parameters
    }
    stored = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}
    return min((stored & childrens) - module._parameters.keys(), default=None)


def _gives_values(code: types.CodeType, module: nn.Module) -> str | None:
    """To a parameter, which an initializer that the constructor does not call would replace."""
    if any(isinstance(each, tuple) and "_weight" in each for each in code.co_consts):
        return "_weight"
    names = set(code.co_names)
    resets = any(hasattr(module, name) for name in INITIALIZERS)
    if code.co_name != "__init__" or "Parameter" not in names or not resets:
        return None
    empty = any(name.startswith("empty") or name.endswith("Tensor") for name in names)
    has_values = not empty or bool(names & _WITH_VALUES)
    return "Parameter" if has_values and names.isdisjoint(INITIALIZERS) else None


def _sign_in(function: Any, module: nn.Module, replayed: set[str], done: set[Any]) -> str | None:
    """A name by which the function, or one that it names, writes to a tensor."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(function, types.FunctionType) or function in done:
        return None
    done.add(function)
    if function.__name__ in _WRITING:
        return function.__name__
    if _is_trusted(function):
        return None
    closure = inspect.getclosurevars(function).nonlocals
    for code in _codes(function.__code__):
        if found := min(_WRITING.intersection(code.co_names), default=None):
            return found
        if found := _replaces_a_childs(code, module) or _gives_values(code, module):
            return found
        names = [name for name in code.co_names if name not in replayed]
        named = [*closure.values(), *(function.__globals__.get(name) for name in names)]
        spaces: list[Any] = [*{type(each) for each in module.modules()}]
        spaces += [each for each in named if isinstance(each, types.ModuleType)]
        named += [inspect.getattr_static(x, name, None) for x in spaces for name in names]
        for each in named:
            is_code = isinstance(each, types.FunctionType | staticmethod | classmethod)
            follows = is_code and each.__name__ != "__init__"
            if follows and (found := _sign_in(each, module, replayed, done)):
                return found
    return None


def own_initialization(model: nn.Module) -> str | None:
    """Describes a constructor that sets weights by itself, if there is one."""
    done: set[Any] = set()
    for module in model.modules():
        if not any(x.is_meta for x in (*module.parameters(), *module.buffers())):
            continue
        replayed = {*INITIALIZERS, *(["_init_weights"] if is_pretrained_model(module) else [])}
        for kind in type(module).__mro__:
            for name in ("__init__", "__post_init__"):
                if found := _sign_in(vars(kind).get(name), module, replayed, done):
                    return f"the constructor of {kind.__name__} uses `{found}`"
    return None


def is_pretrained_model(module: nn.Module) -> bool:
    """One of transformers', whose _init_weights is for each of its modules."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
