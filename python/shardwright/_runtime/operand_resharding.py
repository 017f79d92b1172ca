"""Writes the code that brings values to their readers, for one graph."""

import bisect
import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from shardwright._capture.capture import Captured
from shardwright._capture.constants import Constants
from shardwright._capture.ir import DTYPES, Value
from shardwright._runtime import deferral, fusion, micro_batches, parameters, regather
from shardwright._runtime.batch_rows import BatchRows
from shardwright._runtime.op_context import Kernel, Site, Writer
from shardwright._spmd import async_resharding
from shardwright._spmd.groups import Rank
from shardwright._spmd.hosted import Offload
from shardwright._spmd.layout import Layout, Shape
from shardwright._spmd.resharding import Move, Step

aten = torch.ops.aten
Fields = Mapping[str, Any]


class RankPlan:
    """A captured graph and its schedule, on one rank."""

    def __init__(
        self,
        captured: Captured,
        schedule: Fields,
        rank: Rank,
        stored_dtypes: Mapping[str, torch.dtype],
        offloads: Mapping[str, Offload] | None = None,
    ) -> None:
        """`offloads` are as the parameters have them, whatever this schedule says."""
        self.offloads = offloads or {}
        self.ops, schedule = fusion.choose_kernels(captured.ops, schedule, rank)
        self.captured, self.schedule, self.rank = captured, schedule, rank
        self.batching = micro_batches.Batching(schedule)
        own = captured.call.batch // self.batching.parts * self.batching.count
        self.rows = BatchRows.planned(own, rank.mesh, self.batching.count)
        self.pipelined = len(schedule["stages"]) > 1
        self.staged = self.pipelined or self.batching.parts > 1 or rank.world is not None
        self.splits = any(x["kind"] == "KIND_WEIGHT_GRADIENT" for x in schedule["passes"])
        self.planned = {each["name"]: each for each in schedule["values"]}
        results = [value for op in captured.ops for value in op.outputs]
        sources = [*captured.inputs.values(), *captured.parameters, *captured.constants]
        # By value, the blocks that read it.
        self.readers: dict[str, set[int]] = collections.defaultdict(set)
        for planned in schedule["operators"]:
            for read in planned["inputs"]:
                self.readers[read["value"]].add(planned["block"])
        self.values = {value.name: value for value in sources + results}
        self.constants = Constants()
        self.tables: dict[Value, Tensor] = {}
        self._stored_dtypes = stored_dtypes
        self._axis_names = [axis["name"] for axis in schedule["mesh"]["axes"]]
        self._step = functools.cache(functools.partial(Step, rank=rank))

    def layout(self, value: Value, text: str | None = None) -> Layout:
        """By default, the one that it starts in."""
        text = self.planned[value.name]["layout"] if text is None else text
        return Layout.parse(text, self.batching.shape(value), self.rank.mesh)

    @functools.cached_property
    def endings(self) -> list[Layout]:
        """Of the outputs, for the whole batch."""
        pairs = zip(self.captured.outputs, self.schedule["outputs"], strict=True)
        return [self.batching.whole_layout(x, self.layout(x, own["layout"])) for x, own in pairs]

    def table(self, value: Value, constants: Constants) -> Tensor:
        if value not in self.tables:
            self.tables[value] = constants.full(value).contiguous().to(self.rank.device)
        return self.tables[value]

    # VaryingPlan answers these for any size.

    def twin(self, value: Value) -> Value:
        return value

    def local_shape(self, layout: Layout) -> Any:
        return list(layout.local_shape(self.rank.at))

    def shard_shape(self, value: Value, text: str, index: int) -> Shape:
        """In the micro-batch of that index."""
        return self.micro_layout(value, text, index).local_shape(self.rank.at)

    def micro_layout(self, value: Value, text: str | None, index: int) -> Layout:
        return self.layout(value, text)

    def part(self, value: Value) -> Any:
        return self.batching.where(value)

    def constant(self, writer: Writer, value: Value) -> fx.Node:
        return writer.table(value, lambda: self.table(value, self.constants))

    def run_kernel(self, kernel: Kernel, site: Site, inputs: Sequence[Any]) -> fx.Node:
        return kernel(site, *inputs)

    def bucket_of(self, block: int) -> int:
        return bisect.bisect_right(self.schedule["bucket_starts"], block) - 1

    def stored_dtype(self, value: Value) -> torch.dtype:
        if value.name in self.offloads:
            return self.offloads[value.name].dtype
        return self._stored_dtypes.get(value.name, value.dtype)

    def gradient_dtype(self, value: Value) -> torch.dtype | None:
        """That of a 16-bit parameter's sums and reductions, if the plan states one."""
        stated = self.schedule.get("gradient_dtype", "")
        return DTYPES.get(stated) if value.dtype.itemsize == 2 else None

    def fetches(self, value: Value) -> bool:
        return value.name in self.offloads and self.offloads[value.name].weights

    def steps(
        self, value: Value, layout: Layout, route: Fields | None
    ) -> tuple[list[Step], Layout]:
        """From `layout`; and where they end."""
        steps = []
        for planned in route["steps"] if route else ():
            axes = tuple(self._axis_names.index(name) for name in planned["axes"])
            after = self.layout(value, planned["layout"])
            steps.append(self._step(layout, after, axes))
            layout = after
        return steps, layout

    def is_first_copy(self, name: str) -> bool:
        """Among the ranks that each have a part of the gradient of the same weights."""
        layout = self.to_stored(self.values[name])[1]
        return not any(at and layout.state(axis) == "R" for axis, at in enumerate(self.rank.at))

    def to_stored(self, value: Value) -> tuple[list[Step], Layout]:
        return self.steps(value, self.layout(value), self.planned[value.name].get("to_stored"))


