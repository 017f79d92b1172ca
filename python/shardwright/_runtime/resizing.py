"""Runs a variant at other sizes than those that it was planned for."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright._capture import varying
from shardwright._capture.constants import Constants
from shardwright._capture.ir import Value
from shardwright._capture.sizes import Values, evaluate, sizes_in
from shardwright._runtime import program
from shardwright._runtime.batch_rows import BatchRows, Place
from shardwright._runtime.feeding import Shapes
from shardwright._runtime.free_axes import free_axes
from shardwright._runtime.micro_batches import Batching
from shardwright._runtime.operand_resharding import RankPlan
from shardwright._runtime.varying_plan import Sizes, VaryingPlan
from shardwright._spmd.layout import Layout, Shape

_MOST_VERDICTS = 4096


class _SizedBatching(Batching):
    """Each rank deals its own rows to the micro-batches, which then differ in size."""

    def __init__(self, plan: VaryingPlan, constants: Constants, rows: BatchRows) -> None:
        vars(self).update(vars(plan.batching))
        self._plan, tables = plan, dict[Any, Tensor]()
        self._sizes: list[Sizes] = []
        for index in range(self.count):
            own = rows.with_counts(tuple(len(range(index, n, self.count)) for n in rows.counts))
            if self._sizes and self._sizes[-1].rows == own:
                self._sizes.append(self._sizes[-1])
                continue
            micro = plan.with_batch(constants.values, own.total)
            self._sizes.append(Sizes(constants, rows, tables, micro, own))

    def sizes(self, index: int) -> Sizes:
        return self._sizes[index]

    def where(self, value: Value) -> Any:
        return self._sizes[0][self._plan.part(value)] if super().where(value) else None

    def leaves_empty(self) -> bool:
        at, every = self._plan.rank.at, {id(each): each for each in self._sizes}.values()
        layouts = self._plan.layouts.values()
        return any(0 in each.layout(x).local_shape(at) for each in every for x in layouts)


class Sized(NamedTuple):
    """All that runs one shape of batch."""

    rank_plan: RankPlan
    program: program.Program
    places: Sequence[Place | None]  # Of the batch in each output.
    allows_empty: bool = False


class Resizing:
    """It does its work when another size first comes."""

    def __init__(self, planned: RankPlan, arguments: Sequence[Any], dropout: bool) -> None:
        """`arguments` are those that `planned` was made with, after its graph."""
        self.planned, self._arguments, self._dropout = planned, arguments, dropout
        self.call, self.symbols = planned.captured.call, planned.captured.exported.symbols
        self.rank, self.rows = planned.rank, planned.rows  # As the caller feeds it.
        self.obstacle = "its sizes cannot be traced as symbols"
        self._programs: dict[bool, program.Program] = {}  # By whether shards may be empty.
        self._verdicts: dict[Shapes, tuple[str, ...]] = {}
        self._constants = Constants()
        self._last: tuple[Any, Sized] | None = None

    def generate(self) -> program.Program:
        """At the planned sizes."""
        return program.generate(self.planned, self._dropout)

    @functools.cached_property
    def plan(self) -> VaryingPlan | None:
        """None if the graph holds only at its own sizes."""
        if not self.symbols.places:
            return None
        try:
            translated = varying.translate(self.planned.captured)
            plan = VaryingPlan(translated, self.planned, *self._arguments)
            self._free_axes = free_axes(plan)
        except Exception as error:  # Any translation that has not met a Size may fail on one.
            self.obstacle = f"its graph cannot be made to take other sizes: {error}"
            return None
        self.symbols.closed = True
        return plan

    @functools.cached_property
    def reads_end(self) -> bool:
        """Whether it takes a fixed number of last positions, as `hidden[:, -1]` does. Padding on
        the right would be what it gets."""

        def is_length(x: Value, dim: int) -> bool:
            if self.plan is None:
                return dim == 1 and x.shape[dim] > 1
            own = sizes_in([self.plan.twin(x).shape[dim]])
            return any(size.names - self.plan.batch_symbols for size in own)

        for op in self.planned.captured.ops:
            if op.type == "slice" and (x := op.inputs[0]).dtype.is_floating_point:
                dim = op.attrs["axes"]
                is_tail = op.attrs["starts"] > 0 and op.attrs["ends"] == x.shape[dim]
                if is_tail and is_length(x, dim) and not is_length(op.outputs[0], dim):
                    return True
        return False

    def values_at(self, shapes: Shapes) -> Values:
        return self.symbols.values_at(dict(zip(self.call.inputs, shapes, strict=True)))

    def _constants_at(self, values: Values) -> Constants:
        if self._constants.values != values:
            self._constants = Constants(values)
        return self._constants

    def broken(self, shapes: Shapes) -> tuple[str, ...]:
        """What keeps it from running inputs of these shapes."""
        if shapes not in self._verdicts:
            if len(self._verdicts) == _MOST_VERDICTS:
                self._verdicts.clear()
            self._verdicts[shapes] = self._judge(shapes)
        return self._verdicts[shapes]

    def _judge(self, shapes: Shapes) -> tuple[str, ...]:
        places = set(self.symbols.places.values())
        pairs = [
            ((name, dim), size, most)
            for (name, x), shape in zip(self.call.inputs.items(), shapes, strict=True)
            for dim, (size, most) in enumerate(zip(shape, x.shape, strict=True))
            if size != most
        ]
        if not pairs:
            return ()
        if any(size > most or place not in places for place, size, most in pairs) or not self.plan:
            return (self.obstacle,)
        values = self.values_at(shapes)
        if found := self.symbols.broken(values):
            return tuple(found)
        now = self._constants_at(values)
        failed = (i for i, check in enumerate(self.symbols.checks) if not check(now))
        index = next(failed, None)
        return () if index is None else (f"the values of its constant {index} stay the same",)

    def lets_differ(self, rows: BatchRows, shapes: Sequence[Shapes]) -> bool:
        """Whether the ranks at each position can run their rows with these lengths."""
        if self.plan is None or self.rows_for(rows) != rows or any(map(self.broken, set(shapes))):
            return False
        members = rows.mesh.group((0,) * len(rows.mesh.sizes), rows.axes)
        agreed: dict[int, Shapes] = {}
        return all(
            agreed.setdefault(rows.mesh.position(at, self._free_axes), own) == own
            for at, own in zip(members, shapes, strict=True)
        )

    def rows_for(self, fed: BatchRows) -> BatchRows:
        """Those in which it runs a batch that is fed so."""
        assert self.plan is not None
        own, is_fixed = self.plan.rows, isinstance(self.plan.batch, int)
        fits = fed.axes == own.axes and max(fed.counts) <= max(own.counts)
        return fed if fits and not is_fixed else own.dealt(fed.total)

    def result_shapes(self, shapes: Shapes) -> list[Shape]:
        assert self.plan is not None
        values, twin = self.values_at(shapes), self.plan.twin
        results = self.planned.captured.results
        return [tuple(evaluate(list(twin(x).shape), values)) if x else () for x in results]

    def at(self, shapes: Shapes, rows: BatchRows) -> Sized:
        """Only the last is kept, since its tables take the device's memory."""
        if self._last is None or self._last[0] != (shapes, rows):
            self._last = None
            with torch.inference_mode(False):
                constants = self._constants_at(self.values_at(shapes))
                self._last = (shapes, rows), self._make(constants, rows)
        return self._last[1]

    def tables(self, sized: Sized) -> dict[Value, Tensor]:
        """Those that vary, for a compiler to take as inputs."""
        assert self.plan is not None
        sizes, tables = sized.rank_plan.batching.sizes(0), self.plan.varying_tables
        return {value: self._marked(value, sizes[table]) for value, table in tables.items()}

    def with_lengths_marked(self, name: str, x: Tensor) -> Tensor:
        """An input, for a compiler."""
        return self._marked(self.planned.captured.inputs[name], x)

    def _marked(self, value: Value, x: Tensor) -> Tensor:
        own, plan = x.detach(), self.plan
        for dim, size in enumerate(plan.twin(value).shape) if plan else ():
            if plan and any(each.names - plan.batch_symbols for each in sizes_in(size)):
                torch._dynamo.maybe_mark_dynamic(own, dim)
        return own

    def traced(
        self, shapes: Shapes, rows: BatchRows, allows_empty: bool, tables: dict[Value, Tensor]
    ) -> Sized:
        """As `at` has given for sizes like these, whose lengths are a compiler's symbols."""
        sized = self._make(Constants(self.values_at(shapes)), rows, allows_empty)
        sized.rank_plan.batching.sizes(0).tables.update(tables)
        return sized

    def _make(self, constants: Constants, rows: BatchRows, empty: bool | None = None) -> Sized:
        plan, values = self.plan, constants.values
        assert plan is not None
        batching = _SizedBatching(plan, constants, rows)
        plan.allows_empty = batching.leaves_empty() if empty is None else empty
        if plan.allows_empty not in self._programs:
            self._programs[plan.allows_empty] = program.generate(plan, self._dropout)
        code, endings, places = self._programs[plan.allows_empty], [], []
        for value, planned in zip(plan.captured.outputs, code.endings, strict=True):
            shape = tuple(evaluate(list(plan.twin(value).shape), values))
            place = plan.place(value)
            places.append(place and Place(place.dim, evaluate(place.outer, values)))
            own = places[-1] if planned.splits() else None
            endings.append(rows.layout(shape, own) if own else Layout.whole(shape, rows.mesh))
        sized = copy.copy(plan)
        sized.batching = batching
        return Sized(sized, dataclasses.replace(code, endings=endings), places, plan.allows_empty)
