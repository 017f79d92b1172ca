"""Recipes in the real torchtitan."""

import itertools
import json
import math
import random
import sys

import pytest
import tokenizers
import torch
import torchtitan_on_cpu  # noqa: F401
import transformers
from cpu_ranks import on_two_ranks
from launching import start
from safetensors.torch import load_file
from small_models import SMALL
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.config import ConfigLoader
from torchtitan.config.transform import quantization
from torchtitan.distributed import ParallelismContext
from torchtitan.distributed.parallelism_context import DistributedTopology
from torchtitan.models.common import Linear, RMSNorm, RoPE
from torchtitan.models.common.moe import MoE
from torchtitan.train import main

NUMBERS = itertools.count()
HOSTILE = "a 'b' \"c\" \\ $(touch ran) `touch ran` [x] {y} %s é\n'''\"\"\""


@pytest.fixture(autouse=True)
def _eager():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def export(cli, write, tmp_path):
    def export(config, job, *flags):
        cli.run(job, write(config), "-o", tmp_path / "plan.json")
        return cli.json("export --format torchtitan", tmp_path / "plan.json", *flags)

    return export


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def load(text):
        name = f"recipe{next(NUMBERS)}"
        (tmp_path / f"{name}.py").write_text(text)
        sys.path_importer_cache.clear()
        return ConfigLoader().load(["--module", name, "--config", "config"])

    return load


