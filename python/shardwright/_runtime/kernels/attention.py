"""Fused attention on a shard of the batch, the heads or the queries, and the rotary embedding."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from shardwright._runtime import randomness
from shardwright._runtime.kernels.custom import differentiating, traced_whole
from shardwright._runtime.op_context import Kernel, Site
from shardwright._spmd import resharding
from shardwright._spmd.groups import Group

aten = torch.ops.aten

_ALIGNMENT = 8  # In elements, of the rows that a GPU's fused kernels take.
_CAPPED_QUERIES = 256


@dataclass(frozen=True)
class Attention:
    causal: bool
    window: int  # The keys that a causal query sees, its own included; 0 for all before it.
    dropout: float
    scale: float | None
    chunk: int = 0  # A causal query sees only the keys of its own chunk of this size.
    softcap: float = 0.0
    sinks: bool = False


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


def _with_sinks(tensors: Sequence[Tensor], causal: bool, dropout: float, scale: float) -> Tensor:
    """The sinks pose as a first key with no value, which reads a new feature of the queries."""
    q, k, v, *masks, sinks = tensors
    feature = (sinks / scale).to(q.dtype).view(-1, 1, 1).expand(*q.shape[:3], 1)
    masks = [functional.pad(x.expand(*x.shape[:-1], k.shape[2]), [1, 0]) for x in masks]
    size, shift = q.shape[3], int(causal)  # A query for that key keeps the diagonal in place.
    q = functional.pad(torch.cat([q, feature], 3), [0, _ALIGNMENT - 1, shift, 0])
    k, v = (functional.pad(x, [0, _ALIGNMENT, 1, 0]) for x in (k, v))
    k[:, :, 0, size] = 1
    return _fused([q, k, v, *masks], causal, dropout, scale)[:, :, shift:, :-_ALIGNMENT]


def _attend(
    tensors: Sequence[Tensor], first: int, causal: bool, dropout: float, scale: float, cap: float
) -> Tensor:
    """After q, k and v may come a mask, and then sinks. q starts at the position `first`."""
    q, k, v, *masks = tensors
    sinks = masks.pop() if masks and masks[-1].dim() == 1 else None
    if not cap:
        return (_fused if sinks is None else _with_sinks)(tensors, causal, dropout, scale)
    rows, keys = q.shape[:3], k.shape[2]
    scores = (q * (scale / cap)).reshape(*k.shape[:2], -1, q.shape[3]) @ k.mT
    if causal:
        masks = [q.new_full((rows[2], keys), -math.inf).triu_(first + 1)]
    scores = scores.view(*rows, keys).tanh()
    scores = torch.add(masks[0], scores, alpha=cap) if masks else scores * cap
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype).view(-1, 1, 1).expand(*rows, 1)], 3)
    weights = scores.softmax(3) if sinks is None else scores.softmax(3)[..., :keys]
    weights = functional.dropout(weights, dropout).reshape(*k.shape[:2], -1, keys)
    return (weights @ v).view(*rows, -1)


def _blocks(tensors: Sequence[Tensor], causal: bool, cap: float) -> Iterator[tuple[int, list[Any]]]:
    """Capped scores are written out, so few at once: a first query, and each tensor's index."""
    count, every = tensors[0].shape[2], slice(None)
    size = _CAPPED_QUERIES if cap else count
    for first in range(0, count, size):
        rows, seen = slice(first, first + size), slice(first + size) if causal else every
        rest = [
            (..., rows if x.shape[-2] > 1 else every, every) if x.dim() > 1 else ...
            for x in tensors[3:]
        ]
        yield first, [(..., rows, every), (..., seen, every), (..., seen, every), *rest]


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
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    if mask is not None:  # Not every device fuses grouped heads with a mask.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    tensors = [x for x in (query, key, value, mask, sinks) if x is not None]
    return _attend(tensors, 0, False, 0.0, scale, softcap)


@torch.library.custom_op("shardwright::attention", mutates_args=())
def _replayed(
    tensors: list[Tensor],
    seed: Tensor,
    stream: int,
    causal: bool,
    dropout: float,
    scale: float,
    cap: float,
) -> Tensor:
    """Attention that keeps no scores, since backward runs it again with the same dropout."""
    y = _replayed_shape(tensors)
    with randomness.seeded(int(seed), stream, y.device):
        for first, indices in _blocks(tensors, causal, cap):
            own = [x.detach()[index] for x, index in zip(tensors, indices, strict=True)]
            y[indices[0]] = _attend(own, first, causal, dropout, scale, cap)
    return y


@torch.library.custom_op("shardwright::attention_backward", mutates_args=())
def _replayed_backward(
    gradient: Tensor,
    tensors: list[Tensor],
    trained: list[int],
    seed: Tensor,
    stream: int,
    causal: bool,
    dropout: float,
    scale: float,
    cap: float,
) -> list[Tensor]:
    wide = torch.promote_types(gradient.dtype, torch.float32) if cap else None
    sums = [tensors[i].new_zeros(tensors[i].shape, dtype=wide) for i in trained]
    with randomness.seeded(int(seed), stream, gradient.device):
        for first, indices in _blocks(tensors, causal, cap):
            own = [x[index].detach() for x, index in zip(tensors, indices, strict=True)]
            returned = gradient[indices[0]]
            with differentiating():
                leaves = [own[i].requires_grad_() for i in trained]
                y = _attend(own, first, causal, dropout, scale, cap)
                found = torch.autograd.grad(y, leaves, returned)
            for i, total, each in zip(trained, sums, found, strict=True):
                total[indices[i]].add_(each)
    return [total.to(tensors[i].dtype) for i, total in zip(trained, sums, strict=True)]


