"""A mixture of experts. Where the experts are split, rows travel to them and back."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, fx

from shardwright._runtime import replay
from shardwright._runtime.kernels.activations import ACTIVATIONS
from shardwright._runtime.kernels.custom import traced_whole
from shardwright._runtime.kernels.products import through_experts
from shardwright._runtime.op_context import Kernel, Site
from shardwright._spmd import resharding
from shardwright._spmd.groups import Group


class Perceptron(NamedTuple):
    """What each expert is. See docs/formats.md."""

    activation: str
    transposed: bool = False
    interleaved: bool = False
    weigh_input: bool = False
    limit: float = 0.0  # Of the gate from above, and of what it gates from both sides; 0 for none.
    slope: float = 0.0  # Within the sigmoid of gpt-oss's gate, which adds 1 to what it gates.

    @property
    def clamps(self) -> bool:
        return 0 < self.limit < math.inf

    def activate(self, x: Tensor, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[self.activation](x)
        gate, up = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
        if self.clamps:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.slope:
            return gate * torch.sigmoid(self.slope * gate) * (up + 1)
        return ACTIVATIONS[self.activation](gate) * up


class _Remade(Perceptron):
    """The backward pass runs its activation function again."""


@traced_whole
def experts(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    choice: Tensor,
    scores: Tensor,
    activation: str,
    transposed: bool = False,
    interleaved: bool = False,
    weigh_input: bool = False,
    limit: float = 0.0,
    slope: float = 0.0,
    first_bias: Tensor | None = None,
    second_bias: Tensor | None = None,
) -> Tensor:
    """Stands for a module's experts while it is traced."""
    form = Perceptron(activation, transposed, interleaved, weigh_input, limit, slope)
    biases = [bias for bias in (first_bias, second_bias) if bias is not None]
    return _experts(x, first, second, choice, scores, *biases, form=form, routing=None, adds=True)


@dataclass(frozen=True)
class _Routing:
    group: Group
    experts: list[int]  # How many each member has.


def _perceptrons(
    x: Tensor, weights: Sequence[Tensor], choice: Tensor, form: Perceptron, recipe: str
) -> Tensor:
    """The weights are two matrices, and perhaps their biases."""

    def project(x: Tensor, layer: int) -> Tensor:
        matrix, *bias = weights[layer::2]
        y = through_experts(x, matrix, choice, form.transposed, recipe)
        return y + bias[0].index_select(0, choice.flatten()).view(y.shape) if bias else y

    gated = weights[0].shape[1:].numel() != weights[1].shape[1:].numel()
    if isinstance(form, _Remade):
        return replay.through(
            lambda y: form.activate(y, gated), project(x, 0), lambda y: project(y, 1)
        )
    return project(form.activate(project(x, 0), gated), 1)


def _routed(
    x: Tensor,
    weights: Sequence[Tensor],
    choice: Tensor,
    form: Perceptron,
    recipe: str,
    routing: _Routing,
) -> Tensor:
    """x has one row for each token, or for each of its choices."""
    group, own = routing.group, len(weights[0])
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
    rows = x.flatten(0, -2).index_select(0, order // (choice.shape[-1] // x.shape[-2]))
    rows = _perceptrons(
        resharding.exchanged(rows, group, sent, received), weights, numbers, form, recipe
    )
    rows = resharding.exchanged(rows, group, received, sent)
    return rows.index_select(0, order.argsort()).view(*choice.shape, x.shape[-1])


def _experts(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    choice: Tensor,
    scores: Tensor,
    *biases: Tensor,
    form: Perceptron,
    routing: _Routing | None,
    adds: bool,
    recipe: str = "",
) -> Tensor:
    """Of the ranks that split the inner size, one `adds` the second bias."""
    weights = [first, second, *biases]
    if biases and not adds:
        weights[3] = weights[3] * 0  # Its gradient must still flow, to join collectives.
    rows, scores = x.unsqueeze(-2), scores.unsqueeze(-1)
    if form.weigh_input:
        rows = (rows * scores).to(x.dtype)
    if routing is None:
        y = _perceptrons(rows, weights, choice, form, recipe)
    else:
        y = _routed(rows, weights, choice, form, recipe, routing)
    return (y if form.weigh_input else y * scores).sum(-2).to(x.dtype)


def kernel(form: Perceptron, recipe: str = "") -> Kernel:
    def run(site: Site, *inputs: fx.Node) -> fx.Node:
        layout, routing = site.inputs[1], None
        if axes := tuple(layout.splits([0])):
            members = site.rank.mesh.group(site.rank.at, axes)
            routing = _Routing(site.rank.group(axes), [layout.local_shape(at)[0] for at in members])
            site.writer.eager = True
        adds = site.rank.mesh.position(site.rank.at, site.summed_axes) == 0
        own = _Remade(*form) if site.remakes_activation else form
        return site.call(_experts, *inputs, form=own, routing=routing, adds=adds, recipe=recipe)

    return run
