"""Where one operator runs in the generated graph, as its kernel sees it."""

import functools
import math
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from shardwright._runtime import late
from shardwright._spmd.groups import Group, Rank
from shardwright._spmd.layout import Axes, Layout, Shape

# Takes a Site and a node for each input. Returns the node of the result, or of a list of them.
Kernel = Callable[..., fx.Node]


class Writer:
    """Builds one graph of a rank.

    It takes a seed, a SavedTensorHooks, a list of tensors, a MicroBatch, and the tensors that it
    is `given`.
    """

    def __init__(self, rank: Rank, dropout: bool = True, like: "Writer | None" = None) -> None:
        """A graph that is `like` another takes the same list."""
        self.rank = rank
        self.dropout = dropout
        self.graph = fx.Graph()
        self.seed, self.hooks, self.listed, self.micro_batch, self.given = map(
            self.graph.placeholder, ("seed", "hooks", "tensors", "micro_batch", "given")
        )
        # What the list holds: the name of a tensor of the call or the model, or a table.
        self.tensors: list[str | Tensor] = like.tensors if like else []
        self._places: dict[Hashable, int] = like._places if like else {}
        self.eager = False  # It cannot be compiled, as when shapes depend on the data.

    def call(self, function: Callable[..., Any], *args: Any, **fixed: Any) -> fx.Node:
        """`args` are nodes or literals; `fixed` may be any objects. Any of them may be Late."""
        args = late.replace(args, self.look_up)
        if isinstance(function, torch._ops.OpOverload):
            return self.graph.call_function(function, args, late.replace(fixed, self.look_up))
        name = getattr(function, "name", None) or function.__name__
        if late.is_in((function, fixed)):
            function, args = late.caller(function, fixed), (self.micro_batch, *args)
            fixed = {}
        return self._add(name, function, args, fixed)

    def look_up(self, key: Any) -> fx.Node:
        """Of a Late or a Size."""
        return self._add("look_up", late.look_up, (self.micro_batch,), {"key": key})

    def _add(self, name: str, function: Any, args: Any, fixed: dict[str, Any]) -> fx.Node:
        bound: Any = functools.partial(function, **fixed)
        bound.__name__, bound.__module__ = re.sub(r"\W", "_", name, flags=re.ASCII), "local"
        return self.graph.call_function(bound, args)

    def _listed(self, key: Hashable, make: Callable[[], str | Tensor]) -> fx.Node:
        if key not in self._places:
            self._places[key] = len(self.tensors)
            self.tensors.append(make())
        return self.item(self.listed, self._places[key])

    def tensor(self, name: str) -> fx.Node:
        return self._listed(name, lambda: name)

    def table(self, key: Hashable, make: Callable[[], Tensor]) -> fx.Node:
        return self._listed(("table", key), lambda: make().to(self.rank.device))

    def finish(self, results: Any) -> fx.GraphModule:
        self.graph.output(results)
        return fx.GraphModule(torch.nn.Module(), self.graph)

    def item(self, node: fx.Node, index: int) -> fx.Node:
        return self.graph.call_function(operator.getitem, (node, index))


@dataclass(frozen=True)
class Site:
    writer: Writer
    number: int  # Of the operator in the graph.
    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    input_dtypes: Sequence[torch.dtype]
    output_dtypes: Sequence[torch.dtype]
    # The dimension of the first input that micro-batches divide, and how many there are.
    batch: tuple[int, int] | None = None
    remakes_activation: bool = False  # The experts' activation function is to run again.

    def call(self, function: Callable[..., Any], *args: Any, **fixed: Any) -> fx.Node:
        return self.writer.call(function, *args, **fixed)

    @property
    def rank(self) -> Rank:
        return self.writer.rank

    def local_shape(self, layout: Layout) -> Shape:
        return layout.local_shape(self.rank.at)

    @property
    def result_shape(self) -> Shape:
        return self.local_shape(self.outputs[0])

    @property
    def empty(self) -> bool:
        """Whether an uneven split leaves this rank nothing of some operand."""
        operands = [*self.inputs, *self.outputs]
        return any(0 in self.local_shape(each) and 0 not in each.shape for each in operands)

    @property
    def summed_axes(self) -> Axes:
        """The axes that split a factor which is summed away."""
        split = {axis for layout in self.inputs for axis in layout.splits()}
        return tuple(axis for axis in sorted(split) if self.outputs[0].state(axis) == "P")

    def group(self, axes: Iterable[int]) -> Group | None:
        own = tuple(sorted(axes))
        return self.rank.group(own) if own else None

    def count(self, dims: Iterable[int]) -> int:
        """The elements along these dimensions of the whole first input, in all micro-batches."""
        batch_dim, parts = self.batch or (None, 1)
        return math.prod(self.inputs[0].shape[d] * (parts if d == batch_dim else 1) for d in dims)

    def stream(self, dims: Iterable[int] | None = None) -> int:
        """Of random numbers: one for each operator, and each shard of the result's `dims`."""
        shard = self.rank.mesh.position(self.rank.at, self.outputs[0].splits(dims))
        return self.number * self.rank.mesh.devices + shard
