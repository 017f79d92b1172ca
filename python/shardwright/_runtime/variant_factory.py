"""Makes the variants of a sharded module, capturing it again when its settings change."""

import contextlib
import copy
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright._capture import state
from shardwright._capture.arguments import Call
from shardwright._capture.capture import Captured, capture_module
from shardwright._capture.trace import Setting
from shardwright._errors import BadInputError, CaptureError, NoFitError, PlanMismatchError
from shardwright._plan import Plan
from shardwright._runtime import carrying, matching, results, working_weights
from shardwright._runtime.batch_rows import Place
from shardwright._runtime.operand_resharding import RankPlan
from shardwright._runtime.resizing import Resizing
from shardwright._runtime.sections import WorldResizing
from shardwright._runtime.variant import Variant
from shardwright._spmd import dtensors
from shardwright._spmd.groups import Rank
from shardwright._spmd.layout import Layout
from shardwright._spmd.sections import WorldRank
from shardwright._weights import shards

Forward = Callable[..., Any]
Stages = Mapping[str, Sequence[int]]  # By parameter.

_WRAPPERS = re.compile(
    r"base_model\.model\.|base_layer\.|original_module\.|modules_to_save\.[^.]+\."
)
_CHANGE_FIRST = "change the model first, and then plan it"


def _stored_dtypes(model: nn.Module) -> dict[str, torch.dtype]:
    return {name: held.get().dtype for name, held in state.held_tensors(model).items()}


def _storage(x: Tensor) -> tuple[Any, ...]:
    if not isinstance(x, DTensor):
        return (x.dtype,)
    places = dtensors.owners_of(x), working_weights.offload_of(x)
    return x.dtype, x.shape, x.device, x.device_mesh, x.placements, *places


