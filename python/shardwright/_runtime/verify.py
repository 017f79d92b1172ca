"""Compares one step under a plan, on local gloo processes, with the unsharded model's."""

import contextlib
import copy
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardwright._capture import huggingface, outputs, state
from shardwright._capture.arguments import Call, Signature, describe_inputs, rebuild
from shardwright._capture.capture import Captured
from shardwright._capture.replacements.equivalence import DoublePrecision
from shardwright._errors import BadInputError, PlanMismatchError
from shardwright._plan import Plan
from shardwright._results import Verification
from shardwright._runtime import carrying, matching, processes, sections
from shardwright._runtime.apply import apply_checked
from shardwright._spmd import dtensors

_MOST_RANKS = 64
_TOLERANCES = {8: 1e-6, 4: 1e-3, 2: 0.1}  # By the bytes of the narrowest parameter type.
# In fp64, by default: so many times the model's own rounding to fp32 is allowed, up to a limit.
_ROUNDINGS, _MOST_ROUNDING = 4, 1e-4
_DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (*_DROPOUTS, torch.dropout, torch.feature_dropout):
            return args[0] if args else kwargs["input"]
        if func is functional.scaled_dot_product_attention:
            args, kwargs = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args, kwargs
            kwargs.pop("dropout_p", None)
        if func is functional.multi_head_attention_forward:
            args = (*args[:10], 0.0, *args[11:])
        return func(*args, **kwargs)


@dataclass
class _Step:
    """What one step gave."""

    loss: float
    scale: float  # Of the loss's terms.
    gradients: dict[str, Tensor | None]
    buffers: dict[str, Tensor]


def _take_step(
    model: nn.Module, call: Call, tensors: Mapping[str, Tensor], training: bool
) -> _Step:
    args, kwargs = Signature(model.forward).split(rebuild({"dict": call.arguments}, tensors))
    found: list[tuple[str, Tensor]] = []
    with torch.set_grad_enabled(training):
        outputs.take_apart(model.forward(*args, **kwargs), found)
        named = [x for key, x in found if outputs.is_loss(key, x)]
        terms = [x.double() for x in named[:1] or [x for _, x in found]]
        if len(terms) > 1 or terms[0].numel() > 1:
            draw = torch.Generator().manual_seed(0)
            terms = [x * torch.randn(x.shape, generator=draw, dtype=x.dtype) for x in terms]
        loss = torch.stack([x.sum() for x in terms]).sum()
    if loss.requires_grad:
        loss.backward()
    held = state.held_tensors(model)
    return _Step(
        float(loss.detach()),
        math.hypot(*(float(x.detach().norm()) for x in terms)),
        {name: each.get().grad for name, each in held.items() if each.is_parameter},
        {name: each.get().detach() for name, each in held.items() if not each.is_parameter},
    )


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64))


def _largest(x: Tensor | None) -> float:
    return 0.0 if x is None or x.numel() == 0 else float(_wide(x).abs().max().nan_to_num(math.inf))


def _error(found: Tensor | None, wanted: Tensor | None, floor: float) -> float:
    """Relative to the largest element of what is wanted, or to `floor` if that is larger."""
    scale = max(_largest(wanted), floor, torch.finfo(torch.float64).tiny)
    if isinstance(found, DTensor):
        if dtensors.shard_of(found).is_meta:  # Its owners check it.
            return 0.0
        if wanted is not None:
            wanted = wanted[_own_slices(dtensors.in_group(found))]
        found = found.to_local()
    if found is None or wanted is None:
        return _largest(wanted if found is None else found) / scale
    difference = torch.where(found == wanted, 0, _wide(found) - _wide(wanted))
    return _largest(difference) / (scale if math.isfinite(scale) else 1)


