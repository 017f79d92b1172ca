"""Generates the code of one rank from a captured graph and its schedule."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from shardwright._capture.ir import Value
from shardwright._runtime import (
    compiling,
    deferral,
    gradient_fusion,
    offload,
    recompute,
    regather,
    totals,
)
from shardwright._runtime.buckets import Buckets
from shardwright._runtime.op_context import Site, Writer
from shardwright._runtime.operand_resharding import Copy, Fields, RankPlan, Reader
from shardwright._runtime.replay_writer import ReplayWriter, is_replayed
from shardwright._spmd.layout import Layout

Numbered = tuple[int, Fields]  # An operator of the schedule.


@dataclass(frozen=True)
class Program:
    """Each code takes what a Writer's graph does."""

    # By this rank's stages. The last of all returns the outputs and the new buffers, and any other
    # what the next is given.
    stages: dict[int, fx.GraphModule]
    prelude: Sequence[fx.GraphModule]  # Each runs for all micro-batches, and adds up totals.
    reruns: Sequence[fx.GraphModule]
    tensors: Sequence[str | Tensor]  # Each a table, or the name of a parameter, buffer or input.
    endings: Sequence[Layout]  # Of the outputs, for the whole batch.
    eager: bool


@dataclass
class _Block:
    units: list[list[Numbered]]  # Each an operator, or those recomputed or compiled together.
    number: int = 0
    outputs: Sequence[Fields] = ()

    @property
    def reads(self) -> list[Fields]:
        own = [read for unit in self.units for _, op in unit for read in op["inputs"]]
        return [*own, *self.outputs]


def _begin(
    hooks: regather.SavedTensorHooks,
    copies: Sequence[tuple[Tensor, regather.Remat]],
    block: offload.Block | None,
) -> None:
    hooks.begin(copies, block)


def _offload_source(remat: regather.Remat, block: offload.Block) -> None:
    remat.offload_source(block)


def _end(hooks: regather.SavedTensorHooks, results: Any, *work: Any) -> list[Tensor]:
    return hooks.end(results, *work)


