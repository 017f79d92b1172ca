"""A rank's plan for generating one program that runs at any size up to the planned ones.

What depends on the sizes is looked up when the program runs, and is worked out once for each shape
of batch, whatever the number of layers. A kernel that reads no size which varies is written out as
usual. Any other is called as the program runs, with a writer that carries out what it writes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from shardwright._capture.constants import Constants
from shardwright._capture.ir import Value
from shardwright._capture.sizes import Size, Values, evaluate
from shardwright._capture.varying import Varying
from shardwright._runtime import deferral, late, weight_gradients
from shardwright._runtime.batch_rows import BatchRows, Place
from shardwright._runtime.late import Late, SizeVariesError
from shardwright._runtime.micro_batches import MicroBatch, UnevenPart
from shardwright._runtime.op_context import Kernel, Site, Writer
from shardwright._runtime.operand_resharding import RankPlan
from shardwright._runtime.results import place_of
from shardwright._runtime.varying_layouts import Cuts, VaryingLayout, parts_of
from shardwright._spmd.groups import Rank
from shardwright._spmd.layout import Axes, Layout
from shardwright._spmd.resharding import Step


class Sizes(dict[Any, Any]):
    """Those of one micro-batch. It gives the value of a Late or a Size."""

    def __init__(
        self,
        constants: Constants,
        fed: BatchRows,
        tables: dict[Hashable, Tensor],
        micro: Values,
        rows: BatchRows,
    ) -> None:
        """The first three are those of the whole batch."""
        self.constants, self.fed, self.tables = constants, fed, tables
        self._micro, self.rows = micro, rows

    def __missing__(self, key: Late | Size) -> Any:
        found = key.make(self) if isinstance(key, Late) else key.at(self.constants.values)
        self[key] = found
        return found

    def layout(self, layout: Layout) -> Layout:
        if not isinstance(layout, VaryingLayout):
            return layout
        if layout not in self:
            self[layout] = layout.at(self.constants.values, self._micro, self.rows)
        found: Layout = self[layout]
        return found


class _Executor:
    """What a Writer is to a kernel that is called as the program runs."""

    def __init__(self, like: Writer, defers: bool) -> None:
        self.rank, self.dropout, self._defers = like.rank, like.dropout, defers

    def during(self, seed: Tensor, hooks: Any, micro_batch: MicroBatch) -> Any:
        own = object.__new__(_Executor)
        vars(own).update(vars(self), seed=seed, hooks=hooks, micro_batch=micro_batch)
        return own

    micro_batch: MicroBatch

    def call(self, function: Callable[..., Any], *args: Any, **fixed: Any) -> Any:
        if late.is_in((args, fixed)):
            args, fixed = late.replace((args, fixed), self.micro_batch.sizes.__getitem__)
        if self._defers and function in weight_gradients.FORMULAS:
            return deferral.call(function, *args, **fixed)
        return function(*args, **fixed)

    def table(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        tables: dict[Hashable, Tensor] = self.micro_batch.sizes.tables
        if key not in tables:
            with torch.device("cpu"), torch.inference_mode(False):
                tables[key] = make().to(self.rank.device)
        return tables[key]

    def item(self, results: Any, index: int) -> Any:
        return results[index]


@dataclass(frozen=True)
class _FullSite(Site):
    """For the program in which a size that varies leaves no shard empty."""

    @property
    def empty(self) -> bool:
        inputs, outputs = (
            [each for each in own if not isinstance(each, VaryingLayout)]
            for own in (self.inputs, self.outputs)
        )
        return Site(**vars(self) | {"inputs": inputs, "outputs": outputs}).empty


def _sizes(layout: Layout) -> Sequence[Any]:
    return layout.sizes if isinstance(layout, VaryingLayout) else layout.shape


@dataclass(frozen=True)
class _RunningSite(Site):
    whole: Sequence[int] = ()  # The first input's shape in all micro-batches.
    has_rows: bool = True

    @property
    def empty(self) -> bool:
        operands = (*self.inputs, *self.outputs)
        return super().empty or not (self.has_rows or all(0 not in x.shape for x in operands))

    def count(self, dims: Iterable[int]) -> int:
        batch_dim = self.batch[0] if self.batch else None
        return math.prod((self.whole if d == batch_dim else self.inputs[0].shape)[d] for d in dims)


def _run_kernel(
    seed: Tensor, hooks: Any, micro_batch: MicroBatch, *inputs: Any, kernel: Kernel, site: Site
) -> Any:
    sizes: Sizes = micro_batch.sizes
    executor: Any = site.writer
    own = object.__new__(_RunningSite)  # A frozen dataclass is slow to make.
    vars(own).update(
        vars(site),
        writer=executor.during(seed, hooks, micro_batch),
        inputs=[*map(sizes.layout, site.inputs)],
        outputs=[*map(sizes.layout, site.outputs)],
        whole=site.batch and [sizes[n] if type(n) is Size else n for n in _sizes(site.inputs[0])],
        has_rows=sizes.rows.total > 0,
    )
    return kernel(own, *inputs)


class _LateStep(Late):
    def __init__(self, before: Layout, after: Layout, axes: Axes, rank: Rank) -> None:
        super().__init__(
            lambda sizes: Step(sizes.layout(before), sizes.layout(after), axes, rank), "reshard"
        )
        self.copies = True
        self.forward = Late(lambda sizes: sizes[self].forward)
        self.backward = Late(lambda sizes: sizes[self].backward)


def _step(before: Layout, after: Layout, axes: Axes, rank: Rank) -> Step | _LateStep:
    try:
        return Step(before, after, axes, rank)
    except SizeVariesError:
        return _LateStep(before, after, axes, rank)


class VaryingPlan(RankPlan):
    def __init__(self, varying: Varying, planned: RankPlan, *arguments: Any) -> None:
        """`arguments` are those that `planned` was made with, after its graph."""
        super().__init__(varying.captured, *arguments)
        self.varying, self.tables, self.endings = varying, planned.tables, planned.endings
        self.allows_empty = False  # Shards, which sizes that vary may then leave a rank.
        captured, twins = varying.captured, varying.twins
        self._plain = {twin: value for value, twin in twins.items()}
        self._traced = Constants(captured.exported.symbols.hints)
        reshapes = (op for op in captured.ops if op.type == "reshape")
        self.cuts = Cuts((twins[op.inputs[0]].shape, twins[op.outputs[0]].shape) for op in reshapes)
        inputs = captured.call.inputs
        name, dim = next((n, x.batch_dim) for n, x in inputs.items() if x.batch_dim is not None)
        self.batch: Any = twins[captured.inputs[name]].shape[dim]
        places = captured.exported.symbols.places.items()
        self.batch_symbols = {each for each, (n, dim) in places if dim == inputs[n].batch_dim}
        self.layouts: dict[Hashable, VaryingLayout] = {}
        self._step = functools.cache(functools.partial(_step, rank=self.rank))  # type: ignore[arg-type]
        self._shapes: dict[Layout, Late] = {}
        self.varying_tables: dict[Value, Late] = {}
        self._batching, self._parts = self.batching, dict[Value, Late]()
        self._outputs = dict(zip(captured.outputs, self.endings, strict=True))

    def twin(self, value: Value) -> Value:
        return self.varying.twins.get(value, value)

    def with_batch(self, values: Values, rows: int) -> Values:
        return {**values, **dict.fromkeys(self.batch_symbols, rows)}

    def layout(self, value: Value, text: str | None = None) -> Layout:
        shape: Sequence[Any] = self.twin(value).shape
        where = self._batching.where(value)
        if Size not in map(type, shape) and where is None:
            return super().layout(value, text)
        text = self.planned[value.name]["layout"] if text is None else text
        key = repr(shape), text, where and where.dim
        if key not in self.layouts:
            planned = Layout.parse(text, self._batching.shape(value), self.rank.mesh)
            values = self._traced.values
            if where:
                values = self.with_batch(values, self.captured.call.batch // self._batching.parts)
            if where and type(self.batch) is not Size:
                shape = tuple(
                    n if type(n) is Size else own
                    for n, own in zip(shape, planned.shape, strict=True)
                )
            parts = parts_of(planned, shape, self.cuts, values)
            own = self.batch, self.rows.axes, key[2]
            self.layouts[key] = VaryingLayout.of(planned, shape, parts, *own)
        return self.layouts[key]

    def micro_layout(self, value: Value, text: str | None, index: int) -> Layout:
        sizes: Sizes = self.batching.sizes(index)
        return sizes.layout(self.layout(value, text))

    def local_shape(self, layout: Layout) -> Any:
        if not isinstance(layout, VaryingLayout):
            return super().local_shape(layout)
        at = self.rank.at
        own = Late(lambda sizes: list(sizes.layout(layout).local_shape(at)), "shape")
        return self._shapes.setdefault(layout, own)

    def place(self, value: Value) -> Place | None:
        """Of the batch in an output, with a Size for what varies outside it."""
        shape: Sequence[Any] = self.twin(value).shape
        planned = place_of(self._outputs[value])
        if planned is None:
            return next(
                (Place(d) for d, n in enumerate(shape) if n is self.batch and type(n) is Size), None
            )
        return Place(planned.dim, self._outer(shape[planned.dim], planned.outer))

    def _outer(self, size: Any, number: int) -> Any:
        return (
            self.cuts.at(size, number, self._traced.values, min) if type(size) is Size else number
        )

    def part(self, value: Value) -> Any:
        if value not in self._parts:
            where, at = self._batching.where(value), self.rank.at
            assert where is not None
            size = self.twin(value).shape[where.dim]
            outer = self._outer(size, where.outer)
            ends = outer, size // (outer * self.batch)
            layout = self._outputs[value] if value.op else self.layout(value)
            is_own = bool(layout.splits([where.dim]))

            def make(sizes: Sizes) -> UnevenPart:
                runs = (len(sizes.fed.own(at)),) if is_own else sizes.fed.counts
                outside, inside = evaluate(ends, sizes.constants.values)
                return UnevenPart(where.dim, outside, inside, where.parts, runs)

            self._parts[value] = Late(make, "part")
        return self._parts[value]

    def constant(self, writer: Writer, value: Value) -> fx.Node:
        plain, device = self._plain.get(value, value), self.rank.device

        def planned() -> Tensor:
            return self.table(plain, self._traced)

        def table(sizes: Sizes) -> Tensor:
            if value not in sizes.tables and self.varying.corners.holds(value, sizes.constants):
                sizes.tables[value] = planned()[tuple(map(slice, sizes.constants.shape(value)))]
            elif value not in sizes.tables:
                sizes.tables[value] = sizes.constants.full(value).contiguous().to(device)
            return sizes.tables[value]

        if not self.varying.corners.varies(value):
            return writer.table(plain, planned)
        return writer.look_up(self.varying_tables.setdefault(value, Late(table, "table")))

    def run_kernel(self, kernel: Kernel, site: Site, inputs: Sequence[Any]) -> fx.Node:
        writer, graph = site.writer, site.writer.graph
        last = next(iter(reversed(graph.nodes)))
        try:
            return kernel(site if self.allows_empty else _FullSite(**vars(site)), *inputs)
        except SizeVariesError:
            while (node := next(iter(reversed(graph.nodes)))) is not last:
                graph.erase_node(node)
        executor: Any = _Executor(writer, self.splits)
        state = writer.seed, writer.hooks, writer.micro_batch
        own = dataclasses.replace(site, writer=executor)
        return writer.call(_run_kernel, *state, *inputs, kernel=kernel, site=own)
