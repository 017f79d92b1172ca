"""Times work that all ranks do together."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

_ROUNDS = 5
_MOST_CALLS = 50


@dataclass
class Clock:
    device: torch.device
    longest: float

    @property
    def dtype(self) -> torch.dtype:
        """The type that such a device trains in."""
        if self.device.type == "cpu":
            return torch.float32
        old = self.device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
        return torch.float16 if old else torch.bfloat16

    @property
    def dtype_name(self) -> str:
        return {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}[self.dtype]

    def random(self, *shape: int) -> torch.Tensor:
        """Zeros would draw less power, and so run faster than real data does."""
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def _round(self, work: Callable[[], object], calls: int) -> float:
        seconds = torch.zeros(1, device=self.device)
        dist.all_reduce(seconds)
        seconds.item()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        seconds.fill_((time.perf_counter() - start) / calls)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    def time(self, work: Callable[[], object]) -> float:
        """Of one call on the slowest rank. Every rank gets the same time."""
        self._round(work, 1)
        calls = min(int(self.longest / 2 / self._round(work, 1)) + 1, _MOST_CALLS)
        return statistics.median(self._round(work, calls) for _ in range(_ROUNDS))

    def ladder(
        self, make: Callable[[int], Callable[[], object]], first: int, last: int, ratio: int = 2
    ) -> Iterator[tuple[int, float]]:
        """At least two sizes with the times of their work, until one takes long enough."""
        size = first
        while size <= last:
            seconds = self.time(make(size))
            yield size, seconds
            if seconds >= self.longest and size > first:
                return
            size *= ratio