class _Graph:
    def __init__(self, rank_plan: RankPlan, writer: Writer, reruns: list[fx.GraphModule]) -> None:
        self._rank_plan, self.writer, self._reruns = rank_plan, writer, reruns
        self.reader = Reader(rank_plan, writer)
        self.arrivals: set[str] = set()
        self._offload: fx.Node | None = None  # Of the block that is being written, if it has any.
        self._replay: tuple[ReplayWriter, _Graph] | None = None  # The same, with its inside.
        self._replays = False  # Only a stage's own blocks do.

    def finish(self, results: Any, compiles: bool = True) -> fx.GraphModule:
        if self._rank_plan.splits:
            deferral.defer_products(self.writer.graph)
        elif self._rank_plan.batching.count > 1 and not self._rank_plan.schedule.get("compile"):
            gradient_fusion.fuse(self.writer.graph)
        code = self.writer.finish(results)
        if compiles and self._rank_plan.schedule.get("compile"):
            self._reruns += compiling.compile_regions(code.graph)
            code.recompile()
        return code

    def _read(self, read: Fields) -> Copy:
        copy, name = self.reader.read(read), read["value"]
        if self._offload is None:
            return copy
        lasts = self._rank_plan.values[name].op is None or name in self.arrivals
        if lasts or len(self._rank_plan.readers[name]) > 1:
            self.writer.call(offload.Block.keep, self._offload, copy.node)
        else:
            for remat in [copy.remat] if copy.remat else copy.remade:
                self.writer.call(_offload_source, remat, self._offload)
        return copy

    def site(self, number: int, planned: Fields) -> Site:
        rank_plan, op = self._rank_plan, self._rank_plan.ops[planned["name"]]
        pairs = zip(op.inputs, planned["inputs"], strict=True)
        inputs = [rank_plan.layout(value, read["layout"]) for value, read in pairs]
        where = rank_plan.batching.where(op.inputs[0]) if op.inputs else None
        return Site(
            self.writer,
            number,
            inputs,
            [rank_plan.layout(value) for value in op.outputs],
            [value.dtype for value in op.inputs],
            [value.dtype for value in op.outputs],
            (where.dim, rank_plan.batching.parts) if where else None,
            planned.get("replay") == "REPLAY_ACTIVATION",
        )

    def _noting(
        self,
        saved: Sequence[Copy],
        results: Sequence[Value],
        run: Callable[[], fx.Node | list[fx.Node]],
        later: tuple[Sequence[fx.Node], Sequence[fx.Node]],
        replayed: bool = False,
    ) -> None:
        """`run` gives a list, or the node of one. `later` is as for SavedTensorHooks.end."""
        writer = self.writer
        dropped = [(copy.node, copy.remat) for copy in saved if copy.remat]
        needed = [r for copy in saved for r in copy.remade] + [remat for _, remat in dropped]
        if self._replay and (needed or replayed):
            needed.insert(0, self._replay[0].node)
        if needed or self._offload:
            writer.call(_begin, writer.hooks, dropped, None if replayed else self._offload)
        made = run()
        if needed or self._offload or any(later):
            made = writer.call(_end, writer.hooks, made, needed, *map(list, later))
        for i, value in enumerate(results):
            self.reader.nodes[value] = made[i] if isinstance(made, list) else writer.item(made, i)

    def operator(
        self,
        numbered: Numbered,
        given: Sequence[fx.Node | None] = (),
        later: tuple[Sequence[fx.Node], Sequence[fx.Node]] = ((), ()),
    ) -> list[Copy]:
        """Reads the inputs that are not `given`. Returns those of them that it saves."""
        reads, op = numbered[1]["inputs"], self._rank_plan.ops[numbered[1]["name"]]
        nodes, saved = [], []
        for read, node in itertools.zip_longest(reads, given):
            copy = self._read(read) if node is None else None
            nodes.append(copy.node if copy else node)
            saved += [copy] if copy and read["saved"] else []
        replays = self._replays and is_replayed(numbered[1])
        replay = self._join_replay(numbered, saved) if replays else None
        nodes = totals.operands(self._rank_plan, self, numbered[1], nodes)

        def run() -> fx.Node | list[fx.Node]:
            with replay.dropping(numbered[1]) if replay else contextlib.nullcontext():
                result = self._rank_plan.run_kernel(op.kernel, self.site(*numbered), nodes)
            return [result] if len(op.outputs) == 1 else result

        self._noting(saved, op.outputs, run, later, replays)
        totals.substitute(self._rank_plan, self, numbered[1])
        return saved

    def together(
        self, unit: Sequence[Numbered], later: tuple[Sequence[fx.Node], Sequence[fx.Node]]
    ) -> list[Copy]:
        """Reads all that they need first, so that nothing comes between their kernels."""
        results = compiling.results_of(self._rank_plan, unit)
        own = {x.name for _, planned in unit for x in self._rank_plan.ops[planned["name"]].outputs}
        reads = [read for _, op in unit for read in op["inputs"] if read["value"] not in own]
        copies = [self._read(read) for read in reads]
        saved = [copy for copy, read in zip(copies, reads, strict=True) if read["saved"]]

        def run() -> list[fx.Node]:
            nodes, block, self._offload = iter(x.node for x in copies), self._offload, None
            for numbered in unit:
                inputs = numbered[1]["inputs"]
                self.operator(
                    numbered, [None if x["value"] in own else next(nodes) for x in inputs]
                )
            self._offload = block
            return [self.reader.nodes[value] for value in results]

        self._noting(saved, results, run, later)
        for value in self.reader.held.keys() & results:  # A unit reshards none of its own.
            self.reader.held[value].node = self.reader.nodes[value]
        return saved

    def _join_replay(self, numbered: Numbered, copies: Sequence[Copy]) -> ReplayWriter:
        writer = self.writer
        if self._replay is None:
            own = Writer(writer.rank, writer.dropout, like=writer)
            graph = _Graph(self._rank_plan, own, self._reruns)
            ends = (writer, self.reader), (own, graph.reader)
            self._replay = ReplayWriter(self._rank_plan, *ends), graph
        replay, inside = self._replay
        replay.add(numbered[1], copies, self._offload, lambda x: inside.operator(numbered, x))
        return replay

    def _finish_replay(self) -> None:
        if self._replay:
            (replay, inside), self._replay = self._replay, None
            self._reruns.append(inside.finish(None, compiles=False))
            replay.finish(self._reruns[-1])

    def rerun(
        self, unit: Sequence[Numbered], later: tuple[Sequence[fx.Node], Sequence[fx.Node]]
    ) -> list[Copy]:
        rank_plan, writer = self._rank_plan, self.writer
        inside = _Graph(rank_plan, Writer(writer.rank, writer.dropout, like=writer), self._reruns)
        made: dict[str, Value] = {}  # Until something inside reads it.
        own: set[str] = set()
        copies: list[Copy] = []
        for numbered in unit:
            given: list[fx.Node | None] = []
            for read in numbered[1]["inputs"]:
                made.pop(read["value"], None)
                if read["value"] in own:
                    given.append(None)
                    continue
                given.append(inside.writer.item(inside.writer.given, len(copies)))
                copies.append(self._read(read))
            inside.operator(numbered, given)
            made |= {value.name: value for value in rank_plan.ops[numbered[1]["name"]].outputs}
            own |= made.keys()
        results = list(made.values())
        code = inside.finish([inside.reader.nodes[value] for value in results])
        self._reruns.append(code)
        writer.eager |= inside.writer.eager
        arguments = (writer.seed, writer.listed, writer.micro_batch, [c.node for c in copies])
        trained = [value.trained for value in results]
        self._noting(
            copies,
            results,
            lambda: writer.call(recompute.rerun, *arguments, code=code, trained=trained),
            later,
        )
        return copies

    def run_blocks(self, blocks: Sequence[_Block]) -> None:
        self._replays = True
        rank_plan, reader = self._rank_plan, self.reader
        by_bucket = itertools.groupby(blocks, lambda block: rank_plan.bucket_of(block.number))
        grouped = [list(own) for _, own in by_bucket]
        buckets = Buckets(
            rank_plan, reader, self.writer, [[x.reads for x in own] for own in grouped]
        )
        # By bucket, what its backward pass fetches ahead: its weights, and what it has offloaded.
        weights: list[list[fx.Node]] = [[] for _ in grouped]
        offloads: list[list[fx.Node]] = [[] for _ in grouped]

        def coming(b: int) -> list[fx.Node]:
            depths = (weights, buckets.prefetch), (offloads, rank_plan.schedule["prefetch"])
            return [x for own, n in depths for i in range(b, max(b - n, 0) - 1, -1) for x in own[i]]

        for b, bucket in enumerate(grouped):
            buckets.enter(b)
            offloads[b] += buckets.fetches[b]
            left = count = sum(len(block.units) for block in bucket)
            for block in bucket:
                if rank_plan.pipelined:
                    reader.held = {value: x for value, x in reader.held.items() if value.op}
                leaving, self._offload = self._offload, self._start_offload(block)
                for unit in block.units:
                    left -= 1
                    # A resharding of several collectives takes its next half way through.
                    halfway = buckets.several_rounds and 0 < left == count // 2
                    under_way = buckets.advance(b) + coming(b) if halfway else []
                    later = ([] if left else coming(b), under_way)
                    if "rerun" in unit[0][1]:
                        saved = self.rerun(unit, later)
                    elif len(unit) > 1:
                        saved = self.together(unit, later)
                    else:
                        saved = self.operator(unit[0], later=later)
                    weights[b] += [copy.gathered for copy in saved if copy.gathered]
                self._finish_replay()
                if leaving:
                    self.writer.call(offload.Block.release, leaving)
                if self._offload:
                    self.writer.call(offload.Block.send, self._offload)
                    offloads[b].append(self._offload)
        if self._offload:
            self.writer.call(offload.Block.release, self._offload)

    def _start_offload(self, block: _Block) -> fx.Node | None:
        share = self._rank_plan.schedule["offloaded_shares"][block.number] if block.units else 0
        if share == 0:
            return None
        self.writer.eager = True
        return self.writer.call(offload.Block, share=share, device=self.writer.rank.device)


