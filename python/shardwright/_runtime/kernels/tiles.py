"""Attention of one run of queries over one run of keys, with no mask of queries times keys.

What the queries see is cut into tiles: rectangles, and squares on the causal diagonal. Only a tile
that a window's edge crosses, or one of many short documents, needs a bias. It then has few rows.

A mask is one of these, each of rank 4:
- A float bias, which may differ by query. There is then no band.
- `[batch, 1, 1, keys]` of bool: the keys that are not padding.
- `[batch, 1, 1, keys]` of int64: twice each token's document, plus 1 if it is padding.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright._runtime import randomness
from shardwright._runtime.kernels.rows import at_least_32_bits
from shardwright._runtime.kernels.tile_kernels import Flash, Kernel, Operands, Plain, fused_kernel

_FEWEST_ROWS, _MOST_ROWS = 128, 256  # Of a tile with a bias, or whose scores are written out.
# The scores that a head computes in about the time that one more kernel takes to launch. Assumed.
_LAUNCH_SCORES = {"cpu": 256**2, "cuda": 1024**2}
_ALL = slice(None)


class Attention(NamedTuple):
    causal: bool
    window: int  # The keys that a causal query sees, its own included; 0 for all before it.
    dropout: float
    scale: float | None
    chunk: int = 0  # A causal query sees only the keys of its own chunk of this size.
    softcap: float = 0.0
    sinks: bool = False
    trains_bias: bool = False

    def seen(self, rows: range, keys: range) -> range:
        """The keys that any of the queries may see."""
        if not self.causal or not rows:
            return keys if rows else rows
        first = rows.start - self.window + 1 if self.window else 0
        first = rows.start - rows.start % self.chunk if self.chunk else first
        return _both(keys, range(first, rows.stop))


class _Tile(NamedTuple):
    rows: range
    keys: range
    causal: bool = False
    banded: bool = False  # Its bias has to hide what lies outside the band.
    samples: slice = _ALL


def _both(one: range, two: range) -> range:
    return range(max(one.start, two.start), min(one.stop, two.stop))


def _band(spec: Attention, rows: range, keys: range, few: bool, windows: bool) -> Iterator[_Tile]:
    """Tiles of `few` rows, or else of as many as can be. The kernel may take `windows`."""
    if spec.chunk:
        for start in range(rows.start - rows.start % spec.chunk, rows.stop, spec.chunk):
            own = range(start, start + spec.chunk)
            yield from _band(spec._replace(chunk=0), _both(rows, own), _both(keys, own), few, False)
        return
    if spec.causal:
        rows = _both(rows, range(keys.start, keys.stop + spec.window - 1 if spec.window else 2**62))
    if not (keys := spec.seen(rows, keys)):
        return
    is_cut = spec.window and rows[-1] - keys[0] >= spec.window
    if few or (is_cut and not (windows and rows == keys)):
        size = min(max(len(rows) // 4, _FEWEST_ROWS), _MOST_ROWS)
        for own in (rows[n : n + size] for n in range(0, len(rows), size)):
            yield _Tile(own, spec.seen(own, keys), banded=spec.causal)
    elif not spec.causal or keys.stop <= rows.start + 1:
        yield _Tile(rows, keys)
    else:
        square = range(rows.start, keys.stop)
        yield _Tile(square, square, causal=True)
        if keys.start < square.start:
            yield _Tile(square, range(keys.start, square.start))
        if square.stop < rows.stop:
            yield _Tile(range(square.stop, rows.stop), keys)


def _runs(marks: Tensor, most: int) -> list[list[tuple[int, range]]] | None:
    """For each sample, its runs of equal marks. None if they need more than `most` kernels."""
    ends = (marks[:, 1:] != marks[:, :-1]).nonzero()
    if most == 0 or (len(ends) and len(ends) + len(marks) > most):
        return None
    starts = [[(int(mark), 0)] for mark in marks[:, 0].tolist()]
    later = marks[ends[:, 0], ends[:, 1] + 1].tolist()
    for (sample, end), mark in zip(ends.tolist(), later, strict=True):
        starts[sample].append((int(mark), end + 1))
    return [
        [(mark, range(start, stop)) for (mark, start), (_, stop) in itertools.pairwise(own)]
        for own in ([*each, (0, marks.shape[1])] for each in starts)
    ]


def _documents(marks: Tensor, rows: range, most: int) -> list[tuple[slice, range, range]] | None:
    """Samples, with queries and the keys of their document. Samples that are alike go together."""
    is_padding = marks.dtype == torch.bool
    if (runs := _runs(~marks if is_padding else marks, most)) is None:
        return None
    found = []
    for own, alike in itertools.groupby(range(len(runs)), runs.__getitem__):
        first, *others = alike
        samples = _ALL if len(others) + 1 == len(runs) else slice(first, first + len(others) + 1)
        queries = collections.defaultdict(list)
        for mark, run in [(0, rows)] if is_padding else own:
            queries[mark & ~1].append(run)
        found += [(samples, each, keys) for mark, keys in own for each in queries[mark]]
    return found


def merge(y: Tensor, sums: Tensor, other: Tensor, other_sums: Tensor) -> None:
    """Adds to a result, and to its log-sum-exp, those of other keys."""
    share = torch.sigmoid(other_sums - sums).nan_to_num_(0).unsqueeze(3)
    y.mul_(1 - share).addcmul_(other, share)
    sums.copy_(torch.logaddexp(sums, other_sums))


def by_token(like: Tensor, size: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Room for [batch, heads, sequence, size], with a token's heads side by side."""
    batch, heads, length, own = like.shape
    return like.new_empty(batch, length, heads, size or own, dtype=dtype).transpose(1, 2)


