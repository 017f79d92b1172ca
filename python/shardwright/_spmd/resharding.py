"""The steps between layouts, each with the step that its gradient takes. See docs/concepts.md."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from shardwright._errors import BadInputError
from shardwright._spmd import pieces
from shardwright._spmd.groups import Group, Pending, PendingList, Rank
from shardwright._spmd.layout import Axes, Layout

Move = Callable[[Tensor], Tensor]


class Collective:
    """A move that other work can go on beside, between `start` and the call of its result."""

    def __init__(self, start: Callable[[Tensor], Pending]) -> None:
        self.start, self.__name__ = start, start.__name__

    def __call__(self, x: Tensor) -> Tensor:
        return self.start(x)()


class Joinable(Collective):
    """A collective that several tensors can take in one call, between `pack` and `unpack`."""

    def __init__(self, kind: str, group: Group, axes: Axes, pack: Move, unpack: Move) -> None:
        def start(x: Tensor) -> Pending:
            wait = getattr(group, f"start_{kind}")(pack(x))
            return lambda: unpack(wait())

        start.__name__ = kind
        super().__init__(start)
        self._group, self._axes, self.pack, self.unpack = group, axes, pack, unpack

    def key(self, x: Tensor) -> Hashable:
        """Equal for those that join."""
        return self.__name__, self._axes, None if self.__name__ == "all_gather" else x.dtype

    def start_packed(self, packed: list[Tensor]) -> PendingList:
        wait: PendingList = getattr(self._group, f"start_{self.__name__}s")(packed)
        return wait


def refuse_second_derivatives() -> None:
    """For the start of a backward function."""
    if torch.is_grad_enabled():
        raise BadInputError("a sharded model has first derivatives only; drop create_graph")


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Move, backward: Move) -> Tensor:
        ctx.move_back = backward
        return forward(x).detach()  # No view, so that it may be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivatives()
        return ctx.move_back(gradient), None, None


def paired(x: Tensor, forward: Move, backward: Move) -> Tensor:
    """`forward` of x, whose gradient goes through `backward`."""
    result: Tensor = _Pair.apply(x, forward, backward)
    return result


def unchanged(x: Tensor) -> Tensor:
    return x


def exchanged(x: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
    """An all-to-all of the rows of x, whose gradient goes back the same way."""
    return paired(
        x,
        lambda own: group.start_all_to_all(own, sent, received)(),
        lambda gradient: group.start_all_to_all(gradient, received, sent)(),
    )


class Step:
    """Takes this rank's shard from one layout to another that differs along `axes`."""

    def __init__(self, before: Layout, after: Layout, axes: Axes, rank: Rank) -> None:
        states = before.state(axes[0]) + after.state(axes[0])
        self._member = rank.mesh.position(rank.at, axes)
        self._group = rank.group(axes)
        self.copies = states not in ("IR", "RI")
        if states == "SS":
            self._ends = (
                pieces.cut(before, after, axes, rank.at),
                pieces.cut(after, before, axes, rank.at),
            )
        elif "S" in states:
            split, joined = (before, after) if states[0] == "S" else (after, before)
            self._pieces = pieces.cut(joined, split, axes, rank.at)
            self._split_shape = split.local_shape(rank.at)
        joinable = functools.partial(Joinable, group=self._group, axes=axes)
        gather = joinable("all_gather", pack=self._pad_shard, unpack=self._join_shards)
        scatter = joinable("reduce_scatter", pack=self._pad_pieces, unpack=self._own_piece)
        reduce = joinable("all_reduce", pack=unchanged, unpack=unchanged)
        moves: dict[str, tuple[Any, Any]] = {
            "SS": (Collective(self.all_to_all), Collective(self.all_to_all_back)),
            "SR": (gather, scatter),
            "SI": (gather, self.slice),
            "PS": (scatter, gather),
            "IS": (self.slice, gather),
            "RS": (self.slice, self.zero_pad),
            "PI": (reduce, unchanged),
            "IR": (unchanged, reduce),
            "RI": (unchanged, self.keep_on_one_rank),
        }
        self.forward, self.backward = moves[states]
        self.name = self.forward.__name__ if self.copies else f"{self.backward.__name__}_gradient"

    def __call__(self, x: Tensor) -> Tensor:
        return paired(x, self.forward, self.backward)

    def _pad_shard(self, x: Tensor) -> Tensor:
        return pieces.pad(x.reshape(-1), max(self._pieces.sizes))

    def _join_shards(self, flat: Tensor) -> Tensor:
        return self._pieces.unpack(flat, padded=True)

    def _pad_pieces(self, x: Tensor) -> Tensor:
        return self._pieces.pack(x, padded=True)

    def _own_piece(self, flat: Tensor) -> Tensor:
        return flat[: self._pieces.sizes[self._member]].view(self._split_shape)

    def _exchange(self, x: Tensor, here: pieces.Pieces, there: pieces.Pieces) -> Pending:
        wait = self._group.start_all_to_all(here.pack(x, padded=False), here.sizes, there.sizes)
        return lambda: there.unpack(wait(), padded=False)

    def all_to_all(self, x: Tensor) -> Pending:
        return self._exchange(x, self._ends[0], self._ends[1])

    def all_to_all_back(self, x: Tensor) -> Pending:
        return self._exchange(x, self._ends[1], self._ends[0])

    def slice(self, x: Tensor) -> Tensor:
        return self._pieces.take(x, self._member).view(self._split_shape)

    def zero_pad(self, x: Tensor) -> Tensor:
        return self._pieces.place(x.reshape(-1), self._member)

    def keep_on_one_rank(self, x: Tensor) -> Tensor:
        return x if self._member == 0 else torch.zeros_like(x)
