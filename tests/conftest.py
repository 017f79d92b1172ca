"""Fixtures for the tests that drive the built binary, which ./dev puts on PATH."""

import contextlib
import gc
import itertools
import json
import os
import random
import subprocess
from pathlib import Path

import pytest
from checkout import ROOT, words_of
from mock_hub import MockHub
from served import Server

# Neither a mistyped path nor transformers may reach the hub. Its own tests undo this.
os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_collection_finish():
    """PyTorch's modules are millions of objects, which each forked rank would copy to collect."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


class Cli:
    """Runs `shardwright` in the checkout."""

    def run(self, *arguments, code=0, **options):
        words = words_of(arguments)
        options.setdefault("capture_output", True)
        done = subprocess.run(["shardwright", *words], cwd=ROOT, text=True, timeout=600, **options)
        assert done.returncode == code, done.stderr
        return done

    def json(self, *arguments, code=0):
        result = json.loads(self.run(*arguments, "--json", code=code).stdout)
        result.get("search", {}).pop("wall_seconds", None)
        return result

    def error(self, *arguments, code=2):
        done = self.run(*arguments, code=code)
        assert done.stdout == ""
        return done.stderr


@pytest.fixture
def cli():
    return Cli()


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text or JSON to a new file, and returns its path."""

    def write(content, name="model.json"):
        if not isinstance(content, bytes | str):
            content = json.dumps(content, indent=1)
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def example():
    return lambda name: json.loads((ROOT / "examples" / name).read_text())


@pytest.fixture
def data():
    if "SHARDWRIGHT_DATA" not in os.environ:
        pytest.skip("SHARDWRIGHT_DATA is not set")
    return Path(os.environ["SHARDWRIGHT_DATA"])


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A MockHub in place of the real one, with an empty cache and none of this user's settings."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(
            ("HF_", "HUGGING", "TRANSFORMERS_", "XDG_CACHE")
        ):
            monkeypatch.delenv(name)
    with MockHub() as mock:
        monkeypatch.setenv("HF_ENDPOINT", mock.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        yield mock


@pytest.fixture
def start_server(tmp_path_factory):
    """Starts a Server. Unless the test has waited for its end, it must stop cleanly on SIGTERM."""
    servers = []

    def start(*flags, **options):
        log = tmp_path_factory.mktemp("server") / "log"
        servers.append(Server(log, *words_of(flags), **options))
        return servers[-1]

    yield start
    stopped = [(each.process.returncode is not None, each.stop(), each) for each in servers]
    for seen_to_end, status, server in stopped:
        print(server.log.read_text(errors="replace")[-4000:])  # Shown if the test failed.
        assert seen_to_end or status == 0


@pytest.fixture
def serve(start_server):
    """Starts a server and returns its address."""
    return lambda *flags: start_server(*flags).address


@pytest.fixture
def connect():
    """Opens a BareClient, until the test ends."""
    from bare_client import BareClient

    with contextlib.ExitStack() as clients:
        yield lambda *arguments: clients.enter_context(BareClient(*arguments))


@pytest.fixture
def occupy(connect, hard_problem):
    """Starts a search that lasts until it is cancelled, and returns its stream once it runs."""
    from bare_client import message

    seeds = itertools.count()

    def occupy(server):
        options = {"time_limit_seconds": 600, "threads": 1, "seed": next(seeds)}
        request = message("SolveRequest")(problem=hard_problem.read_bytes(), options=options)
        stream = connect(server.address).start("Solve", request, timeout=600)
        next(stream)
        return stream

    return occupy


@pytest.fixture
def hard_problem(write):
    """A random IOPDDL problem whose optimum is far out of reach of a proof."""
    draw = random.Random(0)
    count, size = 300, 6

    def lists(number, length):
        return [[draw.randrange(1000) for _ in range(length)] for _ in range(number)]

    ends = [[n, (n + step) % count] for n in range(count) for step in (1, 17, 90)]
    nodes = {
        "costs": lists(count, size),
        "usages": lists(count, size),
        "intervals": [[0, 1]] * count,
    }
    edges = {"nodes": ends, "costs": lists(len(ends), size * size)}
    return write({"problem": {"nodes": nodes, "edges": edges, "usage_limit": 350 * count}})
