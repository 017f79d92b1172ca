"""Plans a trainer's model from the trainer's own arguments and data, and applies the plan."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwright import _api
from shardwright._client import flags
from shardwright._errors import BadInputError
from shardwright._plan import Plan
from shardwright._runtime import carrying, matching
from shardwright._trainers import (
    accelerator,
    calls,
    data_parallel,
    largest_call,
    neftune,
    step_plan,
)
from shardwright._trainers.data_parallel import Arguments, DataParallel

# What the planner counts for each of the trainer's optimizers that work on shards.
_OPTIMIZERS = {"sgd": "sgd", "adafactor": "adafactor"} | dict.fromkeys(
    ["adamw_torch", "adamw_torch_fused", "adagrad", "rmsprop"], "adamw"
)
_REFUSED = {
    "deepspeed": "it would shard the model a second time",
    "fsdp": "it would shard the model a second time",
    "use_liger_kernel": "the plan chooses the kernels",
    "activation_offloading": "the plan decides that, or fix='offload=activations' does",
    "fp16_full_eval": "evaluation runs in the plan's dtype",
    "bf16_full_eval": "evaluation runs in the plan's dtype",
    "save_on_each_node": "the ranks save together, to a folder that all nodes share",
}
_TRL_TRAINERS = ("SFTTrainer", "DPOTrainer")


def _ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", "1"))


@contextlib.contextmanager
def _with_world_size() -> Iterator[None]:
    """So that a local cluster has the job's ranks, whatever started them."""
    is_absent = "WORLD_SIZE" not in os.environ
    os.environ.setdefault("WORLD_SIZE", str(_ranks()))
    try:
        yield
    finally:
        if is_absent:
            del os.environ["WORLD_SIZE"]


def _check(trainer: Any) -> None:
    library = sys.modules.get("transformers.trainer")
    if library is None or not isinstance(trainer, library.Trainer):
        raise BadInputError(
            f"the trainer is a {type(trainer).__name__}; give transformers' Trainer, or TRL's "
            "SFTTrainer or DPOTrainer"
        )
    from_trl = [x.__name__ for x in type(trainer).__mro__ if x.__module__.startswith("trl.")]
    if from_trl and from_trl[0] not in _TRL_TRAINERS:
        raise BadInputError(
            f"TRL's {from_trl[0]} is not supported; {' and '.join(_TRL_TRAINERS)} are"
        )
    matching.check_module(trainer.model)
    for name, reason in _REFUSED.items():
        if getattr(trainer.args, name, None):
            raise BadInputError(f"remove {name} from the trainer's arguments: {reason}")
    sampling = getattr(trainer.args, "train_sampling_strategy", None)
    if sampling == "batch_rebalance" and trainer.args.gradient_accumulation_steps > 1:
        raise BadInputError(
            "batch_rebalance moves samples between accumulation steps, so that one may outgrow the "
            "plan; use train_sampling_strategy='group_by_length', or a batch without accumulation"
        )
    if trainer.model_init is not None:
        raise BadInputError("model_init would replace the sharded model; pass the model itself")
    if trainer.args.n_gpu > 1 or trainer.is_model_parallel:
        raise BadInputError(
            "the trainer runs several GPUs from one process; start a rank for each with torchrun "
            "or `accelerate launch`, and load the model without device_map"
        )
    if getattr(trainer.model, "is_quantized", False):
        raise BadInputError("a quantized model cannot be sharded; load it in bf16")
    accelerator.check(trainer.accelerator, _ranks())


def _optimizer(trainer: Any) -> str:
    kind, _ = trainer.optimizer_cls_and_kwargs or (None, None)
    if trainer.optimizer is not None:
        kind = type(accelerator.plain_optimizer(trainer.optimizer))
    if kind is not None:  # Any other is counted as having two moments.
        name = getattr(kind, "__name__", "").lower()
        return name if name in ("adafactor", "muon") else "adamw"
    name = getattr(trainer.args.optim, "value", trainer.args.optim)
    if name not in _OPTIMIZERS:
        raise BadInputError(
            f"optim={name!r} does not work on shards; use one of {', '.join(_OPTIMIZERS)}"
        )
    return _OPTIMIZERS[name]


def _leave_recomputation_to_the_plan(trainer: Any) -> None:
    """DPO would switch it off and on at each step, and each change has the model captured."""
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        if hasattr(trainer.args, name):
            setattr(trainer.args, name, False)
    for module in trainer.model.modules():
        if vars(module).get("gradient_checkpointing") is True:
            module.gradient_checkpointing = False
        if vars(module).get("_require_grads_hooks"):
            module.disable_input_require_grads()


def _plan(model: nn.Module, example: Arguments, options: dict[str, Any], steps: int) -> Plan:
    layout, given = options.pop("layout", None), options.pop("plan", None)
    if given is not None and layout is not None:
        raise BadInputError("give either layout or plan")
    if given is not None:
        given = step_plan.for_one_call(given, options["batch"])
        return _api.evaluate(model, example, plan=given, **options)
    if layout is not None:
        layout = step_plan.choices_for_one_call(layout, steps)
        return _api.evaluate(model, example, layout=layout, **options)
    options["fix"] = step_plan.choices_for_one_call(options.get("fix"), steps)
    return _api.plan(model, example, **options)


