"""Scans along [batch, sequence, ...], and the short convolution that comes before them.

A scan runs one segment of the sequence at a time, and keeps only the state at the start of each.
Backward runs the segments again, from the last. ops_info/scan_work.cc counts what that takes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardwright._runtime.kernels.activations import ACTIVATIONS
from shardwright._runtime.kernels.custom import differentiating, traced_whole
from shardwright._runtime.op_context import Kernel

_L2_EPSILON = 1e-6


class Scan(NamedTuple):
    """docs/formats.md lists the inputs of each kind."""

    kind: str
    dtype: torch.dtype  # Of the result.
    activation: str = "identity"  # Of a convolution, as is the next.
    dilation: int = 1
    shortest: float = 0.0  # The limits of a chunked scan's time steps.
    longest: float = math.inf
    normalized: bool = True  # The delta rule scales queries and keys to length 1.


def _in_chunks(x: Tensor, length: int) -> Tensor:
    """[batch, chunks, steps, ...]. The zeros that fill the last chunk leave a state as it is."""
    length = min(length, x.shape[1])
    if missing := -x.shape[1] % length:
        x = functional.pad(x, [0, 0] * (x.dim() - 2) + [0, missing])
    return torch.unflatten(x, 1, (-1, length))


def _recur(state: Tensor, decays: Sequence[Tensor], writes: Sequence[Tensor]) -> list[Tensor]:
    """The state at first, and after each step."""
    states = [state]
    for decay, write in zip(decays, writes, strict=True):
        states.append(torch.addcmul(write, decay, states[-1]))
    return states


def _pair_decays(total: Tensor) -> Tensor:
    """From sums of logarithms [..., steps, n] to the decays [..., to step, from step, n]."""
    steps = total.shape[-2]
    later = torch.ones(steps, steps, dtype=torch.bool, device=total.device).triu(1)
    spans = total.unsqueeze(-2) - total.unsqueeze(-3)
    return spans.masked_fill_(later.unsqueeze(-1), -math.inf).exp_()


def _convolve(spec: Scan, chunk: int, state: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    x, weight, *rest = tensors
    bias = rest[0] if rest else None
    past = functional.pad(x.mT, [(weight.shape[2] - 1) * spec.dilation, 0])
    y = functional.conv1d(past, weight, bias, dilation=spec.dilation, groups=len(weight))
    return ACTIVATIONS[spec.activation](y).mT, state


def _select(spec: Scan, chunk: int, state: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """All chunks take their steps together: once from nothing, to learn what each adds to the
    state, and again from their true starts."""
    x, dt, a, b, c, d, bias, *gate = tensors
    dt = functional.softplus(dt + bias)
    dt, scaled, b, c = (_in_chunks(t, chunk) for t in (dt, dt * x, b, c))
    decays = (dt.unsqueeze(-1) * a).exp_().unbind(2)
    writes = (scaled.unsqueeze(-1) * b.unsqueeze(-2)).unbind(2)
    added = _recur(writes[0], decays[1:], writes[1:])[-1]
    *starts, state = _recur(state, (dt.sum(2).unsqueeze(-1) * a).exp_().unbind(1), added.unbind(1))
    states = torch.stack(_recur(torch.stack(starts, 1), decays, writes)[1:], 2)
    y = (states @ c.unsqueeze(-1)).squeeze(-1).flatten(1, 2)[:, : x.shape[1]] + x * d
    return y * functional.silu(gate[0]) if gate else y, state


def _dual(spec: Scan, chunk: int, state: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """Mamba-2's: attention within each chunk, and a state between them."""
    x, dt, a, b, c, d, bias = tensors
    dt = functional.softplus(dt + bias).clamp(spec.shortest, spec.longest).unsqueeze(-1)
    # [batch, chunks, groups, members, steps, size]; B and C have no members.
    total, scaled = (
        _in_chunks(t.unflatten(2, (b.shape[2], -1)), chunk).movedim(2, 4)
        for t in (dt * a.unsqueeze(-1), dt * x)
    )
    b, c = (_in_chunks(t, chunk).movedim(2, 3) for t in (b, c))
    total = total.cumsum(4)
    last = total[..., -1:, :]
    added = torch.einsum("bkgln,bkgmlp->bkgmnp", b, scaled * (last - total).exp())
    *starts, state = _recur(state.view_as(added[:, 0]), last.exp().unbind(1), added.unbind(1))
    y = ((c @ b.mT).unsqueeze(3) * _pair_decays(total).squeeze(-1)) @ scaled
    y = y.addcmul(torch.einsum("bkgln,bkgmnp->bkgmlp", c, torch.stack(starts, 1)), total.exp())
    y = y.movedim(4, 2).flatten(3, 4).flatten(1, 2)[:, : x.shape[1]]
    return y.addcmul(x, d.unsqueeze(-1)), state.flatten(1, 2)


