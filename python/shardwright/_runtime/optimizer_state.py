"""Has the user's own optimizer keep its state where, and in the type that, the plan counts it."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwright._runtime import working_weights
from shardwright._spmd import dtensors, hosted
from shardwright._spmd.hosted import Hosted
from shardwright._weights import shards

_SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq")
_MOMENTS = ("exp_avg", "momentum_buffer", *_SECOND_MOMENTS)
_NARROW, _SHARDED = "_shardwright_narrow_moments", "_shardwright_sharded_state"


def manage(model: nn.Module, narrow: bool) -> None:
    """For the parameters whose optimizer is offloaded; or all, if moments are to be `narrow`."""
    _watch_loading()
    for parameter in model.parameters():
        offload = working_weights.offload_of(parameter)
        if isinstance(parameter, DTensor) and (narrow or (offload and offload.optimizer)):
            vars(parameter)[_NARROW] = narrow and parameter.dtype == torch.float32
            _install()


@functools.cache
def _watch_loading() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: _shard_loaded(optimizer))


def _shard_loaded(optimizer: torch.optim.Optimizer) -> None:
    """`load_state_dict` makes a new `state`, in which a file's whole tensors stay whole."""
    if vars(optimizer).get(_SHARDED) is optimizer.state:
        return
    vars(optimizer)[_SHARDED] = optimizer.state
    for parameter, state in optimizer.state.items():
        for key, x in list(state.items()) if _is_ours(parameter) else ():
            if type(x) is Tensor and x.dim() == parameter.dim() and key != "step":
                state[key] = shards.state_like(parameter, x)


def _is_ours(x: Any) -> bool:
    return isinstance(x, DTensor) and dtensors.is_adopted(x)


@functools.cache
def _install() -> None:
    dtensors.adopt_offload()
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: place(optimizer))


def place(optimizer: torch.optim.Optimizer) -> None:
    """State that was made before `apply`, or was loaded, is put in its place too."""
    has_moments = isinstance(optimizer, torch.optim.Adam | torch.optim.Muon)
    for group in optimizer.param_groups:
        for parameter in (x for x in group["params"] if _NARROW in vars(x)):
            narrow = vars(parameter)[_NARROW] and has_moments
            if narrow and parameter.grad is not None and not optimizer.state.get(parameter):
                _start(optimizer, {**group, "params": [parameter]})
            shard, state = dtensors.shard_of(parameter), optimizer.state.get(parameter, {})
            on_host = isinstance(shard, Hosted) and shard.updates_on_host
            for key, x in list(state.items()):
                if isinstance(x, DTensor) and x.dim():
                    clock = state["step"] if narrow and key in _SECOND_MOMENTS else None
                    state[key] = _placed(x, on_host, narrow and key in _MOMENTS, clock)


def _start(optimizer: Any, group: dict[str, Any]) -> None:
    """Makes one parameter's state, so that the others' need not be wide meanwhile."""
    lists = len(inspect.signature(optimizer._init_group).parameters) - 1
    with torch.no_grad():
        optimizer._init_group(group, *([] for _ in range(lists)))


def _placed(x: DTensor, on_host: bool, narrow: bool, clock: Tensor | None) -> DTensor:
    shard, dtype = dtensors.shard_of(x), torch.bfloat16 if narrow else x.dtype
    if isinstance(shard, Hosted):
        if (shard.on_host, shard.stored.dtype) == (on_host, dtype) and shard.clock is clock:
            return x
        stored, moves = shard.stored, shard.on_host != on_host
    elif shard.is_meta or not (on_host or narrow) or _is_quantized(shard):
        return x
    else:
        stored, moves = shard, on_host
    if on_host and (moves or stored.dtype != dtype):
        stored = hosted.host_copy(stored, dtype, pinned=False)
    elif not on_host:
        stored = stored.to(x.device, dtype)
    return dtensors.stored_like(x, Hosted(stored, x.dtype, x.device, on_host, on_host, clock=clock))


def _is_quantized(x: Tensor) -> bool:
    """As torchao's moments are."""
    return hasattr(x, "__tensor_flatten__")