def check_recipe(recipe, layout, devices, batch, seq, parameters):
    keys = {"dp": 1, "tp": 1, "pp": 1, "cp": 1, "ep": 1, "vpp": 1}
    keys |= {k: int(v) for k, v in (x.split("=") for x in layout.split(",")) if v.isdigit()}
    keys.setdefault("micro", batch // keys["dp"])
    own, training = recipe.parallelism, recipe.training
    mesh = ParallelismContext.from_config(own, DistributedTopology(devices), dump_folder="")
    assert [mesh.dp_replicate * mesh.dp_shard, mesh.tp, mesh.pp, mesh.cp, mesh.ep] == [
        keys[x] for x in ("dp", "tp", "pp", "cp", "ep")
    ]
    assert training.num_tokens_per_train_step == batch * seq
    assert training.num_tokens_per_microbatch_per_dp_rank == keys["micro"] * seq
    if mesh.pp > 1:
        assert own.num_pp_microbatches * keys["micro"] * keys["dp"] == batch
        stages = own.pipeline_parallel_module_fqns_per_model_part
        layers = [f"layers.{i}" for i in range(len(recipe.model.layers))]
        assert len(stages) == mesh.pp * keys["vpp"]
        assert sum(stages, []) == ["tok_embeddings", *layers, "norm", "lm_head"]
    with torch.device("meta"):
        model = recipe.model.build()
    assert sum(x.numel() for x in model.parameters()) == parameters


def llama3(hidden, layers, heads, inner, factor):
    rope = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    return {
        **sized("llama", hidden, layers, heads, inner, factor == 32),
        **{"vocab_size": 128256, "rms_norm_eps": 1e-5, "rope_theta": 5e5},
        "rope_scaling": {"rope_type": "llama3", "factor": factor, **rope},
    }


def sized(model_type, hidden, layers, heads, inner, tied=False):
    return {
        **{"model_type": model_type, "hidden_size": hidden, "num_hidden_layers": layers},
        **{"num_attention_heads": heads, "num_key_value_heads": 8, "intermediate_size": inner},
        **{"tie_word_embeddings": tied, "rope_theta": 1e6},
    }


def qwen3_moe(hidden, layers, heads, inner, theta):
    return {
        **sized("qwen3_moe", hidden, layers, heads, 1),
        **{"num_key_value_heads": 4, "head_dim": 128, "moe_intermediate_size": inner},
        **{"norm_topk_prob": True, "rope_theta": theta},
    }


DEEPSEEK_ROPE = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
FLAVORS = [
    ("1B", llama3(2048, 16, 32, 8192, 32)),
    ("3B", llama3(3072, 28, 24, 8192, 32)),
    ("8B", llama3(4096, 32, 32, 14336, 8)),
    ("70B", llama3(8192, 80, 64, 28672, 8)),
    ("405B", llama3(16384, 126, 128, 53248, 8)),
    ("0.6B", sized("qwen3", 1024, 28, 16, 3072, True)),
    ("1.7B", sized("qwen3", 2048, 28, 16, 6144, True)),
    ("4B", sized("qwen3", 2560, 36, 32, 9728, True)),
    ("8B", sized("qwen3", 4096, 36, 32, 12288)),
    ("14B", sized("qwen3", 5120, 40, 40, 17408)),
    ("32B", sized("qwen3", 5120, 64, 64, 25600)),
    ("30B-A3B", qwen3_moe(2048, 48, 32, 768, 1e6)),
    ("235B-A22B", qwen3_moe(4096, 94, 64, 1536, 5e6)),
    ("20b", {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}),
    ("120b", {"model_type": "gpt_oss"}),
    (
        "671B",
        {
            "model_type": "deepseek_v3",
            "rope_scaling": {**DEEPSEEK_ROPE, "mscale": 1, "mscale_all_dim": 1},
        },
    ),
]


def what_it_computes(model):
    """All of a model's config but its initialisation, and the length of its rotary tables."""
    rotary = ("theta", "scaling", "scaling_factor", "rope_factor", "original_seq_len", "truncate")
    routing = ("top_k", "route_norm", "route_scale", "num_expert_groups", "num_limited_groups")
    linear = ("in_features", "out_features", "bias")
    parts = [x for _, x, _, _ in model.traverse(MoE.Config)]
    return [
        model.enable_weight_tying,
        [(n, [getattr(x, k) for k in linear]) for n, x, _, _ in model.traverse(Linear.Config)],
        [(n, x.eps) for n, x, _, _ in model.traverse(RMSNorm.Config)],
        [[getattr(x, k) for k in rotary] for _, x, _, _ in model.traverse(RoPE.Config)],
        [[getattr(x.router, k, None) for k in routing] for x in parts],
        [(type(x.router.score_func), x.routed_experts.w2.in_features) for x in parts],
        [getattr(x.attention, "sliding_window_size", None) for x in model.layers],
        [getattr(x.attention, "softmax_scale", None) for x in model.layers],
    ]


@pytest.mark.parametrize(("flavor", "config"), FLAVORS, ids=[name for name, _ in FLAVORS])
def test_a_flavor_is_the_model_that_its_sizes_build(export, load, flavor, config):
    job = "evaluate --cluster 8xH100 --batch 8 --layout zero=3,runtime=torchtitan --seq"
    named, built = (export(config, f"{job} {seq}")["text"] for seq in (4096, 1 << 18))
    assert f'"{flavor}", seq_len' in named
    assert "build_model_config" not in built  # No flavor takes so long a sequence.
    assert what_it_computes(load(named).model) == what_it_computes(load(built).model)


@pytest.mark.parametrize("name", SMALL)
def test_a_recipes_model_gives_the_logits_of_transformers(
    export, load, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda x: x)  # Its experts would round to that.
    job = "evaluate --cluster 1xH100 --batch 1 --seq 32 --layout runtime=torchtitan"
    config = load(export(SMALL[name], job)["text"]).model
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**json.loads(json.dumps(SMALL[name]))),
        attn_implementation="eager",
    )
    for key, parameter in theirs.named_parameters():
        parameter.data.normal_(1 if "norm" in key else 0, 0.1)
    theirs.save_pretrained(tmp_path / "saved")
    weights = load_file(tmp_path / "saved/model.safetensors")
    # torchtitan reads neither Mixtral's names nor biases in these families.
    renames = {"block_sparse_moe": "mlp", ".w1.": ".gate_proj.", ".w3.": ".up_proj."}
    for old, new in (renames | {".w2.": ".down_proj."}).items():
        weights = {key.replace(old, new): x for key, x in weights.items()}
    ours = config.build()
    ours.init_weights()
    adapter = ours.state_dict_adapter_cls(config, None)
    for key, own in list(adapter.from_hf_map.items()):
        if own and "self_attn" in key and key.endswith("proj.weight"):
            adapter.from_hf_map.setdefault(key[:-6] + "bias", own[:-6] + "bias")
    if name == "llama-scaled":  # Nor does it permute them for its rotary embedding.
        for key in (x for x in weights if x.endswith(("q_proj.bias", "k_proj.bias"))):
            weights[key] = weights[key].view(-1, 2, 16).mT.flatten()
    ours.load_state_dict(adapter.from_hf(weights))
    tokens, positions = torch.randint(128, (32,)), torch.arange(32)
    with torch.no_grad():
        wanted = theirs(tokens[None]).logits[0]
        found = ours.eval()(tokens, positions, ours._get_attention_metadata(positions))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "layout", "flags"),
    [
        ("llama", "replicate=2,offload=optimizer+parameters", "--optimizer-state bf16"),
        ("llama", "tp=2,sp=1,overlap=tp+dp,compile=1,cuda_graphs=1", "--grad-dtype bf16"),
        ("mistral", "cp=2,cp_mode=ulysses,recompute=selective", "--dtype f32"),
        ("qwen3_moe", "tp=2,sp=1,ep=8,etp=1", ""),
        ("deepseek_v3", "cp=4,cp_mode=ulysses,ep=2", ""),
    ],
)
def test_what_needs_a_gpu_is_loaded(cli, export, load, write, name, layout, flags):
    config = SMALL[name]
    job = f"evaluate --cluster 8xB200 --batch 16 --seq 256 {flags} --layout zero=3,{layout}"
    settings = export(config, job + ",runtime=torchtitan")
    recipe = load(settings["text"])
    count = int(cli.json("inspect", write(config))["parameter_count"])
    check_recipe(recipe, settings["layout"], 8, 16, 256, count)
    kinds = {type(x).__qualname__ for _, x, _, _ in recipe.model.traverse(Linear.Config)}
    assert any("Async" in x for x in kinds) == ("overlap=tp" in layout)
    assert recipe.training.disable_cuda_graphs != ("cuda_graphs" in layout)
    assert bool(recipe.model.local_compile_regions) == ("compile" in layout)


