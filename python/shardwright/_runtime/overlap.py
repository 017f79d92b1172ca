"""For `overlap=tp`: moves an activation's collective into the linear layers that make or read it.

The schedule then has a layer whose result is already reduced, or one operator for all the layers
that read a gathered input.
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from shardwright._capture.ir import Op, Value
from shardwright._runtime.kernels import collective_products
from shardwright._runtime.kernels.collective_products import Exchange, Form
from shardwright._runtime.op_context import Kernel, Site
from shardwright._spmd.layout import Axes, Layout, Mesh

aten = torch.ops.aten
Fields = dict[str, Any]

_MOST_SHAPES = 8  # For which a kernel keeps its exchange.


def _with_state(layout: Layout, axes: Axes, state: str) -> Layout:
    shape, own = tuple(layout.shape), enumerate(layout.placements)
    return Layout(layout.mesh, shape, tuple(state if axis in axes else x for axis, x in own))


def _reducing(axes: Axes, form: Form) -> Kernel:
    exchanges = functools.lru_cache(_MOST_SHAPES)(Exchange)

    def kernel(site: Site, *inputs: fx.Node) -> fx.Node:
        site.writer.eager = True
        before, rank = _with_state(site.outputs[0], axes, "P"), site.rank
        summed = dataclasses.replace(site, outputs=[before]).summed_axes
        return site.call(
            collective_products.reduced_linear,
            *inputs,
            exchange=exchanges(before, site.outputs[0], axes, rank),
            form=form,
            adds=rank.mesh.position(rank.at, summed) == 0,
        )

    return kernel


def _listed(*results: Any) -> list[Any]:
    return list(results)


def _gathering(
    axes: Axes, form: Form, biased: Sequence[bool], activations: Sequence[Sequence[Op]]
) -> Kernel:
    """It takes the input, the layers' weights, and then the biases of those that have one."""
    exchanges = functools.lru_cache(_MOST_SHAPES)(Exchange)

    def kernel(site: Site, x: fx.Node, *parameters: fx.Node) -> fx.Node:
        site.writer.eager = True
        exchange = exchanges(
            site.inputs[0], _with_state(site.inputs[0], axes, "R"), axes, site.rank
        )
        shapes = [list(site.local_shape(layout)) for layout in site.outputs]
        weights, biases, results = parameters[: len(biased)], iter(parameters[len(biased) :]), []
        made = site.call(
            collective_products.gathered_linears, x, *weights, exchange=exchange, form=form
        )
        for i, (layout, dtype) in enumerate(zip(site.outputs, site.output_dtypes, strict=True)):
            y = site.call(aten.reshape.default, site.writer.item(made, i), shapes[i])
            y = site.call(aten.add.Tensor, y, next(biases)) if biased[i] else y
            after = Site(site.writer, site.number, [layout], [layout], [dtype], [dtype])
            for activation in activations[i]:
                y = activation.kernel(after, y)
            results.append(y)
        return results[0] if len(results) == 1 else site.call(_listed, *results)

    return kernel