def _plan_reference(trainer: Any, example: Arguments, options: Mapping[str, Any]) -> Plan:
    """It only runs forward, so its weights are spread over all ranks."""
    model = trainer.ref_model
    calls.make_selective(model)
    kept = ("cluster", "batch", "keep_outputs", "memory", "reserve", "nic_gbps", "rules")
    own = {key: options[key] for key in kept if key in options}
    dtype = "bf16" if flags.is_recipe(options["dtype"]) else options["dtype"]
    example = {name: x for name, x in example.items() if name != "output_router_logits"}
    return _api.evaluate(model, example, layout="zero=3", inference=True, dtype=dtype, **own)


def _apply(trainer: Any, plan: Plan, model: nn.Module, own: calls.Calls, **options: Any) -> None:
    plan.apply(model, device=trainer.args.device, feed="rows", **options)
    ranks = DataParallel(model, widens=trainer.accelerator.native_amp)
    data_parallel.wrap_forward(model, functools.partial(own.run, ranks))
    accelerator.adopt(trainer.accelerator, model)


def _shard(trainer: Any, own: calls.Calls, options: dict[str, Any]) -> Plan:
    model, steps = trainer.model, trainer.args.gradient_accumulation_steps
    init, seq = options.pop("init", None), flags.sizes(seq=options.pop("seq", None))[1]
    example = largest_call.find(trainer, own, seq)
    rows = len(next(iter(data_parallel.batched(example).values()))) * _ranks()
    if flags.sizes(options.get("batch"), seq)[0] not in (None, rows * steps):
        raise BadInputError(
            f"batch is {options['batch']}, but the trainer's global batch has {rows * steps} rows; "
            "leave it out"
        )
    options |= {"batch": rows, "keep_outputs": True}
    reference, theirs = getattr(trainer, "ref_model", None), None
    if isinstance(reference, nn.Module):
        theirs = _plan_reference(trainer, example, options)
        left = int(theirs._fields["cost"]["memory_limit_bytes"]) - theirs.peak_memory_bytes
        options |= {"memory": f"{max(left, 1)}B", "reserve": None}
    calls.make_selective(model)
    plan = _plan(model, example, options, steps)
    # A model in 16 bits is trained in 16 bits, as the trainer would.
    is_wide = any(x.requires_grad and x.itemsize >= 4 for x in model.parameters())
    _apply(trainer, plan, model, own, init=init, master_weights=is_wide)
    if isinstance(reference, nn.Module) and theirs:
        _apply(trainer, theirs, reference, own)
    seconds = 0.0
    if not getattr(trainer, "precompute_ref_logps", True):
        seconds = theirs.step_seconds if theirs else step_plan.forward_seconds(plan)
    return step_plan.of_calls(plan, steps, seconds, theirs.peak_memory_bytes if theirs else 0)


def _job(trainer: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The keywords, with what they leave out taken from the trainer or from their plan."""
    options = {key: x for key, x in given.items() if x is not None}
    usual = {"cluster": "local", "dtype": accelerator.compute_dtype(trainer.accelerator)}
    if "plan" in options:
        saved = options["plan"] = _api._as_plan(options["plan"])
        usual |= carrying.job_of(saved)
        if "reserve" in options or "cluster" in options:
            usual["memory"] = None
        if flags.is_recipe(recipe := saved._fields["options"]["dtype"]):
            usual["dtype"] = recipe
    if "optimizer" not in options:
        usual["optimizer"] = _optimizer(trainer)
    return usual | options


def parallelize_trainer(trainer: Any, given: dict[str, Any]) -> Plan:
    _check(trainer)
    from shardwright._trainers.sharded_trainer import adopted

    options, own, model = _job(trainer, given), calls.Calls(trainer), trainer.model
    is_sft = "sft" in getattr(trainer, "_tag_names", ()) and calls.is_stock(trainer, "compute_loss")
    models = [x for x in (model, getattr(trainer, "ref_model", None)) if isinstance(x, nn.Module)]
    forwards = [(x, x.forward) for x in models]
    # This takes off Accelerate's autocast. Its unwrap_model would take TRL's head off too.
    for each in models:
        vars(each)["forward"] = vars(each).pop("_original_forward", each.forward)
    modes = [(module, module.training) for module in model.modules()]
    _leave_recomputation_to_the_plan(trainer)
    library = sys.modules["transformers.trainer"]
    tokenizers = (library.PreTrainedTokenizerBase, library.ProcessorMixin)
    if isinstance(trainer.processing_class, tokenizers) and hasattr(model, "config"):
        library.align_special_tokens(model, trainer.processing_class)  # As `train` will.
    try:
        with (
            adopted(trainer, own),
            _with_world_size(),
            torch.enable_grad(),
            neftune.applied(trainer),
        ):
            plan = _shard(trainer, own, options)
    except BaseException:
        for each, forward in forwards:
            if "_shardwright" not in vars(each):
                vars(each)["forward"] = forward
        raise
    finally:
        for module, mode in modes:
            module.training = mode
    if is_sft:
        trainer.compute_loss = functools.partial(own.compute_loss, trainer.compute_loss)
    for text in plan.warnings:
        warnings.warn(text, stacklevel=3)
    return plan
