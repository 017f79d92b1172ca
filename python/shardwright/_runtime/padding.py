"""Pads the ranks' rows to one length, as transformers' collators would have padded the whole batch.

That is for ranks that feed different lengths, and have to work on each other's rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwright._capture.arguments import Call
from shardwright._errors import PlanMismatchError
from shardwright._runtime.constructors import is_pretrained_model
from shardwright._runtime.feeding import Shapes
from shardwright._runtime.variant import Variant

_IGNORED_LABEL = -100
_FILLS = {"labels": _IGNORED_LABEL, "shift_labels": _IGNORED_LABEL} | dict.fromkeys(
    ["attention_mask", "decoder_attention_mask", "position_ids", "token_type_ids", "inputs_embeds"],
    0,
)


def _only_looks_back(model: Any, call: Call) -> bool:
    """Whether what follows a token changes no result but its own."""
    is_decoder = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
    balances = call.arguments.get(
        "output_router_logits", getattr(model.config, "output_router_logits", False)
    )
    return is_decoder and getattr(model.config, "is_causal", True) and not balances


def fills_for(
    model: nn.Module, call: Call, shapes: Sequence[Shapes], reads_end: bool
) -> dict[str, int]:
    """What pads each input whose shape is not the same in all of `shapes`."""
    inner: Any = next((each for each in model.modules() if is_pretrained_model(each)), None)
    known: dict[str, int] = {}
    if inner is not None and not reads_end and "logits_to_keep" not in call.arguments:
        whole = inner is model or getattr(model, "get_base_model", lambda: None)() is inner
        if "attention_mask" in call.inputs or (whole and _only_looks_back(inner, call)):
            token = getattr(inner.config, "pad_token_id", None)
            token = token if isinstance(token, int) and token >= 0 else 0
            known = _FILLS | {"input_ids": token, "decoder_input_ids": token}
    fills = {}
    for (name, own), *sizes in zip(call.inputs.items(), *shapes, strict=True):
        if len(set(sizes)) == 1:
            continue
        is_tokens = len(own.shape) == 2 and not own.dtype.is_floating_point
        if name not in known or own.batch_dim != 0 or not (is_tokens or name == "inputs_embeds"):
            raise PlanMismatchError(
                f"the ranks feed {name!r} with the shapes {list(min(sizes))[1:]} and "
                f"{list(max(sizes))[1:]} after the batch, but they work on each other's rows, or "
                "take different branches; pad it to one length on all ranks, or feed them all the "
                "whole batch"
            )
        fills[name] = known[name]
    return fills


def longest(shapes: Sequence[Shapes]) -> Shapes:
    return tuple(tuple(map(max, zip(*own, strict=True))) for own in zip(*shapes, strict=True))


def pad(
    call: Call, tensors: Sequence[Tensor], shapes: Shapes, fills: Mapping[str, int]
) -> list[Tensor]:
    padded = []
    for (name, own), x, shape in zip(call.inputs.items(), tensors, shapes, strict=True):
        if own.batch_dim is not None and x.shape[own.batch_dim] == 0:
            x = x.new_empty([0 if d == own.batch_dim else n for d, n in enumerate(shape)])
        elif name in fills and x.shape[1] < shape[1]:
            more = x.new_full((len(x), shape[1] - x.shape[1], *x.shape[2:]), fills[name])
            x = torch.cat([x, more], 1)
        padded.append(x)
    return padded


@torch.compiler.disable
def unpad(
    results: Sequence[Tensor | None],
    variant: Variant,
    rows: int,
    padded: Shapes,
    own: Shapes,
    left: bool = False,
) -> list[Tensor | None]:
    """Cuts this rank's results back to its `own` lengths. The whole batch has these `rows`."""
    resizing = variant.resizing
    if resizing.plan:
        before, after = resizing.result_shapes(padded), resizing.result_shapes(own)
    else:  # Then only the dimension beside the batch is known for a length.
        lengths = {long[1]: short[1] for long, short in zip(padded, own, strict=True) if long[1:]}
        before = variant.result_shapes
        after = [(*x[:1], *(lengths.get(n, n) for n in x[1:2]), *x[2:]) for x in before]
    cut: list[Tensor | None] = []

    def kept(x: Tensor, dim: int, count: int) -> Tensor:
        return x.narrow(dim, x.shape[dim] - count if left else 0, count)

    for x, place, long, short in zip(results, variant.places, before, after, strict=True):
        for dim in range(len(long)) if x is not None and long != short else ():
            assert x is not None
            if place is None or dim != place.dim:
                x = kept(x, dim, short[dim])
            else:  # It may have a row for each token.
                x = x.unflatten(dim, (x.shape[dim] * rows // long[dim], long[dim] // rows))
                x = kept(x, dim + 1, short[dim] // rows).flatten(dim, dim + 1)
        cut.append(x)
    return cut
