"""What a PEFT model needs in order to be exported. That library is not imported."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def _merged(wrapper: Any, adapters: Sequence[str]) -> Iterator[None]:
    """Inside, the wrapped module's weight has the adapters added. PEFT itself does that with a
    parametrization, which changes the module's class and the parameter's storage."""
    own, name = vars(wrapper.get_base_layer()), wrapper.parameter_name
    weight = wrapper.get_param()
    for adapter in (each for each in adapters if each in wrapper.lora_A):
        if wrapper.num_experts > 1 and hasattr(wrapper, "get_delta_factors"):
            left, right, scale = wrapper.get_delta_factors(adapter)
            weight = torch.baddbmm(weight, left, right * scale)
        else:
            weight = weight + wrapper.get_delta_weight(adapter)
    own[name] = weight
    try:
        yield
    finally:
        del own[name]


def replace_parametrizations(model: nn.Module) -> None:
    """For use inside state.replaced(), which undoes it."""
    for module in model.modules():
        if hasattr(module, "_activate_lora") and hasattr(module, "parameter_name"):
            vars(module)["_activate_lora"] = functools.partial(_merged, module)
