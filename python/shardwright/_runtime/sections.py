"""Each group of devices' part in a call: its plan, its rows, and the parameters that it stores."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardwright._capture.capture import Captured
from shardwright._capture.constants import Constants
from shardwright._capture.ir import Value
from shardwright._capture.sizes import evaluate
from shardwright._runtime import program
from shardwright._runtime.batch_rows import BatchRows, Place
from shardwright._runtime.feeding import Shapes
from shardwright._runtime.micro_batches import Share
from shardwright._runtime.operand_resharding import Fields, RankPlan
from shardwright._runtime.resizing import Resizing, Sized
from shardwright._runtime.results import place_of
from shardwright._runtime.varying_plan import VaryingPlan
from shardwright._spmd.hosted import Offload
from shardwright._spmd.layout import Layout, Shape
from shardwright._spmd.sections import WorldRank
from shardwright._spmd.transfer import Placed, Window


def schedules_of(schedule: Fields) -> Sequence[Fields]:
    return schedule["groups"] or [schedule]


def ranks_of_operators(schedule: Fields) -> list[int]:
    """Along its pipeline."""
    starts = [stage["first_block"] for stage in schedule["stages"]]
    stages = (bisect.bisect(starts, op["block"]) - 1 for op in schedule["operators"])
    return [schedule["stages"][stage]["rank"] for stage in stages]


def readers_of(world: WorldRank, schedule: Fields) -> dict[str, set[int]]:
    """By value, the world's units that read it."""
    found: dict[str, set[int]] = {}
    for section, own in enumerate(schedules_of(schedule)):
        for op, rank in zip(own["operators"], ranks_of_operators(own), strict=True):
            unit = world.units.index(world.unit_at(section, rank))
            for read in op["inputs"]:
                found.setdefault(read["value"], set()).add(unit)
    return found


def place_parameters(
    world: WorldRank,
    captured: Captured,
    schedule: Fields,
    stages: Mapping[str, tuple[int, ...]],
    twins: Mapping[str, str],
) -> dict[str, tuple[int, ...]]:
    """Notes where each is stored, and returns its units. `stages` gives its ranks in a chain. One
    that has a twin lies as that does."""
    texts = [{x["name"]: x["layout"] for x in own["values"]} for own in schedules_of(schedule)]
    firsts = [i for i, unit in enumerate(world.units) if unit.pipeline_rank == 0]
    readers, holders = readers_of(world, schedule), {}
    for x in captured.parameters:
        like = twins.get(x.name, x.name)
        own = stages[like] if world.chained else sorted(readers.get(like, firsts))
        holders[x.name], units = tuple(own), [world.units[i] for i in own]
        world.stored[x.name] = tuple(
            Placed(Layout.parse(texts[i][like], x.shape, world.views[i].mesh), ranks)
            for i, _, ranks in units
        )
    return holders


class Part(NamedTuple):
    """One section's, of a batch of some shape."""

    plan: RankPlan
    rows: BatchRows
    share: Share

    def placed(self, shape: Shape, place: Place | None, split: bool, ranks: Any) -> Placed:
        """Its rows of a tensor of the whole batch."""
        own, total, window = self.share.rows, self.share.total, None
        if place and len(own) < total:
            period = shape[place.dim] // place.outer
            inner = period // total
            window = Window(place.dim, own.start * inner, len(own) * inner, period)
            shape = (*shape[: place.dim], place.outer * window.length, *shape[place.dim + 1 :])
        whole = Layout.whole(shape, self.rows.mesh)
        return Placed(self.rows.layout(shape, place) if place and split else whole, ranks, window)


@dataclasses.dataclass(frozen=True)
class WorldProgram(program.Program):
    """This rank's code. Its `endings` are on the world's axis, where the caller has `rows`."""

    parts: Sequence[Part] = ()  # By section.
    rows: Any = None
    shapes: Sequence[Shape] = ()  # Of the call's inputs.
    places: Sequence[Place | None] = ()  # Of the batch in its outputs.


