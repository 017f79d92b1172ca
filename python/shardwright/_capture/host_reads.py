"""Answers a forward that reads a tensor's values, where those are the same in every call.

Models loop over and branch on tensors that they build from sizes alone, such as positions. The
trace so far says how each was made, so that part of it is run on real tensors.
"""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from shardwright._capture.aten import is_random, name_of
from shardwright._capture.sizes import Symbols, Values, evaluate, is_backed, sizes_in

UNKNOWN: Any = object()

# Their results, or the sizes of those, depend on the values of their arguments.
_READERS = {
    getattr(owner, name)
    for names in (
        "item tolist __bool__ __int__ __float__ __index__ __contains__ is_nonzero equal allclose",
        "nonzero argwhere masked_select unique unique_consecutive",
    )
    for name in names.split()
    for owner in (torch, Tensor)
    if hasattr(owner, name)
}


class NeedsSizes(Exception):  # noqa: N818
    """The forward reads the values of these inputs, which state the sizes of others."""

    def __init__(self, names: set[str]) -> None:
        super().__init__(*sorted(names))
        self.names = names


def _storages(node: fx.Node) -> set[int]:
    leaves = pytree.tree_leaves(node.meta.get("val"))
    return {x.untyped_storage()._cdata for x in leaves if isinstance(x, Tensor)}


def _history(last: fx.Node) -> list[fx.Node]:
    """The nodes that its present value depends on, with those that changed any of them in place."""
    needed, storages, found = {last}, _storages(last), []
    for node in reversed(last.graph.nodes):
        changes = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
        if node in needed or (changes and any(storages & _storages(x) for x in _written(node))):
            found.append(node)
            for source in () if _takes_only_shapes(node) else node.all_input_nodes:
                if not is_backed(source.meta.get("val")):
                    needed.add(source)
                    storages |= _storages(source)
    return found[::-1]


def _written(node: fx.Node) -> list[fx.Node]:
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((each.name for each in declared), node.args, strict=False)) | node.kwargs
    own = [
        given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write
    ]
    return [x for x in pytree.tree_leaves(own) if isinstance(x, fx.Node)]


def _takes_only_shapes(node: fx.Node) -> bool:
    name = name_of(node.target)
    return name.startswith("new_") or name.endswith("_like")


def _is_repeatable(node: fx.Node) -> bool:
    if node.op == "get_attr" or node.target is operator.getitem:
        return True
    return bool(name_of(node.target)) and not is_random(node.target)


class _Step(NamedTuple):
    target: Any
    arguments: Any  # With a node for each result of an earlier step.


class _Recipe:
    """How a tensor follows from the sizes."""

    def __init__(self) -> None:
        self.steps: dict[fx.Node, _Step] = {}
        self.last: fx.Node | None = None

    def run(self, values: Values) -> Any:
        known: dict[fx.Node | None, Any] = {}
        for node, (target, arguments) in self.steps.items():
            args, kwargs = pytree.tree_map_only(fx.Node, known.get, evaluate(arguments, values))
            known[node] = target(*args, **kwargs)
        return known[self.last]


def _answer(func: Any, arguments: Any, values: Values) -> Any:
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.device("cpu"):
        own = evaluate(arguments, values)
        args, kwargs = pytree.tree_map_only(_Recipe, lambda x: x.run(values), own)
        return func(*args, **kwargs)


def _plain(answer: Any) -> Any:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return pytree.tree_map_only(Tensor, lambda x: (x.shape, x.tolist()), answer)