def _blocks(operators: Sequence[Numbered]) -> list[_Block]:
    def unit(numbered: Numbered) -> tuple[bool, int]:
        return "rerun" in numbered[1], numbered[1].get("rerun", numbered[0])

    return [
        _Block([list(own) for _, own in itertools.groupby(block, unit)], number)
        for number, block in itertools.groupby(operators, lambda numbered: numbered[1]["block"])
    ]


def _write_stage(rank_plan: RankPlan, graph: _Graph, index: int, own: Sequence[Numbered]) -> Any:
    """Returns what the stage does."""
    reader, stages = graph.reader, rank_plan.schedule["stages"]
    for i, arrival in enumerate(stages[index]["arrivals"]):
        value, node = rank_plan.values[arrival["value"]], graph.writer.item(graph.writer.given, i)
        reader.nodes[value] = node
        graph.arrivals.add(value.name)
        if arrival["held"]:
            reader.held[value] = Copy(node, rank_plan.layout(value, arrival["layout"]))
    blocks = _blocks(own) or [_Block([])]
    for block in blocks if rank_plan.schedule.get("compile") else ():
        block.units = compiling.units(rank_plan, block.units)
    if index + 1 < len(stages):
        graph.run_blocks(blocks)
        leaving = [(rank_plan.values[x["value"]], x["held"]) for x in stages[index + 1]["arrivals"]]
        return [reader.held[x].node if held else reader.nodes[x] for x, held in leaving]
    blocks[-1].outputs = rank_plan.schedule["outputs"]
    graph.run_blocks(blocks)
    ends = [reader.read(read).node for read in rank_plan.schedule["outputs"]]
    ended = dict(zip(rank_plan.captured.outputs, ends, strict=True))
    return ends, [ended.get(x) or reader.source(x) for x in rank_plan.captured.new_buffers.values()]


