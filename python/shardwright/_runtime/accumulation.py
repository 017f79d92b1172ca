"""The parameters through a step of several micro-batches or stages: gathered once, and with their
gradients added up."""

import collections
import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwright._runtime import offload
from shardwright._spmd.async_resharding import AsyncResharding, ReshardingPath, cast
from shardwright._spmd.hosted import Hosted
from shardwright._spmd.resharding import Step

if TYPE_CHECKING:
    from shardwright._runtime.operand_resharding import RankPlan


def _add(total: Tensor | None, part: Tensor) -> Tensor:
    """In at least 32 bits: in 16, a sum soon stops growing."""
    wide = torch.promote_types(part.dtype, torch.float32)
    return part.to(wide) if total is None else total.to(wide).add_(part)


def _take(pending: Callable[[], AsyncResharding], index: int) -> Tensor:
    return pending().take(index)


class WorkingCopy:
    def __init__(
        self,
        shard: Tensor,
        steps: list[Step],
        dtype: torch.dtype,
        *,
        on_gradient: Callable[[Tensor], None] | None,
        sums: bool,
        gradient_dtype: torch.dtype | None,
    ) -> None:
        """`steps` lead from the optimizer's `shard` to the weights, whose type is `dtype`. It is
        trained if it has `on_gradient`. It `sums` the gradients of several micro-batches here."""
        self.is_last = False  # The coming backward pass is the last that it has a part in.
        self.shard, self._on_gradient = shard.detach(), on_gradient
        self._widens = gradient_dtype != dtype
        self._sums, self._reduced = sums and self._widens, gradient_dtype or dtype
        path = ReshardingPath.of(steps, shard.dtype, dtype, gradient_dtype)
        copies = any(step.copies for step in steps)
        self.out, self.back = path.forward if copies else [], list(path.backward) if steps else []
        if steps and not copies:  # The master weights are worked on, but travel in `dtype`.
            self.back.insert(0, functools.partial(cast, dtype=self._reduced))
        self.is_offloaded = copies and isinstance(shard, Hosted)
        if self.is_offloaded:  # The fetch is no collective, which would put this out of step.
            self.out = [lambda x: offload.fetch(x), *self.out, offload.to_host]
        self.communicates = path.collectives > 0
        # Each waits for what is on its way.
        self.coming: Callable[[], Tensor] | None = None
        self.leaving: Callable[[], Tensor] | None = None
        self._adds_in_leaf = not copies and shard.element_size() >= 4
        self._earlier: Tensor | None = None
        self._leaf: Tensor | None = None
        self._total: Tensor | None = None
        self._sum: Tensor | None = None  # Where a narrow leaf's gradients add up.

    def add_to(self, earlier: Tensor, each_time: bool, is_first_copy: bool) -> None:
        """The step's gradient adds up in the storage of an `earlier` one. If that is then summed
        over several ranks, the first brings it in, and nothing rounds it on the way."""
        if each_time or not self._adds_in_leaf:
            self._total = earlier
            return
        self._earlier, self.back = earlier if is_first_copy else earlier.zero_(), self.back[1:]

    def leaf(self) -> Tensor:
        if self.coming is not None:
            self._leaf, self.coming = self.coming().detach(), None
            self._leaf.grad, self._earlier = self._earlier, None
            if self._on_gradient:
                self._leaf.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
        assert self._leaf is not None
        return self._leaf

    def widen(self) -> None:
        leaf = self._leaf
        if self._sums and leaf is not None and leaf.grad is not None and leaf.element_size() < 4:
            self._sum, leaf.grad = _add(self._sum, leaf.grad), None

    def take_gradient(self) -> Tensor | None:
        """Of the weights, so far."""
        leaf = self._leaf
        if leaf is None:
            return None
        found = leaf.grad if self._sum is None else self._sum.to(self._reduced)
        self._sum = leaf.grad = None
        return found

    def receive(self) -> None:
        if self.leaving is not None:
            part, self.leaving = self.leaving(), None
            if self._total is not None:
                part = _add(self._total, part) if self._widens else self._total.add_(part)
            self._total = part

    def finish(self, needed: bool) -> Tensor | None:
        """The gradient of the shard, if it is `needed`."""
        self.leaf()
        self.receive()
        total, self._total, self._leaf = self._total, None, None
        if not needed:
            return None
        return torch.zeros_like(self.shard) if total is None else total.to(self.shard.dtype)


