"""Matrix products."""

from shardwright._capture.aten import AtenCall, aten
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Value
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import basic, experts, products
from shardwright._runtime.kernels.basic import Slot


@lowers("mm bmm matmul mv dot")
def _matmul(b: Builder, call: AtenCall) -> Lowered:
    return b.as_is("matmul", call)


@lowers("linear")
def _linear(b: Builder, call: AtenCall) -> Lowered:
    if call["bias"] is None:
        return b.as_is("linear", call)
    names = ("input", "weight", "bias")
    kernel = products.with_bias(call.literal(*names), call.literal(*names[:2], bias=None))
    return b.emit("linear", [call[n] for n in names], call.results, kernel, handles_empty=True)


@lowers("addmm baddbmm")
def _add_product(b: Builder, call: AtenCall) -> Lowered:
    bias, left, right = call.tensor_names()
    if call["alpha"] != 1 or call["beta"] != 1:
        y: Value = b.aten(aten.matmul.default, call[left], call[right])
        y = b.aten(aten.mul.Tensor, y, call["alpha"])
        return b.aten(aten.add.Tensor, y, call[bias], alpha=call["beta"]) if call["beta"] else y
    product = basic.literal(aten.matmul.default, Slot(0), Slot(1))
    kernel = products.with_bias(call.literal(left, right, bias), product)
    inputs = [call[left], call[right], call[bias]]
    return b.emit("matmul", inputs, call.results, kernel, handles_empty=True)


@lowers("einsum")
def _einsum(b: Builder, call: AtenCall) -> Lowered:
    tensors, equation = call["tensors"], call["equation"]
    if len(tensors) != 2:  # PyTorch takes them two at a time, and keeps what lies between.
        return None
    kernel = basic.literal(aten.einsum.default, equation, [Slot(0), Slot(1)])
    return b.emit("einsum", tensors, call.results, kernel, equation=equation)


@lowers("shardwright::grouped_linear")
def _grouped_linear(b: Builder, call: AtenCall) -> Lowered:
    inputs = [call[name] for name in call.tensor_names()]
    kernel = basic.literal(products.through_experts, Slot(0), Slot(1), Slot(2))
    return b.emit("grouped_linear", inputs, call.results, kernel)


@lowers("shardwright::experts")
def _experts(b: Builder, call: AtenCall) -> Lowered:
    form = experts.Perceptron(*(call[name] for name in experts.Perceptron._fields))
    attrs = {
        name: call[name] for name in ("transposed", "interleaved", "weigh_input") if call[name]
    }
    attrs |= {"activation": form.activation} | ({"limit": form.limit} if form.clamps else {})
    inputs = [call[name] for name in call.tensor_names()]
    kernel = experts.kernel(form)
    return b.emit("experts", inputs, call.results, kernel, handles_empty=True, detail=form, **attrs)
