"""Every model type that is built in, against the module that transformers builds."""

import json
import random

import pytest
import torch
import transformers
from checkout import THOROUGH
from family_configs import SMALL, module_of, shapes_in, shapes_of, small
from torch.utils.flop_counter import FlopCounterMode

import shardwright as sw

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
BATCH, SEQ = 2, 32


@pytest.fixture
def inspect(cli, write):
    return lambda config, flags="": cli.json(
        "inspect", write(config), f"--batch {BATCH} --seq {SEQ}", flags
    )


def assert_same_parameters(ours, module):
    assert shapes_in(ours) == shapes_of(module)
    assert int(ours["parameter_count"]) == module.num_parameters()
    assert ours["unknown_ops"] == []


def example_of(kind):
    ids = torch.zeros(BATCH, SEQ, dtype=torch.long)
    if kind == "vit":
        return {"pixel_values": torch.zeros(BATCH, 3, 16, 16), "labels": ids[:, 0]}
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("kind", SMALL)
def test_a_family_has_the_parameters_and_flops_of_transformers(inspect, kind):
    module, ours = module_of(small(kind)), inspect(small(kind))
    assert_same_parameters(ours, module)
    captured = sw.inspect(module, example_of(kind))
    assert ours["forward_matmul_flops"] == captured["forward_matmul_flops"]


@pytest.mark.parametrize("kind", sorted(set(SMALL) - {"nemotron"}))
def test_a_familys_defaults_are_those_of_transformers(inspect, kind):
    assert_same_parameters(inspect({"model_type": kind}), module_of({"model_type": kind}))


@pytest.mark.parametrize("kind", sorted(set(SMALL) - {"kimi_k2"}))
def test_a_config_is_the_same_once_transformers_has_saved_it(inspect, kind):
    config = transformers.AutoConfig.for_model(**small(kind))
    given = inspect(small(kind))
    for use_diff in (False, True):
        saved = inspect(json.loads(config.to_json_string(use_diff=use_diff)))
        for field in ("parameters", "forward_matmul_flops", "operator_count"):
            assert saved[field] == given[field]


FLAG = [False, True]
SIZE = [24, 40, 72]
COMMON = {
    "attention_bias": FLAG,
    "mlp_bias": FLAG,
    "tie_word_embeddings": FLAG,
    "vocab_size": [104, 131],
}
GQA = {**COMMON, "num_key_value_heads": [1, 2, 4], "head_dim": [8, 40], "intermediate_size": SIZE}
QWEN = {**GQA, "decoder_sparse_step": [1, 2], "mlp_only_layers": [[], [1]], "num_experts": [0, 5]}
SHARED = {**QWEN, "shared_expert_intermediate_size": SIZE}
DEEPSEEK = {"first_k_dense_replace": [0, 1, 2], "n_shared_experts": [0, 1, 2]}
LATENT = {**COMMON, **DEEPSEEK, "q_lora_rank": [None, 24], "v_head_dim": SIZE}
SCAN = {"use_bias": FLAG, "use_conv_bias": FLAG, "conv_kernel": [2, 5], "tie_word_embeddings": FLAG}
MAMBA = {**SCAN, "expand": [1, 3], "intermediate_size": SIZE, "time_step_rank": ["auto", 7]}
LLAMA4 = {**GQA, "moe_layers": [None, [], [0]], "interleave_moe_layer_step": [1, 2]}
# Keys that a family's class reads, or that it may be given and ignores.
CHOICES = {
    "bert": {**COMMON, "type_vocab_size": [1, 3], "max_position_embeddings": [32, 70]},
    "deepseek_v3": LATENT,
    "falcon_mamba": MAMBA,
    "glm4_moe": {**GQA, **DEEPSEEK, "use_qk_norm": FLAG},
    "gpt2": {"tie_word_embeddings": FLAG, "n_inner": [None, 80], "n_positions": [32, 70]},
    "gpt_neox": {**COMMON, "use_parallel_residual": FLAG},
    "kimi_k2": LATENT,
    "llama4": LLAMA4,
    "llama4_text": LLAMA4,
    "mamba": MAMBA,
    "mamba2": {**SCAN, "n_groups": [1, 4], "state_size": SIZE},
    "nemotron_h": {
        **GQA,
        **SCAN,
        "hybrid_override_pattern": ["MM-*", "EME*", "M-M-"],
        "moe_latent_size": [None, 24],
        "ssm_state_size": SIZE,
    },
    "qwen2_5_vl": {**COMMON, "num_key_value_heads": [1, 4]},
    "qwen2_moe": {**SHARED, "qkv_bias": FLAG},
    "qwen3_moe": QWEN,
    "qwen3_next": {**SHARED, "full_attention_interval": [1, 3], "linear_num_value_heads": [2, 6]},
    "t5": {
        "feed_forward_proj": ["relu", "gated-gelu", "gated-silu"],
        "num_decoder_layers": [None, 1, 3],
        "relative_attention_num_buckets": SIZE,
        "tie_word_embeddings": FLAG,
    },
    "vit": {"qkv_bias": FLAG, "image_size": [18, [12, 20]], "num_channels": [1, 3]},
}


