"""The package's functions. docs/python.md is their manual."""

import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Union

from shardwright._client import binary, connection, flags
from shardwright._client.agreement import once_for_all_ranks
from shardwright._client.flags import Cluster
from shardwright._errors import BadInputError, NoFitError
from shardwright._graph import Graph
from shardwright._plan import Plan
from shardwright._results import OnProgress, Verification

if TYPE_CHECKING:
    import torch

    from shardwright._capture.arguments import Call

Model = Union["torch.nn.Module", Graph, str, os.PathLike[str]]
Inputs = Union[Mapping[str, Any], Sequence[Any], "torch.Tensor"]

_CAPTURE = ("batch_dim", "rules", "keep_outputs")
_FIXED_BY_CAPTURE = ("batch", "seq", "batch_tokens", "dtype")


def capture(
    model: "torch.nn.Module",
    inputs: Inputs,
    *,
    batch: int | str | None = None,
    seq: int | str | None = None,
    batch_tokens: int | str | None = None,
    dtype: "torch.dtype | str | None" = None,
    inference: bool = False,
    batch_dim: int | Mapping[str, int | None] | None = None,
    rules: Mapping[Any, str] | None = None,
    keep_outputs: bool = False,
) -> Graph:
    """Captures a module with torch.export. It reads no weights, and leaves the module as it was.

    inputs: Keyword arguments or a tuple. Only their shapes and types are used.
    batch, seq: The largest batch and sequence length, if not the example's. Such as 64 or "8k".
    batch_tokens: The batch in tokens, such as "4M", in place of `batch`.
    dtype: The type to compute in, if not the parameters' own.
    batch_dim: Where the inputs have the batch, for all or by name; None for one that has none. By
        default it leads the first input, and every other input that starts with that size.
    rules: By custom operator or autograd.Function, a rule such as "bi,io->bo; sum=i".
    keep_outputs: Return every output, even if one is named `loss`.
    """
    from shardwright._capture.capture import capture_module

    own = (batch, seq, dtype, inference, batch_dim, rules, keep_outputs, batch_tokens)
    return Graph._of(capture_module(model, _call(model, inputs, *own)).to_dict())


def _call(
    model: Any,
    inputs: Inputs,
    batch: Any,
    seq: Any,
    dtype: Any,
    inference: Any,
    batch_dim: Any = None,
    rules: Any = None,
    keep_outputs: Any = False,
    batch_tokens: Any = None,
) -> "Call":
    from shardwright._capture.arguments import Call

    in_tokens = batch_tokens is not None or flags.counts_tokens(batch)
    rows, length = flags.sizes(None if in_tokens else batch, seq)
    call = Call.of(
        model, inputs, rows, length, dtype, batch_dim, rules or {}, keep_outputs, bool(inference)
    )
    if not in_tokens:
        return call
    if call.length is None:
        raise BadInputError("batch_tokens needs inputs that have a sequence; give batch in samples")
    return call.with_batch(flags.sizes(batch, call.length, batch_tokens)[0] or 1)


def _model_arguments(
    verb: str, model: Model, inputs: Inputs | None, options: dict[str, Any]
) -> tuple[list[binary.Argument], object]:
    """Also returns the capture of a module, which lasts for as long as something holds it."""
    kept = None
    own = {key: options.pop(key) for key in _CAPTURE if key in options}
    if isinstance(model, str | os.PathLike | Graph):
        if own or inputs is not None:
            raise BadInputError(f"{next(iter(own), 'inputs')} is for a module; leave it out")
    elif inputs is None:
        raise BadInputError("a module needs example inputs: a dict of keyword arguments or a tuple")
    else:
        own |= {key: options.pop(key, None) for key in _FIXED_BY_CAPTURE}
        if flags.is_recipe(own["dtype"]):
            options["dtype"], own["dtype"] = own["dtype"], "bf16"
        from shardwright._capture import reuse

        call = _call(model, inputs, inference=options.get("inference"), **own)
        trains = verb in ("plan", "evaluate") and reuse.may_be_applied(model)
        kept = reuse.capture(model, call.varied() if trains else call)
        model = Graph._of(kept.captured.to_dict())
    if isinstance(model, Graph):
        return [binary.Content("the model", model._text), *flags.to_flags(verb, options)], kept
    return [binary.path_argument(model), *flags.to_flags(verb, options)], kept


def _as_plan(plan: Plan | str | os.PathLike[str]) -> Plan:
    if not isinstance(plan, Plan | str | os.PathLike):
        raise BadInputError(f"the plan is a {type(plan).__name__}; give a Plan or its path")
    return plan if isinstance(plan, Plan) else Plan.load(plan)


