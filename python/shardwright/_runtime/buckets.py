"""Writes the code that gathers one stage's weights, and reduces their gradients, by buckets.

The order is that of the planner's task graph. A bucket's gather starts `prefetch` buckets early.
Its reduction starts when its backward pass is over, and is waited for when the next one's is.
"""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from shardwright._capture.ir import Value
from shardwright._runtime import offload, parameters, regather
from shardwright._runtime.op_context import Writer
from shardwright._runtime.operand_resharding import Copy, Fields, RankPlan, Reader
from shardwright._spmd.async_resharding import AsyncGradients, AsyncResharding, ReshardingPath
from shardwright._spmd.layout import Layout
from shardwright._spmd.resharding import Collective, Move, Step

Paths = Sequence[Sequence[Move]]
_FETCH = ReshardingPath([offload.fetch], [])


def _start(tensors: Sequence[Any], *, paths: Paths) -> AsyncResharding:
    return AsyncResharding([parameters.detached(x) for x in tensors], paths)


def _finish(pending: AsyncResharding, *, count: int) -> list[Tensor]:
    return [pending.take(i) for i in range(count)]


class _Expected:
    """Making one puts down the nodes that wait for some parameters' gradients."""

    def __init__(
        self, tensors: Sequence[Any], *, paths: Paths, certain: list[bool], numbers: list[int]
    ) -> None:
        self._gradients = AsyncGradients(paths, certain)
        self.advance = self._gradients.advance
        self._tokens = [
            parameters.local(x, number=number, incoming=functools.partial(self._gradients.take, i))
            for i, (x, number) in enumerate(zip(tensors, numbers, strict=True))
        ]

    def attach(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        tokens, self._tokens = self._tokens, []
        return self._gradients.attach(tokens, weights)


def _remat_of(bucket: regather.Bucket | None, x: Any, *, moves: Sequence[Move]) -> regather.Remat:
    source = x if isinstance(x, regather.Remat) else parameters.detached(x)
    return bucket.add(source, moves) if bucket else regather.Remat(source, moves)


def _remat_on_host(x: Tensor) -> regather.Remat:
    return regather.Remat(
        offload.to_host(x.detach()) if torch.is_grad_enabled() else x, [offload.fetch]
    )


def _advance(pending: Sequence[AsyncResharding]) -> None:
    for each in pending:
        each.advance()


def _named(verb: str, function: Any, paths: Paths) -> Any:
    """So that the generated code says which collectives it is for."""
    kinds = (move.__name__ for path in paths for move in path if isinstance(move, Collective))
    bound: Any = functools.partial(function, paths=paths)
    bound.name = "_".join([verb, *dict.fromkeys(kinds)])
    return bound


@dataclass(eq=False)
class _Leg:
    """A part of a parameter's way: what it takes once a step, or its first in each pass. If it is
    offloaded, a fetch with no routes comes before those."""

    value: Value
    routes: list[Fields]
    path: ReshardingPath
    layout: Layout  # At its end.
    copies: bool
    casts: bool
    gradient: bool
    before: "tuple[_Transfer, _Leg] | None"
    last_saver: int  # A bucket.
    is_last: bool = True
    copy: Copy | None = None
    refetched: int | None = None  # The bucket with which the host gives its result again, if any.


@dataclass(eq=False)
class _Return:
    """Legs whose gradients go back together. They are waited for after the backward pass of the
    bucket that is `due`; or, if that is -1, after all others have left."""

    due: int
    legs: list[_Leg] = field(default_factory=list)
    expected: fx.Node | None = None


@dataclass(eq=False)
class _Transfer:
    """Legs that are taken together. They start with the bucket that is `due`."""

    bucket: int
    due: int
    legs: list[_Leg] = field(default_factory=list)
    returns: dict[int, _Return] = field(default_factory=dict)
    pending: fx.Node | None = None


class Buckets:
    def __init__(
        self,
        rank_plan: RankPlan,
        reader: Reader,
        writer: Writer,
        reads: Sequence[Sequence[Sequence[Fields]]],
    ) -> None:
        """`reads` are by bucket and block."""
        self._rank_plan, self._reader, self._writer = rank_plan, reader, writer
        schedule, captured = rank_plan.schedule, rank_plan.captured
        self._joins, self._overlap = schedule["joins"], schedule["overlap"]
        self.prefetch = schedule["prefetch"] if self._overlap else 0
        self._transfers: dict[Any, _Transfer] = {}
        self._regathers: dict[int, fx.Node] = {}
        # Else a parameter is resharded as it is read, like any other value.
        self._reshards = self._overlap or self._joins or bool(schedule.get("gradient_dtype"))
        self._last = len(reads) - 1
        # By bucket: remats that fetch from the host, and start as its offloaded activations do.
        self.fetches: dict[int, list[fx.Node]] = collections.defaultdict(list)
        if self._reshards or rank_plan.offloads:
            self._plan(reads)
        self._ordered = sorted(self._transfers.values(), key=lambda own: own.bucket)
        legs = [leg for own in self._ordered for leg in own.legs]
        self.several_rounds = self._overlap and any(leg.path.collectives > 1 for leg in legs)
        self._certain = {leg.value for leg in legs}
        for output in (x for x in captured.outputs if x.trained and legs):
            self._certain.intersection_update(captured.behind([output]))
        self._starting: dict[int, list[_Transfer]] = collections.defaultdict(list)
        self._finishing: dict[int, list[_Transfer]] = collections.defaultdict(list)
        self._returning: dict[int, list[_Return]] = collections.defaultdict(list)
        for own in self._ordered:
            self._starting[own.due].append(own)
            self._finishing[own.bucket].append(own)
            for each in own.returns.values():
                self._returning[each.due].append(each)

    def _plan(self, reads: Sequence[Sequence[Sequence[Fields]]]) -> None:
        # The readers that share one copy: in a pipeline those of a block, and else all.
        sharing: dict[Any, list[tuple[int, Fields]]] = collections.defaultdict(list)
        for bucket, blocks in enumerate(reads):
            for block, own in enumerate(blocks):
                scope = (bucket, block) if self._rank_plan.pipelined else None
                for read in own:
                    if self._rank_plan.values[read["value"]].role == "parameter":
                        sharing[scope, read["value"]].append((bucket, read))
        for (_, name), readers in sharing.items():
            self._plan_parameter(self._rank_plan.values[name], readers)

    def _plan_parameter(self, value: Value, readers: Sequence[tuple[int, Fields]]) -> None:
        planned, (bucket, first) = self._rank_plan.planned[value.name], readers[0]
        layout, dtype, stored = self._reader.start_of(value)
        gradient = value.trained and any(read["gradient"] for _, read in readers)
        last_saver = max((own for own, read in readers if read["saved"]), default=bucket)
        before = None
        routes: list[Fields] = []
        steps: list[Step] = []
        each_pass, offloaded = (
            planned.get("to_held", first["route"]),
            self._rank_plan.fetches(value),
        )
        saved = any(read["saved"] for _, read in readers)
        if offloaded:
            leg = _Leg(value, [], _FETCH, layout, True, False, gradient, None, last_saver)
            before = self._plan_fetch(leg, bucket, stored, each_pass, saved), leg
        for route in filter(None, (stored, each_pass) if self._reshards or offloaded else ()):
            more, layout = self._rank_plan.steps(value, layout, route)
            routes, steps = [*routes, route], [*steps, *more]
            path = ReshardingPath.of(
                steps, dtype, value.dtype, self._rank_plan.gradient_dtype(value)
            )
            if not path.collectives:
                continue
            copies, casts = any(step.copies for step in steps), dtype != value.dtype
            leg = _Leg(value, routes, path, layout, copies, casts, gradient, before, last_saver)
            once = route is stored
            key = (bucket, once, None if self._joins else leg)
            due = 0 if once and self._overlap and not offloaded else max(bucket - self.prefetch, 0)
            transfer = self._transfers.setdefault(key, _Transfer(bucket, due))
            transfer.due = max(transfer.due, due)
            if once and copies and offloaded and saved:
                leg.refetched = last_saver
            transfer.legs.append(leg)
            if gradient:
                waits = once and not planned["gradient_with_optimizer"]
                due = bucket if not self._overlap else -1 if waits else bucket - 1
                transfer.returns.setdefault(due, _Return(due)).legs.append(leg)
            if before:
                before[1].is_last = False
            before, steps, dtype = (transfer, leg), [], value.dtype

    def _plan_fetch(
        self, leg: _Leg, bucket: int, once: Fields | None, each_pass: Fields, saved: bool
    ) -> _Transfer:
        """It is a bucket ahead of any gather that follows."""
        steps, layout = self._rank_plan.steps(leg.value, leg.layout, once)
        stays = any(step.copies for step in steps)
        gathers = any(x.copies for x in self._rank_plan.steps(leg.value, layout, each_pass)[0])
        early = int((stays or gathers) and self._overlap)
        if saved and not stays and (each_pass["regather"] or not gathers):
            leg.refetched = min(leg.last_saver + early, self._last)
        due = max(bucket - self._rank_plan.schedule["prefetch"] - early, 0)
        transfer = self._transfers.setdefault((bucket, "fetch", early), _Transfer(bucket, due))
        transfer.legs.append(leg)
        if leg.gradient:
            transfer.returns.setdefault(bucket, _Return(bucket)).legs.append(leg)
        return transfer

    def _source(self, leg: _Leg) -> fx.Node:
        if leg.before is None:
            return self._writer.tensor(leg.value.name)
        self._finish(leg.before[0])
        assert leg.before[1].copy is not None
        return leg.before[1].copy.node

    def _start(self, transfer: _Transfer) -> fx.Node:
        if transfer.pending is None:
            start = _named("start", _start, [leg.path.forward for leg in transfer.legs])
            transfer.pending = self._writer.call(start, list(map(self._source, transfer.legs)))
        return transfer.pending

    def _expect(self, own: _Return) -> fx.Node:
        if own.expected is None:
            own.expected = self._writer.call(
                _named("expect", _Expected, [leg.path.backward for leg in own.legs]),
                list(map(self._source, own.legs)),
                certain=[leg.value in self._certain for leg in own.legs],
                numbers=[next(self._reader.numbers) for _ in own.legs],
            )
        return own.expected

    def _finish(self, transfer: _Transfer) -> None:
        writer, legs = self._writer, transfer.legs
        if legs[0].copy is not None:
            return
        expected = [self._expect(own) for own in transfer.returns.values()]
        weights = writer.call(_finish, self._start(transfer), count=len(legs))
        nodes = {leg: writer.item(weights, i) for i, leg in enumerate(legs)}
        for own, node in zip(transfer.returns.values(), expected, strict=True):
            attached = writer.call(_Expected.attach, node, [nodes[leg] for leg in own.legs])
            nodes |= {leg: writer.item(attached, i) for i, leg in enumerate(own.legs)}
        for leg in legs:
            leg.copy = self._copy(leg, nodes[leg])
            if leg.is_last:
                self._reader.brought[leg.value].append((leg.copy, leg.routes))

    def _copy(self, leg: _Leg, node: fx.Node) -> Copy:
        earlier = leg.before[1].copy if leg.before else None
        if leg.refetched is not None or not leg.routes:
            if leg.routes:
                remat = self._writer.call(_remat_on_host, node)
            else:
                remat = self._writer.call(_remat_of, None, self._source(leg), moves=_FETCH.forward)
            if leg.refetched is not None:
                self.fetches[leg.refetched].append(remat)
            return Copy(node, leg.layout, remat)
        if not (leg.routes[-1]["regather"] if leg.copies else leg.casts):
            return Copy(node, leg.layout, earlier.remat if earlier and not leg.copies else None)
        bucket = None
        if leg.copies and self._joins:
            if leg.last_saver not in self._regathers:
                self._regathers[leg.last_saver] = self._writer.call(regather.Bucket)
            bucket = self._regathers[leg.last_saver]
        source = earlier.remat if earlier and earlier.remat else self._source(leg)
        remat = self._writer.call(_remat_of, bucket, source, moves=leg.path.forward)
        return Copy(node, leg.layout, remat, gathered=remat if leg.copies else None)

    def enter(self, bucket: int) -> None:
        """Brings its weights. Going backward, the bucket after it is waited for here, and only
        then do its own gradients leave."""
        for transfer in self._starting[bucket]:
            self._start(transfer)
        for own in self._returning[-1] if bucket == 0 else ():
            self._expect(own)
        for transfer in self._finishing[bucket]:
            self._finish(transfer)
        for own in self._returning[bucket]:
            self._expect(own)

    def advance(self, bucket: int) -> list[fx.Node]:
        """Takes the next bucket's reshardings of several collectives a step on. Returns those of
        its gradients, for the backward pass to do the same."""
        coming = self._finishing[bucket + 1]
        pending = [own.pending for own in coming if own.pending and own.legs[0].copy is None]
        if pending:
            self._writer.call(_advance, pending)
        return [own.expected for own in self._returning[bucket] if own.expected]
