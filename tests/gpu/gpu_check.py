"""Runs the checks that need a GPU, and prints a table. See docs/gpu.md."""

import argparse
import json
import multiprocessing
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

import gpu_comparisons  # noqa: E402
import gpu_rehearsals  # noqa: E402
from gpu_rows import Row  # noqa: E402

# The slowest to compile start first.
CHECKS = gpu_rehearsals.CHECKS | gpu_comparisons.COMPILED | gpu_comparisons.EAGER
WORKERS = 4  # At once, for the checks that time nothing.
LONGEST_CHECK = 240  # Seconds.
LINE = "{0:<20} {1:<13} {2:<8} {4:>4}  {3}\n"


def _serve(pipe, checks, device):
    while True:
        name = pipe.recv()
        try:
            pipe.send((list(checks[name](torch.device(device))), True))
        except Exception as error:
            traceback.print_exc()
            text = f"{type(error).__name__}: {error}".splitlines()[0]
            pipe.send(([Row("runs", "FAILED", text[:100])], False))


class Worker:
    """A process for the checks, since an error in a kernel leaves CUDA unusable."""

    def __init__(self, checks, device):
        context = multiprocessing.get_context("fork" if device == "cpu" else "spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, checks, device))
        self._process.start()
        theirs.close()

    def run(self, name, seconds):
        """The check's rows, and whether this worker can go on."""
        self._pipe.send(name)
        if not self._pipe.poll(seconds):
            return [Row("runs", "FAILED", f"it did not end in {seconds:.0f} s")], False
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            return [Row("runs", "FAILED", "its process died")], False

    def stop(self):
        self._process.kill()
        self._process.join()


def run(checks, device, deadline, workers=1):
    """Prints each check's rows as they come, and returns all of them."""
    waiting, table = iter(checks), []

    def work():
        worker = None
        for name in waiting:
            start = time.monotonic()
            rows, sound = [Row("runs", "FAILED", "no time was left for it")], True
            if start < deadline:
                worker = worker or Worker(checks, device)
                rows, sound = worker.run(name, min(deadline - start, LONGEST_CHECK))
            if not sound:
                worker.stop()
                worker = None
            took = f"{time.monotonic() - start:.0f}"
            print("".join(LINE.format(name, *row, took) for row in rows), end="", flush=True)
            table.extend({"check": name, **row._asdict()} for row in rows)
        if worker:
            worker.stop()

    with ThreadPoolExecutor(workers) as pool:
        for each in [pool.submit(work) for _ in range(workers)]:
            each.result()
    return table


def main(arguments=None, checks=CHECKS, device="cuda:0"):
    parser = argparse.ArgumentParser(prog="./dev gpu-check [--bundle FOLDER]", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Only these, of: {', '.join(checks)}")
    parser.add_argument("--seconds", type=float, default=560, help="The limit for all of them")
    parser.add_argument("--output", type=Path, help="Also write the table here, as JSON")
    given = parser.parse_args(arguments)
    if unknown := [name for name in given.names if name not in checks]:
        parser.error(f"there is no check {unknown[0]!r}; there are {', '.join(checks)}")
    if device != "cpu":
        if not torch.cuda.is_available():
            print(f"gpu-check: PyTorch {torch.__version__} finds no GPU", file=sys.stderr)
            return 2
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    chosen = {name: checks[name] for name in given.names or checks}
    timed = {name: chosen.pop(name) for name in gpu_rehearsals.CHECKS if name in chosen}
    print(LINE.format("check", "of", "result", "measured", "s"), end="", flush=True)
    deadline = time.monotonic() + given.seconds
    table = run(timed, device, deadline)
    table += run(chosen, device, deadline, 1 if device == "cpu" else WORKERS)
    if given.output:
        given.output.write_text(json.dumps(table, indent=1) + "\n")
    failed = list(dict.fromkeys(row["check"] for row in table if row["result"] == "FAILED"))
    print(f"\nFailed: {', '.join(failed)}" if failed else "\nNone failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
