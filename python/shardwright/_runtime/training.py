"""A whole training step, for any plan."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright._capture import outputs
from shardwright._errors import BadInputError
from shardwright._runtime import forward, whole_step
from shardwright._spmd import dtensors


def _own_loss(result: Any) -> Tensor:
    found: list[tuple[str, Tensor]] = []
    outputs.take_apart(result, found)
    losses = [x for key, x in found if outputs.is_loss(key, x)] or [x for _, x in found[:2]]
    if len(losses) != 1 or losses[0].numel() != 1:
        raise BadInputError("the module returns no loss; give loss_fn, which takes its result")
    return losses[0]


def _sharded(model: nn.Module) -> nn.Module:
    """Without torch.compile's wrapper."""
    own: nn.Module = getattr(model, "_orig_mod", model)
    forward.of(own)
    return own


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    model = _sharded(model)
    if not max_norm > 0:
        raise BadInputError(f"the largest norm is {max_norm}; give a positive number")
    own = list(model.parameters())
    total = torch.zeros((), dtype=torch.float64, device=own[0].device)
    # By type, and by how many ranks have the same shard.
    shards: dict[tuple[torch.dtype, int], list[Tensor]] = collections.defaultdict(list)
    for parameter in own:
        if not isinstance(parameter, DTensor) or (gradient := parameter.grad) is None:
            continue
        if not dtensors.is_laid_out_like(parameter, gradient):
            # A term that the caller added to the loss has left it in another layout.
            gradient = parameter.grad = dtensors.laid_out_like(parameter, gradient)
        assert isinstance(gradient, DTensor)
        if (owners := dtensors.owners_of(gradient)) is None or owners.here:
            shards[gradient.dtype, dtensors.copies_of(gradient)].append(dtensors.shard_of(gradient))
    for (dtype, copies), each in shards.items():
        norms = torch._foreach_norm(each, 2, torch.promote_types(dtype, torch.float32))
        total += torch.stack(norms).double().square().sum() / copies
    dist.all_reduce(total)
    norm = total.sqrt()
    scale = (max_norm / (norm + 1e-6)).clamp(max=1)
    for (dtype, _), each in shards.items():
        torch._foreach_mul_(each, scale.to(torch.promote_types(dtype, torch.float32).to_real()))
    return norm


def step(
    model: nn.Module,
    inputs: Any,
    optimizer: torch.optim.Optimizer | None,
    loss_fn: Callable[[Any], Tensor] | None,
    max_grad_norm: float | None,
) -> Tensor:
    _sharded(model)
    with whole_step.backward_follows():
        if isinstance(inputs, Mapping):
            result = model(**inputs)
        else:
            result = model(inputs) if isinstance(inputs, Tensor) else model(*inputs)
        loss = loss_fn(result) if loss_fn else _own_loss(result)
        del result
        loss.backward()
    if max_grad_norm is not None:
        clip_grad_norm_(model, max_grad_norm)
    if optimizer is not None:
        optimizer.step()
        optimizer.zero_grad()
    return loss.detach()