class _Tiling:
    def __init__(self, tensors: Sequence[Tensor], starts: Sequence[int], spec: Attention) -> None:
        """After q, k and v may come a mask, and then its copy on the host if it is not a bias."""
        self.q, self.k, self.v, *masks = tensors
        self.spec, self._mask = spec, masks[0] if masks else None
        self.rows, self.keys = (
            range(n, n + x.shape[2]) for n, x in zip(starts, tensors[:2], strict=True)
        )
        pieces = None
        if len(masks) > 1:
            scores = len(self.q) * len(self.rows) * len(self.keys)
            most = scores // _LAUNCH_SCORES.get(self.q.device.type, scores + 1)
            pieces = _documents(masks[1][:, 0, 0], self.rows, most) if most else None
            self._mask = self._mask if pieces is None else None
        is_plain = spec.softcap or spec.trains_bias
        self._unbiased, self._biased = (
            None if is_plain else fused_kernel(self.q, self.k, self.v, spec.dropout, biased)
            for biased in (False, True)
        )
        self._plain = Plain(spec.softcap, spec.trains_bias, len(masks) == 1 and not spec.sinks)
        kernel = self._unbiased if self._mask is None else self._biased
        few = kernel is None or (self._mask is not None and self._mask.dtype == torch.int64)
        self.tiles = [
            tile._replace(samples=samples)
            for samples, rows, keys in (
                [(_ALL, self.rows, self.keys)] if pieces is None else pieces
            )
            for tile in _band(
                spec, _both(rows, self.rows), _both(keys, self.keys), few, type(kernel) is Flash
            )
        ]
        whole = (self.rows, self.keys, _ALL)
        self.is_one = [(tile.rows, tile.keys, tile.samples) for tile in self.tiles] == [whole]

    def places(self, tile: _Tile) -> tuple[tuple[slice, ...], ...]:
        """Of its queries, and of its keys."""
        return tuple(
            (tile.samples, _ALL, slice(own.start - whole.start, own.stop - whole.start))
            for own, whole in ((tile.rows, self.rows), (tile.keys, self.keys))
        )

    def rows_of(self, bias: Tensor, tile: _Tile) -> Tensor:
        return bias[:, :, self.places(tile)[0][2]] if bias.shape[2] > 1 else bias

    def _bias(self, tile: _Tile) -> Tensor | None:
        mask, (rows, keys) = self._mask, tile[:2]
        if mask is not None and mask.is_floating_point():
            return self.rows_of(mask, tile)
        seen = None if mask is None else mask[..., keys.start : keys.stop]
        if mask is not None and mask.dtype == torch.int64:
            seen = (mask[..., rows.start : rows.stop] & ~1).mT.eq(mask[..., keys.start : keys.stop])
        if tile.banded:
            ahead = rows.start - keys.start
            band = self.q.new_ones(1, 1, len(rows), len(keys), dtype=torch.bool).tril_(ahead)
            band = band.triu_(ahead - self.spec.window + 1) if self.spec.window else band
            seen = band if seen is None else seen & band
        if seen is None:
            return None
        return self.q.new_full(seen.shape, -math.inf).masked_fill_(seen, 0)

    def call(self, tile: _Tile) -> tuple[Kernel, Operands]:
        spec, bias, (rows, keys) = self.spec, self._bias(tile), self.places(tile)
        q, k, v = self.q, self.k, self.v
        q, k, v = (q, k, v) if self.is_one else (q[rows], k[keys], v[keys])
        window = spec.window if tile.causal and spec.window < len(tile.rows) else 0
        scale = q.shape[3] ** -0.5 if spec.scale is None else spec.scale
        kernel = (self._unbiased if bias is None else self._biased) or self._plain
        return kernel, Operands(q, k, v, bias, tile.causal, window, scale, spec.dropout)

    def forward(self, tile: _Tile) -> tuple[Tensor, Tensor]:
        kernel, x = self.call(tile)
        y, sums, *_ = kernel.forward(x)
        if self._mask is None or x.bias is None:
            return y, sums
        # The kernels differ in the log-sum-exp of a query that sees nothing.
        most = x.bias.cummax(3)[0][:, :, 0] if tile.causal else x.bias.amax(3)
        return y, sums.masked_fill(most == -math.inf, -math.inf)


