"""What a transformers model needs in order to be exported. That library is not imported."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwright._runtime.kernels.experts import experts
from shardwright._runtime.kernels.products import grouped_linear

# The values that each setting may have, and what it then becomes.
_SETTINGS: dict[str, tuple[tuple[Any, ...], Any]] = {
    "use_cache": ((True,), False),
    "_experts_implementation_internal": (("auto", "grouped_mm", "deepgemm", "sonicmoe"), "eager"),
    "_attn_implementation_internal": (
        ("flash_attention_2", "flash_attention_3", "flash_attention_4", "flex_attention"),
        "sdpa",
    ),
}

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
}


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _plain_activation(module: Any) -> str | None:
    """If the experts are perceptrons that the planner knows, and so can send tokens to."""
    kind = type(getattr(module, "act_fn", None))
    gated = not module.has_gate or module._apply_gate.__name__ == "_default_apply_gate"
    known = kind.__module__.startswith(("torch.", "transformers."))
    plain = gated and known and not (module.has_bias or module.is_transposed or _has_norm(module))
    return _ACTIVATIONS.get(kind.__name__) if plain else None


def _experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """A mixture of experts in which every tensor keeps its tokens in order, and so can be split."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    if activation := _plain_activation(module):
        weights = (getattr(module, first), module.down_proj)
        result: Tensor = experts(hidden_states, *weights, top_k_index, top_k_weights, activation)
        return result

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        y: Tensor = grouped_linear(x, weight.mT if module.is_transposed else weight, top_k_index)
        if module.has_bias:
            return y + torch.embedding(getattr(module, f"{name}_bias"), top_k_index)
        return y

    x = project(hidden_states.unsqueeze(1), first)
    x = project(module._apply_gate(x) if module.has_gate else module.act_fn(x), "down_proj")
    if _has_norm(module):
        x = module._apply_post_expert_norm(x.flatten(0, 1), top_k_index.flatten()).view(x.shape)
    return (x * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def _is_experts(module: nn.Module) -> bool:
    marks = ("has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj")
    return all(hasattr(module, mark) for mark in marks)


@contextlib.contextmanager
def plainly_configured(model: nn.Module) -> Iterator[None]:
    """Inside, the model keeps no cache, and uses no kernel that needs a GPU or lacks some types."""
    configs = {id(c): c for m in model.modules() if (c := vars(m).get("config")) is not None}
    with contextlib.ExitStack() as stack:
        for config in configs.values():
            own = getattr(config, "__dict__", {}) if hasattr(config, "model_type") else {}
            for name, (old, new) in _SETTINGS.items():
                if own.get(name) in old:
                    stack.callback(own.__setitem__, name, own[name])
                    own[name] = new
        yield


def replace_experts(model: nn.Module) -> None:
    """For use inside state.replaced(), which undoes it."""
    for module in model.modules():
        if _is_experts(module):
            vars(module)["forward"] = functools.partial(_experts, module)
