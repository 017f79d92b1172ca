"""Interprets an exported graph: inlines its regions, and turns changes in place into new values."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from shardwright._capture import sizes, vmaps
from shardwright._capture.arguments import Call
from shardwright._capture.aten import AtenCall, aten, is_pointwise, name_of
from shardwright._capture.calls import Calls
from shardwright._capture.fingerprint import Fingerprints
from shardwright._capture.ir import Unsupported, Value, values_in
from shardwright._capture.lowerings import views

_higher_order = torch.ops.higher_order
_INVERSES = {
    "view_as_real": aten.view_as_complex.default,
    "view_as_complex": aten.view_as_real.default,
}


class Tensor:
    """A tensor of the program, whose value changes when it or another view of its base does."""

    def __init__(self, value: Value, view: "tuple[Tensor, AtenCall, int] | None" = None) -> None:
        self.value = value
        self.parameter = ""  # Its name, if it is one of the model's own.
        self.foreign = False  # It outlives the call, but is no buffer.
        self.view = view  # Of which tensor, by which call, and which of its results.
        self.base: Tensor = view[0].base if view else self
        self.changes: int = self.base.changes if view else 0  # Of the base, when `value` was made.


def _shares_storage(one: Any, two: Any) -> bool:
    both = isinstance(one, torch.Tensor) and isinstance(two, torch.Tensor)
    return both and one.untyped_storage()._cdata == two.untyped_storage()._cdata


def _out_of_place(target: Any) -> Any:
    name, overload = target._opname, target._overloadname
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    name = {"normal": "normal_functional"}.get(name, name)
    overload = {("bernoulli", "float"): "p"}.get((name, overload), overload)
    twin = getattr(getattr(aten, name, None), overload, None) if name_of(target) else None
    if twin is None or twin._schema.is_mutable:
        raise Unsupported(
            f"{target} changes its arguments; use an operator that returns its result"
        )
    return twin


def _without_out(target: Any) -> Any:
    """The overload that returns what this one writes to `out`, or None."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if a.name != "out"]

    packet = target.overloadpacket
    others = [getattr(packet, name) for name in packet.overloads()]
    return next(
        (o for o in others if not o._schema.is_mutable and inputs(o) == inputs(target)), None
    )


def _only_checked(graph: fx.Graph) -> set[fx.Node]:
    """The numbers that are read from tensors for nothing but assertions and their messages."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        example = node.meta.get("val")
        numbers = example.shape if isinstance(example, torch.Tensor) else [example]
        symbolic = any(isinstance(x, sizes.SYMBOLIC) and not sizes.is_backed(x) for x in numbers)
        asserts = name_of(node.target).startswith(("_assert", "sym_constrain"))
        changes = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
        reads = symbolic and node.op == "call_function" and not changes
        if asserts or (reads and found.issuperset(node.users)):
            found.add(node)
    return found


def _is_size(node: fx.Node) -> bool:
    """One that turned out to be fixed may have become a plain number."""
    example = node.meta.get("val")
    is_fixed = isinstance(example, int | float) and name_of(node.target).startswith("sym_")
    return is_fixed or sizes.is_backed(example)


def _cuts_to_size(node: fx.Node) -> bool:
    """Whether it cuts a fixed dimension to some input's length, as that of a position table."""
    if name_of(node.target) not in ("slice", "narrow"):
        return False
    shapes = (x.meta["val"].shape for x in (node.args[0], node))  # type: ignore[union-attr]
    return any(type(old) is int and sizes.varies(new) for old, new in zip(*shapes, strict=True))