@dataclass(eq=False)
class _Return:
    """Those whose gradients go back together: once, or `each_time` a micro-batch has made them."""

    bucket: int
    each_time: bool
    members: list[WorkingCopy] = field(default_factory=list)
    ready: int = 0

    def receive(self) -> None:
        for working in self.members:
            working.receive()


class WorkingCopies:
    """Of one step. Making them starts their gathers, bucket by bucket."""

    def __init__(
        self,
        rank_plan: "RankPlan",
        shards: Mapping[str, Tensor],
        first_blocks: Mapping[str, int],
        training: bool,
    ) -> None:
        joins, overlap = rank_plan.schedule["joins"], rank_plan.schedule["overlap"]
        # How many buckets a reduction may outlast, when the next starts.
        self._lag = -1 if not overlap else 0 if joins else 1
        self.by_name: dict[str, WorkingCopy] = {}
        # The shards that are worked on as they are, and whose gradients go nowhere.
        self.leaves: dict[str, Tensor] = {}
        self._return_of: dict[str, _Return] = {}
        self._under_way: collections.deque[_Return] = collections.deque()
        gathers: dict[Any, list[WorkingCopy]] = collections.defaultdict(list)
        returns: dict[Any, _Return] = {}
        arrived = weakref.WeakMethod(self._arrived)

        def on_gradient(name: str, leaf: Tensor) -> None:
            if own := arrived():
                own(name)

        for name, shard in shards.items():
            value, each_time = (
                rank_plan.values[name],
                rank_plan.planned[name]["gradient_with_optimizer"],
            )
            trained = training and value.trained
            steps = rank_plan.to_stored(value)[0]
            if not (steps or each_time) and type(shard) is Tensor and shard.itemsize >= 4:
                self.leaves[name] = shard.requires_grad_(trained)
                continue
            working = self.by_name[name] = WorkingCopy(
                shard,
                steps,
                value.dtype,
                on_gradient=functools.partial(on_gradient, name) if trained else None,
                sums=rank_plan.batching.count > 1 and not each_time,
                gradient_dtype=rank_plan.gradient_dtype(value),
            )
            tied = rank_plan.pipelined and len(rank_plan.readers[name]) > 1
            bucket = rank_plan.bucket_of(first_blocks.get(name, 0))
            key = bucket if joins and working.communicates and not tied else name
            gathers[key].append(working)
            if trained:
                own = returns.setdefault((key, each_time), _Return(bucket, each_time))
                own.members.append(working)
                self._return_of[name] = own
        self._returns = list(returns.values())[::-1]
        for members in gathers.values():
            paths = [x.shard for x in members], [x.out for x in members]
            pending = functools.cache(functools.partial(AsyncResharding, *paths))
            for i, working in enumerate(members):
                working.coming = functools.partial(_take, pending, i)
            if not any(x.is_offloaded for x in members):  # The device has no room for all of those.
                pending()

    def _arrived(self, name: str) -> None:
        working, own = self.by_name[name], self._return_of[name]
        working.widen()
        if working.is_last or own.each_time:
            own.ready += 1
            if own.ready == len(own.members):
                self._send(own)

    def _send(self, own: _Return) -> None:
        own.ready = 0
        if own.each_time:
            while self._under_way and self._under_way[0].bucket > own.bucket + self._lag:
                self._under_way.popleft().receive()
            self._under_way.append(own)
        found = {x: gradient for x in own.members if (gradient := x.take_gradient()) is not None}
        for working in found:
            working.receive()
        pending = AsyncResharding(list(found.values()), [working.back for working in found])
        for i, working in enumerate(found):
            working.leaving = functools.partial(pending.take, i)

    def end_pass(self) -> None:
        """Sends the buckets that lack a gradient, and waits for those of this micro-batch."""
        for own in self._returns:
            if own.ready:
                self._send(own)
        while self._under_way:
            self._under_way.popleft().receive()

    def finish(self, reached: set[str]) -> dict[str, Tensor | None]:
        """The gradients of the shards that the backward pass has `reached`."""
        for own in self._returns:
            self._send(own)
        found = {name: x.grad for name, x in self.leaves.items() if name in reached}
        for x in self.leaves.values():
            x.grad = None
        return found | {name: own.finish(name in reached) for name, own in self.by_name.items()}
