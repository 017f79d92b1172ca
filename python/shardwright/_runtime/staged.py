"""Runs a rank's passes of a step of several micro-batches or stages."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.tensor import DTensor

from shardwright._runtime import deferral, regather
from shardwright._runtime.accumulation import WorkingCopies
from shardwright._runtime.loss_weights import LossWeights, Weights
from shardwright._runtime.micro_batches import MicroBatch
from shardwright._runtime.operand_resharding import RankPlan
from shardwright._runtime.pipeline import Arrival, Pipeline
from shardwright._runtime.program import Program
from shardwright._runtime.totals import Key, Totals
from shardwright._spmd import dtensors
from shardwright._spmd.layout import Shape
from shardwright._spmd.transfer import as_bytes

Gradients = Sequence[Tensor | None]
_SEEDS_APART = 1 << 40  # Of two micro-batches; those of two steps are 1 apart.
_SECTIONS_APART = 1 << 56
_NEGLIGIBLE = 0.01  # A share of the gradients.
_PEAK_WITH_SECOND_GRADIENTS = 1.5  # At most: the peak holds the weights beside the first.
_MOST_PACKED_BYTES = 1 << 16  # Of a result that shares its message with others.


class Staged:
    def __init__(
        self, rank_plan: RankPlan, program: Program, holders: Mapping[str, tuple[int, ...]]
    ) -> None:
        """`holders` gives the pipeline ranks that have each parameter."""
        self.rank_plan, self.program, self.holders = rank_plan, program, holders
        captured, schedule, rank = rank_plan.captured, rank_plan.schedule, rank_plan.rank
        self.arrivals = [[self._arrival(x) for x in own["arrivals"]] for own in schedule["stages"]]
        self.pipeline = Pipeline(self.arrivals, schedule, rank) if rank.pipeline else None
        numbers = [x for x in (captured.loss, *captured.returned) if x and x.numel() == 1]
        self.loss_weights = LossWeights(
            next((captured.outputs.index(x) for x in numbers if x.trained), None),
            any(x.trained and x.dtype == torch.float16 for x in rank_plan.values.values()),
        )
        self.parameters = [x.name for x in captured.parameters]
        self._reached: dict[tuple[bool, ...], set[str]] = {}
        # By parameter: the stages of this rank that read it, and the first block that does.
        self.readers: dict[str, set[int]] = {}
        self.first_blocks: dict[str, int] = {}
        starts = [stage["first_block"] for stage in schedule["stages"]]
        for op in schedule["operators"]:
            stage = sum(start <= op["block"] for start in starts) - 1
            for read in op["inputs"] if stage in program.stages else ():
                self.readers.setdefault(read["value"], set()).add(stage)
                self.first_blocks.setdefault(read["value"], op["block"])

    def _arrival(self, planned: Mapping[str, Any]) -> Arrival:
        value = self.rank_plan.values[planned["value"]]
        return Arrival(value.dtype, planned["gradient"])

    def resized(self, rank_plan: RankPlan, program: Program) -> "Staged":
        other = copy.copy(self)
        other.rank_plan, other.program = rank_plan, program
        return other

    def reached(self, gradients: Gradients) -> set[str]:
        """The trained parameters of all stages that these gradients of the outputs come back to."""
        captured, key = self.rank_plan.captured, tuple(x is not None for x in gradients)
        if key not in self._reached:
            behind = captured.behind(itertools.compress(captured.outputs, key))
            self._reached[key] = {x.name for x in captured.parameters if x.trained and x in behind}
        return self._reached[key]

    def weights_of(self, given: Gradients) -> Weights | None:
        """The gradients of the outputs, if only single numbers have any."""
        outputs = self.rank_plan.captured.outputs
        flowing = {i: x for i, x in enumerate(given) if x is not None}
        if any(outputs[i].numel() != 1 or x.numel() != 1 for i, x in flowing.items()):
            return None
        return {i: x.reshape(()).clone() for i, x in flowing.items()}

    def has_room_beside(self, held: set[str]) -> bool:
        """Whether a step may make gradients of its own while those parameters have some. The plan
        counts both for a weight that stays gathered."""
        plan = self.rank_plan
        if not held:
            return True
        peak, limit = (int(plan.schedule[f"{x}_bytes"]) for x in ("peak_memory", "memory_limit"))
        if self.loss_weights.clears_late and _PEAK_WITH_SECOND_GRADIENTS * peak <= limit:
            return True
        values = [plan.values[name] for name in held]
        shared = [
            x
            for x in values
            if plan.planned[x.name]["gradient_with_optimizer"]
            or not any(step.copies for step in plan.to_stored(x)[0])
        ]
        return sum(x.numel() for x in shared) <= _NEGLIGIBLE * sum(x.numel() for x in values)

    # Groups of devices do the rest otherwise; see grouped.py.

    def sources(self, program: Program) -> list[str | Tensor]:
        return [*program.tensors, *self.parameters]

    def take_inputs(self, fed: Sequence[Tensor]) -> Sequence[Tensor]:
        """From its `sources`: the program's tensors, and then all `parameters`."""
        return fed

    def take_gradients(self, given: Gradients) -> Gradients:
        """From the caller's, those of the last stage's outputs."""
        return given

    def add_replicas(self, key: Key, total: Tensor) -> Tensor:
        return total

    def is_first_holder(self, name: str) -> bool:
        return self.holders[name][0] == self.rank_plan.rank.pipeline_rank

    def add_copies(self, name: str, gradient: Tensor, has_earlier: bool) -> Tensor:
        """Of a parameter that several stages hold."""
        others = self.rank_plan.rank.across(self.holders[name])
        return gradient.copy_(others.all_reduce(gradient)) if others else gradient

    def with_room(self, ends: Sequence[Tensor | None]) -> list[Tensor]:
        """The outputs and the new buffers, or room for those that this rank lacks."""
        rank, captured = self.rank_plan.rank, self.rank_plan.captured
        shapes = [ending.local_shape(rank.at) for ending in self.program.endings]
        local, found = dict(zip(captured.outputs, shapes, strict=True)), []
        for value, x in zip([*captured.outputs, *captured.new_buffers.values()], ends, strict=True):
            if x is None:
                shape = local.get(value, value.shape)
                x = torch.empty(shape, dtype=value.dtype, device=rank.device)
            found.append(x)
        return found

    def hand_over(
        self, ends: Sequence[Tensor | None], packed: Sequence[Tensor] | None
    ) -> list[Tensor]:
        """The last stage has them, and every rank gets them. The small ones may have come `packed`
        already."""
        found, group = self.with_room(ends), self.rank_plan.rank.pipeline
        if group is None:
            return [x.clone() if x.dim() == 0 else x for x in found]
        found, last = [x.contiguous() for x in found], self.rank_plan.schedule["stages"][-1]["rank"]
        sent = [x for x in found if x.nbytes > _MOST_PACKED_BYTES]
        if packed is None:
            sent += (packed := _packed(found))
        for x in sent:
            dist.broadcast(x, group=group, group_src=last)
        small = {i: x for i, x in enumerate(found) if _is_small(x)}
        pieces = packed[0].split([x.nbytes for x in small.values()]) if small else ()
        for (i, x), piece in zip(small.items(), pieces, strict=True):
            found[i] = piece.clone().view(x.dtype).view(x.shape)
        return found


