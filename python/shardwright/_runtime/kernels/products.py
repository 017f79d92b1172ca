"""Kernels for matrix products and convolutions."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from shardwright._runtime import deferral
from shardwright._runtime.kernels import float8
from shardwright._runtime.kernels.basic import unless_empty
from shardwright._runtime.kernels.compiled import traceable
from shardwright._runtime.op_context import Kernel, Site
from shardwright._runtime.weight_gradients import flat_rows
from shardwright._spmd import resharding

aten = torch.ops.aten


@traceable()
def _add_bias_once(y: Tensor, bias: Tensor, *, here: bool, trailing: int) -> Tensor:
    own = resharding.paired(
        bias, resharding.unchanged if here else torch.zeros_like, resharding.unchanged
    )
    return y + own.reshape((*bias.shape, *[1] * trailing))


def add_bias(site: Site, y: fx.Node, bias: fx.Node, trailing: int = 0) -> fx.Node:
    """After a split contraction one rank adds it, and every rank gets the whole of its gradient."""
    here = site.rank.mesh.position(site.rank.at, site.summed_axes) == 0
    return site.call(_add_bias_once, y, bias, here=here, trailing=trailing)


def with_bias(fused: Kernel, product: Kernel, trailing: int = 0) -> Kernel:
    """The third input is a bias, which broadcasts with `trailing` dimensions after its own."""

    def kernel(site: Site, a: fx.Node, b: fx.Node, bias: fx.Node) -> fx.Node:
        if not site.summed_axes:
            return unless_empty(fused)(site, a, b, bias)
        y = unless_empty(product)(dataclasses.replace(site, inputs=site.inputs[:2]), a, b)
        return add_bias(site, y, bias, trailing)

    return kernel


def convolution(
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
) -> Kernel:
    def kernel(site: Site, x: fx.Node, weight: fx.Node, bias: fx.Node | None = None) -> fx.Node:
        channels = site.local_shape(site.outputs[0] if transposed else site.inputs[0])[1]
        groups = channels // site.local_shape(site.inputs[1])[1]
        window = (stride, padding, dilation, transposed, output_padding, groups)
        return site.call(aten.convolution.default, x, weight, bias, *window)

    return kernel


def _by_expert(x: Tensor, experts: int, choice: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each expert, its rows of the result and the rows of x that they come from."""
    rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(x.shape[:-1])
    sources = rows.expand(choice.shape).reshape(-1)
    flat = choice.reshape(-1)
    counts = flat.new_zeros(experts).index_add_(0, flat, torch.ones_like(flat)).tolist()
    for expert, own in enumerate(flat.argsort(stable=True).split(counts)):
        yield expert, own, sources[own]


@torch.library.custom_op("shardwright::grouped_linear", mutates_args=())
def grouped_linear(x: Tensor, weight: Tensor, choice: Tensor, recipe: str = "") -> Tensor:
    """Rows [..., in], each through the weight of [experts, out, in] that `choice` names."""
    y = x.new_empty(choice.numel(), weight.shape[1])
    rows = flat_rows(x)
    for expert, own, sources in _by_expert(x, len(weight), choice):
        y[own] = float8.product(rows[sources], weight[expert].T, recipe, "output")
    return y.view(*choice.shape, weight.shape[1])


@torch.library.custom_op("shardwright::grouped_linear_to_rows", mutates_args=())
def _to_rows(
    gradient: Tensor, weight: Tensor, choice: Tensor, shape: list[int], recipe: str
) -> Tensor:
    returned, result = flat_rows(gradient), gradient.new_zeros(shape)
    for expert, own, sources in _by_expert(result, len(weight), choice):
        found = float8.product(returned[own], weight[expert], recipe, "grad_input")
        flat_rows(result).index_add_(0, sources, found)
    return result


@torch.library.custom_op("shardwright::grouped_linear_to_weight", mutates_args=())
def _to_weight(
    gradient: Tensor, x: Tensor, choice: Tensor, shape: list[int], recipe: str
) -> Tensor:
    rows, returned, result = flat_rows(x), flat_rows(gradient), gradient.new_empty(shape)
    for expert, own, sources in _by_expert(x, len(result), choice):
        result[expert] = float8.product(returned[own].T, rows[sources], recipe, "grad_weight")
    return result


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """Each of x and the weight serves only the other's gradient."""
    x, weight, choice, ctx.recipe = inputs
    ctx.shapes = list(x.shape), list(weight.shape)
    ctx.save_for_backward(
        x if weight.requires_grad else None, weight if x.requires_grad else None, choice
    )


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, choice = ctx.saved_tensors
    return (
        None if weight is None else _to_rows(gradient, weight, choice, ctx.shapes[0], ctx.recipe),
        None if x is None else _to_weight(gradient, x, choice, ctx.shapes[1], ctx.recipe),
        None,
        None,
    )


grouped_linear.register_fake(
    lambda x, weight, choice, recipe="": x.new_empty(*choice.shape, weight.shape[1])
)
_to_rows.register_fake(lambda gradient, weight, choice, shape, recipe: gradient.new_empty(shape))
_to_weight.register_fake(lambda gradient, x, choice, shape, recipe: gradient.new_empty(shape))
grouped_linear.register_autograd(_backward, setup_context=_save)


def through_experts(
    x: Tensor, weight: Tensor, choice: Tensor, transposed: bool = False, recipe: str = ""
) -> Tensor:
    """`grouped_linear`, with a weight's gradient that can wait."""

    def turned(matrices: Tensor) -> Tensor:
        return matrices.mT if transposed else matrices

    shape = list(turned(weight).shape)
    return deferral.product(
        lambda own: grouped_linear(x, turned(own), choice, recipe),
        weight,
        (lambda gradient, *data: turned(_to_weight(gradient, *data, shape, recipe)), [x, choice]),
    )
