"""Calls that take or give complex tensors.

The graph has only real tensors. A complex one is held as `pairs`, with a last dimension of 2.
"""

import re
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shardwright._capture.aten import AtenCall, aten, is_pointwise
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Type, Value, values_in
from shardwright._capture.lowerings import views
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import complex_numbers

_TRANSFORMS = [
    f"fft_{way}{kind}fft{dims}"
    for way in ("", "i")
    for kind in ("", "r", "h")
    for dims in ("", "2", "n")
]
_ALSO_POINTWISE = ("complex", "polar", "angle", "conj", "_conj", "conj_physical")
_PRODUCTS = ("mm", "bmm", "matmul", "mv", "dot", "einsum", "linear", "conv1d", "conv2d", "conv3d")
# They do to the imaginary parts what they do to the real ones.
_LINEAR = re.compile(
    r"sum|mean|cumsum|cat|concat|concatenate|stack|unbind|index|index_select|gather|flip|roll|pad"
    r"|constant_pad_nd|repeat|tril|triu|copy|slice_scatter|select_scatter|"
    + views.SPLITS.replace(" ", "|")
)


def _part(b: Builder, x: Value, index: int, dtype: torch.dtype) -> Value:
    """The real part, or the imaginary one."""
    if not x.dtype.is_complex:
        return b.cast(b.aten(aten.zeros_like.default, x) if index else x, dtype)
    return b.cast(b.aten(aten.select.int, b.pairs(x), x.rank, index), dtype)


def _joined(b: Builder, real: Value, imaginary: Value) -> Value:
    return Value.of_pairs(b.aten(aten.stack.default, [real, imaginary], -1))


def _call_with(b: Builder, call: AtenCall, **changed: Any) -> Any:
    args, kwargs = call.spelled_out(**changed)
    return b.aten(call.target, *args, **kwargs)


def _on_pairs(b: Builder, call: AtenCall) -> Value | None:
    """The result's pairs, if a real call on the operands' pairs gives them."""
    name, operands = call.name, values_in(call.arguments)
    if not (operands and call.dtype.is_complex and all(x.dtype.is_complex for x in operands)):
        return None
    x, shape, dtype = operands[0], [*call.shape, 2], call.dtype.to_real()
    result: Value | None = None
    if name in (*views.RESHAPES.split(), "resolve_conj") and call.target is not aten.view.dtype:
        result = b.aten(aten.reshape.default, b.pairs(x), shape)
    elif name in views.TRANSPOSES.split():
        result = b.aten(aten.permute.default, b.pairs(x), [*views.permutation(call), x.rank])
    elif name in ("expand", "broadcast_to"):
        result = b.aten(aten.expand.default, b.pairs(x), shape)
    elif name in ("slice", "select"):
        result = _call_with(b, call, self=b.pairs(x), dim=call.dims()[0])
    elif name in ("to", "_to_copy"):
        result = b.cast(b.pairs(x), dtype)
    elif name == "detach":
        result = b.stop_gradient(b.pairs(x))
    elif name == "neg" or (name in ("add", "sub") and len(operands) == 2 and call["alpha"] == 1):
        result = b.aten(call.target, *(b.cast(b.pairs(each), dtype) for each in operands))
    return result


def _by_parts(b: Builder, call: AtenCall) -> Lowered:
    if call.get("value", 0) != 0 or not call.dtype.is_complex:
        return None
    dtype = call.dtype.to_real()

    def result_part(index: int) -> list[Value]:
        changed = {
            name: pytree.tree_map_only(Value, lambda x: _part(b, x, index, dtype), call[name])
            for name in ("self", "tensors", "src")
            if name in call.arguments
        }
        return values_in(_call_with(b, call, **changed, dtype=None))

    return [_joined(b, *parts) for parts in zip(result_part(0), result_part(1), strict=True)]


def _product(b: Builder, call: AtenCall) -> Lowered:
    """As four real products, which is the work that it takes."""
    dtype, names = call.dtype.to_real(), [n for n in call.tensor_names() if n != "bias"]
    factors = call["tensors"] if call.name == "einsum" else [call[name] for name in names]
    if len(factors) != 2:
        return None
    left, right = ([_part(b, x, index, dtype) for index in (0, 1)] for x in factors)
    bias = [call.get("bias") and _part(b, call["bias"], index, dtype) for index in (0, 1)]

    def times(one: Value, two: Value, added: Value | None = None) -> Any:
        operands = dict(zip(names, (one, two), strict=False))
        return _call_with(b, call, **operands, tensors=[one, two], bias=added)

    real = b.aten(aten.sub.Tensor, times(left[0], right[0], bias[0]), times(left[1], right[1]))
    imaginary = b.aten(aten.add.Tensor, times(left[0], right[1], bias[1]), times(left[1], right[0]))
    return _joined(b, real, imaginary)


def _emit(b: Builder, kind: str, call: AtenCall, **attrs: Any) -> Value:
    """An operator that runs PyTorch's own kernel. Its real operands get a last dimension of 1."""
    names, paired = call.tensor_names(), call.dtype.is_complex
    inputs = [
        b.pairs(x) if x.dtype.is_complex else b.aten(aten.unsqueeze.default, x, -1)
        for x in (call[name] for name in names)
    ]
    result = call.results[0].real if paired else Type((*call.shape, 1), call.dtype)
    kernel = complex_numbers.on_parts(call.literal(*names))
    (y,) = b.emit(kind, inputs, [result], kernel, parts=result.shape[-1], **attrs)
    return Value.of_pairs(y) if paired else b.reshape(y, call.shape)


@lowers(" ".join(_TRANSFORMS))  # Some take and give real tensors.
def _fourier(b: Builder, call: AtenCall) -> Lowered:
    axes = call.dims()
    if call["dim"] is None and call.get("s"):
        axes = axes[-len(call["s"]) :]
    if call["dim"] == []:
        return None
    return _emit(b, "fft", call, axes=axes, sizes=[call.shape[axis] for axis in axes])


def lower(b: Builder, call: AtenCall) -> Lowered:
    name = call.name
    if name == "view_as_complex":
        return Value.of_pairs(call.x)
    if name == "view_as_real":
        return b.pairs(call.x)
    if name in ("real", "imag"):
        return _part(b, call.x, int(name == "imag"), call.dtype)
    if pairs := _on_pairs(b, call):
        return Value.of_pairs(pairs)
    if name in _TRANSFORMS:
        return _fourier(b, call)
    if _LINEAR.fullmatch(name):
        return _by_parts(b, call)
    if name in _PRODUCTS:
        return _product(b, call)
    if len(call.results) == 1 and (is_pointwise(call.target) or name in _ALSO_POINTWISE):
        bilinear = name == "mul" and len(call.tensor_names()) == 2
        return _emit(b, "complex_mul" if bilinear else "complex_elementwise", call)
    return None
