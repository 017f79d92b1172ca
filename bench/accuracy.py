"""The cost model against public measurements, on the part that it was fitted to and on the rest."""

import argparse
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import measured_current
import measured_steps
from measured_kernels import calibrate_devices
from measured_steps import SOURCES, Step

FEWEST_IN_A_SWEEP = 8


def _mean(values: Iterable[float]) -> str:
    listed = list(values)
    return f"{statistics.mean(listed):.1%} of {len(listed)}" if listed else "none"


def _both(label: str, steps: list[Step], score: Callable[[list[Step]], Iterable[float]]) -> None:
    fitted, held_out = (
        _mean(score([s for s in steps if s.fitted == part])) for part in (True, False)
    )
    print(f"{label}: fitted {fitted}; not fitted {held_out}")


def _regrets(steps: list[Step]) -> list[float]:
    sweeps = defaultdict(list)
    for step in steps:
        sweeps[step.row["sweep"]].append(step)
    return [
        min(runs, key=lambda run: run.predicted).measured / min(run.measured for run in runs) - 1
        for runs in sweeps.values()
        if len(runs) >= FEWEST_IN_A_SWEEP
    ]


def _memory_errors(steps: list[Step]) -> list[float]:
    return [abs(step.peak_gib / float(step.row["peak_mem_GiB"]) - 1) for step in steps]


def _plot(steps: list[Step], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

    matplotlib.rcParams.update({"font.size": 9})
    figure = Figure(figsize=(13, 5.8), layout="constrained")
    for axes, source in zip(figure.subplots(2, 5).flat, SOURCES, strict=True):
        own = [step for step in steps if step.row["source"] == source]
        times = [time for step in own for time in (step.measured, step.predicted)]
        ends = (min(times) / 1.3, max(times) * 1.3)
        axes.plot(ends, ends, color="0.6", linewidth=0.8)
        for part, label, colour in ((True, "fitted", "#0072b2"), (False, "not fitted", "#d55e00")):
            points = [(step.measured, step.predicted) for step in own if step.fitted == part]
            axes.scatter(
                [x for x, _ in points],
                [y for _, y in points],
                12,
                colour,
                alpha=0.6,
                linewidths=0,
                label=label,
            )
        axes.set(title=source, xscale="log", yscale="log", xlim=ends, ylim=ends, aspect="equal")
        span = ends[1] / ends[0]
        for axis in (axes.xaxis, axes.yaxis):
            # No more labels than fit side by side.
            logarithmic = LogLocator(subs=(1,) if span > 100 else (1, 2, 5))
            axis.set_major_locator(logarithmic if span > 5 else MaxNLocator(4))
            axis.set_major_formatter(FormatStrFormatter("%g"))
            axis.set_minor_formatter(NullFormatter())
    figure.axes[0].legend(frameon=False)
    figure.supxlabel("Measured step, in seconds")
    figure.supylabel("Predicted")
    figure.savefig(path, dpi=100)


def stated_errors(title: str, steps: list[Step]) -> None:
    """The error that plans state, beside the error that they make."""
    groups = defaultdict(list)
    for step in steps:
        groups[step.row["source"]].append(step)
    for source, own in (*groups.items(), (title, steps)):
        stated, made = _mean(step.stated for step in own), _mean(step.error for step in own)
        print(f"{source}: states {stated}; makes {made}")


def steps(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        every = measured_steps.load(options.data, Path(folder))
        current = measured_current.load(options.data, Path(folder))
        measured_steps.replay(every + current)
    ran = [step for step in every if step.ran]
    for source in SOURCES:
        own = [step for step in ran if step.row["source"] == source]
        _both(f"{source}, step time", own, lambda part: (step.error for step in part))
        if _regrets(own):
            _both("  regret", own, _regrets)
        if sized := [step for step in own if step.row["peak_mem_GiB"]]:
            _both(f"  peak memory ({sized[0].row['mem_kind']})", sized, _memory_errors)
        for step in own:
            if not step.fits:
                print(
                    f"  ran, but is called too large: {step.row['sweep']}, {step.peak_gib:.1f} GiB"
                )
    _both(
        "vTrain, regret",
        [step for step in ran if step.row["source"].startswith("vtrain")],
        _regrets,
    )
    failed = [step for step in every if not step.ran]
    print(
        f"called too large: {sum(not step.fits for step in ran)} of the {len(ran)} that ran,",
        end=" ",
    )
    print(f"{sum(not step.fits for step in failed)} of the {len(failed)} that ran out of memory")
    stated_errors("all that were not fitted", [step for step in ran if not step.fitted])
    stated_errors("all of 2024 to 2026", current)
    _plot(ran, options.plots / "accuracy.png")


def kernels(options: argparse.Namespace) -> None:
    """The error before a calibration is that of the profile itself."""
    errors = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for part in (True, False):
            for profile, calibration in calibrate_devices(options.data, Path(folder), part):
                for fit in calibration["fits"]:
                    label = "fitted" if part else "not fitted"
                    errors[fit["subject"], profile].append(
                        f"{label} {fit['error_before']:.1%} of {fit['timings']}"
                    )
    for (subject, profile), parts in sorted(errors.items()):
        print(f"{subject}, {profile}: {'; '.join(parts)}")
