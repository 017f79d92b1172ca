"""Arithmetic, activations, comparisons and casts."""

import math
from typing import Any

from shardwright._capture import patterns
from shardwright._capture.aten import AtenCall, aten
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Type, Value, dtype_name
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._capture.sizes import broadcast
from shardwright._runtime.kernels import basic

# Those that the planner knows by their ATen names, by their number of tensors. It estimates any
# other as a function that saves its inputs.
NAMED = {
    1: [
        "abs",
        "square",
        "reciprocal",
        "sqrt",
        "rsqrt",
        "floor",
        "ceil",
        "round",
        "sign",
        "exp",
        "log",
        "erf",
        "sin",
        "cos",
        "tan",
        "neg",
        "pow",
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "selu",
        "celu",
        "gelu",
        "silu",
        "mish",
        "sigmoid",
        "tanh",
        "softplus",
    ],
    2: ["add", "sub", "mul", "div", "pow", "maximum", "minimum"],
    3: ["where"],
}
# Functions of one tensor that it knows by other names.
_RENAMED = {"hardswish": "hard_swish", "hardtanh": "clip", "clamp": "clip"}


def _as_scale(call: AtenCall) -> dict[str, Any] | None:
    """A tensor and a number, as tensor * scale + bias."""
    number, alpha = call.get("other"), call.get("alpha", 1)
    if not isinstance(number, int | float) or not math.isfinite(number):
        return None
    if call.name == "div" and number != 0 and call.get("rounding_mode") is None:
        return {"scale": 1 / number, "bias": 0}
    forms = {
        "mul": (number, 0),
        "add": (1, alpha * number),
        "sub": (1, -alpha * number),
        "rsub": (-alpha, number),
    }
    return (
        dict(zip(("scale", "bias"), forms[call.name], strict=True)) if call.name in forms else None
    )


def pointwise(b: Builder, call: AtenCall) -> Lowered:
    names = call.tensor_names()
    if len(call.results) > 1:
        return None
    inputs = [b.unexpanded(call[name]) for name in names]
    plain = call.get("rounding_mode") is None and call.name in NAMED.get(len(inputs), ())
    kind, attrs = call.name if plain else "elementwise", {}
    if len(inputs) == 1:
        kind = _RENAMED.get(call.name, kind)
    if len(inputs) == 1 and (scale := _as_scale(call)):
        kind, attrs = "scale", scale
    if kind == "pow" and names == ["self"] and math.isfinite(call["exponent"]):
        attrs = {"exponent": call["exponent"]}
    result = None
    if kind == "mul":
        result = patterns.fuse_product(b, inputs[0], inputs[1], call.dtype)
    if kind == "add" and call["alpha"] == 1:
        result = patterns.fuse_sum(b, inputs[0], inputs[1])
    if result is None:
        own = Type(broadcast(*(x.shape for x in inputs)), call.dtype)
        if kind == "add" and call["alpha"] != 1:
            kind = "add_n"  # The same rule, under a name that no pattern looks for.
        result = b.emit(kind, inputs, [own], call.literal(*names), detail=call.name, **attrs)[0]
    return b.expand(result, call.shape)


@lowers("to _to_copy type_as")
def _cast(b: Builder, call: AtenCall) -> Lowered:
    if call.x.dtype == call.dtype:
        return call.x
    if fused := patterns.fuse_cast(b, call.x, call.dtype):
        return fused
    x = b.unexpanded(call.x)
    kernel = basic.literal(aten.to.dtype, basic.Slot(0), call.dtype)
    to = dtype_name(call.dtype, f"a cast in {b.module!r}")
    return b.expand(b.emit("cast", [x], [Type(x.shape, call.dtype)], kernel, to=to)[0], call.shape)


@lowers("where masked_fill")
def _select(b: Builder, call: AtenCall) -> Lowered:
    if call.target is aten.where.default:
        return None
    names = ("condition", "self", "other") if call.name == "where" else ("mask", "value", "self")
    choices = [
        b.cast(each, call.dtype) if isinstance(each, Value) else b.scalar(each, call.dtype)
        for each in (call[names[1]], call[names[2]])
    ]
    return pointwise(
        b, AtenCall.bind(aten.where.self, [call[names[0]], *choices], {}, call.results)
    )


@lowers("copy fill")
def _overwrite(b: Builder, call: AtenCall) -> Lowered:
    source = call.get("src", call.get("value"))
    source = source if isinstance(source, Value) else b.scalar(source, call.dtype)
    result: Value = b.aten(aten.expand.default, b.cast(source, call.dtype), list(call.shape))
    return result


@lowers("zero")
def _zero(b: Builder, call: AtenCall) -> Lowered:
    result: Value = b.aten(aten.zeros_like.default, call.x)
    return result


@lowers("detach detach_copy")
def _detach(b: Builder, call: AtenCall) -> Lowered:
    return b.stop_gradient(call.x)


@lowers(
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
def _elementwise_loss(b: Builder, call: AtenCall) -> Lowered:
    names = call.tensor_names()
    each = Type(broadcast(*(call[name].shape for name in names)), call.dtype)
    kernel = call.literal(*names, reduction=0)
    (losses,) = b.emit("elementwise", [call[name] for name in names], [each], kernel)
    reduce = (None, aten.mean.default, aten.sum.default)[call["reduction"]]
    return b.aten(reduce, losses) if reduce else losses
