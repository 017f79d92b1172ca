"""What a plan predicts against what runs, on one rank of a group whose collectives do nothing."""

import json

import pytest
import torch
import torchvision
import transformers as hf
from checkout import ROOT, every_other
from ranks import Collectives, LiveBytes, as_fake_rank, call, planned_collectives

import shardwright as sw


def from_config(name, **changes):
    fields = json.loads((ROOT / "examples" / name).read_text()) | changes
    return hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model(**fields), dtype=torch.float32
    )


def tokens(batch, seq):
    ids = torch.zeros(batch, seq, dtype=torch.long)
    return {"input_ids": ids, "labels": ids}


def test_llama_3_8b_on_256_ranks_runs_the_plans_collectives():
    with torch.device("meta"):
        model, inputs = from_config("llama-3-8b.json"), tokens(128, 8192)
    plan = sw.plan(model, inputs, cluster="32x8xH100", dtype="bf16")
    with as_fake_rank(0, 256):
        plan.apply(model, device="meta")
        with Collectives() as seen:
            model(**inputs).loss.backward()
    assert seen.counts == planned_collectives(plan)
    assert sum(seen.counts.values()) > 300


SMALL = {
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_attention_heads": 8,
    "vocab_size": 4096,
}
MODELS = {
    "llama": lambda: (
        from_config("llama-3-8b.json", **SMALL, num_hidden_layers=6, num_key_value_heads=4),
        tokens(8, 256),
    ),
    "gpt2": lambda: (
        from_config("gpt2.json", n_embd=384, n_head=6, n_layer=6, vocab_size=4099),
        tokens(8, 256),
    ),
    "bert": lambda: (
        hf.BertForSequenceClassification(hf.BertConfig(**SMALL, num_hidden_layers=6)),
        {"input_ids": tokens(8, 256)["labels"], "labels": torch.zeros(8, dtype=torch.long)},
    ),
    "mixtral": lambda: (
        hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL, num_hidden_layers=3, num_local_experts=4)),
        tokens(8, 256),
    ),
    "resnet": lambda: (torchvision.models.resnet50(), (torch.zeros(16, 3, 128, 128),)),
}


@pytest.mark.parametrize(
    ("name", "options"),
    every_other(
        [
            ("llama", {"fix": "pp=1"}),  # One rank is measured.
            ("llama", {"layout": "zero=3"}),
            ("llama", {"layout": "tp=2,sp=1,zero=3"}),
            ("llama", {"layout": "dp=4"}),
            ("llama", {"layout": "tp=2", "dtype": "bf16", "batch": 2, "seq": 128}),
            ("llama", {"layout": "zero=3", "batch": 4, "seq": 16}),
            ("bert", {"layout": "tp=2,sp=1"}),
            ("mixtral", {"fix": "pp=1,ep=1"}),  # Its collectives carry no counts of rows.
            ("gpt2", {"layout": "tp=2,zero=3"}),
            ("resnet", {"layout": "zero=3"}),
        ]
    ),
    ids=str,
)
def test_the_predicted_peak_is_within_a_tenth_of_what_pytorch_holds(name, options):
    model, inputs = MODELS[name]()
    plan = (sw.evaluate if "layout" in options else sw.plan)(
        model, inputs, cluster="4xH100", **options
    )
    inputs = tokens(options["batch"], options["seq"]) if "batch" in options else inputs
    with as_fake_rank(0, 4):
        optimizer = torch.optim.AdamW(plan.apply(model).parameters(), fused=True)
        with LiveBytes(*model.parameters(), *model.buffers()) as memory:
            for _ in range(2):
                result = call(model, inputs)
                (result.sum() if name == "resnet" else result.loss).backward()
                optimizer.step()
                optimizer.zero_grad()
    print(name, options, plan.peak_memory_bytes / memory.peak)
    assert plan.peak_memory_bytes == pytest.approx(memory.peak, rel=0.1)
