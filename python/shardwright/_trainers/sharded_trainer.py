"""The methods of transformers' Trainer that a sharded model needs in another form."""

import contextlib
import importlib
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist

from shardwright._runtime import whole_step
from shardwright._trainers import neftune
from shardwright._trainers.accelerator import plain_optimizer
from shardwright._trainers.calls import Calls
from shardwright._weights import checkpoints, collective

_library: Any = importlib.import_module("transformers.trainer")


class ShardedTrainer(_library.Trainer):  # type: ignore[misc]
    """It goes just above Trainer in a trainer's classes, so that their own methods still run."""

    _shardwright_calls: Calls

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with neftune.applied(self):
            return super().train(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        with (
            self._shardwright_calls.step(True, evaluates=False, count=num_items_in_batch),
            whole_step.backward_follows(),
        ):
            return super().training_step(model, inputs, num_items_in_batch)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        loss_only = (
            self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        )
        stock = type(self).prediction_step.__module__.startswith("transformers.")
        with self._shardwright_calls.step(bool(loss_only) and stock, evaluates=True):
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, *args, **kwargs
            )

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if state_dict is not None and not any(
            hasattr(x, "device_mesh") for x in state_dict.values()
        ):
            super()._save(output_dir, state_dict)
            return
        if not self.is_in_train:  # Scripts often save on the first rank alone.
            collective.meet("save_model")
        checkpoints.save_model(self.model, folder)
        with collective.failing_together():
            if self.args.should_save:
                tokenizer = getattr(self.data_collator, "tokenizer", None)
                own = tokenizer if self.processing_class is None else self.processing_class
                if own is not None:
                    own.save_pretrained(folder)
                torch.save(self.args, folder / _library.TRAINING_ARGS_NAME)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpoints.save_optimizer(self.model, plain_optimizer(self.optimizer), output_dir)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _library.SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        """The trainer's own state comes next, and marks the checkpoint as complete."""
        with collective.failing_together():
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        checkpoints.load_model(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        dist.barrier()
        checkpoints.load_model(self.model, self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not checkpoints.has_optimizer(checkpoint):
            return
        checkpoints.load_optimizer(self.model, plain_optimizer(self.optimizer), checkpoint)
        state = torch.load(Path(checkpoint, _library.SCHEDULER_NAME), weights_only=True)
        self.lr_scheduler.load_state_dict(state)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """A rank that the saved run did not have takes the first one's."""
        rank = f"_{self.args.process_index}" if self.args.world_size > 1 else ""
        paths = [Path(checkpoint or "", f"rng_state{each}.pth") for each in (rank, "_0", "")]
        found = next((path for path in paths if checkpoint and path.is_file()), None)
        if found in (None, paths[0]):
            super()._load_rng_state(checkpoint)
            return
        with _library.safe_globals():
            saved = torch.load(str(found), weights_only=True)
        random.setstate(saved["python"])
        numpy.random.set_state(saved["numpy"])
        torch.set_rng_state(saved["cpu"])
        device = self.args.device
        if device.type != "cpu" and (own := saved.get(device.type)) is not None:
            own = own[0] if isinstance(own, list) else own
            torch.get_device_module(device).set_rng_state(own, device)


@contextlib.contextmanager
def adopted(trainer: Any, calls: Calls) -> Iterator[None]:
    """Gives the trainer these methods, and takes them back if planning fails."""
    kind = type(trainer)
    bases = (ShardedTrainer,) if kind is _library.Trainer else (kind, ShardedTrainer)
    trainer.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    trainer._shardwright_calls = calls
    try:
        yield
    except BaseException:
        trainer.__class__ = kind
        del trainer._shardwright_calls
        raise
