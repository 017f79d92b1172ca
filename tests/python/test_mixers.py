"""transformers' scans, modified attention and experts: when they are fused, and what they give."""

import collections
import functools
import sys

import mixers
import models
import pytest
import torch
import transformers as hf
from checkout import in_turn, slow
from random_plans import RandomPlans
from ranks import as_fake_rank
from test_simulated_plans import SEEDS, check

import shardwright as sw
from shardwright._capture import huggingface
from shardwright._capture.state import held_tensors
from shardwright._runtime import matching

PADDING = (torch.arange(models.SEQ) >= torch.tensor([[0], [0], [2], [0]])).long()


def operators(model, inputs=None):
    return sw.capture(model, inputs or models.token_inputs()).to_dict()["ops"]


def counts(model, inputs=None):
    return collections.Counter(op["type"] for op in operators(model, inputs))


def file_of(model):
    return sys.modules[type(model).__module__]


def verify(model, inputs=None, layout="tp=2"):
    inputs = inputs or models.token_inputs()
    plan = sw.evaluate(sw.capture(model, inputs), cluster="2xH100", layout=layout)
    found = sw.verify(model, inputs, plan)
    assert found.ok, found.reason
    return plan


@pytest.mark.parametrize(("name", "mesh"), in_turn(mixers.FAMILIES, [(3,), (2, 2)]), ids=str)
def test_fused_operators_give_the_unsharded_gradients_under_any_plan(name, mesh):
    model, inputs = mixers.build(name), models.token_inputs()
    with huggingface.plainly_configured(model), huggingface.without_narrowing(model):
        loss = model(**inputs).loss
    loss.backward()
    graph, wanted = sw.capture(model, inputs), mixers.FAMILIES[name][1]
    found = collections.Counter(op["type"] for op in graph.to_dict()["ops"])
    assert {kind: found[kind] for kind in wanted} == wanted
    tensors = inputs | {key: held.get() for key, held in held_tensors(model).items()}
    plans = RandomPlans(graph, mesh)
    captured = matching.capture_for(plans.searched, model)
    for plan in (plans.searched, *map(plans.draw, range(SEEDS // 2))):
        check(plan, captured, tensors, loss.detach())


@pytest.mark.parametrize(
    ("name", "layout"), in_turn(["qwen3_next", "mamba2", "mamba"], ["tp=2", "cp=2"])
)
def test_a_scan_splits_its_heads_and_keeps_the_padding_out(name, layout):
    plan = verify(mixers.build(name), models.token_inputs() | {"attention_mask": PADDING}, layout)
    kinds = ("selective_scan", "chunked_scan", "gated_delta_rule")
    (scan,) = (op for op in plan.to_dict()["operators"] if op["type"] in kinds)
    assert scan["outputs"][0]["layout"].startswith("S(2")


def test_gpt_oss_splits_by_expert_and_keeps_the_padding_out():
    model = mixers.build("gpt_oss", swiglu_limit=0.5)
    plan = verify(model, models.token_inputs() | {"attention_mask": PADDING}, "ep=2").to_dict()
    for op in (op for op in plan["operators"] if op["type"] == "experts"):
        assert [op["inputs"][i]["layout"] for i in (1, 2, 5, 6)] == ["S(0)"] * 4


@pytest.mark.parametrize(("name", "attribute"), [("gpt_oss", "sinks"), ("gemma2", "softcap")])
def test_flash_attention_keeps_its_sinks_and_its_cap(name, attribute):
    model = mixers.build(name)
    vars(model.config)["_attn_implementation_internal"] = "flash_attention_2"
    attends = [op["attrs"] for op in operators(model) if op["type"] == "attention"]
    assert [attribute in attrs for attrs in attends] == [True, True]


def test_attention_weights_that_are_asked_for_are_the_modules_own():
    model = mixers.build("gemma2")
    inputs = {"input_ids": models.token_inputs()["input_ids"], "output_attentions": True}
    assert counts(model, inputs)["softmax"] == 2
    verify(model, inputs)


def test_a_users_patch_is_captured_as_it_is_written(monkeypatch):
    model = mixers.build("mamba")
    original = file_of(model).causal_conv1d_fn

    @functools.wraps(original)
    def patched(*args, **kwargs):  # No trial would notice so wide a limit.
        return original(*args, **kwargs).clamp(max=1e3)

    monkeypatch.setattr(file_of(model), "causal_conv1d_fn", patched)
    found = counts(model)
    assert (found["causal_conv"], found["conv"], found["clip"]) == (0, 1, 1)


@pytest.mark.parametrize(
    ("change", "fused"), [("y", 1), ("y * 1.01", 0), ("y.detach() * 0.5 + y * 0.5", 0)]
)
def test_a_release_that_computes_something_else_is_captured_as_it_is_written(
    change, fused, monkeypatch
):
    model = mixers.build("mamba")
    file = file_of(model)
    monkeypatch.setattr(file, "earlier", file.causal_conv1d_fn, raising=False)
    released = eval(f"lambda *a, **k: (lambda y: {change})(earlier(*a, **k))", vars(file))
    monkeypatch.setattr(file, "causal_conv1d_fn", released)
    assert counts(model)["causal_conv"] == fused


def test_a_subclass_of_the_experts_keeps_its_own_forward_and_gate():
    model = mixers.build("gpt_oss")
    first, second = (layer.mlp.experts for layer in model.model.layers)

    class Doubled(type(first)):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    class Squashed(type(first)):
        def _apply_gate(self, x):
            return super()._apply_gate(x).tanh()

    first.__class__, second.__class__ = Doubled, Squashed
    found = counts(model)
    assert (found["experts"], found["grouped_linear"]) == (1, 2)
    verify(model)


def test_a_real_size_is_one_operator_a_scan_and_builds_no_mask():
    with torch.device("meta"):
        ids = torch.zeros(2, 1536, dtype=torch.int64)
        for name, most in [("qwen3_next", 400), ("gpt_oss", 300)]:
            model = hf.AutoModelForCausalLM.from_config(
                hf.AutoConfig.for_model(name, num_hidden_layers=4)
            )
            graph = sw.capture(model, {"input_ids": ids, "labels": ids}, dtype="bf16").to_dict()
            assert len(graph["ops"]) < most
            assert all(each["shape"].count(1536) < 2 for each in graph["constants"])


def test_a_patch_after_the_plan_was_applied_is_followed_or_refused(monkeypatch):
    model, inputs = mixers.build("qwen3_next"), models.token_inputs()
    plan = sw.plan(model, inputs, cluster="1xH100")
    with as_fake_rank(0, 1):
        plan.apply(model)(**inputs)
        # Only the function that was replaced calls it.
        monkeypatch.setattr(file_of(model), "l2norm", lambda x, dim, eps: 1 / 0)
        with pytest.raises(sw.CaptureError, match="ZeroDivisionError"):
            model(**inputs)


@pytest.mark.parametrize("name", ["mamba2", pytest.param("gpt_oss", marks=slow)])
def test_the_kernels_compile_whole(name):
    model, inputs = mixers.build(name, torch.float32), models.token_inputs()
    plan = sw.plan(model, inputs, cluster="1xH100")
    with as_fake_rank(0, 1):
        trained = list(plan.apply(model).parameters())
        runs = (model, torch.compile(model, backend="aot_eager", fullgraph=True))
        wanted, found = (torch.autograd.grad(run(**inputs).loss, trained) for run in runs)
        torch.testing.assert_close([x.to_local() for x in found], [x.to_local() for x in wanted])
