"""Runs torch.optim.Adam and AdamW on a plan's DTensors as one fused kernel, as the cost model has
it. Their other forms make temporaries, under `foreach` as large as all the parameters."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from shardwright._spmd import dtensors

_adam: Any = import_module("torch.optim.adam")


def _can_fuse(parameter: Tensor, *others: Tensor) -> bool:
    """The kernel reads all of them as flat arrays."""
    return (
        parameter.is_floating_point()
        and not parameter.is_meta
        and all(dtensors.is_dense_like(parameter, x) for x in (parameter, *others))
    )


def _step(pytorchs: Callable[..., None], *lists: list[Tensor], **options: Any) -> None:
    *tensors, steps = lists
    special = options["differentiable"] or options["capturable"] or torch.compiler.is_compiling()
    rows = zip(*filter(None, tensors), strict=True)
    if special or not steps or not all(_can_fuse(*row) for row in rows):
        return pytorchs(*lists, **options)
    own = torch.stack(steps).to(tensors[0][0].device, torch.float32, non_blocking=True)
    _adam._fused_adam(*tensors, list(own.unbind()), **options)
    torch._foreach_add_(steps, 1)


@functools.cache
def adopt() -> None:
    for name in ("_single_tensor_adam", "_multi_tensor_adam"):
        setattr(_adam, name, functools.partial(_step, getattr(_adam, name)))
