"""Evaluates the constants that need no buffer, such as masks and position tables.

A model builds these for the whole global batch. So a dimension along which a constant does not vary
is kept at size 1, and a mask is examined a few rows at a time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from shardwright._capture.aten import is_pointwise, name_of
from shardwright._capture.ir import Formula, Value
from shardwright._runtime.kernels.complex_numbers import as_complex

_BLOCK_ELEMENTS = 1 << 22
_FILLED_WITH = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0}


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]


def _smallest(x: Tensor) -> Tensor:
    x = _unexpanded(x)
    for dim, size in enumerate(x.shape):
        if size > 1 and torch.equal(x.narrow(dim, 0, 1).expand_as(x), x):
            x = x.narrow(dim, 0, 1)
    return x


def fill_value(target: Any, args: Any, kwargs: Any) -> Any:
    """The number that a call such as zeros_like or new_full fills its result with, or None."""
    kind = name_of(target).removeprefix("new_").removesuffix("_like")
    if kind == "full":
        return kwargs["fill_value"] if "fill_value" in kwargs else args[-1]
    return _FILLED_WITH.get(kind)


def _call(formula: Formula, operand: Any) -> Tensor:
    def real(leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return operand(leaf)
        return torch.device("cpu") if isinstance(leaf, torch.device) else leaf

    args, kwargs = pytree.tree_map(real, (formula.args, dict(formula.kwargs)))
    with torch.device("cpu"):
        result: Tensor = pytree.tree_leaves(formula.target(*args, **kwargs))[formula.result]
    return result


class Constants:
    def __init__(self) -> None:
        self._known: dict[Value, Tensor] = {}
        self._bands: dict[Value, tuple[bool, int] | None] = {}

    def smallest(self, value: Value) -> Tensor:
        """The least tensor of the value's rank that broadcasts to it."""
        if value not in self._known:
            self._known[value] = _smallest(self._evaluate(value))
        return self._known[value]

    def full(self, value: Value) -> Tensor:
        return self.smallest(value).expand(value.shape)

    def _evaluate(self, value: Value) -> Tensor:
        formula = value.formula
        if formula is None:
            assert value.data is not None
            return value.data
        if is_pointwise(formula.target):
            return _call(formula, self.smallest).to(value.dtype).expand(value.shape)
        if name_of(formula.target) in ("view", "_unsafe_view", "view_as"):
            return self.full(formula.args[0]).reshape(value.shape)
        if name_of(formula.target) == "view_as_complex":
            return as_complex(self.full(formula.args[0]))
        return _call(formula, self.full).to(value.dtype)

    def _rows(self, value: Value, rows: slice, done: dict[Value, Tensor]) -> Tensor:
        """Like `smallest`, for some indices of the last dimension but one."""
        formula = value.formula
        if value.rank < 2 or min(value.shape[-2:]) == 1:
            formula = None
        if value in done:
            return done[value]
        if formula is not None and name_of(formula.target) == "expand":
            own = self._rows(formula.args[0], rows, done)
        elif formula is not None and is_pointwise(formula.target):
            own = _call(formula, lambda operand: self._rows(operand, rows, done)).to(value.dtype)
        else:
            own = self.smallest(value)
            own = own[..., rows, :] if own.dim() > 1 and own.shape[-2] > 1 else own
        done[value] = own
        return own

    def band(self, mask: Value, queries: int, keys: int) -> tuple[bool, int] | None:
        """(causal, window) if the mask hides nothing, or hides just what those say; else None."""
        if mask not in self._bands:
            self._bands[mask] = self._find_band(mask, queries, keys)
        return self._bands[mask]

    def _find_band(self, mask: Value, queries: int, keys: int) -> tuple[bool, int] | None:
        def visible(start: int, stop: int) -> Tensor | None:
            block = self._rows(mask, slice(start, stop), {})
            if block.dtype == torch.bool:
                return block
            hidden = block <= torch.finfo(block.dtype).min / 2
            return ~hidden if bool((hidden | (block == 0)).all()) else None

        first, last = visible(0, 1), visible(queries - 1, queries)
        if first is None or last is None:
            return None
        causal = not bool(first.all())
        window = int(last.sum()) * keys // last.numel()
        if causal and (queries != keys or window == 0):
            return None
        step = max(_BLOCK_ELEMENTS // keys, 1)
        columns = torch.arange(keys, device="cpu")
        for start in range(0, queries, step):
            found = visible(start, min(start + step, queries))
            rows = torch.arange(start, min(start + step, queries), device="cpu")[:, None]
            wanted = (columns <= rows) & (columns > rows - window) if causal else True
            if found is None or not bool((found == wanted).all()):
                return None
        return causal, window if causal and window < keys else 0

    def is_identity_index(self, index: Value, size: int) -> int | None:
        """If the index counts from 0 to size - 1 along one dimension: that one, from the end."""
        if not index.known or index.numel() != size or size not in index.shape:
            return None
        counting = torch.arange(size, dtype=index.dtype, device="cpu")
        if not torch.equal(self.full(index).reshape(-1), counting):
            return None
        return index.shape.index(size) - index.rank
