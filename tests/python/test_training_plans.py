"""Micro-batches, pipelines, recomputation, context and experts, on real processes."""

import collections
import copy
import functools

import models
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from checkout import DRAWS, every_other
from random_plans import RandomPlans
from ranks import Collectives, LiveBytes, close, on_ranks, planned_collectives, whole
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.nn import functional as F  # noqa: N812

import shardwright as sw
from shardwright._runtime import offload
from shardwright._spmd.groups import Group


@functools.cache
def prepared(name, layers=4, batch=12, seq=8):
    torch.manual_seed(0)
    sizes = models.DECODER | {"num_hidden_layers": layers}
    if name == "llama":
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=True))
    elif name == "mixtral":
        model = hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_local_experts=4))
    else:
        model = models.build(name)[0]
    inputs = models.token_inputs(batch, seq)
    if name == "bert":
        inputs["attention_mask"] = (inputs["input_ids"] > 5).long()
    if name == "vit":
        inputs = {"pixel_values": torch.randn(batch, 3, 12, 12).double()}
        inputs["labels"] = torch.randint(5, (batch,))
    return model.double(), inputs, sw.capture(model, inputs)


def check(model, inputs, plan):
    result = sw.verify(model, inputs, plan)
    assert result.ok, result.reason


@pytest.mark.parametrize(
    ("name", "devices", "layout"),
    every_other(
        [
            ("llama", 2, "micro=2"),
            ("llama", 2, "micro=3,zero=1,recompute=selective"),
            ("llama", 2, "micro=1,zero=2"),
            ("llama", 4, "tp=2,sp=1,micro=2,zero=3,recompute=full"),
            ("llama", 3, "pp=3,micro=2"),
            ("llama", 4, "pp=4,micro=6"),
            ("llama", 4, "pp=2,vpp=2,micro=1,zero=1"),
            ("llama", 8, "pp=2,tp=2,sp=1,micro=2,zero=3,recompute=full"),
            ("llama", 4, "cp=2,zero=1"),
            ("llama", 4, "cp=4"),
            ("llama", 4, "cp=2,tp=2,sp=1,cp_mode=ulysses"),
            ("mixtral", 4, "ep=4"),
            ("mixtral", 4, "ep=2,tp=2,sp=1,micro=3,recompute=full"),
            ("mixtral", 8, "pp=2,ep=2,micro=1,zero=1"),
            ("llama", 4, "replicate=2,zero=3"),
            ("llama", 4, "replicate=2,zero=1,micro=1"),
            ("llama", 3, "pp=3,vpp=2,micro=2"),
            ("mixtral", 4, "tp=2,sp=1,ep=4,etp=1,zero=1"),
            ("mixtral", 4, "tp=2,ep=2,etp=1"),
            ("mixtral", 4, "ep=2,etp=2,micro=1"),
            ("mixtral", 4, "cp=2,ep=4,zero=3"),
            ("mixtral", 4, "replicate=2,ep=2,zero=2"),
            ("gpt2", 4, "pp=2,tp=2,micro=4"),
            ("t5", 4, "pp=2,micro=2,recompute=full"),
            ("bert", 4, "pp=2,cp=2,micro=4,recompute=selective"),
            ("vit", 2, "pp=2,micro=3"),
            ("llama", 8, "pp=2,tp=2,sp=1,micro=2,zero=3,schedule=zbv,offload=activations"),
            ("mixtral", 4, "pp=2,ep=2,micro=1,zero=1,schedule=dualpipev,recompute=full"),
            ("gpt2", 4, "pp=2,tp=2,micro=4,schedule=zero-bubble,recompute=selective"),
            ("t5", 2, "pp=2,micro=12,schedule=zbv,offload=activations"),
            ("vit", 4, "pp=2,micro=3,zero=2,schedule=zero-bubble"),
        ]
    ),
)
def test_a_layout_verifies(name, devices, layout):
    model, inputs, graph = prepared(name)
    check(model, inputs, sw.evaluate(graph, cluster=f"{devices}xH100", layout=layout))


