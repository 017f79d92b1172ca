"""A mixture of experts. Where the experts are split, rows travel to them and back."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from shardwright._runtime.kernels.products import grouped_linear
from shardwright._runtime.op_context import Kernel, Site
from shardwright._spmd import resharding
from shardwright._spmd.groups import Group

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@torch.library.custom_op("shardwright::experts", mutates_args=())
def experts(
    x: Tensor, first: Tensor, second: Tensor, choice: Tensor, scores: Tensor, activation: str
) -> Tensor:
    """Stands for a module's experts while it is traced. See docs/formats.md."""
    return _experts(x, first, second, choice, scores, activation=activation, routing=None)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.activation = inputs[-1]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in ctx.saved_tensors]
        result = _experts(*inputs, activation=ctx.activation, routing=None)
    x, first, second, scores = torch.autograd.grad(result, [*inputs[:3], inputs[4]], gradient)
    return x, first, second, None, scores, None


experts.register_fake(lambda x, *rest: x.new_empty(x.shape))
experts.register_autograd(_backward, setup_context=_keep)


@dataclass(frozen=True)
class _Routing:
    group: Group
    experts: list[int]  # How many each member has.


def _perceptrons(x: Tensor, first: Tensor, second: Tensor, choice: Tensor, kind: str) -> Tensor:
    inner = grouped_linear(x, first, choice)
    if first.shape[1] == second.shape[2]:
        inner = ACTIVATIONS[kind](inner)
    else:
        gate, up = inner.chunk(2, -1)
        inner = ACTIVATIONS[kind](gate) * up
    result: Tensor = grouped_linear(inner, second, choice)
    return result


def _routed(
    x: Tensor, first: Tensor, second: Tensor, choice: Tensor, kind: str, routing: _Routing
) -> Tensor:
    group, own = routing.group, len(first)
    order = choice.flatten().argsort(stable=True)
    counts = choice.new_zeros(sum(routing.experts), dtype=torch.int64)
    counts.index_add_(0, choice.flatten().long(), torch.ones_like(order))
    arriving = group.start_all_to_all(counts, routing.experts, [own] * group.size)()
    if x.is_meta:  # It has no values to count.
        sent = received = [(len(order) + i) // group.size for i in range(group.size)]
    else:
        sizes = iter(torch.cat([counts, arriving]).tolist())
        sent = [sum(itertools.islice(sizes, n)) for n in routing.experts]
        received = [sum(itertools.islice(sizes, own)) for _ in routing.experts]
    numbers = torch.arange(own, device=x.device).repeat(group.size)
    numbers = numbers.repeat_interleave(arriving, output_size=sum(received))
    rows = x.flatten(0, -2).index_select(0, order // choice.shape[-1])
    rows = _perceptrons(
        resharding.exchanged(rows, group, sent, received), first, second, numbers, kind
    )
    rows = resharding.exchanged(rows, group, received, sent)
    return rows.index_select(0, order.argsort()).view(*choice.shape, x.shape[-1])


def _experts(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    choice: Tensor,
    scores: Tensor,
    *,
    activation: str,
    routing: _Routing | None,
) -> Tensor:
    if routing is None:
        y = _perceptrons(x.unsqueeze(-2), first, second, choice, activation)
    else:
        y = _routed(x, first, second, choice, activation, routing)
    return (y * scores.unsqueeze(-1)).sum(-2).to(x.dtype)


def kernel(activation: str) -> Kernel:
    def run(site: Site, *inputs: fx.Node) -> fx.Node:
        layout, routing = site.inputs[1], None
        if axes := tuple(layout.splits([0])):
            members = site.rank.mesh.group(site.rank.at, axes)
            routing = _Routing(site.rank.group(axes), [layout.local_shape(at)[0] for at in members])
            site.writer.eager = True
        return site.call(_experts, *inputs, activation=activation, routing=routing)

    return run
