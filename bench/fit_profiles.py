"""Fits the device and runtime profiles, and writes them and their errors into costmodel/.

Usage: SHARDWRIGHT_DATA=DIR ./dev python bench/fit_profiles.py

The fitting is that of `shardwright calibrate`. It starts from the typical constants, so the program
is built again without the old profiles, and after each stage.
"""

import csv
import math
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import measured_steps
from measure import ROOT
from measured_kernels import calibrate, calibrate_devices
from measured_steps import Step

HEADER = (
    "// Written by bench/fit_profiles.py. docs/accuracy.md has the method, and credits the data.\n"
)
# A small source is repeated and a large one thinned, so that each has its say.
ROWS_OF_A_SOURCE, MOST_OF_A_SOURCE = 20, 250


def build_with(name: str, rows: list[str]) -> None:
    (ROOT / "costmodel/profiles" / name).write_text(
        HEADER + "".join(f"{{{row}}},\n" for row in rows)
    )
    subprocess.run([ROOT / "dev", "build"], check=True, capture_output=True)


def constant_rows(profile: str, calibration: dict[str, Any]) -> list[str]:
    owners = {"device": profile, "node": f"{profile} node", "network": f"{profile} network"}
    return [
        f'"{owners.get(each["owner"], each["owner"])}", "{each["field"]}", {each["value"]:.3g}'
        for each in calibration["figures"]
    ]


def _evenly(steps: list[Step]) -> list[Step]:
    return steps[:: math.ceil(len(steps) / MOST_OF_A_SOURCE)] * max(
        round(ROWS_OF_A_SOURCE / len(steps)), 1
    )


def fit_steps(steps: list[Step], folder: Path) -> list[str]:
    by_source = defaultdict(list)
    for step in steps:
        if step.fitted and step.ran:
            by_source[step.row["source"]].append(step)
    with (folder / "steps.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, [*steps[0].job, "step_seconds"])
        table.writeheader()
        for own in by_source.values():
            for step in _evenly(own):
                table.writerow(step.job | {"step_seconds": step.measured})
    return constant_rows("A100", calibrate(folder / "steps.csv", "--cluster", "8xA100-80GB"))


def _pair(step: Step) -> tuple[str, str]:
    return step.runtime, step.row["gpu"].split("-")[0]


def ranges(steps: list[Step], pair: tuple[str, str]) -> str:
    """What the replayed runs of a runtime on a device span."""
    own = [measured_steps.quantities(step) for step in steps if _pair(step) == pair]
    spans = {name: [each[name] for each in own] for name in (own[0] if own else ())}
    listed = (f'\n  {{"{name}", {min(x):.4g}, {max(x):.4g}}}' for name, x in spans.items())
    return "{" + ",".join(listed) + "}"


def error_rows(steps: list[Step], unmeasured: tuple[int, float]) -> list[str]:
    found = {("", ""): unmeasured} | errors(steps)
    stated = [step for step in steps if step.ran and not step.guessed]
    measured_steps.replay([step for step in stated if step.fitted])
    return [
        f'"{pair[0]}", "{pair[1]}", {count}, {error:.3f}, {ranges(stated, pair)}'
        for pair, (count, error) in found.items()
    ]


def errors(steps: list[Step]) -> dict[tuple[str, str], tuple[int, float]]:
    """By runtime and device: the steps that were scored, and their error, as a mean over sources.

    The error of a run whose layout is guessed may be the guess's, so those are left out.
    """
    scored = [step for step in steps if step.ran and not step.fitted and not step.guessed]
    measured_steps.replay(scored)
    found: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for step in scored:
        found[_pair(step)][step.row["source"]].append(step.error)
    return {
        key: (
            sum(map(len, sources.values())),
            statistics.mean(map(statistics.mean, sources.values())),
        )
        for key, sources in sorted(found.items())
    }


def unmeasured_error(steps: list[Step]) -> tuple[int, float]:
    """What a runtime's error is before any step is fitted: the mean over runtimes and devices."""
    found = errors(steps)
    for (runtime, profile), (_, error) in found.items():
        print(f"{runtime} on {profile}, before any step is fitted: {error:.1%}")
    counts, means = zip(*found.values(), strict=True)
    return sum(counts), statistics.mean(means)


def main() -> None:
    data = Path(os.environ["SHARDWRIGHT_DATA"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows: list[str] = []
        build_with("fitted_constants.inc", rows)
        for profile, calibration in calibrate_devices(data, folder, fitted=True):
            rows += constant_rows(profile, calibration)
        build_with("fitted_constants.inc", rows)
        steps = measured_steps.load(data, folder)
        unmeasured = unmeasured_error(steps)
        build_with("fitted_constants.inc", rows + fit_steps(steps, folder))
        build_with("measured_errors.inc", error_rows(steps, unmeasured))


if __name__ == "__main__":
    main()
