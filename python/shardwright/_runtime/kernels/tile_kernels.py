"""Attention of some queries over some keys, by the best kernel that the device has.

Each also gives its rows' log-sum-exp, by which results for different keys are merged. Going
backward it takes the merged result and log-sum-exp, and gives its share of the gradients.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from shardwright._runtime.kernels.rows import at_least_32_bits

aten = torch.ops.aten

# What the memory-efficient kernel needs, in elements: of a bias's rows, and of the log-sum-exp's.
_BIAS_ALIGNMENT, _SUM_ALIGNMENT = 16, 1 if torch.version.hip else 32


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    causal: bool  # Then there are as many keys as queries.
    window: int  # Only for Flash.
    scale: float
    dropout: float


class Kernel(Protocol):
    def forward(self, x: Operands) -> Sequence[Tensor]:
        """The result, the log-sum-exp, and any state of its dropout."""

    def backward(self, x: Operands, gradient: Tensor, y: Tensor, sums: Tensor) -> Sequence[Tensor]:
        """The gradients of q, k and v, and perhaps of the bias. It draws what `forward` did."""


def _padded(x: Tensor, size: int) -> Tensor:
    x = functional.pad(x, (0, size - x.shape[-1])) if size > x.shape[-1] else x
    return x if x.stride(-1) == 1 else x.contiguous()


class Cpu:
    """It takes keys and values of one size."""

    def forward(self, x: Operands) -> Sequence[Tensor]:
        size = max(x.k.shape[3], x.v.shape[3])
        y, sums = aten._scaled_dot_product_flash_attention_for_cpu.default(
            *(_padded(t, size) for t in x[:3]), 0.0, x.causal, attn_mask=x.bias, scale=x.scale
        )
        return y if size == x.v.shape[3] else y[..., : x.v.shape[3]].clone(), sums

    def backward(self, x: Operands, gradient: Tensor, y: Tensor, sums: Tensor) -> Sequence[Tensor]:
        size = max(x.k.shape[3], x.v.shape[3])
        tensors = [_padded(t, size) for t in (gradient, *x[:3], y)]
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *tensors, sums, 0.0, x.causal, attn_mask=x.bias, scale=x.scale
        )
        return [own[..., : t.shape[3]] for own, t in zip(found, x[:3], strict=True)]


class Flash:
    """It takes a window and grouped heads, but no bias."""

    def _call(self, operator: torch._ops.OpOverload, x: Operands, *args: object) -> list[Tensor]:
        window = {"window_size_left": x.window - 1, "window_size_right": 0} if x.window else {}
        return list(operator(*args, scale=x.scale, **window))

    def _sizes(self, x: Operands) -> tuple[object, ...]:
        return None, None, x.q.shape[2], x.k.shape[2], x.dropout, x.causal

    def forward(self, x: Operands) -> Sequence[Tensor]:
        args = (*(t.transpose(1, 2) for t in x[:3]), *self._sizes(x), False)
        y, *rest = self._call(aten._flash_attention_forward.default, x, *args)
        return y.transpose(1, 2), *rest[:3]

    def backward(self, x: Operands, gradient: Tensor, y: Tensor, sums: Tensor) -> Sequence[Tensor]:
        unused = [y.new_empty(2, dtype=torch.uint64), y.new_empty((), dtype=torch.uint64)]
        state = self.forward(x)[2:] if x.dropout else unused
        tensors = [t.transpose(1, 2) for t in (gradient, *x[:3], y)]
        args = (*tensors, sums.contiguous(), *self._sizes(x), *state)
        found = self._call(aten._flash_attention_backward.default, x, *args)
        return [t.transpose(1, 2) for t in found]


class Efficient:
    """It takes a bias and fp32, but needs a key head for each query head."""

    def _operands(self, x: Operands) -> tuple[Tensor | None, ...]:
        group, keys, bias = x.q.shape[1] // x.k.shape[1], x.k.shape[2], x.bias
        if bias is not None:
            bias = functional.pad(bias.expand(-1, -1, -1, keys), (0, -keys % _BIAS_ALIGNMENT))
            bias = bias.contiguous()[..., :keys].expand(*x.q.shape[:3], keys)
        return x.q, *(t.repeat_interleave(group, 1) if group > 1 else t for t in x[1:3]), bias

    def forward(self, x: Operands) -> Sequence[Tensor]:
        y, sums, *state = aten._scaled_dot_product_efficient_attention.default(
            *self._operands(x), True, x.dropout, x.causal, scale=x.scale
        )
        return y, sums[..., : x.q.shape[2]], *state

    def backward(self, x: Operands, gradient: Tensor, y: Tensor, sums: Tensor) -> Sequence[Tensor]:
        unused = [torch.empty((), dtype=torch.int64, device="cpu")] * 2
        state = self.forward(x)[2:] if x.dropout else unused
        sums = functional.pad(sums, (0, -sums.shape[2] % _SUM_ALIGNMENT), value=math.inf)
        given = (y.transpose(1, 2).contiguous().transpose(1, 2), sums.contiguous(), *state)
        settings = (x.dropout, [True, True, True, False], x.causal)
        to_q, *found = aten._scaled_dot_product_efficient_attention_backward.default(
            gradient, *self._operands(x), *given, *settings, scale=x.scale
        )
        if x.k.shape[1] == x.q.shape[1]:
            return to_q, *found[:2]
        return to_q, *(t.unflatten(1, (x.k.shape[1], -1)).sum(2) for t in found[:2])


class Plain(NamedTuple):
    """It writes out its scores, and takes anything but `causal`."""

    cap: float
    trains_bias: bool
    # Its keys are all that its queries have. A finite bias that hides every one of them then gives
    # equal weights, which the log-sum-exp is too coarse to tell.
    complete: bool

    def _scores(self, x: Operands) -> Tensor:
        """Before the bias, over the cap."""
        q = (x.q * (x.scale / (self.cap or 1))).reshape(*x.k.shape[:2], -1, x.q.shape[3])
        scores = (q @ x.k.mT).view(*x.q.shape[:3], -1)
        return scores.tanh_() if self.cap else scores

    def _biased(self, x: Operands, scores: Tensor) -> Tensor:
        return (
            scores * (self.cap or 1) if x.bias is None else x.bias.add(scores, alpha=self.cap or 1)
        )

    def _kept(self, x: Operands, like: Tensor) -> Tensor:
        kept = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        return kept.bernoulli_(1 - x.dropout).div_(1 - x.dropout or 1)

    def _grouped(self, x: Operands, rows: Tensor) -> Tensor:
        return rows.reshape(*x.k.shape[:2], -1, rows.shape[3])

    def forward(self, x: Operands) -> Sequence[Tensor]:
        scores = self._biased(x, self._scores(x))
        top, weights = scores.amax(3).to(at_least_32_bits(x.q.dtype)), scores.softmax(3)
        sums, sees_nothing = top - weights.amax(3).to(top.dtype).log(), top == -math.inf
        weights = weights.mul_(self._kept(x, weights)) if x.dropout else weights
        y = (self._grouped(x, weights) @ x.v).view(*x.q.shape[:3], -1)
        return y.masked_fill_(sees_nothing[..., None], 0), sums.masked_fill_(
            sees_nothing, -math.inf
        )

    def backward(self, x: Operands, gradient: Tensor, y: Tensor, sums: Tensor) -> Sequence[Tensor]:
        scores = self._scores(x)
        weights = self._biased(x, scores).sub_(sums.unsqueeze(3)).exp_()
        if self.complete:
            weights.div_(weights.sum(3, keepdim=True).clamp_(min=0.5))
        kept = self._kept(x, weights) if x.dropout else None
        returned = self._grouped(x, gradient)
        to_v = self._grouped(x, weights if kept is None else weights * kept).mT @ returned
        to_weights = (returned @ x.v.mT).view(weights.shape)
        to_weights = to_weights if kept is None else to_weights.mul_(kept)
        mean = (gradient * y).sum(3, keepdim=True, dtype=sums.dtype)
        to_scores = weights.mul_(to_weights.sub_(mean))
        del weights, to_weights, kept
        trained = [x.bias] if self.trains_bias and x.bias is not None else []
        to_bias = [to_scores.sum_to_size(bias.shape) for bias in trained]
        to_scores = aten.tanh_backward(to_scores, scores) if self.cap else to_scores
        to_scores = self._grouped(x, to_scores)
        to_k = to_scores.mT @ self._grouped(x, x.q * x.scale)
        return (to_scores @ x.k).view(x.q.shape).mul_(x.scale), to_k, to_v, *to_bias


def fused_kernel(q: Tensor, k: Tensor, v: Tensor, dropout: float, biased: bool) -> Kernel | None:
    """None if the device has none for these operands."""
    if q.is_cpu:
        return None if dropout else Cpu()
    if not q.is_cuda:
        return None
    # PyTorch pads flash attention's heads before it calls that kernel.
    may_flash = not biased and q.shape[3] % 8 == 0
    grouped = cuda.SDPAParams(q, k, v, None, dropout, False, True)
    if may_flash and cuda.can_use_flash_attention(grouped):
        return Flash()
    one = cuda.SDPAParams(q[:, :1], k[:, :1], v[:, :1], None, dropout, False, False)
    return Efficient() if cuda.can_use_efficient_attention(one) else None
