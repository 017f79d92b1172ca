"""What kernels need in order to be operators of PyTorch's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def traced_whole(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """It runs as it is written, and a trace records one call of torch.ops.shardwright.NAME."""
    name = f"shardwright::{function.__name__}"
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(name, "CompositeImplicitAutograd", function)
    operator: Any = getattr(torch.ops.shardwright, function.__name__)
    whole: Callable[..., Tensor] = operator.default
    return whole


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """For use in a custom operator, which runs with autograd switched off at the dispatcher."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.enable_grad(),
    ):
        yield
