"""Fused linear cross-entropy: the head's product and the loss, a chunk of the rows at a time.

The gradients of a summed loss are made in the forward pass, while each chunk's scores are at hand,
and the backward pass only scales them. Where that cannot be done, it makes the scores again.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from shardwright._runtime.kernels import loss as plain
from shardwright._runtime.kernels.loss import Loss, Shard, Softmax
from shardwright._runtime.op_context import Site
from shardwright._spmd.resharding import refuse_second_derivatives, unchanged

_CHUNKS = 8  # As ops_info/fused_kernels.h has it.


@dataclass(frozen=True)
class Head:
    transposed: bool  # Its weight is [features, classes].
    has_bias: bool
    dim: int  # Of the features, in the tensor that the loss is given in place of its scores.
    finish: Callable[[Tensor], Tensor] | None  # What is done to each score, such as a soft cap.


class _Chunks:
    """The scores of rows [tokens, features] by a matrix [classes, features], with gradients."""

    def __init__(self, operands: Sequence[Any], head: Head, wanted: Sequence[bool]) -> None:
        self._operands, self._head, self._trains = operands, head, any(wanted)
        pairs = zip(operands, wanted, strict=True)
        self.gradients = [torch.zeros_like(x) if own else None for x, own in pairs]

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        x, matrix, bias = self._operands
        size = max(-(-len(x) // _CHUNKS), 1)
        for start in range(0, len(x), size):
            self._rows = slice(start, start + size)
            yield self._rows, self._finished(functional.linear(x[self._rows], matrix, bias))

    def _finished(self, scores: Tensor) -> Tensor:
        if self._head.finish is None:
            return scores
        # The hooks that are set are for what lasts until the backward pass.
        as_it_is = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unchanged)
        with torch.set_grad_enabled(self._trains), as_it_is:
            self._ends = self._head.finish(scores.requires_grad_(self._trains)), scores
        return self._ends[0].detach()

    def take_back(self, gradient: Tensor) -> None:
        """That of the last chunk's scores."""
        if self._head.finish is not None:
            (gradient,) = torch.autograd.grad(*self._ends, gradient)
            del self._ends
        (x, matrix, _), (to_x, to_matrix, to_bias) = self._operands, self.gradients
        if to_x is not None:
            to_x[self._rows] = gradient @ matrix
        if to_matrix is not None:
            to_matrix.addmm_(gradient.T, x[self._rows])
        if to_bias is not None:
            to_bias.add_(gradient.sum_to_size(to_bias.shape))


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: tuple[Head, Loss, Shard, bool], *tensors: Tensor | None
    ) -> Tensor:
        head, loss, shard, training = settings
        *operands, labels, weight, count = tensors
        assert labels is not None
        if count is None and loss.reduction == "mean":
            count = plain.divisor(plain.Target(labels, weight, loss, shard), shard)
        # In fp16 they could underflow before the loss's scale reaches them.
        is_narrow = any(x is not None and x.dtype == torch.float16 for x in operands)
        early = training and loss.reduction != "none" and not is_narrow
        wanted = [early and needed for needed in ctx.needs_input_grad[1:4]]
        chunks = _Chunks(operands, head, wanted)
        losses, top, total = labels.new_empty(3, len(labels), 1, dtype=loss.dtype)
        by_row = losses.new_ones(()) if count is None else 1 / count
        for rows, scores in chunks:
            target = plain.checked_target(labels[rows], weight, loss, shard)
            softmax, losses[rows] = Softmax.of(scores, target, loss, shard)
            top[rows], total[rows] = softmax.top, softmax.total
            if any(wanted):
                chunks.take_back(softmax.gradient(target, by_row, loss, scores.dtype))
            del scores, softmax
        ctx.save_for_backward(*operands, labels, weight, count, top, total)
        ctx.settings, ctx.found = settings, chunks.gradients if early else None
        return plain.reduced(losses, count, loss, shard)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        *operands, labels, weight, count, top, total = ctx.saved_tensors
        (head, loss, shard, _), found, ctx.found = ctx.settings, ctx.found, None
        if found is not None:
            return None, *(x if x is None else x.mul_(gradient) for x in found), None, None, None
        chunks = _Chunks(operands, head, ctx.needs_input_grad[1:4])
        by_row = (gradient if count is None else gradient / count).expand(len(labels))[:, None]
        for rows, scores in chunks:
            target = plain.Target(labels[rows], weight, loss, shard)
            softmax = Softmax(scores, top[rows], total[rows])
            chunks.take_back(softmax.gradient(target, by_row[rows], loss, scores.dtype))
            del scores, softmax
        return None, *chunks.gradients, None, None, None


def _linear_cross_entropy(
    micro_batch: Any,
    x: Tensor,
    labels: Tensor,
    *rest: Tensor,
    number: int,
    head: Head,
    loss: Loss,
    shard: Shard,
) -> Tensor:
    *weights, matrix, bias = rest if head.has_bias else (*rest, None)
    assert matrix is not None
    matrix = matrix.T if head.transposed else matrix
    x = x.movedim(head.dim, -1).reshape(labels.numel(), x.shape[head.dim])
    if x.shape[1] != matrix.shape[1]:  # On the way it has been taken for scores, of an empty shard.
        x = functional.pad(x, (0, matrix.shape[1] - x.shape[1]))
    shard = dataclasses.replace(shard, rows=dataclasses.replace(shard.rows, dims=(1,)))
    settings = (head, dataclasses.replace(loss, dim=1), shard, torch.is_grad_enabled())
    given = (labels.flatten(), weights[0] if weights else None, micro_batch.counts.get(number))
    y: Tensor = _LinearCrossEntropy.apply(settings, x, matrix, bias, *given)
    return y.view(labels.shape) if loss.reduction == "none" else y


@dataclass(frozen=True)
class LinearCrossEntropy(plain.CrossEntropy):
    """A kernel. It takes the head's input in place of the scores, and last its weight and bias."""

    head: Head

    def __call__(self, site: Site, *inputs: fx.Node) -> fx.Node:  # type: ignore[override]
        fixed = {"number": site.number, "head": self.head, **self._fixed(site)}
        return site.call(_linear_cross_entropy, site.writer.micro_batch, *inputs, **fixed)
