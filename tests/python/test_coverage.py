"""Those models of the coverage sweep that each need something of their own."""

import pytest
import torch
from checkout import ROOT
from models import Net
from ranks import as_fake_rank
from transformers import BertConfig, masking_utils

import shardwright as sw


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    import model_coverage

    return model_coverage


@pytest.mark.parametrize(
    "name",
    [
        "dbrx",  # A loop over experts.
        "jetmoe",  # Tokens sorted by expert.
        "xlm",  # An assert on a value, for which SymPy draws random numbers.
        "gemma3+images",  # A mask from torch.vmap.
        "llama4+images",  # A complex buffer.
        "qwen2_5_vl+images",  # Sizes from image_grid_thw.
    ],
)
def test_a_model_verifies(sweep, name):
    result = {}
    assert len(list(sweep.stages_of(name, result))) == len(sweep.STAGES)
    assert result["error"] < 1e-4
    assert result["unknown"] == []


def test_attention_that_is_causal_only_without_a_mask_stays_so():
    def attend(net, x):
        y = net.linear(x)
        mask = masking_utils.create_bidirectional_mask(net.config, y, None)
        heads = [y[:, None]] * 3
        return torch.nn.functional.scaled_dot_product_attention(
            *heads, mask, is_causal=mask is None
        )

    model, x = Net(attend, config=BertConfig(attn_implementation="sdpa")), torch.randn(2, 3, 6)
    result = sw.verify(model, x, sw.evaluate(model, x, cluster="1xH100", layout="dp=1"))
    assert result.ok, result.reason


def test_images_are_never_given_to_the_wrong_samples(sweep):
    build, inputs = sweep.MODELS["llava+images"].prepare()
    model = build()
    graph = sw.capture(model, inputs)
    with pytest.raises(sw.BadInputError, match="micro-batch"):
        sw.evaluate(graph, cluster="1xH100", layout="dp=1,micro_batches=2")
    plan = sw.evaluate(graph, cluster="1xH100", layout="dp=1")
    wanted = model(**inputs).loss
    with as_fake_rank(0, 1):
        torch.testing.assert_close(plan.apply(model)(**inputs).loss, wanted)
        inputs["input_ids"][0, 1] = 30  # As if the image had been cut short.
        with pytest.raises(RuntimeError, match="do its image tokens suit its images"):
            model(**inputs)