def generate(rank_plan: RankPlan, dropout: bool) -> Program:
    schedule, rank = rank_plan.schedule, rank_plan.rank
    first = Writer(rank, dropout)
    starts = [stage["first_block"] for stage in schedule["stages"]]
    stages: dict[int, fx.GraphModule] = {}
    reruns: list[fx.GraphModule] = []
    operators: list[Numbered] = []
    eager = rank_plan.staged or bool(rank_plan.offloads)
    with torch.device("cpu"):
        for index, stage in enumerate(schedule["stages"]):
            if stage["rank"] != rank.pipeline_rank:
                continue
            end = starts[index + 1] if index + 1 < len(starts) else float("inf")
            own = [
                x for x in enumerate(schedule["operators"]) if starts[index] <= x[1]["block"] < end
            ]
            graph = _Graph(rank_plan, Writer(rank, dropout, like=first), reruns)
            stages[index] = graph.finish(_write_stage(rank_plan, graph, index, own))
            operators += own
            eager |= graph.writer.eager
        if stages and rank_plan.batching.parts > rank_plan.batching.count:
            operators = list(enumerate(schedule["operators"]))  # Replicas take them together.
        prelude = totals.write_prelude(
            rank_plan, lambda: _Graph(rank_plan, Writer(rank, dropout, like=first), []), operators
        )
    return Program(stages, prelude, reruns, first.tensors, rank_plan.endings, eager)