def test_a_runtime_that_assumes_deepep_gets_it(export, load):
    job = (
        "evaluate --cluster 8xH100 --batch 8 --seq 256 --layout zero=3,cp=2,ep=8,runtime=automodel"
    )
    model = load(export(SMALL["mixtral"], job)["text"]).model
    dispatcher = model.first_moe.routed_experts.token_dispatcher
    assert "DeepEP" in type(dispatcher).__qualname__
    assert dispatcher.num_max_tokens_per_rank == 256


@pytest.mark.parametrize("dtype", ["MXFP8", "NVFP4"])
def test_a_narrow_recipe_names_the_layers_that_can_take_it(export, load, monkeypatch, dtype):
    """The converters themselves need a Blackwell, and a torchao that is not released."""
    named = {}

    def name_layers(converter, model):
        for name, layer, _, _ in model.traverse(Linear.Config):
            if any(part in name for part in converter.config.fqns):
                quantization._validate_quantizable_linear(layer, name)
                named[name.rpartition(".")[2]] = layer
        return model

    for kind, convert in (("Linear", name_layers), ("GroupedLinear", lambda _, model: model)):
        converter = getattr(quantization, f"{dtype}{kind}Converter")
        monkeypatch.setattr(
            converter, "__init__", lambda own, config: vars(own).update(config=config)
        )
        monkeypatch.setattr(converter, "convert", convert)
    job = f"evaluate --cluster 8xB200 --batch 8 --seq 256 --dtype {dtype.lower()} --layout zero=3"
    for config in ({"model_type": "deepseek_v3"}, {"model_type": "mixtral"}):
        load(export(config | {"num_hidden_layers": 4}, job)["text"])
    assert set(named) == {"wqkv", "wq_a", "wq_b", "wkv_b", "wo", "w13", "w2"}
    assert all(x.in_features % 128 + x.out_features % 128 == 0 for x in named.values())


@pytest.mark.parametrize("seed", range(8))
def test_a_searched_plan_is_exported_as_it_is(cli, export, load, write, tmp_path, seed):
    draw = random.Random(seed).choice
    config = SMALL[draw(sorted(SMALL))] | {"hidden_size": 1024, "intermediate_size": 4096}
    nodes, batch, seq = draw([1, 2]), draw([2, 16, 48]), draw([1024, 8192])
    job = f"plan --cluster {nodes}x4xA100-40GB --batch {batch} --seq {seq} --framework torchtitan"
    settings = export(config, f"{job} --time-limit 20 --fix devices=all")
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert settings["step_seconds"] == plan["cost"]["step_seconds"]
    assert all("gathers them" in x for x in settings["warnings"])
    count = int(cli.json("inspect", write(config))["parameter_count"])
    check_recipe(load(settings["text"]), settings["layout"], 4 * nodes, batch, seq, count)


