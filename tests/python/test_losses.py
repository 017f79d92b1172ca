"""Losses that are more than a mean, in micro-batches."""

import copy

import models
import pytest
import torch
from checkout import slow
from ranks import close, on_ranks, whole_gradients
from torch import nn
from torch.nn import functional as F  # noqa: N812

import shardwright as sw
from shardwright._runtime import staged


def masked_means(model, logits, labels, mask, items):
    """All that one pass serves."""
    each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(mask)
    weights = mask / mask.sum().clamp(min=1)
    centred = labels - (labels * weights).sum()
    terms = [
        (each * mask).sum() / (mask.sum() + 1e-8),
        0.5 * (each * (1 - mask)).sum() / (1 - mask).sum().clamp(min=1),
        F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / items,
        1e-2 * (logits.logsumexp(-1).square() * weights).sum(),
        (each * centred / (centred.square().mean() + 1e-6).sqrt()).mean(),
        model.gain.exp() * logits.square().mean() - model.gain + 1,
        1e-2 * model.embed.weight.square().sum(),
    ]
    hits = ((logits.argmax(-1) == labels) * mask).sum()
    model.hits += hits
    return {"loss": sum(terms), "accuracy": hits / mask.sum(), "first": terms[0], "z": terms[3]}


def products_of_means(model, logits, labels, mask, items):
    chosen = F.one_hot(logits.argmax(-1), 12).double().mean((0, 1))
    balance = (chosen * logits.softmax(-1).mean((0, 1))).sum()
    root = ((logits.square().mean(-1) * mask).sum() / mask.sum()).sqrt()
    return {"loss": balance + root * model.gain, "first": root, "z": model.gain.square()}


class Scored(models.Stack):
    def __init__(self, loss):
        super().__init__(layers=3)
        self.loss = loss
        self.register_buffer("hits", torch.zeros(()))

    def forward(self, ids, labels, mask, items):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.loss(self, self.head(x), labels, mask, items)


def scored_inputs():
    mask = (torch.arange(3) < torch.tensor([0, 3, 1, 0, 2, 3, 0, 1, 1, 0, 3, 2])[:, None]).double()
    return models.stack_inputs(batch=12) | {"mask": mask, "items": torch.tensor(17)}


@pytest.mark.parametrize(
    ("loss", "layout", "sweeps"),
    [
        (masked_means, "dp=2,micro_batches=3,zero=1,recompute=full", 1),
        pytest.param(masked_means, "pp=2,micro_batches=4,schedule=zbv", 1, marks=slow),
        pytest.param(products_of_means, "dp=2,micro_batches=3,zero=3", 2, marks=slow),
        (products_of_means, "pp=2,micro_batches=2,schedule=zero-bubble,recompute=full", 2),
    ],
)
def test_any_function_of_sums_is_the_whole_batchs(loss, layout, sweeps, monkeypatch):
    model, inputs = Scored(loss).double(), scored_inputs()
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout=layout)
    assert any("run forward once more" in text for text in plan.warnings) == (sweeps == 2)
    counted, sweep = [], staged.Run._sweep
    monkeypatch.setattr(staged.Run, "_sweep", lambda *a, **k: [counted.append(1), sweep(*a, **k)])

    def steps(model):
        found, counts = [], []
        for scale, others in ((1, 0), (0.25, 0), (1, 0.3), (2, 0.3), (4, 0.3)):
            result = model(**inputs)
            total = result["loss"]
            total = total + others * (result["first"] - result["z"]) if others else total
            (scale * total).backward()
            found.append(({k: x.detach() for k, x in result.items()}, whole_gradients(model)))
            counts.append(len(counted))
            model.zero_grad()
            counted.clear()
        with torch.no_grad():
            return [*found, model(**inputs), model.hits], [*counts, len(counted)]

    wanted = steps(copy.deepcopy(model))[0]
    for found, counts in on_ranks(2, lambda: steps(plan.apply(model))):
        close(found, wanted, rtol=1e-9, atol=1e-11)
        # Another loss costs a step once, and then a forward pass once.
        assert counts == [sweeps, sweeps, sweeps + 1, 2, sweeps, 1]


@pytest.mark.parametrize(
    ("masked", "layout"),
    [(True, "ep=2,micro=2,zero=1"), pytest.param(False, "pp=2,micro=2", marks=slow)],
)
def test_a_routers_balancing_loss_is_the_whole_batchs(masked, layout):
    model, inputs = models.build("mixtral")[0], models.token_inputs(8, 7)
    model.router_aux_loss_coef = 1.0
    model.set_experts_implementation("eager")
    if masked:
        inputs["attention_mask"] = (torch.arange(7) <= torch.arange(8)[:, None]).long()
        inputs["num_items_in_batch"] = torch.tensor(33)
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout=layout)
    assert plan.micro_batches > 1
    short = {key: x[:3, :5] if x.dim() else x for key, x in inputs.items()}

    def steps(model):
        losses = [sw.step(model, each) for each in (inputs, short)]
        return losses, whole_gradients(model)

    found = on_ranks(2, lambda: steps(plan.apply(model)))
    losses = [model(**each).loss for each in (inputs, short)]
    sum(losses).backward()
    close(found, [(losses, whole_gradients(model))] * 2)


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda net, x: ((y := net.linear(x)) - y.mean(0)).square().mean(), "sub"),
        (lambda net, x: net.linear(x).amax(0).sum(), "reduce_max"),
        (lambda net, x: net.linear(x)[net.rows].sum(), "gather"),
    ],
)
def test_samples_that_meet_otherwise_are_refused(function, operator):
    model = models.Net(function, rows=nn.Buffer(torch.tensor([3, 0, 1])))
    with pytest.raises(sw.BadInputError, match=f"'{operator}' needs the whole batch"):
        sw.evaluate(model, torch.ones(4, 6), cluster="1xH100", layout="micro_batches=2")
