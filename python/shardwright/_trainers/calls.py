"""Turns a trainer's calls of its model into those that the plan is made for."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from shardwright._trainers.data_parallel import COUNT, Arguments, DataParallel, Run

_RETURNS = "shardwright_returns"
# Flash attention's, for one rank's rows. A plan keeps packed sequences apart by their positions.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_FUSED = "fused_lm_head"  # Asks TRL's head for the scores of each token.


def _select(forward: Callable[..., Any], names: Sequence[str], /, *args: Any, **kwargs: Any) -> Any:
    """Arguments go on by their `names`, as a trainer passes them. TRL looks for the mask there."""
    returns = kwargs.pop(_RETURNS, "all")
    if len(args) <= len(names):
        args, kwargs = (), dict(zip(names, args, strict=False)) | kwargs
    result = forward(*args, **kwargs)
    if returns == "all":
        return result
    if not isinstance(result, Mapping):
        return result[:1] if isinstance(result, tuple | list) else result
    kept = {key: x for key, x in result.items() if (key == "loss") == (returns == "loss")}
    if _FUSED in kwargs and returns == "loss":  # Its other results are small, and TRL logs them.
        kept = {key: x if key in kept else x.detach() for key, x in result.items()}
    kind: Any = type(result)
    return (kind(**kept) if dataclasses.is_dataclass(result) else kept) if kept else result


def make_selective(model: nn.Module) -> None:
    """Lets a call say which results it needs. The others then take no memory, and a plan with
    micro-batches knows which loss to run its backward passes for."""
    signature = inspect.signature(model.forward)
    own = inspect.Parameter(_RETURNS, inspect.Parameter.KEYWORD_ONLY, default="all")
    parameters = sorted([*signature.parameters.values(), own], key=lambda each: each.kind)
    named = itertools.takewhile(lambda each: each.kind == each.POSITIONAL_OR_KEYWORD, parameters)
    selective: Any = functools.partial(_select, model.forward, tuple(each.name for each in named))
    selective.__signature__ = signature.replace(parameters=parameters)
    vars(model)["forward"] = selective


def is_stock(trainer: Any, method: str) -> bool:
    """Whether the trainer has that method as its library wrote it."""
    home = getattr(getattr(trainer, method), "__module__", None) or ""
    return home.partition(".")[0] in ("transformers", "trl")


def _uses_own_loss(trainer: Any) -> bool:
    """Whether the trainer's loss is the one that the model returns, or for SFT equals it."""
    replaced = trainer.compute_loss_func is not None or trainer.label_smoother is not None
    if replaced or not is_stock(trainer, "compute_loss"):
        return False
    if not trainer.compute_loss.__module__.startswith("trl."):
        return True
    return trainer.args.loss_type == "nll" and bool(trainer.args.average_tokens_across_devices)


class Calls:
    """Knows which of the trainer's steps is running."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._own_loss = trainer, _uses_own_loss(trainer)
        self._loss_only = self._evaluates = False
        self._count: Tensor | None = None
        self._loss: Tensor | None = None  # The model's own, of SFT's last call.

    @contextlib.contextmanager
    def step(self, loss_only: bool, evaluates: bool, count: Tensor | None = None) -> Iterator[None]:
        before = self._loss_only, self._evaluates, self._count
        self._loss_only, self._evaluates = loss_only and self._own_loss, evaluates
        self._count = count
        try:
            yield
        finally:
            self._loss_only, self._evaluates, self._count = before

    def planned(self, named: Mapping[str, Any]) -> Arguments:
        own = dict(named)
        if "position_ids" in own:
            own = {name: x for name, x in own.items() if name not in _BOUNDARIES}
        if self._evaluates:  # The count is that of this batch, so the loss is a mean.
            own.pop(COUNT, None)
        if not own.get(_FUSED):
            return own | {_RETURNS: "loss"} if self._loss_only and not self._is_trls else own
        if not self._loss_only or self._count is None:
            return own | {_RETURNS: "scores"}
        if own.get("output_router_logits"):
            steps = getattr(self._trainer, "current_gradient_accumulation_steps", None)
            steps = steps or self._trainer.args.gradient_accumulation_steps
            own["router_aux_loss_coef"] = self._trainer.router_aux_loss_coef / steps
        return own | {COUNT: self._count, _RETURNS: "loss"}

    @property
    def _is_trls(self) -> bool:
        return "trl" in getattr(self._trainer, "_tag_names", ())

    def _real_rows(self) -> int | None:
        """Accelerate fills the last batch with repeats, which would count in the loss."""
        state = self._trainer.accelerator.gradient_state
        is_filled = state.end_of_dataloader and state.remainder > 0
        drops = self._evaluates and self._own_loss and not self._is_trls
        return int(state.remainder) if is_filled and drops else None

    def run(self, ranks: DataParallel, model: nn.Module, run: Run, named: Arguments) -> Any:
        own, is_global = self.planned(named), self._trainer.args.average_tokens_across_devices
        if COUNT in named and COUNT in own and not is_global:  # Each rank has counted its own.
            own[COUNT] = self._trainer.accelerator.reduce(own[COUNT].clone(), "sum")
        result = ranks(model, run, own, self._real_rows())
        if own.get(_RETURNS) == "scores":
            return self._with_loss(model, result, named)
        if own.get(_FUSED):
            self._loss = result.loss
        elif COUNT in named and COUNT not in own and is_global:
            return _with_loss_scaled(result, 1 / dist.get_world_size())  # The trainer undoes that.
        elif COUNT in own and not is_global:
            return _with_loss_scaled(result, dist.get_world_size())
        return result

    @staticmethod
    def _with_loss(model: Any, result: Any, named: Arguments) -> Any:
        """As TRL's head makes it, from this rank's scores."""
        loss = -result.log_probs.sum() / named.get(COUNT, result.label_mask.sum().clamp(min=1))
        if result.aux_loss is not None:
            usual = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
            loss = loss + named.get("router_aux_loss_coef", usual) * result.aux_loss
        return dataclasses.replace(result, loss=loss)

    def compute_loss(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """SFT's loss, with the gradient of the model's own. Micro-batches can then go backward at
        once, and not only after all have gone forward."""
        result = stock(*args, **kwargs)
        own, self._loss = self._loss, None
        if own is None or not isinstance(result, Tensor):
            return result
        return result.detach() + (own - own.detach()) * dist.get_world_size()


def _with_loss_scaled(result: Any, factor: float) -> Any:
    if isinstance(result, tuple | list):
        return type(result)([result[0] * factor, *result[1:]]) if result[0].dim() == 0 else result
    if isinstance(result, dict) and isinstance(result.get("loss"), Tensor):
        result["loss"] = result["loss"] * factor
    return result