TRAINED = [
    ("llama", "dp=2,zero=3,micro=1,recompute=full,recompute_every=2,fused_loss=1"),
    ("llama-scaled", "tp=2,sp=1,zero=3,recompute=per-op"),
    ("qwen2", "tp=2,sp=0,zero=0,fused_loss=1"),
    ("llama", "pp=2,micro=1,zero=3,stage_layers=3+1,recompute=full,recompute_layers=1"),
    ("qwen3", "pp=2,vpp=3,micro=1,zero=3"),
    ("llama", "pp=2,vpp=2,micro=1,zero=3,schedule=zero-bubble"),
    ("llama", "pp=2,micro=1,zero=3,schedule=dualpipev,fused_loss=1"),
    ("mistral", "cp=2,zero=3,recompute=full"),
    ("qwen3", "cp=2,cp_mode=ulysses,zero=3"),
    ("qwen3_moe", "dp=2,ep=2,zero=3,recompute=per-op"),
    ("gpt_oss", "tp=2,sp=1,ep=2,etp=1,zero=3"),
    ("deepseek_v3", "cp=2,ep=2,zero=3,recompute=selective"),
]


def train(recipe):
    """The losses and gradient norms, the tokens seen, and the layers that are recomputed."""
    _clear_sharding_prop_cache()  # It would give the meshes of the last recipe.
    trainer, logged = recipe.build(), []
    trainer.metrics_processor.should_log = lambda _: True
    trainer.metrics_processor.step_last_log = 0
    trainer.metrics_processor.log = lambda *row, extra_metrics: logged.append(
        (row[1], row[3], extra_metrics["n_tokens_seen"])
    )
    batches = trainer.microbatch_generator(trainer.dataloader)
    trainer.train_step(batches)
    layers = [x for part in trainer.engine.model_parts for x in part.layers.items()]
    trainer.close()
    return *logged[0], sorted(int(i) for i, layer in layers if "forward" in vars(layer))


def test_recipes_train_on_two_ranks(export, load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = "evaluate --cluster 2xH100 --batch 4 --seq 64 --layout runtime=torchtitan,"
    recipes = [load(export(SMALL[name], job + layout)["text"]) for name, layout in TRAINED]
    first, second = on_two_ranks(lambda: [train(x) for x in recipes])
    for (_, layout), *ranks in zip(TRAINED, first, second, strict=True):
        loss = max(x[0] for x in ranks)  # Only the last stage has it.
        assert loss == pytest.approx(math.log(128), abs=0.1), layout
        assert all(0 < norm < 100 and tokens == 4 * 64 for _, norm, tokens, _ in ranks), layout
    assert [first[0][3], first[3][3], second[3][3], first[4][3]] == [[1, 3], [0], [3], []]


def test_a_launch_trains_on_the_users_files_and_saves(export, tmp_path, monkeypatch):
    folder = tmp_path / HOSTILE
    folder.mkdir()
    words = tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "rows.jsonl").write_text((json.dumps({"text": "a b " * 20}) + "\n") * 8)
    job = "evaluate --cluster 2xH100 --batch 4 --seq 64 --layout zero=3,runtime=torchtitan"
    flags = ["--launcher torchrun --steps 2 --data", folder / "rows.jsonl", "--tokenizer", folder]
    flags += ["--checkpoints", folder / "out"]
    started = start(export(SMALL["llama"], job, *flags)["text"], "torchrun", tmp_path)
    program = started.argv.index("torchtitan.train")
    monkeypatch.syspath_prepend(started.env["PYTHONPATH"].split(":")[0])
    monkeypatch.setattr(sys, "argv", started.argv[program:])
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    monkeypatch.chdir(tmp_path)
    on_two_ranks(main)
    assert (folder / "out/checkpoint/step-2/.metadata").exists()
    assert not list(tmp_path.rglob("ran"))
