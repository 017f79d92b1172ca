"""The code of a sharded module for one state of all that its forward reads."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright._runtime import feeding, regather, results
from shardwright._runtime.batch_rows import BatchRows, Place
from shardwright._runtime.micro_batches import MicroBatch
from shardwright._runtime.operand_resharding import RankPlan
from shardwright._runtime.program import Program
from shardwright._runtime.staged import Staged
from shardwright._spmd.layout import Layout
from shardwright._spmd.owned import Owners

Run = Callable[..., tuple[list[Tensor], list[Tensor]]]  # Gives the results and the new buffers.
_names = map(str, itertools.count())


class Variant:
    def __init__(
        self,
        rank_plan: RankPlan,
        program: Program,
        places: Sequence[Place | None],
        holders: Mapping[str, tuple[int, ...]],
        fed: BatchRows,
    ) -> None:
        """`places` says where each result has the batch. The caller has the rows that are `fed`."""
        captured, rank, parts = rank_plan.captured, rank_plan.rank, rank_plan.batching.count
        self.rows = BatchRows.planned(captured.call.batch, rank.mesh, parts)
        self.program = program
        # The owners in this variant of the untrained parameters that are stored on other stages.
        self.borrowed: Mapping[str, Owners | None] = {}
        self._staged = Staged(rank_plan, program, holders) if rank_plan.staged else None
        self._rank, self._holders = rank, holders
        self.fingerprint = captured.fingerprint
        self.effects = captured.effects + captured.first_effects
        # What `run` takes: each a table, or the name of a parameter, buffer or input.
        self.sources = [*program.tensors, *(self._staged.parameters if self._staged else ())]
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
        outputs = self._outputs(fed)
        self.lacks_groups = not rank.is_connected()
        self.name = next(_names)
        self._runs = {(self.name, way): self._as_one_operator(way, outputs) for way in feeding.WAYS}

    def _outputs(self, fed: BatchRows) -> list[results.Output]:
        pairs = zip(self.program.endings, self._places, strict=False)
        outputs = [results.Output(ending, place, fed, self._rank) for ending, place in pairs]
        results.share_gradients(outputs, fed, self._rank)
        return outputs

    def run_for(self, way: str, fed: BatchRows) -> Run:
        return functools.partial(self._run, way, self._outputs(fed))

    def run(self, way: str) -> Run:
        """torch.compile tells functions apart only by their code, but it does check the name."""
        return self._runs[self.name, way]

    @torch.compiler.disable
    def connect(self) -> None:
        """Every rank must call this before the first run."""
        self._rank.connect(self._holders.values())
        self.lacks_groups = False

    def _run(
        self, way: str, outputs: Sequence[results.Output], seed: Tensor, *tensors: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        if self._staged:
            ends, buffers = self._staged(seed, tensors)
        else:
            with regather.SavedTensorHooks() as hooks:
                code = self.program.stages[0]
                ends, buffers = code.forward(seed, hooks, tensors, MicroBatch(), ())
        given = [own.give(x, way) for own, x in zip(outputs, ends, strict=False)]
        pairs = zip(self._new_buffers, buffers, strict=True)
        return given, [own.give(x, feeding.WHOLE) if own else x for own, x in pairs]

    def _as_one_operator(self, way: str, outputs: Sequence[results.Output]) -> Run:
        """torch.compile traces this by running it, and does not read its Python."""

        def run_program(seed: Tensor, *tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            return self._run(way, outputs, seed, *tensors)

        wrap = torch.compiler.disable if self.program.eager else torch.compiler.allow_in_graph
        wrapped: Callable[..., Any] = wrap(run_program)
        return wrapped
