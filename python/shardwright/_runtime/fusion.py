"""Gives the operators the kernels that a schedule has for them: fused, or in a narrow recipe."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from shardwright._capture.ir import Op
from shardwright._runtime import overlap
from shardwright._runtime.kernels import basic, experts, float8, products
from shardwright._runtime.kernels.linear_loss import Head, LinearCrossEntropy
from shardwright._runtime.kernels.loss import CrossEntropy
from shardwright._runtime.op_context import Kernel, Site, Writer
from shardwright._spmd.groups import Rank
from shardwright._spmd.layout import Layout

Fields = Mapping[str, Any]
# For each graph: the narrow copies that products have made of their inputs.
_Casts = weakref.WeakKeyDictionary[Writer, dict[Hashable, fx.Node]]


def fused(first: Op, activation: Op) -> Op:
    """Arithmetic and the activation after it."""

    def kernel(site: Site, *inputs: fx.Node) -> fx.Node:
        after = dataclasses.replace(site, inputs=site.outputs, input_dtypes=site.output_dtypes)
        return activation.kernel(after, first.kernel(site, *inputs))

    return dataclasses.replace(first, outputs=activation.outputs, kernel=kernel)


def check_available(schedule: Fields) -> None:
    operators = [each for own in (schedule, *schedule["groups"]) for each in own["operators"]]
    for recipe in {planned.get("recipe", "") for planned in operators} - {""}:
        float8.check_installed(recipe)


def _narrow_linear(recipe: str, read: Fields, transposed: bool, casts: _Casts) -> Kernel:
    views = tuple(view["operator"] for view in read["views"])
    saves = read["saved_narrow"]

    def kernel(site: Site, x: fx.Node, weight: fx.Node, *bias: fx.Node) -> fx.Node:
        known = casts.setdefault(site.writer, {})
        key = (read["value"], views, saves, *site.inputs[0].splits().items())
        if key not in known or "P" in site.inputs[0].placements:
            known[key] = site.call(float8.cast_input, x, recipe=recipe, saves=saves)
        y = site.call(float8.linear, x, weight, known[key], recipe=recipe, transposed=transposed)
        return products.add_bias(site, y, bias[0]) if bias else y

    return kernel


def _narrow_einsum(op: Op, recipe: str, read: Fields) -> Kernel:
    """As a linear layer between two einsums that only move or sum dimensions."""
    given, arrow, result = op.attrs["equation"].replace(" ", "").partition("->")
    data, _, matrix = given.partition(",")
    inner, outer = matrix if matrix[0] not in result else matrix[::-1]
    if not arrow or data.count(inner) != 1 or outer in data or outer not in result:
        return op.kernel
    rest = data.replace(inner, "")
    casts: _Casts = weakref.WeakKeyDictionary()
    linear = _narrow_linear(recipe, read, matrix[0] == inner, casts)

    def kernel(site: Site, x: fx.Node, weight: fx.Node) -> fx.Node:
        einsum = functools.partial(site.call, torch.ops.aten.einsum.default)
        y = linear(site, einsum(f"{data}->{rest}{inner}", [x]), weight)
        return einsum(f"{rest}{outer}->{result}", [y])

    return kernel


def _narrowed(op: Op, planned: Fields, casts: _Casts) -> Kernel:
    recipe, read = planned["recipe"], planned["inputs"][0]
    if op.type == "experts":
        return experts.kernel(op.detail, recipe)
    if op.type == "grouped_linear":
        slots = map(basic.Slot, range(3))
        return basic.unless_empty(basic.literal(products.through_experts, *slots, False, recipe))
    if op.inputs[1].rank != 2:  # A stack of matrices, of which each row meets every one.
        return op.kernel
    if op.type == "einsum":
        return _narrow_einsum(op, recipe, read)
    return _narrow_linear(recipe, read, op.type == "matmul", casts)


def _pass_on(site: Site, x: fx.Node) -> fx.Node:
    return x


def _on_scores(chain: Sequence[Op], rank: Rank) -> Callable[[Tensor], Tensor] | None:
    """Functions of single scores, one after the other, for any number of scores."""
    if not chain:
        return None
    writer, one = Writer(rank), [Layout.whole((1,), rank.mesh)]
    node = writer.item(writer.given, 0)
    for op in chain:
        node = op.kernel(
            Site(writer, 0, one, one, [op.inputs[0].dtype], [op.outputs[0].dtype]), node
        )
    code = writer.finish(node)
    return lambda scores: code.forward(None, None, (), None, [scores])


def _fuse_head(path: Sequence[dict[str, Any]], ops: dict[str, Op], rank: Rank) -> None:
    """`path` leads from a head to its loss, which takes over the weight and makes the scores.
    The head's input takes their place on the way, where only slices and transposes change it."""
    (first, *between, last), head = path, ops[path[0]["name"]]
    loss, chain, reshaped = ops[last["name"]], [], False
    for planned in (*between, last):
        read, op = planned["inputs"][0], ops[planned["name"]]
        views = [view for view in read["views"] if ops[view["operator"]].type == "transpose"]
        reshaped |= len(views) < len(read["views"]) or op.type == "reshape"
        planned["inputs"] = [read | {"views": views}, *planned["inputs"][1:]]
        if planned is not last and op.type not in ("slice", "transpose"):
            chain += [] if op.type == "reshape" else [op]
            ops[op.name] = dataclasses.replace(op, kernel=_pass_on)
    assert isinstance(loss.kernel, CrossEntropy)
    dim = -1 if reshaped else loss.kernel.loss.dim
    form = Head(head.type == "matmul", len(head.inputs) > 2, dim, _on_scores(chain, rank))
    kernel = LinearCrossEntropy(loss.kernel.loss, form)
    ops[loss.name] = dataclasses.replace(loss, inputs=loss.inputs + head.inputs[1:], kernel=kernel)
    ops[head.name] = dataclasses.replace(head, inputs=head.inputs[:1], kernel=_pass_on)
    last["inputs"] += [read | {"of_head": True} for read in first["inputs"][1:]]
    first["inputs"] = first["inputs"][:1]


