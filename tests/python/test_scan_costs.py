"""The costs of scans, and of the variants of attention and experts: those of fused kernels against
values worked out by hand, and those of the default runtime against what its kernels do."""

import math

import pytest
import torch
from ranks import LiveBytes
from torch.utils import _pytree as pytree

import shardwright as sw
from shardwright._runtime.kernels import scans, tiles

# It does 1e9 FLOPs and moves 1e9 bytes in a second, and launches in no time.
DEVICE = {"name": "plain", "memory_gib": 1, "memory_gigabytes_per_second": 1}
DEVICE |= {"memory_efficiency": 1, "launch_microseconds": 0}
DEVICE |= {"f32_teraflops": 1e-3, "f16_teraflops": 4e-3}
# In bf16. The inputs and their bytes, the FLOPs, the bytes of all fp32 states, those that are
# saved, and the FLOPs in a second. Every result has 128 bytes, and every chunk 4 steps.
BY_HAND = {
    "causal_conv": ("2x8x4 4x1x3 4", 160, 2 * 64 * 3, 0, 0, 0.5e9),
    "selective_scan": ("2x8x4 2x8x4 4x3 2x8x3 2x8x3 4 4", 488, 9 * 64 * 3, 96, 96, 0.15e9),
    # C B' for 2 groups, that times x for 4 heads, and two products with their states of 3 x 2.
    "chunked_scan": (
        "1x8x4x2 1x8x4 4 1x8x2x3 1x8x2x3 4 4",
        *(408, 2 * 8 * (4 * 2 * 3 + 4 * 4 * 2 + 2 * 4 * 6), 2 * 96, 0, 0.6e9),
    ),
    # For 4 heads: three products of pairs with the keys, two with the values, three with the state.
    "gated_delta_rule": (
        "1x8x2x3 1x8x2x3 1x8x4x2 1x8x4 1x8x4",
        *(448, 2 * 8 * 4 * (3 * 4 * 3 + 2 * 4 * 2 + 3 * 6), 2 * 96, 0, 0.6e9),
    ),
}


def fused_cost(kind, shapes, strategy=None, **attrs):
    inputs = [each if ":" in each else f"{each}:bf16" for each in shapes.split()]
    cluster = {"device": DEVICE, "levels": [{"size": 2, "gigabytes_per_second": 1}]}
    found = sw.describe_operator(
        kind, inputs, attrs=attrs, strategy=strategy, cluster=cluster, runtime="ideal"
    )
    assert not any("ignored" in warning for warning in found["warnings"])
    return found["cost"]


@pytest.mark.parametrize("kind", BY_HAND)
def test_a_fused_scan(kind):
    shapes, inputs, flops, states, saved, rate = BY_HAND[kind]
    cost = fused_cost(kind, shapes, **({"chunk": 4} if states > saved else {}))
    forward, backward, moved = cost["forward"], cost["backward"], inputs + 128 + 2 * states
    assert (forward["flops"], forward["memory_traffic_bytes"]) == (flops, moved)
    assert backward["flops"] == 3 * flops
    assert backward["memory_traffic_bytes"] == 2 * inputs + 128 + 4 * states
    assert int(cost["saved_bytes"]) == inputs + saved
    seconds = ((flops / rate) ** 3 + (moved / 1e9) ** 3) ** (1 / 3)
    assert forward["compute_seconds"] == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("attrs", "ranks", "scores"),
    [
        ({"softcap": 50}, 1, 16 * 16 / 2),
        ({"chunk": 16}, 2, 16 * 16 / 2 / 2),  # No chunks, so the ranks trade queries.
        ({"chunk": 4}, 1, 4 * 8),
        ({"chunk": 6}, 1, 18 + 18 + 8),
        ({"chunk": 6}, 2, (18 - 2) + 8),  # The second rank starts two queries into a chunk.
        ({"chunk": 9}, 2, (81 - 64) / 2 + 49 / 2),
        ({"window": 4, "sinks": 1}, 1, 8 + 12 * 4),
    ],
)
def test_attention_computes_only_the_scores_that_it_sees(attrs, ranks, scores):
    shapes = "1x1x16x6 1x1x16x6 1x1x16x4" + " 1" * attrs.get("sinks", 0)
    strategy = [(1, 1, ranks, 1), *[(1, 1, 1, 1)] * 2] if ranks > 1 else None
    cost = fused_cost("attention", shapes, strategy, causal=1, **attrs)
    assert cost["forward"]["flops"] == pytest.approx(2 * scores * (6 + 4))
    assert cost["backward"]["flops"] == pytest.approx(5 * scores * (6 + 4))


