"""Offload, buckets and prefetch as decisions of a plan, through the command line."""

import html
import json

import pytest

import shardwright as sw

LAYERS = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "vocab_size": 1024,
}


@pytest.fixture
def job(write):
    """Its state takes 4.1 GiB, and its gradients 0.5 GiB of that."""
    return f"{write(LAYERS)} --batch 4 --seq 2048 --memory 3GiB"


def test_a_job_that_fits_only_with_offload_gets_a_plan_that_replays(cli, job, tmp_path):
    saved = tmp_path / "plan.json"
    plan = cli.json("plan", job, "--cluster 1xH100 -o", saved)
    moved = [block["offloaded_optimizer"] for block in plan["blocks"] if block["layer"]]
    assert any(moved)
    assert not all(moved)
    assert "Plan.apply" not in str(plan["warnings"])
    again = cli.json("evaluate", job, "--cluster 1xH100 --plan", saved)
    assert (again["cost"], again["blocks"]) == (plan["cost"], plan["blocks"])
    for verb, more in (
        ("export", "--format summary"),
        ("export", "--format trace"),
        ("export", "--format paddle"),
        ("export", "--format megatron"),
        ("report", ""),
        ("diff", "micro=1"),
        ("explain", "--time-limit 2"),
    ):
        said = cli.run(verb, saved, more)
        assert "the optimizer state of " in html.unescape(said.stdout + said.stderr), (verb, more)
    without = cli.json("evaluate", job, "--cluster 1xH100 --settings offload=none --plan", saved)
    assert int(without["cost"]["host_memory_bytes"]) == 0


@pytest.mark.parametrize(
    "off", ["--fix offload=none", "--settings offload=none", "--framework onnx"]
)
def test_without_offload_it_is_proved_that_nothing_fits(cli, job, off):
    assert cli.json("plan", job, "--cluster 1xH100", off, code=3)["status"] == "STATUS_INFEASIBLE"


def test_the_hosts_memory_is_a_limit(cli, job, write):
    small = write(
        {"device": {"name": "H100", "host_memory_gib": 0.5}, "levels": [{"size": 1}]}, "c.json"
    )
    assert cli.json("plan", job, "--cluster", small, code=3)["status"] == "STATUS_INFEASIBLE"
    said = cli.run("plan", job, "--fix offload=optimizer --cluster", small, code=3).stderr
    assert "512.00 MiB of its host's memory" in said
    own = cli.json("evaluate", job, "--layout micro=1,offload=optimizer --cluster", small)
    assert own["status"] == "STATUS_INFEASIBLE"
    assert int(own["cost"]["peak_memory_bytes"]) < int(own["cost"]["memory_limit_bytes"])
    assert not sw.Plan.load(write(own, "own.json")).fits


def test_an_export_and_a_series_say_what_is_offloaded(cli, job, write):
    job = job.replace("3GiB", "3.5GiB") + " --cluster 1xH100"
    done = cli.run("export --format megatron", write(cli.json("plan", job), "plan.json"))
    assert "--optimizer-cpu-offload" in done.stdout
    assert "this layout has offload=optimizer" in done.stderr
    assert "offload to the host" in cli.run("scaling", job).stderr


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan["blocks"][1].update(offloaded_activations=1.5), "from 0 to 1"),
        (lambda plan: plan["blocks"][1].update(offloaded_activations=-0.5), "from 0 to 1"),
        (lambda plan: plan.update(prefetch=9), "from 0 to 4"),
        (lambda plan: plan.update(bucket_bytes=-1), "negative"),
    ],
)
def test_an_edited_plan_is_checked(cli, job, write, edit, message):
    plan = cli.json("evaluate", job, "--cluster 1xH100 --layout micro=1")
    edit(plan)
    assert message in cli.error("evaluate", job, "--cluster 1xH100 --plan", write(plan, "p.json"))


@pytest.mark.parametrize("key", ["bucket=25", "bucket=large", "prefetch=5", "prefetch=-1"])
def test_a_bad_size_or_depth_is_refused(cli, job, key):
    assert f"{key.split('=')[0]} is " in cli.error(
        "evaluate", job, "--cluster 1xH100 --layout", key
    )


def test_fixed_buckets_and_prefetch_are_saved_and_exported(cli, job, tmp_path):
    saved = tmp_path / "plan.json"
    layout = "--layout zero=1,bucket=64MiB,prefetch=2,runtime=nemo"
    plan = cli.json("evaluate", job, "--cluster 4xH100", layout, "-o", saved)
    assert (int(plan["bucket_bytes"]), plan["prefetch"]) == (64 << 20, 2)
    assert "bucket=64MiB,prefetch=2" in cli.run("export", saved, "--format summary").stdout
    script = cli.run("export", saved, "--format megatron").stdout
    assert f"--ddp-bucket-size {32 << 20}" in script  # Elements of bf16.
    assert "prefetch=2 is left out" in script


def test_a_chosen_bucket_replays(cli, write, tmp_path):
    job = f"{write(LAYERS)} --cluster 32x8xH100 --batch 256 --seq 4096 --runtime nanotron"
    saved, fixed = tmp_path / "plan.json", "--fix pp=1,tp=1,cp=1,micro=1"
    plan = cli.json("plan", job, fixed, "--mesh 256 -o", saved)
    assert int(plan["bucket_bytes"]) == 100 << 20
    assert cli.json("evaluate", job, "--plan", saved)["cost"] == plan["cost"]
    own = cli.json("plan", job, fixed + ",bucket=25MiB --mesh 256")
    assert "bucket_bytes" not in json.dumps(own)
    assert own["cost"]["step_seconds"] > plan["cost"]["step_seconds"]
