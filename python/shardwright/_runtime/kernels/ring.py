"""Attention over runs of queries and of keys, which may pass round a ring (Liu et al. 2023).

Under a causal mask the last ranks would do most of the work. So each rank first trades the later
half of its tokens for that of the rank opposite, and then every step is equal work for all.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright._runtime.kernels import tiles
from shardwright._runtime.kernels.rows import at_least_32_bits
from shardwright._runtime.kernels.tiles import Attention
from shardwright._spmd.groups import Group
from shardwright._spmd.resharding import refuse_second_derivatives

Runs = Sequence[range]  # The positions of some tokens, in the order that a rank stores them.
_STREAMS_APART = 1 << 44


def _count(runs: Runs) -> int:
    return sum(map(len, runs))


def _places(runs: Runs) -> Iterator[tuple[slice, range]]:
    starts = itertools.accumulate(map(len, runs), initial=0)
    return ((slice(n, n + len(run)), run) for n, run in zip(starts, runs, strict=False) if run)


def _part(x: Tensor, place: slice) -> Tensor:
    return x if place.stop - place.start == x.shape[2] else x[:, :, place]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat([x.transpose(1, 2) for x in parts], 1).transpose(1, 2)


def traded(runs: Sequence[Runs]) -> list[Runs]:
    """What each member has after the trade, if it had at most one run."""
    own = [each[0] if each else range(0) for each in runs]
    halves = [(run[: (len(run) + 1) // 2], run[(len(run) + 1) // 2 :]) for run in own]
    return [(early, late) for (early, _), (_, late) in zip(halves, halves[::-1], strict=True)]


@dataclass(frozen=True)
class Shards:
    """The tokens that the members of a group work on."""

    queries: Sequence[Runs]  # By member.
    keys: Sequence[Runs]  # By member if they pass round. Otherwise just this one's, which are all.
    group: Group | None = None
    member: int = 0
    trades: bool = False

    def _send(self, x: Tensor, to: int, source: int, length: int) -> Callable[[], Tensor]:
        """Starts sending x, and receiving `length` tokens."""
        assert self.group is not None
        batch, heads, _, size = x.shape
        members = range(self.group.size)
        sent = [x.numel() * (each == to % len(members)) for each in members]
        received = [batch * length * heads * size * (n == source % len(members)) for n in members]
        wait = self.group.start_all_to_all(x.transpose(1, 2).reshape(-1), sent, received)
        return lambda: wait().view(batch, length, heads, size).transpose(1, 2)

    def trade(self, x: Tensor, runs: Sequence[Runs], back: bool = False) -> Tensor:
        """`runs` are those after the trade."""
        if not self.trades or len(runs) == 1:
            return x
        opposite = len(runs) - 1 - self.member
        kept, coming = len(runs[self.member][0]), runs[opposite if back else self.member][1]
        late = self._send(x[:, :, kept:], opposite, opposite, len(coming))
        return _joined([x[:, :, :kept], late()])

    def pass_on(self, tensors: Sequence[Tensor], step: int) -> list[Callable[[], Tensor]]:
        """Starts that of what goes with this step's keys."""
        length = _count(self.keys[(self.member - step - 1) % len(self.keys)])
        return [self._send(x, self.member + 1, self.member - 1, length) for x in tensors]

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Runs, list[Tensor]]]:
        """Each step's keys and values. The next step's travel meanwhile."""
        held = [self.trade(x, self.keys) for x in (k, v)]
        for step in range(len(self.keys)):
            coming = self.pass_on(held, step) if step + 1 < len(self.keys) else []
            yield step, self.keys[(self.member - step) % len(self.keys)], held
            held = [wait() for wait in coming]

    def pairs(self, spec: Attention, keys: Runs) -> Iterator[tuple[int, slice, slice, list[int]]]:
        """Of runs that meet: the queries' number, the places of both, and their first positions."""
        for number, (place, rows) in enumerate(_places(self.queries[self.member])):
            for other, run in _places(keys):
                if seen := spec.seen(rows, run):
                    start = other.start + seen.start - run.start
                    yield number, place, slice(start, start + len(seen)), [rows.start, seen.start]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        settings: tuple[Attention, Shards, Tensor, int],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        *masks: Tensor,
    ) -> Tensor:
        spec, shards, seed, stream = settings
        q, wide = shards.trade(q, shards.queries), at_least_32_bits(q.dtype)
        streams = itertools.count(stream, _STREAMS_APART)
        found: dict[int, tuple[Tensor, Tensor]] = {}
        for _, keys, held in shards.circulate(k, v):
            for number, rows, own, starts in shards.pairs(spec, keys):
                tensors = [_part(q, rows), *(_part(x, own) for x in held), *masks]
                part = tiles.forward(tensors, seed, next(streams), starts, *spec)
                if number in found:
                    found[number] = found[number][0].to(wide), found[number][1]
                    tiles.merge(*found[number], *part)
                else:
                    found[number] = part
        parts = [found.pop(number) for number in sorted(found)]
        parts = parts or [(tiles.by_token(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=wide))]
        y, sums = _joined([x.to(q.dtype) for x, _ in parts]), _joined([x for _, x in parts])
        del parts
        if sinks is not None:  # Each is one more score, with no value.
            y = y.mul_(torch.sigmoid(sums - sinks[:, None]).unsqueeze(3))
            sums = torch.logaddexp(sums, sinks[:, None].to(wide))
        elif masks:
            sums = sums.nan_to_num_(math.nan, math.inf, 0)
        ctx.save_for_backward(q, k, v, sinks, y, sums, *masks[:1])
        ctx.settings, ctx.on_host = settings, masks[1:]
        return shards.trade(y, shards.queries, back=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        spec, shards, seed, stream = ctx.settings
        q, k, v, sinks, y, sums, *masks = ctx.saved_tensors + ctx.on_host
        gradient = shards.trade(gradient, shards.queries)
        streams = itertools.count(stream, _STREAMS_APART)
        to_q: dict[int, Tensor] = {}
        to_masks: list[Any] = []
        coming: list[Callable[[], Tensor]] = []
        for step, keys, held in shards.circulate(k, v):
            to_held: list[Tensor] = []
            for number, rows, own, starts in shards.pairs(spec, keys):
                tensors = [_part(q, rows), *(_part(x, own) for x in held), *masks]
                results = [_part(x, rows) for x in (gradient, y, sums)]
                part, *parts = tiles.backward(tensors, *results, seed, next(streams), starts, *spec)
                to_q[number] = to_q[number].to(sums.dtype).add_(part) if number in to_q else part
                to_held, to_masks = _added(to_held, held, own, parts[:2]), parts[2:]
                del part, parts
            to_held = to_held or [tiles.by_token(x).zero_() for x in held]
            to_held = list(itertools.compress(to_held, ctx.needs_input_grad[2:4]))
            for total, wait in zip(to_held, coming, strict=False):
                total.add_(wait())
            if step == 0:  # The others' shares of these come round to join them.
                to_own = to_held
            else:
                coming = shards.pass_on(to_held, step)
        for total, wait in zip(to_own, coming, strict=False):
            total.add_(wait())
        whole = _joined([to_q.pop(n).to(q.dtype) for n in sorted(to_q)] or [torch.zeros_like(q)])
        to_sinks = None
        if ctx.needs_input_grad[4]:
            mean = (gradient * y).sum(3, dtype=sums.dtype)
            to_sinks = -((sinks[:, None] - sums).exp() * mean).sum((0, 2))
        if spec.trains_bias and not to_masks:
            to_masks = [torch.zeros_like(masks[0])]
        owned = (shards.trade(x, shards.keys, back=True) for x in to_own)
        return (
            None,
            shards.trade(whole, shards.queries, back=True),
            *(next(owned) if needed else None for needed in ctx.needs_input_grad[2:4]),
            to_sinks,
            *(to_masks or [None] * len(masks)),
        )


def _added(
    totals: list[Tensor], like: Sequence[Tensor], place: slice, parts: list[Tensor]
) -> list[Tensor]:
    if not totals and parts[0].shape == like[0].shape:
        return parts
    totals = totals or [tiles.by_token(x).zero_() for x in like]
    for total, part in zip(totals, parts, strict=True):
        total[:, :, place].add_(part)
    return totals


def attend(
    seed: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    *masks: Tensor,
    spec: Attention,
    shards: Shards | None,
    stream: int,
) -> Tensor:
    """The masks are as in `tiles`. Without `shards`, the queries and the keys are whole."""
    trained = bool(masks) and masks[0].requires_grad and torch.is_grad_enabled()
    shards = shards or Shards([[range(q.shape[2])]], [[range(k.shape[2])]])
    settings = (spec._replace(trains_bias=trained), shards, seed, stream)
    y: Tensor = _Attend.apply(settings, q, k, v, sinks, *masks)
    return y
