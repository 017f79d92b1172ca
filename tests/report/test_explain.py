import json
import shlex

import pytest
from plans import JOB

import shardwright as sw

MLP = "examples/mlp.json --cluster 2x2xH100"


def layout_of(plan, name):
    parameters = {each["name"]: each for each in plan["parameters"]}
    results = {each["name"]: each["outputs"][0] for each in plan["operators"]}
    return (results | parameters)[name]["layout"]


@pytest.mark.parametrize("name", ["w", "fc"])
def test_each_figure_is_that_of_a_real_search_and_none_is_better(cli, tmp_path, name):
    job = f"{MLP} --mesh 2x2 --gap 0"
    plan = cli.json("plan", job, "-o", tmp_path / "plan.json")
    chosen, *others = cli.json("explain", tmp_path / "plan.json", "--op", name)["alternatives"]
    assert (chosen["layout"], chosen["cost"]) == (layout_of(plan, name), plan["cost"])
    assert len({each["layout"] for each in [chosen, *others]}) == 4
    for each in others:
        pinned = cli.json("plan", job, f"--pin {name}={each['layout']}")
        assert pinned["cost"] == each["cost"]
    every = []
    placements = ["I", "S(0)", "S(1)"] + ["P"] * (name == "fc")
    for layout in (f"{a},{b}" for a in placements for b in placements):
        if layout != chosen["layout"].replace("R", "I"):
            every.append(cli.json("plan", job, f"--pin {name}={layout}")["cost"]["step_seconds"])
    assert [each["cost"]["step_seconds"] for each in others] == pytest.approx(sorted(every)[:3])


def test_the_printed_flags_repeat_a_search_of_a_pipeline(cli, config, tmp_path):
    path, glob = tmp_path / "plan.json", "*.down_proj.weight"
    cli.run(
        "plan",
        config,
        JOB,
        "--fix pp=2,micro_batches=4 --mesh 4 --pin lm_head.weight=S(0) -o",
        path,
    )
    summary = cli.run("explain", path, "--op", glob, "--alternatives 1 -o", tmp_path / "out").stdout
    [_, other] = json.loads((tmp_path / "out").read_text())["alternatives"]
    flags = shlex.split(summary.splitlines()[-1])
    assert flags == other["flags"]
    assert "lm_head.weight=S(0)" in flags
    assert cli.json("plan", config, JOB, *flags)["cost"] == other["cost"]


@pytest.mark.parametrize(
    ("layout", "flags", "limit", "link"),
    [
        ("dp=1", "--cluster 1xH100 --batch 16 --seq 4096 --runtime ideal", "COMPUTE", ""),
        ("dp=2", "--cluster 2x1xH100 --batch 16 --seq 2048 --nic-gbps 1", "LINK", "network"),
        ("pp=2,micro=8", "--cluster 2xH100 --batch 16 --seq 4096", "BUBBLES", ""),
        ("dp=1", "--cluster 1xH100 --batch 16 --seq 2048 --memory 4GiB", "MEMORY", ""),
        ("dp=1", "--cluster 1xH100 --batch 1 --seq 16", "HOST", ""),
    ],
)
def test_the_limit_is_named(cli, evaluated, layout, flags, limit, link):
    found = cli.json("explain", evaluated(layout, flags))
    assert (found["limit"], found["link"]) == (f"LIMIT_{limit}", link)
    times = [each["step_seconds"] for each in found["remedies"]]
    assert times == sorted(times)
    assert f"LIMIT_{limit}" in [each["limit"] for each in found["remedies"]]


