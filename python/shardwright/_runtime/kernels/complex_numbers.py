"""Runs PyTorch's complex kernels on real tensors, whose last dimension has each number's parts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from shardwright._runtime.op_context import Kernel, Site


def as_complex(pairs: Tensor) -> Tensor:
    *strides, last = pairs.stride()
    if last != 1 or any(each % 2 for each in (*strides, pairs.storage_offset())):
        pairs = pairs.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(pairs)


def as_real(x: Tensor) -> Tensor:
    """A real tensor is returned as it is."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _from_parts(x: Tensor) -> Tensor:
    return as_complex(x) if x.shape[-1] == 2 else x.squeeze(-1)


def _to_parts(x: Tensor) -> Tensor:
    return as_real(x) if x.is_complex() else x.unsqueeze(-1)


def _all_as_real(results: Any) -> Any:
    return pytree.tree_map(as_real, results)


def on_parts(kernel: Kernel) -> Kernel:
    """For operands that all have that dimension. It is of size 1 in the real ones."""

    def run(site: Site, *inputs: fx.Node) -> fx.Node:
        return site.call(_to_parts, kernel(site, *(site.call(_from_parts, x) for x in inputs)))

    return run


def on_pairs(kernel: Kernel, is_complex: Sequence[bool]) -> Kernel:
    """For operands of which only the complex ones have that dimension."""

    def run(site: Site, *inputs: fx.Node) -> fx.Node:
        marked = zip(inputs, is_complex, strict=True)
        operands = [site.call(as_complex, x) if paired else x for x, paired in marked]
        return site.call(_all_as_real, kernel(site, *operands))

    return run
