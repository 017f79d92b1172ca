import json

import pytest
from plans import CONFIG, HOSTILE, JOB, PIPELINE, hostile_graph


@pytest.fixture
def config(write):
    return write(CONFIG, "config.json")


@pytest.fixture
def evaluated(cli, config, tmp_path):
    """Saves a conventional layout of the small job, and returns its path."""

    def evaluated(layout=PIPELINE, flags=""):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.plan.json"
        cli.run(
            "evaluate",
            config,
            JOB if "--cluster" not in flags else "",
            flags,
            "--layout",
            layout,
            "-o",
            path,
        )
        return path

    return evaluated


@pytest.fixture
def hostile_plan(cli, write, tmp_path):
    path = tmp_path / "hostile.plan.json"
    cli.run("evaluate", write(hostile_graph()), "--cluster 2xH100 --layout dp=2 -o", path)
    return path


@pytest.fixture
def comparison(cli, config, write):
    """Saved: the cheapest in time, one dearer, one late, and one too small with a hostile name."""
    small = {"device": {"name": "H100", "memory_gib": 2}, "levels": [{"size": 1}]}
    offers = ["2xH100", "4xH100@4", "2xA100-80GB@0.9", write(small, "small.json")]
    flags = "--batch 16 --seq 2048 --fix pp=1,offload=none --tokens 1T --price 2.5 --deadline 30d"
    result = cli.json("compare", config, flags, *(f"--cluster={each}" for each in offers))
    result["clusters"][1]["cluster"] = result["clusters"][3]["cluster"] = HOSTILE
    return write(json.dumps(result), "comparison.json")
