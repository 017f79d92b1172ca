"""What a recipe for torchtitan says. tests/launches gives such recipes to the real torchtitan."""

import ast
from pathlib import Path

import pytest

SIZES = {"hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8, "vocab_size": 1024}
LLAMA = SIZES | {"model_type": "llama"}
MIXTRAL = SIZES | {"model_type": "mixtral"}
DEEPSEEK = SIZES | {"model_type": "deepseek_v3", "n_routed_experts": 16}
HOSTILE = "a'b\"c\\ $(id) `id` {x} %s $dim é\u2028\n'''\"\"\"\nimport os"


@pytest.fixture
def saved(cli, write, tmp_path):
    def saved(layout, flags="", config=None):
        model = write(config or (MIXTRAL if "ep=" in layout else LLAMA))
        job = f"--cluster 2x4xGB200 --batch 64 --seq 256 {flags} --layout zero=3,{layout}"
        cli.run("evaluate", model, f"{job},runtime=torchtitan -o", tmp_path / "plan.json")
        return tmp_path / "plan.json"

    return saved


def constants_of(recipe):
    body = ast.parse(recipe).body
    return {x.targets[0].id: ast.literal_eval(x.value) for x in body if isinstance(x, ast.Assign)}


@pytest.mark.parametrize(
    ("layout", "flags", "wanted"),
    [
        ("micro=2", "", "num_tokens_per_microbatch_per_dp_rank=512,"),
        ("replicate=2", "", "replicate_degree=2, data_parallel_shard_degree=4,"),
        ("tp=2,sp=0", "", "tensor_parallel_degree=2, enable_sequence_parallel=False,"),
        ("tp=2,sp=1,overlap=tp+dp", "", "AsyncTensorParallelTransform("),
        ("tp=2,sp=1,ep=8,etp=1", "", "expert_parallel_degree=8,"),
        ("cp=2,cp_mode=ulysses", "", "{FlexInnerAttention: UlyssesFlexInnerAttention}"),
        ("pp=2,micro=1,stage_layers=6+0", "", "num_pp_microbatches=16,"),
        ("pp=2,micro=1,stage_layers=6+0", "", "_stages(6, 0)"),
        ("pp=2,vpp=2,micro=1,schedule=zero-bubble", "", '"InterleavedZeroBubble"'),
        ("pp=2,micro=1,schedule=zbv", "", '"ZBVZeroBubble"'),
        ("recompute=full", "", "activation_remat=FullActivationRematConfig(),"),
        ("recompute=full,recompute_every=3", "", "RECOMPUTED = {2, 5}"),
        ("pp=2,micro=1,recompute=full,recompute_layers=2", "", "RECOMPUTED = {0, 1, 3, 4}"),
        (
            "pp=2,micro=1,stage_layers=1+2+2+1,schedule=zbv,recompute=full,recompute_every=2",
            "",
            "RECOMPUTED = {2, 4, 5}",
        ),
        ("offload=optimizer+parameters", "", "enable_cpu_offload=True,"),
        ("fused_loss=1", "", "loss=ChunkedLossWrapper.Config("),
        ("cuda_graphs=1", "", "disable_cuda_graphs=False,"),
        ("dp=8", "--optimizer-state bf16", 'moment_dtype="bfloat16"'),
        ("dp=8", "--dtype f32", 'mixed_precision_param="float32"'),
        ("ep=2", "--dtype nvfp4", "model = NVFP4GroupedLinearConverter.Config("),
        ("dp=8", "--tokens 16384000", "STEPS = 1000 "),
    ],
)
def test_a_recipe_states_each_setting(cli, saved, layout, flags, wanted):
    def recipe(*job):
        done = cli.run("export --format torchtitan", saved(*job))
        assert done.stderr == "" or "nvfp4" in flags
        ast.parse(done.stdout)
        return " ".join(done.stdout.split())

    assert wanted in recipe(layout, flags)
    assert wanted not in recipe("dp=8")


@pytest.mark.parametrize(
    ("layout", "flags", "code", "message"),
    [
        ("dp=8", "--dtype fp8", 2, "no fp8"),
        ("pp=2,micro=1,schedule=zero-bubble", "", 2, "vpp above 1"),
        ("recompute=mlp", "", 2, "no named modules"),
        ("offload=activations", "", 2, "no offload=activations"),
        ("tp=2,sp=1,ep=2", "", 2, "etp=1"),
        ("dp=8", "--dtype mxfp8", 0, "newer than 0.18"),
        ("dp=8", "--grad-dtype bf16", 0, "keeps them in float32"),
        ("ep=2,cuda_graphs=1", "", 0, "cuda_graphs=1 is left out"),
        ("tp=2,sp=0,overlap=tp+dp", "", 0, "needs sp=1"),
        ("offload=optimizer", "", 0, "together"),
        ("dp=8", "--no-overlap", 0, "always has overlap"),
        # The keys and values, of 512 each, of the other rank's 128 tokens, in six layers.
        ("cp=2,micro=1", "", 0, "about 1.50 MiB more"),
    ],
)
def test_what_torchtitan_lacks_is_named(cli, saved, layout, flags, code, message):
    assert message in cli.run("export --format torchtitan", saved(layout, flags), code=code).stderr


@pytest.mark.parametrize(
    ("config", "feature"),
    [
        (SIZES | {"model_type": "olmo2"}, "model_type 'olmo2'"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        (LLAMA | {"mlp_bias": True}, "mlp_bias"),
        (LLAMA | {"attention_dropout": 0.1}, "attention_dropout"),
        (LLAMA | {"rope_scaling": {"type": "linear", "factor": 2}}, "type 'linear'"),
        (LLAMA | {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "type 'yarn'"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "the head of"),
        (MIXTRAL | {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        (DEEPSEEK | {"n_shared_experts": 0}, "no shared expert"),
        (DEEPSEEK | {"rope_scaling": {"type": "yarn", "factor": 2}}, "mscale"),
    ],
)
def test_another_model_is_never_built(cli, saved, config, feature):
    assert feature in cli.error("export --format torchtitan", saved("dp=8", config=config))


def test_a_flavor_is_named_only_for_the_very_same_model(cli, saved):
    qwen = {"model_type": "qwen3", "num_hidden_layers": 36, "intermediate_size": 12288}
    qwen |= {"num_key_value_heads": 8, "rope_theta": 1e6}
    for change in ({}, {"rope_theta": 5e6}, {"rms_norm_eps": 1e-5}, {"attention_bias": True}):
        recipe = cli.run("export --format torchtitan", saved("micro=1", config=qwen | change))
        assert ('"8B", seq_len' in recipe.stdout) == (not change)


def test_a_plan_without_a_config_leaves_the_model_to_the_user(cli, saved, write):
    plan = cli.json("export --format json", saved("replicate=2"))
    del plan["source"]
    path = write(plan, "old.json")
    done = cli.run("export --format torchtitan", path)
    assert constants_of(done.stdout)["VOCAB_SIZE"] == 1024
    assert "raise NotImplementedError" in done.stdout
    assert "fill in _model" in done.stderr
    assert "--model" in cli.error("export --format torchtitan --launcher slurm", path)
    whole = cli.run("export --format torchtitan --model", write(LLAMA), path).stdout
    assert "Llama3Model" in whole


def test_users_text_stays_text(cli, saved, write):
    plan = cli.json("export --format json", saved("dp=8"))
    # In a comment of the first two lines, this would make "+AAo-" the end of a line.
    path = write(plan | {"model_name": "coding: utf-7 +AAo-1/0\n1/0"}, "plan.json")
    flags = [
        x for flag in ("--data", "--tokenizer", "--checkpoints") for x in (flag, Path(HOSTILE))
    ]
    recipe = cli.run("export --format torchtitan", path, *flags).stdout.encode()
    found = constants_of(recipe)
    assert [found[x] for x in ("DATA", "TOKENIZER", "OUTPUTS")] == [HOSTILE] * 3
    assert not any(isinstance(x, ast.Expr | ast.Import) for x in ast.parse(recipe).body)
    assert "needs --tokenizer" in cli.error("export --format torchtitan --data c4", path)
