"""Gives the generated code an offloaded parameter as if it had no master weights."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright._capture.ir import Value
from shardwright._plan import Plan
from shardwright._spmd import dtensors, hosted
from shardwright._spmd.hosted import Hosted, Offload
from shardwright._spmd.owned import Owned

_OFFLOADED = "_shardwright_offloaded"


def planned(parameters: Sequence[Value], schedule: Mapping[str, Any]) -> dict[str, Offload]:
    """By name, for those of which the host has anything."""
    values = {each["name"]: each for each in schedule["values"]}
    found = {
        x.name: Offload(own.get("offloaded_optimizer"), own.get("offloaded_weights"), x.dtype)
        for x in parameters
        for own in [values[x.name]]
    }
    return {name: own for name, own in found.items() if own.optimizer or own.weights}


def note_offloaded(model: nn.Module, names: Container[str]) -> None:
    """Those that any rank offloads. A rank that stores one otherwise, or not at all, must treat its
    gradient as the others do, or they would disagree on which passes to run."""
    for name, parameter in model.named_parameters():
        if name in names:
            vars(parameter)[_OFFLOADED] = True


def offloads_more(plan: Plan, other: Plan) -> bool:
    """Whether the host has the state of more blocks. A job's setting holds for both alike."""
    return "offload=" not in plan._fields["options"]["settings"] and any(
        sum(x[key] for x in plan._fields["blocks"]) > sum(x[key] for x in other._fields["blocks"])
        for key in ("offloaded_optimizer", "offloaded_parameters")
    )


def offload_of(x: Tensor) -> Offload | None:
    shard = dtensors.in_group(x)._local_tensor if isinstance(x, DTensor) else None
    shard = shard.shard if isinstance(shard, Owned) else shard
    return shard.weights.offload if isinstance(shard, Hosted) and shard.weights else None


def _make_room(parameter: DTensor) -> None:
    """A gradient that another is to be added to waits on the host, where their sum is wide. It
    waits there too if only other ranks offload the parameter: the step cannot add to it then."""
    earlier = parameter.grad
    if not isinstance(earlier, DTensor) or (shard := dtensors.shard_of(earlier)).is_meta:
        return
    if not isinstance(shard, Hosted):
        stored = hosted.host_copy(shard, shard.dtype, pinned=False)
        shard = Hosted(stored, shard.dtype, shard.device, on_host=True)
    parameter.grad = dtensors.stored_like(earlier, shard.widened())


def _bring_back(parameter: DTensor) -> None:
    """Brings back a gradient that has waited on the host, just as autograd is to add to it."""
    earlier = parameter.grad
    if isinstance(earlier, DTensor) and isinstance(shard := dtensors.shard_of(earlier), Hosted):
        parameter.grad = dtensors.stored_like(earlier, shard.stored.to(shard.device, copy=True))


class _Working(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: DTensor) -> DTensor:
        ctx.parameter, ctx.shard = parameter, dtensors.shard_of(parameter)
        ctx.set_materialize_grads(False)
        own = ctx.shard.working().detach() if isinstance(ctx.shard, Hosted) else ctx.shard
        return dtensors.stored_like(parameter, own)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor | None) -> DTensor | None:
        if not isinstance(ctx.shard, Hosted):
            _bring_back(ctx.parameter)
        if gradient is None or not isinstance(ctx.shard, Hosted):
            return gradient
        _make_room(ctx.parameter)
        return dtensors.stored_like(ctx.parameter, ctx.shard.gradient(dtensors.shard_of(gradient)))


def of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Any other tensor stays as it is."""
    found: dict[int, Tensor] = {}
    for x in tensors:
        if (
            isinstance(x, DTensor)
            and id(x) not in found
            and (_OFFLOADED in vars(x) or offload_of(x))
        ):
            if torch.is_grad_enabled():
                _make_room(x)
            found[id(x)] = _Working.apply(x)
    return [found.get(id(x), x) for x in tensors]
