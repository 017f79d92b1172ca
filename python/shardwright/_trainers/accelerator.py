"""Has Accelerate take a sharded model. That library is not imported."""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardwright._errors import BadInputError, PlanMismatchError
from shardwright._runtime import forward, training
from shardwright._trainers import data_parallel
from shardwright._trainers.data_parallel import Arguments, DataParallel, Run
from shardwright._weights import checkpoints, collective

_OTHER_ENGINES = {
    "DEEPSPEED": "DeepSpeed",
    "FSDP": "FSDP",
    "MEGATRON_LM": "Megatron-LM",
    "XLA": "XLA",
}


def _is_sharded(model: Any) -> bool:
    return getattr(model, "_shardwright", None) is not None


def plain_optimizer(optimizer: Any) -> Any:
    while type(optimizer).__module__.startswith("accelerate."):
        optimizer = optimizer.optimizer
    return optimizer


def check(accelerator: Any, ranks: int) -> None:
    """Refuses what would shard the model a second time, or load data for other `ranks`."""
    state, config = accelerator.state, accelerator.parallelism_config
    engine = _OTHER_ENGINES.get(accelerator.distributed_type.name)
    engine = engine or ("FSDP" if getattr(state, "fsdp_plugin", None) else None)
    engine = engine or ("a parallelism_config" if config and config.total_size > 1 else None)
    if engine:
        raise BadInputError(
            f"{engine} is switched on, and would shard the model a second time; remove it from "
            "the arguments and from Accelerate's config"
        )
    if accelerator.mixed_precision == "fp8":
        raise BadInputError("Accelerate's fp8 replaces layers; use bf16, and plan with dtype='fp8'")
    if accelerator.num_processes != ranks:
        raise BadInputError(
            f"the job has {ranks} ranks, but Accelerate sees {accelerator.num_processes}, so each "
            "would load all the data; on CPU ranks, pass use_cpu=True or Accelerator(cpu=True)"
        )
    if state.dynamo_plugin.backend.name != "NO":
        warnings.warn(
            "torch.compile is not applied around a sharded model; plan with settings='compile=1'",
            stacklevel=4,
        )


def compute_dtype(accelerator: Any) -> torch.dtype | None:
    """That of its autocast, if it has one."""
    types = {"bf16": torch.bfloat16, "fp16": torch.float16}
    return types[accelerator.mixed_precision] if accelerator.native_amp else None


def _holds(model: nn.Module, optimizer: Any) -> bool:
    own = {id(x) for x in model.parameters()}
    return any(id(x) in own for group in optimizer.param_groups for x in group["params"])


class _ShardedState:
    """Saves and loads sharded models and their optimizers, in place of Accelerate's rank 0."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator, self._optimizers = accelerator, list[Any]()
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)
        for name in ("save_state", "load_state"):
            usual = getattr(accelerator, name)
            setattr(accelerator, name, functools.wraps(usual)(functools.partial(self._run, usual)))

    def _run(self, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """No hook can take an optimizer off Accelerate's list."""
        accelerator = self._accelerator
        self._optimizers, models = (
            accelerator._optimizers,
            [*filter(_is_sharded, accelerator._models)],
        )
        accelerator._optimizers = [
            x for x in self._optimizers if not any(_holds(m, x) for m in models)
        ]
        try:
            result = usual(*args, **kwargs)
        finally:
            accelerator._optimizers = self._optimizers
        dist.barrier()
        return result

    def _each(self, root: str) -> Iterable[tuple[nn.Module, Path, list[tuple[Any, Path]]]]:
        """A model, its folder, and its optimizers with theirs."""
        models = self._accelerator._models
        for i, model in enumerate(models):
            if _is_sharded(model):
                folder = Path(root) if len(models) == 1 else Path(root, f"model_{i}")
                own = [plain_optimizer(x) for x in self._optimizers if _holds(model, x)]
                folders = [folder / f"optimizer_{j}" if j else folder for j in range(len(own))]
                yield model, folder, list(zip(own, folders, strict=True))

    def _save(self, models: Any, weights: list[dict[str, Any]], root: str) -> None:
        weights[:] = [x for x in weights if not any(isinstance(y, DTensor) for y in x.values())]
        for model, folder, optimizers in self._each(root):
            checkpoints.save_model(model, folder)
            for optimizer, place in optimizers:
                checkpoints.save_optimizer(model, optimizer, place)

    def _load(self, models: list[nn.Module], root: str) -> None:
        models[:] = [model for model in models if not _is_sharded(model)]
        for model, folder, optimizers in self._each(root):
            checkpoints.load_model(model, folder)
            for optimizer, place in optimizers:
                checkpoints.load_optimizer(model, optimizer, place)