def test_experts_with_biases_and_limits():
    shapes = "8x4 2x4x6 2x3x4 8x2:i64 8x2 2x6 2x4"
    cost = fused_cost("experts", shapes, transposed=1, interleaved=1, limit=7)
    assert cost["forward"]["flops"] == 2 * 16 * (4 * 6 + 3 * 4)
    assert cost["backward"]["flops"] == 2 * cost["forward"]["flops"]
    # The inputs; for 16 rows, seven tensors of the inner size, and the results to be weighed.
    assert int(cost["saved_bytes"]) == 408 + 16 * (7 * 3 + 4) * 2


@pytest.mark.parametrize(
    ("kind", "shapes", "attrs", "message"),
    [
        ("chunked_scan", "1x8x4x2 1x8x4 4 1x8x3x3 1x8x3x3 4 4", {}, "4 heads do not make 3"),
        ("gated_delta_rule", BY_HAND["gated_delta_rule"][0], {"chunk": 0}, "chunk is 0"),
        ("attention", "1x1x8x4 " * 3, {"sinks": 1}, "takes 4 or 5"),
        ("attention", "1x1x8x4 " * 3, {"chunk": 2}, "chunk needs causal"),
        ("experts", "8x4 2x6x4 2x4x3 8x2:i64 8x2 2x6", {}, "one bias"),
    ],
)
def test_bad_operands_are_named(kind, shapes, attrs, message):
    with pytest.raises(sw.BadInputError, match=message):
        fused_cost(kind, shapes, **attrs)


T = 1024
SCANS = {
    "convolution": ("causal_conv", [(2, T, 4096), (4096, 1, 4), (4096,)]),
    "selective": (
        "selective_scan",
        [*[(2, T, 4096)] * 2, (4096, 16), *[(2, T, 16)] * 2, (4096,), (4096,), (2, T, 4096)],
    ),
    "chunked": (
        "chunked_scan",
        [(2, T, 64, 64), (2, T, 64), (64,), *[(2, T, 8, 128)] * 2, (64,), (64,)],
    ),
    "delta": ("gated_delta_rule", [*[(2, T, 16, 128)] * 2, (2, T, 32, 128), *[(2, T, 32)] * 2]),
    "delta_by_channel": ("gated_delta_rule", [*[(2, T, 16, 128)] * 4, (2, T, 16)]),
}


class Meter(LiveBytes):
    """Also the bytes that kernels read and write."""

    moved = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if not func.is_view and "empty" not in func.name() and "unsafe_view" not in func.name():
            read = [] if "zeros" in func.name() or "full" in func.name() else args
            read = read[1:] if func is torch.ops.aten.copy_.default else read
            for x in pytree.tree_leaves((read, result)):
                if isinstance(x, torch.Tensor):
                    sizes = [n for n, stride in zip(x.shape, x.stride(), strict=True) if stride]
                    self.moved += math.prod(sizes) * x.element_size()
        return result


def measured(operator, *arguments):
    """Of its own Python, which a mode does not see when it is called as an operator."""
    with Meter(torch.empty(0, device="meta")) as meter:
        meter.seen |= {
            x.untyped_storage()._cdata for x in pytree.tree_leaves(arguments) if torch.is_tensor(x)
        }
        result = getattr(operator, "_init_fn", operator)(*arguments)
    return meter, result


def compare(kind, shapes, attrs, forward, backward, tensors, y):
    inputs = [(shape, "bf16") for shape in shapes]
    cost = sw.describe_operator(kind, inputs, attrs=attrs, cluster="1xH100")["cost"]
    operands = sum(x.nbytes for x in tensors)
    scratch = int(cost["memory_bytes"]) - operands - y.nbytes
    assert forward.moved == pytest.approx(cost["forward"]["memory_traffic_bytes"], rel=0.2)
    assert backward.moved == pytest.approx(cost["backward"]["memory_traffic_bytes"], rel=0.2)
    assert 0.7 * scratch < max(backward.peak - operands, forward.peak - y.nbytes) <= scratch
    return int(cost["saved_bytes"]) - operands


def on_meta(shapes):
    return [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_moves_holds_and_saves_what_was_planned(name):
    kind, shapes = SCANS[name]
    tensors, spec = on_meta(shapes), scans.Scan(kind, torch.bfloat16, "silu")
    forward, (y, states) = measured(scans._forward, tensors, *spec)
    backward, _ = measured(scans._backward, y, states, tensors, range(len(tensors)), *spec)
    assert compare(kind, shapes, {}, forward, backward, tensors, y) == states.nbytes


def test_capped_attention_moves_and_holds_what_was_planned():
    shapes = [(1, 16, 4096, 128), *[(1, 8, 4096, 128)] * 2]
    tensors, settings = on_meta(shapes), (torch.tensor(0), 0, [0, 0], True, 0, 0.0, 0.1, 0, 50.0)
    forward, (y, sums) = measured(tiles._forward, tensors, *settings)
    backward, _ = measured(tiles._backward, tensors, y, y, sums, *settings)
    compare("attention", shapes, {"causal": 1, "softcap": 50}, forward, backward, tensors, y)
