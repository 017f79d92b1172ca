"""A tensor that acts as one on its device, but is stored on the host, or in a narrower type.

An offloaded parameter's local tensor is a `Hosted`, and so is its gradient's. Where the optimizer
is offloaded, what is computed from those alone is on the host too. So any optimizer keeps its state
and runs its update there, and whatever else takes parameters sees the device that it expects.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

from shardwright._spmd import gathered
from shardwright._spmd.owned import Owned

aten = torch.ops.aten
_HOST = torch.device("cpu")
_BF16_STEP = 1 << 16  # In the bits of an fp32 number.
_GOLDEN_STEP = 40503  # That, over the golden ratio. Its multiples spread evenly.


class Offload(NamedTuple):
    """What the host has of one parameter."""

    optimizer: bool  # Its master weights and moments.
    weights: bool  # Those that the passes read.
    dtype: torch.dtype  # Of those.


def host_copy(x: Tensor, dtype: torch.dtype, pinned: bool) -> Tensor:
    """It has been made when this returns."""
    return torch.empty(x.shape, dtype=dtype, device=_HOST, pin_memory=pinned).copy_(x)


@dataclasses.dataclass
class _Weights:
    """A parameter's weights as the passes read them, until it changes. Its views share this."""

    offload: Offload
    tensor: Tensor | None = None


class Hosted(Tensor):
    stored: Tensor
    on_host: bool
    updates_on_host: bool
    weights: _Weights | None
    clock: Tensor | None  # An optimizer's count of steps, by which rounding to bf16 is dithered.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls,
        stored: Tensor,
        dtype: torch.dtype,
        device: torch.device,
        on_host: bool,
        updates_on_host: bool = False,
        weights: _Weights | None = None,
        clock: Tensor | None = None,
    ) -> "Hosted":
        own: Hosted = Tensor._make_wrapper_subclass(
            cls,
            stored.shape,
            strides=stored.stride(),
            storage_offset=stored.storage_offset(),
            dtype=dtype,
            device=device,
        )
        own.stored, own.on_host, own.updates_on_host = stored, on_host, updates_on_host
        own.weights, own.clock = weights, clock
        return own

    def _with(self, stored: Tensor, weights: _Weights | None) -> "Hosted":
        dtype = self.dtype if stored.dtype == self.stored.dtype else stored.dtype
        places = self.on_host, self.updates_on_host
        return Hosted(stored, dtype, self.device, *places, weights, self.clock)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hosted":
        own = self.stored
        own = host_copy(own, own.dtype, self._is_read_as_it_is()) if self.on_host else own.clone()
        return self._with(own, self.weights and _Weights(self.weights.offload))

    def _is_read_as_it_is(self) -> bool:
        """By a device, which needs it pinned."""
        offload = self.weights and self.weights.offload
        return bool(offload and offload.weights and offload.dtype == self.dtype and not self.is_cpu)

    def working(self) -> Tensor:
        """Of a parameter: its weights as the passes read them. They are Hosted if offloaded."""
        assert self.weights is not None
        if self.weights.tensor is None:
            (_, offloaded, dtype), own = self.weights.offload, self.stored
            with torch.inference_mode(False):
                if not (offloaded and own.dtype == dtype):
                    own = host_copy(own, dtype, not self.is_cpu)
                if offloaded:
                    self.weights.tensor = Hosted(own, dtype, self.device, on_host=True)
                else:
                    self.weights.tensor = own.to(self.device, non_blocking=True, copy=True)
        return self.weights.tensor

    def gradient(self, own: Tensor) -> "Hosted":
        """Of a parameter, from that of its working weights."""
        found = Hosted(own, self.dtype, self.device, False, self.updates_on_host)
        return found.widened() if own.dtype == torch.float16 else found  # Unscaling underflows.

    def widened(self) -> "Hosted":
        """On the host, in the type that it has."""
        if self.on_host:
            return self
        own = host_copy(self.stored, self.dtype, pinned=False)
        return Hosted(own, self.dtype, self.device, True, self.updates_on_host)

    def will_change(self) -> None:
        if self.weights and self.weights.tensor is not None:
            self.weights.tensor = None
            if self._is_read_as_it_is():  # A copy of it may be under way.
                torch.get_device_module(self.device).synchronize(self.device)

    def store(self, wide: Tensor) -> None:
        """Rounded to the nearest in bf16, a second moment would never decay by a thousandth."""
        if self.clock is not None and wide.dtype == torch.float32:
            dither = (self.clock.long() * _GOLDEN_STEP % _BF16_STEP).int()
            wide.view(torch.int32).add_(dither.to(wide.device)).bitwise_and_(-_BF16_STEP)
        self.stored.copy_(wide)

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.stored.untyped_storage()

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.to(_HOST, copy=True)

    def numpy(self, *, force: bool = False) -> Any:
        return self.cpu().numpy(force=force)

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.stored)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(issubclass(kind, DTensor | Owned) for kind in types):
            return NotImplemented
        kwargs, first = kwargs or {}, args[0]
        if func._can_decompose():  # It arrives whole only in inference mode.
            return func.decompose(*args, **kwargs)
        if func is aten._to_copy.default:
            options = {key: x for key, x in kwargs.items() if x is not None}
            defaults = {"dtype": first.dtype, "device": first.device}
            return func(first.stored, **defaults | options | {"non_blocking": False})
        if func is aten.copy_.default:
            if isinstance(first, Hosted):
                first.will_change()
            func(*(x.stored if isinstance(x, Hosted) else x for x in args[:2]))
            return first
        if func is aten.clone.default and first.weights and first.is_contiguous():
            return first.__deepcopy__({})
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return _view(func, args, kwargs)
        if func._opname.startswith(("_foreach_", "_fused_", "_amp_foreach_")):
            return _for_each(func, args, kwargs)
        return _run(func, args, kwargs)


