"""Cross-entropy over split rows and split classes, with a mean over all ranks' labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from shardwright._runtime.kernels.compiled import fused, fuses
from shardwright._runtime.kernels.lookup import check_range, locate
from shardwright._runtime.kernels.rows import Rows
from shardwright._runtime.op_context import Site
from shardwright._spmd.groups import Group
from shardwright._spmd.layout import Factor

_PARTS = 8


@dataclass(frozen=True)
class Loss:
    dim: int  # Of the classes.
    reduction: str
    ignored: int
    smoothing: float
    dtype: torch.dtype  # To compute in.
    keeps_scores: bool = False  # For the backward pass, rather than log-probabilities in `dtype`.


@dataclass(frozen=True)
class Shard:
    rows: Rows
    classes: int
    factors: Sequence[Factor]
    counters: Group | None  # The ranks with the other rows.
    result: torch.dtype


class Target:
    """Each row's target: `peak` on its label, and under smoothing `floor` on every class."""

    def __init__(self, labels: Tensor, weight: Tensor | None, loss: Loss, shard: Shard) -> None:
        labels = labels.unsqueeze(loss.dim).long()
        self.valid = labels != loss.ignored
        self.labels = labels * self.valid
        self.weight = self.valid.to(loss.dtype)
        if weight is not None:
            self.weight = self.weight * weight[self.labels].to(loss.dtype)
        self.total = self.weight * (1 - loss.smoothing) if loss.smoothing else self.weight
        self.local, self.peak = self.labels, self.total
        if shard.rows.group is not None:
            self.local, found = locate(self.labels, shard.factors)
            self.peak = self.total * found
        self.floor = None
        if loss.smoothing:
            every = self.weight.new_ones(shard.classes) if weight is None else weight.to(loss.dtype)
            every = every * (loss.smoothing / shard.classes)
            self.total = self.total + self.valid * every.sum()
            own = every.view([factor.size for factor in shard.factors])
            own = own[tuple(slice(f.start, f.start + f.length) for f in shard.factors)]
            self.floor = own.reshape(own.numel(), *[1] * (labels.dim() - loss.dim - 1))

    def dot(self, scores: Tensor, dim: int, top: Tensor | None = None) -> Tensor:
        """With this rank's classes, less `top`."""
        if scores.shape[dim] == 0:
            return torch.zeros_like(self.peak)
        own = scores.gather(dim, self.local)
        # A score of minus infinity must count for nothing where the target is 0.
        own = torch.where(self.peak != 0, (own if top is None else own - top) * self.peak, 0)
        if self.floor is None:
            return own
        every = (scores if top is None else scores - top) * self.floor
        return own + torch.where(self.valid, every.sum(dim, keepdim=True), 0)


def divisor(target: Target, shard: Shard) -> Tensor:
    """Of a mean over all ranks' rows."""
    count = target.weight.sum(dtype=torch.float64)
    return count if shard.counters is None else shard.counters.all_reduce(count)


def reduced(losses: Tensor, count: Tensor | None, loss: Loss, shard: Shard) -> Tensor:
    if loss.reduction == "none":
        return losses.squeeze(loss.dim).to(shard.result, copy=True)
    total = losses.sum(dtype=torch.float64)
    return (total if count is None else total / count).to(shard.result)