@pytest.mark.parametrize(
    ("name", "mesh", "fixed"),
    every_other(
        [
            ("llama", (2, 2), {"micro_batches": 2}),
            ("llama", (2,), {"pp": 2, "vpp": 2, "micro_batches": 4}),
            ("mixtral", (3,), {"pp": 2, "micro_batches": 3}),
            ("t5", (2,), {"pp": 3, "micro_batches": 2}),
            ("llama", (2,), {"pp": 2, "micro_batches": 3, "schedule": "zbv"}),
            ("gpt2", (3,), {"micro_batches": 1}),
        ]
    ),
)
def test_random_plans_verify(name, mesh, fixed):
    model, inputs, graph = prepared(name)
    part = sw.capture(model, inputs, batch=12 // fixed["micro_batches"])
    plans = RandomPlans(graph, mesh, part, **fixed)
    for plan in (plans.searched, *(plans.draw(seed, staging=True) for seed in range(DRAWS))):
        check(model, inputs, plan)


def test_batch_norms_are_staged_and_recomputed_but_never_micro_batched():
    model, inputs = models.build("resnet")
    check(model, inputs, sw.evaluate(model, inputs, cluster="4xH100", layout="pp=2,recompute=full"))
    with pytest.raises(sw.BadInputError, match="batch_norm' needs the whole batch"):
        sw.evaluate(model, inputs, cluster="2xH100", layout="micro=1")


def test_a_plan_in_little_memory_uses_what_it_takes_and_verifies():
    model, inputs, graph = prepared("llama", 4, 12, 64)
    roomy = sw.plan(graph, cluster="2xH100")
    plan = sw.plan(graph, cluster="2xH100", memory=roomy.peak_memory_bytes // 5)
    recomputed = [op for op in plan.to_dict()["operators"] if op["recomputed"]]
    assert plan.micro_batches > 1 or recomputed
    check(model, inputs, plan)


@pytest.mark.parametrize(
    "layout",
    every_other(
        [
            "zero=3",
            "micro=1,zero=1",
            "pp=2,vpp=2,micro=1,zero=2",
            "pp=2,micro=1,zero=1,schedule=zbv",
        ]
    ),
)
def test_one_call_trains_under_any_plan(layout):
    model, inputs, graph = prepared("llama")
    plan = sw.evaluate(graph, cluster="4xH100", layout=layout)
    batches = [models.token_inputs(12, 8, seed % 2) for seed in range(6)]

    def on_rank():
        optimizer = torch.optim.AdamW(plan.apply(model).parameters(), lr=1e-2)
        rows = plan.batch_rows()
        own = [{key: x[rows.start : rows.stop] for key, x in each.items()} for each in batches]
        losses = [sw.step(model, each, optimizer, max_grad_norm=0.5) for each in own]
        return losses, whole(model.named_parameters())

    found = on_ranks(4, on_rank)
    unsharded, wanted = copy.deepcopy(model), []
    optimizer = torch.optim.AdamW(unsharded.parameters(), lr=1e-2)
    for each in batches:
        wanted.append(unsharded(**each).loss)
        wanted[-1].backward()
        nn.utils.clip_grad_norm_(unsharded.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    weights = whole(unsharded.named_parameters())
    for losses, own in found:
        close(losses, wanted)
        close(own, weights, rtol=1e-4, atol=1e-5)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3)))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = self.layers(x)
        return {"loss": y.square().mean(), "penalty": y.abs().sum(), "y": y}


@pytest.mark.parametrize(("batch", "schedule"), [(8, "1f1b"), (10, "1f1b"), (10, "zero-bubble")])
def test_the_usual_loop_works_whatever_the_loss(batch, schedule):
    torch.manual_seed(0)
    model, x = Regression().double(), torch.randn(batch, 6).double()
    fixed = {"pp": 2, "micro_batches": 2, "dp": 2, "schedule": schedule}
    plan = sw.plan(model, x, cluster="4xH100", fix=fixed, keep_outputs=True)

    def gradients(model, x):
        (model(x)["loss"] / 3).backward()
        result = model(x)
        (result["loss"] + result["penalty"]).backward(retain_graph=True)
        result["y"].sin().mean().backward()
        with torch.no_grad():
            model(x)
        own = [(n, p.grad) for n, p in model.named_parameters() if p.grad is not None]
        return whole([*own, ("calls", model.calls)])

    def on_rank():
        twin, rows = plan.apply(copy.deepcopy(model)), plan.batch_rows()
        return gradients(plan.apply(model), x), gradients(twin, x[rows.start : rows.stop])

    found, wanted = on_ranks(4, on_rank), gradients(model, x)
    close(found, [(wanted, wanted)] * 4)


