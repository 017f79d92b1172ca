"""Moves parameters, and their gradients, while other operators run.

Autograd takes the ready node that was made last. So a bucket's gradients are sent off by a node
that stands where the bucket starts, and waited for by nodes that stand a bucket earlier.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright._spmd.groups import PendingList
from shardwright._spmd.resharding import Collective, Joinable, Move, Step, refuse_second_derivatives


def cast(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).contiguous()


@dataclass(frozen=True)
class ReshardingPath:
    """The moves that a parameter makes, and those that its gradient makes back."""

    forward: Sequence[Move]
    backward: Sequence[Move]

    @staticmethod
    def of(
        steps: Sequence[Step],
        stored: torch.dtype,
        computed: torch.dtype,
        reduced: torch.dtype | None = None,
    ) -> "ReshardingPath":
        """The gradient travels in the type `reduced`, by default the one that is `computed` in."""
        out = [step.forward for step in steps]
        back = [step.backward for step in reversed(steps)]
        reduced = reduced if reduced and steps else computed
        if stored != computed:
            out.insert(0, functools.partial(cast, dtype=computed))
        if reduced != computed:
            back.insert(0, functools.partial(cast, dtype=reduced))
        if stored != reduced:
            back.append(functools.partial(cast, dtype=stored))
        return ReshardingPath(out, back)

    @property
    def collectives(self) -> int:
        """The most that either way has."""
        return max(
            sum(isinstance(x, Collective) for x in way) for way in (self.forward, self.backward)
        )


class AsyncResharding:
    """The reshardings of some tensors, in progress. Making one starts each one's first collective.
    Those that are as far along their paths, and of one kind and group, are one call."""

    def __init__(self, tensors: Sequence[Tensor], paths: Sequence[Sequence[Move]]) -> None:
        self._tensors = dict(enumerate(tensors))  # Those that are here.
        self._moves = [list(path) for path in paths]
        self._rounds = [sum(isinstance(move, Collective) for move in path) for path in paths]
        self._under_way: list[tuple[list[int], PendingList]] = []
        self.advance()

    def _wait(self) -> None:
        while self._under_way:
            members, wait = self._under_way.pop(0)
            self._tensors.update(zip(members, wait(), strict=True))

    def _start(self, members: list[int]) -> None:
        moves: list[Any] = [self._moves[i].pop(0) for i in members]
        if len(members) == 1:
            wait = moves[0].start(self._tensors.pop(members[0]))
            self._under_way.append((members, lambda: [wait()]))
            return
        packed = []
        for i, move in zip(members, moves, strict=True):
            packed.append(move.pack(self._tensors.pop(i)))
            self._moves[i].insert(0, move.unpack)
        self._under_way.append((members, moves[0].start_packed(packed)))

    def advance(self) -> None:
        """If there are more collectives, waits for the last and starts the next."""
        if not any(self._rounds):
            return
        self._wait()
        together: dict[Hashable, list[int]] = {}
        for i, moves in enumerate(self._moves):
            if self._rounds[i]:
                self._rounds[i] -= 1
                while not isinstance(moves[0], Collective):
                    self._tensors[i] = moves.pop(0)(self._tensors[i])
                key = moves[0].key(self._tensors[i]) if isinstance(moves[0], Joinable) else i
                together.setdefault(key, []).append(i)
        for members in together.values():
            self._start(members)

    def take(self, index: int = 0) -> Tensor:
        """One result, which this then lets go of."""
        while any(self._rounds):
            self.advance()
        self._wait()
        x = self._tensors.pop(index)
        for move in self._moves[index]:
            x = move(x)
        return x


class AsyncGradients:
    """Reshards the gradients of some weights in the background, once all of them are there."""

    def __init__(self, paths: Sequence[Sequence[Move]], certain: Sequence[bool]) -> None:
        """A weight that is `certain` has a gradient in any backward pass, if not on every rank."""
        self._paths, self._certain = paths, certain
        self._pending: AsyncResharding | None = None
        self._reached: list[bool] = []

    def attach(self, tokens: Sequence[Tensor], weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The backward node of each token must `take` its weight's gradient."""
        if not any(token.requires_grad for token in tokens):
            return weights
        attached: Sequence[Tensor] = _Send.apply(self, weights, *tokens)
        return attached

    def send(self, gradients: Sequence[Tensor], found: Sequence[bool]) -> None:
        self._reached = [a or b for a, b in zip(found, self._certain, strict=True)]
        self._pending = AsyncResharding(gradients, self._paths)

    def advance(self) -> None:
        if self._pending is not None:
            self._pending.advance()

    def take(self, index: int) -> Tensor | None:
        assert self._pending is not None
        gradient = self._pending.take(index)
        return gradient if self._reached[index] else None


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, owner: AsyncGradients, weights: Sequence[Tensor], *tokens: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.owner, ctx.forms = owner, [(x.shape, x.dtype, x.device) for x in weights]
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        refuse_second_derivatives()
        whole = [
            torch.zeros(shape, dtype=dtype, device=device) if x is None else x
            for x, (shape, dtype, device) in zip(gradients, ctx.forms, strict=True)
        ]
        ctx.owner.send(whole, [x is not None for x in gradients])
        return (None,) * (2 + len(gradients))
