"""Reductions, scans and sorting."""

import torch

from shardwright._capture.aten import AtenCall, aten
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Type
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import basic, rows


@lowers("sum mean amax amin max min logsumexp prod any all var std linalg_vector_norm")
def _reduce(b: Builder, call: AtenCall) -> Lowered:
    if len(call.results) > 1:
        return _extreme_with_index(b, call)
    if (
        call.name in ("any", "all")
        and call.x.rank == 0
        and call.x.dtype == call.dtype == torch.bool
    ):
        return call.x
    if "other" in call.arguments or call.x.rank == 0:
        return None
    dims, keep = call.dims(), bool(call.get("keepdim"))
    if call.name in ("any", "all") and call.get("dim") == []:
        return None
    kernel, kind = call.literal("self"), "reduce"
    statistics = call.name in ("amax", "amin", "max", "min", "logsumexp")
    if call.name in ("sum", "mean"):
        if call.x.dtype.is_floating_point and not call.dtype.is_floating_point:
            return None
        kind = f"reduce_{call.name}"
        kernel = rows.mean(dims, keep) if call.name == "mean" else kernel
    elif call.name == "logsumexp":
        kind, kernel = "reduce_log_sum_exp", rows.log_sum_exp(kernel, dims)
    elif statistics:
        kind, kernel = f"reduce_{call.name[-3:]}", rows.extreme(kernel, dims, call.name[-3:])
    return b.emit(
        kind, [call.x], call.results, kernel, handles_empty=statistics, axes=dims, keepdims=keep
    )


def _extreme_with_index(b: Builder, call: AtenCall) -> Lowered:
    (dim,) = call.dims()
    if call.x.rank == 0:
        return None
    shape = (*call.x.shape[:dim], 1, *call.x.shape[dim + 1 :])
    kept = [Type(shape, each.dtype) for each in call.results]
    found = b.emit("top_k", [call.x], kept, call.literal("self", keepdim=True), axis=dim, k=1)
    return [b.reshape(each, call.shape) for each in found]


@lowers("argmax argmin")
def _position(b: Builder, call: AtenCall) -> Lowered:
    if call.x.rank == 0:
        return None
    if call["dim"] is not None:
        return b.as_is(call.name, call, axis=call.dims()[0], keepdims=call["keepdim"])
    flat = b.reshape(call.x, [call.x.numel()])
    return b.reshape(b.aten(call.target, flat, 0), call.shape)


@lowers("topk sort cummax cummin")
def _largest(b: Builder, call: AtenCall) -> Lowered:
    (dim,) = call.dims()
    return b.as_is("top_k", call, axis=dim, k=call.shape[dim]) if call.x.rank else None


@lowers("cumsum")
def _running_sum(b: Builder, call: AtenCall) -> Lowered:
    if call.x.rank == 0:
        return b.cast(call.x, call.dtype)
    (dim,) = call.dims()
    kernel = basic.literal(aten.cumsum.default, basic.Slot(0), dim, dtype=call.dtype)
    return b.emit("cumsum", [b.cast(call.x, call.dtype)], call.results, kernel, axis=dim)
