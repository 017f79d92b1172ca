"""Carries a plan that was made from a config.json over to the graph of its module."""

import dataclasses
import json
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwright import _api
from shardwright._capture import reuse
from shardwright._capture.arguments import Call, Input, describe_inputs
from shardwright._capture.capture import Captured
from shardwright._capture.ir import DTYPES
from shardwright._client.flags import is_recipe
from shardwright._errors import BadInputError, NoFitError, PlanMismatchError
from shardwright._graph import Graph
from shardwright._plan import Plan
from shardwright._runtime import feeding, matching

_MUCH_SLOWER = 1.05
_RENAMED = {"ministral": "mistral"}  # AutoConfig changes these types as it reads a file.


def _model_types(model: nn.Module) -> set[str]:
    configs = [vars(module).get("config") for module in model.modules()]
    names = {getattr(x, "model_type", "") for each in configs for x in (each, type(each))} - {""}
    return names | {_RENAMED.get(name, name.removesuffix("_text")) for name in names}


def is_needed(plan: Plan, model: nn.Module) -> bool:
    """Whether the plan's graph is only a model of the module, and not its capture."""
    fields, options = plan._fields, plan._fields["options"]
    changed = options["dtype"] or int(options["lora"]) or options["freeze"] or _is_quantized(plan)
    from_config = isinstance(model, nn.Module) and fields["model_name"] in _model_types(model)
    return bool("capture" not in fields or changed or from_config or _has_old_masks(plan))


def _has_old_masks(plan: Plan) -> bool:
    """Release 0.1.0 kept padding and documents as masks of queries times keys."""
    fields = plan._fields
    masked = any(op["type"] == "attention" and len(op["inputs"]) > 3 for op in fields["operators"])
    return masked and "ring_attention" not in fields.get("runtime", ())


def _is_quantized(plan: Plan) -> bool:
    return bool(plan._fields["options"]["frozen_dtype"] != "FROZEN_DTYPE_UNSPECIFIED")


def _check_kind(plan: Plan, model: nn.Module) -> None:
    fields, options, types = plan._fields, plan._fields["options"], _model_types(model)
    if not types and "capture" not in fields:
        raise PlanMismatchError(
            "the plan was made from a model file, and the module is not transformers'; make it "
            "with shardwright.plan(module, inputs, ...)"
        )
    if _is_quantized(plan):
        raise PlanMismatchError(
            "the plan counts on quantised frozen weights, which a sharded module stores in full, "
            "so it would take more memory than it states; plan without --frozen-dtype"
        )
    if options["mtp"]:
        raise PlanMismatchError(
            "the plan has layers of multi-token prediction, which transformers' module lacks; "
            "plan without --mtp"
        )
    auto = sys.modules.get("transformers.models.auto.configuration_auto")
    name = fields["model_name"]
    if name not in types and name in getattr(auto, "CONFIG_MAPPING_NAMES", ()):
        own = type(model).__name__
        raise PlanMismatchError(
            f"{matching.ANOTHER}its model_type is {name!r}, but this one is a {own}"
        )
    adapted = [
        any(".lora_A." in name for name in names)
        for names in (matching.planned_parameters(plan), dict(model.named_parameters()))
    ]
    if adapted == [True, False]:
        targets = options["lora_targets"] or "all-linear"
        raise PlanMismatchError(
            "the plan trains LoRA adapters, which the model lacks; apply it to "
            f"peft.get_peft_model(model, peft.LoraConfig(r={options['lora']}, "
            f"target_modules={targets!r}))"
        )
    if adapted == [False, True]:
        raise PlanMismatchError(
            "the model has LoRA adapters, which the plan lacks; plan with --lora and --lora-targets"
        )


def _check_trained(plan: Plan, model: nn.Module) -> None:
    frozen = {each["name"] for each in plan._fields["buffers"]}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name in frozen:
            raise PlanMismatchError(
                f"parameter {name!r} is frozen in the plan, but trained in the model; call "
                "requires_grad_(False) on each that the plan freezes, or plan without freezing it"
            )
        if not parameter.requires_grad and name not in frozen:
            raise PlanMismatchError(
                f"parameter {name!r} is trained in the plan, but frozen in the model; call "
                "requires_grad_() on it, or plan with --freeze"
            )


def _sizes(plan: Plan) -> dict[str, list[int]]:
    """What the parameters' shapes do not tell."""
    operands = {"attention heads": ("attention", 0, 1), "experts a token": ("experts", 3, -1)}
    found: dict[str, set[int]] = {}
    for op in plan._fields["operators"]:
        for what, (kind, operand, dim) in operands.items():
            if op["type"] == kind:
                found.setdefault(what, set()).add(int(op["inputs"][operand]["shape"][dim]))
    return {what: sorted(sizes) for what, sizes in found.items()}


def _check_sizes(plan: Plan, carried: Plan) -> None:
    own = _sizes(carried)
    for what, sizes in _sizes(plan).items():
        # A part that the call does not run, such as a vision tower, has none.
        if not (set(sizes) >= set(own.get(what, ())) or set(sizes) <= set(own[what])):
            there, here = (" and ".join(map(str, each)) for each in (sizes, own[what]))
            raise PlanMismatchError(
                f"{matching.ANOTHER}it has {there} {what}, but this one has {here}"
            )


