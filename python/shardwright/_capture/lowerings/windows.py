"""Convolutions, pooling and resizing."""

from shardwright._capture.aten import AtenCall, aten
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Value
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import products


def _per_axis(call: AtenCall, name: str, count: int, default: int | list[int]) -> list[int]:
    given = call.get(name) or default
    given = [given] if isinstance(given, int) else list(given)
    return given * count if len(given) == 1 else given


@lowers("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
def _convolution(b: Builder, call: AtenCall) -> Lowered:
    count = call["weight"].rank - 2
    if isinstance(call["padding"], str) or call.x.rank != count + 2:
        return None
    transposed = bool(call.get("transposed", "transpose" in call.name))
    stride, dilation = (_per_axis(call, name, count, 1) for name in ("stride", "dilation"))
    padding, extra = (_per_axis(call, name, count, 0) for name in ("padding", "output_padding"))
    kernel = products.convolution(stride, padding, dilation, transposed, extra)
    inputs = [call[name] for name in call.present("input", "weight", "bias")]
    return b.emit(
        "conv_transpose" if transposed else "conv",
        inputs,
        call.results,
        products.with_bias(kernel, kernel, trailing=count) if len(inputs) > 2 else kernel,
        handles_empty=len(inputs) > 2,
        strides=stride,
        pads=padding,
        dilations=dilation,
        output_padding=extra,
        group=call["groups"],
    )


@lowers("max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d")
def _pool(b: Builder, call: AtenCall) -> Lowered:
    count = int(call.name[-2])
    if call.x.rank != count + 2:
        return None
    window = _per_axis(call, "kernel_size", count, 1)
    return b.as_is(
        "max_pool" if call.name.startswith("max") else "average_pool",
        call,
        kernel_shape=window,
        strides=_per_axis(call, "stride", count, window),
        pads=_per_axis(call, "padding", count, 0),
        dilations=_per_axis(call, "dilation", count, 1),
        ceil_mode=call["ceil_mode"],
    )


@lowers(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d upsample_nearest1d "
    "upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_bicubic2d upsample_trilinear3d"
)
def _resize(b: Builder, call: AtenCall) -> Lowered:
    count = int(call.name[-2])
    space = list(range(call.x.rank - count, call.x.rank))
    if call.name.startswith("adaptive") and call.shape == call.x.shape:
        return call.x
    if call.name.startswith("adaptive") and set(call.shape[-count:]) == {1}:
        mean: Value = b.aten(aten.mean.dim, call.x, space, True)
        return mean
    return b.as_is("resize", call, axes=space, sizes=call.shape[-count:])
