"""Chains of alternating matmuls and softmaxes: how planning grows, and how soon it stops."""

import argparse
import json
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measure import SHARDWRIGHT, measure

ROWS, WIDTH = 512, 256
SIZES = (1_000, 10_000, 100_000)
TIME_LIMIT = 5
# A kind of chain, and its cluster.
JOBS = (
    ("own", "8xH100"),
    ("own", "8x8xH100"),
    ("shared", "8xH100"),
    ("irregular", "8xH100"),
)


def write_chain(path: Path, operators: int, kind: str) -> None:
    """Each matmul has its `own` weight, or a `shared` one; `irregular` ones differ in width."""
    layers = operators // 2

    def width(i: int) -> int:
        return WIDTH + (i * i % 1009 if kind == "irregular" else 0)

    def weight(i: int) -> str:
        return "w0" if kind == "shared" else f"w{i}"

    def parameters() -> Iterator[dict[str, Any]]:
        for i in range(1 if kind == "shared" else layers):
            yield {"name": weight(i), "shape": [width(i), width(i + 1)]}

    def ops() -> Iterator[dict[str, Any]]:
        for i in range(layers):
            yield {"type": "matmul", "inputs": [f"x{i}", weight(i)], "outputs": [f"h{i}"]}
            yield {"type": "softmax", "inputs": [f"h{i}"], "outputs": [f"x{i + 1}"]}

    # Piece by piece, since a child's peak memory is never below this process's.
    with path.open("w") as file:
        file.write(f'{{"inputs": [{{"name": "x0", "shape": [{ROWS}, {WIDTH}]}}]')
        for key, entries in (("parameters", parameters()), ("ops", ops())):
            file.write(f', "{key}": [')
            file.writelines("," * bool(i) + json.dumps(entry) for i, entry in enumerate(entries))
            file.write("]")
        file.write(f', "outputs": ["x{layers}"]}}')


def _seconds_to_stop(*command: Any) -> float:
    """From a Ctrl-C, a moment after the first plan."""
    with subprocess.Popen(
        [*map(str, command), "--progress"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        assert process.stderr is not None
        process.stderr.readline()
        time.sleep(0.3)
        start = time.perf_counter()
        process.send_signal(signal.SIGINT)
        process.communicate()
        if process.returncode != 0:
            raise SystemExit(f"no plan after Ctrl-C: {' '.join(map(str, command))}")
        return time.perf_counter() - start


def deep_chain(_: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chain.json")
        for kind, cluster in JOBS:
            for operators in SIZES:
                write_chain(path, operators, kind)
                command = [SHARDWRIGHT, "plan", path, "--cluster", cluster]
                whole = measure(*command, "--time-limit", 3600)
                limited = measure(*command, "--time-limit", TIME_LIMIT)
                print(
                    f"{operators:,} operators, {kind} weights, on {cluster}:",
                    f"{whole.processor_seconds:.1f} s of processor time, {whole.megabytes:.0f} MB;",
                    f"{limited.seconds:.1f} s with --time-limit {TIME_LIMIT};",
                    f"{_seconds_to_stop(*command):.2f} s from Ctrl-C",
                )
