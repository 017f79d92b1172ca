"""Random numbers that replicas agree on.

Each step has a seed that all ranks share, and each operator a stream for each distinct shard. So
ranks that hold the same shard draw the same numbers, whatever their own generators do.
"""

import contextlib
import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_MOST_PASSES = 1024  # That await their backward pass.


class Seeds:
    """One for each forward pass, alike on all ranks."""

    def __init__(self, first: int) -> None:
        self._next = torch.tensor(first, device="cpu")
        self._recent: dict[int, Tensor] = {}

    def branch(self) -> None:
        """Leaves the sequence that this is a copy of."""
        self._next.fill_(random.Random(int(self._next)).getrandbits(62))

    def next(self, replayable: bool) -> Tensor:
        """Activation checkpointing runs a pass again, under the generator's old state. So a draw
        from the generator tells which pass it is."""
        key = int(torch.randint(1 << 62, (), device="cpu")) if replayable else 0
        if replayable and key in self._recent and torch._C._current_graph_task_id() != -1:
            return self._recent[key]
        with torch.no_grad():
            seed = self._next.clone()
            self._next.add_(1)
        if replayable:
            self._recent[key] = seed
            if len(self._recent) > _MOST_PASSES:
                del self._recent[next(iter(self._recent))]
        return seed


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