@pytest.mark.parametrize("kind", SMALL)
def test_random_keys_give_the_parameters_of_transformers(inspect, kind):
    draw = random.Random(kind)
    for _ in range(40 if THOROUGH else 4):
        config = small(kind)
        own = config.get("text_config", config)
        for key, values in CHOICES.get(kind, GQA).items():
            if draw.random() < 0.7:
                own[key] = draw.choice(values)
        if own is not config:
            config["tie_word_embeddings"] = draw.choice(FLAG)
        assert_same_parameters(inspect(config), module_of(config))


ENDINGS = [
    "Model",
    "EncoderModel",
    "ForCausalLM",
    "LMHeadModel",
    "ForPreTraining",
    "ForNextSentencePrediction",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForImageClassification",
]
# Those that are left to transformers, or that are of the other type with that name.
OTHERS = {
    ("t5", "T5ForSequenceClassification"),
    ("t5", "T5ForQuestionAnswering"),
    ("gemma3_text", "Gemma3Model"),
    ("gemma3_text", "Gemma3ForSequenceClassification"),
}


@pytest.mark.parametrize("kind", SMALL)
def test_the_class_in_architectures_is_built(inspect, kind):
    config = module_of(small(kind)).config
    start = type(config).__name__.removesuffix("Config")
    starts = {start, start.removesuffix("Text")}
    names = [s + ending for s in sorted(starts) for ending in ENDINGS]
    names = [name for name in names if hasattr(transformers, name) and (kind, name) not in OTHERS]
    assert names
    for name in names:
        labels = {} if name.endswith("Answering") else {"id2label": dict(enumerate("abc"))}
        fields = small(kind, architectures=[name], **labels)
        assert_same_parameters(inspect(fields), module_of(fields))


@pytest.mark.parametrize("kind", SMALL)
def test_tensor_parallelism_splits_a_familys_matrices_and_a_plan_is_found(cli, write, kind):
    job = (write(small(kind)), f"--cluster 2xH100 --batch 4 --seq {SEQ}")
    job += ("--dim images=2",) if "vision_config" in SMALL[kind] else ()
    split = cli.json("evaluate", *job, "--layout tp=2,micro=2")
    whole = [
        p["name"] for p in split["parameters"] if len(p["shape"]) > 1 and "S" not in p["layout"]
    ]
    routers = (".gate.weight", ".router.weight", ".shared_expert_gate.weight", "down_proj_bias")
    layers = [name for name in whole if ".1." in name or ".0." in name]
    assert [n for n in layers if not n.endswith((*routers, "relative_attention_bias.weight"))] == []
    assert cli.json("plan", *job)["cost"]["step_seconds"] <= split["cost"]["step_seconds"]


@pytest.mark.parametrize("kind", ["gemma3", "llama4", "qwen2_5_vl"])
def test_a_tower_runs_once_for_each_image(inspect, kind):
    text = inspect(small(kind))
    assert any("--dim images=N" in warning for warning in text["warnings"])
    module = module_of(small(kind), "cpu")
    if kind == "qwen2_5_vl":
        flags, image = "--dim image_tokens=16", (torch.zeros(64, 24), torch.tensor([[1, 8, 8]]))
    else:
        flags, image = "", (torch.zeros(1, 3, 16, 16),)
    if kind == "gemma3":
        module.model.vision_tower.use_head = False  # Its result is dropped.
    module.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        module.get_image_features(*image)
    ours = inspect(small(kind), f"--dim images=3 {flags}")
    assert shapes_in(ours) == shapes_in(text)
    more = ours["forward_matmul_flops"] - text["forward_matmul_flops"]
    assert more == BATCH * 3 * counter.get_total_flops()


@pytest.mark.parametrize("kind", ["nemotron_h", "qwen3_next"])
def test_asking_for_bf16_leaves_a_familys_parts_in_fp32(cli, write, kind):
    job = "evaluate", write(small(kind)), "--cluster 2xH100 --batch 4 --seq 32 --layout dp=2"
    assert cli.json(*job, "--dtype bf16")["cost"] == cli.json(*job)["cost"]


def test_t5s_targets_may_have_a_length_of_their_own(inspect):
    assert any("--dim decoder_seq=N" in warning for warning in inspect(small("t5"))["warnings"])
    ours = inspect(small("t5"), "--dim decoder_seq=8")
    example = example_of("t5") | {"labels": torch.zeros(BATCH, 8, dtype=torch.long)}
    captured = sw.inspect(module_of(small("t5")), example)
    assert ours["forward_matmul_flops"] == captured["forward_matmul_flops"]
    assert ours["warnings"] == []
