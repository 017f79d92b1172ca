"""On CPU ranks, Megatron builds the model that transformers does, and trains it."""

import re

import pytest
import real_megatron
import torch
from cpu_ranks import on_two_ranks
from family_configs import module_of, small
from launching import evaluated, export, start
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.models.gpt import GPTModelBuilder

SEQ = 32
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
GROUPS = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 4, "v_head_dim": 24}
MODELS = {
    "llama": small("llama", rope_theta=5e5, rms_norm_eps=1e-3, tie_word_embeddings=True),
    "llama 3": small(
        "llama",
        max_position_embeddings=1 << 17,
        rope_scaling=LLAMA3 | {"original_max_position_embeddings": 8192},
    ),
    "llama with biases": small(
        "llama", attention_bias=True, mlp_bias=True, rope_scaling={"type": "linear", "factor": 2.0}
    ),
    "mistral": small("mistral"),
    "qwen2": small("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1),
    "qwen3": small("qwen3", max_position_embeddings=64, rope_parameters=YARN | {"rope_theta": 1e6}),
    "phi3": small("phi3", partial_rotary_factor=0.5),
    "gpt2": small("gpt2"),
    "nemotron": small("nemotron"),
    "mixtral": small("mixtral"),
    "qwen2_moe": small("qwen2_moe", mlp_only_layers=[0]),
    "qwen3_moe": small("qwen3_moe", norm_topk_prob=True),
    "glm4_moe": small("glm4_moe", attention_bias=True, use_qk_norm=True, routed_scaling_factor=2.0),
    "gpt_oss": small("gpt_oss", swiglu_limit=7.0),
    "deepseek_v3": small(
        "deepseek_v3",
        **GROUPS,
        max_position_embeddings=64,
        rope_interleave=True,
        rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
}
RENAMED = {
    r"^(model.embed_tokens|transformer.wte)": "embedding.word_embeddings",
    r"^transformer.wpe": "embedding.position_embeddings",
    r"^(model.norm|transformer.ln_f)": "decoder.final_layernorm",
    r"^(model.layers|transformer.h)": "decoder.layers",
    r"^lm_head": "output_layer",
    r"ln_1": "input_layernorm",
    r"post_attention_layernorm|ln_2": "pre_mlp_layernorm",
    r"\.(self_)?attn\.": ".self_attention.",
    r"o_proj|(?<=attention.)c_proj": "linear_proj",
    r"down_proj|c_proj": "linear_fc2",
    r"gate_up_proj|c_fc": "linear_fc1",
    r"([qk])(_a_layer|_)norm": r"\1_layernorm",
    r"kv_a_layernorm": "kv_layernorm",
    r"(q|kv)_a_proj(_with_mqa)?": r"linear_\1_down_proj",
    r"(q|kv)_b_proj": r"linear_\1_up_proj",
    r"mlp.gate\.": "mlp.router.",
    r"shared_expert_gate.weight": "shared_experts.gate_weight",
    r"shared_expert\.": "shared_experts.",
    r"sinks": "core_attention.softmax_offset",
}


def as_megatron_holds(module):
    """The module's parameters, under Megatron's names and in its shapes."""
    config, weights = module.config, {}
    heads = config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", heads)
    for name, x in module.named_parameters():
        if config.model_type == "gpt2" and ".c_" in name:
            x = x.t()
        if config.model_type == "nemotron" and name.endswith("norm.weight"):
            x = x + 1
        for old, new in RENAMED.items():
            name = re.sub(old, new, name)
        weights[name] = x
    for name in list(weights):
        start, part, kind = name.rsplit(".", 2) if name.count(".") > 1 else ("", "", "")
        if part == "gate_proj":
            both = [weights.pop(f"{start}.{x}_proj.{kind}") for x in ("gate", "up")]
            weights[f"{start}.linear_fc1.{kind}"] = torch.cat(both)
        elif part == "up_proj" and config.model_type == "nemotron":
            weights[f"{start}.linear_fc1.{kind}"] = weights.pop(name)
        elif part in ("q_proj", "qkv_proj", "c_attn"):
            names = ("q_proj", "k_proj", "v_proj") if part == "q_proj" else (part,)
            rows = torch.cat([weights.pop(f"{start}.{x}.{kind}") for x in names])
            size = len(rows) // (heads + 2 * groups)
            parts = rows.split([heads * size, groups * size, groups * size])
            rows = torch.cat([x.unflatten(0, (groups, -1)) for x in parts], 1)
            weights[f"{start}.linear_qkv.{kind}"] = rows.flatten(0, 1)
        elif part == "experts":
            for i, x in enumerate(weights.pop(name)):
                if config.model_type == "gpt_oss":
                    x = torch.cat([x.t()[::2], x.t()[1::2]]) if "fc1" in kind else x.t()
                own = kind.replace("_bias", ".bias") if "bias" in kind else f"{kind}.weight"
                weights[f"{start}.experts.local_experts.{i}.{own}"] = x
    return weights


def launch_of(tmp_path, model, layout, job, *flags):
    plan = evaluated(tmp_path, model, "2xH100", f"{layout},runtime=megatron", f"--seq {SEQ} {job}")
    return start(export(plan, "megatron", "--launcher=torchrun", *flags), "torchrun", tmp_path)


def test_megatron_computes_what_transformers_does(tmp_path):
    launches = {
        k: launch_of(tmp_path, x, "dp=2", "--batch 2 --dtype f32") for k, x in MODELS.items()
    }

    launches["nemotron"].argv.remove("--apply-layernorm-1p")  # The local norm lacks it.

    def differences():
        expected, found = {}, {}
        for name in list(MODELS)[torch.distributed.get_rank() :: 2]:
            torch.manual_seed(0)
            module = module_of(MODELS[name], "cpu").eval().requires_grad_(False)
            for weight in module.parameters():
                weight.normal_(std=0.3)
            tokens = torch.randint(104, (2, SEQ))
            expected[name] = as_megatron_holds(module), tokens, module(tokens).logits
        real_megatron.pretend_cuda_is_the_cpu()
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        groups = ProcessGroupCollection.use_mpu_process_groups()
        for name, (weights, tokens, logits) in expected.items():
            _, config = real_megatron.on_cpu(launches[name])
            model = GPTModelBuilder(config.model).build_model(groups).eval().requires_grad_(False)
            own = dict(model.named_parameters())
            assert own.keys() == weights.keys(), (name, own.keys() ^ weights.keys())
            for key, weight in weights.items():  # All but a padded vocabulary are as long.
                assert len(weight) in (104, len(own[key])), (name, key)
                own[key][: len(weight)] = weight
            result = model(tokens, torch.arange(SEQ).expand(2, -1), None)[..., :104]
            found[name] = float((result - logits).abs().max() / logits.abs().max())
        return found

    first, second = on_two_ranks(differences)
    assert first | second == pytest.approx(dict.fromkeys(MODELS, 0), abs=1e-4)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", "tp=2,recompute=full"),
        ("qwen3_moe", "ep=2,zero=1,overlap=dp"),
        ("phi3", "pp=2,micro=1,stage_layers=2+0"),
    ],
)
def test_a_launch_trains_as_it_is(tmp_path, model, layout):
    started = launch_of(tmp_path, MODELS[model], layout, "--batch 2", "--steps=10")
    log = "".join(on_two_ranks(lambda: real_megatron.pretrain(started)))
    first, later = map(float, re.findall(r"\| lm loss: (\S+)", log))
    assert later < first - 0.01
