"""Runs an operator on whole tensors, where DTensor cannot run it on their shards.

DTensor also answers `weight[3]` with a gathered copy if the rows are split, so that a write to it
is lost. A `GatheredView` takes the place of that copy.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.utils import _pytree as pytree

ViewStep = Callable[[Tensor], Tensor]


def written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an operator changes."""
    named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    return [named.get(each.name) for each in func._schema.arguments if each.is_write]


def replicated(x: Tensor, like: DTensor) -> DTensor:
    return DTensor.from_local(x, like.device_mesh, [Replicate()] * like.device_mesh.ndim)


def whole_of(x: DTensor) -> Tensor:
    return cast(DTensor, x.detach()).full_tensor().contiguous()


def _follow(x: Tensor, steps: Sequence[ViewStep]) -> Tensor:
    for step in steps:
        x = step(x)
    return x


class GatheredView(DTensor):
    """Holds no elements. Each use gathers its base, and each write goes back to that."""

    base: DTensor
    steps: Sequence[ViewStep]

    @property
    def _local_tensor(self) -> Tensor:
        return _follow(whole_of(self.base), self.steps)

    @_local_tensor.setter
    def _local_tensor(self, _: Tensor) -> None:
        """DTensor's constructor gives it a tensor of the right shape."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.is_view and isinstance(args[0], cls):
            return view(func, args, kwargs or {})
        return on_whole(func, args, kwargs or {})


def view(func: Any, args: Any, kwargs: Any) -> Any:
    """The result of a view operator, as a GatheredView or a list of them."""
    x, rest = args[0], args[1:]
    base, steps = (x.base, x.steps) if isinstance(x, GatheredView) else (x.detach(), ())

    def one(step: ViewStep) -> GatheredView:
        shape = _follow(torch.empty(base.shape, dtype=base.dtype, device="meta"), [*steps, step])
        spec = replicated(shape, base)._spec
        empty = torch.empty((), dtype=shape.dtype, device=base.device).expand(shape.shape)
        own = GatheredView(empty, spec, requires_grad=False)
        own.base, own.steps = base, [*steps, step]
        return own

    shapes = func(torch.empty_strided(x.shape, x.stride(), device="meta"), *rest, **kwargs)
    if isinstance(shapes, Tensor):
        return one(lambda y: func(y, *rest, **kwargs))
    return [one(lambda y, i=i: func(y, *rest, **kwargs)[i]) for i in range(len(shapes))]  # type: ignore[misc]


def on_whole(func: Any, args: Any, kwargs: Any) -> Any:
    """Every rank runs it alike. Plain tensors among the operands are whole already."""
    if func._opname.startswith("_foreach_") and len(args[0]) > 1:
        # One at a time, so that no rank holds the whole model.
        parts = [
            on_whole(
                func, [x[i : i + 1] if isinstance(x, list | tuple) else x for x in args], kwargs
            )
            for i in range(len(args[0]))
        ]
        return [part[0] for part in parts] if func._schema.returns else None
    bases: dict[int, tuple[DTensor, Tensor]] = {}

    def gather(x: DTensor) -> Tensor:
        base, steps = (x.base, x.steps) if isinstance(x, GatheredView) else (x, ())
        if id(x) not in bases:
            bases[id(x)] = base, whole_of(base)
        return _follow(bases[id(x)][1], steps)

    own_args, own_kwargs = pytree.tree_map_only(DTensor, gather, (args, kwargs))
    result = func(*own_args, **own_kwargs)
    if torch.Tag.nondeterministic_seeded in func.tags:  # The ranks' generators may differ.
        for x in pytree.tree_leaves(result):
            if isinstance(x, Tensor) and not x.is_meta:
                dist.broadcast(drawn := x.contiguous(), 0)
                x.copy_(drawn)
    if not (targets := written(func, args, kwargs)):
        like, _ = next(iter(bases.values()))
        return pytree.tree_map_only(Tensor, lambda x: replicated(x, like), result)
    for x in pytree.tree_leaves(targets):
        if isinstance(x, DTensor):
            base, whole = bases[id(x)]
            base.detach().copy_(whole)
    return (targets[0] if len(targets) == 1 else targets) if func._schema.returns else None
