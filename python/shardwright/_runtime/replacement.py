"""Hands what was attached to a model's parameters over to the sharded ones that replace them."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardwright._spmd import dtensors


class _Replaced(nn.Parameter):
    """A parameter from before `apply`. Whatever is done to it is done to its successor."""

    _successor: DTensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(cls, lambda x: x._successor, (args, kwargs or {}))
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__set__":
            args[0].data = args[1]
            return None
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_successor"], name)


def _optimizers() -> Iterator[torch.optim.Optimizer]:
    """Nothing leads from a parameter to its optimizer."""
    return (x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer))


class Replacement:
    def __init__(self, parameters: Mapping[int, Tensor]) -> None:
        """`parameters` are by their ids."""
        self._places: dict[int, list[tuple[torch.optim.Optimizer, list[Tensor], int]]] = {}
        for optimizer in _optimizers():
            for group in vars(optimizer).get("param_groups", ()):
                for index, x in enumerate(group["params"]):
                    if id(x) in parameters:
                        self._places.setdefault(id(x), []).append(
                            (optimizer, group["params"], index)
                        )

    def replace(self, old: Tensor, new: DTensor) -> None:
        def sharded(x: Any) -> Any:
            if not (isinstance(x, Tensor) and x.shape == old.shape):
                return x
            own = torch.zeros_like(x, device=new.device) if x.is_meta else x
            return dtensors.laid_out_like(new, own.to(new.dtype, copy=True))

        vars(new).update(vars(old))
        if old.grad is not None and not old.is_meta:
            new.grad = sharded(old.grad)
        if new.requires_grad:  # The dicts themselves move, so the hooks' handles still remove them.
            new._backward_hooks = old._backward_hooks
            new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks
        for optimizer, listed, index in self._places.get(id(old), ()):
            listed[index] = new
            if old in optimizer.state:
                own = optimizer.state.pop(old).items()
                optimizer.state[new] = {k: x if k == "step" else sharded(x) for k, x in own}
        if type(old) is nn.Parameter:
            old.grad, old.data = None, old.new_empty(0)
            vars(old)["_successor"] = new
            old.__class__ = _Replaced
