"""Shardwright finds the fastest way to shard a model over a cluster, and runs it.

Importing this package needs neither PyTorch nor a network.
"""

from shardwright._api import (
    calibrate,
    capture,
    clip_grad_norm_,
    devices,
    evaluate,
    frontier,
    generated_code,
    inspect,
    load_pretrained,
    parallelize,
    plan,
    scaling,
    step,
    verify,
)
from shardwright._compare import compare
from shardwright._errors import (
    BadInputError,
    CaptureError,
    DeadlineExceededError,
    Error,
    InternalError,
    NoFitError,
    PlanMismatchError,
    ServerBusyError,
    ServerError,
    ServerUnavailableError,
)
from shardwright._exports import (
    jax_shardings,
    mindspore_layouts,
    paddle_placements,
    torch_placements,
)
from shardwright._graph import Graph
from shardwright._operators import describe_operator
from shardwright._plan import Plan
from shardwright._results import Findings, Progress, Verification

__version__ = "0.2.0"

__all__ = [
    "BadInputError",
    "CaptureError",
    "DeadlineExceededError",
    "Error",
    "Findings",
    "Graph",
    "InternalError",
    "NoFitError",
    "Plan",
    "PlanMismatchError",
    "Progress",
    "ServerBusyError",
    "ServerError",
    "ServerUnavailableError",
    "Verification",
    "calibrate",
    "capture",
    "clip_grad_norm_",
    "compare",
    "describe_operator",
    "devices",
    "evaluate",
    "frontier",
    "generated_code",
    "inspect",
    "jax_shardings",
    "load_pretrained",
    "mindspore_layouts",
    "paddle_placements",
    "parallelize",
    "plan",
    "scaling",
    "step",
    "torch_placements",
    "verify",
]