class Interpreter:
    def __init__(self, call: Call, symbols: sizes.Symbols | None = None) -> None:
        """With `symbols`, sizes go on varying as they did in the trace."""
        self.calls = Calls(call.batch, call.inference, call.rules, self._run_decomposition, symbols)
        self._notes = symbols is None
        self.builder = self.calls.builder
        self.fingerprints = Fingerprints()
        self._dtype = call.dtype
        self._gradients = True  # False inside torch.no_grad().
        self._autocast = False
        self._depth = 0  # Of decompositions.

    def run(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """Returns the graph's outputs, with a Tensor for each tensor."""
        known: dict[fx.Node, Any] = {}
        given, skipped = iter(arguments), _only_checked(module.graph)
        mapped = {region.nodes[-1]: region for region in vmaps.regions(module)}
        skipped.update(node for region in mapped.values() for node in region.nodes)
        for node in module.graph.nodes:
            if region := mapped.get(node):
                results = self.run(region.code, [known[each] for each in region.inputs])
                known.update(zip(region.outputs, results, strict=True))
            if node in skipped:
                continue
            if node.op == "placeholder":
                known[node] = next(given)
                continue
            if node.op == "call_function" and _is_size(node):
                known[node] = self.calls.number(node.meta["val"])
                continue
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.get)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                found = operator.attrgetter(str(node.target))(module)
                known[node] = self.literal(found) if isinstance(found, torch.Tensor) else found
                continue
            if not self._depth:
                paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
                self.builder.module = paths[-1].partition(".")[2] if paths else ""
            self.builder.cuts_to_size = _cuts_to_size(node)
            known[node] = self._call(node, args, kwargs)
            self.builder.cuts_to_size = False
        raise AssertionError("a graph ends with its output")

    def literal(self, tensor: torch.Tensor) -> Tensor:
        if tensor.is_meta or tensor.requires_grad or type(tensor) is not torch.Tensor:
            raise Unsupported(
                "it uses a tensor that is trained or has no values, and that belongs to no module; "
                "register it with nn.Parameter, nn.ParameterList or register_buffer"
            )
        return Tensor(self.builder.table(tensor.to("cpu", copy=True)))

    def _run_decomposition(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        tensors = [Tensor(x) if isinstance(x, Value) else x for x in inputs]
        self._depth += 1
        autocast, self._autocast = self._autocast, False
        try:
            results = self.read(self.run(module, tensors))
        finally:
            self._depth, self._autocast = self._depth - 1, autocast
        if any(x.changes for x in tensors if isinstance(x, Tensor)):
            raise Unsupported("a decomposition changes its arguments")
        return results

    def _translate(self, target: Any, args: Any, kwargs: Any, example: Any = None) -> Any:
        result = self.calls.translate(target, args, kwargs, example)
        if self._notes and not self._depth:
            self.fingerprints.note(target, args, kwargs, result)
        return result

    def read(self, tree: Any) -> Any:
        return pytree.tree_map_only(Tensor, self._read, tree)

    def _read(self, tensor: Tensor) -> Value:
        if tensor.view and tensor.changes != tensor.base.changes:
            parent, call, index = tensor.view
            rest = dict(list(call.arguments.items())[1:])
            result = self._translate(call.target, [self._read(parent)], rest)
            tensor.value, tensor.changes = values_in(result)[index], tensor.base.changes
        return tensor.value

    def _write(self, tensor: Tensor, value: Value) -> None:
        if tensor.base.parameter:
            raise Unsupported(
                f"it changes the parameter {tensor.base.parameter!r} in place; do that outside "
                "forward, or make it a buffer"
            )
        if tensor.base.foreign:
            raise Unsupported("it changes a tensor that belongs to no module; use register_buffer")
        if not self._gradients and tensor.base.value.trained:
            raise Unsupported("it changes a trained tensor in place under no_grad; make a new one")
        while tensor.view:
            tensor, call, index = tensor.view
            value = self._unview(self._read(tensor), call, index, value)
        tensor.value = value
        tensor.changes += 1

    def _unview(self, parent: Value, call: AtenCall, index: int, value: Value) -> Value:
        """The parent, once this view of it has the new value."""
        name = call.name

        def run(target: Any, *args: Any) -> Any:
            return self._translate(target, args, {})

        scatter: tuple[Any, ...]
        same = name in ("to", "dropout", "type_as") or (name == "detach" and not parent.trained)
        if same or name in views.RESHAPES.split():
            return run(aten.reshape.default, value, list(parent.shape))  # type: ignore[no-any-return]
        if name in _INVERSES:
            scatter = (_INVERSES[name], value)
        elif name in views.TRANSPOSES.split():
            order = views.permutation(call)
            scatter = (
                aten.permute.default,
                value,
                sorted(range(len(order)), key=order.__getitem__),
            )
        elif name in ("select", "unbind"):
            scatter = (
                aten.select_scatter.default,
                parent,
                value,
                call["dim"],
                call.get("index", index),
            )
        elif name == "slice":
            where = (call["dim"], call["start"], call["end"], call["step"])
            scatter = (aten.slice_scatter.default, parent, value, *where)
        elif name == "narrow" or name in views.SPLITS.split():
            dim = call["dim"]
            start = call.get("start", sum(each.shape[dim] for each in call.results[:index]))
            start = start + parent.shape[dim] if start < 0 else start
            scatter = (
                aten.slice_scatter.default,
                parent,
                value,
                dim,
                start,
                start + value.shape[dim],
            )
        else:
            raise Unsupported(f"it changes the result of {name}() in place; clone() that first")
        result: Value = run(*scatter)
        return result

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if target is operator.getitem:
            return args[0][args[1]]
        if target is _higher_order.wrap_with_set_grad_enabled:
            return self._run_region("_gradients", args[0], args[1], args[2:])
        if target is _higher_order.wrap_with_autocast:
            if args[2] and args[0] != "cpu" and args[1] != self._dtype:
                raise Unsupported(
                    f"it turns on autocast for {args[0]}, which cannot be traced; remove that, or "
                    f"plan with dtype={args[1]}"
                )
            return self._run_region("_autocast", args[2], args[4], args[5:])
        if not isinstance(target, torch._ops.OpOverload):
            raise Unsupported(
                f"it uses {getattr(target, '__name__', target)}, which is control flow or works on "
                "numbers that depend on the data; use tensor operators such as torch.where, and "
                "scaled_dot_product_attention for attention"
            )
        if not target._schema.returns and not target._schema.is_mutable:
            return None  # An assertion.
        if target.namespace == "profiler":
            return None
        example, first = node.meta.get("val"), next(iter(args), None)
        if name_of(target) in ("promote_types", "result_type", "can_cast"):
            return example  # The program has its answer written in.
        if target._schema.is_mutable:
            return self._call_in_place(target, args, kwargs)
        own_args, own_kwargs = self._operands(target, args, kwargs, example)
        result = self._translate(target, own_args, own_kwargs, example)
        tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
        for old, new in self.builder.changed:
            self._write(next(t for t in tensors if t.value is old), new)
        self.builder.changed.clear()
        source = node.args[0].meta.get("val") if isinstance(first, Tensor) else None  # type: ignore[union-attr]
        values = values_in(result)
        call = None
        if _shares_storage(source, pytree.tree_leaves(example)[0]):
            call = AtenCall.bind(target, own_args, own_kwargs, [value.type for value in values])
        made = [Tensor(v, (args[0], call, i) if call else None) for i, v in enumerate(values)]
        return made[0] if isinstance(result, Value) else made

    def _operands(self, target: Any, args: Any, kwargs: Any, example: Any) -> Any:
        operands = self.read((args, kwargs))
        if not self._gradients:
            operands = pytree.tree_map_only(Value, self.builder.stop_gradient, operands)
        casts = self._autocast and isinstance(example, torch.Tensor) and example.is_floating_point()
        if casts and not is_pointwise(target) and name_of(target) not in ("batch_norm", "type_as"):
            operands = pytree.tree_map_only(
                Value,
                lambda x: self.builder.cast(x, example.dtype) if x.dtype.is_floating_point else x,
                operands,
            )
        return operands

    def _call_in_place(self, target: Any, args: Any, kwargs: Any) -> Tensor:
        tensor: Tensor = args[0]
        if "out" in kwargs and (plain := _without_out(target)):
            rest = {name: each for name, each in kwargs.items() if name != "out"}
            value = self._translate(plain, *self._operands(plain, args, rest, None))
            tensor = kwargs["out"]
            self._write(tensor, self.builder.cast(value, tensor.value.dtype))
            return tensor
        if name_of(target) == "detach_":
            return Tensor(self.builder.stop_gradient(self._read(tensor)))
        twin = _out_of_place(target)
        if torch.Tag.inplace_view in target.tags:
            raise Unsupported(f"{target} changes a shape in place; use {twin} instead")
        named = AtenCall.bind(target, args, kwargs, []).arguments  # The twin may lack a default.
        own_args, own_kwargs = self._operands(twin, [named.pop("self")], named, None)
        value = self._translate(twin, own_args, own_kwargs)
        self._write(tensor, self.builder.cast(value, tensor.value.dtype))
        return tensor

    def _run_region(self, setting: str, on: bool, module: fx.GraphModule, args: Any) -> Any:
        before = getattr(self, setting)
        setattr(self, setting, on)
        results = self.run(module, args)
        setattr(self, setting, before)
        return results
