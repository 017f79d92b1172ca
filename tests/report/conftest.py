import pytest
from plans import CONFIG, JOB, PIPELINE, hostile_graph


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
