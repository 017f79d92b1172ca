"""Scans, and the causal convolution."""

from typing import Any

from shardwright._capture.aten import AtenCall
from shardwright._capture.builder import Builder
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import scans


@lowers("shardwright::scan")
def _scan(b: Builder, call: AtenCall) -> Lowered:
    spec, tensors = scans.Scan(*(call[name] for name in scans.Scan._fields)), call["tensors"]
    attrs: dict[str, Any] = {"chunk": call["chunk"]} if call["chunk"] else {}
    if spec.kind == "causal_conv":
        attrs = {"activation": spec.activation, "dilation": spec.dilation}
    return b.emit(spec.kind, tensors, call.results, scans.kernel(spec), **attrs)
