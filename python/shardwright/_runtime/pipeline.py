"""Runs a rank's stages in the order of 1F1B, interleaved if it has several (Narayanan et al. 2021).

That order is the one that the planner estimates. All ranks also agree on one order of all messages,
that in which they would be ready if every stage took as long. Each rank posts its sends and
receives in that order, and all in one form. So no rank waits in a circle, even where a message
blocks its sender until it is received, and those behind it with it, as under NCCL.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright._spmd.groups import Rank
from shardwright._spmd.layout import Shape

_MOST_SENDS = 2  # Under way from one rank.


class Arrival(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    gradient: bool


class Work(Protocol):
    """One step's work. Gradients are those of the arrivals that have one."""

    @property
    def training(self) -> bool: ...

    def forward(self, stage: int, index: int, given: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def backward(self, stage: int, index: int, given: Sequence[Tensor]) -> Sequence[Tensor]: ...


class Pass(NamedTuple):
    stage: int
    micro_batch: int
    backward: bool

    def shifted(self, by: int) -> "Pass":
        """The pass that many stages on, in its own direction."""
        return self._replace(stage=self.stage + (-by if self.backward else by))


class Action(NamedTuple):
    """To run a pass and send its results on, or to start receiving its inputs."""

    runs: bool
    of: Pass


def _passes(rank: int, ranks: int, stages: int, count: int, training: bool) -> list[Pass]:
    chunks, after = stages // ranks, ranks - 1 - rank
    each_round = count // max(count // ranks, 1) if chunks > 1 else 1

    def nth(number: int, backward: bool) -> Pass:
        turn, place = divmod(number, each_round)
        chunk = chunks - 1 - turn % chunks if backward else turn % chunks
        return Pass(chunk * ranks + rank, turn // chunks * each_round + place, backward)

    total = count * chunks
    ahead = after if chunks == 1 else (chunks - 1) * each_round + 2 * after
    ahead = min(ahead, total) if training else total
    order = [nth(number, False) for number in range(ahead)]
    for number in range(total if training else 0):
        order += [nth(number + ahead, False)] if number + ahead < total else []
        order.append(nth(number, True))
    return order


def schedule(ranks: int, stages: int, count: int, training: bool) -> list[list[Action]]:
    """By rank, for `count` micro-batches."""
    left = [collections.deque(_passes(r, ranks, stages, count, training)) for r in range(ranks)]
    ends: dict[Pass, int] = {}
    free = [0] * ranks
    while any(left):
        before = len(ends)
        for rank, own in enumerate(left):
            while own:
                source = own[0].shifted(-1)
                if 0 <= source.stage < stages and source not in ends:
                    break
                free[rank] = max(free[rank], ends.get(source, 0)) + (2 if own[0].backward else 1)
                ends[own.popleft()] = free[rank]
        assert len(ends) > before, "the passes wait for each other"
    actions: list[list[Action]] = [[] for _ in range(ranks)]
    # Of passes that end together, a later stage's receiver has its own results out of the way.
    for each in sorted(ends, key=lambda own: (ends[own], own.stage % ranks)):
        actions[each.stage % ranks].append(Action(True, each))
        if 0 <= (reader := each.shifted(1)).stage < stages:
            actions[reader.stage % ranks].append(Action(False, reader))
    return actions


class Pipeline:
    def __init__(self, arrivals: Sequence[Sequence[Arrival]], count: int, rank: Rank) -> None:
        """`arrivals` are by stage, and there are `count` micro-batches."""
        self._arrivals, self._rank = arrivals, rank
        self._actions = {
            training: schedule(rank.pipeline_size, len(arrivals), count, training)[
                rank.pipeline_rank
            ]
            for training in (False, True)
        }

    def _post(self, how: object, tensors: Sequence[Tensor], peer: Pass) -> list[dist.Work]:
        group, own = self._rank.pipeline, peer.stage % self._rank.pipeline_size
        real = [x for x in tensors if x.numel() and not x.is_meta]
        messages = [dist.P2POp(how, x, group_peer=own, group=group) for x in real]  # type: ignore[arg-type]
        return dist.batch_isend_irecv(messages) if messages else []

    def _receive(self, reader: Pass) -> tuple[list[Tensor], list[dist.Work]]:
        expected = self._arrivals[reader.stage + reader.backward]
        buffers = [
            torch.empty(x.shape, dtype=x.dtype, device=self._rank.device)
            for x in expected
            if x.gradient or not reader.backward
        ]
        return buffers, self._post(dist.irecv, buffers, reader.shifted(-1))

    def run(self, work: Work) -> None:
        coming: dict[Pass, tuple[list[Tensor], list[dist.Work]]] = {}
        leaving: collections.deque[list[dist.Work]] = collections.deque()

        def run_pass(own: Pass) -> None:
            given, receives = coming.pop(own, ([], []))
            _wait(receives)
            run = work.backward if own.backward else work.forward
            results = [x.detach().contiguous() for x in run(own.stage, own.micro_batch, given)]
            leaving.append(self._post(dist.isend, results, own.shifted(1)))

        for runs, own in self._actions[work.training]:
            if runs:
                run_pass(own)
            else:
                coming[own] = self._receive(own)
            while len(leaving) > _MOST_SENDS:
                _wait(leaving.popleft())
        while leaving:
            _wait(leaving.popleft())


def _wait(messages: list[dist.Work]) -> None:
    while messages:
        messages.pop().wait()
