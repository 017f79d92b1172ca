"""Finds where an exported graph calls torch.vmap, and traces that again as ordinary operators.

torch.export records such a call as it was written, on tensors that hide their mapped dimension.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from shardwright._capture.ir import Unsupported

_NESTING = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}
_SETUP = "lazy_load_decompositions"


class Region(NamedTuple):
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    code: fx.GraphModule  # From the inputs to the outputs.


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _region(module: fx.GraphModule, nodes: list[fx.Node]) -> Region:
    inside = set(nodes)
    read = {x: None for node in nodes for x in node.all_input_nodes if x not in inside}
    found = {x: operator.attrgetter(str(x.target))(module) for x in read if x.op == "get_attr"}
    objects = {x: each for x, each in found.items() if not isinstance(each, torch.Tensor)}
    inputs = [x for x in read if x not in objects]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]

    def run(*tensors: torch.Tensor) -> list[Any]:
        known = objects | dict(zip(inputs, tensors, strict=True))
        for node in nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.get)
            known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return [known[node] for node in outputs]

    level = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        likes = [x.meta["val"] for x in inputs]
        with detect_fake_mode(likes) or FakeTensorMode():
            likes = [
                torch.empty(x.shape, dtype=x.dtype) if isinstance(x, torch.Tensor) else x
                for x in likes
            ]
        code = make_fx(run, tracing_mode="fake")(*likes)
    except Exception as error:
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(level)
        raise Unsupported(
            f"its torch.vmap cannot be traced ({error}); use broadcasting instead"
        ) from error
    for node in code.graph.nodes:
        node.meta["nn_module_stack"] = nodes[0].meta.get("nn_module_stack", {})
    return Region(nodes, inputs, outputs, code)


def regions(module: fx.GraphModule) -> Iterator[Region]:
    depth, nodes = 0, list[fx.Node]()
    for node in module.graph.nodes:
        depth += _NESTING.get(_name(node), 0)
        if node.op == "call_function" and (depth or nodes or _name(node) == _SETUP):
            nodes.append(node)
        if not depth and _name(node) in _NESTING:
            yield _region(module, nodes)
            nodes = []
