"""Pads the ranks' batches to one length."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwright._errors import PlanMismatchError
from shardwright._runtime.constructors import is_pretrained_model

IGNORED_LABEL = -100

Shapes = Mapping[str, tuple[int, ...]]  # Of the inputs that have the batch.


def _pretrained(model: nn.Module) -> Any:
    return next((each for each in model.modules() if is_pretrained_model(each)), None)


def predicts_next_token(model: nn.Module) -> bool:
    inner = _pretrained(model)
    return inner is not None and inner.can_generate() and not inner.config.is_encoder_decoder


def _fill(model: nn.Module, name: str, x: Tensor) -> int:
    if "label" in name and not x.is_floating_point():
        return IGNORED_LABEL
    config = getattr(_pretrained(model), "config", None)
    token = getattr(config, "pad_token_id", None) if name.endswith("input_ids") else None
    return token if isinstance(token, int) and token >= 0 else 0


def common_lengths(model: nn.Module, every: Sequence[Shapes]) -> dict[str, int]:
    """Of the inputs that differ in length from rank to rank."""
    lengths, is_marked = {}, "attention_mask" in every[0] or "position_ids" in every[0]
    for name in every[0]:
        sizes = {each[name][1:] for each in every}
        if len(sizes) > 1:
            if len({x[1:] for x in sizes}) > 1 or not (is_marked or predicts_next_token(model)):
                raise PlanMismatchError(
                    f"the ranks' samples of {name!r} have the shapes {list(min(sizes))} and "
                    f"{list(max(sizes))}; pad them to one size, or pass an attention_mask"
                )
            lengths[name] = max(sizes)[0]
    return lengths


def padded(model: nn.Module, name: str, x: Tensor, length: int) -> Tensor:
    more = x.new_full((len(x), length - x.shape[1], *x.shape[2:]), _fill(model, name, x))
    return torch.cat([x, more], 1)


def most_positions(model: nn.Module) -> int | None:
    config = getattr(_pretrained(model), "config", None)
    return getattr(config, "max_position_embeddings", None)
