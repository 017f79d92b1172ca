"""Pads the ranks' batches to one length, and cuts each rank's results to its own again."""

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


class Padding:
    def __init__(self, model: nn.Module, own: Shapes, every: Sequence[Shapes]) -> None:
        """`every` rank's shapes include this one's `own`."""
        self._model, self._own, self._lengths = model, own, {}
        for name, shape in own.items():
            sizes = {each[name][1:] for each in every}
            if len(sizes) == 1:
                continue
            is_marked = "attention_mask" in own or "position_ids" in own
            if len({x[1:] for x in sizes}) > 1 or not (is_marked or predicts_next_token(model)):
                raise PlanMismatchError(
                    f"the ranks' samples of {name!r} have the shapes {list(min(sizes))} and "
                    f"{list(max(sizes))}; pad them to one size, or pass an attention_mask"
                )
            self._lengths[name] = max(sizes)[0] if len(shape) > 1 else 0

    def add(self, name: str, x: Tensor) -> Tensor:
        if name not in self._lengths:
            return x
        shape = (len(x), self._lengths[name] - x.shape[1], *x.shape[2:])
        return torch.cat([x, x.new_full(shape, _fill(self._model, name, x))], 1)

    def length(self, name: str) -> int:
        return self._lengths.get(name, self._own[name][1])

    def _input_behind(self, key: str) -> str | None:
        """The input that the result under `key` is as long as, if it has a length."""
        config = getattr(_pretrained(self._model), "config", None)
        decodes = getattr(config, "is_encoder_decoder", False) and not key.startswith("encoder")
        first = ("decoder_input_ids", "labels") if decodes else ("input_ids", "attention_mask")
        return next((x for x in (*first, *self._own) if len(self._own.get(x, ())) > 1), None)

    def tokens(self, key: str) -> int:
        """In each row of a result that has a row for each token."""
        name = self._input_behind(key)
        return 1 if name is None else self.length(name)

    def remove(self, key: str, x: Tensor) -> Tensor:
        """Scores of the next token are one shorter than their input."""
        name = self._input_behind(key)
        is_pooled = x.dim() < 2 or (x.dim() == 2 and key in ("logits", "pooler_output"))
        if name not in self._lengths or is_pooled:
            return x
        padded, own = self._lengths[name], self._own[name][1]
        if x.dim() == 4 and x.shape[2:] == (padded, padded):
            return x[:, :, :own, :own].contiguous()
        if padded - x.shape[1] in (0, 1):
            return x[:, : x.shape[1] - padded + own].contiguous()
        return x
