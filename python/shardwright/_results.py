"""Small results of the package's calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Progress:
    """How far a search has come. `best_step_seconds` is None until a plan fits."""

    meshes_done: int
    mesh_count: int
    best_step_seconds: float | None

    @staticmethod
    def _from_dict(fields: Mapping[str, Any]) -> "Progress":
        done, count = (fields.get(key, 0) for key in ("meshes_done", "mesh_count"))
        return Progress(done, count, fields.get("best_step_seconds"))


OnProgress = Callable[[Progress], object]


@dataclass(frozen=True)
class Verification:
    """How a plan's results compare with the unsharded model's. Errors are relative."""

    ok: bool
    loss_error: float
    max_gradient_error: float
    max_buffer_error: float
    tolerance: float
    reason: str  # What went wrong, or "".

    def __bool__(self) -> bool:
        return self.ok


class Findings(dict[str, Any]):
    """What `explain`, `diff` or `compare` says with `--json`. It prints as their summary."""

    def __init__(self, fields: Mapping[str, Any], summary: str) -> None:
        super().__init__(fields)
        self._summary = summary

    def __str__(self) -> str:
        return self._summary + "".join(f"\nwarning: {text}" for text in self["warnings"])

    __repr__ = __str__  # For a notebook.