def _dealt(planned: BatchRows, total: int, micro_batches: int) -> BatchRows:
    """Row i is then in micro-batch i mod their number on any mesh."""
    rounds = planned.with_counts(tuple(count // micro_batches for count in planned.counts))
    counts = rounds.dealt(-(-total // micro_batches)).counts
    ends = [min(end * micro_batches, total) for end in itertools.accumulate(counts, initial=0)]
    return planned.with_counts(tuple(end - start for start, end in itertools.pairwise(ends)))


class WorldResizing(Resizing):
    """Every rank knows every section's plan, and so the layouts at both ends of a message."""

    def __init__(
        self,
        captured: Captured,
        schedule: Fields,
        world: WorldRank,
        dtypes: Mapping[str, torch.dtype],
        offloads: Mapping[str, Offload],
        dropout: bool,
    ) -> None:
        self._sections = [
            Resizing(RankPlan(captured, *own, dtypes, offloads), (*own, dtypes, offloads), dropout)
            for own in zip(schedules_of(schedule), world.views, strict=True)
        ]
        own = self._sections[world.section]
        super().__init__(own.planned, (), dropout)
        self.rank, self.rows = world, BatchRows.planned(captured.call.batch, world.mesh, 1)
        self._world = world

    @functools.cached_property
    def plan(self) -> VaryingPlan | None:
        for each in self._sections:
            if each.plan is None:
                self.obstacle = each.obstacle
                return None
        return self._sections[self._world.section].plan

    def lets_differ(self, rows: BatchRows, shapes: Sequence[Shapes]) -> bool:
        return False

    def rows_for(self, fed: BatchRows) -> BatchRows:
        return fed

    def _shares(self, total: int) -> list[Share]:
        """Replicas take runs of the batch, in the plan's proportions."""
        sizes = [0 if self._world.chained else each.rows.total for each in self._sections]
        ends = [total * end // self.call.batch for end in itertools.accumulate(sizes, initial=0)]
        runs = [
            range(total) if self._world.chained else range(*x) for x in itertools.pairwise(ends)
        ]
        return [Share(i, own, total, self._world.chained or i == 0) for i, own in enumerate(runs)]

    def generate(self) -> program.Program:
        shares = zip(self._sections, self._shares(self.call.batch), strict=True)
        parts = [Part(each.planned, each.rows, share) for each, share in shares]
        self.planned.batching.share = parts[self._world.section].share
        places = [list(map(place_of, part.plan.endings)) for part in parts]
        return self._spread(super().generate(), parts, self.rows, places, lambda x: x.shape)

    def _make(self, constants: Constants, rows: BatchRows, empty: bool | None = None) -> Sized:
        parts, made, plan, values = [], [], self.plan, constants.values
        assert plan is not None
        for each, share in zip(self._sections, self._shares(rows.total), strict=True):
            own = _dealt(each.rows, len(share.rows), each.planned.batching.count)
            made.append(each._make(constants, own))
            made[-1].rank_plan.batching.share = share
            parts.append(Part(made[-1].rank_plan, own, share))

        def shape(x: Value) -> Shape:
            return tuple(evaluate(list(plan.twin(x).shape), values))

        ours, places = made[self._world.section], [each.places for each in made]
        code = self._spread(ours.program, parts, rows, places, shape)
        return Sized(ours.rank_plan, code, code.places)

    def _spread(
        self,
        code: program.Program,
        parts: Sequence[Part],
        rows: BatchRows,
        places: Sequence[Sequence[Place | None]],
        shape: Any,
    ) -> WorldProgram:
        """`places` are those of the batch in each section's outputs, where it knows them."""
        captured, found, endings = self.planned.captured, [], []
        for value, *known in zip(captured.outputs, *places, strict=True):
            where = parts[0].plan.batching.where(value)
            place = Place(where.dim, where.outer) if where else next(filter(None, known), None)
            found.append(place)
            own = shape(value)
            endings.append(rows.layout(own, place) if place else Layout.whole(own, rows.mesh))
        fields = vars(code) | {"endings": endings, "eager": True}
        shapes = [shape(x) for x in captured.inputs.values()]
        return WorldProgram(**fields, parts=parts, rows=rows, shapes=shapes, places=found)
