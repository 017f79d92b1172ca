"""Drops a copy after the forward pass, and makes it again for the backward pass.

While an operator runs, whatever autograd saves of such a copy is replaced by a note. The copy is
made again by a node that follows the operator, and not when a note is read: which tensors a kernel
saves can depend on its shard's shape, and every rank must join the same collectives.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright._runtime.steps import Move


@torch.library.custom_op("shardwright::after", mutates_args=())
def _after(x: Tensor, event: Tensor) -> Tensor:
    """A copy of x that a compiler can neither merge with x nor make before `event`."""
    return x.clone(memory_format=torch.contiguous_format)


_after.register_fake(lambda x, event: x.new_empty(x.shape))


class Recipe:
    """How to make a copy again. It lives until the last backward kernel that reads the copy."""

    def __init__(self, source: "Tensor | Recipe", moves: Sequence[Move]) -> None:
        self._source = source.detach() if isinstance(source, Tensor) else source
        self._moves = moves

    def make(self, gradient: Tensor) -> Tensor:
        x = self._source
        if isinstance(x, Recipe):
            x = x.make(gradient)
        elif self._moves and type(gradient) is not Tensor:  # It is being traced.
            x = _after(x, gradient)
        for move in self._moves:
            x = move(x)
        self._source, self._moves = x, ()
        return x

    def made(self) -> Tensor:
        assert isinstance(self._source, Tensor)
        assert not self._moves
        return self._source


class _Note(NamedTuple):
    recipe: Recipe
    size: Sequence[int]
    stride: Sequence[int]
    offset: int


def _unpack(saved: Tensor | _Note) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    return saved.recipe.made().as_strided(saved.size, saved.stride, saved.offset)


class _MakeAgain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipes: list[Recipe], *results: Tensor) -> tuple[Tensor, ...]:
        ctx.recipes = recipes
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        event = next((each for each in gradients if each is not None), torch.empty(0))
        while ctx.recipes:
            ctx.recipes.pop(0).make(event)
        return None, *gradients


class Notes(contextlib.ExitStack):
    """One forward pass's means of leaving notes. `begin` and `end` surround an operator."""

    def begin(self, copies: Sequence[tuple[Tensor, Recipe]]) -> None:
        if not torch.is_grad_enabled():
            return
        by_storage = {copy.untyped_storage(): recipe for copy, recipe in copies}

        def pack(saved: Tensor) -> Tensor | _Note:
            recipe = by_storage.get(saved.untyped_storage())
            if recipe is None:
                return saved.detach()
            return _Note(recipe, saved.size(), saved.stride(), int(saved.storage_offset()))

        # Every saved tensor keeps `pack` alive, so it must let go of the copies and recipes.
        self.callback(by_storage.clear)
        # A compiler switches hooks off while it traces, but these are part of what it must trace.
        set_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing
        self.callback(set_tracing, set_tracing(False))
        self.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, _unpack))

    def end(self, recipes: Sequence[Recipe], results: Sequence[Tensor]) -> list[Tensor]:
        self.close()
        trained = [result for result in results if result.requires_grad]
        followed = iter(_MakeAgain.apply(list(recipes), *trained) if trained else ())
        return [next(followed) if result.requires_grad else result for result in results]
