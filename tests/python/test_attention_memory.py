"""Attention over a window or a part of the queries needs no mask of queries times keys."""

import gc
from unittest import mock

import pytest
import torch
from ranks import LiveBytes, as_fake_rank, close
from torch import nn
from torch.nn import functional as F  # noqa: N812

import shardwright as sw
from shardwright._runtime.kernels import attention

GPU = torch.device("cuda")


class Attending(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window, self.qkv = window, nn.ModuleList(nn.Linear(32, 32) for _ in "qkv")

    def forward(self, x):
        q, k, v = (own(x).unflatten(2, (2, 16)).transpose(1, 2) for own in self.qkv)
        behind = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        mask = (behind >= 0) & (behind < self.window)
        return {"loss": F.scaled_dot_product_attention(q, k, v, mask).square().mean()}


@pytest.mark.parametrize(("window", "ranks"), [(4096, 2), (1024, 1), (1500, 2)])
def test_a_long_sequence_takes_the_memory_that_was_planned(window, ranks):
    model, x = Attending(window), torch.randn(1, 4096, 32)
    pin = {"attention": "S(2)"} if ranks > 1 else {}
    plan = sw.plan(model, x, cluster=f"{ranks}xH100", mesh=(ranks,), pin=pin)
    with as_fake_rank(ranks - 1, ranks), LiveBytes() as live:
        plan.apply(model)
        gc.collect()
        live.peak = live.live  # What it has kept.
        sw.step(model, x)
    assert live.peak < 1.1 * plan.peak_memory_bytes


@pytest.mark.parametrize("window", [3, 11])
def test_the_masks_for_a_gpu_have_aligned_rows_and_the_same_result(window):
    model, x = Attending(window).double(), torch.randn(2, 29, 32).double()
    wanted, plan = model(x)["loss"], sw.plan(model, x, cluster="1xH100")
    with (
        as_fake_rank(0, 1),
        mock.patch.object(attention, "_mask_step", lambda _, own=attention._mask_step: own(GPU)),
        mock.patch.object(attention, "_fused", wraps=attention._fused) as fused,
    ):
        close(plan.apply(model)(x)["loss"], wanted)
    masks = [mask for call in fused.call_args_list for mask in call.args[0][3:]]
    assert {(mask.stride(), mask.storage_offset()) for mask in masks} == {((8, 1), 0)}
