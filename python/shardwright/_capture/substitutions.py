"""Equivalents for a few calls that torch.export cannot follow."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MOST_BINS = 4096


def _count(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """bincount with exactly `minlength` bins. A larger value is an error when it runs."""
    if not 0 < minlength <= _MOST_BINS:
        return torch.bincount(input, weights, minlength)
    dtype = torch.int64 if weights is None else torch.promote_types(weights.dtype, torch.float32)
    hits = torch.embedding(torch.eye(minlength, dtype=dtype), input.long())
    return (hits if weights is None else hits * weights[:, None]).sum(0)


class Substitutions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._drawn: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.data:
            alias = args[0].detach()
            return alias if func.__name__ == "__get__" else alias.copy_(args[1].detach())
        if func in (torch.bincount, Tensor.bincount):
            return _count(*args, **(kwargs or {}))
        # LayerDrop that is switched off: `if torch.rand([]) < 0.0`.
        compared = func in (Tensor.lt, Tensor.__lt__) and args[0] is self._drawn
        if compared and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        result = func(*args, **(kwargs or {}))
        self._drawn = result if func is torch.rand and result.dim() == 0 else None
        return result
