"""The rows of gpu-check's table."""

from typing import NamedTuple


class Row(NamedTuple):
    what: str
    result: str  # "ok", "FAILED" or "skipped".
    text: str


def judged(what, passed, text):
    return Row(what, "ok" if passed else "FAILED", text)


def within(what, error, limit):
    return judged(what, error <= limit, f"off by {error:.1e}, of at most {limit:.0e}")


def as_predicted(what, measured, predicted, unit, target):
    off = predicted / measured - 1
    text = f"{measured:.4g} {unit}, predicted {predicted:.4g}: {off:+.1%}, target {target:.0%}"
    return judged(what, abs(off) <= target, text)