def _clip_grad_norm(
    accelerator: Any,
    usual: Callable[..., Any],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2,
) -> Any:
    """With one collective, and not one for each parameter."""
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    named = {id(x) for x in given if x.requires_grad}
    for model in filter(_is_sharded, accelerator._models):
        if (
            norm_type == 2
            and max_norm > 0
            and named == {id(x) for x in model.parameters() if x.requires_grad}
        ):
            accelerator.unscale_gradients()
            return training.clip_grad_norm_(model, max_norm).float()
    return usual(given, max_norm, norm_type)


def _save_model(
    usual: Callable[..., Any], model: Any, save_directory: Any, *args: Any, **kwargs: Any
) -> None:
    if _is_sharded(model):
        collective.meet("save_model")
        checkpoints.save_model(model, save_directory)
    else:
        usual(model, save_directory, *args, **kwargs)


def _save(usual: Callable[..., Any], obj: Any, f: Any, safe_serialization: bool = False) -> None:
    """Accelerate would write only the first rank's shards."""
    if not any(isinstance(x, DTensor) for x in pytree.tree_leaves(obj)):
        usual(obj, f, safe_serialization=safe_serialization)
        return
    if not isinstance(f, str | os.PathLike):
        raise BadInputError("a sharded model's tensors are saved to a path, not to an open file")
    collective.meet("Accelerator.save")
    checkpoints.save_tensors(obj, Path(f), safe_serialization)


def adopt(accelerator: Any, model: nn.Module) -> None:
    """Accelerate leaves a model that has this mark as it is: no DDP, and no autocast."""
    vars(model)["_is_accelerate_prepared"] = True
    if "_shardwright_state" not in vars(accelerator):
        vars(accelerator).update(
            _shardwright_state=_ShardedState(accelerator),
            clip_grad_norm_=functools.partial(
                _clip_grad_norm, accelerator, accelerator.clip_grad_norm_
            ),
            save_model=functools.partial(_save_model, accelerator.save_model),
            save=functools.partial(_save, accelerator.save),
        )


class _Feeding:
    """A script that prepares no loader may go on feeding the whole batch, or the plan's rows."""

    def __init__(self, accelerator: Any, model: nn.Module) -> None:
        self._accelerator = accelerator
        self._as_under_ddp: bool | None = None
        self._ranks = DataParallel(model, widens=accelerator.native_amp)

    def __call__(self, model: nn.Module, run: Run, named: Arguments) -> Any:
        forward.of(model).keep_outputs_without_gradients()
        if self._as_under_ddp is None:
            first = next(iter(data_parallel.batched(named).values()))
            rows = sum(collective.from_all(len(first)))
            is_divided = rows <= self._ranks.batch and not isinstance(first, DTensor)
            self._as_under_ddp = bool(self._accelerator._dataloaders) or is_divided
        return self._ranks(model, run, named) if self._as_under_ddp else run(**named)


def _prepare(accelerator: Any, model: nn.Module) -> None:
    check(accelerator, dist.get_world_size())
    if (dtype := compute_dtype(accelerator)) and forward.of(model).factory.has_fp32_weights:
        raise PlanMismatchError(
            f"Accelerate's mixed precision is {accelerator.mixed_precision}, but the plan computes "
            f"in torch.float32; plan with dtype={dtype}"
        )
    if not vars(model).get("_is_accelerate_prepared"):
        data_parallel.wrap_forward(model, _Feeding(accelerator, model))
    adopt(accelerator, model)


def teach_accelerate() -> None:
    """It has no extension point for a model that something else has sharded."""
    kind = getattr(sys.modules.get("accelerate"), "Accelerator", None)
    if kind is None or hasattr(kind.prepare, "takes_sharded_models"):
        return

    def taking_sharded_models(usual: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(usual)
        def prepare(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
            for each in (*args, *kwargs.values()):
                model = getattr(each, "_orig_mod", each)
                if isinstance(model, nn.Module) and _is_sharded(model):
                    _prepare(accelerator, model)
            return usual(accelerator, *args, **kwargs)

        vars(prepare)["takes_sharded_models"] = True
        return prepare

    kind.prepare = taking_sharded_models(kind.prepare)
    kind.prepare_model = taking_sharded_models(kind.prepare_model)
