"""`plan --framework megatron` and `torchtitan`, and the trainers' entries of any other plan."""

import json
import random

import pytest

import shardwright as sw

TRAINERS = ("megatron", "torchtitan")
LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "intermediate_size": 2048, "num_local_experts": 8}


def keys(layout):
    return dict(item.split("=") for item in layout.split(","))


def step(plan):
    return plan["cost"]["step_seconds"]


@pytest.fixture
def job(write):
    return f"{write(LLAMA)} --cluster 2x4xH100 --batch 32 --seq 4096"


@pytest.mark.parametrize("seed", range(12))
def test_a_searched_plan_replays_and_is_its_own_export(cli, write, tmp_path, seed):
    draw = random.Random(seed)
    trainer = TRAINERS[seed % 2]
    model = write(draw.choice([LLAMA, MIXTRAL, LLAMA | {"tie_word_embeddings": True}]))
    cluster = draw.choice(["4xH100", "2x4xH100", "3x2xA100-80GB", "4x1xH100"])
    job = f"{model} --cluster {cluster} --batch {draw.choice([16, 48])} --seq 8192"
    job += f" --memory {draw.choice([6, 9, 14, 60])}GiB"
    job += draw.choice(["", "", " --optimizer-state bf16"])
    tuned = draw.choice(["", "", "--runtime nemo"]) if trainer == "megatron" else ""
    saved = tmp_path / "plan.json"
    plan = cli.json("plan", job, "--framework", trainer, tuned, "-o", saved)
    assert plan["status"] == "STATUS_OPTIMAL"
    assert plan["trainer"] == plan["search"]["framework"] == trainer
    assert plan["runtime"]["name"] == ("nemo" if tuned else trainer)
    assert plan["search"]["lower_bound_seconds"] == step(plan)

    for replay in (("--layout", plan["layout"]), ("--plan", saved)):
        assert cli.json("evaluate", job, *replay)["cost"] == plan["cost"]
    export = cli.json("export", saved, "--format", trainer)
    assert keys(export["layout"]) == keys(plan["layout"])
    assert export["step_seconds"] == step(plan)
    assert not [each for each in export.get("warnings", []) if "predict" in each or "left" in each]


def test_any_other_plan_says_what_each_trainer_would_take(cli, job, tmp_path):
    saved = tmp_path / "plan.json"
    free = cli.json("plan", job, "--memory 12GiB -o", saved)
    assert [entry["name"] for entry in free["trainers"]] == list(TRAINERS)
    summary = cli.run("export", saved, "--format summary").stdout
    for entry in free["trainers"]:
        own = cli.json("plan", job, "--memory 12GiB --framework", entry["name"])
        assert (keys(entry["layout"]), entry["step_seconds"]) == (keys(own["layout"]), step(own))
        assert entry["peak_memory_bytes"] == own["cost"]["peak_memory_bytes"]
        assert entry["layout"] in summary
        export = cli.json("export", saved, "--format", entry["name"])
        assert (keys(export["layout"]), export["step_seconds"]) == (keys(own["layout"]), step(own))


def test_a_trainer_that_cannot_run_the_job_has_no_entry(cli, write):
    def names(config, flags=""):
        plan = cli.json("plan", write(config), "--cluster 2xH100 --batch 4 --seq 1024", flags)
        return [entry["name"] for entry in plan.get("trainers", [])]

    assert names(LLAMA, "--dtype fp8") == ["megatron"]
    assert names(LLAMA | {"model_type": "olmo2"}) == ["megatron"]
    assert names(LLAMA, "--lora 8") == []


@pytest.mark.parametrize("trainer", TRAINERS)
def test_what_is_fixed_holds_and_beats_no_free_search(cli, job, trainer):
    free = cli.json("plan", job, "--framework", trainer)
    hybrid = f"zero={1 if trainer == 'megatron' else 3},replicate=2"
    for fixed in ("tp=2", "pp=2,vpp=3", "cp=2", "recompute=full", "micro=1", hybrid):
        plan = cli.json("plan", job, "--framework", trainer, "--fix", fixed)
        assert keys(fixed).items() <= keys(plan["layout"]).items()
        assert step(plan) >= free["search"]["lower_bound_seconds"]


def test_megatrons_fsdp_is_taken_only_on_request(cli, job):
    job += " --framework megatron --memory 8GiB --fix pp=1,tp=1"
    assert keys(cli.json("plan", job)["layout"])["zero"] == "1"
    assert keys(cli.json("plan", job + ",zero=3")["layout"])["zero"] == "3"


def test_overlap_is_chosen_unless_it_is_given(cli, job):
    job += " --framework megatron --fix tp=2,zero=1"
    chosen = cli.json("plan", job)
    assert keys(chosen["layout"])["overlap"].startswith("tp+dp")
    for given in ("--no-overlap", "--settings overlap=none"):
        plan = cli.json("plan", job, given)
        assert keys(plan["layout"])["overlap"] == "none"
        assert step(plan) > step(chosen)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_it_offloads_if_nothing_else_fits_and_explains_what_more_memory_gains(
    cli, write, tmp_path, trainer
):
    saved = tmp_path / "plan.json"
    job = (
        f"{write(LLAMA)} --cluster 1xH100 --batch 4 --seq 2048 --memory 6GiB --framework {trainer}"
    )
    assert "optimizer" in keys(cli.json("plan", job, "-o", saved)["layout"])["offload"]
    assert cli.json("explain", saved)["limit"] == "LIMIT_MEMORY"
    assert cli.json("plan", job, "--fix offload=none", code=3)["status"] == "STATUS_INFEASIBLE"


