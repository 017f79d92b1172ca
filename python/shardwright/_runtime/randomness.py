"""Random numbers that replicas agree on.

Each call has a seed that all ranks share, and each operator a stream for each distinct shard. So
ranks that hold the same shard draw the same numbers, whatever their own generators do.
"""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


@contextlib.contextmanager
def seeded(seed: int, stream: int, device: torch.device) -> Iterator[None]:
    """Inside, the device's generator gives the stream. Outside, it goes on as it would have."""
    mixed = random.Random(seed << 64 | stream).getrandbits(63)
    if device.type in ("cpu", "meta"):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(mixed)
            yield
    else:
        with torch.random.fork_rng(devices=[device], device_type=device.type):
            torch.get_device_module(device).manual_seed(mixed)
            yield


def _generators(device: torch.device) -> Any:
    return torch if device.type in ("cpu", "meta") else torch.get_device_module(device)


def state_of(device: torch.device) -> list[Tensor]:
    """Of the CPU's generator and the device's."""
    return [torch.get_rng_state(), _generators(device).get_rng_state()]


@contextlib.contextmanager
def following(state: Sequence[Tensor], device: torch.device) -> Iterator[None]:
    """Inside, the generators go on from another rank's state. If that was not their own too, they
    then return to their own."""

    def set_state(own: Sequence[Tensor]) -> None:
        torch.set_rng_state(own[0])
        _generators(device).set_rng_state(own[1])

    before = state_of(device)
    set_state(state)
    try:
        yield
    finally:
        if not all(map(torch.equal, before, state)):
            set_state(before)


@torch.library.custom_op("shardwright::draw", mutates_args=())
def draw(
    seed: Tensor,
    stream: int,
    kind: str,
    probability: float,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Numbers of the `kind` "uniform", "normal", or "bernoulli" with that `probability`."""
    result = torch.empty(shape, dtype=dtype, device=device)
    with seeded(int(seed), stream, device):
        if kind == "bernoulli":
            return result.bernoulli_(probability)
        return result.normal_() if kind == "normal" else result.uniform_()


draw.register_fake(
    lambda seed, stream, kind, probability, shape, dtype, device: torch.empty(
        shape, dtype=dtype, device=device
    )
)
