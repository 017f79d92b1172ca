"""What a transformers model needs in order to be exported. That library is not imported."""

import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from shardwright._capture.replacements import attention, expert_loops, experts, scans
from shardwright._capture.replacements.equivalence import Function, Trials, is_published, widened
from shardwright._errors import CaptureError

_ATTENTION = "_attn_implementation_internal"
# The values that each setting may have, and what it then becomes.
_SETTINGS: dict[str, tuple[tuple[Any, ...], Any]] = {
    "use_cache": ((True,), False),
    "_experts_implementation_internal": (("auto", "grouped_mm", "deepgemm", "sonicmoe"), "eager"),
}
_DECLINED = 0  # For use_cache. It is false, and yet not the False that a caller would pass.
_GPU_ATTENTION = re.compile(r"flash_attention_\d|flex_attention|[\w-]+/[\w-]*flash-attn.*")
_BEYOND_SDPA = re.compile(r"sinks|(attn|attention)\w*_(softcap\w*|cap)|softcap")


def _modifies_scores(module: nn.Module) -> bool:
    """If so, scaled_dot_product_attention would compute something else."""
    members = vars(module) | module._parameters | module._buffers
    return any(x is not None and _BEYOND_SDPA.fullmatch(name) for name, x in members.items())


def _would_have_cache() -> bool:
    """Whether the module that is now making its mask has none only because of its new settings."""
    for frame, _ in traceback.walk_stack(None):
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            makes_one = any(name.endswith("Cache") for name in frame.f_code.co_names)
            checkpoints = getattr(module, "gradient_checkpointing", False) and module.training
            declined = frame.f_locals.get("use_cache") is _DECLINED
            return makes_one and declined and not (checkpoints and torch.is_grad_enabled())
    return False


def _packing_as_with_cache() -> contextlib.AbstractContextManager[Any]:
    """transformers' masks keep packed sequences apart only where there is no cache."""
    file: Any = sys.modules.get("transformers.masking_utils")
    find = getattr(file, "find_packed_sequence_indices", None)
    if find is None:
        return contextlib.nullcontext()
    return mock.patch.object(
        file, "find_packed_sequence_indices", lambda x: None if _would_have_cache() else find(x)
    )


def declining_cache(model: nn.Module, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which the model computes the same, but keeps no cache."""
    configs = [vars(module).get("config") for module in model.modules()]
    if arguments.get("use_cache") is not True or not any(hasattr(x, "model_type") for x in configs):
        return arguments
    flash = any("flash" in str(getattr(x, "__dict__", {}).get(_ATTENTION)) for x in configs)
    return arguments | {"use_cache": False if flash else _DECLINED}


@contextlib.contextmanager
def plainly_configured(model: nn.Module, inputs: Collection[str] = ()) -> Iterator[None]:
    """Inside, the model keeps no cache, and uses no kernel that needs a GPU or lacks some types.
    `inputs` are the names of the tensors that it will be given."""
    positioned = any("pos" in name for name in inputs)
    owners = [(m, c) for m in model.modules() if (c := vars(m).get("config")) is not None]
    spelled_out = {id(config) for module, config in owners if _modifies_scores(module)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_packing_as_with_cache() if positioned else contextlib.nullcontext())
        for config in {id(config): config for _, config in owners}.values():
            own = getattr(config, "__dict__", {}) if hasattr(config, "model_type") else {}
            changes = {name: new for name, (old, new) in _SETTINGS.items() if own.get(name) in old}
            if _GPU_ATTENTION.fullmatch(str(own.get(_ATTENTION))):
                changes[_ATTENTION] = "eager" if id(config) in spelled_out else "sdpa"
            flash = _ATTENTION in changes and "flash" in own[_ATTENTION]
            if flash and not positioned and any("cu_seq" in name for name in inputs):
                raise CaptureError(
                    "a plan replaces flash attention, and then cu_seq_lens would not keep packed "
                    "sequences apart; pass position_ids that start again with each sequence"
                )
            if positioned and "use_cache" in changes and not flash:  # That reads them itself.
                changes["use_cache"] = _DECLINED
            for name, new in changes.items():
                stack.callback(own.__setitem__, name, own[name])
                own[name] = new
        yield


def with_usual_masks() -> contextlib.AbstractContextManager[Any]:
    """transformers leaves out a mask that hides nothing, but not under torch.export. Attention that
    has no mask may be causal, so that would change the model."""
    file = sys.modules.get("transformers.masking_utils")
    answers: dict[str, Any] = {
        "is_torchdynamo_exporting": lambda: False,
        "is_tracing": lambda tensor=...: tensor is not None,  # None has no values to hide.
    }
    own = {name: each for name, each in answers.items() if name in getattr(file, "__dict__", ())}
    return mock.patch.multiple(file, **own) if own else contextlib.nullcontext()


def _published_forward(module: nn.Module) -> type | None:
    """The class that has it. A subclass's forward still runs, and may call that one."""
    kinds = [kind for kind in type(module).__mro__ if "forward" in vars(kind)]
    for kind in kinds[:-1]:
        forward = vars(kind)["forward"]
        # A decorator of transformers' vouches for what experts compute, whoever wrote them.
        home = getattr(forward, "__globals__", {}).get("__name__")
        if home == "transformers.integrations.moe" or is_published(forward):
            return kind
    return None


def _functions(model: nn.Module) -> Iterator[tuple[Any, str, Function]]:
    """Those that have a replacement, in the files that define the model's classes."""
    for name in {kind.__module__ for m in model.modules() for kind in type(m).__mro__}:
        file = sys.modules.get(name)
        for key, replace in (scans.REPLACEMENTS | attention.REPLACEMENTS).items():
            if key in getattr(file, "__dict__", ()) and is_published(vars(file)[key]):
                yield file, key, replace


@contextlib.contextmanager
def _replaced(places: Iterable[tuple[Any, str, Function]]) -> Iterator[None]:
    trials = Trials()
    with contextlib.ExitStack() as stack:
        for owner, key, replace in set(places):
            replaced = trials.replacing(vars(owner)[key], replace)
            stack.enter_context(mock.patch.object(owner, key, replaced))
        yield


def with_fused_operators(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Inside, the model's scans, experts and modified attention are each traced as one call."""
    places = list(_functions(model))
    for module in model.modules():
        replace = experts.replacement_for(module) or expert_loops.replacement_for(module)
        if replace and (kind := _published_forward(module)):
            places.append((kind, "forward", replace))
    return _replaced(places)


def without_narrowing(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Inside, an fp64 model's own code keeps to fp64 where the fused operators do. Its rounding to
    fp32 would otherwise hide their errors, or pass for one."""
    return _replaced(
        (file, key, functools.partial(widened, replace)) for file, key, replace in _functions(model)
    )