def test_it_leaves_whole_nodes_idle_only_if_it_may(cli, write):
    job = f"{write(LLAMA)} --cluster 17x2xH100 --batch 64 --seq 4096 --framework megatron"
    plan = cli.json("plan", job)
    assert keys(plan["layout"])["devices"] == "32"
    assert "batch of 64 does not divide" in cli.error("plan", job, "--fix devices=all")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("megatron --runtime torchtitan", "give megatron or nemo"),
        ("torchtitan --fix runtime=nemo", "give torchtitan or automodel"),
        ("megatron --dtype fp8-rowwise", "--dtype fp8 or mxfp8"),
        ("torchtitan --dtype fp8", "--dtype bf16, mxfp8 or nvfp4"),
        ("torchtitan --optimizer sgd", "--optimizer adamw"),
        ("megatron --optimizer sgd --fix zero=1", "distributed optimizer has no SGD"),
        ("megatron --lora 8", "frozen weights"),
        ("megatron --inference", "only trains"),
        ("megatron --settings compile=1", "no torch.compile"),
        ("megatron --fix schedule=zbv", "only schedule=1f1b"),
        ("megatron --fix recompute=per-op", "name its modules"),
        ("megatron --fix recompute=layernorm", "skips norms that are fused"),
        ("megatron --runtime nemo --dtype fp8 --optimizer sgd", "only with Adam"),
        ("megatron --fix pp=2,vpp=1,overlap=pp", "only with vpp above 1"),
        ("torchtitan --fix tp=8", "4 key heads among 8 ranks"),
        ("torchtitan --fix zero=1", "has zero=3"),
        ("torchtitan --no-overlap --fix dp=8", "always has overlap=dp"),
        ("megatron --mesh 2x4", "give degrees in --fix"),
        ("megatorn", "use megatron, torchtitan, paddle"),
    ],
)
def test_what_a_trainer_lacks_is_refused_with_the_remedy(cli, job, flags, reason):
    assert reason in cli.error("plan", job, "--framework", flags)


def test_a_model_that_torchtitan_lacks_gets_a_layout_and_a_warning(cli, write):
    job = f"{write(LLAMA | {'model_type': 'olmo2'})} --cluster 2xH100 --batch 4 --seq 1024"
    assert "a recipe of your own" in str(
        cli.json("plan", job, "--framework torchtitan")["warnings"]
    )


def test_a_refusal_gives_the_reason_that_matters(cli, write):
    tied = write(LLAMA | {"tie_word_embeddings": True})
    job = f"{tied} --cluster 4xH100 --batch 32 --seq 1024 --framework torchtitan"
    assert "embeddings are tied" in cli.error("plan", job, "--fix schedule=zbv")


def test_a_plan_for_one_trainer_is_not_exported_for_the_other(cli, job, tmp_path):
    saved = tmp_path / "plan.json"
    cli.run("plan", job, "--framework torchtitan -o", saved)
    assert "plan with --framework megatron" in cli.error("export", saved, "--format megatron")


def test_mamba_layers_are_not_offloaded_whole(cli, write, tmp_path):
    saved = tmp_path / "plan.json"
    model = write({"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*"})
    job = f"{model} --cluster 2xH100 --batch 2 --seq 1024 --runtime megatron"
    assert "Mamba" in cli.error("plan", job, "--framework megatron --fix offload=activations")
    cli.run("evaluate", job, "--layout zero=1,offload=activations -o", saved)
    assert "--fine-grained-activation" in cli.run("export", saved, "--format megatron").stdout


def test_a_mixed_cluster_needs_one_kind_chosen(cli, write):
    job = f"{write(LLAMA)} --cluster 1x4xH100+1x4xA100-80GB --batch 16 --seq 2048"
    assert "--fix devices=4+0" in cli.error("plan", job, "--framework megatron")
    plan = cli.json("plan", job, "--framework megatron --fix devices=0+4")
    assert cli.json("evaluate", job, "--layout", plan["layout"])["cost"] == plan["cost"]


def test_series_and_python_search_for_a_trainer_too(cli, write, job):
    plan = cli.json("plan", job, "--framework megatron")
    points = cli.json("frontier", job, "--framework megatron --points 3")["points"]
    assert points[0]["cost"]["step_seconds"] == step(plan)
    assert points[-1]["cost"]["step_seconds"] > step(plan)
    last = cli.json("scaling", job, "--framework megatron")["points"][-1]
    assert last["cost"]["step_seconds"] == step(plan)
    own = sw.plan(write(LLAMA), cluster="2x4xH100", batch=32, seq=4096, framework="megatron")
    assert json.loads(own.export("json"))["layout"] == plan["layout"]


def test_a_search_without_time_still_has_a_plan_and_a_true_bound(cli):
    job = "examples/mixtral-8x7b.json --cluster 8x8xH100 --batch 256 --seq 4096"
    job += " --framework megatron"
    hurried = cli.json("plan", job, "--time-limit 0.001")
    assert hurried["status"] == "STATUS_FEASIBLE"
    assert hurried["search"]["lower_bound_seconds"] <= step(cli.json("plan", job)) <= step(hurried)
