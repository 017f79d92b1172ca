"""Runs one command, and measures its time and its peak memory."""

import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = ROOT / "bazel-bin"
SHARDWRIGHT = BIN / "service/shardwright"


@dataclass
class Run:
    seconds: float
    megabytes: float
    output: str
    processor_seconds: float


def measure(*command: object) -> Run:
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status != 0:
            raise SystemExit(f"failed: {' '.join(map(str, command))}")
        output.seek(0)
        processor_seconds = usage.ru_utime + usage.ru_stime
        return Run(seconds, usage.ru_maxrss * 1024 / 1e6, output.read(), processor_seconds)