class HostReads:
    def __init__(self, sizes: Mapping[str, Tensor], symbols: Symbols) -> None:
        """`sizes` are the traced inputs that may be fixed at their examples' values."""
        self._sizes, self._symbols = sizes, symbols

    def _recipe(self, x: Tensor) -> Any:
        mode: Any = proxy_tensor.get_proxy_mode()
        if mode is None:
            return UNKNOWN

        def node_of(tensor: Tensor) -> fx.Node | None:
            slot = proxy_tensor.get_proxy_slot(tensor, mode.tracer, None)
            return slot.proxy.node if slot else None

        if (last := node_of(x)) is None:
            return UNKNOWN
        history = _history(last)
        names = {node_of(tensor): name for name, tensor in self._sizes.items()}
        if unknown := {node for node in history if not _is_repeatable(node)}:
            if unknown <= names.keys():
                raise NeedsSizes({names[node] for node in unknown})
            return UNKNOWN
        recipe, number = _Recipe(), self._symbols.of
        recipe.last = last

        def operand(node: fx.Node) -> Any:
            like: Any = node.meta.get("val")
            if is_backed(like):
                return number(like)
            if node not in recipe.steps:
                arguments = [[*map(number, like.shape)]], {"dtype": like.dtype}
                recipe.steps[node] = _Step(torch.empty, arguments)
            return node

        for node in history:
            if node.op != "get_attr":
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
                recipe.steps[node] = _Step(node.target, (args, dict(kwargs)))
                continue
            # Only a literal: any other tensor outlives the call, and may change.
            if any(name_of(user.target) != "lift_fresh_copy" for user in node.users):
                return UNKNOWN
            literal = operator.attrgetter(str(node.target))(mode.tracer.root)
            recipe.steps[node] = _Step(Tensor.detach, ([literal], {}))
        return recipe

    def _read(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Where sizes vary, that the answer stays the same is a guard."""
        given = pytree.tree_map(self._symbols.of, (args, kwargs))
        arguments = pytree.tree_map_only(Tensor, self._recipe, given)
        leaves = pytree.tree_leaves(arguments)
        if any(leaf is UNKNOWN for leaf in leaves):
            return UNKNOWN
        result = _answer(func, arguments, self._symbols.hints)
        steps = [step.arguments for x in leaves if type(x) is _Recipe for step in x.steps.values()]
        if sizes_in([arguments, steps]):
            found = _plain(result)
            self._symbols.checks.append(
                lambda now: bool(_plain(_answer(func, arguments, now.values)) == found)
            )

        def traced(x: Tensor) -> Tensor:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                numbers = x.tolist()
            return torch.tensor(numbers, dtype=x.dtype).reshape(x.shape)

        return pytree.tree_map_only(Tensor, traced, result)

    def _number(self, x: Any) -> Any:
        found = self._read(Tensor.item, x) if isinstance(x, Tensor) and x.dim() == 0 else UNKNOWN
        return x if found is UNKNOWN else found

    def _index(self, index: Any) -> list[Any]:
        """A known mask becomes the places that it selects."""
        if isinstance(index, slice):
            return [slice(*map(self._number, (index.start, index.stop, index.step)))]
        if isinstance(index, Tensor) and index.dtype == torch.bool and index.dim():
            places = self._read(torch.nonzero, index, as_tuple=True)
            return [index] if places is UNKNOWN else list(places)
        return [index]

    def answer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a call that needs values, or UNKNOWN."""
        if func in _READERS or (func is torch.where and len(args) + len(kwargs) == 1):
            return self._read(func, *args, **kwargs)
        if func is Tensor.__getitem__:
            given = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(x, Tensor) for each in given for x in _parts_of(each)):
                return args[0][tuple(own for each in given for own in self._index(each))]
        elif func in (torch.repeat_interleave, Tensor.repeat_interleave):
            repeats = args[1] if len(args) > 1 else kwargs.get("repeats")
            if isinstance(repeats, Tensor) and repeats.dim() and "output_size" not in kwargs:
                counts = self._read(Tensor.tolist, repeats)
                if counts is not UNKNOWN:
                    dim = args[2] if len(args) > 2 else kwargs.get("dim")
                    length = args[0].numel() if dim is None else args[0].shape[dim]
                    total = sum(counts) * (length if len(counts) == 1 else 1)
                    return func(*args, **kwargs, output_size=total)
        elif func is torch.arange and any(isinstance(each, Tensor) for each in args):
            return func(*map(self._number, args), **kwargs)
        return UNKNOWN


def _parts_of(index: Any) -> tuple[Any, ...]:
    return (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
