"""Stands in for what torchtitan needs a GPU for: the device, three kernels and two collectives.

Import it before any of torchtitan.
"""

import types

import torch
import torchtitan.tools.utils
from torch.nn.attention.flex_attention import create_mask


def nothing(*_):
    return None


torchtitan.tools.utils.device_type = "cpu"
torchtitan.tools.utils.get_local_device = lambda: torch.device("cpu")
torchtitan.tools.utils.device_module = types.SimpleNamespace(
    current_device=lambda: 0,
    get_device_name=lambda _: "cpu",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda _: {},
    **dict.fromkeys(
        ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), nothing
    ),
)

from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.models.common import FlexInnerAttention  # noqa: E402


def attend(q, k, v, *, block_mask, scale, **_):
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    mask = create_mask(block_mask.mask_mod, 1, 1, q.size(2), k.size(2), device=q.device)
    scores = q.float() @ k.float().mT * (scale or q.size(-1) ** -0.5)
    scores = scores.masked_fill(~mask, -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype), types.SimpleNamespace(
        lse=scores.logsumexp(-1)
    )


def add_product(x, a, b, out_dtype, *, out):
    return out.copy_(x + a.to(out_dtype) @ b.to(out_dtype))


def only_sum_gradients(model, leave_undivided=fsdp.disable_fsdp_gradient_division):
    leave_undivided(model)
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)


def exchange_uneven(outputs, inputs, group):
    sizes, received = [len(x) for x in outputs], torch.cat(outputs)
    sent = [len(x) for x in inputs]
    torch.distributed.all_to_all_single(received, torch.cat(inputs), sizes, sent, group)
    torch._foreach_copy_(list(outputs), received.split(sizes))


FlexInnerAttention.compiled_flex_attn = staticmethod(attend)
torch.distributed.all_to_all = exchange_uneven
fsdp.disable_fsdp_gradient_division = only_sum_gradients
kernels = torch.library.Library("aten", "IMPL")
kernels.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
kernels.impl("addmm.dtype_out", add_product, "CPU")
