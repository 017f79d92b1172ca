"""Windows, split queries, padding and documents need no mask of queries times keys."""

import gc

import models
import pytest
import torch
import transformers as hf
from checkout import slow
from ranks import (
    Collectives,
    LiveBytes,
    as_fake_rank,
    close,
    on_ranks,
    planned_collectives,
    whole_gradients,
)
from torch import nn
from torch.nn import functional as F  # noqa: N812

import shardwright as sw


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


def packed_or_padded(kind, batch, length):
    inputs, places = models.token_inputs(batch, length), torch.arange(length)
    if kind == "packed":
        sizes = torch.arange(batch)[:, None] + length // 3
        return inputs | {"position_ids": places % sizes, "use_cache": False}
    # On the right, on the left, and not at all.
    valid = torch.stack([places < length // 2, places > length // 4, places >= 0])
    return inputs | {"attention_mask": valid[torch.arange(batch) % 3].long()}


def mistral(window=None, **sizes):
    torch.manual_seed(0)
    config = hf.MistralConfig(**models.DECODER | sizes, sliding_window=window)
    return hf.MistralForCausalLM(config)


@pytest.mark.parametrize(
    ("kind", "window", "layout"),
    [
        ("padded", None, "dp=1"),
        pytest.param("packed", 300, "dp=1", marks=slow),
        ("packed", None, "cp=4"),
    ],
)
def test_padding_and_documents_take_the_memory_that_was_planned(kind, window, layout):
    model, inputs = mistral(window), packed_or_padded(kind, 2, 2048)
    ranks = int(layout[-1])
    plan = sw.evaluate(model, inputs, cluster=f"{ranks}xH100", layout=layout, optimizer="sgd")
    shapes = [x["shape"] for op in plan.to_dict()["operators"] for x in op["inputs"]]
    assert max(shape.count("2048") for shape in shapes) == 1
    with as_fake_rank(0, ranks):
        plan.apply(model, feed="batch")
        with LiveBytes(list(model.parameters())) as live:
            sw.step(model, inputs)
    assert 0.85 < live.peak / plan.peak_memory_bytes < 1.05


@pytest.mark.parametrize(
    ("kind", "window", "length"),
    [("padded", None, 12), ("packed", None, 13), pytest.param("packed", 3, 12, marks=slow)],
)
def test_a_ring_gives_the_unsharded_step_by_the_plans_collectives(kind, window, length):
    model, inputs = mistral(window).double(), packed_or_padded(kind, 3, length)
    plan = sw.evaluate(model, inputs, cluster="3xH100", layout="cp=3")
    assert sum(x["count"] for x in plan.to_dict()["collectives"] if "SEND" in x["kind"]) == 24

    def on_rank():
        plan.apply(model, feed="batch")
        with Collectives() as seen:
            model(**inputs).loss.backward()
        return whole_gradients(model), seen.counts

    found, collectives = on_ranks(3, on_rank)[0]
    model(**inputs).loss.backward()
    close(found, whole_gradients(model))
    assert length % 3 or collectives == planned_collectives(plan)


def test_a_hand_written_mask_is_taken_apart_only_if_nothing_is_lost():
    class Masked(nn.Module):
        def __init__(self, mask):
            super().__init__()
            self.mask, self.linear = mask, nn.Linear(4, 4)

        def forward(self, x, ids):
            y = self.linear(x)[:, None]
            return F.scaled_dot_product_attention(y, y, y, self.mask(ids))

    def same(ids):
        return ids[:, :, None] == ids[:, None, :]

    def causal():
        return torch.ones(5, 5, dtype=torch.bool).tril()

    def padded(ids):
        return causal() & (ids != 0)[:, None, None]

    masks = {
        lambda ids: (same(ids) & causal() & (ids != 0)[:, None]).unsqueeze(1): 1,
        lambda ids: same(ids)[:, None]: 1,
        lambda ids: (causal() | same(ids))[:, None]: 5,
        lambda ids: causal() & (ids != 0)[:, None, :, None]: 5,
        lambda ids: causal().T & (ids != 0)[:, None, None]: 5,
        lambda ids: torch.where(padded(ids), 0, torch.finfo().min): 5,
    }
    inputs = torch.randn(2, 5, 4), torch.tensor([[0, 1, 1, 0, 2], [-3, 4, -3, 4, 4]])
    for mask, rows in masks.items():
        model = Masked(mask)
        wanted, plan = model(*inputs), sw.evaluate(model, inputs, cluster="1xH100", layout="dp=1")
        (op,) = (op for op in plan.to_dict()["operators"] if op["type"] == "attention")
        assert int(op["inputs"][3]["shape"][2]) == rows
        with as_fake_rank(0, 1):
            close(plan.apply(model)(*inputs), wanted)