def _make_plan(
    verb: str,
    arguments: list[binary.Argument],
    server: list[binary.Argument],
    kept: object,
    progress: OnProgress | None = None,
) -> Plan:
    texts = [each if isinstance(each, str) else each.text for each in [*server[:1], *arguments]]
    answer = functools.partial(binary.result_of, verb, [*server, *arguments], progress)
    made = Plan._of(once_for_all_ranks(json.dumps([verb, texts]), answer))
    made._kept = kept
    return made


def plan(
    model: Model,
    inputs: Inputs | None = None,
    *,
    cluster: Cluster,
    progress: OnProgress | None = None,
    **options: Any,
) -> Plan:
    """Searches for the fastest plan that fits. Under torchrun, every rank gets the same one.

    model: A module with its example `inputs`, a captured Graph, the path of a model file, or a
        name on the Hugging Face hub.
    progress: Called with a Progress as the search goes on.
    options: The flags of `shardwright plan`, and for a module the keywords of `capture`.
        With `server="HOST:PORT"` a server does the work; a bearer token may be given as `token`.
    """
    flags.check_keywords("plan", "plan", options, also=_CAPTURE)
    server = connection.take_flags("plan", options)
    arguments, kept = _model_arguments("plan", model, inputs, {"cluster": cluster, **options})
    result = _make_plan("plan", arguments, server, kept, progress)
    if result._fields["status"] not in ("STATUS_OPTIMAL", "STATUS_FEASIBLE"):
        raise NoFitError(result.export("summary").rstrip(), result)
    return result