def choose_kernels(
    captured: Sequence[Op], schedule: Fields, rank: Rank
) -> tuple[dict[str, Op], Fields]:
    """The operators by name, and the schedule as they read it."""
    ops, operators = {op.name: op for op in captured}, [dict(x) for x in schedule["operators"]]
    chunked = {value["name"] for value in schedule["values"] if value.get("chunked")}
    paths: dict[str, list[dict[str, Any]]] = {}  # From a head to each value that is chunked.
    casts: _Casts = weakref.WeakKeyDictionary()
    remade: set[str] = set()  # By a replay, so that no narrow copy of them need be kept.
    for planned in operators:
        op = ops[planned["name"]]
        if planned.get("recipe"):
            first, *rest = planned["inputs"]
            if first["value"] in remade:
                planned["inputs"] = [{**first, "saved_narrow": False}, *rest]
            op = dataclasses.replace(op, kernel=_narrowed(op, planned, casts))
        if isinstance(op.kernel, CrossEntropy) and schedule.get("loss_keeps_scores"):
            loss = dataclasses.replace(op.kernel.loss, keeps_scores=True)
            op = dataclasses.replace(op, kernel=dataclasses.replace(op.kernel, loss=loss))
        ops[op.name] = functools.reduce(fused, [ops[name] for name in planned["fused"]], op)
        if planned.get("replay") == "REPLAY_DROPPING_RESULTS":
            remade |= {x.name for x in ops[op.name].outputs}
        path = paths.pop(planned["inputs"][0]["value"], []) if planned["inputs"] else []
        if op.outputs[0].name in chunked:
            paths[op.outputs[0].name] = [*path, planned]
        elif path:
            _fuse_head([*path, planned], ops, rank)
    schedule = {**schedule, "operators": operators}
    if schedule.get("overlaps_tp"):
        schedule = overlap.move_into_layers(ops, schedule, rank.mesh)
    return ops, schedule
