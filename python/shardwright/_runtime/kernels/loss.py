"""Cross-entropy over split rows and split classes, with a mean over all ranks' labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from shardwright._runtime.kernels.lookup import check_range, locate
from shardwright._runtime.kernels.rows import Rows
from shardwright._runtime.op_context import Site
from shardwright._spmd.groups import Group
from shardwright._spmd.layout import Factor


@dataclass(frozen=True)
class Loss:
    dim: int  # Of the classes.
    reduction: str
    ignored: int
    smoothing: float
    dtype: torch.dtype  # To compute in.


@dataclass(frozen=True)
class _Shard:
    rows: Rows
    classes: int
    factors: Sequence[Factor]
    counters: Group | None  # The ranks with the other rows.
    result: torch.dtype


class _Target:
    """Each row's target: `peak` on its label, and under smoothing `floor` on every class."""

    def __init__(self, labels: Tensor, weight: Tensor | None, loss: Loss, shard: _Shard) -> None:
        labels = labels.unsqueeze(loss.dim).long()
        self.valid = labels != loss.ignored
        self.labels = labels * self.valid
        self.weight = self.valid.to(loss.dtype)
        if weight is not None:
            self.weight = self.weight * weight[self.labels].to(loss.dtype)
        self.local, found = locate(self.labels, shard.factors)
        self.total = self.weight * (1 - loss.smoothing)
        self.peak = self.total * found
        self.floor = None
        if loss.smoothing:
            every = self.weight.new_ones(shard.classes) if weight is None else weight.to(loss.dtype)
            every = every * (loss.smoothing / shard.classes)
            self.total = self.total + self.valid * every.sum()
            own = every.view([factor.size for factor in shard.factors])
            own = own[tuple(slice(f.start, f.start + f.length) for f in shard.factors)]
            self.floor = own.reshape(own.numel(), *[1] * (labels.dim() - loss.dim - 1))

    def dot(self, scores: Tensor, dim: int) -> Tensor:
        """With this rank's classes."""
        if scores.shape[dim] == 0:
            return torch.zeros_like(self.peak)
        # A score of minus infinity must count for nothing where the target is 0.
        own = torch.where(self.peak != 0, scores.gather(dim, self.local) * self.peak, 0)
        if self.floor is None:
            return own
        return own + torch.where(self.valid, (scores * self.floor).sum(dim, keepdim=True), 0)


def _count(target: _Target, shard: _Shard) -> Tensor:
    count = target.weight.sum(dtype=torch.float64)
    return count if shard.counters is None else shard.counters.all_reduce(count)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        labels: Tensor,
        weight: Tensor | None,
        count: Tensor | None,
        loss: Loss,
        shard: _Shard,
    ) -> Tensor:
        target = _Target(labels, weight, loss, shard)
        check_range(target.labels, shard.classes, "a label is out of range for the classes")
        if shard.rows.group is None:
            log_p = torch.log_softmax(x, loss.dim, dtype=loss.dtype)
            losses = -target.dot(log_p, loss.dim)
        else:
            log_p = x.to(loss.dtype, copy=True)
            log_p.sub_(shard.rows.extreme(log_p))
            own = [log_p.exp().sum(loss.dim, keepdim=True), target.dot(log_p, loss.dim)]
            total, picked = shard.rows.combine(torch.stack(own))
            losses = target.total * total.log() - picked
            log_p.sub_(total.log())
        if count is None and loss.reduction == "mean":
            count = _count(target, shard)
        ctx.save_for_backward(log_p, labels, weight, count)
        ctx.loss, ctx.shard, ctx.dtype = loss, shard, x.dtype
        if loss.reduction == "none":
            return losses.squeeze(loss.dim).to(shard.result, copy=True)
        total = losses.sum(dtype=torch.float64)
        return (total if count is None else total / count).to(shard.result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        log_p, labels, weight, count = ctx.saved_tensors
        loss: Loss = ctx.loss
        target = _Target(labels, weight, loss, ctx.shard)
        gradient = gradient.unsqueeze(loss.dim) if loss.reduction == "none" else gradient
        gradient = gradient if count is None else gradient / count
        scale = torch.where(target.valid, gradient.to(loss.dtype), 0)
        to_x = log_p.exp().mul_(target.total * scale)
        if log_p.shape[loss.dim]:
            to_x.scatter_add_(loss.dim, target.local, -target.peak * scale)
        if target.floor is not None:
            to_x.addcmul_(target.floor, scale, value=-1)
        return to_x.to(ctx.dtype), None, None, None, None, None


def _cross_entropy(
    micro_batch: Any, x: Tensor, labels: Tensor, weight: Tensor | None, *, number: int, **fixed: Any
) -> Any:
    count = micro_batch.counts.get(number)
    return _CrossEntropy.apply(x, labels, weight, count, fixed["loss"], fixed["shard"])


def _count_labels(labels: Tensor, weight: Tensor | None, *, loss: Loss, shard: _Shard) -> Tensor:
    return _Target(labels, weight, loss, shard).weight.sum(dtype=torch.float64)


@dataclass(frozen=True)
class CrossEntropy:
    """A kernel."""

    loss: Loss

    def _fixed(self, site: Site) -> dict[str, Any]:
        dim = self.loss.dim
        shard = _Shard(
            Rows.at(site, (dim,)),
            site.count([dim]),
            site.inputs[0].factors(dim, site.rank.at),
            site.group(site.summed_axes),
            site.output_dtypes[0],
        )
        return {"loss": self.loss, "shard": shard}

    def __call__(
        self, site: Site, x: fx.Node, labels: fx.Node, weight: fx.Node | None = None
    ) -> fx.Node:
        inputs = (site.writer.micro_batch, x, labels, weight)
        return site.call(_cross_entropy, *inputs, number=site.number, **self._fixed(site))

    def count(self, site: Site, labels: fx.Node, weight: fx.Node | None = None) -> fx.Node:
        """What this rank's rows of one micro-batch add to the divisor of a mean."""
        return site.call(_count_labels, labels, weight, **self._fixed(site))
