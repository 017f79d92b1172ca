"""Has a linear layer add each micro-batch's gradient to its weight's within the product, as
Megatron's gradient accumulation fusion does. No second tensor of the weight's size is then made."""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from shardwright._runtime import parameters
from shardwright._runtime.weight_gradients import flat_rows

aten = torch.ops.aten

_FEWEST_ELEMENTS = 1 << 17  # For fewer, a node in Python takes longer than it saves.


class _Accumulate(torch.autograd.Function):
    """Follows a product that has had its weight detached."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, weight: Tensor, x: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(x)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        factors, total = (flat_rows(gradient).T, flat_rows(*ctx.saved_tensors)), ctx.weight.grad
        to_y = gradient if ctx.needs_input_grad[0] else None
        if total is None:
            return to_y, torch.mm(*factors), None
        total.addmm_(*factors)
        return to_y, None, None


def _linear(x: Tensor, weight: Tensor, *bias: Any, **named: Any) -> Any:
    """Only a weight whose gradient stays where it is comes as a leaf."""
    is_large = weight.numel() >= _FEWEST_ELEMENTS and weight.dim() == 2 and not weight.is_complex()
    if not (is_large and weight.is_leaf and weight.requires_grad and torch.is_grad_enabled()):
        return aten.linear.default(x, weight, *bias, **named)
    y = aten.linear.default(x, weight.detach(), *bias, **named)
    return _Accumulate.apply(y, weight, x.detach())


def fuse(graph: fx.Graph) -> None:
    bound: Any = functools.partial(_linear)
    bound.__name__, bound.__module__ = "accumulating_linear", "local"
    for node in graph.nodes:
        if node.target is aten.linear.default and not node.meta.get("replayed"):
            maker = getattr(node.args[1].target, "func", None)
            node.target = bound if maker is parameters.local else node.target
