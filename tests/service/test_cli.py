import json
import os
import pty
import re
import subprocess

import pytest

LLAMA = "examples/llama-3-8b.json --cluster 8x8xH100 --batch 64 --seq 8192"
GPT2 = "examples/gpt2.json --cluster 8xH100 --batch 8 --seq 256"


def test_the_readme_command(cli):
    summary = cli.run("plan", LLAMA).stdout
    for part in ["mesh", "step time", "lower bound", "fsdp_tp", "optimizer state"]:
        assert part in summary
    assert "model.layers.{0-31}.mlp.down_proj.weight" in summary
    assert len(summary.splitlines()) < 100


def test_a_plan_has_the_public_fields_and_is_the_same_on_any_threads(cli):
    plan = cli.json("plan", LLAMA, "--mesh 8x8 --memory 55GiB")
    assert plan == cli.json("plan", LLAMA, "--mesh 8x8 --memory 55GiB --threads 1")
    assert plan["format_version"] == 1
    assert plan["status"] in ("STATUS_FEASIBLE", "STATUS_OPTIMAL")
    assert [axis["size"] for axis in plan["mesh"]["axes"]] == ["8", "8"]
    cost = plan["cost"]
    assert int(cost["peak_memory_bytes"]) <= int(cost["memory_limit_bytes"]) == 55 * 2**30
    assert sum(map(int, cost["memory"].values())) == int(cost["peak_memory_bytes"])
    hidden = cost["compute_seconds"] + cost["communication_seconds"] - cost["step_seconds"]
    assert 0 < hidden < cost["communication_seconds"]
    assert cost["step_seconds"] == cost["compute_seconds"] + cost["exposed_communication_seconds"]
    assert sum(c["seconds"] for c in plan["collectives"]) == pytest.approx(
        cost["communication_seconds"]
    )
    search = plan["search"]
    assert search["objective_seconds"] == pytest.approx(cost["step_seconds"], rel=0.01)
    assert search["floor_seconds"] < search["lower_bound_seconds"] <= search["objective_seconds"]
    assert search["lower_bound_seconds"] > 0.995 * search["objective_seconds"]
    assert len(plan["parameters"]) == 291
    assert [b["name"] for b in plan["baselines"]] == [
        "data_parallel",
        "fsdp",
        "megatron",
        "fsdp_tp",
        "torchtitan",
        "best_conventional",
    ]
    assert plan["operators"][0]["fused"] == []


@pytest.mark.parametrize(
    "how",
    [
        "plan",
        "plan --inference --mesh 2x1x2x2",
        "plan --optimizer SGD --dtype f32",
        "evaluate --layout tp=2,zero=1",
        "evaluate --layout tp=2,zero=2",
        "evaluate --layout tp=4,sp=1,zero=3",
        "evaluate --layout pp=2,vpp=3,cp=2,micro=1,zero=2,recompute=selective,attention=plain",
        "plan --fix pp=4,micro_batches=8 --no-overlap",
        "plan --fix recompute=full,zero=2",
    ],
)
def test_a_saved_plan_evaluates_to_itself(cli, tmp_path, how):
    path = tmp_path / "plan.json"
    plan = cli.json(how, GPT2, "-o", path)
    assert json.loads(path.read_text())["cost"] == plan["cost"]
    assert list(tmp_path.iterdir()) == [path]
    again = cli.json("evaluate examples/gpt2.json --cluster 8xH100 --plan", path)
    for key in ["cost", "mesh", "parameters", "operators", "collectives", "blocks"]:
        assert again[key] == plan[key]


def test_a_tied_vocabulary_stands_once_and_splits_unevenly(cli):
    parameters = cli.json("evaluate", GPT2, "--layout tp=8")["parameters"]
    assert [p["local_shape"] for p in parameters if p["shape"][0] == "50257"] == [["6283", "768"]]


def test_evaluate_prices_what_does_not_fit_and_says_what_idles(cli):
    plan = cli.json("evaluate", LLAMA, "--layout dp=64")
    assert plan["status"] == "STATUS_INFEASIBLE"
    assert "only 8" in cli.json("evaluate", LLAMA, "--layout tp=16")["warnings"][-1]