def _drawing(seed: Tensor, stream: int, spec: Attention, like: Tensor) -> Any:
    if not spec.dropout:
        return contextlib.nullcontext()
    return randomness.seeded(int(seed), stream, like.device)


def _like_forward(tensors: Sequence[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    q, _, v = tensors[:3]
    return by_token(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=at_least_32_bits(q.dtype))


def _like_backward(tensors: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    biases = tensors[3:4] if Attention(*rest[6:]).trains_bias else []
    return [*map(by_token, tensors[:3]), *(x.new_empty(x.shape) for x in biases)]


def _forward(
    tensors: Sequence[Tensor], seed: Tensor, stream: int, starts: Sequence[int], *spec: Any
) -> tuple[Tensor, Tensor]:
    tiling = _Tiling(tensors, starts, Attention(*spec))
    with _drawing(seed, stream, tiling.spec, tiling.q):
        if tiling.is_one:
            return tiling.forward(tiling.tiles[0])
        y, sums = _like_forward(tensors)
        y.zero_(), sums.fill_(-math.inf)
        reached: dict[int | None, int] = {}  # By first sample: the end of the rows so far.
        for tile in tiling.tiles:
            rows, found = tiling.places(tile)[0], tiling.forward(tile)
            end = reached.get(tile.samples.start, 0)
            if tile.rows.start < end:
                merge(y[rows], sums[rows], *found)
            else:
                y[rows], sums[rows] = found
            reached[tile.samples.start] = max(end, tile.rows.stop)
    return y, sums


def _backward(
    tensors: Sequence[Tensor],
    gradient: Tensor,
    y: Tensor,
    sums: Tensor,
    seed: Tensor,
    stream: int,
    starts: Sequence[int],
    *spec: Any,
) -> list[Tensor]:
    tiling = _Tiling(tensors, starts, Attention(*spec))
    with _drawing(seed, stream, tiling.spec, tiling.q):
        if tiling.is_one:
            kernel, x = tiling.call(tiling.tiles[0])
            return list(kernel.backward(x, gradient, y, sums))
        # Many tiles add to a key's gradient, if each has few rows.
        overlap = sum(len(t.keys) for t in tiling.tiles if t.samples == _ALL) > 2 * len(tiling.keys)
        wide = at_least_32_bits(y.dtype) if overlap else None
        totals = [by_token(tiling.q), *(by_token(x, dtype=wide) for x in tensors[1:3])]
        totals += [x.new_empty(x.shape) for x in tensors[3:4] if tiling.spec.trains_bias]
        totals = [x.zero_() for x in totals]
        for tile in tiling.tiles:
            (rows, keys), (kernel, x) = tiling.places(tile), tiling.call(tile)
            own = [totals[0][rows], totals[1][keys], totals[2][keys]]
            own += [tiling.rows_of(bias, tile) for bias in totals[3:]]
            found = kernel.backward(x, gradient[rows], y[rows], sums[rows])
            for total, part in zip(own, found, strict=True):
                total.add_(part)
    return [total.to(x.dtype) for total, x in zip(totals, tensors, strict=False)]


def _opaque(function: Any, like: Any, arguments: str, results: str) -> Any:
    """A compiler sees one operator, so that the tiles can still follow the mask's values."""

    def laid_out(*args: Any) -> Any:
        pairs = zip(like(*args), function(*args), strict=True)
        found = [x if x.stride() == room.stride() else room.copy_(x) for room, x in pairs]
        return found if results == "Tensor[]" else tuple(found)

    schema = (
        f"(Tensor[] tensors, {arguments}Tensor seed, int stream, SymInt[] starts, bool causal, "
        "int window, float dropout, float? scale, int chunk, float softcap, bool sinks, "
        f"bool trains_bias) -> {results}"
    )
    name = f"shardwright::attention{function.__name__}"
    operator = torch.library.custom_op(name, laid_out, mutates_args=(), schema=schema)
    operator.register_fake(like)

    def call(tensors: list[Tensor], *args: Any) -> Any:
        has_values = type(tensors[0]) is Tensor and not tensors[0].is_meta
        return (function if has_values else operator)(tensors, *args)

    return call


# Each takes _Tiling's tensors, the positions of the first query and key, and an Attention's fields.
# The log-sum-exp of a query that sees nothing is minus infinity forward, and must be finite going
# backward.
forward = _opaque(_forward, _like_forward, "", "(Tensor, Tensor)")
backward = _opaque(
    _backward, _like_backward, "Tensor gradient, Tensor y, Tensor sums, ", "Tensor[]"
)
