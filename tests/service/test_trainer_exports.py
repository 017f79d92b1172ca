"""Each setting of a step is stated in an export, or refused, or left out with a warning."""

import json

import pytest

SIZES = {"hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8, "vocab_size": 1024}
CONFIGS = {
    "dense": SIZES | {"model_type": "llama"},
    "experts": SIZES | {"model_type": "mixtral", "num_key_value_heads": 8},
}


@pytest.fixture
def saved(cli, write, tmp_path):
    def saved(layout, flags=""):
        model = write(CONFIGS["experts" if "ep=" in layout else "dense"])
        job = "--cluster 2x4xGB200 --batch 64 --seq 256"
        cli.run("evaluate", model, job, flags, "--layout", layout, "-o", tmp_path / "plan.json")
        return tmp_path / "plan.json"

    return saved


@pytest.mark.parametrize(
    ("layout", "flags", "wanted"),
    [
        ("zero=1", "--dtype fp8", "fp8-format hybrid;fp8-recipe tensorwise"),
        ("zero=1", "--dtype mxfp8", "fp8-format e4m3;fp8-recipe mxfp8"),
        ("zero=1", "--dtype nvfp4", "fp4-format e2m1;fp4-recipe nvfp4"),
        ("zero=1", "--grad-dtype bf16", "grad-reduce-in-bf16"),
        (
            "zero=1",
            "--optimizer-state bf16",
            "use-precision-aware-optimizer;exp-avg-dtype bf16;exp-avg-sq-dtype bf16",
        ),
        ("zero=1,overlap=dp", "", "overlap-grad-reduce;overlap-param-gather"),
        ("zero=1,tp=2,sp=1,overlap=tp", "", "tp-comm-overlap"),
        ("zero=1,ep=4,micro=1,overlap=ep", "", "overlap-moe-expert-parallel-comm"),
        ("zero=1,tp=2,sp=1,ep=8,etp=1", "", "expert-tensor-parallel-size 1"),
        ("zero=1,replicate=2", "", "num-distributed-optimizer-instances 2"),
        ("zero=1,recompute=mlp+core_attn", "", "recompute-modules core_attn mlp"),
        ("zero=1", "--dtype f16 --grad-dtype fp32", "fp16;accumulate-allreduce-grads-in-fp32"),
        ("zero=1,offload=optimizer", "", "optimizer-cpu-offload"),
        ("zero=1,offload=activations", "", "cpu-offloading-num-layers 5"),
        ("zero=1,cuda_graphs=1", "", "cuda-graph-impl transformer_engine"),
        ("zero=1,ep=4,recompute=moe_act", "", "moe-grouped-gemm;recompute-modules moe_act"),
        ("zero=1,cp=2", "", "cp-comm-type p2p"),
        ("pp=2,micro=1,stage_layers=4+2", "", "pipeline-model-parallel-layout 'Et*4|t*2L'"),
        ("recompute=full,recompute_layers=2", "", "recompute-method block;recompute-num-layers 2"),
        ("pp=4,vpp=2,micro=1", "", f"pipeline-model-parallel-layout 'E|{'t*1|' * 6}L'"),
    ],
)
def test_megatron_gets_each_setting(cli, saved, layout, flags, wanted):
    def lines(path):
        done = cli.run("export --format megatron", path)
        assert done.stderr == ""
        return {line.removeprefix("  --") for line in done.stdout.splitlines()}

    plain = lines(saved("zero=1,runtime=megatron"))
    assert set(wanted.split(";")) <= lines(saved(layout + ",runtime=megatron", flags)) - plain


def test_nemos_defaults_are_spelt_out(cli, saved):
    path = saved("zero=1,tp=2,sp=1,ep=4,runtime=nemo", "--dtype fp8 --grad-dtype fp32")
    text = cli.run("export --format megatron", path).stdout
    for flag in ("tp-comm-overlap", "overlap-param-gather", "fp8-param-gather", "type flex"):
        assert flag in text
    assert "dispatcher-backend hybridep" in text
    assert "grad-reduce-in-bf16" not in text
    assert "evaluated under the runtime" not in text


@pytest.mark.parametrize(
    ("trainer", "layout", "flags", "code", "message"),
    [
        ("megatron", "dp=8", "--dtype fp8-rowwise", 2, "no fp8-rowwise"),
        ("megatron", "pp=2,micro=1,schedule=zbv", "", 2, "only schedule=1f1b"),
        ("megatron", "recompute=per-op", "", 2, "no recompute=per-op"),
        ("megatron", "recompute=full,recompute_every=2", "", 2, "with recompute_layers"),
        ("megatron", "offload=parameters", "", 2, "no offload=parameters"),
        ("megatron", "fused_loss=1", "", 2, "fused_loss=0"),
        ("megatron", "compile=1", "", 0, "compile=1 is left out"),
        ("megatron", "tp=2,overlap=tp", "", 0, "overlap=tp is left out"),
        ("megatron", "pp=2,ep=2,micro=1,overlap=ep", "", 0, "overlap=ep is left out"),
        ("megatron", "pp=2,micro=1,offload=activations", "", 0, "may need more memory"),
        ("megatron", "offload=activations,recompute=full", "", 2, "plan without one"),
        ("megatron", "recompute=mla_up_proj", "", 0, "no latent attention"),
        ("megatron", "recompute=layernorm", "", 0, "skips norms that are fused"),
        ("megatron", "recompute=moe_act", "", 0, "no experts"),
        ("megatron", "ep=2,micro=1,overlap=ep,recompute=full", "", 0, "overlap=ep is left out"),
        ("megatron", "ep=2,micro=1,overlap=ep,recompute=moe", "", 0, "overlap=ep is left out"),
        ("megatron", "zero=0,offload=optimizer", "", 0, "this is zero=1"),
        ("megatron", "zero=0", "--optimizer-state bf16", 0, "this is zero=1"),
    ],
)
def test_what_a_trainer_lacks_is_named(cli, saved, trainer, layout, flags, code, message):
    path = saved(f"{layout},runtime={trainer}", flags)
    assert message in cli.run("export --format", trainer, path, code=code).stderr


def test_a_launch_needs_nodes_of_one_size(cli, write, tmp_path):
    path = tmp_path / "plan.json"
    job = f"{write(CONFIGS['dense'])} --cluster 1x8xH100+2x4xA100-80GB --batch 16 --seq 256"
    cli.run("evaluate", job, "--layout devices=8+8,zero=3 -o", path)
    assert "nodes of several sizes" in cli.error("export --format deepspeed --launcher slurm", path)
    cli.run("evaluate", job, "--layout devices=0+8,zero=3 -o", path)
    assert "--nodes=2" in cli.run("export --format deepspeed --launcher slurm", path).stdout


def test_the_stages_of_a_v_come_back_down_the_ranks(cli, saved):
    path = saved("pp=2,cp=2,tp=2,sp=1,ep=4,etp=1,micro=8,schedule=zbv,compile=1", "--dtype fp8")
    done = {x: cli.run("export --format", x, path) for x in ("paddle", "mindspore", "jax", "torch")}
    meshes = json.loads(done["paddle"].stdout)["stage_meshes"]
    assert [each["process_ids"][0] for each in meshes] == [0, 4, 4, 0]
    for each in done.values():
        assert "set them in the trainer: fp8; schedule=zbv,compile=1" in each.stderr


@pytest.mark.parametrize(("device", "dispatcher"), [("H100", "flex"), ("L40S", "alltoall")])
def test_deepep_is_exported_only_with_nvlink(cli, write, tmp_path, device, dispatcher):
    job = f"--cluster 8x{device} --batch 64 --seq 256 --layout zero=1,ep=8,runtime=nemo"
    cli.run("evaluate", write(CONFIGS["experts"]), job, "-o", tmp_path / "plan.json")
    done = cli.run("export --format megatron", tmp_path / "plan.json")
    assert f"--moe-token-dispatcher-type {dispatcher}" in done.stdout
    assert ("DeepEP needs NVLink" in done.stderr) == (device == "L40S")