def parameter(shard: Tensor, offload: Offload | None) -> Tensor:
    """The local tensor of a parameter with that shard."""
    if offload is None or shard.is_meta:
        return shard
    device, has_master = shard.device, shard.dtype != offload.dtype
    on_host = offload.optimizer or not has_master
    if on_host:
        pinned = offload.weights and not has_master and not shard.is_cpu
        shard = host_copy(shard, shard.dtype, pinned)
    return Hosted(shard, shard.dtype, device, on_host, offload.optimizer, _Weights(offload))


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    x: Hosted = args[0]
    if func is aten.view.dtype and x.stored.dtype != x.dtype:
        return func(x.stored.to(x.device, x.dtype), *args[1:])
    own = func(x.stored if func._schema.is_mutable else x.stored.detach(), *args[1:], **kwargs)
    with torch.inference_mode(x.is_inference()):  # A view is of its base's kind.
        result = pytree.tree_map_only(Tensor, lambda view: x._with(view, x.weights), own)
    if func._schema.is_mutable:
        return return_and_correct_aliasing(func, args, kwargs, result)
    return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if func.namespace == "c10d":  # Its schemas do not say.
        return _tensors(args)
    written = gathered.written(func, args, kwargs)
    if func._opname.startswith("_fused_") and kwargs.get("grad_scale") is None:
        written = [each for each in written if each is not args[1]]  # Its gradients stay.
    return _tensors(written)


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    """On copies of the operands, all in one place and in the types that they have."""
    operands, written = _tensors((args, kwargs)), _written(func, args, kwargs)
    hosted = [x for x in operands if isinstance(x, Hosted)]
    if not hosted:
        return func(*args, **kwargs)
    device, communicates = hosted[0].device, "c10d" in func.namespace
    stays = (
        not communicates
        and kwargs.get("device") in (None, device)
        and any(x.updates_on_host for x in hosted)
        and (bool(written) or all(isinstance(x, Hosted) or x.dim() == 0 for x in operands))
    )
    on_host = stays and any(isinstance(x, Hosted) and x.on_host for x in written or hosted)
    copies: dict[int, Tensor] = {}
    for x in {id(x): x for x in operands}.values():
        own = x.stored if isinstance(x, Hosted) else x
        if on_host and not own.is_cpu:  # PyTorch keeps freed pinned memory, which is quick to get.
            own = host_copy(own, own.dtype, pinned=True)
            own = own if own.dtype == x.dtype else host_copy(own, x.dtype, pinned=True)
        copies[id(x)] = own.to(_HOST if on_host else x.device).to(x.dtype)
    for x in written:
        if isinstance(x, Hosted):
            x.will_change()
    own_args, own_kwargs = pytree.tree_map_only(Tensor, lambda x: copies[id(x)], (args, kwargs))
    if on_host and own_kwargs.get("device"):
        own_kwargs["device"] = _HOST
    result = func(*own_args, **own_kwargs)
    if func.namespace == "c10d":
        work = result[-1] if isinstance(result, tuple) else result
        if (unboxed := dist.Work.unbox(work)) is not None:
            unboxed.wait()
    for x in written:
        own = copies[id(x)]
        if communicates:
            torch.ops._c10d_functional.wait_tensor(own)
        if isinstance(x, Hosted) and own is not x.stored:
            x.store(own)
        elif not isinstance(x, Hosted) and own is not x:
            x.copy_(own)
    originals = {id(copies[id(x)]): x for x in written}

    def returned(y: Tensor) -> Tensor:
        if id(y) in originals:
            return originals[id(y)]
        if stays and y.dim():
            return Hosted(y.to(_HOST), y.dtype, device, on_host=True, updates_on_host=True)
        return y.to(device) if on_host else y

    return pytree.tree_map_only(Tensor, returned, result)


def _for_each(func: Any, args: Any, kwargs: Any) -> Any:
    """An operator on lists takes hosted tensors one at a time, so that their copies are small."""
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple) and each]
    places = range(len(lists[0]))
    apart = [i for i in places if any(isinstance(each[i], Hosted) for each in lists)]
    results: dict[int, Any] = {}
    for own in filter(None, [sorted(set(places) - set(apart)), *([i] for i in apart)]):

        def part(each: Any, own: list[int] = own) -> Any:
            return [each[i] for i in own] if isinstance(each, list | tuple) and each else each

        found = _run(func, [*map(part, args)], {key: part(x) for key, x in kwargs.items()})
        results |= zip(own, found or (), strict=False)
    return [results[i] for i in places] if func._schema.returns else None
