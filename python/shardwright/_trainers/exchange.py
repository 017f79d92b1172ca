"""Moves a batch's rows from the ranks that loaded them to those that a plan wants them on."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class _Route(NamedTuple):
    """This rank's part in one all-to-all."""

    sent: list[range]  # By rank: which of this one's rows go there.
    received: list[range]  # By rank: which rows of the result come from there.
    is_local: bool  # Every rank has just what it wants.

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_local:
            return x
        outgoing = torch.cat([x[run.start : run.stop] for run in self.sent]).contiguous()
        outgoing = outgoing.view(torch.uint8) if x.dtype == torch.bool else outgoing
        counts = [len(run) for run in self.received]
        incoming = outgoing.new_empty((sum(counts), *x.shape[1:]))
        dist.all_to_all_single(incoming, outgoing, counts, [len(run) for run in self.sent])
        parts = zip(self.received, incoming.view(x.dtype).split(counts), strict=True)
        return torch.cat([part for _, part in sorted(parts, key=lambda pair: pair[0].start)])


def _route(have: Sequence[range], want: Sequence[range], rank: int) -> _Route:
    """Both give each rank's rows of the batch. A row that several have comes from the nearest."""
    sent, received = [range(0)] * len(have), [range(0)] * len(have)
    for target, wanted in enumerate(want):
        row = wanted.start
        while row < wanted.stop:
            nearby = (i for step in range(len(have)) for i in (target - step, target + step))
            source = next(i for i in nearby if 0 <= i < len(have) and row in have[i])
            end = min(wanted.stop, have[source].stop)
            if source == rank:
                sent[target] = range(row - have[rank].start, end - have[rank].start)
            if target == rank:
                received[source] = range(row - wanted.start, end - wanted.start)
            row = end
    return _Route(sent, received, list(have) == list(want))


class _Return(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: "Exchange") -> Tensor:
        ctx.exchange = exchange
        return exchange.back(x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.exchange.there(gradient) * ctx.exchange.weight, None


class Exchange:
    def __init__(self, counts: Sequence[int], planned: Sequence[range], rank: int) -> None:
        """By rank: the rows that it loaded, and those that it feeds of the plan's largest batch."""
        total, most = sum(counts), max(run.stop for run in planned)
        fed = [range(-(-x.start * total // most), -(-x.stop * total // most)) for x in planned]
        # In this order, rows stay among the ranks that share them.
        order = sorted(range(len(counts)), key=lambda each: planned[each].start)
        ends = dict(zip(order, itertools.accumulate(counts[i] for i in order), strict=True))
        loaded = [range(ends[i] - count, ends[i]) for i, count in enumerate(counts)]
        self.there, self.back = _route(loaded, fed, rank), _route(fed, loaded, rank)
        self.fed_rows = len(fed[rank])
        # DDP weighs all ranks alike, and a sharded module weighs each by the rows that it feeds.
        self.weight = total / (max(self.fed_rows, 1) * len(counts))

    def give(self, x: Tensor) -> Tensor:
        """Turns a result for the rows that this rank fed into one for those that it loaded."""
        result: Tensor = _Return.apply(x, self)
        return result


@functools.lru_cache(maxsize=16)
def between(counts: tuple[int, ...], planned: tuple[range, ...], rank: int) -> Exchange:
    return Exchange(counts, planned, rank)