def test_nothing_fits(cli, write):
    old = write("an earlier plan", "plan.json")
    error = cli.error("plan", LLAMA, "--mesh 8x8 --memory 1GiB -o", old, code=3)
    for part in ["least memory found is", "saved activations", "--optimizer sgd", "more devices"]:
        assert part in error
    assert old.read_text() == "an earlier plan"
    assert cli.json("plan", GPT2, "--memory 1MiB", code=3)["status"] == "STATUS_INFEASIBLE"


def test_ops_lists_each_frameworks_names(cli):
    aliases = {op["name"]: op["aliases"] for op in cli.json("ops")["ops"]}
    assert {"paddle:matmul_v2", "onnx:MatMul", "mindspore:MatMul", "aten:mm"} < {*aliases["matmul"]}


def test_strategies_lists_tensor_maps_and_costs(cli):
    listed = cli.json("strategies examples/mlp.json --cluster 2x4xH100 --op fc")["strategies"]
    assert len(listed) == 7**2
    [both] = [s for s in listed if s["outputs"][0]["tensor_map"] == ["x", "y"]]
    assert both["forward"]["flops"] == 2 * 32 * 1024 * 1024
    assert [s["seconds"] for s in listed] == sorted(s["seconds"] for s in listed)


def test_progress_shows_only_on_a_terminal(cli):
    assert cli.run("plan", GPT2, "--runtime ideal").stderr == ""
    ours, theirs = pty.openpty()
    cli.run("plan", GPT2, capture_output=False, stdout=subprocess.DEVNULL, stderr=theirs)
    assert re.search(rb"searched \d+ of \d+ meshes; best step", os.read(ours, 10_000))


def test_output_never_replaces_an_input_and_a_failed_write_loses_nothing(cli, write, example):
    model = write(example("mlp.json"))
    assert "overwrite an input" in cli.error("inspect", model, "-o", model)
    done = cli.run("inspect", model, "--json -o", model.parent / "absent" / "out.json", code=2)
    assert json.loads(done.stdout)["operator_count"] == 2


@pytest.mark.parametrize(
    "verb", ["plan", "evaluate", "frontier", "scaling", "inspect", "ops", "strategies", "serve"]
)
def test_help(cli, verb):
    assert verb in cli.run("--help").stdout
    assert f"shardwright {verb} " in cli.run(verb, "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan examples/mlp.json", "--cluster"),
        ("plan absent.json --cluster 8xH100", "absent.json: cannot read"),
        ("scheme", "The verbs are"),
        (f"plan {GPT2} --mesh 3x3", "9 devices, but the cluster has 8"),
        (f"plan {GPT2} --mesh 2x2x2x1x1x1", "limit is 1 to 5"),
        (f"plan {GPT2} --gap 2", "--gap is 2"),
        (f"plan {GPT2} --time-limit soon", "--time-limit is 'soon'"),
        (f"plan {GPT2} --memory lots", "--memory: 'lots'"),
        (f"plan {GPT2} --dtype i8", "--dtype is 'i8'"),
        (f"plan {GPT2} --dim depth=3", "no such dimension"),
        (f"plan {GPT2} --pin *.nothing=S(0)", "matches no parameter or operator"),
        (f"plan {GPT2} --pin *.bias=S(1)", "cannot hold"),
        (f"evaluate {GPT2}", "--plan FILE or --layout SPEC"),
        (f"evaluate {GPT2} --layout dp=2,tp=2", "dp=4 would work"),
        (f"evaluate {GPT2} --layout zero=4", "from 0 to 3"),
        (f"evaluate {GPT2} --layout xp=4", "unknown key 'xp'"),
        (f"strategies {GPT2} --op lm_haed", "did you mean 'lm_head'"),
        (f"plan {GPT2} --timeout 5", "need --server; --time-limit ends a local search"),
        ("ops --tls", "need --server"),
        ("operator relu --input 4 --cluster 2xH100 --runtime x", "error: unknown runtime 'x'"),
        ("serve --listen nowhere", "HOST:PORT"),
    ],
)
def test_bad_usage(cli, arguments, message):
    assert message in cli.error(arguments)
