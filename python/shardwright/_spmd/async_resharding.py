"""Moves a parameter, and its gradient, while other operators run.

Autograd takes the ready node that was made last. So a gradient is sent off by a node that stands
where the parameter is first read, and waited for by one that stands a block earlier.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright._spmd.groups import Pending
from shardwright._spmd.resharding import Collective, Move, Step, refuse_second_derivatives


def cast(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).contiguous()


@dataclass(frozen=True)
class ReshardingPath:
    """The moves that a parameter makes, and those that its gradient makes back."""

    forward: Sequence[Move]
    backward: Sequence[Move]

    @staticmethod
    def of(steps: Sequence[Step], stored: torch.dtype, computed: torch.dtype) -> "ReshardingPath":
        out = [step.forward for step in steps]
        back = [step.backward for step in reversed(steps)]
        if stored != computed:
            out.insert(0, functools.partial(cast, dtype=computed))
            back.append(functools.partial(cast, dtype=stored))
        return ReshardingPath(out, back)

    @property
    def communicates(self) -> bool:
        return any(isinstance(move, Collective) for move in (*self.forward, *self.backward))


class AsyncResharding:
    """A resharding in progress. Making one starts its first collective."""

    def __init__(self, x: Tensor, moves: Sequence[Move]) -> None:
        self._x: Tensor | Pending | None = x
        self._moves = list(moves)
        self.advance()

    def _wait_for_step(self) -> Tensor:
        assert self._x is not None
        return self._x if isinstance(self._x, Tensor) else self._x()

    def advance(self) -> None:
        """If there is another collective, waits for the last and starts that."""
        while any(isinstance(move, Collective) for move in self._moves):
            move = self._moves.pop(0)
            if isinstance(move, Collective):
                self._x = move.start(self._wait_for_step())
                return
            self._x = move(self._wait_for_step())

    def wait(self) -> Tensor:
        x, self._x = self._wait_for_step(), None
        while self._moves:
            x = self._moves.pop(0)(x)
        return x


class AsyncGradient:
    """Reshards one gradient in the background."""

    def __init__(self, x: Tensor, moves: Sequence[Move]) -> None:
        self._state = _State(moves)
        self._token: Tensor | None = _Wait.apply(x, self._state)

    def finish_prefetch(self, pending: AsyncResharding) -> Tensor:
        """The result of x's own resharding, whose gradient this takes back."""
        result: Tensor = _Send.apply(self._token, pending, self._state)
        self._token = None
        return result

    def advance(self) -> None:
        if self._state.pending is not None:
            self._state.pending.advance()


@dataclass
class _State:
    moves: Sequence[Move]
    pending: AsyncResharding | None = None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, state: _State) -> Tensor:
        ctx.state = state
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor, None]:
        pending, ctx.state.pending = ctx.state.pending, None
        return pending.wait(), None


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, pending: AsyncResharding, state: _State) -> Tensor:
        ctx.state, ctx.dtype = state, token.dtype
        return pending.wait().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivatives()
        ctx.state.pending = AsyncResharding(gradient, ctx.state.moves)
        return gradient.new_empty(0, dtype=ctx.dtype), None, None


def finish_prefetch(gradient_hook: AsyncGradient, pending: AsyncResharding) -> Tensor:
    return gradient_hook.finish_prefetch(pending)


def advance(prefetches: Sequence[AsyncResharding]) -> None:
    for pending in prefetches:
        pending.advance()