class _Rewriter:
    def __init__(self, ops: dict[str, Op], schedule: Mapping[str, Any], mesh: Mesh) -> None:
        self._ops, self._mesh = ops, mesh
        self._axis_names = [axis["name"] for axis in schedule["mesh"]["axes"]]
        self.values = {each["name"]: dict(each) for each in schedule["values"]}
        self.operators = [x | {"inputs": [*map(dict, x["inputs"])]} for x in schedule["operators"]]
        # By value: each operator that reads it, and how. The step's outputs have no operator.
        self._readers: dict[str, list[tuple[Fields, Fields]]] = collections.defaultdict(list)
        for planned in (*self.operators, {"inputs": schedule["outputs"]}):
            for read in planned["inputs"]:
                self._readers[read["value"]].append((planned, read))

    def _is_layer(self, planned: Fields) -> bool:
        """A replay runs single operators again, and would repeat their collectives."""
        op = self._ops[planned["name"]]
        if op.type not in ("linear", "matmul") or "RESULTS" in planned.get("replay", ""):
            return False
        ranks = [x.rank for x in op.inputs]
        is_real = op.inputs[0].dtype.is_floating_point and len(op.outputs) == 1
        return is_real and ranks[0] > 1 and ranks[1:] in ([2], [2, 1])

    def _route(self, maker: Fields, x: Value) -> tuple[Fields, str] | None:
        """What holds the route that all of x's readers share, and its key. They must run in the
        block of x's maker."""
        readers, own = self._readers[x.name], self.values[x.name]
        if not readers or any(planned.get("block") != maker["block"] for planned, _ in readers):
            return None
        holder, key = (own, "to_held") if "to_held" in own else (readers[0][1], "route")
        return (holder, key) if holder[key]["steps"] and not holder[key]["repeated"] else None

    def _axes(self, x: Value, step: Fields, whole: str, other: str, state: str) -> Axes:
        """Those of a step between two layouts, of which the `whole` one has that `state` on them.
        Empty unless the `other` has them split or invariant, and both keep the features whole."""
        axes = tuple(map(self._axis_names.index, step["axes"]))
        wide, narrow = (Layout.parse(text, x.shape, self._mesh) for text in (whole, other))
        suits = narrow.state(axes[0]) in "SI" and not narrow.splits([x.rank - 1])
        return axes if suits and _with_state(narrow, axes, state) == wide else ()

    def _form(self, layers: Sequence[Fields], regathers: bool = False) -> Form:
        transposed = tuple(self._ops[x["name"]].type == "matmul" for x in layers)
        recipe = layers[0].get("recipe", "")
        narrow = bool(recipe) and layers[0]["inputs"][0]["saved_narrow"]
        return Form(transposed, recipe, narrow, regathers)

    def reduce_in(self, layer: Fields) -> None:
        op = self._ops[layer["name"]]
        y, found = op.outputs[0], self._route(layer, op.outputs[0])
        if found is None or layer["fused"] or not self._is_layer(layer):
            return
        (holder, key), own = found, self.values[y.name]
        step, *rest = holder[key]["steps"]
        axes = self._axes(y, step, own["layout"], step["layout"], "P")
        if axes and not holder[key]["regather"]:
            own["layout"], holder[key] = step["layout"], holder[key] | {"steps": rest}
            self._ops[op.name] = dataclasses.replace(
                op, kernel=_reducing(axes, self._form([layer]))
            )
            layer["exchanges_along"] = axes

    def _can_join(self, planned: Fields, read: Fields, x: Value, first: Fields) -> bool:
        op = self._ops[planned["name"]]
        views = [self._ops[view["operator"]] for view in read["views"]]
        return (
            self._is_layer(planned)
            and read is planned["inputs"][0]
            and "exchanges_along" not in planned
            and all(each.role == "parameter" for each in map(_source, op.inputs[1:]))
            and all(v.type == "reshape" and v.outputs[0].shape[-1:] == x.shape[-1:] for v in views)
            and "P" not in self.values[op.outputs[0].name]["layout"] + read["layout"]
            and all(planned.get(key) == first.get(key) for key in ("rerun", "recipe"))
            and read["gradient"] == first["inputs"][0]["gradient"]
        )

    def gather_in_readers(self, maker: Fields, x: Value) -> None:
        if x.rank < 2 or (found := self._route(maker, x)) is None:
            return
        (holder, key), readers = found, self._readers[x.name]
        layers = [planned for planned, _ in readers]
        *rest, step = (route := holder[key])["steps"]
        before = rest[-1]["layout"] if rest else self.values[x.name]["layout"]
        axes = self._axes(x, step, step["layout"], before, "R")
        if not axes or not all(self._can_join(*each, x, layers[0]) for each in readers):
            return
        if key == "to_held" and any(read["route"]["steps"] for _, read in readers):
            return
        gathers = Layout.parse(before, x.shape, self._mesh).state(axes[0]) == "S"
        form = self._form(layers, gathers and route["regather"])
        holder[key] = route | {"steps": rest}
        saved = any(read["saved"] for _, read in readers) and (form.regathers or not gathers)
        read = readers[0][1] | {"layout": before, "views": [], "saved": saved}
        own = [self._ops[each["name"]] for each in layers]
        activations = [[self._ops[name] for name in each["fused"]] for each in layers]
        self._ops[own[0].name] = dataclasses.replace(
            own[0],
            inputs=[x, *(op.inputs[1] for op in own), *(b for op in own for b in op.inputs[2:])],
            outputs=[op.outputs[0] for op in own],
            kernel=_gathering(axes, form, [len(op.inputs) > 2 for op in own], activations),
        )
        reads = [each["inputs"][1] for each in layers]
        reads += [bias for each in layers for bias in each["inputs"][2:]]
        layers[0] |= {"inputs": [read, *reads], "exchanges_along": axes}
        self.operators = [each for each in self.operators if all(each is not y for y in layers[1:])]


def _source(x: Value) -> Value:
    """Of a transposed tensor."""
    return x.op.inputs[0] if x.op and x.op.type == "transpose" else x


def move_into_layers(
    ops: dict[str, Op], schedule: Mapping[str, Any], mesh: Mesh
) -> Mapping[str, Any]:
    """Changes the `ops`, and returns the schedule as they read it."""
    rewriter = _Rewriter(ops, schedule, mesh)
    makers = [(planned, x) for planned in rewriter.operators for x in ops[planned["name"]].outputs]
    for planned in rewriter.operators:
        rewriter.reduce_in(planned)
    for planned, x in makers:
        rewriter.gather_in_readers(planned, x)
    return {**schedule, "operators": rewriter.operators, "values": list(rewriter.values.values())}
