"""Sums and loss scales in narrow types, against the unsharded model in fp32."""

import copy

import pytest
import torch
from models import Net, Stack, stack_inputs
from ranks import Collectives, on_ranks, planned_collectives, whole_gradients

import shardwright as sw


def error(found, wanted):
    return max(((found[name] - x).norm() / x.norm()).item() for name, x in wanted.items())


@pytest.mark.parametrize(("zero", "master_weights"), [(1, True), (0, False), (2, False)])
def test_gradients_of_many_micro_batches_add_up_in_fp32(zero, master_weights):
    model, x = Net(lambda net, x: net.linear(x).float().mean()), torch.rand(600, 6) + 1
    plan = sw.evaluate(model, x, cluster="2xH100", layout=f"zero={zero},micro=1", dtype="bf16")

    def on_rank():
        sw.step(plan.apply(model, master_weights=master_weights), x)
        return whole_gradients(model)

    found = on_ranks(2, on_rank)[0]
    model(x).backward()
    assert error(found, whole_gradients(model)) < 0.01


def test_gradients_are_summed_and_reduced_in_the_type_that_is_stated():
    model, x = Net(lambda net, x: net.linear(x).float().mean()), torch.rand(200, 6) + 1
    graph = sw.capture(model, x, dtype="bf16")
    cases = [(f"zero={zero},overlap=none", "fp32") for zero in (0, 3)]
    cases += [("zero=1,micro=1", "fp32"), ("zero=1,micro=1", "bf16")]
    plans = [sw.evaluate(graph, cluster="2xH100", layout=a, grad_dtype=b) for a, b in cases]

    def run(plan):
        own = plan.apply(copy.deepcopy(model))
        with Collectives() as seen:
            sw.step(own, x)
        return seen.counts, whole_gradients(own)

    found = on_ranks(2, lambda: list(map(run, plans)))[0]
    model(x).backward()
    for plan, (_, dtype), (counts, gradients) in zip(plans, cases, found, strict=True):
        assert counts == planned_collectives(plan)
        assert (error(gradients, whole_gradients(model)) < 0.005) == (dtype == "fp32")


@pytest.mark.parametrize("layout", ["zero=1,micro=1", "pp=2,micro=2"])
def test_a_scaled_loss_keeps_small_fp16_gradients(layout):
    model, scales = Stack(), [2.0**22, 3 * 2.0**21, 2.0**20]
    model.settings["scale"] = 1e-6
    plan = sw.evaluate(model, stack_inputs(), cluster="2xH100", layout=layout, dtype="fp16")

    def gradients(model, scale):
        model.zero_grad()
        (model(**stack_inputs())["loss"] * scale).backward()
        return whole_gradients(model)

    def on_rank():
        fresh = copy.deepcopy(plan.apply(model))
        found = [gradients(model, scale) for scale in scales]
        torch.testing.assert_close(gradients(fresh, scales[1]), found[1], rtol=0, atol=0)
        return found

    for found, scale in zip(on_ranks(2, on_rank)[0], scales, strict=True):
        assert error(found, gradients(model, scale)) < 0.02
