"""Adds operators to the captured graph, leaving out those that would change nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwright._capture.aten import AtenCall, aten
from shardwright._capture.constants import Constants
from shardwright._capture.ir import Formula, Op, Type, Unsupported, Value, dtype_name
from shardwright._capture.sizes import Size, Symbols, hint, sizes_in
from shardwright._capture.varying_constants import GuardedConstants
from shardwright._runtime.kernels import basic
from shardwright._runtime.op_context import Kernel


class Builder:
    def __init__(
        self, inference: bool, call: Callable[..., Any], symbols: Symbols | None = None
    ) -> None:
        """With `symbols`, shapes have a Size for each size that varies."""
        self.inference = inference
        self.aten = call  # Translates a call of any ATen operator, and returns its results.
        self.constants = GuardedConstants(symbols) if symbols else Constants()
        self.ops: list[Op] = []
        self.module = ""  # The one whose code is being translated.
        self.warnings: list[str] = []
        self.changed: list[tuple[Value, Value]] = []  # What the last call did to its arguments.
        self.attention_masks: dict[tuple[Value, torch.dtype], Value] = {}
        self.cuts_to_size = False  # The slice that is being translated is whole only at this size.
        self._tables: dict[Value, Value] = {}

    def emit(
        self,
        kind: str,
        inputs: Sequence[Value],
        results: Sequence[Type],
        kernel: Kernel,
        *,
        handles_empty: bool = False,
        detail: Any = None,
        **attrs: Any,
    ) -> list[Value]:
        operands = [self.operand(value) for value in inputs]
        if any(value.dtype != results[0].dtype for value in operands):
            attrs["result_dtype"] = dtype_name(results[0].dtype, f"a result in {self.module!r}")
        kernel = kernel if handles_empty else basic.unless_empty(kernel)
        op = Op(kind, operands, [], attrs, kernel, self.module, detail=detail)
        trained = kind != "stop_gradient" and any(value.trained for value in operands)
        for shape, dtype in results:
            own = trained and dtype.is_floating_point
            op.outputs.append(Value(tuple(shape), dtype, "result", op=op, trained=own))
        self.ops.append(op)
        return op.outputs

    def as_is(self, kind: str, call: AtenCall, *names: str, **attrs: Any) -> list[Value]:
        """An operator that each rank runs as it was written, on the named arguments."""
        names = names or tuple(call.tensor_names())
        return self.emit(
            kind, [call[n] for n in names], call.results, call.literal(*names), **attrs
        )

    def operand(self, value: Value) -> Value:
        """A known constant becomes the smallest table that gives it."""
        if not value.known:
            return value
        if value not in self._tables:
            own = self.constants
            table = own.table(value) if isinstance(own, GuardedConstants) else None
            # The planner would fold the expansion of a table that has no elements.
            evaluate = own.smallest if value.numel() else own.full
            table = table or self.table(evaluate(value).contiguous())
            self._tables[table] = table
            self._tables[value] = self.expand(table, value.shape)
        return self._tables[value]

    def unevaluated(self, value: Value) -> Value:
        """A known constant that is its own table, and is worked out only if a rank needs it."""
        self._tables.setdefault(value, value)
        return value

    def pairs(self, x: Value) -> Value:
        """The real tensor that holds a complex one. A real one holds itself."""
        if not x.dtype.is_complex:
            return x
        if x.pairs is None and x.role == "constant":
            plain = Formula(aten.resolve_conj.default, [x], {}, 0)
            source = Value(*x.type, "constant", from_buffers=x.from_buffers, formula=plain)
            view = Formula(aten.view_as_real.default, [source], {}, 0)
            x.pairs = Value(*x.type.real, "constant", from_buffers=x.from_buffers, formula=view)
        elif x.pairs is None:
            if x.dtype != torch.complex64:
                raise Unsupported(
                    f"the parameter {x.name!r} is {x.dtype}; use complex64, or keep its "
                    "torch.view_as_real as the parameter"
                )
            kernel = basic.literal(aten.view_as_real.default, basic.Slot(0))
            (x.pairs,) = self.emit("view_as_real", [x], [x.type.real], kernel, handles_empty=True)
        return x.pairs

    def table(self, data: torch.Tensor) -> Value:
        return Value(tuple(data.shape), data.dtype, "constant", data=data)

    def scalar(self, number: Any, dtype: torch.dtype) -> Value:
        if isinstance(number, Size):
            formula = Formula(aten.scalar_tensor.default, [number], {"dtype": dtype}, 0)
            return Value((), dtype, "constant", formula=formula)
        return self.table(torch.tensor(number, device="cpu", dtype=dtype))

    def filled(self, number: Any, result: Type) -> Value:
        if not sizes_in([number, list(result.shape)]):
            data = torch.full((), number, dtype=result.dtype, device="cpu")
            return self.table(data.expand(result.shape))
        operands = [self.scalar(number, result.dtype), list(result.shape)]
        return Value(*result, "constant", formula=Formula(aten.expand.default, operands, {}, 0))

    def unexpanded(self, value: Value) -> Value:
        """What broadcasts to the value. A scalar would change how types are promoted."""
        value = self.operand(value)
        op = value.made_by("expand")
        return op.inputs[0] if op and op.inputs[0].rank else value

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        if x.shape == tuple(shape):
            return x
        result = Type(tuple(shape), x.dtype)
        return self.emit("expand", [self.unexpanded(x)], [result], basic.expand, shape=shape)[0]

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if op := x.made_by("reshape"):
            x = op.inputs[0]
        if x.shape == tuple(shape):
            return x
        result = Type(tuple(shape), x.dtype)
        attrs: dict[str, Any] = {"shape": shape, "allowzero": 1, "handles_empty": True}
        return self.emit("reshape", [x], [result], basic.reshape, **attrs)[0]

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        order = [dim % x.rank for dim in order]
        if order == sorted(order):
            return x
        result = Type(tuple(x.shape[dim] for dim in order), x.dtype)
        kernel = basic.literal(aten.permute.default, basic.Slot(0), order)
        return self.emit("transpose", [x], [result], kernel, perm=order, handles_empty=True)[0]

    def slice(
        self, x: Value, dim: int, start: Any, end: Any, step: int = 1, count: int | None = None
    ) -> Value:
        """Where sizes vary, only the `count` of what it keeps lets them go on varying."""
        count = len(range(x.shape[dim])[start:end:step]) if count is None else count
        if not self.cuts_to_size and count == x.shape[dim]:
            return x
        kept = range(hint(x.shape[dim]))[hint(start) : hint(end) : hint(step)]
        if (joined := x.made_by("concat")) and joined.attrs["axis"] == dim:
            first = joined.inputs[0]  # As where a tensor is filled one slice after another.
            begin = 0 if start is None else start + x.shape[dim] if start < 0 else start
            if kept == range(hint(first.shape[dim])) and (begin, count) == (0, first.shape[dim]):
                return first
        shape = (*x.shape[:dim], count, *x.shape[dim + 1 :])
        kernel = basic.literal(aten.slice.Tensor, basic.Slot(0), dim, start, end, step)
        attrs: dict[str, Any] = {
            "starts": kept.start,
            "ends": kept.stop,
            "steps": step,
            "axes": dim,
        }
        return self.emit("slice", [x], [Type(shape, x.dtype)], kernel, **attrs)[0]

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        result: Value = self.aten(aten.to.dtype, x, dtype)
        return result

    def stop_gradient(self, x: Value) -> Value:
        if not x.trained:
            return x
        if x.dtype.is_complex:
            return Value.of_pairs(self.stop_gradient(self.pairs(x)))
        kernel = basic.literal(aten.detach.default, basic.Slot(0))
        return self.emit("stop_gradient", [x], [x.type], kernel)[0]

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
