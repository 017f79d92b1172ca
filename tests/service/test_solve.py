"""The verb `solve`, and the cost graphs that `plan` writes for it."""

import csv
import gzip
import json
import signal
import subprocess

import pytest

MLP = "plan examples/mlp.json --cluster 2x2xH100 --gap 0 --runtime ideal"


def cost_of(problem, assignment):
    """The cost of an assignment that must fit."""
    nodes, edges = problem["nodes"], problem["edges"]
    cost = sum(costs[s] for costs, s in zip(nodes["costs"], assignment, strict=True))
    for (u, v), costs in zip(edges["nodes"], edges["costs"], strict=True):
        cost += costs[assignment[u] * len(nodes["costs"][v]) + assignment[v]]
    changes = []
    for (begin, end), usages, s in zip(
        nodes["intervals"], nodes["usages"], assignment, strict=True
    ):
        changes += [(begin, usages[s]), (end, -usages[s])] if begin < end else []
    load = 0
    for _, change in sorted(changes):
        load += change
        assert load <= problem["usage_limit"]
    return cost


def test_the_last_line_is_the_contests(cli, tmp_path):
    done = cli.run("solve examples/problem.json -o", tmp_path / "answer.json")
    assert done.stdout.splitlines()[-1] == "[1, 2, 2]"
    assert "cost 65  bound 65" in done.stderr.splitlines()[-1]
    assert json.loads((tmp_path / "answer.json").read_text())["cost"] == "65"


def test_nothing_fits(cli, write, example):
    problem = example("problem.json")
    problem["problem"]["usage_limit"] = 49
    done = cli.run("solve", write(problem), code=3)
    assert done.stdout.splitlines()[-1] == "[]"
    assert "the peak is 50" in done.stderr
    assert cli.json("solve", write(problem), code=3)["status"] == "STATUS_INFEASIBLE"


@pytest.mark.parametrize("flags", ["--time-limit 0", "--time-limit 0.3", "--gap 0.3"])
def test_an_early_end_gives_a_valid_answer(cli, hard_problem, flags):
    result = cli.json("solve", hard_problem, flags)
    assert result["status"] == "STATUS_FEASIBLE"
    problem = json.loads(hard_problem.read_text())["problem"]
    assert (
        int(result["lower_bound"]) < int(result["cost"]) == cost_of(problem, result["assignment"])
    )


def test_a_budget_repeats_a_run(cli, hard_problem):
    runs = [cli.json("solve", hard_problem, "--work-budget 0.5 --seed 3") for _ in range(2)]
    first, second = ([r[key] for key in ("assignment", "lower_bound", "work")] for r in runs)
    assert first == second


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_returns_the_best_so_far(hard_problem, serve, remote, number):
    command = ["shardwright", "solve", hard_problem, "--json", "--time-limit", "500"]
    command += ["--server", serve()] if remote else []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        seen = [int(process.stderr.readline().split()[3]) for _ in range(4)]
        process.send_signal(number)
        result = json.loads(process.communicate(timeout=100)[0])
    assert process.returncode == 0
    assert int(result["cost"]) <= min(seen)
    assert result["warnings"] == ["the search was interrupted; this is the best answer so far"]


def test_remote_equals_local(cli, serve, write):
    address = serve()
    local, remote = (
        cli.run("solve examples/problem.json", flags).stdout.splitlines()
        for flags in ("", f"--server {address}")
    )
    assert [line for line in local if line not in remote] in ([], [local[-2]])  # The time.
    bad = write({"problem": {"nodes": {"costs": [[0.5]]}}})
    assert cli.error("solve", bad, "--server", address) == cli.error("solve", bad)


@pytest.mark.parametrize("flag", ["--gap 1", "--work-budget x", "--threads 0", "--time-limit -1"])
def test_bad_flags(cli, flag):
    assert flag.split()[0] in cli.error("solve examples/problem.json", flag)


def test_outputs_never_replace_inputs(cli, write, example):
    path = write(example("problem.json"))
    assert "would overwrite" in cli.error("solve", path, "-o", path)
    assert "would overwrite" in cli.error("plan", path, "--cluster 2xH100 --cost-graph", path)
    assert "the same file" in cli.error(MLP, "-o", path, "--cost-graph", path)


@pytest.mark.parametrize("tight", [False, True])
def test_a_plans_cost_graph_has_the_plans_optimum(cli, tmp_path, tight):
    roomy = cli.json(MLP)["cost"]
    memory = int(roomy["peak_memory_bytes"]) - 1 if tight else "10GiB"
    plan = cli.json(MLP, f"--memory {memory} --cost-graph", tmp_path / "graph.json")
    assert (plan["cost"]["step_seconds"] > roomy["step_seconds"]) == tight
    result = cli.json("solve", tmp_path / "graph.json")
    assert result["status"] == "STATUS_OPTIMAL"
    problem = json.loads((tmp_path / "graph.json").read_text())["problem"]
    picoseconds = cost_of(problem, result["assignment"])
    assert picoseconds == pytest.approx(plan["cost"]["step_seconds"] * 1e12, abs=20)


def test_a_cost_graph_is_gzipped_by_its_name_and_travels(cli, serve, tmp_path):
    cli.run(MLP, "--cost-graph", tmp_path / "local.json")
    cli.run(MLP, "--cost-graph", tmp_path / "remote.json.gz", "--server", serve())
    unzipped = gzip.decompress((tmp_path / "remote.json.gz").read_bytes())
    assert unzipped == (tmp_path / "local.json").read_bytes()


def test_a_cost_graph_that_cannot_be_written_loses_no_plan(cli):
    done = cli.run(MLP, "--json --cost-graph /dev/full", code=2)
    assert json.loads(done.stdout)["status"] == "STATUS_FEASIBLE"
    assert "cannot write" in done.stderr


@pytest.mark.parametrize("name", "BGP")
def test_contest_problems_end_at_their_proved_optima(cli, data, name):
    with (data / "iopddl/reference.csv").open() as file:
        optimum = next(r for r in csv.DictReader(file) if r["instance"] == name)["best_published"]
    path = data / f"iopddl/asplos-2025-iopddl-{name}.json.gz"
    result = cli.json("solve", path, "--time-limit 500")
    assert (result["status"], result["cost"]) == ("STATUS_OPTIMAL", optimum)
    problem = json.loads(gzip.decompress(path.read_bytes()))["problem"]
    assert cost_of(problem, result["assignment"]) == int(optimum)
