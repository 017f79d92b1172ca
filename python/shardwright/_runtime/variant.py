"""The code of a sharded module for one state of all that its forward reads."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright._runtime import feeding, regather, results, whole_step, working_weights
from shardwright._runtime.batch_rows import BatchRows, Place
from shardwright._runtime.grouped import GroupedStaged
from shardwright._runtime.micro_batches import MicroBatch
from shardwright._runtime.operand_resharding import RankPlan
from shardwright._runtime.program import Program
from shardwright._runtime.resizing import Resizing, Sized
from shardwright._runtime.staged import Staged
from shardwright._spmd.layout import Layout
from shardwright._spmd.owned import Owners

Run = Callable[..., tuple[list[Tensor], list[Tensor]]]  # Gives the results and the new buffers.
_MOST_TRACED = 16
_names = map(str, itertools.count())


class Code(NamedTuple):
    run: Run
    # What it takes after a seed: each a table, or the name of a parameter, buffer or input.
    sources: Sequence[str | Tensor]
    rows: BatchRows  # That it wants the inputs in.
    key: str = ""  # If the variant's `run` gives a function that torch.compile can trace.


class Variant:
    def __init__(
        self,
        rank_plan: RankPlan,
        program: Program,
        places: Sequence[Place | None],
        holders: Mapping[str, tuple[int, ...]],
        resizing: Resizing,
    ) -> None:
        """`places` says where each result has the batch."""
        captured, rank, self.rows = rank_plan.captured, resizing.rank, resizing.rows
        self.program, self.resizing = program, resizing
        self._offloads = bool(rank_plan.offloads) or rank_plan.staged  # Other ranks may.
        # The owners in this variant of the untrained parameters that are stored on other stages.
        self.borrowed: Mapping[str, Owners | None] = {}
        kind = GroupedStaged if rank_plan.rank.world else Staged
        self._staged = kind(rank_plan, program, holders) if rank_plan.staged else None
        self._rank, self._holders = rank, holders
        self.fingerprint = captured.fingerprint
        self.effects = captured.effects + captured.first_effects
        self.shapes = tuple(x.shape for x in captured.call.inputs.values())
        self.sources = self._sources(program)
        self.inputs = {value.name: name for name, value in captured.inputs.items()}
        self.buffers = list(captured.new_buffers)
        self.assemble = captured.assemble
        self.draws = any(op.draws for op in captured.ops)
        own = list(dict.fromkeys(x for x in captured.results if x))
        self.positions = [None if x is None else own.index(x) for x in captured.results]
        self.places = places
        self.result_shapes = [x.shape if x else () for x in captured.results]
        self._places = [places[self.positions.index(i)] for i in range(len(own))]
        endings: Mapping[Any, Layout] = dict(zip(captured.outputs, program.endings, strict=True))
        self._new_buffers = [
            results.Output(endings[x], None, self.rows, rank) if x in endings else None
            for x in captured.new_buffers.values()
        ]
        # Of its whole results, with their gradients if it has no loss.
        split = [x for x in own if endings[x].splits()]
        copies = [1 + (x.trained and captured.loss is None) for x in split]
        self.gathered_bytes = sum(
            n * x.numel() * x.dtype.itemsize for n, x in zip(copies, split, strict=True)
        )
        self.uncounted: results.WholeResults | None = None  # If they may pass the limit.
        self._planned = Sized(rank_plan, program, self._places)
        outputs = self._outputs(self._planned, self.rows)
        self.lacks_groups = not rank.is_connected()
        self.name = next(_names)
        self._runs = {(self.name, way): self._as_one_operator(way, outputs) for way in feeding.WAYS}

    def _sources(self, program: Program) -> list[str | Tensor]:
        return self._staged.sources(program) if self._staged else list(program.tensors)

    def _outputs(self, sized: Sized, fed: BatchRows) -> list[results.Output]:
        places = zip(sized.places, self._places, strict=False)
        outputs = [
            results.Output(ending, own or planned, fed, self._rank)
            for ending, (own, planned) in zip(sized.program.endings, places, strict=False)
        ]
        results.share_gradients(outputs, fed, self._rank)
        return outputs

    def code(self, way: str, fed: BatchRows, shapes: feeding.Shapes, compiles: bool) -> Code:
        """For inputs of these shapes, of which the caller has the rows that are `fed`."""
        sized, rows = self._planned, self.rows
        if shapes == self.shapes and fed == rows:
            return Code(self.run(way), self.sources, rows, way)
        # Other ranks may have other lengths, and must run the same rows all the same.
        if shapes != self.shapes or self.resizing.plan:
            rows = self.resizing.rows_for(fed)
            sized = self.resizing.at(shapes, rows)
        run = functools.partial(self._run, sized, way, self._outputs(sized, fed))
        code = Code(run, self._sources(sized.program), rows)
        traces = compiles and sized is not self._planned and not sized.program.eager
        return self._traceable(code, sized, way, fed) if traces else code

    def _traceable(self, code: Code, sized: Sized, way: str, fed: BatchRows) -> Code:
        """It takes the lengths from the inputs, so that one compilation serves them all."""
        rows, empty, tables = code.rows, sized.allows_empty, self.resizing.tables(sized)
        values, count = list(tables), len(code.sources)
        key = repr((way, fed.counts, empty, len(values)))

        def run_program(seed: Tensor, *tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            inputs = [x.shape for x in tensors[count + len(values) :]]
            shapes = feeding.with_rows(self.resizing.call, inputs, rows.total)
            own = self.resizing.traced(
                shapes, rows, empty, dict(zip(values, tensors[count:], strict=False))
            )
            return self._run(own, way, self._outputs(own, fed), seed, *tensors[:count])

        if (self.name, key) not in self._runs:
            if len(self._runs) >= _MOST_TRACED:
                return code
            self._runs[self.name, key] = torch.compiler.allow_in_graph(run_program)
        sources = [*code.sources, *tables.values(), *self.inputs]
        return Code(self.run(key), sources, rows, key)

    def run(self, key: str) -> Run:
        """torch.compile tells functions apart only by their code, but it does check the name."""
        return self._runs[self.name, key]

    @torch.compiler.disable
    def connect(self) -> None:
        """Every rank must call this before the first run."""
        self._rank.connect(self._holders.values())
        self.lacks_groups = False

    def _run(
        self,
        sized: Sized,
        way: str,
        outputs: Sequence[results.Output],
        seed: Tensor,
        *tensors: Tensor,
    ) -> tuple[list[Tensor], list[Tensor]]:
        working = working_weights.of(tensors) if self._offloads else tensors
        if self._staged:
            staged = self._staged.resized(sized.rank_plan, sized.program)
            ends, buffers = whole_step.run(staged, seed, working)
        else:
            micro_batch = MicroBatch(sizes=sized.rank_plan.batching.sizes(0))
            with regather.SavedTensorHooks() as hooks:
                code = sized.program.stages[0]
                ends, buffers = code.forward(seed, hooks, working, micro_batch, ())
        given = [own.give(x, way) for own, x in zip(outputs, ends, strict=False)]
        pairs = zip(self._new_buffers, buffers, strict=True)
        return given, [own.give(x, feeding.WHOLE) if own else x for own, x in pairs]

    def _as_one_operator(self, way: str, outputs: Sequence[results.Output]) -> Run:
        """torch.compile traces this by running it, and does not read its Python."""

        def run_program(seed: Tensor, *tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            return self._run(self._planned, way, outputs, seed, *tensors)

        wrap = torch.compiler.disable if self.program.eager else torch.compiler.allow_in_graph
        wrapped: Callable[..., Any] = wrap(run_program)
        return wrapped
