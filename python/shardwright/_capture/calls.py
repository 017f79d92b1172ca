"""Translates one call of any PyTorch operator.

In order of preference it becomes a constant, an operator with the user's rule, native operators,
the translation of PyTorch's own decomposition of it, or an unknown operator.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from shardwright._capture import functions, sizes
from shardwright._capture.aten import AtenCall, aten, is_pointwise, is_random, name_of
from shardwright._capture.builder import Builder
from shardwright._capture.constants import fill_value
from shardwright._capture.ir import DTYPES, Formula, Op, Type, Unsupported, Value, values_in
from shardwright._capture.lowerings import LOWERINGS, complex_numbers, views
from shardwright._capture.lowerings.pointwise import pointwise
from shardwright._capture.sizes import Size, Symbols
from shardwright._runtime.kernels import basic
from shardwright._runtime.kernels.complex_numbers import on_pairs

# They read only the shape or type of their second argument.
_SHAPED_LIKE = {"expand_as": aten.expand.default, "view_as": aten.reshape.default}
_SHAPED_LIKE["reshape_as"] = aten.reshape.default
_MAX_DECOMPOSITIONS = 8
# An operator with a backward of its own often has it because these would give NaN or miss a kink.
_SINGULAR = frozenset(
    ["abs", "elementwise", "exp", "log", "maximum", "minimum", "pow", "reciprocal", "rsqrt", "sqrt"]
) | {"complex_elementwise"}
# Their lowerings take numbers that vary. So do pointwise operators, decompositions and constants.
_TAKE_SIZES = re.compile(
    r"expand|broadcast_to|repeat|slice|narrow|select|(slice|select)_scatter|pad|constant_pad_nd|roll"
    r"|tril|triu|where|masked_fill|fill|topk|rand|randn|upsample_\w+|"
    + "|".join(f"{views.RESHAPES} {views.SPLITS}".split())
)


class _NoLoweringError(Exception):
    """A decomposition has come to an operator that we do not know either."""


def _types(example: Any, number: Callable[[Any], Any]) -> list[Type]:
    results = pytree.tree_leaves(example)
    if not all(
        isinstance(t, torch.Tensor) and all(type(n) is int or sizes.is_backed(n) for n in t.shape)
        for t in results
    ):
        raise Unsupported(
            "it makes a Python number from a tensor, or a tensor whose size depends on the data, "
            "as .item(), nonzero() and x[mask] do; use torch.where or a mask of fixed size"
        )
    if strange := {t.dtype for t in results} - {*DTYPES.values(), torch.cfloat, torch.cdouble}:
        raise Unsupported(
            f"it computes in {strange.pop()}; use one of {', '.join(DTYPES)}, or "
            "wrap that part in torch.library.custom_op"
        )
    return [Type(tuple(map(number, t.shape)), t.dtype) for t in results]


def _is_complex(call: AtenCall) -> bool:
    operands: list[Type | Value] = [*call.results, *values_in(call.arguments)]
    return any(x.dtype.is_complex for x in operands)


class Calls:
    def __init__(
        self,
        batch: int,
        inference: bool,
        rules: Mapping[str, str],
        walk: Callable[[fx.GraphModule, Sequence[Any]], Any],
        symbols: Symbols | None,
    ) -> None:
        """With `symbols`, each number that varies is a Size. Without, it is as it was traced."""
        self.builder = Builder(
            inference, lambda target, *a, **k: self.translate(target, a, k), symbols
        )
        self.number: Callable[[Any], Any] = symbols.of if symbols else sizes.hint
        self.counting: set[Op] = set()  # Those that have a Size as an argument.
        self._fake_mode = symbols.fake_mode if symbols else None
        self._batch, self._rules, self._walk = batch, rules, walk
        self._formulas: dict[str, list[Value]] = {}
        self._decomposing: list[Any] = []
        self.foreign_types: set[str] = set()

    def _like(self, leaf: Any) -> Any:
        """What PyTorch can work out shapes from."""
        device = torch.device("cpu" if self._fake_mode else "meta")
        if isinstance(leaf, Value):
            with self._fake_mode or contextlib.nullcontext():
                return torch.empty([*map(self._like, leaf.shape)], dtype=leaf.dtype, device=device)
        if type(leaf) is Size:
            return leaf.symbolic
        return device if isinstance(leaf, torch.device) else leaf

    def translate(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], example: Any = None
    ) -> Any:
        """Returns a Value, or a list if the operator does. `example` is like that result."""
        if example is None:
            like_args, like_kwargs = pytree.tree_map(self._like, (args, dict(kwargs)))
            with self._fake_mode or contextlib.nullcontext():
                example = target(*like_args, **like_kwargs)
        results, name = _types(example, self.number), name_of(target)
        if name in _SHAPED_LIKE:
            target, args, kwargs = _SHAPED_LIKE[name], (args[0], list(results[0].shape)), {}
        elif name == "type_as" or target is aten.to.other:
            target, args, kwargs = aten.to.dtype, (args[0], results[0].dtype), {}
        first, counts = len(self.builder.ops), self._fake_mode and sizes.sizes_in((args, kwargs))
        values = self._constant(target, args, kwargs, results)
        if values is None:
            if counts and name in LOWERINGS and not _TAKE_SIZES.fullmatch(name):
                args, kwargs = pytree.tree_map_only(Size, sizes.pin, (args, dict(kwargs)))
            values = self._operators(AtenCall.bind(target, args, kwargs, results), args, kwargs)
        if counts:
            self.counting.update(self.builder.ops[first:])
        assert [value.type for value in values] == results, f"{target} was translated wrongly"
        return values[0] if isinstance(example, torch.Tensor) else values

    def _constant(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: list[Type]
    ) -> list[Value] | None:
        name, shape = name_of(target), results[0].shape
        number = (
            0 if name and 0 in shape and len(results) == 1 else fill_value(target, args, kwargs)
        )
        if number is not None:
            return [self.builder.filled(number, results[0])]
        operands = values_in((args, kwargs))
        if not name or is_random(target) or any(x.role != "constant" for x in operands):
            return None
        # What needs a buffer is worked out whole on every rank, so it must not grow with the batch.
        from_buffers = any(x.from_buffers for x in operands)
        shapes = [sizes.hints(x.shape) for x in [x.type for x in operands] + results]
        if from_buffers and any(len(own) > 1 and own[0] == self._batch > 1 for own in shapes):
            return None
        if name in ("batch_norm", "instance_norm", "copy", "fill"):
            return None
        if operands and [operands[0].type] == results and name in ("to", "expand", "contiguous"):
            return operands[:1]
        identities = pytree.tree_map_only(Value, lambda x: ("value", id(x)), (args, dict(kwargs)))
        return self._formulas.setdefault(
            repr((target, identities)),
            [
                Value(
                    *own,
                    "constant",
                    from_buffers=from_buffers,
                    formula=Formula(target, args, kwargs, i),
                )
                for i, own in enumerate(results)
            ],
        )

    def _operators(
        self, call: AtenCall, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Value]:
        kind, function, arguments = functions.describe(call.target, args, kwargs)
        if kind not in self._rules:
            lowered = self._lower(call) or self._decompose(call.target, args, kwargs)
            if lowered:
                return lowered if isinstance(lowered, list) else [lowered]
            if self._decomposing:
                raise _NoLoweringError
        inputs: list[Value] = []

        def slot(value: Value) -> basic.Slot:
            inputs.append(value)
            return basic.Slot(len(inputs) - 1)

        slots = pytree.tree_map_only(Value, slot, pytree.tree_map(self.number, arguments))
        kernel = basic.foreign(function, slots, is_random(call.target))
        attrs: dict[str, Any] = {"rule": self._rules[kind]} if kind in self._rules else {}
        if _is_complex(call):
            kernel = on_pairs(kernel, [x.dtype.is_complex for x in inputs])
        operands, types = [self.builder.pairs(x) for x in inputs], [x.real for x in call.results]
        results = self.builder.emit(kind, operands, types, kernel, **attrs)
        self.builder.ops[-1].foreign = True
        self.foreign_types.add(kind)
        made = zip(results, call.results, strict=True)
        return [Value.of_pairs(x) if own.dtype.is_complex else x for x, own in made]

    def _lower(self, call: AtenCall) -> Value | list[Value] | None:
        if _is_complex(call):
            return complex_numbers.lower(self.builder, call)
        if call.target.namespace == "shardwright" and call.target.name() in LOWERINGS:
            return LOWERINGS[call.target.name()](self.builder, call)
        if call.name in LOWERINGS and (lowered := LOWERINGS[call.name](self.builder, call)):
            return lowered
        return pointwise(self.builder, call) if is_pointwise(call.target) else None

    def _decompose(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Value] | None:
        composite = target.has_kernel_for_dispatch_key(
            torch._C.DispatchKey.CompositeImplicitAutograd
        )
        rule = target.decompose if composite else _decompositions().get(target)
        if (
            rule is None
            or target in self._decomposing
            or len(self._decomposing) > _MAX_DECOMPOSITIONS
        ):
            return None
        inputs = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Value | Size)]

        def with_tensors(*tensors: Any) -> Any:
            rest = iter(tensors)
            own_args, own_kwargs = pytree.tree_map(
                lambda leaf: next(rest) if isinstance(leaf, Value | Size) else self._like(leaf),
                (args, dict(kwargs)),
            )
            return pytree.tree_leaves(rule(*own_args, **own_kwargs))

        try:
            graph = make_fx(with_tensors, tracing_mode="fake")(*map(self._like, inputs))
        except Exception:  # It then stays whole, with a warning.
            return None
        self._decomposing.append(target)
        first = len(self.builder.ops)
        try:
            with contextlib.suppress(_NoLoweringError, Unsupported):
                results = values_in(self._walk(graph, inputs))
                trained = {op.type for op in self.builder.ops[first:] if op.outputs[0].trained}
                return results if composite or not trained & _SINGULAR else None
            return None
        finally:
            self._decomposing.pop()


@functools.cache
def _decompositions() -> dict[Any, Any]:
    return dict(core_aten_decompositions().materialize())