def _replayed_shape(tensors: list[Tensor], *rest: Any) -> Tensor:
    batch, heads, queries, _ = tensors[0].shape
    return tensors[0].new_empty(batch, queries, heads, tensors[2].shape[3]).transpose(1, 2)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    tensors, seed, *ctx.settings = inputs
    ctx.trained = [i for i, x in enumerate(tensors) if x.requires_grad]
    ctx.save_for_backward(seed, *tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    seed, *tensors = ctx.saved_tensors
    found = _replayed_backward(gradient, tensors, ctx.trained, seed, *ctx.settings)
    by_input = dict(zip(ctx.trained, found, strict=True))
    return [by_input.get(i) for i in range(len(tensors))], None, *[None] * len(ctx.settings)


_replayed.register_fake(_replayed_shape)
_replayed.register_autograd(_backward, setup_context=_save)
_replayed_backward.register_fake(
    lambda gradient, tensors, trained, *rest: [
        tensors[i].new_empty(tensors[i].shape) for i in trained
    ]
)


def _attention(
    seed: Tensor,
    *tensors: Tensor,
    stream: int,
    causal: bool,
    dropout: float,
    scale: float,
    cap: float,
) -> Tensor:
    device = tensors[0].device
    # The CPU has no fused kernel for dropout or a trained mask, and a compiler cannot seed one.
    unfused = device.type == "cpu" and (dropout or any(t.requires_grad for t in tensors[3:]))
    if unfused or cap or tensors[-1].dim() == 1 or (dropout and type(seed) is not Tensor):
        result: Tensor = _replayed(list(tensors), seed, stream, causal, dropout, scale, cap)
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
    return 1 if device.type in ("cpu", "meta") else _ALIGNMENT


def _swap(x: Tensor, *, group: Group, partner: int) -> Tensor:
    sizes = [len(x) if member == partner else 0 for member in range(group.size)]
    return resharding.exchanged(x, group, sizes, sizes)


def _balances(spec: Attention, site: Site) -> bool:
    """Whether each rank trades the later half of its queries for that of the rank opposite."""
    layout = site.inputs[0]
    splits = layout.splits([2])
    ways = math.prod(layout.mesh.sizes[axis] for axis in splits)
    plain = all(split.outer == split.inner == 1 for split in splits.values())
    square = layout.shape[2] == site.inputs[1].shape[2] and len(site.inputs) == 3 + spec.sinks
    return (
        not (spec.window or spec.chunk) and plain and square and layout.shape[2] % (2 * ways) == 0
    )


def attention(spec: Attention) -> Kernel:
    def kernel(site: Site, q: fx.Node, k: fx.Node, v: fx.Node, *rest: fx.Node) -> fx.Node:
        layout, keys = site.inputs[0], site.inputs[1].shape[2]
        masks, sinks = (rest[:-1], rest[-1:]) if spec.sinks else (rest, ())

        def attend(block: int, causal: bool, *tensors: fx.Node) -> fx.Node:
            return site.call(
                _attention,
                site.writer.seed,
                *tensors,
                *sinks,
                stream=site.stream() + (block << 44),
                causal=causal,
                dropout=spec.dropout if site.writer.dropout else 0.0,
                scale=layout.shape[3] ** -0.5 if spec.scale is None else spec.scale,
                cap=spec.softcap,
            )

        if not spec.causal or not (spec.window or spec.chunk or layout.splits([2])):
            return attend(0, spec.causal, q, k, v, *masks)

        blocks = itertools.count()

        def attend_rows(rows: fx.Node, own: range) -> fx.Node:
            """They meet only the keys that they can see. Taken backward, each row of their mask is
            the one before it, shifted; so all are views of one vector, which layers share."""
            first = max(own[0] - spec.window + 1, 0) if spec.window else 0
            first = own[0] - own[0] % spec.chunk if spec.chunk else first
            count = min(own[-1] + 1, keys) - first
            seen = [site.call(aten.slice.Tensor, t, 2, first, first + count) for t in (k, v)]
            if own[0] == first and len(own) <= (spec.window or keys):
                return attend(next(blocks), True, rows, *seen)
            step, parts = 1 if spec.softcap else _mask_step(site.rank.device), []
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
                size = spec.window or spec.chunk or len(run)
                size = min(size, _CAPPED_QUERIES) if spec.softcap and spec.window else size
                start = -(run[0] % spec.chunk) if spec.chunk else 0
                for own in (run[max(n, 0) : n + size] for n in range(start, len(run), size)):
                    rows = site.call(aten.slice.Tensor, q, 2, done, done + len(own))
                    results.append(attend_rows(rows, own))
                    done += len(own)
        return results[0] if len(results) == 1 else site.call(aten.cat.default, results, 2)

    return kernel


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
