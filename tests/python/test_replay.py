"""`recompute=per-op` and Megatron's modules."""

import collections
import copy

import models
import pytest
import torch
import transformers as hf
from ranks import as_fake_rank, close, on_ranks, whole_gradients
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw

SIZES = models.DECODER | {"num_hidden_layers": 2}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 2}
FAMILIES = {
    "llama": {"attention_dropout": 0.2},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": LATENT,
}


def build(family):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model, inputs = hf.AutoModelForCausalLM.from_config(config).double(), models.token_inputs(4, 8)
    return model, inputs, sw.capture(model, inputs)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        attends = "attention" in func._opname and "backward" not in func._opname
        self.counts["attention" if attends else func._opname] += 1
        return func(*args, **(kwargs or {}))


# For each layout and level: how many more of these operators the backward pass runs in a layer.
CASES = {
    "llama": {
        "dp=2": {"per-op": {"mm": 3}, "core_attn": {"mm": 0}},
        "tp=2,sp=1": {"layernorm+mlp": {"mm": 3, "reduce_scatter_tensor": 0}},
        "pp=2,micro=2,schedule=zbv,offload=activations": {"per-op": {}},
    },
    "mixtral": {
        "ep=2,zero=3": {
            "per-op": {"all_to_all_single": 0, "attention": 0},
            "core_attn": {"attention": 1},
            "moe": {"all_to_all_single": 3},
            "moe_act": {"all_to_all_single": 0, "silu": 1},
        },
    },
    "deepseek_v3": {"tp=2": {"mla_up_proj": {"mm": 2}}},
}


@pytest.mark.parametrize("family", CASES)
def test_what_is_named_runs_again_and_gives_the_same_gradients(family):
    model, inputs, graph = build(family)
    plans = {
        (layout, level): sw.evaluate(graph, cluster="2xH100", layout=f"{layout},recompute={level}")
        for layout, levels in CASES[family].items()
        for level in ("none", *levels)
    }

    def run(plan):
        own = plan.apply(copy.deepcopy(model))
        torch.manual_seed(0)
        loss = own(**inputs).loss
        with Counting() as seen:
            loss.backward(retain_graph=True)
        loss.backward()
        return seen.counts, whole_gradients(own)

    found = on_ranks(2, lambda: {key: run(plan) for key, plan in plans.items()})[0]
    for (layout, level), (counts, gradients) in found.items():
        usual, wanted = found[layout, "none"]
        close(gradients, wanted, rtol=1e-12, atol=1e-14)
        more = CASES[family][layout].get(level, {})
        assert {name: (counts[name] - usual[name]) / 2 for name in more} == more, (layout, level)


def test_a_replay_can_be_compiled():
    model, inputs = models.Stack().double(), models.stack_inputs()
    plan = sw.evaluate(model, inputs, cluster="1xH100", layout="recompute=per-op")
    with as_fake_rank(0, 1):
        own = plan.apply(copy.deepcopy(model))
        assert "take(" in sw.generated_code(own)
        torch.compile(own, backend="aot_eager", fullgraph=True)(**inputs)["loss"].backward()
        model(**inputs)["loss"].backward()
        close(whole_gradients(own), whole_gradients(model))
