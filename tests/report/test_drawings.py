import collections
import itertools
import json
import shutil
import subprocess

import pytest
from plans import HOSTILE, PIPELINE


@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        (PIPELINE, ""),
        (PIPELINE, "--no-overlap"),
        ("zero=3,micro=1", ""),
        ("pp=4,micro=2", "--inference"),
    ],
)
def test_a_trace_is_the_step_that_was_evaluated(cli, evaluated, layout, flags):
    path = evaluated(layout, flags)
    plan = json.loads(path.read_text())
    events = json.loads(cli.run("export", path, "--format trace").stdout)["traceEvents"]
    spans = [each for each in events if each["ph"] == "X"]
    end = max(each["ts"] + each["dur"] for each in spans)
    assert end == pytest.approx(plan["cost"]["step_seconds"] * 1e6, rel=1e-6)
    passes = int(plan["micro_batches"]) * len(plan.get("pipeline", {}).get("stages", [0]))
    names = collections.Counter(each["name"] for each in spans)
    assert (names["forward"], names["backward"]) == (passes, 0 if "inference" in flags else passes)
    threads = collections.defaultdict(list)
    for each in spans:
        threads[each["pid"], each["tid"]].append((each["ts"], each["ts"] + each["dur"]))
    for thread in threads.values():
        assert all(a[1] <= b[0] + 2e-3 for a, b in itertools.pairwise(sorted(thread)))
    peak = max(sum(each["args"].values()) for each in events if each["ph"] == "C")
    assert peak == pytest.approx(int(plan["cost"]["peak_memory_bytes"]), abs=6)


def test_dot_has_every_operator_and_marks_what_moves(cli, evaluated):
    path = evaluated()
    text = cli.run("export", path, "--format dot").stdout
    operators = json.loads(path.read_text())["operators"]
    assert all(f'label="{each["name"]}\\n' in text for each in operators)
    assert text.count(" -> ") == sum(len(each["inputs"]) for each in operators)
    assert text.count("subgraph cluster_") == 4
    assert "all-gather tp" in text


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_draws_names_as_they_are(cli, hostile_plan):
    text = cli.run("export", hostile_plan, "--format dot").stdout
    drawn = subprocess.run(
        ["dot", "-Tjson"], input=text, text=True, capture_output=True, check=True
    )
    nodes = json.loads(drawn.stdout)["objects"]
    assert HOSTILE in [step.get("text") for node in nodes for step in node["_ldraw_"]]
