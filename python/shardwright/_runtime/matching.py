"""Checks that a plan was made for a model, and has the planner spell out its schedule."""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from shardwright._capture import reuse, state
from shardwright._capture.arguments import Call
from shardwright._capture.capture import Captured, capture_module
from shardwright._capture.ir import DTYPES, declared_dtype
from shardwright._client import binary
from shardwright._errors import BadInputError, PlanMismatchError
from shardwright._plan import Plan
from shardwright._runtime import fusion

ANOTHER = "the plan is for another model: "
Tensors = list[tuple[str, list[int]]]  # Names and shapes.


def call_of(plan: Plan) -> Call:
    return Call.from_dict(plan._fields["capture"], int(plan._fields["options"]["batch"]))


def planned_parameters(plan: Plan) -> dict[str, Mapping[str, Any]]:
    return {each["name"]: each for each in plan._fields["parameters"] + plan._fields["buffers"]}


def check_module(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or hasattr(model, "_orig_mod"):
        raise PlanMismatchError("give the nn.Module itself; compile it after the plan is applied")
    if any(hasattr(p, "device_mesh") for p in model.parameters()):
        raise BadInputError("the model is already sharded; start from a model that is not")


def check_parameters(plan: Plan, model: nn.Module) -> None:
    """Their names, ties and shapes."""
    planned, tensors = planned_parameters(plan), state.held_tensors(model)
    own = {name: held for name, held in tensors.items() if held.is_parameter}
    aliases = {alias: name for name, held in own.items() for alias in held.aliases}
    # Unlike a capture, a config's graph lists some buffers, and no empty parameter.
    buffers = {each["name"] for each in plan._fields["buffers"]} & tensors.keys()
    for name in planned:
        if name not in own and (name not in buffers or "capture" in plan._fields):
            how = f"ties {name!r} to {aliases[name]!r}" if name in aliases else f"lacks {name!r}"
            raise PlanMismatchError(f"{ANOTHER}this one {how}, a parameter in the plan")
    for name, held in own.items():
        shape = list(held.get().shape)
        if name in planned:
            _check_same(name, [int(size) for size in planned[name]["shape"]], shape)
        elif 0 not in shape or "capture" in plan._fields:
            raise PlanMismatchError(f"{ANOTHER}it lacks this one's parameter {name!r}")


def _check_same(name: str, there: object, here: object) -> None:
    if there != here:
        raise PlanMismatchError(
            f"{ANOTHER}parameter {name!r} is {there} in the plan, but {here} in the model"
        )


def _alike(there: Tensors, here: Tensors, parts: int) -> bool:
    """The plan's shapes are those of one of the batch's `parts`."""
    return len(there) == len(here) and all(
        name == other
        and len(part) == len(whole)
        and [b / a for a, b in zip(part, whole, strict=True) if a != b and a] in ([], [parts])
        and part.count(0) == whole.count(0)
        for (name, part), (other, whole) in zip(there, here, strict=True)
    )


def difference(plan: Plan, captured: Captured) -> str | None:
    """The first way in which the graph is not the plan's."""
    frozen = {each["name"] for each in plan._fields["buffers"]}
    returning = captured.behind(captured.outputs)
    read = {x for op in captured.ops if op.type != "stop_gradient" for x in op.inputs}
    for value in () if plan._fields["options"]["inference"] else captured.parameters:
        if (
            value in (returning if value.trained else read)
            and (value.name in frozen) == value.trained
        ):
            states = ("frozen", "trained") if value.trained else ("trained", "frozen")
            return (
                f"parameter {value.name!r} is {states[0]} in the plan, but {states[1]} in the model"
            )
    planned = {each["name"]: each for each in plan._fields["operators"]}
    ops = {op.name: op for op in captured.ops}
    folded = {name for each in planned.values() for name in each["fused"]}
    for op in (op for op in captured.ops if op.name not in folded):
        if op.name not in planned:
            return f"it lacks this one's operator {op.name!r}"
        own = planned.pop(op.name)
        for name in own["fused"]:
            if name not in ops or ops[name].inputs != op.outputs:
                return f"this one lacks its operator {name!r} after {op.name!r}"
            op = fusion.fused(op, ops[name])
        operands = own["inputs"] + own["outputs"]
        there = [(x["tensor"], [int(size) for size in x["shape"]]) for x in operands]
        here = [(x.name, list(x.shape)) for x in op.inputs + op.outputs]
        if not any(_alike(there, here, parts) for parts in plan._batch_parts):
            return f"operator {op.name!r} has {there} in the plan, but {here} in the model"
    if planned:
        return f"this one lacks its operator {next(iter(planned))!r}"
    its = [x["tensor"] for x in plan._fields["outputs"]]
    ours = [x.name for x in captured.outputs]
    return None if its == ours else f"its outputs are {its}, but this one's are {ours}"


def capture_for(plan: Plan, model: nn.Module) -> Captured:
    """Captures the model as it was called for the plan, or says how it differs."""
    call = call_of(plan)
    check_module(model)
    check_parameters(plan, model)
    tensors = state.held_tensors(model)
    for name, each in planned_parameters(plan).items():
        own = declared_dtype(state.compute_dtype(tensors[name], call.dtype))
        _check_same(name, DTYPES.get(each["dtype"]), own)
    captured = reuse.capture(model, call.varied()).captured
    if difference(plan, captured):  # With plain numbers for sizes, it may come out another way.
        captured = capture_module(model, call)
    if found := difference(plan, captured):
        raise PlanMismatchError(
            f"{ANOTHER}{found}. If it is this model, put it in the mode that it was planned in, "
            "train() or eval(); or apply plan.for_module(model, inputs), which carries it over"
        )
    return captured


def schedule_of(plan: Plan, captured: Captured) -> dict[str, Any]:
    """An edited plan that would not compute the model's results is bad input."""
    graph = binary.Content("the model", json.dumps(captured.to_dict()))
    arguments: list[binary.Argument] = [
        "export",
        binary.Content("the plan", plan._text),
        "--format=schedule",
    ]
    schedule = dict(json.loads(binary.run([*arguments, "--model", graph])))
    fusion.check_available(schedule)
    return schedule
