"""How the keys of a config.json are read, and which are refused."""

import json
import random
import subprocess

import pytest
import transformers
from family_configs import module_of, shapes_in, shapes_of, small

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 101,
}
ROTARY = ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"]
LATENT = {"model_type": "deepseek_v3", **SMALL, "num_key_value_heads": 4, "n_routed_experts": 16}
CONFIGS = [
    *({"model_type": kind, **SMALL, "num_key_value_heads": None} for kind in ["llama", "qwen2"]),
    {"model_type": "qwen3_moe", **SMALL, "num_local_experts": 9},
    {"model_type": "gpt2", "hidden_size": 96, "num_hidden_layers": 3},
    {"model_type": "t5", "hidden_size": 96, "num_hidden_layers": 3, "head_dim": 8},
    small("nemotron_h", mamba_n_groups=4, mamba_d_conv=3, mamba_conv_bias=False),
    small("nemotron_h", layers_block_type=["mamba", "attention", "moe", "linear_attention"]),
]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda c: f"{c['model_type']}-{len(c)}")
def test_other_names_of_keys_are_those_of_transformers(cli, write, config):
    ours = cli.json("inspect", write(config, "config.json").parent, "--batch 2 --seq 8")
    assert shapes_in(ours) == shapes_of(module_of(config))
    assert [w for w in ours["warnings"] if "experts" not in w and "decoder_seq" not in w] == []


def saved_by_transformers(kind, **keys):
    config = transformers.AutoConfig.for_model(kind, **keys)
    return json.loads(config.to_json_string(use_diff=False))


@pytest.mark.parametrize("kind", [*ROTARY, "gpt2", "deepseek_v3"])
def test_a_saved_config_is_read_with_all_its_keys_but_not_with_one_misspelt(cli, write, kind):
    def count(config):
        return cli.json("inspect", write(config))["parameter_count"]

    layers = "n_layer" if kind == "gpt2" else "num_hidden_layers"
    config = saved_by_transformers(kind, **{layers: 4})
    extras = {"unsloth_version": "2025.1", "unsloth_fixed": True, "train_steps": 1000, "n_ctx": 8}
    assert count(config | extras) == count({"model_type": kind, layers: 4})
    draw = random.Random(0)
    sizes = [key for key in config if key.endswith(("_size", "_heads", "_head", "_rank", "_tok"))]
    for key in [layers, "tie_word_embeddings", *sizes]:
        if (kind, key) == ("deepseek_v3", "num_key_value_heads"):
            continue  # Latent attention has as many as it has query heads.
        at = draw.choice([i for i, letter in enumerate(key) if letter != "_"])
        typo = key[:at] + draw.choice(["", key[at] * 2]) + key[at + 1 :]
        misspelt = {typo if name == key else name: value for name, value in config.items()}
        assert f"'{typo}'" in cli.error("inspect", write(misspelt))


def flops(cli, write, config):
    return float(cli.json("inspect", write(config), "--batch 1 --seq 256")["forward_matmul_flops"])


@pytest.mark.parametrize("kind", ["mistral", "qwen2", "qwen3"])
def test_layer_types_say_which_layers_have_a_window(cli, write, kind):
    def seconds(**keys):
        job = "--batch 1 --seq 32768 --cluster 1xH100 --layout runtime=ideal"
        return cli.json("evaluate", write(config | keys), job)["cost"]["step_seconds"]

    def with_windows(count):
        return seconds(layer_types=["sliding_attention"] * count + ["full_attention"] * (2 - count))

    config = {"model_type": kind, **SMALL, "use_sliding_window": True, "sliding_window": 16}
    none, every = seconds(sliding_window=None), seconds(max_window_layers=0)
    assert every < none / 2
    expected = [none, (none + every) / 2, every]
    assert [with_windows(count) for count in (0, 1, 2)] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "mixtral", "gpt2"])
def test_attention_that_is_not_causal_does_the_other_half(cli, write, kind):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"model_type": kind, **(sizes if kind == "gpt2" else SMALL)}
    more = flops(cli, write, config | {"is_causal": False}) - flops(cli, write, config)
    assert more == 2 * (4 * 256 * 256 * 64) / 2


@pytest.mark.parametrize(
    ("config", "key", "kept"),
    [
        # For each score: its mask, and the weight that is left.
        *(({"model_type": kind, **SMALL}, "attention_dropout", 4 * 64 * 3) for kind in ROTARY),
        (LATENT, "attention_dropout", 4 * 64 * 3),
        ({"model_type": "mixtral", **SMALL}, "router_jitter_noise", 64),
    ],
)
def test_noise_is_kept_for_backward(cli, write, config, key, kept):
    def saved(share):
        job = "--batch 1 --seq 64 --cluster 1xH100 --layout attention=plain"
        model = write(config | {key: share, "vocab_size": 10**5})  # The peak is at the loss.
        return int(cli.json("evaluate", model, job)["cost"]["memory"]["activation_bytes"])

    assert saved(0.1) - saved(0) == 2 * 64 * kept


@pytest.mark.parametrize("kind", [*ROTARY, "gpt2", "deepseek_v3"])
def test_a_model_one_layer_over_the_limit_is_refused_before_it_is_built(cli, write, kind):
    def model(layers):
        return write({"model_type": kind, "num_hidden_layers": layers})

    four, five = (cli.json("inspect", model(layers))["operator_count"] for layers in (4, 5))
    most = 4 + (10**6 - four) // (five - four)
    capped = ["bash", "-c", 'ulimit -d 100000 && exec shardwright inspect "$0"', model(most + 1)]
    done = subprocess.run(capped, capture_output=True, text=True)
    assert done.returncode == 2
    assert f"the most is {most}" in done.stderr


