"""Drops a copy after the forward pass, and makes it again for the backward pass.

While an operator runs, whatever autograd saves of such a copy is packed as a reference. The copy is
made again by a node that follows the operator, and not when that is unpacked: which tensors a
kernel saves can depend on its shard's shape, and every rank must join the same collectives.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright._runtime import offload
from shardwright._spmd.async_resharding import AsyncGradients, AsyncResharding
from shardwright._spmd.resharding import Move


@torch.library.custom_op("shardwright::after", mutates_args=())
def _after(x: Tensor, event: Tensor) -> Tensor:
    """A copy of x that a compiler can neither merge with x nor make before `event`."""
    return x.clone(memory_format=torch.contiguous_format)


_after.register_fake(lambda x, event: x.new_empty(x.shape))


def not_before(x: Tensor, gradient: Tensor) -> Tensor:
    """x, in a backward pass that has come to `gradient`."""
    is_traced = type(gradient) is not Tensor
    result: Tensor = _after(x, gradient) if is_traced else x
    return result


class Remat:
    """Rematerializes a copy. It lives until the last backward kernel that reads the copy."""

    def __init__(self, source: "Tensor | Remat", moves: Sequence[Move]) -> None:
        self._source: Tensor | Remat | AsyncResharding | offload.Offloaded
        self._source = source.detach() if isinstance(source, Tensor) else source
        self._moves = moves

    def offload_source(self, block: offload.Block) -> None:
        if isinstance(self._source, Remat):
            self._source.offload_source(block)
        elif isinstance(self._source, Tensor) and torch.is_grad_enabled():
            self._source = block.pack(self._source)

    def start(self, gradient: Tensor) -> None:
        if isinstance(self._source, offload.Offloaded):
            self._source = self._source.unpack()
        x = self._source
        if isinstance(x, Remat):
            self._source = AsyncResharding([x.make(gradient)], [self._moves])
        elif isinstance(x, Tensor) and self._moves:
            self._source = AsyncResharding([not_before(x, gradient)], [self._moves])
        self._moves = ()

    def advance(self) -> None:
        if isinstance(self._source, AsyncResharding):
            self._source.advance()

    def make(self, gradient: Tensor) -> Tensor:
        self.start(gradient)
        if isinstance(self._source, AsyncResharding):
            self._source = self._source.take()
        return self.made()

    def made(self) -> Tensor:
        assert isinstance(self._source, Tensor)
        assert not self._moves
        return self._source


class Bucket:
    """Weights that are gathered again together."""

    def __init__(self) -> None:
        self._sources: list[Tensor | Remat] = []
        self._paths: list[Sequence[Move]] = []
        self.pending: AsyncResharding | None = None

    def add(self, source: Tensor | Remat, moves: Sequence[Move]) -> Remat:
        self._sources.append(source)
        self._paths.append(moves)
        return _Member(self, len(self._sources) - 1)

    def start(self, gradient: Tensor) -> AsyncResharding:
        if self.pending is None:
            sources = [
                x.make(gradient) if isinstance(x, Remat) else not_before(x, gradient)
                for x in self._sources
            ]
            self.pending, self._sources = AsyncResharding(sources, self._paths), []
        return self.pending


class _Member(Remat):
    def __init__(self, bucket: Bucket, index: int) -> None:
        self._bucket, self._index = bucket, index
        self._made: Tensor | None = None

    def offload_source(self, block: offload.Block) -> None:
        """A parameter stays."""

    def start(self, gradient: Tensor) -> None:
        self._bucket.start(gradient)

    def advance(self) -> None:
        if self._bucket.pending is not None:
            self._bucket.pending.advance()

    def make(self, gradient: Tensor) -> Tensor:
        if self._made is None:
            self._made = self._bucket.start(gradient).take(self._index)
        return self._made

    def made(self) -> Tensor:
        assert self._made is not None
        return self._made


class _Packed(NamedTuple):
    remat: Remat
    size: Sequence[int]
    stride: Sequence[int]
    offset: int
    is_complex: bool


def _unpack(saved: Tensor | _Packed | offload.Offloaded) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    if isinstance(saved, offload.Offloaded):
        return saved.unpack()
    made = saved.remat.made()
    if saved.is_complex and not made.is_complex():  # The kernel saved a view of its pairs.
        made = torch.view_as_complex(made.as_strided((1, 2), (2, 1), 0))
    return made.as_strided(saved.size, saved.stride, saved.offset)


class _MakeAgain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: list[list[Any]], *results: Tensor) -> tuple[Tensor, ...]:
        ctx.work = work
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        event = next((each for each in gradients if each is not None), torch.empty(0))
        needed, soon, under_way = ctx.work
        while needed:
            needed.pop(0).make(event)
        while soon:
            soon.pop(0).start(event)
        while under_way:
            under_way.pop(0).advance()
        return None, *gradients


class SavedTensorHooks(contextlib.ExitStack):
    """Packs what one forward pass saves. `begin` and `end` surround an operator."""

    def begin(self, copies: Sequence[tuple[Tensor, Remat]], block: offload.Block | None) -> None:
        if not torch.is_grad_enabled():
            return
        by_storage = {copy.untyped_storage(): remat for copy, remat in copies}

        def pack(saved: Tensor) -> Tensor | _Packed | offload.Offloaded:
            remat = by_storage.get(saved.untyped_storage())
            if remat is None or saved.is_conj() or saved.is_neg():
                return block.pack(saved) if block else saved.detach()
            offset = int(saved.storage_offset())
            return _Packed(remat, saved.size(), saved.stride(), offset, saved.is_complex())

        # Every saved tensor keeps `pack` alive, so it must let go of the copies and remats.
        self.callback(by_storage.clear)
        # A compiler switches hooks off while it traces, but these are part of what it must trace.
        set_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing
        self.callback(set_tracing, set_tracing(False))
        self.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, _unpack))

    def end(
        self,
        results: Sequence[Tensor],
        needed: Sequence[Remat],
        soon: Sequence[Remat | offload.Block],
        under_way: Sequence[Remat | offload.Block | AsyncGradients],
    ) -> list[Tensor]:
        """Before the operator's backward pass, those are made, started, and taken a step on."""
        self.close()
        work = [list(needed), list(soon), list(under_way)]
        if not any(work):
            return list(results)
        trained = [result for result in results if result.requires_grad]
        followed = iter(_MakeAgain.apply(work, *trained) if trained else ())
        return [next(followed) if result.requires_grad else result for result in results]
