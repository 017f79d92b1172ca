"""Norms, rotary embeddings and losses as fused kernels; the head and the loss in chunks."""

import contextlib
import copy
import functools
from unittest import mock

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
from shardwright._runtime.kernels import compiled

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def decoder(name="Llama", **sizes):
    torch.manual_seed(0)
    config = getattr(hf, f"{name}Config")(**models.DECODER | sizes)
    return getattr(hf, f"{name}ForCausalLM")(config)


def is_chunked(plan):
    return '"chunked": true' in plan.export("schedule")


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("Llama", "dp=1"),
        pytest.param("Gemma", "fused_loss=1", marks=slow if DEVICE == "cpu" else ()),
    ],
)
def test_what_a_gpu_compiles_is_one_graph_for_all_lengths_and_rounds_no_worse(name, layout):
    model, inputs = decoder(name, head_dim=8).to(DEVICE), models.token_inputs(4, 16)
    inputs = {key: x.to(DEVICE) for key, x in inputs.items()}
    exact, narrow = copy.deepcopy(model.bfloat16()).double(), copy.deepcopy(model)
    plan = sw.evaluate(model, inputs, cluster="1xH100", layout=layout)
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    with (
        as_fake_rank(0, 1),
        mock.patch.object(compiled, "fuses", lambda x: type(x) is torch.Tensor),
        torch.compiler.set_stance(force_backend=backend),
    ):
        plan.apply(model, device=DEVICE)
        for each in (model, exact, narrow):
            each(**inputs).loss.backward()
        found, wanted, theirs = map(whole_gradients, (model, exact, narrow))
        assert not torch._dynamo.utils.counters["graph_break"]
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        model(**{key: x[:, :13].contiguous() for key, x in inputs.items()}).loss.backward()
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs <= 2 < graphs

    def error(gradients):
        return sum((gradients[key] - x).norm() / x.norm() for key, x in wanted.items())

    assert error(found) < 1.3 * error(theirs)


class Head(nn.Module):
    """Ways in which people write a head and its loss."""

    def __init__(self, form, **settings):
        super().__init__()
        self.form, self.settings = form, settings
        self.embedding, self.head = nn.Embedding(5, 6), nn.Linear(6, 5, bias=form != "capped")
        self.matrix = nn.Parameter(torch.randn(6, 5))
        self.register_buffer("weights", torch.rand(5) + 0.5)

    def forward(self, ids, labels):
        x, loss = self.embedding(ids), functools.partial(F.cross_entropy, **self.settings)
        if self.form == "shifted":
            scores = self.head(x)[:, :-1].contiguous()
            return {"loss": loss(scores.view(-1, 5), labels[:, 1:].flatten(), self.weights)}
        if self.form == "transposed":
            return {"loss": (loss((x @ self.matrix).transpose(1, 2), labels) * ids).sum()}
        scores = torch.tanh(self.head(x) / 0.7) * 0.7
        return {"loss": loss(scores.flatten(0, 1), labels.flatten())}


@pytest.mark.parametrize(
    "model",
    [
        Head("shifted", label_smoothing=0.1),
        Head("transposed", reduction="none"),
        Head("capped", reduction="sum"),
    ],
    ids=lambda model: model.form,
)
def test_a_head_in_chunks_gives_the_gradients_under_any_split(model):
    labels = torch.randint(5, (3, 7), generator=torch.Generator().manual_seed(0))
    inputs = {"ids": labels.roll(1), "labels": labels.masked_fill(labels == 2, -100)}
    graph, weight = sw.capture(model.double(), inputs), model.form == "transposed"
    scores = "matmul" if weight else "head.linear"
    job = {"cluster": "4xH100", "mesh": (4,), "fix": "fused_loss=1,micro_batches=1"}
    # The last rank has no rows, or no classes.
    plans = [sw.plan(graph, **job, pin={scores: split}) for split in ("S(0)", "S(2)")]
    assert all(map(is_chunked, plans))

    def on_rank():
        found = []
        for own in (plan.apply(copy.deepcopy(model), feed="batch") for plan in plans):
            loss = own(**inputs)["loss"]
            (loss * 0.25).backward(retain_graph=True)
            (loss * 0.75).backward()
            found.append((loss.detach(), whole_gradients(own)))
        return found

    found, loss = on_ranks(4, on_rank)[0], model(**inputs)["loss"]
    loss.backward()
    close(found, [(loss.detach(), whole_gradients(model))] * 2)


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        ("tp=2,sp=1", {}),
        ("pp=2,micro=2,schedule=zbv", {}),
        ("micro=2,zero=3,recompute=full", {"num_items_in_batch": torch.tensor(41)}),
        pytest.param("cp=2", {"num_items_in_batch": torch.tensor(41)}, marks=slow),
    ],
)
def test_a_fused_loss_trains_a_language_model(layout, more):
    model = decoder(tie_word_embeddings=True, vocab_size=64).double()
    inputs = models.token_inputs(8, 16) | more
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout=f"{layout},fused_loss=1")
    assert is_chunked(plan)

    def step():
        output = model(**inputs)
        output.loss.backward()
        return output.loss.detach(), output.logits

    def on_rank():
        plan.apply(model, feed="batch")
        with Collectives() if "tp" in layout else contextlib.nullcontext() as seen:
            loss, logits = step()
        assert logits is None
        assert seen is None or seen.counts == planned_collectives(plan)
        return loss, whole_gradients(model)

    close(on_ranks(2, on_rank)[0], (step()[0], whole_gradients(model)), check_dtype=False)


@pytest.mark.parametrize("dtype", ["bf16", pytest.param("f32", marks=slow)])
def test_a_fused_loss_never_holds_the_scores(dtype):
    model, inputs = decoder(vocab_size=4096), models.token_inputs(4, 128)
    job = {"cluster": "1xH100", "layout": "fused_loss=1", "dtype": dtype, "optimizer": "sgd"}
    plan = sw.evaluate(model, inputs, **job)
    with as_fake_rank(0, 1):
        plan.apply(model)
        with LiveBytes(list(model.parameters())) as live:
            sw.step(model, inputs)
    assert 0.8 < live.peak / plan.peak_memory_bytes < 1.1
    assert live.peak < 4 * 128 * 4096 * 4


def test_logits_that_are_returned_stay_whole_with_a_warning():
    model, inputs = decoder(), models.token_inputs()
    plan = sw.evaluate(model, inputs, cluster="1xH100", layout="fused_loss=1", keep_outputs=True)
    assert any("fused_loss=1 keeps the whole scores" in each for each in plan.warnings)
    wanted = model(**inputs)
    with as_fake_rank(0, 1):
        found = plan.apply(model)(**inputs)
    close((found.loss, found.logits), (wanted.loss, wanted.logits))
