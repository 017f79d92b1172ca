"""Whole models on real processes, under searched, conventional and random plans."""

import copy
import functools
import inspect
import json

import models
import pytest
import torch
from checkout import DRAWS, every_other, in_turn
from random_plans import RandomPlans
from ranks import Collectives, as_fake_rank, call, close, on_ranks, planned_collectives
from torch import nn
from transformers.integrations import moe

import shardwright as sw
from shardwright._runtime import matching

MESHES = {"2x2": (2, 2), "3": (3,)}


@functools.cache
def prepared(name):
    model, inputs = models.build(name)
    return model, inputs, sw.capture(model, inputs)


@functools.cache
def plans(name, mesh):
    return RandomPlans(prepared(name)[2], MESHES[mesh])


def check(name, plan):
    result = sw.verify(*prepared(name)[:2], plan)
    assert result.ok, result.reason
    assert result.loss_error < 1e-6
    assert result.max_gradient_error < 1e-6


@pytest.mark.parametrize(("name", "mesh"), in_turn(models.BUILDERS, MESHES))
def test_a_model_verifies_under_its_searched_plan_and_random_ones(name, mesh):
    assert sw.inspect(prepared(name)[2])["unknown_ops"] == []
    for plan in (plans(name, mesh).searched, *map(plans(name, mesh).draw, range(DRAWS))):
        check(name, plan)


@pytest.mark.parametrize(
    ("name", "layout"),
    every_other(
        [
            ("gpt2", "dp=2,tp=2,sp=1,zero=3"),
            ("llama", "dp=2,tp=2,zero=1"),
            ("llama", "dp=4,zero=2"),
            ("qwen2", "tp=4,sp=1"),
            ("mixtral", "dp=2,tp=2,zero=3"),
        ]
    ),
)
def test_a_conventional_layout_verifies(name, layout):
    check(name, sw.evaluate(prepared(name)[2], cluster="4xH100", layout=layout))


def test_three_axes_verify():
    check("llama", RandomPlans(prepared("llama")[2], (2, 2, 2)).draw(0))


def test_a_plan_whose_layouts_do_not_compute_the_model_fails():
    fields = plans("llama", "3").searched.to_dict()
    silu = next(op for op in fields["operators"] if op["type"] == "silu")
    silu["inputs"][0]["layout"] = silu["outputs"][0]["layout"] = "P"
    result = sw.verify(*prepared("llama")[:2], sw.Plan.from_dict(fields))
    assert not result.ok
    assert silu["name"] in result.reason


def test_a_plan_that_skips_a_reduction_has_the_right_loss_and_fails(monkeypatch):
    plan = sw.evaluate(prepared("llama")[2], cluster="2xH100", layout="dp=2")
    schedule_of = matching.schedule_of

    def without_one_all_reduce(*arguments):
        schedule = schedule_of(*arguments)
        reads = (read for op in schedule["operators"] for read in op["inputs"])
        next(r for r in reads if r["value"] == "model.norm.weight")["route"]["steps"].clear()
        return schedule

    monkeypatch.setattr(matching, "schedule_of", without_one_all_reduce)
    result = sw.verify(*prepared("llama")[:2], plan)
    assert not result.ok
    assert result.loss_error < 1e-6
    assert result.max_gradient_error > 0.1
    assert "'model.norm.weight'" in result.reason


def test_verify_repeats_a_small_batch_and_leaves_the_model_alone():
    model, inputs = models.build("resnet", torch.float32)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    result = sw.verify(
        model, inputs, sw.evaluate(model, inputs, cluster="2xH100", batch=6, layout="dp=2")
    )
    assert result.ok, result.reason
    assert result.tolerance == 1e-3
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    "options", [{"dtype": "bf16"}, {"inference": True}, {"keep_outputs": True}]
)
def test_other_kinds_of_job_verify(options):
    model, inputs = models.build("gpt2", torch.float32)
    plan = (
        RandomPlans(sw.capture(model, inputs, **options), (2,))
        if "inference" not in options
        else None
    )
    plan = (
        plan.draw(0)
        if plan
        else sw.evaluate(model, inputs, cluster="2xH100", layout="tp=2", **options)
    )
    result = sw.verify(model, inputs, plan)
    assert result.ok, result.reason


def test_verify_spawns_where_it_cannot_fork():
    plan = plans("llama", "3").searched
    with as_fake_rank(0, 1):
        check("llama", plan)


def test_verify_says_what_it_needs():
    model, inputs, graph = prepared("llama")
    with pytest.raises(sw.BadInputError, match="at most 64"):
        sw.verify(model, inputs, sw.evaluate(graph, cluster="16x8xH100", layout="tp=32"))
    with torch.device("meta"):
        empty = models.BUILDERS["llama"]().double()
    with pytest.raises(sw.BadInputError, match="needs real weights"):
        sw.verify(empty, inputs, plans("llama", "3").searched)
    with pytest.raises(sw.PlanMismatchError, match=r"'input_ids' is torch.int64 \[4, 9\]"):
        sw.verify(model, models.token_inputs(seq=9), plans("llama", "3").searched)


@pytest.mark.parametrize(
    ("name", "mesh"), in_turn(["gpt2", "t5", "llama", "mixtral", "resnet"], MESHES)
)
def test_the_collectives_that_run_are_the_plans(name, mesh):
    model, inputs, _ = prepared(name)
    plan = plans(name, mesh).draw(7)

    def step():
        sharded, rows = plan.apply(model), plan.batch_rows()
        own = torch.utils._pytree.tree_map(lambda x: x[rows.start : rows.stop], inputs)
        with Collectives() as seen:
            result = call(sharded, own)
            (result.sum() if name == "resnet" else result.loss).backward()
        return seen.counts

    counts, wanted = on_ranks(plan.world_size, step), planned_collectives(plan)
    assert counts[0] == wanted, json.dumps([str(counts[0] - wanted), str(wanted - counts[0])])
    assert all(sum(own.values()) == sum(wanted.values()) for own in counts)


def test_a_process_group_that_has_come_and_gone_changes_nothing():
    model, x = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 6)), torch.randn(4, 6)
    plan = sw.evaluate(model, x, cluster="2xH100", layout="tp=2")
    with as_fake_rank(0, 2):
        plan.apply(copy.deepcopy(model))(x).sum().backward()
    result = sw.verify(model, x, plan)
    assert result.ok, result.reason


def test_experts_keep_the_norm_that_follows_them():
    model, inputs = models.build("mixtral")
    for layer in model.model.layers:
        experts = layer.mlp.experts
        experts.has_post_expert_norm = True
        experts._apply_post_expert_norm = lambda y, ids: y * (ids[:, None] + 2)
    model.float().config._experts_implementation = "batched_mm"
    if "post_expert_norm" not in inspect.getsource(moe.batched_mm_experts_forward):
        pytest.skip("this release of transformers has no such norm")
    wanted = model(**inputs).loss.detach()
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout="dp=2")
    close(on_ranks(2, lambda: plan.apply(model)(**inputs).loss.detach()), [wanted] * 2)