@dataclass
class Copy:
    """A value in one layout. If it is dropped after the forward pass, `remat` makes it again."""

    node: fx.Node
    layout: Layout
    remat: fx.Node | None = None
    remade: list[fx.Node] = field(default_factory=list)  # Before any reader's backward pass.
    gathered: fx.Node | None = None  # The remat, among those, of a parameter's first resharding.


def _view(x: Tensor, *, views: Sequence[tuple[Any, Sequence[int]]]) -> Tensor:
    for function, argument in views:
        x = function(x, argument)
    return x


class Reader:
    def __init__(self, rank_plan: RankPlan, writer: Writer) -> None:
        self._rank_plan, self._writer = rank_plan, writer
        self.nodes: dict[Value, fx.Node] = {}
        self.held: dict[Value, Copy] = {}
        self.remats: dict[Value, fx.Node] = {}  # Of the results that a replay makes again.
        # Parameters that buckets have brought, each for one block, and the routes that they took.
        self.brought: dict[Value, list[tuple[Copy, list[Fields]]]] = collections.defaultdict(list)
        self.numbers = itertools.count()

    def source(self, value: Value) -> fx.Node:
        """For the whole batch."""
        if value not in self.nodes:
            self.nodes[value] = self._load(value)
        return self.nodes[value]

    def _load(self, value: Value) -> fx.Node:
        writer, value = self._writer, self._rank_plan.twin(value)
        if value.known:
            return self._rank_plan.constant(writer, value)
        if value.formula is None:
            # Here and not at the start, so that autograd hands over each gradient when it is ready.
            number = next(self.numbers)
            return writer.call(parameters.local, writer.tensor(value.name), number=number)

        def operand(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return self.source(leaf)
            return writer.rank.device if isinstance(leaf, torch.device) else leaf

        target, args, kwargs, index = value.formula
        args, kwargs = pytree.tree_map(operand, (args, dict(kwargs)))
        result = writer.call(target, *args, **kwargs)
        returns = target._schema.returns
        several = len(returns) > 1 or isinstance(returns[0].type, torch.ListType)
        return writer.item(result, index) if several else result

    def start_of(self, value: Value) -> tuple[Layout, torch.dtype, Fields | None]:
        """Where a value is when this graph gets it, and the resharding that it has yet to take."""
        rank_plan = self._rank_plan
        if not rank_plan.staged:
            route = rank_plan.planned[value.name].get("to_stored")
            return rank_plan.layout(value), rank_plan.stored_dtype(value), route
        steps, layout = rank_plan.to_stored(value)
        is_copy = any(step.copies for step in steps)
        return layout, value.dtype if is_copy else rank_plan.stored_dtype(value), None

    def _remat(self, copy: Copy, moves: Sequence[Move]) -> fx.Node:
        return self._writer.call(regather.Remat, copy.remat or copy.node, moves=moves)

    def _follow(self, copy: Copy, route: Fields | None, value: Value) -> Copy:
        steps, layout = self._rank_plan.steps(value, copy.layout, route)
        node = copy.node
        for step in steps:
            node = self._writer.call(step, node)
        if route is None or not any(step.copies for step in steps):
            return Copy(node, layout, copy.remat, copy.remade, copy.gathered)
        again = self._remat(copy, [step.forward for step in steps]) if route["regather"] else None
        return Copy(node, layout, again, copy.remade, copy.gathered)

    def _take(self, value: Value) -> Copy:
        layout, dtype, _ = self.start_of(value)
        copy = Copy(self.source(value), layout, self.remats.get(value))
        batching = self._rank_plan.batching
        if value.op is None and (planned := batching.where(value)):
            if value.role == "constant" and batching.parts > batching.count:
                copy.node = self._writer.call(
                    micro_batches.own_rows, copy.node, self._writer.micro_batch, where=planned
                )
            part, where = (copy.node, self._writer.micro_batch), self._rank_plan.part(value)
            copy.node = self._writer.call(micro_batches.take_part, *part, where=where)
        if dtype == value.dtype:
            return copy
        # Only the master weights last through the step; their cast is made again.
        node = self._writer.call(async_resharding.cast, copy.node, dtype=value.dtype)
        cast = functools.partial(async_resharding.cast, dtype=value.dtype)
        return Copy(node, layout, self._remat(copy, [cast]))

    def _hold(self, value: Value, read: Fields) -> tuple[Copy, bool]:
        """Also says whether the read's own resharding has been done."""
        to_held = self._rank_plan.planned[value.name].get("to_held")
        routes = [self.start_of(value)[2], to_held]
        brought = self.brought[value]
        copy, taken = brought.pop(0) if brought else (self._take(value), [])
        for route in routes:
            if not any(route is each for each in taken):
                copy = self._follow(copy, route, value)
        if copy.remat and to_held and to_held["regather"]:
            copy.remade = [copy.remat]
        return copy, any(read["route"] is each for each in taken)

    def read(self, read: Fields) -> Copy:
        rank_plan, value = self._rank_plan, self._rank_plan.values[read["value"]]
        route = read["route"]
        if value not in self.held:
            self.held[value], taken = self._hold(value, read)
            route = None if taken else route
        held = self.held[value]
        if value.trained and not read["gradient"]:
            node = self._writer.call(aten.detach.default, held.node)
            held = Copy(node, held.layout, held.remat, held.remade, held.gathered)
        copy = self._follow(held, route, value)
        views = []
        for view in read["views"]:
            op = rank_plan.ops[view["operator"]]
            value = op.outputs[0]
            shape = rank_plan.local_shape(rank_plan.layout(value, view["layout"]))
            views.append(
                (aten.permute.default, op.attrs["perm"])
                if op.type == "transpose"
                else (aten.reshape.default, shape)
            )
            copy.node = self._writer.call(views[-1][0], copy.node, views[-1][1])
        if views and copy.remat and read["saved"]:  # A reshape may have had to copy.
            copy.remat = self._remat(copy, [functools.partial(_view, views=views)])
        copy.layout = rank_plan.layout(value, read["layout"])
        if rank_plan.splits and rank_plan.values[read["value"]].role == "parameter":
            copy.node = self._writer.call(deferral.cut, copy.node, self._writer.micro_batch)
        return copy
