"""Initial values for a model on the meta device, one tensor at a time.

Initializers may touch any tensor of their module or its children, in any order. So they are run
once on fake tensors, which records what they do, and then the part that leads to one tensor is
run for real. Each recorded call has a seed of its own, so the values depend on no plan or rank.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright._capture import state
from shardwright._errors import BadInputError
from shardwright._runtime.constructors import INITIALIZERS
from shardwright._runtime.randomness import seeded
from shardwright._spmd import dtensors

_OVERWRITING = ("normal_", "uniform_", "fill_", "zero_", "copy_", "trunc_normal_")
_PLAIN_ADAPTERS = (True, False, "gaussian")  # PEFT's ways to start one that read no weights.
_LORA_FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\.")


@torch.library.custom_op("shardwright::trunc_normal_", mutates_args=("x",))
def _trunc_normal(x: Tensor, mean: float, std: float, low: float, high: float) -> None:
    """One operator, since PyTorch's own looks at the values that it has drawn."""
    nn.init.trunc_normal_(x, mean, std, low, high)


def _record_trunc_normal(x: Tensor, *arguments: float, generator: Any = None) -> Tensor:
    _trunc_normal(x, *arguments)
    return x


class _View:
    """Which elements of which storage a fake tensor is."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = tensor.untyped_storage()
        self.key = self.storage._cdata
        self.dtype = tensor.dtype
        self.place = (tensor.size(), tensor.stride(), tensor.storage_offset())
        self.whole = tensor.is_contiguous() and tensor.nbytes == self.storage.nbytes()


class _Call(NamedTuple):
    function: Any
    arguments: Any
    reads: set[int]
    writes: set[int]
    results: list[tuple[int, _View]]  # Those with storage of their own, by position.


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        arguments = pytree.tree_map_only(FakeTensor, _View, (args, kwargs or {}))
        views = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, _View)]
        reads = {view.key for view in views}
        made = [
            (i, _View(t))
            for i, t in enumerate(pytree.tree_leaves(result))
            if isinstance(t, FakeTensor)
        ]
        results = [(i, view) for i, view in made if view.key not in reads]
        writes = {view.key for _, view in results}
        if func._schema.is_mutable and views:
            writes |= {view.key for _, view in made} or reads
            if func._opname in _OVERWRITING and views[0].whole:
                reads = {view.key for view in views[1:]}
        if writes:
            self.calls.append(_Call(func, arguments, reads, writes, results))
        return result


def _own_initializers(module: nn.Module, owner: Any = None) -> None:
    """In the order that a constructor runs them: children first, transformers' after PyTorch's."""
    owner = module if hasattr(module, "_init_weights") and hasattr(module, "config") else owner
    for child in module.children():
        _own_initializers(child, owner)
    for name in INITIALIZERS:
        if callable(reset := getattr(module, name, None)):
            reset()
    if owner is not None:
        owner._init_weights(module)


def _reset_adapters(model: Any) -> None:
    """As PEFT does. Their layers' own initializers would leave a new adapter with an effect."""
    configs = {
        name: x for m in model.modules() for name, x in vars(m).get("peft_config", {}).items()
    }
    for layer in (each for each in model.modules() if "lora_A" in each._modules):
        for name in getattr(layer, "r", ()):
            way = getattr(configs.get(name), "init_lora_weights", None)
            if way in _PLAIN_ADAPTERS and hasattr(layer, "reset_lora_parameters"):
                for linear in (each[name] for each in (layer.lora_A, layer.lora_B) if name in each):
                    linear.reset_parameters()
                layer.reset_lora_parameters(name, way)


def check_adapters(model: Any, names: Sequence[str]) -> None:
    """Of the adapters' tensors on the meta device."""
    for config in getattr(model, "peft_config", {}).values() if names else ():
        plain = config.peft_type == "LORA" and config.init_lora_weights in _PLAIN_ADAPTERS
        others = [name for name in names if not _LORA_FACTOR.search(name)]
        if others or not plain:
            raise BadInputError(
                f"the initial value of {(others or names)[0]!r} is lost on the meta device, where "
                "only plain LoRA adapters can start; load the base model with from_pretrained, "
                "and then add the adapters"
            )


