"""Runs a rank's passes in the order that the planner has estimated.

All ranks also agree on one order of all messages, that in which they would be ready if every stage
took as long. Each rank posts its sends and receives in that order, and all in one form. So no rank
waits in a circle, even where a message blocks its sender until it is received, and those behind it
with it, as under NCCL.
"""

import collections
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright._spmd.groups import Rank
from shardwright._spmd.layout import Shape

_MOST_SENDS = 2  # Under way from one rank.


class Arrival(NamedTuple):
    dtype: torch.dtype
    gradient: bool


class Work(Protocol):
    """One step's work. Gradients are those of the arrivals that have one."""

    @property
    def training(self) -> bool: ...

    def shapes(self, stage: int, index: int) -> Sequence[Shape]:
        """Of this rank's shards of the stage's arrivals."""

    def forward(
        self, stage: int, index: int, given: Sequence[Tensor], splits: bool
    ) -> Sequence[Tensor]:
        """If it `splits`, `backward` leaves the weights' gradients to `finish_backward`."""

    def backward(self, stage: int, index: int, given: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def finish_backward(self, stage: int, index: int) -> None: ...

    def small_results(self) -> Sequence[Tensor]:
        """They go back with the last gradients. All ranks but the last stage's give room."""


class Kind(enum.Enum):
    FORWARD = "KIND_FORWARD"
    BACKWARD = "KIND_BACKWARD"
    INPUT_GRADIENT = "KIND_INPUT_GRADIENT"
    WEIGHT_GRADIENT = "KIND_WEIGHT_GRADIENT"


class Message(NamedTuple):
    """What a stage is given for one pass."""

    stage: int
    micro_batch: int
    backward: bool

    @property
    def sender(self) -> int:
        return self.stage + (1 if self.backward else -1)


class Pass(NamedTuple):
    stage: int
    micro_batch: int
    kind: Kind

    def _message(self, stages_on: int, stages: int) -> Message | None:
        backward = self.kind is not Kind.FORWARD
        own = Message(
            self.stage + (-stages_on if backward else stages_on), self.micro_batch, backward
        )
        exists = 0 <= own.stage < stages and 0 <= own.sender < stages
        return own if exists and self.kind is not Kind.WEIGHT_GRADIENT else None

    def takes(self, stages: int) -> Message | None:
        return self._message(0, stages)

    def gives(self, stages: int) -> Message | None:
        return self._message(1, stages)


def passes_of(schedule: Mapping[str, Any]) -> list[Pass]:
    return [Pass(x["stage"], int(x["micro_batch"]), Kind(x["kind"])) for x in schedule["passes"]]


def actions(passes: Sequence[Pass], ranks: Sequence[int]) -> list[list[Pass | Message]]:
    """By rank: its passes, and when it starts receiving each message. `ranks` are by stage."""
    left: list[collections.deque[Pass]] = [collections.deque() for _ in range(max(ranks) + 1)]
    for each in passes:
        left[ranks[each.stage]].append(each)
    ends: dict[Pass, int] = {}
    sent: dict[Message | None, int] = {None: 0}
    free = [0] * len(left)
    while any(left):
        before = len(ends)
        for rank, own in enumerate(left):
            while own and (taken := own[0].takes(len(ranks))) in sent:
                each = own.popleft()
                length = 2 if each.kind is Kind.BACKWARD else 1
                ends[each] = free[rank] = max(free[rank], sent[taken]) + length
                sent.setdefault(each.gives(len(ranks)), free[rank])
        assert len(ends) > before, "the passes wait for each other"
    found: list[list[Pass | Message]] = [[] for _ in left]
    # Of passes that end together, a later stage's receiver has its own results out of the way.
    for each in sorted(ends, key=lambda own: (ends[own], ranks[own.stage])):
        found[ranks[each.stage]].append(each)
        given = each.gives(len(ranks))
        if given and ranks[given.stage] != ranks[each.stage]:
            found[ranks[given.stage]].append(given)
    return found


class Pipeline:
    def __init__(
        self, arrivals: Sequence[Sequence[Arrival]], schedule: Mapping[str, Any], rank: Rank
    ) -> None:
        """`arrivals` are by stage."""
        self._arrivals, self._rank = arrivals, rank
        self._ranks = [stage["rank"] for stage in schedule["stages"]]
        passes = passes_of(schedule)
        self._last_micro_batch = max(x.micro_batch for x in passes)
        self._split = {x[:2] for x in passes if x.kind is Kind.WEIGHT_GRADIENT}
        self._actions = {
            training: actions(own, self._ranks)[rank.pipeline_rank]
            for training, own in (
                (True, passes),
                (False, [x for x in passes if x.kind is Kind.FORWARD]),
            )
        }

    def _post(self, how: object, tensors: Sequence[Tensor], stage: int) -> list[dist.Work]:
        group, peer = self._rank.pipeline, self._ranks[stage]
        real = [x for x in tensors if x.numel() and not x.is_meta]
        messages = [dist.P2POp(how, x, group_peer=peer, group=group) for x in real]  # type: ignore[arg-type]
        return dist.batch_isend_irecv(messages) if messages else []

    def _beside(self, message: Message, work: Work) -> Sequence[Tensor]:
        """The last stages are on all ranks, one on each."""
        is_late = message.stage >= len(self._ranks) - self._rank.pipeline_size
        is_last = message.backward and message.micro_batch == self._last_micro_batch
        return work.small_results() if is_late and is_last else ()

    def _send(self, message: Message, results: Sequence[Tensor], work: Work) -> Callable[[], Any]:
        """Returns what waits for it, as the next does."""
        sent = self._post(dist.isend, [*results, *self._beside(message, work)], message.stage)
        return functools.partial(_wait, sent, [])

    def _receive(self, message: Message, work: Work) -> Callable[[], list[Tensor]]:
        stage = max(message.stage, message.sender)
        pairs = zip(self._arrivals[stage], work.shapes(stage, message.micro_batch), strict=True)
        buffers = [
            torch.empty(shape, dtype=x.dtype, device=self._rank.device)
            for x, shape in pairs
            if x.gradient or not message.backward
        ]
        coming = self._post(dist.irecv, [*buffers, *self._beside(message, work)], message.sender)
        return functools.partial(_wait, coming, buffers)

    def run(self, work: Work) -> None:
        coming: dict[Message | None, Callable[[], list[Tensor]]] = {}
        leaving: collections.deque[Callable[[], Any]] = collections.deque()

        def run_pass(own: Pass) -> None:
            given = coming.pop(own.takes(len(self._ranks)), list)()
            if own.kind is Kind.FORWARD:
                made = work.forward(own.stage, own.micro_batch, given, own[:2] in self._split)
            else:
                made = work.backward(own.stage, own.micro_batch, given)
            results = [x.detach().contiguous() for x in made]
            message = own.gives(len(self._ranks))
            if message and self._ranks[message.stage] == self._rank.pipeline_rank:  # A V's tip.
                coming[message] = results.copy
            else:
                leaving.append(self._send(message, results, work) if message else list)

        for action in self._actions[work.training]:
            if isinstance(action, Message):
                coming[action] = self._receive(action, work)
            elif action.kind is Kind.WEIGHT_GRADIENT:
                work.finish_backward(action.stage, action.micro_batch)
            else:
                run_pass(action)
            while len(leaving) > _MOST_SENDS:
                leaving.popleft()()
        while leaving:
            leaving.popleft()()


def most_along(own: Tensor, rank: Rank) -> Tensor:
    """The largest of the pipeline's ranks. It goes to the first rank and back, so that one, which
    has the first pass and is the last to end a step, finds it waiting."""
    at, is_last = rank.pipeline_rank, rank.pipeline_rank + 1 == rank.pipeline_size

    def pass_on(how: Any, x: Tensor, peer: int) -> Tensor:
        message = dist.P2POp(how, x, group_peer=peer, group=rank.pipeline)
        return _wait(dist.batch_isend_irecv([message]), [x])[0]

    if not is_last:
        own = pass_on(dist.irecv, torch.empty_like(own), at + 1).maximum(own)
    if at > 0:
        pass_on(dist.isend, own, at - 1)
        own = pass_on(dist.irecv, torch.empty_like(own), at - 1)
    return own if is_last else pass_on(dist.isend, own, at + 1)


def _wait(messages: list[dist.Work], buffers: list[Tensor]) -> list[Tensor]:
    while messages:
        messages.pop().wait()
    return buffers
