"""Lets a library's own Python work on a sharded model's parameters as on plain ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardwright._spmd import dtensors, gathered

aten = torch.ops.aten


def gather(x: DTensor, dtype: torch.dtype) -> Tensor:
    """On every rank. It is the shard itself if that is whole and of this type."""
    with torch.inference_mode(False), torch.no_grad():
        return dtensors.stored_like(x, dtensors.shard_of(x).to(dtype)).full_tensor().contiguous()


class OnDemand(Tensor):
    """Holds no elements. Each operator gets the whole tensor, and changes go to the shards."""

    source: DTensor
    fetch: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, source: DTensor, dtype: torch.dtype, fetch: Callable[[], Tensor]) -> Any:
        own = Tensor._make_wrapper_subclass(cls, source.shape, dtype=dtype, device=source.device)
        vars(own).update(source=source, fetch=fetch, _is_param=True)
        return own

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if getattr(new, "source", None) is not self.source:
            self.detach().copy_(new)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return torch.nn.Parameter(self.fetch().clone(), self.requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is aten.detach.default:
            return OnDemand(args[0].source, args[0].dtype, args[0].fetch)
        if func is aten.copy_.default and isinstance(args[0], cls):
            args[0].source.detach().copy_(args[1].fetch() if isinstance(args[1], cls) else args[1])
            return args[0]
        own_args, own_kwargs = pytree.tree_map_only(cls, lambda x: x.fetch(), (args, kwargs or {}))
        result = func(*own_args, **own_kwargs)
        targets = gathered.written(func, args, kwargs or {})
        for x, whole in zip(targets, gathered.written(func, own_args, own_kwargs), strict=True):
            if isinstance(x, cls):
                x.source.detach().copy_(whole)
                result = x if result is whole else result
        return result
