"""The way in which ranks feed the batch is settled once, and checked."""

import copy

import pytest
import torch
import torch.distributed as dist
from models import Stack, stack_inputs
from ranks import Collectives, as_fake_rank, close, on_ranks, whole_gradients

import shardwright as sw
from shardwright._runtime import gradient_fusion


def rows_of(inputs, rows):
    return {key: x[rows.start : rows.stop] for key, x in inputs.items()}


@pytest.mark.parametrize("compiled", [False, True])
def test_the_first_call_settles_the_way(compiled):
    model, inputs = Stack(1), stack_inputs()
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout="dp=2")

    def on_rank():
        own, losses = rows_of(inputs, plan.batch_rows()), []
        twin = copy.deepcopy(plan.apply(model))
        for each, first, other, text in [
            (model, inputs, own, "each as the whole global batch"),
            (twin, own, inputs, "the first call settled"),
        ]:
            run = torch.compile(each, backend="aot_eager", fullgraph=True) if compiled else each
            run(**first)
            with pytest.raises(sw.PlanMismatchError, match=text):
                (each if other is own else run)(**other)
            losses.append(run(**first)["loss"].detach())
        return losses

    close(on_ranks(2, on_rank), [[model(**inputs)["loss"].detach()] * 2] * 2)


def test_a_stated_way_holds_from_the_start():
    plan = sw.evaluate(Stack(1), stack_inputs(), cluster="2xH100", layout="dp=2")
    with as_fake_rank(0, 2):
        with pytest.raises(sw.PlanMismatchError, match="feed='rows' says"):
            plan.apply(Stack(1), feed="rows")(**stack_inputs(batch=4))
        with pytest.raises(sw.BadInputError, match="give 'rows' or 'batch'"):
            plan.apply(Stack(1), feed="whole")


def test_ranks_that_must_feed_alike_and_do_not_are_all_refused():
    model, inputs = Stack(), stack_inputs()
    plan = sw.evaluate(model, inputs, cluster="4xH100", layout="pp=2,dp=2,micro=1")

    def on_rank():
        plan.apply(model)
        odd, rows = int(dist.get_rank() == 3), plan.batch_rows()
        for fed, text in [
            (stack_inputs(odd), "each as the whole global batch"),
            (rows_of(stack_inputs(odd), rows), "the same plan.batch_rows"),
            (inputs if odd else rows_of(inputs, rows), "each as the whole global batch"),
            (stack_inputs(batch=4 + odd), "has 5 rows" if odd else "rank 3 has refused"),
        ]:
            with pytest.raises(sw.PlanMismatchError, match=text):
                model(**fed)
        return model(**rows_of(inputs, rows))["loss"].detach()

    close(on_ranks(4, on_rank), [model(**inputs)["loss"].detach()] * 4)


def test_a_pipeline_compares_its_ranks_and_returns_its_loss_without_a_collective(monkeypatch):
    monkeypatch.setattr(gradient_fusion, "_FEWEST_ELEMENTS", 0)
    model, inputs = Stack(3).double(), stack_inputs()
    model.head.weight = torch.nn.Parameter(model.head.weight.detach().clone())
    plan = sw.evaluate(model, inputs, cluster="3xH100", layout="pp=3,micro=1")

    def on_rank():
        plan.apply(model)
        for odd in range(3):
            with pytest.raises(sw.PlanMismatchError, match="feed different data"):
                model(**stack_inputs(int(dist.get_rank() == odd)))
        with Collectives() as seen:
            loss = sw.step(model, inputs)
        assert {kind for kind, _, _ in seen.counts} == {"send", "recv_"}
        return loss, whole_gradients(model)

    found = on_ranks(3, on_rank)
    (loss := model(**inputs)["loss"]).backward()
    close(found, [(loss.detach(), whole_gradients(model))] * 3)
