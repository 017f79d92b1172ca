"""The solver on the problems of the IOPDDL contest."""

import argparse
import csv
import gzip
import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import BIN, SHARDWRIGHT, measure

FORBIDDEN = 10**18
EARLY_SECONDS = 30
COPIES = 10


@dataclass
class Curve:
    name: str
    best: int
    # Seconds, cost and lower bound.
    points: list[tuple[float, int, int]]

    def above_best(self, value: int) -> float:
        return 100 * (value - self.best) / self.best


def apart(function: Callable[..., None], *arguments: object) -> None:
    """Calls it in another process, since a child's peak memory starts from this one's."""
    with ProcessPoolExecutor(1) as executor:
        executor.submit(function, *arguments).result()


def problem_path(options: argparse.Namespace, name: str) -> Path:
    return Path(options.data, f"iopddl/asplos-2025-iopddl-{name}.json.gz")


def references(options: argparse.Namespace) -> list[dict[str, str]]:
    with Path(options.data, "iopddl/reference.csv").open() as file:
        return list(csv.DictReader(file))


def solve(path: Path, *flags: object) -> tuple[dict[str, Any], float]:
    run = measure(SHARDWRIGHT, "solve", path, "--json", *flags)
    result = json.loads(run.output)
    del result["assignment"]
    return result, run.megabytes


def draw(curves: list[Curve], path: Path) -> None:
    # Imported late, so that its memory does not count in the runs.
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    columns = 5
    figure = Figure(figsize=(12, 5), layout="constrained")
    grid = figure.subplots(-(-len(curves) // columns), columns, sharex=True, sharey=True)
    for curve, axes in zip(curves, grid.flat, strict=False):
        seconds = [point[0] for point in curve.points]
        axes.axhline(0, color="0.6", linewidth=0.8)
        for index, label in ((1, "cost"), (2, "lower bound")):
            values = [curve.above_best(int(point[index])) for point in curve.points]
            axes.plot(seconds, values, "-o", drawstyle="steps-post", markevery=[-1], label=label)
        axes.set(title=curve.name, xscale="log", xlim=(0.01, 400), ylim=(-100, 100))
        axes.set_yscale("symlog", linthresh=0.1)
        axes.set_xticks([0.1, 1, 10, 100], ["0.1", "1", "10", "100"])
        ticks = [-100, -10, -1, -0.1, 0, 0.1, 1, 10, 100]
        axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    grid.flat[0].legend(loc="upper left", frameon=False)
    figure.supxlabel("Seconds, reading included")
    figure.supylabel("Percent above the best published cost")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def contest(options: argparse.Namespace) -> None:
    """One run of each problem, with the contest's time limit and no other flag."""
    print("problem | limit | best | first | at 30 s | cost | against best | gap | time | memory")
    curves = []
    for row in references(options):
        name, limit = row["instance"], row["time_limit_s"]
        result, megabytes = solve(problem_path(options, name), "--time-limit", limit)
        points = [
            (point["wall_seconds"], int(point["cost"]), int(point["lower_bound"]))
            for point in [*result["improvements"], result]
        ]
        curve = Curve(name, int(row["best_published"]), points)
        curves.append(curve)
        first = min((s for s, cost, _ in points if cost < FORBIDDEN), default=float("inf"))
        early = min(cost for s, cost, _ in points if s <= EARLY_SECONDS)
        cells = [
            name,
            f"{limit} s",
            f"{curve.best:,}",
            f"{first:.2f} s",
            f"{curve.above_best(early):+.4f}%",
            f"{points[-1][1]:,}",
            f"{curve.above_best(points[-1][1]):+.4f}%",
            "optimal" if result["status"] == "STATUS_OPTIMAL" else f"{result['gap']:.3%}",
            f"{result['wall_seconds']:.2f} s",
            f"{megabytes:.0f} MB",
        ]
        print(" | ".join(cells))
    apart(draw, curves, options.plots / "contest.svg")


def contest_highs(options: argparse.Namespace) -> None:
    """The problems that an integer-programming solver can finish."""
    for name in "BGV":
        command = BIN / "bench/solve_versus_highs", problem_path(options, name)
        row = json.loads(measure(*command, options.highs_seconds).output)
        if row["highs_cost"] == row["cost"]:
            theirs = row["highs_reached"]
            outcome = f"reached it in {theirs:.1f} s and ended in {row['highs_ended']:.1f} s"
        else:
            theirs = row["highs_ended"]
            outcome = f"had not returned it after {theirs:.1f} s"
        print(
            f"{name}: we reached {row['cost']:,} in {row['reached']:.3f} s and proved it in",
            f"{row['proved']:.3f} s; HiGHS, with {row['rows']} memory rows, {outcome}:",
            f"{theirs / row['reached']:,.0f} times as long",
        )


def write_chain(source: Path, target: Path, copies: int) -> None:
    """Each copy starts when the one before has ended."""
    problem = json.loads(gzip.decompress(source.read_bytes()))["problem"]
    nodes, edges = problem["nodes"], problem["edges"]

    def shifted(pairs: list[list[int]], by: int) -> list[list[int]]:
        return [[a + copy * by, b + copy * by] for copy in range(copies) for a, b in pairs]

    def repeated(lists: list[list[int]]) -> str:
        return "[" + ",".join([json.dumps(lists, separators=(",", ":"))[1:-1]] * copies) + "]"

    intervals = shifted(nodes["intervals"], max(end for _, end in nodes["intervals"]))
    with gzip.open(target, "wt", compresslevel=1) as file:
        file.write(f'{{"problem": {{"usage_limit": {problem["usage_limit"]}, "nodes": {{')
        file.write(f'"intervals": {intervals}, "costs": {repeated(nodes["costs"])}, ')
        file.write(f'"usages": {repeated(nodes["usages"])}}}, "edges": {{')
        file.write(f'"nodes": {shifted(edges["nodes"], len(nodes["costs"]))}, ')
        file.write(f'"costs": {repeated(edges["costs"])}}}}}}}')


def chain(options: argparse.Namespace) -> None:
    """The problems with the most text, the most nodes, and the most left after reducing."""
    for name in "LPT":
        measured = []
        for copies in (1, COPIES):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "chain.json.gz")
                apart(write_chain, problem_path(options, name), path, copies)
                # Reducing alone uses this budget up.
                runs = [solve(path, "--work-budget", 1e-9) for _ in range(3)]
            result, megabytes = sorted(runs, key=lambda run: run[0]["wall_seconds"])[1]
            reading = result["improvements"][0]["wall_seconds"]
            measured.append((reading, result["wall_seconds"] - reading, megabytes))
        labels = ("reading, s", "reducing, s", "memory, MB")
        for label, one, many in zip(labels, *measured, strict=True):
            print(f"{name}, {label}: {one:.2f}, and {many:.2f} chained: {many / one:.1f} times")
