"""Softmax, normalization and cross-entropy."""

import torch

from shardwright._capture import patterns
from shardwright._capture.aten import AtenCall
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Type, Unsupported
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import loss, norms, rms_norm, rows


@lowers("softmax _softmax log_softmax _log_softmax")
def _softmax(b: Builder, call: AtenCall) -> Lowered:
    if call.x.rank == 0:
        return None
    (dim,), kind = call.dims(), call.name.lstrip("_")
    kernel = rows.softmax(call.literal("self"), dim, log=kind == "log_softmax")
    return b.emit(kind, [call.x], call.results, kernel, handles_empty=True, axis=dim)


def _affine(call: AtenCall) -> tuple[bool, ...]:
    return tuple(call[name] is not None for name in ("weight", "bias"))


@lowers("layer_norm rms_norm")
def _normalize_trailing(b: Builder, call: AtenCall) -> Lowered:
    x, names = call.x, call.present("input", "weight", "bias")
    dims = tuple(range(x.rank - len(call["normalized_shape"]), x.rank))
    if call.name == "rms_norm":
        wide = rows.at_least_32_bits(x.dtype)
        eps = call.get("eps", torch.finfo(wide).eps)
        kernel = rms_norm.kernel(dims, eps, rms_norm.Precision(wide, wide, wide))
    else:

        def whole(site, *inputs):  # type: ignore[no-untyped-def]
            row = site.result_shape[dims[0] :]
            return call.literal(*names, normalized_shape=list(row))(site, *inputs)

        kernel = norms.layer_norm(whole, dims, call["eps"], _affine(call))
    inputs = [call[name] for name in names]
    return b.emit(call.name, inputs, call.results, kernel, handles_empty=True, axis=dims[0])


@lowers("group_norm instance_norm")
def _normalize_groups(b: Builder, call: AtenCall) -> Lowered:
    if call.get("running_mean") is not None:
        raise Unsupported("its instance norm keeps statistics; set track_running_stats=False")
    groups = call.get("num_groups", call.x.shape[1])
    kernel = norms.group_norm(groups, call["eps"], _affine(call))
    inputs = [call[name] for name in call.present("input", "weight", "bias")]
    return b.emit("group_norm", inputs, call.results, kernel, handles_empty=True, group=groups)


@lowers("batch_norm")
def _batch_norm(b: Builder, call: AtenCall) -> Lowered:
    """It has the same results in train() and eval(), so that one plan serves both."""
    optional = ("weight", "bias", "running_mean", "running_var")
    present = tuple(call[name] is not None for name in optional)
    kernel = norms.batch_norm(present, call["training"], call["momentum"], call["eps"])
    inputs = [call.x, *(call[name] for name in call.present(*optional))]
    statistics = [Type((call.x.shape[1],), inputs[-1].dtype)] * 2
    results = [*call.results, *(statistics if call["training"] or not b.inference else ())]
    y, *running = b.emit("batch_norm", inputs, results, kernel, handles_empty=True)
    for name, value in zip(call.present(*optional[2:]), running, strict=False):
        b.changed.append((call[name], b.stop_gradient(value)))
    return y


@lowers("cross_entropy_loss")
def _cross_entropy(b: Builder, call: AtenCall) -> Lowered:
    x, labels = call.x, call["target"]
    if labels.dtype.is_floating_point:
        return None
    # The kernel casts for itself, and so needs no second copy of the scores.
    viewed = x.made_by("reshape")
    scores = b.reshape(patterns.uncast(viewed.inputs[0] if viewed else x), x.shape)
    spec = loss.Loss(
        dim=min(x.rank - 1, 1),
        reduction=("none", "mean", "sum")[call["reduction"]],
        ignored=call["ignore_index"],
        smoothing=call["label_smoothing"],
        dtype=rows.at_least_32_bits(x.dtype),
    )
    inputs = [scores, labels, *(call[name] for name in call.present("weight"))]
    attrs = {"axis": spec.dim, "reduction": spec.reduction}
    kernel = loss.CrossEntropy(spec)
    return b.emit("cross_entropy", inputs, call.results, kernel, handles_empty=True, **attrs)