def test_a_long_sequence_only_warns_a_rotary_model(cli):
    result = cli.json("inspect examples/llama-3-8b.json --batch 1 --seq 8193")
    assert "maximum of 8192" in result["warnings"][0]
    assert "maximum of 1024" in cli.error("inspect examples/gpt2.json --batch 1 --seq 1025")


def test_only_inspection_assumes_sizes(cli):
    assert "assumed 'seq' = 1024" in cli.json("inspect examples/gpt2.json")["warnings"]
    assert "'batch', 'seq'" in cli.error("plan examples/gpt2.json --cluster 2xH100")


def test_inference_ends_in_logits(cli):
    result = cli.json("inspect examples/gpt2.json --batch 2 --seq 8 --inference")
    assert result["outputs"][0]["shape"] == ["2", "8", "50257"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "rwkv"}, "built in are bert, deepseek_v3, falcon_mamba"),
        ({"architectures": ["LlamaForCausalLM"]}, "model_type is missing"),
        ({"model_type": "llama", "hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"model_type": "llama", "num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"model_type": "llama", "num_key_value_heads": 5}, "multiple of num_key_value_heads"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "at most num_experts, which is 8"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": "all"}, "needs a list of numbers"),
        ({"model_type": "gpt2", "n_layer": 10**6}, "limit of 1,000,000 operators"),
        ({"model_type": "llama", "num_hiden_layers": 32}, "did you mean 'num_hidden_layers'"),
        ({"model_type": "llama", "n_layers": 2}, "'n_layers' means nothing to this model type"),
        ({"model_type": "llama", "text_config": SMALL}, "is inside 'text_config'"),
        ({"model_type": "llama", "head_dim": 8, "Head_Dim": 16}, "are one key"),
        ({"model_type": "llama", "n_kv_heads": 8}, "did you mean 'num_key_value_heads'"),
        ({"model_type": "llama", "n_local_heads": 8}, "did you mean 'num_key_value_heads'"),
        ({"model_type": "llama", "weight_tying": True}, "did you mean 'tie_word_embeddings'"),
        ({"model_type": "llama", "num_local_experts": 8}, "about experts"),
        ({"model_type": "qwen2", "architectures": ["Qwen2MoeForCausalLM"]}, "not the class of"),
        ({"model_type": "gpt2", "intermediate_size": 64}, "did you mean 'n_inner'"),
        ({"model_type": "gpt2", "n_embd": 48, "hidden_size": 96}, "they are one key"),
        ({"model_type": "qwen3_moe", "num_experts": 9, "num_local_experts": 8}, "one key"),
        ({"model_type": "llama", "attention_dropout": 10}, "a number from 0 to 1"),
        ({"model_type": "mistral", "is_causal": False}, "sliding window"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "lists 1 layers"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "'linear_attention'"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 32}, "there is no window"),
        ({"model_type": "llama", "layer_types": ["sliding_attention"] * 32}, "no layer has"),
        ({"model_type": "mixtral", "mlp_layer_types": ["dense"] * 32}, "mlp_layer_types[0]"),
        ({"model_type": "llama", "per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ({"model_type": "llama", "attn_implementation": "eager"}, "attention=plain"),
        ({"model_type": "gpt2", "output_attentions": True}, "attention=plain"),
        ({"model_type": "gpt2", "activation_function": "swiglu"}, "has no gate"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "moe_layer_freq"),
        (small("bert", architectures=["BertForMultipleChoice"]), "a class that is not built in"),
        (small("bert", position_embedding_type="relative_key"), "only absolute"),
        (small("bert", add_cross_attention=True), "add_cross_attention is set"),
        (small("llama", hidden_act="xielu"), "an activation that is not built in"),
        (small("llama", attn_logit_softcapping=50), "would change the computation"),
        (small("mistral", kv_lora_rank=16), "would change the computation"),
        (small("llama", attention_sinks=True), "would change the computation"),
        (small("qwen2", vision_config={"depth": 2}), "would change the computation"),
        (small("deepseek_v3", hc_mult=4), "would change the computation"),
        (small("mixtral", mlp_only_layers=[0]), "would change the computation"),
        (small("mamba", d_conv=3), "did you mean 'conv_kernel'"),
        (small("llama", hidden_size=float("nan")), "hidden_size is not a finite number"),
        (small("gemma3_text", use_bidirectional_attention=True), "use_bidirectional_attention"),
        ({"model_type": "gemma3", "hidden_size": 64}, "move it into 'text_config'"),
        ({"model_type": "gemma3", "text_config": {"hiden_size": 64}}, "text_config: unknown key"),
        ({"model_type": "gemma3", "text_config": 3}, "needs an object"),
        (small("gemma3", vision_config={"model_type": "clip_vision_model"}), "not built in there"),
        (small("llama4_text", no_rope_layers=[1]), "lists 1 layers"),
        (small("mamba2", expand=3), "must equal num_heads x head_dim"),
        (small("mamba2", n_groups=3), "multiple of n_groups"),
        (small("nemotron_h", hybrid_override_pattern="MX"), "a letter for each layer"),
        (small("nemotron_h", layers_block_type=["conv"]), "layers_block_type[0] is 'conv'"),
        (small("qwen3_next", linear_num_value_heads=3), "multiple of linear_num_key_heads"),
        (small("deepseek_v3", scoring_func="tanh"), "only sigmoid and softmax"),
        (small("vit", patch_size=32), "larger than image_size"),
    ],
)
def test_bad_configs(cli, write, config, message, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_PYTHON", "/nonexistent")  # Or transformers would be asked.
    assert message in cli.error("inspect", write(config))