class Run:
    """Once through all micro-batches; backward too, if given the outputs' gradients."""

    def __init__(
        self,
        staged: Staged,
        seed: Tensor,
        tensors: Sequence[Tensor],
        totals: Totals,
        gradients: Gradients | None,
        onto: dict[str, Tensor],
    ) -> None:
        """It takes over the shards of gradients that it is to add `onto`."""
        self._staged, self._seed, self._totals, self._gradients = staged, seed, totals, gradients
        self._rank_plan, self._program = staged.rank_plan, staged.program
        self.training = gradients is not None
        listed = len(self._program.tensors)
        self._parameters = dict(zip(staged.parameters, tensors[listed:], strict=True))
        given = list(zip(self._program.tensors, tensors[:listed], strict=True))
        shards = {
            name: dtensors.shard_of(x)
            for name, x in given
            if isinstance(name, str) and isinstance(x, DTensor)
        }
        self._working = WorkingCopies(self._rank_plan, shards, staged.first_blocks, self.training)
        own = self._working.by_name | self._working.leaves
        self._tensors = [own.get(name, x) if isinstance(name, str) else x for name, x in given]
        self._onto, self._has_earlier = onto, set(onto)
        for name, earlier in onto.items():
            if not staged.is_first_holder(name):
                earlier.zero_()
        for name in onto.keys() & self._working.leaves.keys():
            self._working.leaves[name].grad = onto.pop(name)
        for name in onto.keys() & self._working.by_name.keys():
            each_time = self._rank_plan.planned[name]["gradient_with_optimizer"]
            is_first = self._rank_plan.is_first_copy(name)
            self._working.by_name[name].add_to(onto.pop(name), each_time, is_first)
        self._joins = False  # The results of the micro-batches.
        self._waiting: dict[tuple[int, int], tuple[list[Tensor], list[GradientEdge | None]]] = {}
        self._cuts: dict[tuple[int, int], list[Tensor]] = {}  # Of the passes that are split.
        self._unfinished = set(self._program.stages)  # Their weights have gradients to come.
        self._ends: list[Tensor | None] = [None] * len(self._rank_plan.captured.outputs)
        self._buffers: list[Tensor] = []
        self._packed: list[Tensor] | None = None

    def _call(
        self,
        code: Any,
        index: int,
        given: Sequence[Tensor],
        training: bool,
        cuts: list[Tensor] | None = None,
    ) -> Any:
        batching, totals = self._rank_plan.batching, self._totals
        share, settles, sizes = batching.share, batching.settles(index), batching.sizes(index)
        seed = self._seed + index * _SEEDS_APART + (share.section if share else 0) * _SECTIONS_APART
        micro_batch = MicroBatch(index, totals.known, cuts, totals, settles, share, sizes=sizes)
        with torch.set_grad_enabled(training), regather.SavedTensorHooks() as hooks:
            return code.forward(seed, hooks, self._tensors, micro_batch, given)

    def shapes(self, stage: int, index: int) -> list[Shape]:
        plan = self._rank_plan
        arrivals = plan.schedule["stages"][stage]["arrivals"]
        return [plan.shard_shape(plan.values[x["value"]], x["layout"], index) for x in arrivals]

    def forward(
        self, stage: int, index: int, given: Sequence[Tensor], splits: bool = False
    ) -> Sequence[Tensor]:
        arrivals = self._staged.arrivals
        trained = [x for x, own in zip(given, arrivals[stage], strict=True) if own.gradient]
        for x in trained:
            x.requires_grad_(self.training)
        cuts = self._cuts.setdefault((stage, index), []) if splits and self.training else None
        results = self._call(self._program.stages[stage], index, given, self.training, cuts)
        if stage + 1 < len(arrivals):
            pairs = zip(results, arrivals[stage + 1], strict=True)
            returning = [x for x, own in pairs if own.gradient]
        else:
            (returning, buffers), results = results, []
            if self._joins:
                outputs, join = self._rank_plan.captured.outputs, self._rank_plan.batching.join
                ends = zip(outputs, self._ends, returning, strict=True)
                self._ends = [join(value, joined, index, x.detach()) for value, joined, x in ends]
                self._buffers = [x.detach() for x in buffers]
        if self.training:  # Unlike a result, its edge holds no memory.
            edges = [get_gradient_edge(y) if y.requires_grad else None for y in returning]
            self._waiting[stage, index] = trained, edges
        return list(results)

    def backward(self, stage: int, index: int, given: Sequence[Tensor]) -> Sequence[Tensor]:
        assert self._gradients is not None
        batching, gradients = self._rank_plan.batching, list[Tensor | None](given)
        if stage + 1 == len(self._staged.arrivals):
            gradients = batching.gradients(self._rank_plan.captured.outputs, self._gradients, index)
        if (stage, index) not in self._cuts:
            self._expect_gradients(stage, index)
        inputs, edges = self._waiting.pop((stage, index))
        pairs = [(y, x) for y, x in zip(edges, gradients, strict=True) if y and x is not None]
        if pairs:
            torch.autograd.backward([y for y, _ in pairs], [x for _, x in pairs])
        self._working.end_pass()
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]

    def finish_backward(self, stage: int, index: int) -> None:
        self._expect_gradients(stage, index)
        if cuts := self._cuts.pop((stage, index)):
            deferral.resume(cuts)
        self._working.end_pass()

    def _expect_gradients(self, stage: int, index: int) -> None:
        """Has those that this pass completes reduced as they come."""
        if index + 1 == self._rank_plan.batching.count and self._rank_plan.schedule["overlap"]:
            self._unfinished.remove(stage)
            for name, working in self._working.by_name.items():
                working.is_last = self._unfinished.isdisjoint(self._staged.readers.get(name, ()))

    def _sweep(self, training: bool, joins: bool) -> None:
        self.training, self._joins = training, joins
        if self._staged.pipeline:
            return self._staged.pipeline.run(self)
        for index in range(self._rank_plan.batching.count) if self._program.stages else ():
            self.forward(0, index, ())
            if training:
                self.backward(0, index, ())

    def run(self, first: bool) -> dict[str, Tensor]:
        """Returns the shards of gradients, by parameter. Other stages' are on the meta device.

        The `first` run of a call finds its totals and its results.
        """
        batching, outputs = self._rank_plan.batching, self._rank_plan.captured.outputs
        self._packed = None if first else []
        for code, index in itertools.product(self._program.prelude, range(batching.count)):
            if first:
                self._call(code, index, (), False)
        pairs = zip(outputs, self._gradients or (), strict=False)
        waits = first and any(x is not None and own.name in batching.nonlinear for own, x in pairs)
        if waits:
            self._sweep(training=False, joins=True)
        self._sweep(training=self._gradients is not None, joins=first and not waits)
        reached = self._staged.reached(self._gradients) if self._gradients else set()
        worked = self._working.finish(reached)
        found = {}
        for name in sorted(reached):
            own = worked.pop(name, self._onto.pop(name, None))
            if own is None:
                own = dtensors.shard_of(self._parameters[name])  # type: ignore[arg-type]
                own = own if own.is_meta else torch.zeros_like(own)  # Slow on the meta device.
            found[name] = self._staged.add_copies(name, own, name in self._has_earlier)
        return found

    def _results(self) -> list[Tensor | None]:
        captured = self._rank_plan.captured
        ended = dict(zip(captured.outputs, self._ends, strict=True))
        own = itertools.zip_longest(captured.new_buffers.values(), self._buffers)
        return [*self._ends, *(ended.get(value, x) for value, x in own)]

    def small_results(self) -> Sequence[Tensor]:
        if self._packed is None:
            self._packed = _packed(self._staged.with_room(self._results()))
        return self._packed

    def results(self) -> list[Tensor]:
        return [x.detach() for x in self._staged.hand_over(self._results(), self._packed)]


def _is_small(x: Tensor) -> bool:
    return 0 < x.nbytes <= _MOST_PACKED_BYTES


def _packed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The small ones, in one tensor if there are any."""
    small = [as_bytes(x.contiguous()) for x in tensors if _is_small(x)]
    return [torch.cat(small)] if small else []
