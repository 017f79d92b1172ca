"""NEFTune's noise on the embeddings, in a form that one graph has for every length."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn


def _add_noise(alpha: float, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """transformers' own hook makes a Python number of the length."""
    if not module.training:
        return output
    count = torch.ones(output.shape[1], device=output.device).sum() * output.shape[2]
    return output + torch.zeros_like(output).uniform_(-alpha, alpha) * count.rsqrt()


@contextlib.contextmanager
def applied(trainer: Any) -> Iterator[None]:
    """Inside, the model has the noise that the trainer asks for, and the trainer adds none."""
    if trainer.neftune_noise_alpha is None:
        yield
        return
    hook = functools.partial(_add_noise, trainer.neftune_noise_alpha)
    with (
        trainer.model.get_input_embeddings().register_forward_hook(hook),
        mock.patch.object(trainer, "neftune_noise_alpha", None),
    ):
        yield
