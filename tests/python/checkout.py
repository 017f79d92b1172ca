"""What tests need to run commands in the checkout."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
THOROUGH = os.environ.get("SHARDWRIGHT_SLOW_TESTS") == "1"
slow = pytest.mark.skipif(not THOROUGH, reason="SHARDWRIGHT_SLOW_TESTS is not 1")
DRAWS = 3 if THOROUGH else 1  # Of random plans, for each case that starts real processes.


def in_turn(firsts, seconds):
    """Every pair. Each first is quick with one second, in turn, and slow with the others."""
    return [
        pytest.param(first, second, marks=[] if j == i % len(seconds) else slow)
        for i, first in enumerate(firsts)
        for j, second in enumerate(seconds)
    ]


def every_other(cases):
    """The first, the third and so on are quick, and the others slow."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=slow if i % 2 else []) for i, row in enumerate(rows)]


def words_of(arguments):
    """Text arguments are split at spaces; paths are not."""
    return [w for a in arguments for w in (a.split() if isinstance(a, str) else [str(a)])]
