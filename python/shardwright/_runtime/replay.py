"""Runs single operators of a block again, as `per-op` and the named modules pick them.

The forward pass builds autograd's graph as usual, but what those operators save is dropped, and so
are their results. The block's backward pass starts by running them again, in their order, and what
they save then takes the same places. torch.utils.checkpoint works so too, but it can drop only what
is saved inside its function, and not what the readers of its results save.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright._errors import InternalError
from shardwright._runtime import deferral, offload, regather

Packed = Callable[[], Tensor]


@contextlib.contextmanager
def _packing(pack: Callable[[Tensor], Any]) -> Iterator[None]:
    set_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing
    before = set_tracing(False)  # As in SavedTensorHooks.begin.
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed()):
            yield
    finally:
        set_tracing(before)


def _hooks_in_force() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]:
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks or (Tensor.detach, lambda x: x)


class _Slot:
    tensor: Tensor

    def __call__(self) -> Tensor:
        return self.tensor


class _Slots:
    """The places of saved tensors, in the order in which they are saved."""

    def __init__(self) -> None:
        self._empty: collections.deque[weakref.ref[_Slot]] = collections.deque()

    def new(self) -> _Slot:
        self._empty.append(weakref.ref(slot := _Slot()))
        return slot

    def _fill(self, saved: Tensor) -> None:
        if not self._empty:
            raise InternalError("an operator saved more tensors when it ran again")
        if slot := self._empty.popleft()():
            slot.tensor = saved.detach()

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        with torch.enable_grad(), _packing(self._fill):
            yield
        if self._empty:
            raise InternalError("an operator saved fewer tensors when it ran again")


class _Exchanges(TorchDispatchMode):
    """Keeps the results of all-to-alls, and gives those when they run `again`."""

    def __init__(self, results: collections.deque[Tensor], again: bool) -> None:
        super().__init__()
        self._results, self._again = results, again

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops._c10d_functional.all_to_all_single.default:
            return func(*args, **(kwargs or {}))
        if self._again:
            return self._results.popleft()
        self._results.append(func(*args, **(kwargs or {})))
        return self._results[-1]


class _Result(regather.Remat):
    """It is made by the replay, which must come before any use."""

    def __init__(self) -> None:
        pass

    def fill(self, x: Tensor) -> None:
        super().__init__(x, ())

    def offload_source(self, block: offload.Block) -> None:
        """It holds nothing until then."""


def _not_before(x: Tensor, gradient: Tensor) -> Tensor:
    """With the same strides and offset, which those of saved results depend on."""
    if type(gradient) is Tensor or x.numel() == 0:
        return x
    place = x.size(), x.stride(), x.storage_offset()
    end = place[2] + 1 + sum((n - 1) * step for n, step in zip(*place[:2], strict=True))
    return regather.not_before(x.as_strided((end,), (1,), 0), gradient).as_strided(*place)


class Replay:
    """Of one block, for one micro-batch. Its code takes the inputs, and gives the results, in the
    order in which the forward pass has announced them."""

    def __init__(self) -> None:
        self._slots = _Slots()
        self._inputs: collections.deque[tuple[regather.Remat, bool, deferral.Terms | None]]
        self._inputs = collections.deque()
        self._results: collections.deque[weakref.ref[_Result]] = collections.deque()
        self._exchanged: collections.deque[Tensor] = collections.deque()
        self._code: Callable[[Replay], object] | None = None
        self._event: Tensor | None = None  # While it runs.

    def keep(self, x: Tensor, remat: regather.Remat | None, block: offload.Block | None) -> None:
        """The next input is x, which `remat` makes again if there is one."""
        if not torch.is_grad_enabled():
            return
        if remat is None:
            remat = regather.Remat(x, ())
            if block:
                remat.offload_source(block)
        self._inputs.append((remat, x.requires_grad, deferral.terms_of(x)))

    def drop_saved(self, hooks: regather.SavedTensorHooks) -> None:
        """For the operator that `hooks` have just begun. What they pack themselves stays theirs."""
        if not torch.is_grad_enabled():
            return
        (pack, unpack), slots = _hooks_in_force(), self._slots

        def drop(saved: Tensor) -> Packed:
            packed, slot = pack(saved), slots.new()
            return slot if isinstance(packed, Tensor) else functools.partial(unpack, packed)

        hooks.enter_context(_packing(drop))

    def exchange_once(self, hooks: regather.SavedTensorHooks) -> None:
        """For the operator that `hooks` surround, in either run."""
        if torch.is_grad_enabled():
            hooks.enter_context(_Exchanges(self._exchanged, again=self._event is not None))

    def result(self) -> regather.Remat:
        self._results.append(weakref.ref(result := _Result()))
        return result

    def finish(
        self, seed: Tensor, tensors: Sequence[Any], micro_batch: Any, *, code: fx.GraphModule
    ) -> None:
        def run(replay: Replay) -> None:
            with regather.SavedTensorHooks() as hooks:
                code.forward(seed, hooks, tensors, micro_batch, replay)

        self._code = run

    def make(self, gradient: Tensor) -> None:
        code, self._code = self._code, None
        if code is None:
            return
        self._event = gradient
        kind = "cpu" if gradient.is_meta else gradient.device.type
        with self._slots.filling(), torch.autocast(kind, enabled=False):
            code(self)
        self._event = None

    def take(self) -> Tensor:
        assert self._event is not None
        remat, trained, terms = self._inputs.popleft()
        with torch.no_grad():
            x = _not_before(remat.make(self._event), self._event).detach()
        return deferral.cut_again(x.requires_grad_(trained), terms)

    def give(self, x: Tensor) -> None:
        if result := self._results.popleft()():
            result.fill(x)


def through(
    function: Callable[[Tensor], Tensor], x: Tensor, reader: Callable[[Tensor], Tensor]
) -> Tensor:
    """reader(function(x)), of which `function` runs again, so that only x is kept for it."""
    if not torch.is_grad_enabled():
        return reader(function(x))
    (pack, unpack), slots, result = _hooks_in_force(), _Slots(), _Slot()
    kept, trained = [pack(x)], x.requires_grad

    def filled(slot: _Slot) -> Tensor:
        if kept:
            leaf = unpack(kept.pop()).detach().requires_grad_(trained)
            with slots.filling():
                y = function(leaf).detach()
            if own := weak_result():
                own.tensor = y
        return slot.tensor

    with _packing(lambda saved: functools.partial(filled, slots.new())):
        y = function(x)
    storage, weak_result = y.untyped_storage()._cdata, weakref.ref(result)

    def drop_result(saved: Tensor) -> Packed:
        slot, place = weak_result(), (saved.size(), saved.stride(), saved.storage_offset())
        if slot is None or saved.untyped_storage()._cdata != storage:
            return functools.partial(unpack, pack(saved))
        return lambda: filled(slot).as_strided(*place)

    with _packing(drop_result):
        return reader(y)