@fused
def _log_softmax(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return torch.log_softmax(x, dim, dtype=dtype)


@fused
def _exp_sum(x: Tensor, top: Tensor, dim: int) -> Tensor:
    return (x - top).exp_().sum(dim, keepdim=True)


@fused
def _shifted(x: Tensor, top: Tensor, total: Tensor) -> Tensor:
    return (x - top).sub_(total.log())


@fused
def _unlabelled(
    x: Tensor,
    top: Tensor | None,
    factor: Tensor,
    scale: Tensor,
    floor: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient of every score but the labels'."""
    own = (x.exp() if top is None else (x - top).exp_()).mul_(factor)
    return (own if floor is None else own.addcmul_(floor, scale, value=-1)).to(dtype)


def _in_parts(function: Callable[..., Tensor], rows: Sequence[Any], *rest: Any) -> Tensor:
    """Of narrow scores that no compiler fuses, so that a wide copy of them all is never made."""
    x = rows[0]
    if fuses(x) or type(x) is not Tensor or x.element_size() > 2 or x.dim() < 2 or len(x) < 2:
        return function(*rows, *rest)
    result, size = None, -(-len(x) // _PARTS)
    for start in range(0, len(x), size):
        part = function(*(each[start : start + size] for each in rows), *rest)
        result = part.new_empty(len(x), *part.shape[1:]) if result is None else result
        result[start : start + size] = part
    assert result is not None
    return result


class Softmax(NamedTuple):
    """The probabilities are exp(scores - top) / total. Without those two, exp(scores)."""

    scores: Tensor
    top: Tensor | None = None
    total: Tensor | None = None

    @staticmethod
    def of(x: Tensor, target: Target, loss: Loss, shard: Shard) -> tuple["Softmax", Tensor]:
        """Also returns the rows' losses."""
        top = shard.rows.extreme(x).to(loss.dtype)
        own = [_in_parts(_exp_sum, [x, top], loss.dim), target.dot(x, loss.dim, top)]
        total, picked = shard.rows.combine(torch.stack(own))
        return Softmax(x, top, total), target.total * total.log() - picked

    def gradient(self, target: Target, by_row: Tensor, loss: Loss, dtype: torch.dtype) -> Tensor:
        """Of the scores, from that of each row's loss."""
        scores, top, floor = self.scores, self.top, target.floor
        scale = torch.where(target.valid, by_row.to(loss.dtype), 0)
        factor = target.total * (scale if self.total is None else scale / self.total)
        found = _in_parts(_unlabelled, [scores, top, factor, scale], floor, dtype)
        if not scores.shape[loss.dim]:
            return found
        if dtype == loss.dtype:
            return found.scatter_add_(loss.dim, target.local, -target.peak * scale)
        # A label's two terms nearly cancel, so they are rounded together.
        floor = None if floor is None else floor.expand_as(scores).gather(loss.dim, target.local)
        own = scores.gather(loss.dim, target.local)
        own = _unlabelled(own, top, factor, scale, floor, loss.dtype) - target.peak * scale
        return found.scatter_(loss.dim, target.local, own.to(dtype))


def checked_target(labels: Tensor, weight: Tensor | None, loss: Loss, shard: Shard) -> Target:
    target = Target(labels, weight, loss, shard)
    check_range(target.labels, shard.classes, "a label is out of range for the classes")
    return target


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        labels: Tensor,
        weight: Tensor | None,
        count: Tensor | None,
        loss: Loss,
        shard: Shard,
    ) -> Tensor:
        target = checked_target(labels, weight, loss, shard)
        if shard.rows.group is None and not loss.keeps_scores:
            softmax = Softmax(_log_softmax(x, loss.dim, loss.dtype))
            losses = -target.dot(softmax.scores, loss.dim)
        else:
            softmax, losses = Softmax.of(x, target, loss, shard)
            softmax = softmax if loss.keeps_scores else Softmax(_shifted(*softmax))  # type: ignore[arg-type]
        if count is None and loss.reduction == "mean":
            count = divisor(target, shard)
        ctx.save_for_backward(count, *softmax)
        ctx.loss, ctx.target, ctx.dtype = loss, target, x.dtype
        return reduced(losses, count, loss, shard)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        count, *softmax = ctx.saved_tensors
        loss: Loss = ctx.loss
        gradient = gradient.unsqueeze(loss.dim) if loss.reduction == "none" else gradient
        gradient = gradient if count is None else gradient / count
        return Softmax(*softmax).gradient(ctx.target, gradient, loss, ctx.dtype), *[None] * 5


def _cross_entropy(
    micro_batch: Any, x: Tensor, labels: Tensor, weight: Tensor | None, *, number: int, **fixed: Any
) -> Any:
    count = micro_batch.counts.get(number)
    return _CrossEntropy.apply(x, labels, weight, count, fixed["loss"], fixed["shard"])


def _count_labels(labels: Tensor, weight: Tensor | None, *, loss: Loss, shard: Shard) -> Tensor:
    if weight is None:
        return (labels.long() != loss.ignored).sum(dtype=torch.float64)
    return Target(labels, weight, loss, shard).weight.sum(dtype=torch.float64)


@dataclass(frozen=True)
class CrossEntropy:
    """A kernel."""

    loss: Loss

    def _fixed(self, site: Site) -> dict[str, Any]:
        dim = self.loss.dim
        shard = Shard(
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
