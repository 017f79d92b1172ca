import json

import pytest
from plans import PIPELINE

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


def test_recomputation_is_charged_to_the_operators_that_run_again(cli, evaluated):
    flags = "--cluster 1xH100 --batch 2 --seq 2048 --runtime ideal"
    found = cli.json("diff", evaluated("dp=1", flags), "recompute=full")
    assert [each["name"] for each in found["settings"]] == ["recomputation"]
    changed = [part for part in found["parts"] if part["changes"]]
    assert all(part["name"].startswith("model.layers.*.") for part in changed)
    [change] = changed[0]["changes"]
    assert (change["after"], change["count"]) == (change["before"] + ", recomputed", 8)
    added = found["after"]["compute_seconds"] - found["before"]["compute_seconds"]
    assert sum(map(growth, changed)) == pytest.approx(added, rel=0.05)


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
