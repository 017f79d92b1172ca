"""What a release offered and saved keeps working. Each folder here is one release's, and is never
edited. ./dev lint checks the protos against its protos.binpb."""

import json
from pathlib import Path

import checkpoints
import pytest
import torch.distributed.checkpoint as dcp
from public_names import public_names
from ranks import close, on_ranks
from torch.distributed.checkpoint.state_dict import set_state_dict

import shardwright as sw

RELEASES = sorted(each.parent for each in Path(__file__).parent.glob("*/names.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {(path, str(value))}  # A 64-bit number may be in quotes.
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return set().union(*(leaves(each, f"{path}/{key}") for key, each in items))


def test_its_names_are_still_offered(release):
    assert not set(json.loads((release / "names.json").read_text())) - set(public_names())


def test_its_plan_opens_whole(cli, release):
    path = release / "plan.json"
    assert not leaves(json.loads(path.read_text())) - leaves(sw.Plan.load(path).to_dict())
    assert "<h1>Plan for block on " in cli.run("report", path).stdout
    assert cli.json("explain", path)["limit"] != "LIMIT_UNSPECIFIED"
    assert cli.json("diff", path, "dp=4")["parts"]
    assert cli.json("export", path, "--format schedule")


def test_its_graph_and_cluster_still_take_its_plans_decisions(cli, release):
    saved = json.loads((release / "plan.json").read_text())
    files = release / "graph.json", "--cluster", release / "cluster.json"
    again = cli.json("evaluate", *files, "--plan", release / "plan.json")
    for key in ("mesh", "micro_batches", "blocks", "parameters", "outputs"):
        assert not leaves(saved[key]) - leaves(again[key]), key
    cluster = json.loads((release / "cluster.json").read_text())
    for key in ("device", "levels"):
        assert not leaves(cluster[key]) - leaves(again["cluster"][key]), key


@pytest.mark.parametrize("saved", checkpoints.LAYOUTS)
@pytest.mark.parametrize("resumed", checkpoints.LAYOUTS)
def test_its_checkpoints_resume_under_its_plans(release, saved, resumed):
    plan, later = sw.Plan.load(release / resumed / "plan.json"), range(checkpoints.SAVED_STEPS, 5)

    def on_rank():
        model = plan.apply(checkpoints.Regression())
        optimizer = checkpoints.optimizer_of(model)
        state = checkpoints.state_of(model, optimizer)
        dcp.load(state, checkpoint_id=release / saved)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        return checkpoints.train(model, optimizer, later)

    found, plain = on_ranks(2, on_rank), checkpoints.Regression()
    wanted = checkpoints.train(plain, checkpoints.optimizer_of(plain), range(later.stop))
    close(found, [wanted[later.start :]] * 2)
