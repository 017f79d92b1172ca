"""Packed sequences are kept apart under a plan just where the module itself keeps them apart."""

import mixers
import models
import pytest
import torch
from ranks import as_fake_rank, close

import shardwright as sw

POSITIONS = (torch.arange(models.SEQ) % 3).expand(4, -1)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(
    ("cache", "checkpoints", "more", "apart"),
    [
        (True, False, {}, False),
        (False, False, {}, True),
        (True, False, {"use_cache": False}, True),
        (True, True, {}, True),
    ],
)
def test_positions_pack_sequences_only_without_a_cache(cache, checkpoints, more, apart):
    model = mixers.build("gemma2", use_cache=cache)
    if checkpoints:
        model.gradient_checkpointing_enable()
    inputs = models.token_inputs() | {"position_ids": POSITIONS} | more
    wanted = model(**inputs).loss
    together = model(**inputs, attention_mask=torch.ones_like(POSITIONS)).loss
    assert torch.allclose(wanted, together) != apart
    plan = sw.evaluate(model, inputs, cluster="1xH100", layout="dp=1")
    with as_fake_rank(0, 1):
        close(plan.apply(model)(**inputs).loss, wanted)


def test_boundaries_that_only_a_gpus_kernel_reads_are_refused():
    model, inputs = mixers.build("gemma2"), models.token_inputs()
    vars(model.config)["_attn_implementation_internal"] = "flash_attention_2"
    with pytest.raises(sw.CaptureError, match="pass position_ids"):
        sw.capture(model, inputs | {"cu_seq_lens_q": torch.tensor([0, 3, 7])})
    with pytest.raises(sw.CaptureError, match=r"is given seq_idx.*a row of its own"):
        sw.capture(mixers.build("qwen3_next"), inputs | {"seq_idx": POSITIONS // 3})
