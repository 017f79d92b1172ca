"""Launches pass Megatron's own parser and checks, and say there what the plan says."""

import json
import random

import pytest
import torch
from checkout import ROOT, THOROUGH
from family_configs import small
from launching import evaluated, export, saved_plan, start
from megatron.core.transformer.enums import LayerType
from real_megatron import checked

SIZES = {"hidden_size": 256, "num_hidden_layers": 8, "num_attention_heads": 8, "vocab_size": 1000}
WIDTHS = {"intermediate_size": 512, "moe_intermediate_size": 128}
MODELS = {
    "dense": small("llama", **SIZES, intermediate_size=512),
    "gpt2": small("gpt2", n_layer=8),
    "window": small("mistral", **SIZES, intermediate_size=512),
    "experts": small("qwen3_moe", **SIZES, **WIDTHS),
    "latent": small("deepseek_v3", **SIZES, **WIDTHS, num_key_value_heads=8),
    "sinks": small("gpt_oss", **SIZES),
    "delta": small("qwen3_next", **SIZES, **WIDTHS),
    "mamba": small("nemotron_h", hybrid_override_pattern="MEM*M-ME", num_hidden_layers=8),
}


def layers_by_stage(config):
    model, own = config.model, config.model.transformer
    pp, vpp = own.pipeline_model_parallel_size, own.virtual_pipeline_model_parallel_size or 1
    if pattern := getattr(model, "hybrid_layer_pattern", None):
        return [len(part.replace("/", "")) for part in pattern.split("|")]
    if layout := own.pipeline_model_parallel_layout:
        stages = [layout.layout[stage % pp][stage // pp] for stage in range(pp * vpp)]
        return [x.count(LayerType.decoder) + x.count(LayerType.mtp) for x in stages]
    layers = [own.num_layers // (pp * vpp)] * (pp * vpp)
    return [*layers[:-1], layers[-1] + (own.mtp_num_layers or 0)]


def check(path, tmp_path, device="H100"):
    """Megatron takes the launch, and reads the plan's layout in it."""
    plan = json.loads(path.read_text())
    settings = json.loads(export(path, "megatron", "--launcher=torchrun", "--json"))
    args, config = checked(start(settings["text"], "torchrun", tmp_path), device)
    keys = dict(item.split("=") for item in settings["layout"].split(","))
    found = {
        "dp": args.data_parallel_size,
        "tp": args.tensor_model_parallel_size,
        "pp": args.pipeline_model_parallel_size,
        "vpp": args.virtual_pipeline_model_parallel_size or 1,
        "cp": args.context_parallel_size,
        "ep": args.expert_model_parallel_size,
    }
    assert found == {key: int(keys.get(key, 1)) for key in found}
    assert args.expert_tensor_parallel_size == int(keys.get("etp", found["tp"]))
    assert args.global_batch_size == int(plan["batch"])
    assert args.micro_batch_size * found["dp"] * int(plan["micro_batches"]) == int(plan["batch"])
    assert settings["step_seconds"] == plan["cost"]["step_seconds"]
    if found["pp"] > 1:
        assert layers_by_stage(config) == [x["layers"] for x in plan["pipeline"]["stages"]]
    return args, settings["warnings"]


@pytest.mark.parametrize(
    ("model", "layout", "flags", "wanted"),
    [
        ("dense", "zero=0", "--optimizer sgd", {"optimizer": "sgd", "sgd_momentum": 0}),
        ("dense", "tp=4,sp=1,zero=1,overlap=tp+dp", "", {"tp_comm_overlap": True}),
        ("dense", "tp=2,cp=2,zero=3", "", {"use_megatron_fsdp": True, "cp_comm_type": ["p2p"]}),
        ("dense", "zero=2,replicate=2", "--grad-dtype bf16", {"grad_reduce_in_bf16": True}),
        ("dense", "cp=2,cp_mode=ulysses", "--dtype f16", {"params_dtype": torch.float16}),
        ("dense", "pp=4,vpp=2,micro=1,zero=1,overlap=dp", "", {"overlap_p2p_comm": False}),
        ("dense", "pp=2,vpp=5,micro=1", "--dtype f32", {"params_dtype": torch.float32}),
        ("dense", "pp=2,micro=1,stage_layers=5+3", "--dtype fp8", {"fp8_recipe": "tensorwise"}),
        ("dense", "zero=1,runtime=nemo,cuda_graphs=1", "--dtype mxfp8", {"fp8_param_gather": True}),
        ("dense", "zero=1,runtime=nemo", "--dtype nvfp4", {"fp4_param_gather": True}),
        ("dense", "zero=1,runtime=nemo,offload=optimizer", "--dtype fp8", {"fp8": "hybrid"}),
        ("dense", "zero=1", "--optimizer-state bf16", {"exp_avg_dtype": "bf16"}),
        ("dense", "offload=activations+optimizer", "", {"cpu_offloading_num_layers": 7}),
        ("dense", "recompute=full,recompute_layers=3", "", {"recompute_method": "block"}),
        ("dense", "zero=1,bucket=4MiB,overlap=dp", "", {"ddp_bucket_size": 1 << 20}),
        ("gpt2", "attention=plain,recompute=selective,cuda_graphs=1", "", {"hidden_dropout": 0.1}),
        ("window", "cp=2", "", {"cp_comm_type": ["all_gather"], "window_size": (7, 0)}),
        ("experts", "ep=8,tp=2,sp=1,etp=1,micro=1,overlap=ep", "", {"num_experts": 8}),
        ("experts", "ep=4,zero=1,runtime=nemo,cuda_graphs=1", "", {"moe_permute_fusion": True}),
        ("experts", "ep=2,pp=2,micro=1,offload=activations,recompute=moe", "", {}),
        ("experts", "ep=4,zero=3,recompute=moe_act+layernorm", "", {}),
        ("latent", "ep=2,tp=2,sp=1,recompute=mla_up_proj+mlp", "", {"kv_lora_rank": 32}),
        ("latent", "pp=2,vpp=2,micro=1,stage_layers=2+3+3+2", "--mtp 2", {"mtp_num_layers": 2}),
        ("latent", "pp=2,micro=1,stage_layers=4+5", "--mtp 1", {"num_layers": 8}),
        ("sinks", "ep=4,tp=2,sp=1,etp=1", "", {"softmax_type": "learnable"}),
        ("delta", "ep=2,pp=2,micro=1", "", {"linear_attention_freq": [1, 0] * 4}),
        ("mamba", "tp=2,sp=1,pp=2,vpp=2,micro=1", "", {"hybrid_layer_pattern": "ME|M*|M-|ME"}),
        ("mamba", "pp=2,micro=1", "--mtp 1", {"hybrid_layer_pattern": "MEM*M|-ME/*E"}),
    ],
)
def test_a_layout_passes(tmp_path, model, layout, flags, wanted):
    device = "GB200" if "nemo" in layout else "H100"
    layout += "" if "runtime" in layout else ",runtime=megatron"
    job = f"--batch 32 --seq 128 {flags}"
    args, _ = check(
        evaluated(tmp_path, MODELS[model], f"2x4x{device}", layout, job), tmp_path, device
    )
    assert {key: getattr(args, key) for key in wanted} == wanted


def test_the_checks_would_refuse_a_launch_without_its_environment(tmp_path):
    plan = evaluated(tmp_path, MODELS["dense"], "2xH100", "tp=2", "--batch 2 --seq 128")
    started = start(export(plan, "megatron", "--launcher=slurm"), "slurm", tmp_path)
    del started.env["CUDA_DEVICE_MAX_CONNECTIONS"]
    with pytest.raises(AssertionError, match="CUDA_DEVICE_MAX_CONNECTIONS"):
        checked(started)


@pytest.mark.parametrize(
    ("model", "layout", "flags", "reason"),
    [
        ("dense", "zero=1", "--optimizer sgd", "has no SGD"),
        ("dense", "cp=2,attention=plain", "", "only for fused attention"),
        ("sinks", "tp=2,sp=1,ep=2", "", "use etp=1"),
        ("sinks", "cp=2", "", "cp_mode=ulysses"),
        ("delta", "tp=2,sp=1,cp=2", "", "2 key heads of linear attention among 4 ranks"),
    ],
)
def test_what_would_not_start_is_refused(cli, tmp_path, model, layout, flags, reason):
    plan = evaluated(tmp_path, MODELS[model], "4xH100", layout, f"--batch 4 --seq 128 {flags}")
    assert reason in cli.error("export", plan, "--format megatron")


def test_experts_pass_on_a_device_without_grouped_products(tmp_path):
    layout, job = "ep=2,recompute=moe_act", "--batch 2 --seq 128 --dtype f16"
    check(evaluated(tmp_path, MODELS["experts"], "2xV100-32GB", layout, job), tmp_path, "V100")


@pytest.mark.parametrize(
    ("name", "cluster", "layout"),
    [
        ("llama-3-8b", "8xH100", "tp=2,sp=1,zero=1,micro=1"),
        ("mixtral-8x7b", "4x8xH100", "pp=4,vpp=2,ep=8,zero=1,micro=1"),
        ("deepseek-v3", "32x8xH100", "pp=8,ep=32,zero=1,micro=1,recompute=full"),
    ],
)
def test_a_published_model_passes(tmp_path, name, cluster, layout):
    model = ROOT / "examples" / f"{name}.json"
    plan = evaluated(tmp_path, model, cluster, layout, "--batch 256 --seq 4096 --runtime megatron")
    args, warnings = check(plan, tmp_path)
    assert args.padded_vocab_size == json.loads(model.read_text())["vocab_size"]
    assert [text for text in warnings if "FIT" not in text] == []


@pytest.mark.parametrize("seed", range(80 if THOROUGH else len(MODELS)))
def test_a_searched_plan_passes_with_nothing_left_out(tmp_path, seed):
    draw = random.Random(seed)
    name = list(MODELS)[seed % len(MODELS)]
    job = f"--cluster 2x4xH100 --batch {draw.choice([8, 32])} --seq 1024 --framework megatron"
    job += f" --runtime {draw.choice(['megatron', 'nemo'])} --dtype {draw.choice(['bf16', 'fp8'])}"
    job += f" --fix {draw.choice(['pp=2', 'tp=2', 'vpp=2', 'zero=3', 'dp=4', 'pp=4'])} --threads 1"
    job += " --mtp 1" if name in ("latent", "delta") else ""
    _, warnings = check(saved_plan(tmp_path, "plan", MODELS[name], job), tmp_path)
    assert warnings == []
