"""Generates the code of one rank from a captured graph and its schedule."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from shardwright._capture.capture import Captured
from shardwright._capture.constants import Constants
from shardwright._capture.ir import Op, Value
from shardwright._layout import Layout
from shardwright._runtime import parameters, regather
from shardwright._runtime.groups import Rank
from shardwright._runtime.site import Site, Writer
from shardwright._runtime.steps import Move, Step

aten = torch.ops.aten


@dataclass(frozen=True)
class Program:
    code: fx.GraphModule  # From a seed, Notes and the tensors, to the outputs and the new buffers.
    tensors: Sequence[str | Tensor]  # Each a table, or the name of a parameter, buffer or input.
    endings: Sequence[Layout]  # Of the outputs.


@dataclass
class _Copy:
    """A value in one layout. If it is dropped after the forward pass, `recipe` makes it again."""

    node: fx.Node
    layout: Layout
    recipe: fx.Node | None = None
    remade: list[fx.Node] = field(default_factory=list)  # Before any reader's backward pass.


def _cast(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).contiguous()


def _view(x: Tensor, *, views: Sequence[tuple[Any, Sequence[int]]]) -> Tensor:
    for function, argument in views:
        x = function(x, argument)
    return x


def _begin(notes: regather.Notes, copies: Sequence[tuple[Tensor, regather.Recipe]]) -> None:
    notes.begin(copies)


def _end(notes: regather.Notes, recipes: Sequence[regather.Recipe], results: Any) -> list[Tensor]:
    return notes.end(recipes, results)


class _Generator:
    def __init__(
        self,
        captured: Captured,
        schedule: Mapping[str, Any],
        writer: Writer,
        stored_dtypes: Mapping[str, torch.dtype],
    ) -> None:
        self._captured, self._schedule, self._writer = captured, schedule, writer
        self._stored_dtypes = stored_dtypes
        self._planned = {each["name"]: each for each in schedule["values"]}
        self._axis_names = [axis["name"] for axis in schedule["mesh"]["axes"]]
        self._ops = {op.name: op for op in captured.ops}
        results = [value for op in captured.ops for value in op.outputs]
        sources = [*captured.inputs.values(), *captured.parameters, *captured.constants]
        self._values = {value.name: value for value in sources + results}
        self._nodes: dict[Value, fx.Node] = {}
        self._held: dict[Value, _Copy] = {}
        self._constants = Constants()
        self._step = functools.cache(functools.partial(Step, rank=writer.rank))

    def run(self) -> Program:
        for number, planned in enumerate(self._schedule["operators"]):
            self._run_operator(number, self._ops[planned["name"]], planned["inputs"])
        ends = [self._read(read) for read in self._schedule["outputs"]]
        ended = {x: end.node for x, end in zip(self._captured.outputs, ends, strict=True)}
        buffers = [ended.get(x) or self._source(x) for x in self._captured.new_buffers.values()]
        self._writer.graph.output(([end.node for end in ends], buffers))
        code = fx.GraphModule(torch.nn.Module(), self._writer.graph)
        return Program(code, self._writer.tensors, [end.layout for end in ends])

    def _layout(self, text: str, value: Value) -> Layout:
        return Layout.parse(text, value.shape, self._writer.rank.mesh)

    def _source(self, value: Value) -> fx.Node:
        if value not in self._nodes:
            self._nodes[value] = self._load(value)
        return self._nodes[value]

    def _load(self, value: Value) -> fx.Node:
        writer = self._writer
        if value.known:
            return writer.tensor(self._constants.full(value).contiguous().to(writer.rank.device))
        if value.formula is None:
            # Here and not at the start, so that autograd hands over each gradient when it is ready.
            return writer.call(parameters.local, writer.tensor(value.name), number=len(self._nodes))

        def operand(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return self._source(leaf)
            return writer.rank.device if isinstance(leaf, torch.device) else leaf

        target, args, kwargs, index = value.formula
        args, kwargs = pytree.tree_map(operand, (args, dict(kwargs)))
        result = writer.call(target, *args, **kwargs)
        returns = target._schema.returns
        several = len(returns) > 1 or isinstance(returns[0].type, torch.ListType)
        return writer.item(result, index) if several else result

    def _recipe(self, copy: _Copy, moves: Sequence[Move], again: bool) -> fx.Node | None:
        if not again:
            return None
        return self._writer.call(regather.Recipe, copy.recipe or copy.node, moves=moves)

    def _follow(self, copy: _Copy, route: Mapping[str, Any] | None, value: Value) -> _Copy:
        node, layout, steps = copy.node, copy.layout, []
        for planned in route["steps"] if route else ():
            axes = tuple(self._axis_names.index(name) for name in planned["axes"])
            after = self._layout(planned["layout"], value)
            steps.append(self._step(layout, after, axes))
            node, layout = self._writer.call(steps[-1], node), after
        if route is None or not any(step.copies for step in steps):
            return _Copy(node, layout, copy.recipe, copy.remade)
        recipe = self._recipe(copy, [step.forward for step in steps], route["regather"])
        return _Copy(node, layout, recipe, copy.remade)

    def _hold(self, value: Value) -> _Copy:
        planned = self._planned[value.name]
        copy = _Copy(self._source(value), self._layout(planned["layout"], value))
        if self._stored_dtypes.get(value.name, value.dtype) != value.dtype:
            # Only the master weights last through the step; their cast is made again.
            node = self._writer.call(_cast, copy.node, dtype=value.dtype)
            cast = functools.partial(_cast, dtype=value.dtype)
            copy = _Copy(node, copy.layout, self._recipe(copy, [cast], again=True))
        copy = self._follow(copy, planned.get("to_stored"), value)
        copy = self._follow(copy, planned.get("to_held"), value)
        if copy.recipe and planned.get("to_held", {}).get("regather"):
            copy.remade = [copy.recipe]
        return copy

    def _read(self, read: Mapping[str, Any]) -> _Copy:
        value = self._values[read["value"]]
        if value not in self._held:
            self._held[value] = self._hold(value)
        held = self._held[value]
        if value.trained and not read["gradient"]:
            node = self._writer.call(aten.detach.default, held.node)
            held = _Copy(node, held.layout, held.recipe, held.remade)
        copy = self._follow(held, read["route"], value)
        views = []
        for view in read["views"]:
            op = self._ops[view["operator"]]
            value = op.outputs[0]
            shape = self._layout(view["layout"], value).local_shape(self._writer.rank.at)
            views.append(
                (aten.permute.default, op.attrs["perm"])
                if op.type == "transpose"
                else (aten.reshape.default, list(shape))
            )
            copy.node = self._writer.call(views[-1][0], copy.node, views[-1][1])
        if views and copy.recipe and read["saved"]:  # A reshape may have had to copy.
            copy.recipe = self._recipe(copy, [functools.partial(_view, views=views)], again=True)
        copy.layout = self._layout(read["layout"], value)
        return copy

    def _run_operator(self, number: int, op: Op, reads: Sequence[Mapping[str, Any]]) -> None:
        writer = self._writer
        copies = [self._read(read) for read in reads]
        saved = [copy for copy, read in zip(copies, reads, strict=True) if read["saved"]]
        noted = [(copy.node, copy.recipe) for copy in saved if copy.recipe]
        recipes = [r for copy in saved for r in copy.remade] + [recipe for _, recipe in noted]
        layouts = [self._layout(self._planned[x.name]["layout"], x) for x in op.outputs]
        dtypes = [[value.dtype for value in values] for values in (op.inputs, op.outputs)]
        site = Site(writer, number, [copy.layout for copy in copies], layouts, *dtypes)
        if recipes:
            writer.call(_begin, writer.notes, noted)
        result = op.kernel(site, *(copy.node for copy in copies))
        if recipes:
            result = writer.call(
                _end, writer.notes, recipes, [result] if len(layouts) == 1 else result
            )
        for index, value in enumerate(op.outputs):
            several = recipes or len(layouts) > 1
            self._nodes[value] = writer.item(result, index) if several else result


def generate(
    captured: Captured,
    schedule: Mapping[str, Any],
    rank: Rank,
    stored_dtypes: Mapping[str, torch.dtype],
    dropout: bool,
) -> Program:
    with torch.device("cpu"):
        return _Generator(captured, schedule, Writer(rank, dropout), stored_dtypes).run()
