"""Applies a plan to a module."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwright._capture import state
from shardwright._capture.capture import Captured
from shardwright._plan import Plan
from shardwright._runtime import (
    carrying,
    feeding,
    matching,
    optimizer_state,
    sections,
    sharding,
    working_weights,
    world,
)
from shardwright._runtime.forward import ShardedForward
from shardwright._runtime.initialization import Unset
from shardwright._runtime.variant_factory import VariantFactory
from shardwright._spmd.layout import Layout
from shardwright._trainers import accelerator
from shardwright._weights import adapters, methods, torch_save


def apply(
    plan: Plan,
    model: nn.Module,
    device: torch.device | str | None,
    init: sharding.Init,
    master_weights: bool,
    feed: str | None,
) -> None:
    # Whatever refuses the plan comes before anything that changes the model.
    feeding.check_feed(feed)
    feed = feed or plan._fields["options"].get("feed") or None
    world.check_size(plan)
    own, carried = plan, carrying.is_needed(plan, model)
    if carried:
        own, captured = carrying.carry_to_module(plan, model, carrying.call_for(plan, model))
        carrying.warn_if_slower(plan, own, "on the module's own graph")
    else:
        captured = matching.capture_for(plan, model)
    schedule = matching.schedule_of(own, captured)
    apply_checked(
        own, model, captured, schedule, device, init, master_weights, feed, carried=carried
    )


def for_module(plan: Plan, model: nn.Module, inputs: Any) -> Plan:
    if carrying.is_needed(plan, model) or inputs is not None:
        return carrying.carry_to_module(plan, model, carrying.call_for(plan, model, inputs))[0]
    matching.capture_for(plan, model)
    return plan


def apply_checked(
    plan: Plan,
    model: nn.Module,
    captured: Captured,
    schedule: Mapping[str, Any],
    device: torch.device | str | None,
    init: sharding.Init = None,
    master_weights: bool = True,
    feed: str | None = None,
    dropout: bool = True,
    carried: bool = False,
) -> None:
    """A plan that was `carried` over to this graph is carried on to whatever else is captured."""
    rank = storing = world.join(plan, model, device, schedule)
    seed = world.agree_on_seed(plan, model, rank.device, init is None or callable(init))
    source = sharding.Source(model, init, seed, rank.device)
    inference = captured.call.inference
    computed = {
        n: state.compute_dtype(held, captured.call.dtype) for n, held in source.tensors.items()
    }
    dtypes, inactive = dict(computed), adapters.inactive(model, captured)
    plan = adapters.placed_beside(plan, inactive)
    for value in captured.parameters:
        trained = value.trained or (value.name in inactive and value.dtype.is_floating_point)
        if master_weights and trained and not inference and value.dtype.itemsize < 4:
            dtypes[value.name] = torch.float32
    holders, own = plan._holders, schedule
    # A group lays out a parameter by how it is read, and cannot take it in another layout.
    twins = adapters.twins(inactive) if plan._has_groups else {}
    if rank.world:
        holders = sections.place_parameters(rank.world, captured, schedule, holders, twins)
        storing = rank.world.views[rank.world.section]
        own = sections.schedules_of(schedule)[rank.world.section]
    texts, mesh = {each["name"]: each["layout"] for each in own["values"]}, storing.mesh
    texts |= {name: texts[twin] for name, twin in twins.items()}
    layouts = {x.name: Layout.parse(texts[x.name], x.shape, mesh) for x in captured.parameters}
    offloads = working_weights.planned(captured.parameters, own)
    sharding.shard(source, layouts, dtypes, computed, holders, offloads, storing)
    every = sections.schedules_of(schedule) if rank.world else [schedule]
    anywhere = (working_weights.planned(captured.parameters, each) for each in every)
    working_weights.note_offloaded(model, set().union(*anywhere))
    optimizer_state.manage(model, own.get("moment_dtype") == "bf16")
    methods.install(model)
    torch_save.adopt()
    accelerator.teach_accelerate()
    if inference:
        model.eval().requires_grad_(False)
    own_texts = {name: texts[name] for name in layouts}
    factory = VariantFactory(plan, model, captured, own_texts, rank, dropout, carried)
    ShardedForward(model, factory, captured, schedule, feed, Unset(source.unset, rank.device))
