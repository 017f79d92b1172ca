"""A parameter through a step of several micro-batches or stages: gathered once, and with its
gradients added up."""

import collections
import functools
import weakref

import torch
from torch import Tensor

from shardwright._spmd.async_resharding import AsyncResharding, ReshardingPath, cast
from shardwright._spmd.resharding import Step


def _add(total: Tensor | None, part: Tensor) -> Tensor:
    """In at least 32 bits: in 16, a sum soon stops growing."""
    wide = torch.promote_types(part.dtype, torch.float32)
    return part.to(wide) if total is None else total.to(wide).add_(part)


class WorkingCopy:
    def __init__(
        self,
        shard: Tensor,
        steps: list[Step],
        dtype: torch.dtype,
        *,
        trained: bool,
        each_time: "Reductions | None",
        block: int,
        micro_batches: int,
    ) -> None:
        """`steps` lead from the optimizer's `shard` to the weights, whose type is `dtype`. The
        gradient goes back along them once; or `each_time`, by way of that."""
        self.block, self.trained = block, trained
        self.is_last = False  # The coming backward pass is the last that it has a part in.
        self._shard, self._each_time = shard.detach(), each_time
        path = ReshardingPath.of(steps, shard.dtype, dtype)
        copies = any(step.copies for step in steps)
        self._coming: AsyncResharding | None = AsyncResharding(
            self._shard, path.forward if copies else []
        )
        self._back = list(path.backward) if steps else []
        if steps and not copies:  # The master weights are worked on, but travel in `dtype`.
            self._back.insert(0, functools.partial(cast, dtype=dtype))
        self._leaf: Tensor | None = None
        self._leaving: AsyncResharding | None = None
        self._total: Tensor | None = None
        # Where a narrow leaf's gradients add up. Those that go back each time add up there.
        self._sums = micro_batches > 1 and each_time is None
        self._sum: Tensor | None = None

    def leaf(self) -> Tensor:
        if self._coming is not None:
            self._leaf, self._coming = self._coming.wait().detach(), None
            if self.trained:
                hook = weakref.WeakMethod(self._accumulated)
                self._leaf.requires_grad_().register_post_accumulate_grad_hook(
                    lambda _: (own := hook()) and own()
                )
        assert self._leaf is not None
        return self._leaf

    def _accumulated(self) -> None:
        leaf = self._leaf
        if self._sums and leaf is not None and leaf.grad is not None and leaf.element_size() < 4:
            self._sum, leaf.grad = _add(self._sum, leaf.grad), None
        if self._each_time is not None:
            self._each_time.make_room(self)
        if self.is_last or self._each_time is not None:
            self.send()

    def send(self) -> None:
        """Starts the gradient so far on its way back."""
        leaf = self._leaf
        if leaf is not None and self._sum is not None:
            leaf.grad, self._sum = self._sum.to(leaf.dtype), None
        if leaf is not None and leaf.grad is not None:
            self.receive()
            self._leaving, leaf.grad = AsyncResharding(leaf.grad, self._back), None

    def receive(self) -> None:
        if self._leaving is not None:
            part, self._leaving = self._leaving.wait(), None
            self._total = part if self._total is None else _add(self._total, part)

    def finish(self, needed: bool) -> Tensor | None:
        """The gradient of the shard, if it is `needed`."""
        self.leaf()
        self.receive()
        total, self._total, self._leaf = self._total, None, None
        if not needed:
            return None
        return torch.zeros_like(self._shard) if total is None else total.to(self._shard.dtype)


class Reductions:
    """The gradients that go back after each micro-batch, each waited for a block later."""

    def __init__(self, overlap: bool) -> None:
        self._blocks = 1 if overlap else -1
        self._under_way: collections.deque[WorkingCopy] = collections.deque()

    def make_room(self, working: WorkingCopy) -> None:
        while self._under_way and self._under_way[0].block > working.block + self._blocks:
            self._under_way.popleft().receive()
        self._under_way.append(working)

    def drain(self) -> None:
        while self._under_way:
            self._under_way.popleft().receive()