def _compute_dtype(plan: Plan, model: nn.Module, planned: torch.dtype | None) -> torch.dtype | None:
    """What the module is cast to, if anything."""
    own = {name: x.dtype for name, x in model.named_parameters() if x.is_floating_point()}
    if set(own.values()) == {torch.float64}:
        return torch.float64  # Nobody keeps a model in fp64 to compute in less.
    types = {n: DTYPES.get(x["dtype"]) for n, x in matching.planned_parameters(plan).items()}
    # As adapters in fp32 on a model in bf16.
    mixed_as_planned = len(set(own.values())) > 1 and own.items() <= types.items()
    return None if mixed_as_planned else planned


def _with_images(plan: Plan, model: nn.Module, call: Call) -> Call:
    """A config's graph keeps each sample's images apart, and the module takes them in one list."""
    images = int(plan._fields["options"]["dims"].get("images", 0))
    if not images or "pixel_values" not in call.inputs:
        return call
    vision = getattr(getattr(model, "config", None), "vision_config", None)
    size = getattr(vision, "image_size", None)
    if size is None:
        raise PlanMismatchError(
            "the module takes its images' sizes from its inputs, which a config's plan does not "
            "know; plan from the module with shardwright.plan(module, inputs, ...)"
        )
    if plan.micro_batches > 1:
        raise PlanMismatchError(
            "the module places images by counting through the whole batch, so it cannot run in "
            f"the plan's {plan.micro_batches} micro-batches; plan with --fix micro_batches=1"
        )
    sides = [size] * 2 if isinstance(size, int) else size
    shape = (call.batch * images, getattr(vision, "num_channels", 3), *sides)
    pixels = Input(shape, call.inputs["pixel_values"].dtype, 0 if images == 1 else None)
    return dataclasses.replace(call, inputs=call.inputs | {"pixel_values": pixels})


def call_for(plan: Plan, model: nn.Module, inputs: Any = None) -> Call:
    """How the module is captured: with the plan's own inputs, unless others are given."""
    matching.check_module(model)
    _check_kind(plan, model)
    fields = plan._fields.get("capture")
    if fields is None or plan._fields["options"]["dtype"]:
        read = json.loads(plan._export("inputs"))
        arguments = {each["name"]: {"tensor": each["name"]} for each in read["inputs"]}
        fields = (fields or read | {"arguments": json.dumps(arguments)}) | {"dtype": read["dtype"]}
    call = Call.from_dict(fields, int(plan._fields["batch"]))
    call = call if "capture" in plan._fields else _with_images(plan, model, call)
    dtype = _compute_dtype(plan, model, call.dtype)
    own = {
        name: x._replace(dtype=dtype) if dtype and x.dtype.is_floating_point else x
        for name, x in call.inputs.items()
    }
    call = dataclasses.replace(call, inputs=own, dtype=dtype)
    if inputs is None:
        return call
    return feeding.call_with(call, *describe_inputs(model, inputs, call.fixed), grows=True)


def job_of(plan: Plan) -> dict[str, Any]:
    """The keywords that plan the same job for a capture, under the runtime that will run it."""
    fields, options = plan._fields, plan._fields["options"]
    optimizer = options["optimizer"].removeprefix("OPTIMIZER_").lower().replace("_", "-")
    runtimes = [fields["runtime"]] if "runtime" in fields else []
    return {
        "cluster": fields["cluster"] | {"runtimes": runtimes},
        "memory": f"{max(int(fields['cost']['memory_limit_bytes']), plan.peak_memory_bytes)}B",
        "optimizer": None if optimizer == "unspecified" else optimizer,
        "dtype": options["dtype"] if is_recipe(options["dtype"]) else None,
        "no_overlap": options["no_overlap"],
        "no_fusion": options["no_fusion"],
        "settings": options["settings"] or None,
        "grad_dtype": options["grad_dtype"] or None,
        "optimizer_state": options["optimizer_state"] or None,
        "expert_imbalance": options["expert_imbalance"] or None,
        "feed": options.get("feed") or None,
        "runtime": "shardwright",
    }


