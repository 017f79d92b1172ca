"""The scans' kernels against their definitions one step at a time."""

import pytest
import torch
from operator_cases import negative
from torch.nn import functional as F  # noqa: N812

from shardwright._runtime.kernels.scans import Scan, scan

STEPS = 531  # Past the end of every kind's first segment, and in the middle of a chunk.


def convolution(x, weight, bias):
    return F.silu(
        bias + sum(F.pad(x, (0, 0, 2 * i, 0))[:, :STEPS] * weight[:, 0, -1 - i] for i in range(3))
    )


def in_steps(step, *sequences):
    state, results = 0.0, []
    for each in zip(*(x.unbind(1) for x in sequences), strict=True):
        y, state = step(state, *each)
        results.append(y)
    return torch.stack(results, 1)


def selective(x, dt, a, b, c, d, bias, gate):
    def step(state, x, dt, b, c):
        state = (dt[..., None] * a).exp() * state + (dt * x)[..., None] * b[:, None]
        return (state * c[:, None]).sum(-1), state

    return (in_steps(step, x, F.softplus(dt + bias), b, c) + x * d) * F.silu(gate)


def chunked(x, dt, a, b, c, d, bias):
    def step(state, x, dt, b, c):
        state = (dt * a[:, None, None]).exp() * state + dt * x[..., None] * b
        return (state * c).sum(-1), state

    dt = F.softplus(dt + bias).clamp(0.2, 1.5)[..., None, None]
    b, c = (t.repeat_interleave(2, 2).unsqueeze(3) for t in (b, c))
    return in_steps(step, x, dt, b, c) + x * d[:, None]


def delta(q, k, v, decay, rate):
    def step(state, q, k, v, decay, rate):
        state = state * decay.exp()
        state = state + k * rate * (v - (k * state).sum(2, keepdim=True))
        return (q * state).sum(2) / 3**0.5, state

    q, k = (t / (t.square().sum(-1, keepdim=True) + 1e-6).sqrt() for t in (q, k))
    q, k = (t.repeat_interleave(2, 2).unsqueeze(-1) for t in (q, k))
    decay = decay.view(*decay.shape[:3], -1, 1)
    return in_steps(step, q, k, v.unsqueeze(3), decay, rate[..., None, None])


def along(*shape):
    return (2, STEPS, *shape)


def slow_decay(*shape):
    return negative(*shape).detach() / 20


RATE = -negative(*along(4)).detach()
CASES = {
    "convolution": (
        convolution,
        Scan("causal_conv", torch.float64, "silu", dilation=2),
        [along(5), (5, 1, 3), (5,)],
    ),
    "selective": (
        selective,
        Scan("selective_scan", torch.float64),
        [along(5), along(5), slow_decay(5, 3), along(3), along(3), (5,), (5,), along(5)],
    ),
    "chunked": (
        chunked,
        Scan("chunked_scan", torch.float64, shortest=0.2, longest=1.5),
        [along(4, 2), along(4), slow_decay(4), along(2, 3), along(2, 3), (4,), (4,)],
    ),
    "delta": (
        delta,
        Scan("gated_delta_rule", torch.float64),
        [along(2, 3), along(2, 3), along(4, 2), slow_decay(*along(4)), RATE],
    ),
    "delta_by_channel": (
        delta,
        Scan("gated_delta_rule", torch.float64),
        [along(2, 3), along(2, 3), along(4, 2), slow_decay(*along(4, 3)), RATE],
    ),
}


def drawn(shapes):
    torch.manual_seed(0)
    values = [x if torch.is_tensor(x) else torch.randn(x, dtype=torch.float64) for x in shapes]
    return [x.clone().requires_grad_() for x in values]


def assert_same(found, wanted, inputs):
    back, trained = torch.randn_like(wanted), [x for x in inputs if x.requires_grad]
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, trained, back)],
        [wanted, *torch.autograd.grad(wanted, trained, back)],
        rtol=1e-9,
        atol=1e-9,
    )


@pytest.mark.parametrize("name", CASES)
def test_a_scan_is_its_recurrence(name):
    definition, spec, shapes = CASES[name]
    inputs = drawn(shapes)
    assert_same(scan(inputs, 0, *spec), definition(*inputs), inputs)


def test_frozen_inputs_get_no_gradient():
    definition, spec, shapes = CASES["chunked"]
    inputs = [x.detach().requires_grad_(i in (3, 5)) for i, x in enumerate(drawn(shapes))]
    assert_same(scan(inputs, 0, *spec), definition(*inputs), inputs)


@pytest.mark.parametrize(("name", "decay"), [("selective", 2), ("chunked", 2), ("delta", 3)])
def test_a_state_that_decays_at_once_stays_finite_in_bf16(name, decay):
    _, spec, shapes = CASES[name]
    inputs = [(x * (1e5 if i == decay else 1)).bfloat16() for i, x in enumerate(drawn(shapes))]
    y = scan(inputs, 0, *spec._replace(dtype=torch.bfloat16))
    assert all(x.isfinite().all() for x in (y, *torch.autograd.grad(y.sum(), inputs)))
