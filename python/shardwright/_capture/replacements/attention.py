"""What transformers spells out in small operators: attention with sinks or a soft cap, and the
mask of packed documents."""

import contextlib
import inspect
import operator
import sys
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn

from shardwright._capture.aten import name_of
from shardwright._capture.replacements import equivalence
from shardwright._capture.replacements.equivalence import Function, Trial, Trials
from shardwright._capture.watching import unwatched
from shardwright._runtime.kernels.attention import modified_attention

_TRIAL_LENGTH = 6
_MASKS = "transformers.masking_utils"
# Its mask functions that depend only on how far a key lies from its query.
_BY_DISTANCE = ("causal_mask_function", "bidirectional_mask_function", "sliding_window_overlay")


def _arguments(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **ignored: Any,
) -> None:
    """How models call it."""


def _replace(trials: Trials, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    named = equivalence.bind(_arguments, args, kwargs)
    # With dropout, the weights that it returns would not be those that the result was made with.
    if named is None or named["dropout"]:
        return None
    module, q, k, v, mask, scaling, _, softcap, passed, ignored = named.values()
    held = getattr(module, "sinks", None)
    sinks = held if passed is None else passed
    if not (softcap or isinstance(sinks, Tensor)) or not q.dim() == k.dim() == v.dim() == 4:
        return None
    additive = mask is None or (isinstance(mask, Tensor) and mask.is_floating_point())
    if not additive or (mask is not None and mask.shape[-1] not in (1, k.shape[2])):
        return None
    scale = q.shape[3] ** -0.5 if scaling is None else scaling

    def ours(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Any = None) -> Tensor:
        y = modified_attention(q, k, v, mask, sinks, scale, softcap or 0.0)
        return y.transpose(1, 2).contiguous()

    shapes = [(2, x.shape[1], _TRIAL_LENGTH, x.shape[3]) for x in (q, k, v)]
    sink_shapes = [] if sinks is None else [tuple(sinks.shape)]
    masked = mask is not None

    def check(trial: Trial) -> bool:
        bias = trial.random(2, 1, _TRIAL_LENGTH, _TRIAL_LENGTH) if masked else None

        def theirs(q: Tensor, k: Tensor, v: Tensor, small: Tensor | None = None) -> Any:
            own = equivalence.stand_in(module, sinks=small) if held is sinks else module
            settings = kwargs | equivalence.opaque(ignored)
            settings |= {} if passed is None else {"s_aux": small}
            rest = () if "attention_mask" in kwargs else (bias,)
            settings |= {} if rest else {"attention_mask": bias}
            return original(own, q, k, v, *rest, **settings)[0]

        values = [trial.random(*shape) for shape in shapes + sink_shapes]
        # Scores from small ones, beside which a sink counts, to those that a cap bends.
        sizes = torch.logspace(-0.5, 1.5, _TRIAL_LENGTH, dtype=torch.float32).unsqueeze(1)
        values[0] *= sizes / (scale * shapes[0][3] ** 0.5)
        found = trial.outcome(lambda q, k, v, *rest: ours(q, k, v, bias, *rest), values)
        return equivalence.alike(found, trial.outcome(theirs, values), equivalence.SINGLE_PRECISION)

    if not trials.run(check):
        return None
    # Whoever reads the weights gets the module's own. Otherwise drop_unused() removes them.
    spelled, *rest = original(*args, **kwargs)
    y = ours(q, k, v, mask, sinks) if q.dtype == k.dtype == v.dtype else spelled
    return y.to(spelled.dtype), *rest


def drop_unused(program: fx.GraphModule) -> None:
    """Translating what was replaced would build its mask, of queries times keys."""
    for graph in (each.graph for each in program.modules() if isinstance(each, fx.GraphModule)):
        if any(node.target is modified_attention for node in graph.nodes):
            graph.eliminate_dead_code(_may_have_effects)


def _may_have_effects(node: fx.Node) -> bool:
    target: Any = node.target
    return not (target is operator.getitem or (name_of(target) and not target._schema.is_mutable))


def _goes_by_distance(function: Any) -> bool:
    if getattr(function, "__module__", None) != _MASKS:
        return False
    name = function.__qualname__.partition(".")[0]
    if name != "and_masks":
        return name in _BY_DISTANCE
    parts = inspect.getclosurevars(function).nonlocals.get("mask_functions", [None])
    return all(map(_goes_by_distance, parts))


def with_bands_kept() -> contextlib.AbstractContextManager[Any]:
    """For packed documents, transformers compares tokens' positions rather than their places. That
    would hide the causal band from the trace, and within a document the distances are the same."""
    file: Any = sys.modules.get(_MASKS)
    remap = getattr(file, "remap_positions_for_packed_sequence", None)
    if remap is None:
        return contextlib.nullcontext()

    def remapped(mask_function: Any, position_ids: Tensor) -> Any:
        with unwatched():
            is_same = _goes_by_distance(mask_function)
        return mask_function if is_same else remap(mask_function, position_ids)

    return mock.patch.object(file, "remap_positions_for_packed_sequence", remapped)


REPLACEMENTS = {"eager_attention_forward": _replace}
