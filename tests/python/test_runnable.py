"""A plan runs as it was estimated, or `apply` refuses it."""

import copy
import functools
import re

import models
import pytest
import torch
import transformers as hf
from ranks import as_fake_rank

import shardwright as sw
from shardwright._runtime import carrying

CONFIG = models.DECODER | {"hidden_size": 32, "intermediate_size": 48}
INPUTS = models.token_inputs(4, 8)
JOB = {"cluster": "2xB200", "batch": 4, "seq": 8}


@functools.cache
def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**CONFIG))


@functools.cache
def graph():
    return sw.capture(llama(), INPUTS, dtype="bf16")


@pytest.mark.parametrize(
    ("layout", "options", "setting"),
    [
        ("dp=2", {"dtype": "nvfp4"}, "--dtype nvfp4"),
        ("tp=2,overlap=dp+ep", {}, "overlap=dp+ep"),
        ("cuda_graphs=1", {}, "cuda_graphs=1"),
    ],
)
def test_what_cannot_run_is_announced_and_refused(write, layout, options, setting):
    config = write(CONFIG | {"model_type": "llama"})
    refusal = f"Plan.apply cannot run {setting}. To apply it, plan with "
    for plan in (
        sw.evaluate(config, layout=layout, **JOB, **options),
        sw.evaluate(graph(), cluster="2xB200", layout=layout, **options),
    ):
        assert any(each.startswith(refusal) for each in plan.warnings)
        with pytest.raises(sw.BadInputError, match=re.escape(refusal)):
            plan.export("schedule")
    assert "Plan.apply" not in str(
        sw.evaluate(config, layout=layout, runtime="nemo", **JOB, **options).warnings
    )


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("dp=2", {"dtype": "nvfp4"}),
        ("tp=2,runtime=nemo,overlap=dp+ep", {}),
    ],
)
def test_a_configs_plan_keeps_its_settings_on_the_way_to_a_module(write, layout, options):
    plan = sw.evaluate(write(CONFIG | {"model_type": "llama"}), layout=layout, **JOB, **options)
    with pytest.raises(sw.BadInputError, match="Plan.apply cannot run"):
        plan.for_module(llama())


def test_a_configs_plan_keeps_its_schedule_and_offload_on_the_way_to_a_module(write):
    layout = "pp=2,micro=1,schedule=zbv,offload=activations+optimizer,recompute=layernorm"
    plan = sw.evaluate(write(CONFIG | {"model_type": "llama"}), layout=layout, **JOB)
    carried = plan.for_module(llama())
    assert carried.to_dict()["pipeline"]["schedule"] == "SCHEDULE_ZBV"
    assert carried.host_memory_bytes > 0
    for setting in ('"offloaded_optimizer": true', "REPLAY_DROPPING_RESULTS"):
        assert setting in carried.export("schedule")


@pytest.mark.parametrize(("cluster", "devices"), [("3xH100", "2"), ("2xH100+1xA100-80GB", "1+1")])
def test_a_plan_with_idle_devices_runs_on_as_many_ranks_as_it_uses(write, cluster, devices):
    config, job = write(CONFIG | {"model_type": "llama"}), JOB | {"cluster": cluster}
    plan = sw.evaluate(config, layout=f"tp=2,devices={devices}", **job)
    with as_fake_rank(2, 4), pytest.raises(sw.PlanMismatchError, match="or 3, of which 1 stay"):
        plan.apply(llama())
    result = sw.verify(llama(), INPUTS, plan)
    assert result.ok, result.reason
    carried, captured = carrying.carry_to_module(plan, llama(), carrying.call_for(plan, llama()))
    assert carrying.search_like(carried, captured, gap=0.5).world_size == 2


@pytest.mark.parametrize("groups", ["stages", "replicas"])
def test_one_process_rehearses_a_rank_of_a_group(write, groups):
    job = JOB | {"cluster": "1xH100+1xA100-80GB"}
    plan = sw.plan(write(CONFIG | {"model_type": "llama"}), fix=f"groups={groups}", **job)
    with as_fake_rank(1, 2):
        model = plan.apply(copy.deepcopy(llama()), device="meta", feed="batch")
        assert sw.step(model, INPUTS).is_meta
        assert all(x.grad.shape == x.shape for x in model.parameters())


def test_apply_refuses_before_it_changes_the_model():
    model, inputs = models.Stack(), models.stack_inputs()
    plan = sw.plan(
        model, inputs, cluster="1xH100", fix={"cuda_graphs": True, "offload": ["optimizer"]}
    )
    assert plan.host_memory_bytes > 0
    with pytest.raises(sw.BadInputError, match="run cuda_graphs=1"):
        plan.apply(model)
    assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}


@pytest.mark.parametrize(
    ("layout", "options", "overlaps"),
    [
        ("overlap=dp,compile=0,offload=none", {"grad_dtype": "bf16"}, True),
        ("pp=2,overlap=dp+pp", {"optimizer_state": "bf16"}, True),
        ("pp=2,overlap=none", {}, False),
        ("pp=2,overlap=pp,bucket=64MiB,prefetch=2", {}, False),
    ],
)
def test_what_the_runtime_does_anyway_may_be_stated(layout, options, overlaps):
    plan = sw.evaluate(graph(), cluster="2xH100", layout=layout, **options)
    assert "Plan.apply" not in str(plan.warnings)
    assert f'"overlap": {str(overlaps).lower()}' in plan.export("schedule")


def test_a_recipe_is_a_keyword_for_a_module_and_leaves_its_graph_alone():
    def types(plan):
        return [(op["name"], op["type"]) for op in plan.to_dict()["operators"]]

    job = {"cluster": "2xH100", "runtime": "ideal"}
    wide = sw.evaluate(graph(), layout="dp=2", **job)
    narrow = sw.evaluate(llama(), INPUTS, layout="dp=2", dtype="fp8-rowwise", **job)
    assert types(narrow) == types(wide)
    assert narrow.step_seconds != wide.step_seconds
    again = sw.evaluate(llama(), INPUTS, plan=narrow, dtype="bf16", **job)
    assert again.step_seconds == wide.step_seconds
    with pytest.raises(sw.BadInputError, match="give that recipe to plan"):
        sw.capture(llama(), INPUTS, dtype="fp8")


def test_a_type_that_transformers_builds_keeps_its_recipe(cli, write):
    job = write(CONFIG | {"model_type": "helium", "head_dim": 8}), "--cluster 2xH100 --batch 4"
    plan = cli.json("evaluate", *job, "--seq 8 --dtype fp8 --layout dp=2")
    assert (plan["capture"]["dtype"], plan["options"]["dtype"]) == ("bf16", "fp8")