def test_a_module_without_a_loss_takes_a_loss_function_and_is_warned_of_the_cost():
    model, x, y = Regression().layers.double(), torch.randn(8, 6).double(), torch.arange(8) % 6
    plan = sw.evaluate(model, x, cluster="2xH100", layout="pp=2,micro=2")
    assert any("run forward a second time" in text for text in plan.warnings)

    def on_rank():
        with pytest.raises(sw.BadInputError, match="give loss_fn"):
            sw.step(plan.apply(model), x)
        return sw.step(model, x, loss_fn=lambda logits: F.cross_entropy(logits, y))

    close(on_ranks(2, on_rank), [F.cross_entropy(model(x), y).detach()] * 2)


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_a_pipeline_serves_a_mode_with_another_graph_and_compiles(schedule):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh() if self.training else super().forward(x).relu().neg()

    model, x = nn.Sequential(*(Noisy(6, 6) for _ in range(4))).double(), torch.randn(4, 6).double()
    plan = sw.evaluate(model, x, cluster="2xH100", layout=f"pp=2,micro=2,schedule={schedule}")

    def on_rank():
        trained = torch.compile(plan.apply(model), backend="aot_eager")(x).detach()
        with pytest.warns(UserWarning, match="a plan of its own"), torch.no_grad():
            return trained, model.eval()(x)

    close(on_ranks(2, on_rank), [(model(x).detach(), model.eval()(x).detach())] * 2)


@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_a_pipelines_checkpoint_holds_the_whole_model(tmp_path, schedule):
    model, _, graph = prepared("llama")
    plan = sw.evaluate(graph, cluster="4xH100", layout=f"pp=2,micro=2,zero=3,schedule={schedule}")
    on_ranks(4, lambda: dcp.save(get_model_state_dict(plan.apply(model)), checkpoint_id=tmp_path))
    loaded = {name: torch.zeros_like(x) for name, x in model.state_dict().items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(loaded, checkpoint_id=tmp_path)
    close(loaded, dict(model.state_dict()), rtol=0, atol=0)


def test_recomputation_repeats_its_dropout():
    model, inputs, graph = prepared("gpt2")

    def gradients(layout):
        def on_rank():
            torch.manual_seed(0)
            plan.apply(model)(**inputs).loss.backward()
            return whole((name, p.grad) for name, p in model.named_parameters())

        plan = sw.evaluate(graph, cluster="2xH100", layout=layout)
        return on_ranks(2, on_rank)[0]

    close(gradients("micro=2,recompute=full"), gradients("micro=2"))
    close(gradients("pp=2,micro=2,schedule=zbv,recompute=full"), gradients("pp=2,micro=2"))


@pytest.mark.parametrize(
    "layout",
    [
        "cp=2,zero=3,recompute=full",
        "tp=2,sp=1,micro=2,zero=2,recompute=selective",
        "micro=1,zero=1",
        "cp=2,cp_mode=ulysses,micro=3",
    ],
)
def test_the_collectives_that_run_are_the_plans(layout):
    model, inputs, graph = prepared("llama")
    plan = sw.evaluate(graph, cluster="4xH100", layout=layout)

    def on_rank():
        plan.apply(model)
        with Collectives() as seen:
            model(**inputs).loss.backward()
        return seen.counts

    found, wanted = on_ranks(4, on_rank)[0], planned_collectives(plan)
    # Counting the labels beforehand moves them a second time.
    extra = found - wanted
    assert wanted - found == collections.Counter()
    assert all(size <= 8 * 12 * 9 for _, _, size in extra)
    assert sum(extra.values()) <= 2 * plan.micro_batches * (plan.micro_batches > 1)


@pytest.mark.parametrize(
    "layout",
    [
        "zero=3,recompute=full",
        "micro=2,zero=1,recompute=selective",
        "micro=2,zero=2",
        "pp=2,micro=2",
        "pp=2,vpp=2,micro=1,recompute=full",
        "pp=2,micro=2,schedule=zbv,recompute=full",
        "pp=2,micro=2,schedule=dualpipev",
        "tp=2,sp=1,offload=activations",
    ],
)
def test_the_predicted_peak_is_what_tensors_hold(layout):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**models.DECODER | sizes))
    inputs = models.token_inputs(16, 128)
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout=layout, optimizer="sgd")

    def on_rank():
        plan.apply(model)
        with LiveBytes(list(model.parameters())) as live:
            offload.host_buffer = live.uncounted(offload.host_buffer)
            sw.step(model, inputs)
        return live.peak

    assert 0.9 < max(on_ranks(2, on_rank)) / plan.peak_memory_bytes < 1.06


def test_gloo_is_given_one_collective_of_a_group_at_a_time():
    def on_rank():
        group = Group(dist.group.WORLD.group_name, 2)
        waits = [group.start_all_gather(torch.full((1,), float(i))) for i in range(8)]
        unfinished = torch._C._distributed_c10d._get_work_registry_size()
        return unfinished, [wait().tolist() for wait in waits]

    assert on_ranks(2, on_rank)[0] == (1, [[i, i] for i in range(8)])