class Initializer:
    def __init__(self, model: nn.Module, init: Callable[[Any], object] | None, seed: int) -> None:
        mode = FakeTensorMode(allow_non_fake_inputs=True)

        def make_fake(held: state.Held) -> Tensor:
            with mode:
                fake = torch.empty(held.get().shape, dtype=held.get().dtype, device="cpu")
                return nn.Parameter(fake, held.get().requires_grad) if held.is_parameter else fake

        recorder = _Recorder()
        with state.replaced(model, make_fake) as tensors, _explained():
            with (
                seeded(seed, 0, torch.device("cpu")),
                torch.device("cpu"),
                torch.no_grad(),
                mock.patch.object(nn.init, "_no_grad_trunc_normal_", _record_trunc_normal),
                recorder,
            ):
                # A constructor ties weights after it has initialized them, and keeps the first.
                for held in tensors.values():
                    for holder, key in held.places[1:]:
                        holder[key] = make_fake(held)
                _own_initializers(model)
                _reset_adapters(model)
                for held in tensors.values():
                    held.set(held.get())
                if init is not None:
                    init(model)
            # An initializer may have put another tensor in a fake tensor's place.
            self._targets = {
                name: _View(t) if isinstance(t := held.get(), FakeTensor) else t.detach()
                for name, held in tensors.items()
            }
        self._calls, self._seed = recorder.calls, seed

    def sets(self, name: str) -> bool:
        target = self._targets[name]
        if isinstance(target, Tensor):
            return not target.is_meta
        return any(target.key in call.writes for call in self._calls)

    def changes(self, name: str) -> int:
        """How many times the initializers change the tensor in place."""
        target = self._targets[name]
        key = None if isinstance(target, Tensor) else target.key
        return sum(key in call.writes and call.function._schema.is_mutable for call in self._calls)

    def value(self, name: str, device: torch.device) -> Tensor:
        """Of a tensor that it `sets`."""
        target = self._targets[name]
        if isinstance(target, Tensor):
            return target
        needed, chosen = {target.key}, []
        for number, call in reversed(list(enumerate(self._calls))):
            if call.writes & needed:
                chosen.append((number, call))
                needed = (needed - call.writes) | call.reads
        storages: dict[int, Tensor] = {}

        def real(leaf: Any) -> Any:
            if isinstance(leaf, _View):
                if leaf.key not in storages:
                    size = leaf.storage.nbytes() // leaf.dtype.itemsize
                    storages[leaf.key] = unset((size,), leaf.dtype, device)
                return storages[leaf.key].as_strided(*leaf.place)
            if isinstance(leaf, Tensor):
                return leaf.to(device)
            return device if isinstance(leaf, torch.device) else leaf

        for number, call in reversed(chosen):
            args, kwargs = pytree.tree_map(real, call.arguments)
            with seeded(self._seed, number + 1, device):
                results = pytree.tree_leaves(call.function(*args, **kwargs))
            for index, view in call.results:
                real(view).copy_(results[index])
        value: Tensor = real(target)
        return value


def unset(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Not a number, so that a value which nothing sets cannot pass for one."""
    return torch.full(
        shape, torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device
    )


class Unset:
    """The tensors that still wait for a checkpoint."""

    def __init__(self, tensors: Sequence[state.Held], device: torch.device) -> None:
        self.names = [] if device.type == "meta" else [held.name for held in tensors]
        # Zeros are not told from values by looking at them.
        self._zeros = {
            held.name: (held.get(), held.get()._version)
            for held in tensors
            if not held.get().is_floating_point()
        }

    def check(self, tensors: Mapping[str, state.Held]) -> None:
        for name in self.names:
            x = tensors[name].get()
            zeros, version = self._zeros.get(name, (None, 0))
            shard = dtensors.shard_of(x) if isinstance(x, DTensor) else x
            if (x is zeros and x._version == version) or (
                not shard.is_meta and shard.isnan().any()
            ):
                raise BadInputError(
                    f"{name!r} has no value yet; load a checkpoint that has it, or give it one "
                    "through plan.apply's `init`"
                )
        self.names = []


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise BadInputError(
            f"the model's initializers cannot run without its whole weights ({error!r}); give "
            "`init` the values by name, or {} and then load a checkpoint"
        ) from error
