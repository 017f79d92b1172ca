"""Fused attention, with the causal mask and the grouped heads that a model has spelled out."""

import math

import torch

from shardwright._capture.aten import AtenCall, aten
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Type, Value
from shardwright._capture.lowerings import masks
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import attention
from shardwright._runtime.kernels.tiles import Attention


def _without_repeats(b: Builder, x: Value) -> Value:
    """Keys or values as they were before each head was repeated for its group of queries."""
    batch, heads, *rest = x.shape
    merged = x.made_by("reshape")
    repeated = (merged.inputs[0] if merged else x).made_by("expand")
    if not repeated:
        return x
    source, shape = repeated.inputs[0], repeated.outputs[0].shape
    own = shape[1] if merged else 1
    wanted = ((batch, own, 1, *rest), (batch, own, heads // own, *rest))
    if not merged:
        wanted = ((batch, 1, *rest), x.shape)
    return b.reshape(source, (batch, own, *rest)) if (source.shape, shape) == wanted else x


def _with_repeats(b: Builder, x: Value, heads: int) -> Value:
    batch, own, *rest = x.shape
    repeated = b.expand(b.reshape(x, (batch, own, 1, *rest)), (batch, own, heads // own, *rest))
    return b.reshape(repeated, (batch, heads, *rest))


def _additive(b: Builder, mask: Value, dtype: torch.dtype) -> Value:
    """One tensor for all the layers that share the mask; the kernel would make one for each."""
    if (mask, dtype) not in b.attention_masks:
        own = b.unexpanded(mask)
        if own.dtype == torch.bool:
            own = b.aten(aten.where.self, own, b.scalar(0, dtype), b.scalar(-math.inf, dtype))
        own = b.cast(own, dtype)
        b.attention_masks[mask, dtype] = b.reshape(own, (1,) * (4 - own.rank) + own.shape)
    return b.attention_masks[mask, dtype]


@lowers("scaled_dot_product_attention shardwright::modified_attention")
def _attention(b: Builder, call: AtenCall) -> Lowered:
    q, k, v, mask = (call[name] for name in ("query", "key", "value", "attn_mask"))
    causal, window, chunk = call.get("is_causal", False), 0, 0
    if not q.rank == k.rank == v.rank <= 4 or (causal and mask is not None):
        return None
    sinks, marks = bool(call.present("sinks")), None
    if mask is not None and (parts := masks.take_apart(b, mask, q.shape[-2], k.shape[-2], sinks)):
        (causal, window, chunk), marks, mask = *parts, None
    q, k, v = (b.reshape(x, (1,) * (4 - x.rank) + x.shape) for x in (q, k, v))
    batch, heads = ((1, 1) + call.shape[:-2])[-2:]
    q = b.expand(q, (batch, heads, *q.shape[2:]))
    k, v = (b.expand(x, (batch, *x.shape[1:])) for x in (k, v))
    grouped = [_without_repeats(b, x) for x in (k, v)]
    if mask is None and grouped[0].shape[1] == grouped[1].shape[1]:
        inputs = [q, *grouped]
    else:  # Not every device fuses grouped heads with a mask.
        inputs = [q, _with_repeats(b, k, heads), _with_repeats(b, v, heads)]
    if mask is not None:
        inputs.append(_additive(b, mask, q.dtype))
    inputs += [marks] if marks else []
    inputs += [call[name] for name in call.present("sinks")]
    variants = {"chunk": chunk, "softcap": call.get("softcap", 0.0), "sinks": sinks}
    spec = Attention(causal, window, call.get("dropout_p", 0.0), call["scale"], **variants)
    number = list(b.attention_masks.values()).index(marks) if marks else 0
    result = Type((batch, heads, *call.shape[-2:]), call.dtype)
    (y,) = b.emit(
        "attention",
        inputs,
        [result],
        attention.attention(spec, number),
        handles_empty=True,
        detail=spec,
        causal=causal,
        window=window,
        **{name: value for name, value in variants.items() if value},
    )
    return b.reshape(y, call.shape)
