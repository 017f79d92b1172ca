"""Fused attention on a shard of the batch, the heads or the sequence."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from shardwright._runtime import randomness
from shardwright._runtime.kernels import ring
from shardwright._runtime.kernels.basic import unless_empty
from shardwright._runtime.kernels.compiled import traceable
from shardwright._runtime.kernels.custom import traced_whole
from shardwright._runtime.kernels.tiles import Attention
from shardwright._runtime.op_context import Kernel, Site


@traced_whole
def modified_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    """Stands for attention with sinks or a cap while it is traced. The mask is added after that."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    scores = scores if attn_mask is None else scores + attn_mask.to(query.dtype)
    if sinks is None:
        return scores.softmax(3) @ value
    more = sinks.to(query.dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([more, scores], 3).softmax(3)[..., 1:] @ value


def _fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, spec: Attention) -> Tensor:
    attend = functools.partial(
        functional.scaled_dot_product_attention,
        attn_mask=bias,
        dropout_p=spec.dropout,
        is_causal=spec.causal,
        scale=spec.scale,
    )
    group = q.shape[1] // k.shape[1]
    # GPUs fuse grouped heads only in 16 bits. With a bias, capture has repeated them.
    if group == 1 or q.is_cpu or q.element_size() == 2:
        return attend(q, k, v, enable_gqa=group > 1)
    # Key heads that pose as samples need no copy for each query head.
    k, v = (t.flatten(0, 1).unsqueeze(1).expand(-1, group, -1, -1) for t in (k, v))
    y = attend(q.reshape(-1, group, *q.shape[2:]), k, v)
    return y.reshape(*q.shape[:3], -1)


@traceable(lambda spec, stream: not spec.dropout)
def _attention(
    seed: Tensor, q: Tensor, k: Tensor, v: Tensor, *biases: Tensor, spec: Attention, stream: int
) -> Tensor:
    """By one call of PyTorch's, wherever that would not write out every score."""
    trained = any(x.requires_grad for x in biases)
    unfused = q.is_cpu and (spec.dropout or trained or q.shape[3] != v.shape[3])
    if unfused or q.is_meta or (spec.dropout and type(seed) is not Tensor):  # No compiler can seed.
        return ring.attend(seed, q, k, v, None, *biases, spec=spec, shards=None, stream=stream)
    bias = biases[0] if biases else None
    if not spec.dropout:
        return _fused(q, k, v, bias, spec)
    with randomness.seeded(int(seed), stream, q.device):
        return _fused(q, k, v, bias, spec)


@traceable(lambda spec: True)
def _padded_on_cpu(q: Tensor, k: Tensor, v: Tensor, valid: Tensor, *, spec: Attention) -> Tensor:
    """Unlike scaled_dot_product_attention, its kernel takes a bias beside the causal mask."""
    bias = q.new_full(valid.shape, -math.inf).masked_fill_(valid, 0)
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    found: list[Tensor] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
        q, k, v, 0.0, spec.causal, attn_mask=bias, scale=spec.scale
    )
    return found[0]


def _takes_padding(site: Site) -> bool:
    is_cpu, sizes = site.rank.device.type == "cpu", [x.shape[3] for x in site.inputs[1:3]]
    return is_cpu and site.input_dtypes[3] == torch.bool and sizes[0] == sizes[1]


def _on_host(micro_batch: Any, mask: Tensor, *, key: object) -> Tensor:
    """The copy makes the host wait, so the layers share it."""
    if mask.is_cpu or mask.is_meta:
        return mask
    if key not in micro_batch.notes:
        micro_batch.notes[key] = mask.cpu()
    found: Tensor = micro_batch.notes[key]
    return found


def _shards(site: Site, spec: Attention) -> ring.Shards:
    """For queries that are split. The keys pass round if they are split too."""
    (queries, keys), mesh, at = site.inputs[:2], site.rank.mesh, site.rank.at
    splits = queries.splits([2])
    axes = tuple(splits)
    members = mesh.group(at, axes)
    own: list[Any] = [queries.runs(2, each) for each in members]
    has_one_run = all(split.outer == 1 for split in splits.values())
    is_plain = spec.causal and not (spec.window or spec.chunk)
    trades = is_plain and has_one_run and queries.shape[2] == keys.shape[2]
    held: list[Any]
    if keys.splits([2]):
        held = [keys.runs(2, each) for each in members]
        held = ring.traded(held) if trades else held
    else:  # A ring's worth at a time, which bounds the memory that their gradients take.
        whole, size = range(keys.shape[2]), max(-(-keys.shape[2] // len(members)), 1)
        held = [[whole[n : n + size] for n in range(0, len(whole), size)]]
    own = ring.traded(own) if trades else own
    return ring.Shards(own, held, site.rank.group(axes), mesh.position(at, axes), trades)


def attention(spec: Attention, mask_number: int = 0) -> Kernel:
    """Operators that read the same mask of padding or documents have the same `mask_number`."""

    def local(site: Site, *inputs: fx.Node, shards: ring.Shards | None = None) -> fx.Node:
        writer, (q, k, v, *masks) = site.writer, inputs
        sinks = masks.pop() if spec.sinks else None
        own = spec if writer.dropout else spec._replace(dropout=0.0)
        fixed = {"spec": own, "stream": site.stream() if own.dropout else 0}
        is_one = not (shards or spec.window or spec.chunk or spec.softcap or spec.sinks)
        if not masks or site.input_dtypes[3].is_floating_point:
            if is_one:
                return site.call(_attention, writer.seed, q, k, v, *masks, **fixed)
        elif is_one and not own.dropout and _takes_padding(site):
            return site.call(_padded_on_cpu, q, k, v, *masks, spec=own)
        else:
            key = (mask_number, site.inputs[3].placements)
            masks.append(site.call(_on_host, writer.micro_batch, masks[0], key=key))
        return site.call(ring.attend, writer.seed, q, k, v, sinks, *masks, shards=shards, **fixed)

    def kernel(site: Site, *inputs: fx.Node) -> fx.Node:
        masks = site.input_dtypes[3 : len(inputs) - spec.sinks]
        has_places = spec.causal or torch.int64 in masks or site.inputs[1].splits([2])
        # With no queries it must still pass on the others' keys. With no samples, none has any.
        if not (has_places and site.inputs[0].splits([2])) or 0 in site.result_shape[:2]:
            return unless_empty(local)(site, *inputs)
        return local(site, *inputs, shards=_shards(site, spec))

    return kernel
