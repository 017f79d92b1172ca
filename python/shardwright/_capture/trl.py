"""What a model with TRL's fused head needs in order to be split. That library is not imported."""

import contextlib
import sys
from collections.abc import Collection
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from shardwright._capture.ir import Unsupported

_FUNCTION = "_ChunkedLogProbFunction"


class _LogProbabilities:
    """TRL's autograd.Function, as operators that a plan can split by token and by vocabulary."""

    @staticmethod
    def apply(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        softcap: float | None,
        scale: float,
        outputs: Collection[str],
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        vocabulary: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        if support_ids is not None or score_ids is not None:
            raise Unsupported("it passes support_ids or score_ids to TRL's head; leave them out")
        logits = functional.linear(hidden.to(weight.dtype), weight, bias)
        logits = logits if vocabulary is None else logits[:, :vocabulary]
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        logits = logits if scale == 1 else logits * scale
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        logits = logits if temperature == 1 else logits / temperature
        entropy = squares = mean = is_top1 = None
        if "entropy" in outputs:
            log_p = logits.log_softmax(-1)
            entropy = -(log_p.exp() * log_p).sum(-1)
        fixed = logits.detach()
        if "log_sum_sq_probs" in outputs:
            squares = (2 * fixed).logsumexp(-1) - 2 * fixed.logsumexp(-1)
        if "mean_logits" in outputs:
            mean = fixed.mean(-1)
        if "is_top1" in outputs:  # As argmax, which cannot be split by vocabulary.
            count = fixed.shape[-1]
            places = torch.arange(count, dtype=torch.int32)
            first = torch.where(fixed == fixed.amax(-1, keepdim=True), places, count).amin(-1)
            is_top1 = first == targets
        chosen = -functional.cross_entropy(logits, targets, reduction="none")
        return chosen, entropy, squares, mean, is_top1, None


def with_plain_head() -> contextlib.AbstractContextManager[Any]:
    file = sys.modules.get("trl.trainer.utils")
    if _FUNCTION not in getattr(file, "__dict__", ()):
        return contextlib.nullcontext()
    return mock.patch.object(file, _FUNCTION, _LogProbabilities)
