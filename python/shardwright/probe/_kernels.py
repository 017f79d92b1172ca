"""Times single operators."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from shardwright.probe._clock import Clock

# An accelerator runs anything shorter faster than Python can launch it.
_SHORTEST_QUEUED = 30e-6
# Of the best rate that was reached, for a device with no data sheet.
_HEADROOM = 1.25


@dataclass
class _Case:
    type: str
    run: Callable[..., torch.Tensor]
    shapes: Callable[[int], list[list[int]]]
    first: int = 16
    last: int = 8192
    backward: bool = False

    def work(self, clock: Clock, size: int) -> Callable[[], object]:
        inputs = [clock.random(*shape).requires_grad_(self.backward) for shape in self.shapes(size)]
        if not self.backward:
            return lambda: self.run(*inputs)
        result = self.run(*inputs)
        returned = torch.randn_like(result)
        return lambda: torch.autograd.grad(result, inputs, returned, retain_graph=True)


_attend = functools.partial(functional.scaled_dot_product_attention, is_causal=True)
_CASES = [
    _Case("matmul", torch.matmul, lambda n: [[n, n], [n, n]], last=16384),
    _Case("matmul", torch.matmul, lambda n: [[4 * n, n], [n, n // 2]]),
    _Case("matmul", torch.matmul, lambda n: [[n // 2, 4 * n], [4 * n, n]]),
    _Case("attention", _attend, lambda n: [[2, 16, n, 128]] * 3, 32, 16384),
    _Case("attention", _attend, lambda n: [[2, 16, n, 128]] * 3, 32, 16384, backward=True),
    _Case("add", torch.add, lambda n: [[2 * n, n]] * 2),
    _Case("relu", torch.relu, lambda n: [[2 * n, n]]),
]


def measure(clock: Clock) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """Returns the timings, and peaks for a device that has no data sheet."""
    timings = []
    flops = bandwidth = 0.0
    for case in _CASES:
        for size, seconds in clock.ladder(
            functools.partial(case.work, clock), case.first, case.last
        ):
            shapes = case.shapes(size)
            if case.type == "matmul":
                flops = max(flops, 2 * math.prod(shapes[0]) * shapes[1][1] / seconds)
            if case.type == "add":
                bandwidth = max(
                    bandwidth, 3 * math.prod(shapes[0]) * clock.dtype.itemsize / seconds
                )
            if clock.device.type != "cpu" and seconds < _SHORTEST_QUEUED:
                continue
            attrs = {"causal": 1} if case.type == "attention" else {}
            timings.append(
                {
                    "op": {"type": case.type, "attrs": attrs},
                    "inputs": [{"shape": shape, "dtype": clock.dtype_name} for shape in shapes],
                    "backward": case.backward,
                    "seconds": seconds,
                }
            )
    rate = "f32_teraflops" if clock.dtype == torch.float32 else "f16_teraflops"
    return timings, {
        rate: _HEADROOM * flops / 1e12,
        "memory_gigabytes_per_second": _HEADROOM * bandwidth / 1e9,
    }
