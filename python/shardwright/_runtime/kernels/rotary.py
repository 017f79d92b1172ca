"""The rotary embedding: x * cos + cat(-x2, x1) * sin, where x1 and x2 are the halves of x."""

from typing import Any

import torch
from torch import Tensor

from shardwright._runtime.kernels.compiled import fused, traceable


@fused
def _rotate(x: Tensor, cos: Tensor, sin: Tensor, back: bool) -> Tensor:
    y, half = x * cos, x.shape[-1] // 2
    sines = [sin[..., :half], sin[..., half:]] if sin.shape[-1:] == x.shape[-1:] else [sin, sin]
    y[..., :half].addcmul_(x[..., half:], sines[back], value=1 if back else -1)
    y[..., half:].addcmul_(x[..., :half], sines[not back], value=-1 if back else 1)
    return y


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(gradient, cos, sin, True), None, None


@traceable()
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    y: Tensor = _Rotate.apply(x, cos, sin)
    return y