def search_like(plan: Plan, captured: Captured, **options: Any) -> Plan:
    """Searches on the plan's mesh, with its schedule and as many stages and micro-batches."""
    ranks = plan.world_size // plan._stage_mesh.devices
    fix: dict[str, Any] = {"pp": ranks, "vpp": 1, "micro_batches": plan.micro_batches}
    if ranks > 1:
        fix |= {"vpp": len(plan._fields["pipeline"]["stages"]) // ranks, "schedule": plan._schedule}
    job = job_of(plan)
    if "allocation" in plan._fields:  # The mesh lies on a part of the cluster, or on its weakest.
        job["cluster"] = plan._fields["allocation"]["cluster"] | {
            "runtimes": job["cluster"]["runtimes"]
        }
    return _api.plan(
        Graph._of(captured.to_dict()),
        mesh=plan._stage_mesh.sizes,
        fix=fix,
        **job | options,
    )


def _limit(plan: Plan) -> str:
    """It can only lower that of each kind of device, so it is the highest of the groups'."""
    costs = [plan._fields["cost"], *plan._fields.get("allocation", {}).get("groups", ())]
    return f"{max(int(each['memory_limit_bytes']) for each in costs)}B"


def _resized(groups: list[dict[str, Any]], planned: int, batch: int) -> None:
    """Replicas take their shares of a smaller batch a sample at a time."""
    if batch < len(groups):
        raise PlanMismatchError(
            f"the plan's {len(groups)} replicas need a sample each, and this batch has {batch}; "
            "drop it, or pad it with ignored labels"
        )
    end, taken = 0, 0
    for left, group in zip(reversed(range(len(groups))), groups, strict=True):
        end += int(group["micro_batch_size"]) * int(group["micro_batches"])
        own = min(max(batch * end // planned - taken, 1), batch - taken - left)
        group.update(micro_batch_size=1, micro_batches=own)
        taken += own


def replay_groups(plan: Plan, captured: Captured, micro_batches: int) -> Plan:
    """The plan's groups, with their layouts and stages, on a graph that has most of its operators
    but may have other sizes. Stages run so many `micro_batches`."""
    fields, batch = plan.to_dict(), captured.call.batch
    groups = fields["allocation"]["groups"]
    if fields["allocation"]["grouping"] == "GROUPING_STAGES":
        for group in groups:
            group.update(micro_batch_size=batch // micro_batches, micro_batches=micro_batches)
    elif batch != int(fields["batch"]):
        _resized(groups, int(fields["batch"]), batch)
    names, present = [op["name"] for op in fields["operators"]], {op.name for op in captured.ops}
    for blocks in (fields["blocks"], *(group["blocks"] for group in groups)):
        for i, block in enumerate(blocks):
            later = (x for x in names[names.index(block["first_operator"]) :] if x in present)
            block["first_operator"] = next(later, "") if i else captured.ops[0].name
    fields["options"]["batch"], graph = batch, Graph._of(captured.to_dict())
    job = job_of(plan) | {"memory": _limit(plan)}
    return _api.evaluate(graph, plan=Plan._of(json.dumps(fields)), **job)


def carry(plan: Plan, captured: Captured, **options: Any) -> Plan:
    """The plan's decisions on this graph. The result need not fit."""
    fields = {key: value for key, value in plan._fields.items() if key != "capture"}
    graph = Graph._of(captured.to_dict())
    job = job_of(plan) | {"memory": _limit(plan)} | options
    return _api.evaluate(graph, plan=Plan._of(json.dumps(fields)), **job)


def warn_if_slower(plan: Plan, carried: Plan, subject: str) -> None:
    if carried.step_seconds > _MUCH_SLOWER * plan.step_seconds:
        warnings.warn(
            f"{subject}, a step is predicted to take {carried.step_seconds:.3g} s, and not the "
            f"plan's {plan.step_seconds:.3g} s; plan from the module, with the arguments that you "
            "train with, to search for a faster one",
            stacklevel=5,
        )


def _refit(plan: Plan, carried: Plan, captured: Captured, options: Mapping[str, Any]) -> Plan:
    limit = int(carried._fields["cost"]["memory_limit_bytes"])
    need = (
        f"the module needs {carried.peak_memory_bytes:,} bytes on a device under the plan, "
        f"whatever it recomputes, and the limit is {limit:,}"
    )
    try:
        found = search_like(plan, captured, **options)
    except (BadInputError, NoFitError) as error:
        raise PlanMismatchError(
            f"{need}; plan from the module with shardwright.plan(module, inputs, ...)"
        ) from error
    warnings.warn(f"{need}, so it gets other layouts on the same mesh", stacklevel=5)
    return found


def carry_to_module(plan: Plan, model: nn.Module, call: Call) -> tuple[Plan, Captured]:
    """The plan that runs, which fits if `plan` does; and the graph that it is for."""
    matching.check_parameters(plan, model)
    if not call.inference:
        _check_trained(plan, model)
    kept = reuse.capture(model, call.varied())
    captured = kept.captured
    # A check in fp64 takes more than the plan's type, and may have all of the device.
    widened = call.dtype == torch.float64 and all(
        each["dtype"] != "f64" for each in plan._fields["parameters"]
    )
    options: dict[str, Any] = {"memory": None} if widened else {}
    options |= {"dtype": "f64"} if widened and is_recipe(plan._fields["options"]["dtype"]) else {}
    try:
        carried = carry(plan, captured, **options)
    except BadInputError as error:
        raise PlanMismatchError(f"the plan cannot be carried over to the module: {error}") from None
    _check_sizes(plan, carried)
    carried._export("schedule")  # It refuses what cannot run, which a new search would drop.
    if plan.fits and not carried.fits:
        carried = _refit(plan, carried, captured, options)
    carried._kept = kept
    return carried, captured
