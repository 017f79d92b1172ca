"""From ATen calls to native operators. The planner has the rules; these only say which applies."""

from shardwright._capture.lowerings import (  # noqa: F401
    attention,
    complex_numbers,
    indexing,
    norms,
    pointwise,
    products,
    randomness,
    reductions,
    scans,
    views,
    windows,
)
from shardwright._capture.lowerings.table import LOWERINGS

__all__ = ["LOWERINGS"]
