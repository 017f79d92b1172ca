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
