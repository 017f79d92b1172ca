"""Keeps what a block saves in the host's memory, from its forward pass until its backward pass.

Offloaded weights are fetched in the same way.

A block's tensors leave while the next block runs, and return during that block's backward pass. The
copies have a stream of their own. Device memory is only ever allocated on the computing stream, and
freed once that has waited for the copy. A CPU's streams do nothing, but it copies all the same.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright._spmd.groups import Pending
from shardwright._spmd.hosted import Hosted
from shardwright._spmd.resharding import Collective

_ROUNDED_SHARE, _SMALL_BYTES = 1 / 64, 1 << 16


@functools.cache
def _copying(device: torch.device) -> tuple[Any, Any]:
    """The device's module, and the stream that copies."""
    module = torch.get_device_module("cpu" if device.type == "meta" else device)
    return module, module.Stream()


def _start_copies(
    sources: Sequence[Tensor], targets: Sequence[Tensor], device: torch.device
) -> Any:
    """Returns the event of their end."""
    module, stream = _copying(device)
    stream.wait_stream(module.current_stream())
    done = module.Event()
    with module.stream(stream):
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source, non_blocking=True)
        done.record()
    return done


def host_buffer(like: Tensor) -> Tensor:
    if like.is_cpu or like.is_meta:
        return torch.empty_like(like)
    return torch.empty_like(like, device="cpu", pin_memory=True)


def _pinned_sizes(size: int) -> list[int]:
    """PyTorch rounds a pinned buffer up to a power of two. So all but a small last one are that."""
    sizes, small = [], max(size * _ROUNDED_SHARE, _SMALL_BYTES)
    while size > small and size.bit_count() > 1:
        sizes.append(1 << (size.bit_length() - 1))
        size -= sizes[-1]
    return [*sizes, size]


class _Arrival:
    def __init__(self, weights: Hosted) -> None:
        self._copied: Any = None
        self._here = torch.empty(weights.shape, dtype=weights.dtype, device=weights.device)
        self._copied = _start_copies([weights.stored], [self._here], weights.device)

    def wait(self) -> Tensor:
        if self._copied is not None:
            self._copied.wait()
            self._copied = None
        return self._here

    __del__ = wait


@Collective
def fetch(weights: Tensor) -> Pending:
    """A move that brings offloaded weights to the device."""
    return _Arrival(weights).wait if isinstance(weights, Hosted) else lambda: weights


def to_host(weights: Tensor) -> Tensor:
    """Its inverse. A fetch waits for all that the device was given before it, so for this too."""
    stored = host_buffer(weights).copy_(weights, non_blocking=True)
    return Hosted(stored, weights.dtype, weights.device, on_host=True)


class _Storage:
    """The bytes under some saved tensors. It lives as long as autograd keeps any of them."""

    def __init__(self, saved: Tensor) -> None:
        self._copied: Any = None  # The event of a copy under way.
        self._host: list[Tensor] = []
        self._here: Tensor | None
        self._here = saved.new_empty(0, dtype=torch.uint8).set_(saved.untyped_storage())
        self._device, self.size = saved.device, self._here.numel()

    def wait(self) -> None:
        if self._copied is not None:
            self._copied.wait()
            self._copied = None

    __del__ = wait

    def send(self) -> None:
        assert self._here is not None
        pieces = self._here.split(_pinned_sizes(self.size))
        self._host = [host_buffer(piece) for piece in pieces]
        self._copied = _start_copies(pieces, self._host, self._device)

    def release(self) -> None:
        self.wait()
        self._here = None

    def fetch(self) -> Tensor:
        if self._here is None:
            self._here = torch.empty(self.size, dtype=torch.uint8, device=self._device)
            pieces = self._here.split(_pinned_sizes(self.size))
            self._copied, self._host = _start_copies(self._host, pieces, self._device), []
        return self._here


class Offloaded(NamedTuple):
    """A saved tensor whose bytes may be on the host."""

    block: "Block"
    storage: _Storage
    dtype: torch.dtype
    view: tuple[int, Sequence[int], Sequence[int]]  # Offset, size and stride.

    def unpack(self) -> Tensor:
        self.block.start()
        here = self.storage.fetch()
        self.storage.wait()
        return here.new_empty(0, dtype=self.dtype).set_(here.untyped_storage(), *self.view)


def _choose(storages: Sequence[_Storage], share: float) -> list[_Storage]:
    """Whole ones with at least that share of the bytes, and little more."""
    total = sum(each.size for each in storages)
    lacking = share * total
    best, least = list(storages), total - lacking  # With its excess.
    taken: list[_Storage] = []
    for each in sorted(storages, key=lambda own: -own.size):
        if each.size < lacking:
            taken.append(each)
            lacking -= each.size
        elif each.size - lacking < least:
            best, least = [*taken, each], each.size - lacking
    return best


class Block:
    """One block's saved tensors, for one micro-batch. A `share` of their bytes is offloaded."""

    def __init__(self, *, share: float, device: torch.device) -> None:
        self._share, self._device = share, device
        self._staying: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._saved: weakref.WeakValueDictionary[torch.UntypedStorage, _Storage]
        self._saved = weakref.WeakValueDictionary()
        self._away: list[weakref.ref[_Storage]] = []

    def keep(self, x: Tensor) -> None:
        """Something else holds x, so that nothing is gained if it leaves."""
        self._staying.add(x.untyped_storage())

    def pack(self, saved: Tensor) -> Tensor | Offloaded:
        storage = saved.untyped_storage()
        lazy = saved.is_conj() or saved.is_neg()
        if lazy or saved.device != self._device or storage in self._staying or not storage.nbytes():
            return saved.detach()
        own = self._saved.get(storage)
        if own is None:
            own = self._saved[storage] = _Storage(saved)
        view = int(saved.storage_offset()), saved.size(), saved.stride()
        return Offloaded(self, own, saved.dtype, view)

    def _living(self) -> list[_Storage]:
        return [own for each in self._away if (own := each()) is not None]

    def send(self) -> None:
        """At the end of its forward pass."""
        self._away = [weakref.ref(own) for own in _choose(list(self._saved.values()), self._share)]
        self._saved.clear()
        for own in self._living():
            own.send()

    def release(self) -> None:
        """A block later."""
        for own in self._living():
            own.release()

    def start(self, gradient: Tensor | None = None) -> None:
        """Starts them on their way back, as Remat.start does a copy."""
        for own in self._living():
            own.fetch()
        self._away = []

    def advance(self) -> None:
        """The copies have no second step."""