def _delta(spec: Scan, chunk: int, state: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """What a step writes depends on what those before it wrote, by a triangular system in each
    chunk (Yang et al. 2024, section 3)."""
    q, k, v, decay, rate = tensors
    steps, members = v.shape[1], v.shape[2] // k.shape[2]
    if spec.normalized:
        q, k = (t * (t.square().sum(-1, keepdim=True) + _L2_EPSILON).rsqrt() for t in (q, k))
    q, k = (t.repeat_interleave(members, 2) for t in (q * q.shape[3] ** -0.5, k))
    # [batch, chunks, heads, steps, size]
    q, k, v, total, rate = (
        _in_chunks(t.reshape(*t.shape[:3], -1), chunk).transpose(2, 3).contiguous()
        for t in (q, k, v, decay, rate)
    )
    total = total.cumsum(3)
    decays, kept, last = _pair_decays(total), total.exp(), total[..., -1:, :]
    if total.shape[-1] == 1:
        scores, overlaps = ((t @ k.mT) * decays.squeeze(-1) for t in (q, k))
    else:
        scores, overlaps = ((decays * k.unsqueeze(-3)) @ torch.stack([q, k], -1)).unbind(-1)
    values, keys = torch.linalg.solve_triangular(
        overlaps * rate, torch.cat([v, k * kept], -1) * rate, upper=False, unitriangular=True
    ).split([v.shape[-1], k.shape[-1]], -1)
    starts, writes = [], []
    chunks = (values, keys, (k * (last - total).exp()).mT, last.exp().mT)
    for value, key, late, fade in zip(*(t.unbind(1) for t in chunks), strict=True):
        starts.append(state)
        writes.append(value - key @ state)
        state = torch.addcmul(late @ writes[-1], fade, state)
    y = (q * kept) @ torch.stack(starts, 1) + scores @ torch.stack(writes, 1)
    return y.transpose(2, 3).flatten(1, 2)[:, :steps], state


class _Method(NamedTuple):
    run: Callable[..., tuple[Tensor, Tensor]]  # A segment: to its results, and the state after it.
    chunk: int  # In steps, as is the next.
    segment: int
    along: Sequence[int]  # The inputs that have the sequence.
    state: Sequence[int]  # Its shape.
    result: Sequence[int]
    dtype: torch.dtype  # To compute in.

    @property
    def segments(self) -> list[slice]:
        return [slice(i, i + self.segment) for i in range(0, self.result[1], self.segment)]

    def part(self, index: int, x: Tensor, segment: slice) -> Tensor:
        return x[:, segment] if index in self.along else x


def _method(kind: str, tensors: Sequence[Tensor]) -> _Method:
    x = tensors[0].shape
    if kind == "causal_conv":
        return _Method(_convolve, 1, x[1], (0,), (0,), x, tensors[1].dtype)
    wide = functools.reduce(torch.promote_types, [t.dtype for t in tensors], torch.float32)
    if kind == "selective_scan":
        return _Method(_select, 16, 256, (0, 1, 3, 4, 7), (x[0], *tensors[2].shape), x, wide)
    if kind == "chunked_scan":
        state = (x[0], x[2], tensors[3].shape[3], x[3])
        return _Method(_dual, 64, 512, (0, 1, 3, 4), state, x, wide)
    v, (chunk, segment) = tensors[2].shape, (16, 128) if tensors[3].dim() == 4 else (64, 512)
    return _Method(_delta, chunk, segment, range(5), (v[0], v[2], x[3], v[3]), v, wide)


def _empty(tensors: list[Tensor], kind: str, dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor]:
    """The result, and the state at the start of each segment."""
    method, empty = _method(kind, tensors), tensors[0].new_empty
    count = (method.result[1] + method.segment - 1) // method.segment  # It may be a symbol.
    states = empty((1 if kind == "causal_conv" else count, *method.state), dtype=method.dtype)
    return empty(method.result, dtype=dtype), states


_SPEC = (
    "str kind, ScalarType dtype, str activation, int dilation, float shortest, float longest, "
    "bool normalized"
)


@torch.library.custom_op(
    "shardwright::scan_forward",
    mutates_args=(),
    schema=f"(Tensor[] tensors, {_SPEC}) -> (Tensor, Tensor)",
)
def _forward(tensors: list[Tensor], *settings: Any) -> tuple[Tensor, Tensor]:
    spec = Scan(*settings)
    method, (y, states) = _method(spec.kind, tensors), _empty(tensors, *spec)
    state = states.new_zeros(method.state)
    for number, segment in enumerate(method.segments):
        states[number] = state
        own = [method.part(i, x.detach(), segment).to(method.dtype) for i, x in enumerate(tensors)]
        y[:, segment], state = method.run(spec, method.chunk, state, *own)
    return y, states


@torch.library.custom_op(
    "shardwright::scan_backward",
    mutates_args=(),
    schema=f"(Tensor back, Tensor states, Tensor[] tensors, int[] trained, {_SPEC}) -> Tensor[]",
)
def _backward(
    back: Tensor, states: Tensor, tensors: list[Tensor], trained: list[int], *settings: Any
) -> list[Tensor]:
    spec = Scan(*settings)
    method = _method(spec.kind, tensors)
    sums = [
        tensors[i].new_zeros(tensors[i].shape, dtype=None if i in method.along else method.dtype)
        for i in trained
    ]
    to_state = states.new_zeros(method.state)
    for number, segment in reversed(list(enumerate(method.segments))):
        own = [method.part(i, x, segment).to(method.dtype).detach() for i, x in enumerate(tensors)]
        state, returned = states[number].detach(), back[:, segment].to(method.dtype)
        with differentiating():
            leaves = [x.requires_grad_() for x in (state, *(own[i] for i in trained))]
            results = method.run(spec, method.chunk, state, *own)
            to_state, *found = torch.autograd.grad(results, leaves, [returned, to_state])
        for i, total, each in zip(trained, sums, found, strict=True):
            method.part(i, total, segment).add_(each)
    return [total.to(tensors[i].dtype) for i, total in zip(trained, sums, strict=True)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, *ctx.settings = inputs
    ctx.trained = [i for i, x in enumerate(tensors) if x.requires_grad]
    ctx.save_for_backward(output[1], *tensors)


def _gradients(ctx: Any, gradient: Tensor, to_states: Tensor) -> tuple[Any, ...]:
    states, *tensors = ctx.saved_tensors
    found = _backward(gradient, states, tensors, ctx.trained, *ctx.settings)
    by_input = dict(zip(ctx.trained, found, strict=True))
    return [by_input.get(i) for i in range(len(tensors))], *[None] * len(ctx.settings)


_forward.register_fake(_empty)
_forward.register_autograd(_gradients, setup_context=_save)
_backward.register_fake(
    lambda back, states, tensors, trained, *_: [
        tensors[i].new_empty(tensors[i].shape) for i in trained
    ]
)


def _scan(*tensors: Tensor, spec: Scan) -> Tensor:
    y: Tensor = _forward(list(tensors), *spec)[0]
    return y


def kernel(spec: Scan) -> Kernel:
    return lambda site, *inputs: site.call(_scan, *inputs, spec=spec)


@traced_whole
def scan(
    tensors: list[Tensor],
    chunk: int,
    kind: str,
    dtype: torch.dtype,
    activation: str,
    dilation: int,
    shortest: float,
    longest: float,
    normalized: bool,
) -> Tensor:
    """The arguments from `kind` on are a Scan. `chunk` is for the cost of a fused kernel."""
    return _scan(
        *tensors, spec=Scan(kind, dtype, activation, dilation, shortest, longest, normalized)
    )
