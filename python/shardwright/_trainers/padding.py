"""Pads the ranks' batches to one length."""

from collections.abc import Mapping, Sequence
from typing import Any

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


def common_shapes(model: nn.Module, every: Sequence[Shapes]) -> dict[str, tuple[int, ...]]:
    """Of a sample, for the inputs in which it differs from rank to rank. Tokens may come in several
    rows for a sample, as a question's choices do."""
    found, mask = {}, every[0].get("attention_mask")
    is_marked = mask is not None or "position_ids" in every[0] or predicts_next_token(model)
    dim = 1 if mask and len(mask) == 3 and mask == every[0].get("input_ids") else 0
    for name in every[0]:
        sizes = {each[name][1:] for each in every}
        if len(sizes) > 1:
            if len({x[:dim] + x[dim + 1 :] for x in sizes}) > 1 or not is_marked:
                raise PlanMismatchError(
                    f"the ranks' samples of {name!r} have the shapes {list(min(sizes))} and "
                    f"{list(max(sizes))}; pad them to one size, or pass an attention_mask"
                )
            found[name] = max(sizes)
    return found


def padded(model: nn.Module, name: str, x: Tensor, sample: tuple[int, ...], left: bool) -> Tensor:
    if left and name == "labels" and x.shape[1:] != sample and predicts_next_token(model):
        x = x.clone()
        x[:, 0] = IGNORED_LABEL  # Nothing came before it, so it was no target.
    whole = x.new_full((len(x), *sample), _fill(model, name, x))
    own = (slice(-n, None) if left and n else slice(n) for n in x.shape)
    whole[tuple(own)] = x
    return whole


def most_positions(model: nn.Module) -> int | None:
    config = getattr(_pretrained(model), "config", None)
    return getattr(config, "max_position_embeddings", None)
