"""Fused attention on a shard of the batch, the heads or the queries, and the rotary embedding."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from shardwright._runtime import randomness
from shardwright._runtime.op_context import Kernel, Site
from shardwright._spmd import resharding
from shardwright._spmd.groups import Group

aten = torch.ops.aten


@dataclass(frozen=True)
class Attention:
    causal: bool
    window: int  # The keys that a causal query sees, its own included; 0 for all before it.
    dropout: float
    scale: float | None


def _fused(tensors: Sequence[Tensor], causal: bool, dropout: float, scale: float | None) -> Tensor:
    q, k, v, *mask = tensors
    attend = functools.partial(
        functional.scaled_dot_product_attention,
        attn_mask=mask[0] if mask else None,
        dropout_p=dropout,
        is_causal=causal,
        scale=scale,
    )
    group = q.shape[1] // k.shape[1]
    # GPUs fuse grouped heads only in 16 bits and with no mask.
    if group == 1 or (not mask and (q.is_cpu or q.element_size() == 2)):
        return attend(q, k, v, enable_gqa=group > 1)
    # Key heads that pose as samples need no copy for each query head.
    k, v = (t.flatten(0, 1).unsqueeze(1).expand(-1, group, -1, -1) for t in (k, v))
    y = attend(q.reshape(-1, group, *q.shape[2:]), k, v)
    return y.reshape(*q.shape[:3], -1)


@torch.library.custom_op("shardwright::attention", mutates_args=())
def _replayed(
    tensors: list[Tensor], seed: Tensor, stream: int, causal: bool, dropout: float, scale: float
) -> Tensor:
    """Attention that keeps no scores, since backward runs it again with the same dropout."""
    with randomness.seeded(int(seed), stream, tensors[0].device):
        y = _fused([t.detach() for t in tensors], causal, dropout, scale)
    return y.transpose(1, 2).contiguous().transpose(1, 2)


@torch.library.custom_op("shardwright::attention_backward", mutates_args=())
def _replayed_backward(
    gradient: Tensor,
    tensors: list[Tensor],
    trained: int,
    seed: Tensor,
    stream: int,
    causal: bool,
    dropout: float,
    scale: float,
) -> list[Tensor]:
    # A custom operator runs with autograd switched off at the dispatcher.
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
        randomness.seeded(int(seed), stream, gradient.device),
    ):
        leaves = [t.detach().requires_grad_(i < trained) for i, t in enumerate(tensors)]
        y = _fused(leaves, causal, dropout, scale)
        return [each.contiguous() for each in torch.autograd.grad(y, leaves[:trained], gradient)]


def _replayed_shape(tensors: list[Tensor], *rest: Any) -> Tensor:
    batch, heads, queries, _ = tensors[0].shape
    return tensors[0].new_empty(batch, queries, heads, tensors[2].shape[3]).transpose(1, 2)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    tensors, seed, *ctx.settings = inputs
    ctx.trained = 4 if len(tensors) > 3 and tensors[3].requires_grad else 3
    ctx.save_for_backward(seed, *tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    seed, *tensors = ctx.saved_tensors
    found = _replayed_backward(gradient, tensors, ctx.trained, seed, *ctx.settings)
    return found + [None] * (len(tensors) - ctx.trained), None, None, None, None, None


_replayed.register_fake(_replayed_shape)
_replayed.register_autograd(_backward, setup_context=_save)
_replayed_backward.register_fake(
    lambda gradient, tensors, trained, *rest: [t.new_empty(t.shape) for t in tensors[:trained]]
)


def _attention(
    seed: Tensor, *tensors: Tensor, stream: int, causal: bool, dropout: float, scale: float
) -> Tensor:
    device = tensors[0].device
    # The CPU has no fused kernel for dropout or a trained mask, and a compiler cannot seed one.
    unfused = device.type == "cpu" and (dropout or any(t.requires_grad for t in tensors[3:]))
    if unfused or (dropout and type(seed) is not Tensor):
        result: Tensor = _replayed(list(tensors), seed, stream, causal, dropout, scale)
        return result
    if not dropout:
        return _fused(tensors, causal, dropout, scale)
    with randomness.seeded(int(seed), stream, device):
        return _fused(tensors, causal, dropout, scale)


def _diagonals(last: int, count: int, window: int, dtype: torch.dtype) -> Tensor:
    """Element n is the mask for a key that lies `last` - n before its query."""
    behind = last - torch.arange(count, device="cpu")
    hidden = (behind < 0) | (behind >= (window or math.inf))
    return torch.zeros(count, dtype=dtype, device="cpu").masked_fill_(hidden, -math.inf)


def _every(x: Tensor, *, start: int, step: int) -> Tensor:
    """Some queries, from the last but `start` backward."""
    return x.index_select(2, torch.arange(x.shape[2] - 1 - start, -1, -step, device=x.device))


def _in_order(*parts: Tensor) -> Tensor:
    """The inverse of `_every`, for each start in turn."""
    count, device = sum(x.shape[2] for x in parts), parts[0].device
    places = [
        torch.arange(count - 1 - i, -1, -len(parts), device=device) for i in range(len(parts))
    ]
    joined = parts[0] if len(parts) == 1 else torch.cat(parts, 2)
    return joined.index_select(2, torch.cat(places).argsort())


def _mask_step(device: torch.device) -> int:
    """The elements between a mask's rows. A GPU's kernel copies a mask whose rows are unaligned."""
    return 1 if device.type in ("cpu", "meta") else 8


def _swap(x: Tensor, *, group: Group, partner: int) -> Tensor:
    sizes = [len(x) if member == partner else 0 for member in range(group.size)]
    return resharding.exchanged(x, group, sizes, sizes)


def _balances(spec: Attention, site: Site) -> bool:
    """Whether each rank trades the later half of its queries for that of the rank opposite."""
    layout = site.inputs[0]
    splits = layout.splits([2])
    ways = math.prod(layout.mesh.sizes[axis] for axis in splits)
    plain = all(split.outer == split.inner == 1 for split in splits.values())
    square = layout.shape[2] == site.inputs[1].shape[2] and len(site.inputs) == 3
    return not spec.window and plain and square and layout.shape[2] % (2 * ways) == 0


def attention(spec: Attention) -> Kernel:
    def kernel(site: Site, q: fx.Node, k: fx.Node, v: fx.Node, *mask: fx.Node) -> fx.Node:
        layout, keys = site.inputs[0], site.inputs[1].shape[2]

        def attend(block: int, causal: bool, *tensors: fx.Node) -> fx.Node:
            return site.call(
                _attention,
                site.writer.seed,
                *tensors,
                stream=site.stream() + (block << 44),
                causal=causal,
                dropout=spec.dropout if site.writer.dropout else 0.0,
                scale=layout.shape[3] ** -0.5 if spec.scale is None else spec.scale,
            )

        if not spec.causal or not (spec.window or layout.splits([2])):
            return attend(0, spec.causal, q, k, v, *mask)

        blocks = itertools.count()

        def attend_rows(rows: fx.Node, own: range) -> fx.Node:
            """They meet only the keys that they can see. Taken backward, each row of their mask is
            the one before it, shifted; so all are views of one vector, which layers share."""
            first = max(own[0] - spec.window + 1, 0) if spec.window else 0
            count = min(own[-1] + 1, keys) - first
            seen = [site.call(aten.slice.Tensor, t, 2, first, first + count) for t in (k, v)]
            if own[0] == 0 and len(own) <= (spec.window or keys):
                return attend(next(blocks), True, rows, *seen)
            step, parts = _mask_step(site.rank.device), []
            for start in range(min(step, len(own))):
                last, dtype = own[-1] - start - first, site.input_dtypes[0]
                band = (last, len(own) + count, spec.window, dtype)
                table = site.writer.table(band, functools.partial(_diagonals, *band))
                shape = [len(own[start::step]), count]
                mask = site.call(aten.as_strided.default, table, shape, [step, 1])
                some = site.call(_every, rows, start=start, step=step)
                parts.append(attend(next(blocks), False, some, *seen, mask))
            return site.call(_in_order, *parts)

        runs = layout.runs(2, site.rank.at)
        if _balances(spec, site):
            axes, (queries,) = tuple(layout.splits([2])), runs
            group, half = site.rank.group(axes), len(queries) // 2
            partner = group.size - 1 - layout.mesh.position(site.rank.at, axes)
            swap = functools.partial(site.call, _swap, group=group, partner=partner)
            early, late = (site.call(aten.slice.Tensor, q, 2, i, i + half) for i in (0, half))
            theirs = range(keys - queries[0] - half, keys - queries[0])
            results = [attend_rows(early, queries[:half]), swap(attend_rows(swap(late), theirs))]
        else:
            results, done = [], 0
            for run in runs:
                size = spec.window or len(run)
                for own in (run[n : n + size] for n in range(0, len(run), size)):
                    rows = site.call(aten.slice.Tensor, q, 2, done, done + len(own))
                    results.append(attend_rows(rows, own))
                    done += len(own)
        return results[0] if len(results) == 1 else site.call(aten.cat.default, results, 2)

    return kernel


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
