"""Compiles the generated code between its collectives, for `compile=1`.

A region is a run of calls that only compute. Its sizes become arguments, so layers that are alike
share one compilation, and torch.compile makes those sizes symbolic once it sees them change.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from shardwright._capture.ir import Value
from shardwright._runtime import late
from shardwright._runtime.kernels.compiled import is_traceable
from shardwright._runtime.replay_writer import is_replayed

if TYPE_CHECKING:
    from shardwright._runtime.operand_resharding import RankPlan
    from shardwright._runtime.program import Numbered

aten = torch.ops.aten

# Where their arguments have sizes.
_SIZES: Mapping[Any, tuple[int, ...]] = {
    aten.reshape.default: (1,),
    aten.expand.default: (1,),
    aten.split_with_sizes.default: (1,),
    aten.slice.Tensor: (2, 3),
}
_compiled: dict[Hashable, Callable[..., Any]] = {}


def units(rank_plan: "RankPlan", given: Sequence[list["Numbered"]]) -> list[list["Numbered"]]:
    """Joins single operators until one reads a result of theirs in another layout."""
    found: list[list[Numbered]] = []
    made: set[str] = set()
    for unit in given:
        planned = unit[0][1]
        is_plain = "rerun" not in planned and not is_replayed(planned)
        routes = [
            route
            for read in planned["inputs"]
            if read["value"] in made
            for route in (read["route"], rank_plan.planned[read["value"]].get("to_held"))
        ]
        if not (is_plain and made) or any(route and route["steps"] for route in routes):
            found.append([])
            made = set()
        found[-1] += unit
        made |= {x.name for x in rank_plan.ops[planned["name"]].outputs if is_plain}
    return found


def results_of(rank_plan: "RankPlan", unit: Sequence["Numbered"]) -> list[Value]:
    """Those that anything after the unit reads."""
    schedule = rank_plan.schedule
    later = [planned["inputs"] for planned in schedule["operators"][unit[-1][0] + 1 :]]
    names = {read["value"] for reads in (*later, schedule["outputs"]) for read in reads}
    made = [x for _, planned in unit for x in rank_plan.ops[planned["name"]].outputs]
    return [x for x in made if x.name in names]


def _computes(node: fx.Node) -> bool:
    if node.meta.get("replayed"):  # Compiled code need not save the same tensors each time.
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace == "aten"
    return isinstance(node.target, functools.partial) and is_traceable(node.target)


def _only_fetches(node: fx.Node) -> bool:
    function = getattr(node.target, "func", node.target)
    return function in (operator.getitem, late.look_up, torch.ops.shardwright.draw.default)


def _regions(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    region: dict[fx.Node, None] = {}
    for node in list(graph.nodes):
        follows = any(each in region for each in node.all_input_nodes)
        if _computes(node) or (follows and node.target is operator.getitem):
            region[node] = None
        elif follows or not _only_fetches(node):
            yield list(region)
            region = {}


def _is_kernel(node: fx.Node) -> bool:
    return node.target is not operator.getitem and not getattr(node.target, "is_view", False)


def _compile(code: fx.GraphModule) -> Callable[..., Any]:
    """torch.compile traces the region by running it. It keeps its cache with the entry's code."""

    def region(*args: Any) -> Any:
        return code.forward(*args)

    whole: Any = torch.compiler.allow_in_graph(region)
    entry: Any = lambda *args: whole(*args)  # noqa: E731
    entry.__code__ = entry.__code__.replace(co_name=f"region{len(_compiled)}")
    return torch.compile(entry)


def _run(*args: Any, code: fx.GraphModule, key: Hashable) -> Any:
    x = next((each for each in args if isinstance(each, Tensor)), None)
    if type(x) not in (Tensor, torch.nn.Parameter) or x is None or x.is_meta:
        return code.forward(*args)  # It is being traced, or rehearsed.
    if key not in _compiled:
        _compiled[key] = _compile(code)
    return _compiled[key](*args)


def _replace(graph: fx.Graph, region: Sequence[fx.Node]) -> fx.GraphModule:
    inner, arguments, known = fx.Graph(), list[Any](), dict[fx.Node, fx.Node]()

    def argument(outer: Any) -> fx.Node:
        arguments.append(outer)
        return inner.placeholder(f"x{len(arguments)}")

    def operand(outer: fx.Node) -> fx.Node:
        if outer not in known:
            known[outer] = argument(outer)
        return known[outer]

    for node in region:
        sized = _SIZES.get(node.target, ())
        args = [
            argument(each) if i in sized else fx.node.map_arg(each, operand)
            for i, each in enumerate(node.args)
        ]
        kwargs = fx.node.map_arg(node.kwargs, operand)
        known[node] = inner.call_function(node.target, tuple(args), kwargs)  # type: ignore[arg-type]
    inside = set(region)
    results = [node for node in region if not inside.issuperset(node.users)]
    inner.output([known[node] for node in results])
    code = fx.GraphModule(torch.nn.Module(), inner)
    partials = [x.target for x in region if isinstance(x.target, functools.partial)]
    key = (code.code, *((each.func, *each.keywords.items()) for each in partials))
    call: Any = functools.partial(_run, code=code, key=key)
    call.__name__, call.__module__ = "compiled", "local"
    with graph.inserting_before(region[-1].next):
        made = graph.call_function(call, tuple(arguments))
        for i, node in enumerate(results):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (made, i)))
    for node in reversed(region):
        graph.erase_node(node)
    return code


def compile_regions(graph: fx.Graph) -> list[fx.GraphModule]:
    """Puts one call in the place of each region of several kernels. Returns their code. The graph
    must have its output, which reads their results and ends the last of them."""
    found = [own for own in _regions(graph) if sum(map(_is_kernel, own)) > 1]
    return [_replace(graph, own) for own in found]