def _own_slices(x: DTensor) -> tuple[slice, ...]:
    """As PyTorch itself reads the placements, so that those are checked too."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape, offset = compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


def _errors(own: _Step, wanted: _Step, precision: float) -> dict[str, dict[str, float]]:
    """By kind and name."""
    # A gradient that is zero but for rounding has no size of its own to be compared with.
    floor = math.sqrt(precision) * max(map(_largest, wanted.gradients.values()), default=0)
    off = abs(own.loss - wanted.loss) / max(abs(wanted.loss), wanted.scale, 1e-300)
    return {
        "loss": {"": math.inf if math.isnan(off) else off},
        "gradient": {n: _error(own.gradients[n], x, floor) for n, x in wanted.gradients.items()},
        "buffer": {
            n: _error(own.buffers[n], x, math.sqrt(precision))
            for n, x in wanted.buffers.items()
            if n in own.buffers
        },
    }


@dataclass
class _Job:
    plan: Plan
    model: nn.Module
    tensors: dict[str, Tensor]
    reference: _Step
    schedule: dict[str, Any]
    precision: float
    captured: Captured | None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"captured": None}  # A spawned process captures for itself.

    def __call__(self) -> dict[str, dict[str, float]]:
        """On one rank: its errors, by kind and name."""
        captured = self.captured or matching.capture_for(self.plan, self.model)
        apply_checked(self.plan, self.model, captured, self.schedule, "cpu", dropout=False)
        training = not self.plan._fields["options"]["inference"]
        own = _take_step(self.model, captured.call, self.tensors, training)
        return _errors(own, self.reference, self.precision)


def _at_global_batch(model: nn.Module, inputs: Any, call: Call) -> dict[str, Tensor]:
    """A smaller batch is repeated."""
    arguments, tensors = describe_inputs(model, inputs, call.fixed)
    if arguments != call.arguments:
        raise PlanMismatchError(f"the plan is for the arguments {call.arguments}, not {arguments}")
    for name, (shape, dtype, dim) in call.inputs.items():
        x = tensors[name]
        if x.is_meta:
            raise BadInputError(f"the input {name!r} is on the meta device; give real values")
        x = x.detach().cpu()
        if dim is not None and x.dim() == len(shape) and 0 < x.shape[dim] < shape[dim]:
            x = x.index_select(dim, torch.arange(shape[dim]) % x.shape[dim])
        x = x.to(dtype) if call.dtype and x.is_floating_point() else x
        fits = x.dim() == len(shape) and all(map(operator.le, x.shape, shape))
        if not fits or x.dtype != dtype:
            raise PlanMismatchError(
                f"the input {name!r} is {x.dtype} {list(x.shape)}, but the plan is for "
                f"{dtype} {list(shape)} at most"
            )
        tensors[name] = x
    return tensors


def _copy_to_cpu(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    copies = {}
    for name, held in state.held_tensors(model).items():
        old = held.get()
        if old.is_meta:
            raise BadInputError(f"{name!r} is on the meta device; verify needs real weights")
        new = old.detach().to("cpu", state.compute_dtype(held, dtype), copy=True)
        copies[id(old)] = nn.Parameter(new, old.requires_grad) if held.is_parameter else new
    return copy.deepcopy(model, copies)


def _unsharded_step(
    model: nn.Module, call: Call, tensors: Mapping[str, Tensor], inference: bool, wide: bool = False
) -> _Step:
    unsharded = _copy_to_cpu(model, call.dtype)
    own = {name: x.clone() for name, x in tensors.items()}
    call = replace(call, arguments=huggingface.declining_cache(model, call.arguments))
    with (
        torch.device("cpu"),
        huggingface.plainly_configured(unsharded, call.inputs),
        DoublePrecision() if wide else huggingface.without_narrowing(unsharded),
        _NoDropout(),
    ):
        unsharded = unsharded.double() if wide else unsharded
        return _take_step(unsharded.eval() if inference else unsharded, call, own, not inference)


def verify_plan(
    model: nn.Module, inputs: Any, plan: Plan, tolerance: float | None, timeout: float
) -> Verification:
    if plan.world_size > _MOST_RANKS:
        raise BadInputError(
            f"the plan is for {plan.world_size} ranks, and verify starts at most {_MOST_RANKS}; "
            "verify a smaller model on a smaller cluster"
        )
    carried, inference = carrying.is_needed(plan, model), plan._fields["options"]["inference"]
    call = carrying.call_for(plan, model, inputs) if carried else matching.call_of(plan)
    with torch.device("cpu"):
        tensors = _at_global_batch(model, inputs, call)
        if carried:
            plan, captured = carrying.carry_to_module(plan, model, call)
        else:
            captured = matching.capture_for(plan, model)
        dtypes = [x.dtype for x in captured.parameters] + [x.dtype for x in tensors.values()]
        floats = [each.to_real() for each in dtypes if each.is_floating_point or each.is_complex]
        narrowest = min(floats, key=lambda dtype: dtype.itemsize, default=torch.float32)
        may_round = tolerance is None and narrowest == torch.float64
        tolerance = _TOLERANCES[narrowest.itemsize] if tolerance is None else tolerance
        try:
            schedule = matching.schedule_of(plan, captured)
        except BadInputError as error:
            return Verification(False, math.inf, math.inf, math.inf, tolerance, str(error))
        for op in (op for own in sections.schedules_of(schedule) for op in own["operators"]):
            # Their rounding would hide all but gross errors.
            op["recipe"] = ""
        reference = _unsharded_step(model, call, tensors, inference)
        if not math.isfinite(reference.loss):
            raise BadInputError(f"the unsharded model's loss is {reference.loss} on these inputs")
        precision = torch.finfo(narrowest).eps
        job = _Job(
            plan, _copy_to_cpu(model, call.dtype), tensors, reference, schedule, precision, captured
        )
        try:
            reports = processes.run(job, plan.world_size, timeout)
        except processes.RankFailedError as error:
            return Verification(False, math.inf, math.inf, math.inf, tolerance, str(error))
    worst = {
        kind: max(
            ((e, name) for own in reports for name, e in own[kind].items()), default=(0.0, "")
        )
        for kind in ("loss", "gradient", "buffer")
    }
    if may_round and tolerance < max(worst.values())[0] <= _MOST_ROUNDING:
        with contextlib.suppress(RuntimeError):  # Then it cannot run without its steps in fp32.
            exact = _unsharded_step(model, call, tensors, inference, wide=True)
            kinds = _errors(reference, exact, precision).values()
            rounding = max(error for kind in kinds for error in kind.values())
            tolerance = min(max(tolerance, _ROUNDINGS * rounding), _MOST_ROUNDING)
    reasons = [
        f"the {kind}{f' {name!r}' * bool(name)} is off by {error:.2g}"
        for kind, (error, name) in worst.items()
        if not error <= tolerance
    ]
    if reasons and any(op.type == "random" for op in captured.ops):
        reasons.append("the model draws random numbers other than dropout's, so try it in eval()")
    loss, gradient, buffer = (error for error, _ in worst.values())
    return Verification(not reasons, loss, gradient, buffer, tolerance, "; ".join(reasons))