def test_a_remedys_figure_is_what_the_change_gives(cli, config, write):
    job = "--batch 16 --seq 2048 --layout dp=2"
    levels = [
        {"size": 1},
        {"size": 2, "gigabytes_per_second": 1, "latency_microseconds": 8, "start_microseconds": 4},
    ]
    cluster = {"device": {"name": "H100"}, "levels": levels}
    slow = write(cli.json("evaluate", config, job, "--cluster", write(cluster, "c.json")))
    levels[1] |= {"gigabytes_per_second": 2, "latency_microseconds": 4, "start_microseconds": 2}
    fast = cli.json("evaluate", config, job, "--cluster", write(cluster, "c.json"))
    [remedy] = [r for r in cli.json("explain", slow)["remedies"] if r["limit"] == "LIMIT_LINK"]
    assert remedy["step_seconds"] == pytest.approx(fast["cost"]["step_seconds"])


def test_what_a_search_gains_is_not_put_down_to_memory_or_to_a_layout(cli, config, evaluated):
    path = evaluated(
        "tp=4,micro=1,runtime=megatron,attention=plain", "--cluster 4xH100 --batch 2 --seq 128"
    )
    assert [r["limit"] for r in cli.json("explain", path)["remedies"] if r["searched"]] == [
        "LIMIT_UNSPECIFIED"
    ]
    found = cli.json("explain", path, "--op lm_head.weight --alternatives 1")
    assert found["alternatives"][0]["cost"]["step_seconds"] < found["cost"]["step_seconds"]
    for each in found["alternatives"]:
        again = cli.json("plan", config, "--cluster 4xH100 --batch 2 --seq 128", *each["flags"])
        assert again["cost"]["step_seconds"] == pytest.approx(each["cost"]["step_seconds"])
        assert again["plain_attention"]


def test_a_name_with_brackets_is_not_also_a_glob(cli, write):
    graph = {
        "inputs": [{"name": "x", "shape": [4096, 64]}],
        "parameters": [{"name": name, "shape": [64, 64]} for name in ("w0", "w[0]")],
        "ops": [
            {"type": "matmul", "inputs": ["x", "w0"], "outputs": ["h"]},
            {"type": "matmul", "inputs": ["h", "w[0]"], "outputs": ["y"]},
        ],
        "outputs": ["y"],
    }
    plan = cli.json("plan", write(graph), "--cluster 2xH100 --pin w[0]=S(1) --pin w0=I")
    assert layout_of(plan, "w[0]") == "S(1)"
    assert cli.json("explain", write(plan), "--op w[0]")["alternatives"][0]["layout"] == "S(1)"


def test_an_unknown_name_gets_a_suggestion(cli, evaluated):
    assert "did you mean 'lm_head.weight'" in cli.error(
        "explain", evaluated(), "--op lm_head.wieght"
    )


def test_python_has_the_fields_and_prints_the_summary(serve):
    plan = sw.plan("examples/mlp.json", cluster="2xH100")
    assert str(plan.explain()).startswith("This job is limited by ")
    assert str(plan.explain(server=serve())) == str(plan.explain())
    assert len(plan.explain("w", alternatives=1)["alternatives"]) == 2
    with pytest.raises(sw.BadInputError, match="matches no parameter"):
        plan.explain("nothing")


def test_a_plan_that_is_evaluated_differently_now_keeps_its_pins(cli, write):
    plan = cli.json("plan", MLP, "--mesh 4 --pin act=S(0)")
    plan["cost"]["step_seconds"] *= 2
    others = cli.json("explain", write(plan), "--op w")["alternatives"][1:]
    assert others
    assert all("act=S(0)" in each["flags"] for each in others)


def test_python_raises_the_warnings_that_its_result_cannot_hold():
    fields = sw.plan("examples/mlp.json", cluster="2xH100").to_dict()
    fields["cost"]["step_seconds"] *= 2
    edited = sw.Plan.from_dict(fields)
    for show in (edited.report, lambda: edited.export("dot")):
        with pytest.warns(UserWarning, match="this release estimates it at"):
            show()


def test_python_gets_the_same_from_a_server(serve):
    plan, server = sw.plan("examples/mlp.json", cluster="2xH100"), serve()
    assert plan.report(server=server) == plan.report()
    assert plan.diff("tp=2", server=server) == plan.diff("tp=2")
    assert sw.inspect("examples/mlp.json", server=server) == sw.inspect("examples/mlp.json")
