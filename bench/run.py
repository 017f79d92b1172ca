"""Runs the benchmarks whose results stand in docs/benchmarks.md and docs/accuracy.md."""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accuracy import kernels, steps
from contest import chain, contest, contest_highs
from deep_chain import deep_chain
from families import families
from fit_profiles import fit
from gaps import gaps
from measure import BIN, ROOT, SHARDWRIGHT, Run, measure
from monotone import monotone
from report_page import report
from speed import speed
from suite import suite
from training import evaluate, sweep, training

LLAMA_8B = ROOT / "examples/llama-3-8b.json"
LLAMA_8B_JOB = "--cluster 8x8xH100 --batch 64 --seq 8192"
TWO_RANKS = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
SERVICE = [str(ROOT / "dev"), "python", "-u", str(ROOT / "bench/service.py")]
REPEATS = 3


def plan(label: str, model: Path, flags: str) -> Run:
    """Times the whole command, and reports the median run."""
    command = [SHARDWRIGHT, "plan", model, *flags.split(), "--json"]
    run = sorted((measure(*command) for _ in range(REPEATS)), key=lambda r: r.seconds)[REPEATS // 2]
    result: dict[str, Any] = json.loads(run.output)
    step = result["cost"]["step_seconds"]
    gap = result["search"]["proved_gap"]
    fitting = [b["step_seconds"] for b in result["baselines"] if b["fits"]]
    mesh = "x".join(axis["size"] for axis in result["mesh"]["axes"])
    print(
        f"{label}: {run.seconds:.2f} s, {run.megabytes:.0f} MB,",
        f"{len(result['search']['meshes'])} meshes, chose {mesh}, gap {gap:.2%};",
        f"predicted step {step:.3f} s,",
        f"best baseline {min(fitting):.3f} s" if fitting else "no baseline fits",
    )
    run.output = ""  # A child's peak memory is never below what it inherits from this process.
    return run


def models(_: argparse.Namespace) -> None:
    plan("Llama 3 8B on 64 devices", LLAMA_8B, LLAMA_8B_JOB)
    plan("Llama 3 8B in 55 GiB", LLAMA_8B, f"{LLAMA_8B_JOB} --memory 55GiB")
    large = ROOT / "examples/llama-3-70b.json"
    job = "--cluster 32x8xH100 --batch 128 --seq 4096"
    plan("Llama 3 70B on 256 devices", large, job)
    plan("Llama 3 70B on the mesh 4x8x8", large, f"{job} --mesh 4x8x8")
    plan("Llama 3 8B on the mesh 2x4x2x4", LLAMA_8B, f"{LLAMA_8B_JOB} --mesh 2x4x2x4")


def wide(options: argparse.Namespace) -> None:
    training = options.data / "onnx/resnet18_training.onnx"
    for cluster in ("8xH100", "2x8xH100"):
        plan(f"ResNet-18 with its backward pass on {cluster}", training, f"--cluster {cluster}")


def paddle(options: argparse.Namespace) -> None:
    cluster = options.data / "clusters/paddle_multi.json"
    for path in sorted((options.data / "paddle").iterdir()):
        sizes = "" if path.suffix == ".json" else "--batch 256 --seq 320"
        reading = measure(SHARDWRIGHT, "inspect", path, *sizes.split()).seconds
        label = f"{path.name}, read in {reading:.2f} s"
        plan(f"{label}, on 8 devices", path, f"--cluster 8xV100-32GB {sizes}")
        plan(f"{label}, on 16", path, f"--cluster {cluster} {sizes}")


def layers(_: argparse.Namespace) -> None:
    """The limit grows with the layers, so that it binds at every size."""
    config = json.loads(LLAMA_8B.read_text())
    before = None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "config.json"
        for count in (32, 320, 3200):
            path.write_text(json.dumps({**config, "num_hidden_layers": count}))
            run = plan(f"{count} layers", path, f"{LLAMA_8B_JOB} --memory {12 + 1.5 * count}GiB")
            if before:
                print(
                    f"  ten times the layers: {run.seconds / before.seconds:.1f} times the time,",
                    f"{run.megabytes / before.megabytes:.1f} times the memory",
                )
            before = run


def kernel(_: argparse.Namespace) -> None:
    for line in measure(BIN / "bench/min_plus").output.splitlines():
        row = json.loads(line)
        print(
            f"min-plus of size {row['size']}: {row['vector'] / 1e9:.1f} G/s with {row['target']},",
            f"{row['scalar'] / 1e9:.1f} G/s scalar: {row['vector'] / row['scalar']:.1f} times",
        )


def _with_pytorch(script: str, *launcher: str) -> None:
    subprocess.run([ROOT / "dev", "python", *launcher, ROOT / "bench" / script], check=True)


def capture(_: argparse.Namespace) -> None:
    _with_pytorch("versus_export.py")


def fsdp(_: argparse.Namespace) -> None:
    _with_pytorch("versus_fsdp.py")


def lengths(_: argparse.Namespace) -> None:
    _with_pytorch("new_lengths.py")


def guards(_: argparse.Namespace) -> None:
    _with_pytorch("guard_cost.py", *TWO_RANKS.split())


def launches(_: argparse.Namespace) -> None:
    _with_pytorch("launch_cost.py")


def closed_loop(_: argparse.Namespace) -> None:
    _with_pytorch("closed_loop.py", *TWO_RANKS.split())


def fine_tuning(options: argparse.Namespace) -> None:
    script = ROOT / "bench/fine_tuning.py"
    subprocess.run([ROOT / "dev", "python", script, options.model], check=True)


def coverage(_: argparse.Namespace) -> None:
    _with_pytorch("model_coverage.py")


def service(_: argparse.Namespace) -> None:
    subprocess.run(SERVICE, check=True)


def overload(options: argparse.Namespace) -> None:
    subprocess.run([*SERVICE, str(options.overload_seconds)], check=True)


def main() -> None:
    planning = (
        suite,
        speed,
        monotone,
        training,
        sweep,
        evaluate,
        models,
        layers,
        deep_chain,
        report,
    )
    serving = (service, overload)
    running = (capture, coverage, fsdp, guards, lengths, launches, closed_loop, fine_tuning)
    need_data = (steps, kernels, families, wide, paddle, gaps, contest, contest_highs, chain, fit)
    benchmarks: dict[str, Callable[[argparse.Namespace], None]] = {
        each.__name__: each for each in (*planning, kernel, *running, *serving, *need_data)
    }
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(benchmarks)}; by default all but fit"
    )
    parser.add_argument(
        "--only",
        default="",
        help="the jobs of suite, speed, gaps, training or sweep with this text",
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of fine_tuning, on the hub"
    )
    parser.add_argument("--old", type=Path, help="an earlier release's binary, for speed")
    parser.add_argument("--repeats", type=int, default=REPEATS, help="of each command in speed")
    parser.add_argument("--pairs", type=int, default=300, help="of jobs in monotone")
    parser.add_argument("--seed", type=int, default=0, help="of those pairs")
    parser.add_argument("--highs-seconds", type=float, default=600, help="the cap on each solver")
    parser.add_argument("--problems", default="BGV", help="those of contest_highs, by letter")
    parser.add_argument(
        "--contest-seconds",
        type=float,
        default=30,
        help="for each problem; 0 for the contest's own",
    )
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("SHARDWRIGHT_DATA"),
        help="the folder that holds the public data; by default $SHARDWRIGHT_DATA",
    )
    parser.add_argument(
        "--plots", type=Path, default=".", help="the folder for contest.svg and accuracy.png"
    )
    parser.add_argument("--most-layouts", type=int, default=100_000, help="of a job in sweep")
    parser.add_argument("--overload-seconds", type=float, default=600, help="how long it lasts")
    parser.add_argument(
        "--steps-only", action="store_true", help="fit keeps the kernels' constants"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    print(f"{len(os.sched_getaffinity(0))} cores")
    for name in options.names or [each for each in benchmarks if each != "fit"]:
        if benchmarks[name] in need_data and not options.data:
            print(f"{name}: skipped, since it needs --data", flush=True)
        else:
            benchmarks[name](options)


if __name__ == "__main__":
    main()
