"""Runs a step on groups of devices with their own meshes, as stages or as replicas. Whatever passes
between two meshes, the caller's among them, is a Transfer."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from torch import Tensor

from shardwright._errors import PlanMismatchError
from shardwright._runtime import sections
from shardwright._runtime.batch_rows import Place
from shardwright._runtime.operand_resharding import RankPlan
from shardwright._runtime.pipeline import Message, Pipeline, Work
from shardwright._runtime.program import Program
from shardwright._runtime.sections import WorldProgram
from shardwright._runtime.staged import Gradients, Staged
from shardwright._runtime.totals import Key
from shardwright._spmd import transfer
from shardwright._spmd.layout import Layout
from shardwright._spmd.sections import SectionRank, Unit
from shardwright._spmd.transfer import Placed, Transfer


class _Links(Pipeline):
    staged: "GroupedStaged"

    def _start(self, message: Message, shards: Sequence[Tensor] | None) -> Callable[[], Any]:
        stage, world = max(message.stage, message.sender), self.staged.world
        ends = [world.unit_at(world.section, self._ranks[each]) for each in (stage - 1, stage)]
        own = []
        for i, arrival in enumerate(self._arrivals[stage]):
            before, after = (self.staged.arrival(x, stage, i, message.micro_batch) for x in ends)
            forward = Transfer((before,), (after,), arrival.dtype)
            if arrival.gradient or not message.backward:
                own.append(forward.gradient() if message.backward else forward)
        return transfer.start(own, shards or [None] * len(own), world.device, world.links)

    def _send(self, message: Message, results: Sequence[Tensor], work: Work) -> Callable[[], Any]:
        return self._start(message, results)

    def _receive(self, message: Message, work: Work) -> Callable[[], list[Tensor]]:
        return self._start(message, None)


class GroupedStaged(Staged):
    program: WorldProgram

    def __init__(
        self, rank_plan: RankPlan, program: Program, holders: Mapping[str, tuple[int, ...]]
    ) -> None:
        self.world = cast(SectionRank, rank_plan.rank).world
        super().__init__(rank_plan, program, holders)
        if self.pipeline:
            self.pipeline = _Links(self.arrivals, rank_plan.schedule, rank_plan.rank)
        # By value: the rank of each section's pipeline that makes it.
        self._makers: dict[str, list[int]] = {}
        for part in self.program.parts:
            schedule = part.plan.schedule
            pairs = zip(schedule["operators"], sections.ranks_of_operators(schedule), strict=True)
            for op, rank in pairs:
                for x in part.plan.ops[op["name"]].outputs:
                    self._makers.setdefault(x.name, []).append(rank)
        self._check_parameters()
        self._check_draws()

    def _check_parameters(self) -> None:
        world, parts = self.world, self.program.parts
        readers = sections.readers_of(world, {"groups": [part.plan.schedule for part in parts]})
        for x in self.rank_plan.captured.parameters:
            for section, _, ranks in (world.units[i] for i in readers.get(x.name, ())):
                if Placed(parts[section].plan.layout(x), ranks) not in world.stored.get(x.name, ()):
                    raise PlanMismatchError(
                        f"as the model is now, its groups of devices need {x.name!r} elsewhere "
                        "than they store it; change the model first, and then plan it"
                    )

    def _check_draws(self) -> None:
        """A stage works out for itself what it needs beforehand, and would draw other numbers."""
        plan, world = self.rank_plan, self.world
        if not world.chained or plan.batching.count == 1:
            return
        ranks = sections.ranks_of_operators(plan.schedule)
        drawn: dict[str, set[int]] = {}  # By value: the sections whose draws it follows from.
        for planned, rank in zip(plan.schedule["operators"], ranks, strict=True):
            op, section = plan.ops[planned["name"]], world.unit_at(0, rank).section
            behind = [drawn.get(read["value"], set()) for read in planned["inputs"]]
            own = {section} if op.draws and not op.foreign else set()
            drawn |= {x.name: own.union(*behind) for x in op.outputs}
            is_early = op.outputs[0].name in plan.batching.totals - plan.batching.late
            counts = op.type == "cross_entropy" and op.attrs["reduction"] == "mean"
            if set().union(*(behind if is_early else behind[1:] if counts else ())) - {section}:
                raise PlanMismatchError(
                    f"{op.name!r} sums over random numbers that another group of devices draws; "
                    'draw them outside the model, or plan with fix="groups=none"'
                )

    def resized(self, rank_plan: RankPlan, program: Program) -> Staged:
        other = cast(GroupedStaged, super().resized(rank_plan, program))
        if isinstance(self.pipeline, _Links):
            other.pipeline = links = copy.copy(self.pipeline)
            links.staged = other
        return other

    def _move(self, transfers: Sequence[Transfer], shards: Sequence[Tensor | None]) -> list[Any]:
        return transfer.start(transfers, shards, self.world.device)()

    def arrival(self, unit: Unit, stage: int, number: int, micro_batch: int) -> Placed:
        plan = self.program.parts[unit.section].plan
        own = plan.schedule["stages"][stage]["arrivals"][number]
        layout = plan.micro_layout(plan.values[own["value"]], own["layout"], micro_batch)
        return Placed(layout, unit.ranks)

    def sources(self, program: Program) -> list[str | Tensor]:
        inputs = self.rank_plan.captured.inputs.values()
        return [*super().sources(program), *(x.name for x in inputs)]

    def take_inputs(self, fed: Sequence[Tensor]) -> Sequence[Tensor]:
        captured, program, world = self.rank_plan.captured, self.program, self.world
        count, transfers, shards = len(fed) - len(captured.inputs), {}, []
        inputs = zip(captured.inputs.items(), program.shapes, fed[count:], strict=True)
        for (name, value), shape, x in inputs:
            if (dim := captured.call.inputs[name].batch_dim) is not None:
                source = Placed(program.rows.layout(shape, Place(dim)), world.everyone)
                targets = tuple(
                    program.parts[unit.section].placed(shape, Place(dim), True, unit.ranks)
                    for unit in world.units
                )
                transfers[value.name] = Transfer((source,), targets, x.dtype)
                shards.append(x)
        own = dict(zip(transfers, self._move([*transfers.values()], shards), strict=True))
        names = zip(program.tensors, fed, strict=False)
        listed = [own.get(name, x) if isinstance(name, str) else x for name, x in names]
        return [*listed, *fed[len(listed) : count]]

    def _last_units(self) -> list[Unit]:
        """Of each pipeline."""
        parts = self.program.parts[: 1 if self.world.chained else None]
        lasts = (part.plan.schedule["stages"][-1]["rank"] for part in parts)
        return [self.world.unit_at(i, rank) for i, rank in enumerate(lasts)]

    def _ending(self, index: int) -> Transfer:
        """That takes an output to the caller. Replicas agree on one that has no batch."""
        program, sources = self.program, []
        ending, place = program.endings[index], program.places[index]
        for unit in self._last_units()[: None if place else 1]:
            part = program.parts[unit.section]
            split = bool(part.plan.endings[index].splits())
            sources.append(part.placed(ending.shape, place, split, unit.ranks))
        dtype = self.rank_plan.captured.outputs[index].dtype
        return Transfer(tuple(sources), (Placed(ending, self.world.everyone),), dtype)

    def hand_over(
        self, ends: Sequence[Tensor | None], packed: Sequence[Tensor] | None
    ) -> list[Tensor]:
        captured, world, last = self.rank_plan.captured, self.world, self._last_units()[0]
        transfers = [self._ending(i) for i in range(len(captured.outputs))]
        for x in captured.new_buffers.values():
            if x in captured.outputs:
                transfers.append(transfers[captured.outputs.index(x)])
                continue
            source = Placed(Layout.whole(x.shape, world.views[last.section].mesh), last.ranks)
            target = Placed(Layout.whole(x.shape, world.mesh), world.everyone)
            transfers.append(Transfer((source,), (target,), x.dtype))
        return [x.clone() if x.dim() == 0 else x for x in self._move(transfers, ends)]

    def take_gradients(self, given: Gradients) -> Gradients:
        places = self.program.places
        moving = {i: x for i, x in enumerate(given) if x is not None and places[i]}
        arrived = self._move([self._ending(i).gradient() for i in moving], [*moving.values()])
        own = {i: x for i, x in zip(moving, arrived, strict=True) if x is not None}
        return [own.get(i, x) for i, x in enumerate(given)]

    def add_replicas(self, key: Key, total: Tensor) -> Tensor:
        """Every unit takes the totals that come first, and only its maker any other."""
        world, late = self.world, key in self.rank_plan.batching.late
        if world.chained:
            return total

        def placed(unit: Unit) -> Placed:
            plan = self.program.parts[unit.section].plan
            if isinstance(key, int):
                return Placed(Layout.whole((), plan.rank.mesh), unit.ranks)
            return Placed(plan.micro_layout(plan.values[key], None, 0), unit.ranks)

        ranks = self._makers[str(key)] if late else [0] * len(world.views)
        sources = tuple(placed(world.unit_at(i, rank)) for i, rank in enumerate(ranks))
        targets = sources if late else tuple(map(placed, world.units))
        found: Tensor = self._move([Transfer(sources, targets, total.dtype)], [total])[0]
        return found

    def is_first_holder(self, name: str) -> bool:
        unit = self.world.unit
        return unit is not None and self.world.stored[name][0].ranks == unit.ranks

    def add_copies(self, name: str, gradient: Tensor, has_earlier: bool) -> Tensor:
        stored, unit = self.world.stored[name], self.world.unit
        if len(stored) == 1 or unit is None or all(x.ranks != unit.ranks for x in stored):
            return gradient
        dtype = gradient.dtype if has_earlier else self.rank_plan.values[name].dtype
        return gradient.copy_(self._move([Transfer(stored, stored, dtype)], [gradient])[0])

    def has_room_beside(self, held: set[str]) -> bool:
        """The groups would not agree on more."""
        return not held