class VariantFactory:
    """It holds no module, so copies of a module can share it."""

    def __init__(
        self,
        plan: Plan,
        model: nn.Module,
        captured: Captured,
        layouts: Mapping[str, str],
        rank: Rank,
        dropout: bool,
        carried: bool,
    ) -> None:
        self.rank, self.call, self.carried = rank, captured.call, carried
        self.holders, self.micro_batches = plan._holders, plan.micro_batches
        self._plan, self._layouts, self._dropout = plan, layouts, dropout
        self._plans = [plan]
        # Switching adapters is no mistake, and changes little of the graph.
        self._has_adapters = any("peft_config" in vars(module) for module in model.modules())
        self._other_call = False  # Than the one that was planned.
        self._given_places: Sequence[Place | None] | None = None
        held = state.held_tensors(model)
        self._storage = {name: _storage(held[name].get()) for name in layouts}
        offloads = {name: working_weights.offload_of(held[name].get()) for name in layouts}
        self._offloads = {name: own for name, own in offloads.items() if own}
        self._aliases = {name: held[name].aliases for name in layouts}
        self._computed = {x.name: x.dtype for x in captured.parameters}
        self.has_fp32_weights = not self.call.dtype and torch.float32 in self._computed.values()

    @property
    def plan(self) -> Plan:
        return self._plan

    def for_call(self, call: Call, places: Sequence[Place | None] | None) -> "VariantFactory":
        """`places` says where its results have the batch, if that is known."""
        other = copy.copy(self)
        other.call, other._plans = call, list(self._plans)
        other._other_call, other._given_places = True, places
        most = self.call.batch // self.micro_batches
        least = -(-call.batch // most)
        # Larger micro-batches than the plan's are the last resort.
        counts = (*range(least, call.batch + 1), *range(least - 1, 0, -1))
        other.micro_batches = next(x for x in counts if call.batch % x == 0 and self._can_run(x))
        return other

    def _can_run(self, micro_batches: int) -> bool:
        """An interleaved schedule takes them in equal rounds."""
        pipeline = self._plan._fields.get("pipeline", {})
        stages = pipeline.get("stages", ())
        ranks = len({stage.get("rank", 0) for stage in stages})
        if len(stages) == ranks or pipeline.get("schedule") in (
            "SCHEDULE_ZBV",
            "SCHEDULE_DUALPIPEV",
        ):
            return True
        return micro_batches % max(micro_batches // ranks, 1) == 0

    def for_whole_batch(self) -> "VariantFactory":
        """Its plans leave room for the results of the whole batch."""
        other, fields = copy.copy(self), self._plan._fields
        own = {"options": fields["options"] | {"feed": "batch"}}
        other._plan, other._plans, other._other_call = Plan._of(json.dumps(fields | own)), [], True
        return other

    def for_parameters(
        self, model: nn.Module, forward: Forward
    ) -> tuple["VariantFactory", Captured, Mapping[str, Any]]:
        """For the parameters that the model has now, where they are. With its first variant's graph
        and schedule."""
        planned, layouts, stages = matching.planned_parameters(self._plan), {}, {}
        parameters = dict(model.named_parameters())
        for name, x in parameters.items():
            if not (isinstance(x, DTensor) and (origin := shards.planned_name(x)) in planned):
                raise PlanMismatchError(f"the parameter {name!r} is not sharded; {_CHANGE_FIRST}")
            if world := self.rank.world:  # It has no new parameters there.
                world.stored[name] = world.stored[origin]
            is_split = world or any(each.is_shard() for each in x.placements)
            layouts[name] = self._layouts[origin] if is_split else ",".join("I" * len(x.placements))
            stages[name] = planned[origin]["stages"]
        dtypes = {name: shards.types_of(x).computed for name, x in parameters.items()}
        setting = Setting(forward, _stored_dtypes(model) | dtypes, False)
        captured = capture_module(model, self.call, setting)
        try:
            if self._plan._has_groups:
                renamed = _unwrapped(self._plan, captured)
                fields = carrying.replay_groups(renamed, captured, self.micro_batches).to_dict()
            else:
                fields = self._search(captured, layouts, stages).to_dict()
        except (BadInputError, NoFitError) as error:
            cause = str(error).partition("\n")[0]
            raise PlanMismatchError(
                "with the adapters that it has now, the model cannot run on the plan's mesh and in "
                f"its memory ({cause}); {_CHANGE_FIRST}"
            ) from error
        for each in fields["parameters"] + fields["buffers"]:
            each["stages"] = stages[each["name"]]
        for name, x in parameters.items():
            shards.note(x, shards.types_of(x), name)
        plan = Plan._of(json.dumps(fields))
        own = VariantFactory(plan, model, captured, layouts, self.rank, self._dropout, False)
        return own, captured, matching.schedule_of(plan, captured)

    def tensors_of(self, model: nn.Module) -> dict[str, state.Held]:
        """Refuses a model whose parameters are no longer those that the plan has laid out."""
        held = state.held_tensors(model)
        own = {name: each for name, each in held.items() if each.is_parameter}
        for name in [*own, *self._storage]:
            if name not in own or name not in self._storage:
                change = "has been added" if name in own else "has been removed, renamed or tied"
            elif own[name].aliases != self._aliases[name]:
                change = "has been tied or untied"
            elif own[name].get().dtype != self._storage[name][0]:
                change = f"has become {own[name].get().dtype}"
            elif _storage(own[name].get()) != self._storage[name]:
                change = "has been replaced, which copy_() or assigning to .data would avoid,"
            else:
                continue
            raise PlanMismatchError(
                f"the parameter {name!r} {change} since the plan was applied; a plan lays out one "
                "set of parameters, so change the model first, and then plan it"
            )
        return held

    def _capture(
        self, model: nn.Module, forward: Forward, call: Call, gradients: bool = True
    ) -> Captured:
        dtypes = _stored_dtypes(model) | self._computed
        return capture_module(model, call, Setting(forward, dtypes, False, gradients))

    def generate(
        self,
        model: nn.Module,
        forward: Forward,
        captured: Captured,
        schedule: Mapping[str, Any],
        plan: Plan,
    ) -> Variant:
        for text in captured.warnings:
            warnings.warn(text, stacklevel=2)
        dtypes, rank = _stored_dtypes(model), self.rank
        resizing: Resizing
        if isinstance(rank, WorldRank):
            resizing = WorldResizing(
                captured, schedule, rank, dtypes, self._offloads, self._dropout
            )
        else:
            arguments = schedule, rank, dtypes, self._offloads
            resizing = Resizing(RankPlan(captured, *arguments), arguments, self._dropout)
        rank_plan, own = resizing.planned, resizing.generate()
        places = self._places(model, forward, captured, own.endings, resizing)
        borrowed = self._borrowed(captured, schedule)
        variant = Variant(rank_plan, own, places, self.holders | borrowed, resizing)
        variant.borrowed = {name: self.rank.owners(ranks) for name, ranks in borrowed.items()}
        whole = results.WholeResults(variant.gathered_bytes, plan)
        if plan._fields["options"].get("feed") != "batch" and whole.excess(1, trains=True):
            variant.uncounted = whole
        return variant

    def _borrowed(
        self, captured: Captured, schedule: Mapping[str, Any]
    ) -> dict[str, tuple[int, ...]]:
        """The pipeline ranks that read each parameter which some of them do not hold."""
        readers: dict[str, set[int]] = {x.name: set() for x in captured.parameters}
        for op in schedule["operators"] if self.rank.pipeline_size > 1 else ():
            stage = [each for each in schedule["stages"] if each["first_block"] <= op["block"]][-1]
            for read in op["inputs"]:
                readers.get(read["value"], set()).add(stage["rank"])
        return {n: tuple(sorted(own)) for n, own in readers.items() if own - {*self.holders[n]}}

    def _places(
        self,
        model: nn.Module,
        forward: Forward,
        captured: Captured,
        endings: Sequence[Layout],
        resizing: Resizing,
    ) -> Sequence[Place | None]:
        """A result can have the batch and yet end whole, as after an unknown operator. Only another
        batch size tells that from a dimension that happens to be as large."""
        if self._given_places and len(self._given_places) == len(captured.results):
            return self._given_places
        batch, outputs = self.call.batch, dict(zip(captured.outputs, endings, strict=True))
        unsure = [x for x in captured.results if x and batch in x.shape and not outputs[x].splits()]
        dims: dict[Any, int | None] = {}
        unsure = unsure if batch > 1 and self._plan.world_size > 1 else []
        if unsure and (varying := resizing.plan):
            dims = {x: own.dim if (own := varying.place(x)) else None for x in unsure}
        elif unsure:
            with contextlib.suppress(CaptureError):  # Then its batch is fixed, and not told apart.
                larger = self._capture(model, forward, self.call.with_batch(2 * batch))
                for x, other in zip(captured.results, larger.results, strict=True):
                    if x in unsure and x and other:
                        sizes = enumerate(zip(x.shape, other.shape, strict=False))
                        dims[x] = next((d for d, pair in sizes if pair == (batch, 2 * batch)), None)
        places = {x: Place(dim) for x, dim in dims.items() if dim is not None}
        return [
            (places.get(x) or results.place_of(outputs[x])) if x else None for x in captured.results
        ]

    def again(
        self, model: nn.Module, forward: Forward, gradients: bool, may_plan: bool
    ) -> tuple[Variant, Captured] | None:
        """For the model as it is now. None if that needs another plan, and not `may_plan`."""
        with torch.inference_mode(False):
            captured = self._capture(model, forward, self.call, gradients)
            plans = [x for x in self._plans if x.micro_batches == self.micro_batches]
            plan = next((x for x in plans if not matching.difference(x, captured)), None)
            if plan is None and not may_plan:
                return None
            if plan is None:
                plan = self._plan_again(captured)
                self._plans.append(plan)
            schedule = matching.schedule_of(plan, captured)
            return self.generate(model, forward, captured, schedule, plan), captured

    @property
    def _like(self) -> Plan:
        """The plan, with this call's batch and micro-batches."""
        fields = self._plan._fields
        options = fields["options"] | {"batch": self.call.batch}
        own = {"options": options, "batch": self.call.batch, "micro_batches": self.micro_batches}
        pipeline = fields.get("pipeline", {})
        is_dual = pipeline.get("schedule") == "SCHEDULE_DUALPIPEV"
        if is_dual and self.micro_batches < len(pipeline["stages"]):  # Too few for it.
            own["pipeline"] = pipeline | {"schedule": "SCHEDULE_ZBV"}  # It has the same stages.
        return Plan._of(json.dumps(fields | own))

    def _carry(self, captured: Captured) -> Plan | None:
        """None unless it fits, with each parameter on the ranks that have it."""
        try:
            plan = carrying.carry(self._like, captured)
        except BadInputError:
            return None
        read = {x.name for op in captured.ops for x in op.inputs if x.role == "parameter"}
        holders = plan._holders
        placed = all(holders[name] == self.holders[name] for name in read)
        suits = plan.fits or not self._plan.fits or self.call.forward_only
        return plan if placed and suits else None

    def _regroup(self, captured: Captured) -> Plan:
        """Groups have conventional layouts, so only their stages are carried over."""
        shapes = {name: x.shape for name, x in matching.call_of(self._plan).inputs.items()}
        try:
            if all(x.shape == shapes.get(name, x.shape) for name, x in self.call.inputs.items()):
                plan = carrying.carry(self._plan, captured)
            else:
                plan = carrying.replay_groups(self._plan, captured, self.micro_batches)
        except BadInputError as error:
            cause = str(error).partition("\n")[0]
        else:
            if plan.fits or not self._plan.fits or self.call.forward_only:
                return plan
            cause = f"it needs {plan.peak_memory_bytes:,} bytes on a device"
        raise PlanMismatchError(
            f"as it is called now, the model cannot run on the plan's groups of devices ({cause}); "
            "plan from the module, in the mode and with the arguments that you train with"
        )

    def _plan_again(self, captured: Captured) -> Plan:
        by_call = self.carried or self._other_call
        if self._plan._has_groups:
            return self._regroup(captured)
        if (by_call or self._has_adapters) and (plan := self._carry(captured)):
            if self.carried and not self.call.forward_only and self._given_places is None:
                carrying.warn_if_slower(self._plan, plan, "as the model is called now")
            return plan
        difference = matching.difference(self._plan, captured)
        change = f"the model's graph is no longer the plan's ({difference})"
        try:
            stages = {n: x["stages"] for n, x in matching.planned_parameters(self._plan).items()}
            plan = self._search(captured, self._layouts, stages)
        except (BadInputError, NoFitError) as error:
            if by_call:
                cause = str(error).partition("\n")[0]
                raise PlanMismatchError(
                    "as it is called now, the model cannot run with the plan's parameter layouts, "
                    f"stages and micro-batches in the plan's memory ({cause}); "
                    "plan from the module, with the arguments that you train with"
                ) from error
            raise PlanMismatchError(
                f"{change}, and it cannot run with the plan's parameter layouts, stages and "
                "micro-batches in the plan's memory; change the model first, and then plan it"
            ) from error
        if not (self._other_call or self._has_adapters):
            warnings.warn(
                f"{change}, so it gets a plan of its own, in which the parameters lie where they "
                "are",
                stacklevel=2,
            )
        return plan

    def _search(self, captured: Captured, layouts: Mapping[str, str], stages: Stages) -> Plan:
        try:
            plan = carrying.search_like(self._like, captured, pin=layouts)
            if working_weights.offloads_more(plan, self._plan):  # Their state stays where it is.
                settings = filter(None, [plan._fields["options"]["settings"], "offload=none"])
                job = {"pin": layouts, "settings": ",".join(settings)}
                plan = carrying.search_like(self._like, captured, **job)
        except NoFitError as error:
            if not (self.call.forward_only and error.plan):
                raise
            plan = error.plan  # What does not fit is a backward pass, which it will not run.
        return _cut_like(plan, stages, captured) if "pipeline" in plan._fields else plan


def _unwrapped(plan: Plan, captured: Captured) -> Plan:
    """With the names that its groups' operators have where PEFT's wrappers are gone."""
    fields, present = plan.to_dict(), {op.name for op in captured.ops}
    blocks = [x for each in (fields, *fields["allocation"]["groups"]) for x in each["blocks"]]
    for key, listed in (("name", fields["operators"]), ("first_operator", blocks)):
        for each in (x for x in listed if x[key] not in present):
            each[key] = _WRAPPERS.sub("", each[key])
    return Plan._of(json.dumps(fields))


def _cut_like(plan: Plan, known: Stages, captured: Captured) -> Plan:
    """Gives each block the stage that has its parameters. It can borrow untrained ones."""
    fields = plan.to_dict()
    starts = {block["first_operator"]: block for block in fields["blocks"]}
    block, stage, reads = fields["blocks"][0], 0, []
    for op in captured.ops:
        block = starts.get(op.name, block)
        for value in (x for x in op.inputs if x.role == "parameter"):
            stage = next((own for own in known[value.name] if own >= stage), stage)
            reads += [(value.name, block)] * value.trained
        block["stage"] = stage
    cut = {(name, block["stage"]) for name, block in reads}
    if stage + 1 != len(fields["pipeline"]["stages"]) or any(
        own not in known[name] for name, own in cut
    ):
        raise PlanMismatchError(
            "in this mode the model cannot be cut into the plan's stages; plan with fix='pp=1'"
        )
    return Plan.from_dict(fields)
