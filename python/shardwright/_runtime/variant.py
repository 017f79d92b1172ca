"""The code of a sharded module for one state of all that its forward reads."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright._runtime import feeding, regather
from shardwright._runtime.micro_batches import MicroBatch
from shardwright._runtime.operand_resharding import RankPlan
from shardwright._runtime.program import Program
from shardwright._runtime.staged import Staged

_names = map(str, itertools.count())


class Variant:
    def __init__(
        self,
        rank_plan: RankPlan,
        program: Program,
        batch_dims: Sequence[int | None],
        holders: Mapping[str, tuple[int, ...]],
    ) -> None:
        """`batch_dims` says where each output has the batch, if the plan leaves it whole."""
        captured, rank, parts = rank_plan.captured, rank_plan.rank, rank_plan.batching.count
        self.program = program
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
        results = list(dict.fromkeys(x for x in captured.results if x))
        self.positions = [None if x is None else results.index(x) for x in captured.results]
        outputs = [
            feeding.Output(ending, dim, rank, parts)
            for ending, dim in zip(program.endings, batch_dims, strict=True)
        ]
        by_value: Mapping[Any, feeding.Output] = dict(zip(captured.outputs, outputs, strict=True))
        self._results = outputs[: len(results)]
        feeding.share_gradients(self._results, captured.call.batch, rank, parts)
        self._new_buffers = [by_value.get(x) for x in captured.new_buffers.values()]
        self.lacks_groups = not rank.is_connected()
        self.name = next(_names)
        self._runs = {(self.name, way): self._as_one_operator(way) for way in feeding.WAYS}

    def run(self, way: str) -> Callable[..., tuple[list[Tensor], list[Tensor]]]:
        """torch.compile tells functions apart only by their code, but it does check the name."""
        return self._runs[self.name, way]

    @torch.compiler.disable
    def connect(self) -> None:
        """Every rank must call this before the first run."""
        self._rank.connect(self._holders.values())
        self.lacks_groups = False

    def _as_one_operator(self, way: str) -> Callable[..., tuple[list[Tensor], list[Tensor]]]:
        """torch.compile traces this by running it, and does not read its Python."""

        def run_program(seed: Tensor, *tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            if self._staged:
                ends, buffers = self._staged(seed, tensors)
            else:
                with regather.SavedTensorHooks() as hooks:
                    code = self.program.stages[0]
                    ends, buffers = code.forward(seed, hooks, tensors, MicroBatch(), ())
            results = [own.give(x, way) for own, x in zip(self._results, ends, strict=False)]
            pairs = zip(self._new_buffers, buffers, strict=True)
            return results, [own.give(x, feeding.WHOLE) if own else x for own, x in pairs]

        wrap = torch.compiler.disable if self.program.eager else torch.compiler.allow_in_graph
        wrapped: Callable[..., Any] = wrap(run_program)
        return wrapped
