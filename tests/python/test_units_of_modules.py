"""The tokens of a module, whose captured graph has no symbol for its sequence."""

import pytest
import torch
from torch import nn

import shardwright as sw

JOB = {"cluster": "2xH100", "layout": "dp=2"}


@pytest.mark.parametrize(
    ("first", "example"),
    [(nn.Embedding(32, 16), torch.zeros(2, 8).long()), (nn.Identity(), torch.zeros(2, 8, 16))],
    ids=["ids", "embeddings"],
)
def test_the_sequence_is_that_of_the_inputs(first, example):
    model = nn.Sequential(first, nn.Linear(16, 16))
    plan = sw.evaluate(model, (example,), seq=64, batch_tokens="1k", tokens="1B", price=2, **JOB)
    assert plan.to_dict()["batch"] == "16"
    assert plan.tokens_per_second_per_device == pytest.approx(1024 / plan.step_seconds / 2)
    assert plan.training_dollars == pytest.approx(1e9 / 1024 * plan.step_seconds / 3600 * 2 * 2)
    with pytest.raises(sw.BadInputError, match="no multiple of the sequence length 8"):
        sw.evaluate(model, (example,), batch_tokens=100, **JOB)
    with pytest.raises(sw.BadInputError, match="not both"):
        sw.evaluate(model, (example,), batch=4, batch_tokens=32, **JOB)


def test_features_are_no_sequence():
    for keyword in ("tokens", "batch_tokens"):
        with pytest.raises(sw.BadInputError, match="have a sequence"):
            sw.evaluate(nn.Linear(16, 16), (torch.zeros(2, 16),), **JOB, **{keyword: 64})
