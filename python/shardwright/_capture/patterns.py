"""Recognises what models spell out in small operators: RMS norms, rotary embeddings and GELU.

Each function looks back from the operator that would end the pattern. What it passes over is left
in the graph, and dropped if nothing else reads it.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardwright._capture.aten import aten
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Type, Value
from shardwright._runtime.kernels import basic, rms_norm, rotary


class _Rms(NamedTuple):
    eps: float
    precision: rms_norm.Precision


def _both_orders(value: Value, kind: str) -> Iterator[tuple[Value, Value]]:
    if op := value.made_by(kind):
        yield op.inputs[0], op.inputs[1]
        yield op.inputs[1], op.inputs[0]


def _input_of(value: Value | None, kind: str, **attrs: float) -> Value | None:
    op = value.made_by(kind) if value else None
    if op is None or len(op.inputs) != 1:
        return None
    alike = all(math.isclose(op.attrs.get(k, math.nan), v, rel_tol=1e-15) for k, v in attrs.items())
    return op.inputs[0] if alike else None


def uncast(value: Value) -> Value:
    source = _input_of(value, "cast")
    return source if source is not None and source.dtype.is_floating_point else value


def _emit_rms(b: Builder, inputs: list[Value], rms: _Rms, dtype: torch.dtype) -> Value:
    kernel = rms_norm.kernel((inputs[0].rank - 1,), rms.eps, rms.precision)
    result = Type(inputs[0].shape, dtype)
    return b.emit("rms_norm", inputs, [result], kernel, handles_empty=True, detail=rms, axis=-1)[0]


def _rms_norm(b: Builder, x: Value, scale: Value, dtype: torch.dtype) -> Value | None:
    """x * rsqrt(mean(x ** 2) + eps), where either x may have been cast."""
    shifted = _input_of(scale, "rsqrt") or _input_of(scale, "pow", exponent=-0.5)
    mean = _input_of(shifted, "scale", scale=1)
    square = _input_of(mean, "reduce_mean")
    if not (shifted and shifted.op and mean and mean.op and square):
        return None
    wide = _input_of(square, "pow", exponent=2) or _input_of(square, "square")
    wide = wide or next((one for one, two in _both_orders(square, "mul") if one is two), None)
    last = mean.op.attrs["axes"] == (x.rank - 1,) and mean.op.attrs["keepdims"]
    if wide is None or uncast(wide) is not uncast(x) or not last or wide.dtype != scale.dtype:
        return None
    precision = rms_norm.Precision(wide.dtype, x.dtype, dtype)
    return _emit_rms(b, [uncast(x)], _Rms(shifted.op.attrs["bias"], precision), dtype)


def _weighted_norm(b: Builder, y: Value, weight: Value, dtype: torch.dtype) -> Value | None:
    op = y.made_by("rms_norm")
    if not op or not op.detail or len(op.inputs) > 1 or weight.shape != y.shape[-1:]:
        return None
    return _emit_rms(b, [op.inputs[0], weight], op.detail, dtype)


def _gelu(b: Builder, half: Value, gate: Value, dtype: torch.dtype) -> Value | None:
    x = _input_of(half, "scale", scale=0.5, bias=0)
    tanh = _input_of(_input_of(gate, "scale", scale=1, bias=1), "tanh")
    inner = _input_of(tanh, "scale", scale=math.sqrt(2 / math.pi), bias=0)
    if x is None or inner is None or x.dtype != dtype:
        return None
    for same, term in _both_orders(inner, "add"):
        cube = _input_of(term, "scale", scale=0.044715, bias=0)
        if same is x and _input_of(cube, "pow", exponent=3) is x:
            result: Value = b.aten(aten.gelu.default, x, approximate="tanh")
            return result
    return None


def fuse_product(b: Builder, one: Value, two: Value, dtype: torch.dtype) -> Value | None:
    for pattern in (_rms_norm, _weighted_norm, _gelu):
        if found := pattern(b, one, two, dtype) or pattern(b, two, one, dtype):
            return found
    return None


def fuse_cast(b: Builder, x: Value, dtype: torch.dtype) -> Value | None:
    op = x.made_by("rms_norm")
    if not op or not op.detail or not dtype.is_floating_point or x.dtype.itemsize < 4:
        return None
    rms: _Rms = op.detail
    if len(op.inputs) == 1:
        rms = rms._replace(precision=dataclasses.replace(rms.precision, normalized=dtype))
    return _emit_rms(b, op.inputs, rms, dtype)


def _is_half(value: Value | None, x: Value, which: int) -> bool:
    op, half = value.op if value else None, x.shape[-1] // 2
    if not op or not value or op.inputs[:1] != [x] or value.shape != (*x.shape[:-1], half):
        return False
    if op.type == "slice":
        return bool(op.attrs["starts"] == which * half and op.attrs["steps"] == 1)
    return op.type == "split" and op.outputs[which] is value and op.outputs[0].shape[-1] == half


def fuse_sum(b: Builder, one: Value, two: Value) -> Value | None:
    """x * cos + cat(-x2, x1) * sin"""
    for plain, turned in ((one, two), (two, one)):
        for x, cos in _both_orders(plain, "mul"):
            for halves, sin in _both_orders(turned, "mul"):
                op = halves.made_by("concat")
                if (
                    op
                    and len(op.inputs) == 2
                    and x.type == halves.type == plain.type == turned.type
                    and not (cos.trained or sin.trained)
                    and _is_half(_input_of(op.inputs[0], "neg"), x, 1)
                    and _is_half(op.inputs[1], x, 0)
                ):
                    kernel = basic.literal(rotary.rotary_embedding, *map(basic.Slot, range(3)))
                    return b.emit("rotary_embedding", [x, cos, sin], [x.type], kernel)[0]
    return None
