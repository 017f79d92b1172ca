"""Applies a plan to a module."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwright._capture import state
from shardwright._capture.capture import Captured
from shardwright._errors import BadInputError
from shardwright._layout import Layout
from shardwright._plan import Plan
from shardwright._runtime import matching, sharding, world
from shardwright._runtime.forward import ShardedForward


def apply(
    plan: Plan,
    model: nn.Module,
    device: torch.device | str | None,
    init: sharding.Init,
    master_weights: bool,
) -> None:
    # Whatever refuses the plan comes before anything that changes the model.
    world.check_size(plan)
    captured = matching.capture_for(plan, model)
    schedule = matching.schedule_of(plan, captured)
    apply_checked(plan, model, captured, schedule, device, init, master_weights)


def apply_checked(
    plan: Plan,
    model: nn.Module,
    captured: Captured,
    schedule: Mapping[str, Any],
    device: torch.device | str | None,
    init: sharding.Init = None,
    master_weights: bool = True,
    dropout: bool = True,
) -> None:
    rank = world.join(plan, model, device)
    seed = world.agree_on_seed(plan, rank.device)
    source = sharding.Source(model, init, seed, rank.device)
    inference = plan._fields["options"]["inference"]
    texts = {each["name"]: each["layout"] for each in schedule["values"]}
    layouts = {x.name: Layout.parse(texts[x.name], x.shape, rank.mesh) for x in captured.parameters}
    dtypes = {
        n: state.compute_dtype(held, captured.call.dtype) for n, held in source.tensors.items()
    }
    for value in captured.parameters:
        if master_weights and value.trained and not inference and value.dtype.itemsize < 4:
            dtypes[value.name] = torch.float32
    sharding.shard(source, layouts, dtypes, rank)
    if inference:
        model.eval().requires_grad_(False)
    sharded = ShardedForward(plan, model, captured, schedule, rank, seed, dropout)

    @functools.wraps(type(model).forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self is not model:
            raise BadInputError(
                "a copy of a sharded model cannot run; copy it first, and apply the plan to both"
            )
        return sharded.run(args, kwargs)

    forward.sharded = sharded  # type: ignore[attr-defined]
    model.forward = types.MethodType(forward, model)
