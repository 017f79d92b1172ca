import json

import pytest
from plans import JOB, PIPELINE
from trainer_files import EXPERTS

import shardwright as sw


def growth(part):
    return part["after_seconds"] - part["before_seconds"]


@pytest.mark.parametrize(
    "other", ["zero=3", "tp=4,cp=2,recompute=selective", "pp=4,micro=2,runtime=megatron"]
)
def test_the_parts_add_up_to_each_step(cli, evaluated, other):
    first, second = evaluated(), evaluated(other)
    found = cli.json("diff", first, second)
    for side, path in (("before", first), ("after", second)):
        step = json.loads(path.read_text())["cost"]["step_seconds"]
        assert found[side]["step_seconds"] == pytest.approx(step)
        assert sum(part[f"{side}_seconds"] for part in found["parts"]) == pytest.approx(step)
    sizes = [abs(growth(part)) for part in found["parts"]]
    assert sizes == sorted(sizes, reverse=True)
    # A layout stands for its plan, on either side.
    assert cli.json("diff", first, other)["after"]["step_seconds"] == pytest.approx(step)
    assert cli.json("diff", first, "--layout", other) == cli.json("diff", first, other)
    assert cli.json("diff", other, first)["before"]["step_seconds"] == pytest.approx(step)


def grown(found):
    return {part["name"]: growth(part) for part in found["parts"] if growth(part)}


def test_recomputation_is_a_part_of_its_own(cli, evaluated):
    flags = "--cluster 1xH100 --batch 2 --seq 2048 --runtime ideal"
    found = cli.json("diff", evaluated("dp=1", flags), "recompute=full")
    assert [each["name"] for each in found["settings"]] == ["recomputation"]
    added = found["after"]["compute_seconds"] - found["before"]["compute_seconds"]
    assert grown(found)["(recomputation)"] == pytest.approx(added, rel=0.05)
    assert all(name.startswith("(") for name in grown(found))


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("ep=8", "(expert dispatch and combine)"),
        ("tp=2,sp=1,ep=8,etp=1", "(expert dispatch and combine)"),
        ("tp=2", "(tensor-parallel sums and gathers)"),
        ("cp=2,cp_mode=ulysses", "(context-parallel exchange)"),
        ("cp=2,runtime=fsdp", "(context-parallel exchange)"),
        ("zero=3", "(weight gathers)"),
        ("dp=8", "(gradient sums)"),
        ("pp=2,micro=1", "(pipeline sends)"),
    ],
)
def test_a_collective_belongs_to_its_cause(cli, write, tmp_path, layout, cause):
    path = tmp_path / "plan.json"
    cli.run("evaluate", write(EXPERTS), JOB, "--no-overlap --layout dp=8 -o", path)
    parts = {part["name"]: part for part in cli.json("diff", path, layout)["parts"]}
    assert parts[cause]["after_seconds"] > 0
    assert (parts[cause]["before_seconds"] > 0) == (layout == "dp=8")
    if layout == "ep=8":  # Each rank normalises the same rows as before.
        assert all(growth(part) == 0 for name, part in parts.items() if "norm" in name)
        assert "(tensor-parallel sums and gathers)" not in parts


@pytest.fixture
def current(cli, config, write, tmp_path):
    """Evaluates a trainer's file."""

    def current(text, flags=""):
        path = tmp_path / "current.json"
        cli.run("evaluate", config, JOB, flags, "--from", write(text, "job"), "-o", path)
        return path

    return current


SCRIPT = (
    "torchrun a.py --bf16 --micro-batch-size 1 --tensor-model-parallel-size 4 --sequence-parallel "
    "--tp-comm-overlap --recompute-granularity full"
)


def test_edits_are_in_the_trainers_words_and_their_gains_add_up(cli, current):
    path = current(SCRIPT)
    found = cli.json("diff", path, "micro=2,zero=1,overlap=dp")
    edits = {each["after"].split(",")[0]: each for each in found["edits"]}
    assert found["trainer"] == "megatron"
    assert set(edits) == {"tp=1", "micro=2", "zero=1", "recompute=none", "overlap=dp"}
    together = {"--tensor-model-parallel-size 4", "--sequence-parallel", "--tp-comm-overlap"}
    assert together <= set(edits["tp=1"]["remove"])
    assert "--use-distributed-optimizer" in edits["zero=1"]["add"]
    step = found["before"]["step_seconds"]
    for each in found["edits"]:
        step -= each["gain_seconds"]
        assert (each["step_seconds"], each["fits"]) == (pytest.approx(step), True)
    assert step == pytest.approx(found["after"]["step_seconds"])
    assert "add     --micro-batch-size 2" in cli.run("diff", path, "micro=2").stdout


def test_an_edit_waits_for_the_one_that_makes_it_fit(cli, current, evaluated):
    zero = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}}
    flags = "--layout recompute=full"
    limit = json.loads(current(zero, flags).read_text())["cost"]["peak_memory_bytes"]
    path = current(zero, f"{flags} --memory {limit}")
    found = cli.json("diff", path, "micro=1,zero=1,overlap=none")
    assert found["edits"][0]["fits"]
    assert found["edits"][0]["after"] != "recompute=none"
    assert any("zero_optimization.stage: 1" in each["add"] for each in found["edits"])


def test_a_plan_for_no_trainer_gives_its_best_layout_for_that(cli, config, current, tmp_path):
    path = tmp_path / "better.json"
    cli.run("plan", config, JOB, "--fix pp=1,cp=1 --time-limit 5 -o", path)
    [best] = [
        each for each in json.loads(path.read_text())["trainers"] if each["name"] == "megatron"
    ]
    found = cli.json("diff", current(SCRIPT), path)
    assert found["edits"][-1]["step_seconds"] == pytest.approx(best["step_seconds"])
    assert "was not searched for megatron" in found["warnings"][0]
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    found = cli.json("diff", current({"bf16": {"enabled": True}, "zero_optimization": zero}), path)
    assert "offload=none" in [each["after"] for each in found["edits"]]
    assert found["edits"][-1]["fits"]


def test_a_plan_equals_itself(cli, evaluated):
    path = evaluated()
    assert "The plans are the same." in cli.run("diff", path, path).stdout
    assert "The plans are the same." in cli.run("diff", path, PIPELINE).stdout


def test_plans_of_different_graphs_are_compared_with_a_warning(cli, evaluated, hostile_plan):
    assert "different graphs" in cli.run("diff", evaluated(), hostile_plan).stderr


def test_bad_sides_are_named(cli, evaluated):
    assert "a plan and a layout" in cli.error("diff dp=8 tp=8")
    assert "a plan and a layout" in cli.error("diff", evaluated())
    assert "layout 'tp=3'" in cli.error("diff", evaluated(), "tp=3")
    assert "absent.json: " in cli.error("diff", evaluated(), "absent.json")


def test_python_takes_a_plan_or_a_layout(evaluated):
    plan, other = sw.Plan.load(evaluated()), sw.Plan.load(evaluated("zero=3"))
    assert plan.diff(other)["settings"] == plan.diff({"zero": 3})["settings"]
    assert plan.diff(evaluated("zero=3")) == plan.diff(other)
    assert plan.fits
    assert not sw.Plan.load(evaluated(flags="--memory 1MiB")).fits
    assert "What each change costs" in str(plan.diff("zero=3"))
