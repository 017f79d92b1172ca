"""Fixtures for the tests that drive the built binary, which ./dev puts on PATH."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


class Cli:
    """Runs `shardwright` in the checkout. Text arguments are split at spaces; paths are not."""

    def run(self, *arguments, code=0, **options):
        words = [w for a in arguments for w in (a.split() if isinstance(a, str) else [str(a)])]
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
def serve():
    """Starts a server and returns its address. It must stop cleanly on SIGTERM."""
    servers = []

    def serve(*flags):
        command = ["shardwright", "serve", "--listen", "127.0.0.1:0", *flags]
        servers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return servers[-1].stdout.readline().split()[-1]

    yield serve
    for server in servers:
        server.terminate()
        assert server.wait(timeout=30) == 0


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