def evaluate(
    model: Model,
    inputs: Inputs | None = None,
    *,
    cluster: Cluster,
    layout: str | Mapping[str, Any] | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    from_: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Plan:
    """Evaluates a conventional `layout` such as "dp=8,zero=3", or a `plan`. It need not fit.

    from_: A Megatron launch script, a DeepSpeed JSON or an Accelerate config, which is never run.
        `layout` and `options` override what it says.
    """
    options.setdefault("from", from_)
    flags.check_keywords("evaluate", "evaluate", options, also=_CAPTURE)
    server = connection.take_flags("evaluate", options)
    if (layout is None and options["from"] is None) == (plan is None):
        raise BadInputError("give either layout or plan, or a trainer's file as from_")
    saved = None if plan is None else _as_plan(plan)
    if saved and inputs is not None and "capture" in saved._fields:
        call = saved._fields["capture"]
        if options.get("batch_tokens") is None:
            options.setdefault("batch", int(saved._fields["options"]["batch"]) or None)
        if options.get("dtype") and flags.is_recipe(saved._fields["options"]["dtype"]):
            own = saved._fields["options"] | {"dtype": ""}  # The capture takes the new one.
            saved = Plan._of(json.dumps(saved._fields | {"options": own}))
        options.setdefault("dtype", call["dtype"] or None)
        for key in ("inference", "keep_outputs"):
            options.setdefault(key, call[key])
    options |= {"cluster": cluster, "layout": layout}
    arguments, kept = _model_arguments("evaluate", model, inputs, options)
    if saved:
        arguments += ["--plan", binary.Content("the plan", saved._text)]
    return _make_plan("evaluate", arguments, server, kept)


def parallelize(trainer: Any, *, cluster: Cluster | None = None, **options: Any) -> Plan:
    """Plans and shards the model of a transformers Trainer, or of TRL's SFTTrainer or DPOTrainer.

    Every rank must call this, before `trainer.train()`. The batch, the longest sequence, the type
    and the optimizer come from the trainer. Returns the plan of its whole optimizer step.
    cluster: By default "local", or that of a given `plan`.
    options: The keywords of `plan`; or a `layout` or a `plan`, with those of `evaluate`; and
        `init`, as for `Plan.apply`.
    """
    from shardwright._trainers.parallelize import parallelize_trainer

    is_given = options.get("layout") is not None or options.get("plan") is not None
    own = ("init", "layout", "plan", "rules", *(() if is_given else ("progress",)))
    verb, without = "evaluate" if is_given else "plan", ("inference", "feed", "batch_tokens")
    flags.check_keywords("parallelize", verb, options, also=own, without=without)
    return parallelize_trainer(trainer, {"cluster": cluster, **options})


def _ask(verb: str, model: Model, inputs: Inputs | None, options: dict[str, Any]) -> dict[str, Any]:
    flags.check_keywords(verb, verb, options, also=_CAPTURE)
    server = connection.take_flags(verb, options)
    arguments, _ = _model_arguments(verb, model, inputs, options)
    return dict(json.loads(binary.result_of(verb, [*server, *arguments])))


def frontier(
    model: Model, inputs: Inputs | None = None, *, cluster: Cluster, **options: Any
) -> dict[str, Any]:
    """What `shardwright frontier --json` says: the `points` of time against memory."""
    return _ask("frontier", model, inputs, {"cluster": cluster, **options})


def scaling(
    model: Model, inputs: Inputs | None = None, *, cluster: Cluster, **options: Any
) -> dict[str, Any]:
    """What `shardwright scaling --json` says: `points` by node count, and the `fewest_nodes`."""
    return _ask("scaling", model, inputs, {"cluster": cluster, **options})


def calibrate(
    *measurements: str | os.PathLike[str] | Mapping[str, Any],
    cluster: Cluster | None = None,
    nic_gbps: float | None = None,
    threads: int | None = None,
    from_: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """What `shardwright calibrate --json` says: a cluster to plan on, with its `calibration`.

    measurements: Paths of nccl-tests logs, `nvidia-smi topo -m` output, probes, tables of steps
        or trainers' logs; or what `shardwright.probe.measure` returned.
    from_: The script or config of the job that wrote a log which does not list its settings.
    options: `model`, `layout`, `batch` and so on, for that job; `server`, and how to call it;
        `trust_remote_code`, for the models.
    """
    options.setdefault("from", from_)
    flags.check_keywords("calibrate", "calibrate", options)
    server = connection.take_flags("calibrate", options)
    if not measurements:
        raise BadInputError("give at least one file of measurements")
    files = [
        binary.Content("the measurements", json.dumps(dict(each)))
        if isinstance(each, Mapping)
        else binary.path_argument(each)
        for each in measurements
    ]
    options |= {"cluster": cluster, "nic_gbps": nic_gbps, "threads": threads}
    arguments = [*server, *files, *flags.to_flags("calibrate", options)]
    return dict(json.loads(binary.result_of("calibrate", arguments)))


def inspect(model: Model, inputs: Inputs | None = None, **options: Any) -> dict[str, Any]:
    """What `shardwright inspect --json` says of a model, such as its `unknown_ops`."""
    return _ask("inspect", model, inputs, options)


def devices(**options: Any) -> list[dict[str, Any]]:
    """The devices that a cluster may name, each with its memory, peaks and links."""
    flags.check_keywords("devices", "devices", options)
    server = connection.take_flags("devices", options)
    return list(json.loads(binary.result_of("devices", server))["devices"])


def verify(
    model: "torch.nn.Module",
    inputs: Inputs,
    plan: Plan | str | os.PathLike[str],
    *,
    tolerance: float | None = None,
    timeout: float = 600,
) -> Verification:
    """Runs one step under the plan on local gloo processes, and compares it with `model` itself.

    The model needs real weights, and is left as it was. Dropout is off on both sides.
    tolerance: By default 1e-6 in fp64, 1e-3 in fp32, and 0.1 in narrower types.
    """
    from shardwright._runtime.verify import verify_plan

    return verify_plan(model, inputs, _as_plan(plan), tolerance, timeout)


def step(
    model: "torch.nn.Module",
    inputs: Inputs,
    optimizer: "torch.optim.Optimizer | None" = None,
    *,
    loss_fn: "Callable[[Any], torch.Tensor] | None" = None,
    max_grad_norm: float | None = None,
) -> "torch.Tensor":
    """One training step of a model that any plan has been applied to. Every rank must call this.

    Returns the loss. Without an `optimizer`, the gradients are left in the parameters.
    loss_fn: Makes the loss from the module's result, if the module does not return one.
    max_grad_norm: Clips the gradients of all stages together, as `clip_grad_norm_` does.
    """
    from shardwright._runtime import training

    return training.step(model, inputs, optimizer, loss_fn, max_grad_norm)


def clip_grad_norm_(model: "torch.nn.Module", max_norm: float) -> "torch.Tensor":
    """Clips by the 2-norm over all ranks, which it returns. It takes one collective."""
    from shardwright._runtime import training

    return training.clip_grad_norm_(model, max_norm)


def load_pretrained(model: "torch.nn.Module", source: str | os.PathLike[str]) -> None:
    """Loads weights into a model that a plan has been applied to. Every rank must call this.

    source: What `save_pretrained` wrote, a file of weights, or a model's name on the hub.
    """
    from shardwright._weights import checkpoints

    checkpoints.load_pretrained(getattr(model, "_orig_mod", model), source)


def generated_code(model: "torch.nn.Module") -> str:
    """The Python that this rank runs as the forward of a model that a plan has been applied to."""
    from shardwright._runtime import forward

    return forward.of(model).code
