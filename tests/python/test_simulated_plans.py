"""Many random plans on awkward meshes, with simulated ranks: every route, even and uneven."""

import os
import random

import models
import pytest
import simulation
import torch
from checkout import in_turn
from random_plans import RandomPlans

import shardwright as sw
from shardwright._capture import huggingface
from shardwright._capture.state import held_tensors
from shardwright._runtime import matching, program, regather
from shardwright._runtime.batch_rows import BatchRows
from shardwright._runtime.micro_batches import MicroBatch
from shardwright._runtime.operand_resharding import RankPlan
from shardwright._runtime.resizing import Resizing
from shardwright._spmd.layout import Layout

SEEDS = int(os.environ.get("SHARDWRIGHT_RANDOM_PLANS", "2"))


def check(plan, captured, tensors, loss, rows=None):
    """`rows` says how a batch of other sizes than the plan's is fed."""
    schedule = matching.schedule_of(plan, captured)
    texts = {each["name"]: each["layout"] for each in schedule["values"]}
    layouts = {
        n: Layout.parse(texts[n], x.shape, plan._mesh) for n, x in tensors.items() if n in texts
    }

    def on_rank(rank):
        own = {
            name: simulation.shard(x.detach(), layouts[name], rank.at)
            .clone()
            .requires_grad_(x.requires_grad)
            for name, x in tensors.items()
            if name in layouts and name not in captured.inputs
        }
        rank_plan, arguments = RankPlan(captured, schedule, rank, {}), (schedule, rank, {})
        fed = rows or BatchRows.planned(captured.call.batch, rank.mesh, 1)
        mine = fed.own(rank.at)
        own |= {name: tensors[name][mine.start : mine.stop] for name in captured.inputs}
        if rows:
            resizing = Resizing(rank_plan, arguments, dropout=False)
            shapes = tuple(tuple(tensors[name].shape) for name in captured.inputs)
            assert not resizing.broken(shapes)
            rank_plan, generated, *_ = resizing.at(shapes, rows)
        else:
            generated = program.generate(rank_plan, dropout=False)
        given = [(tensors | own)[x] if isinstance(x, str) else x for x in generated.tensors]
        micro_batch = MicroBatch(sizes=rank_plan.batching.sizes(0))
        with regather.SavedTensorHooks() as hooks:
            (found, *_), _ = generated.stages[0].forward(
                torch.tensor(0), hooks, given, micro_batch, ()
            )
        found.backward()
        torch.testing.assert_close(found, loss, rtol=1e-6, atol=0)
        return own

    world = simulation.World(plan._mesh)
    found = dict(zip([rank.at for rank in world.ranks], world.run(on_rank), strict=True))
    for name, x in tensors.items():
        if x.grad is not None:
            gradients = {at: own[name].grad for at, own in found.items()}
            simulation.assert_is(gradients, x.grad, layouts[name], "R", tolerance=1e-6)


@pytest.mark.parametrize(
    ("name", "mesh"), in_turn(["gpt2", "gemma2", "mixtral"], [(2, 3, 2), (5,), (3, 2)]), ids=str
)
def test_random_plans_give_the_unsharded_gradients(name, mesh):
    model, inputs = models.build(name)
    model.eval()

    def unsharded(inputs):
        model.zero_grad()
        with huggingface.plainly_configured(model), huggingface.without_narrowing(model):
            loss = model(**inputs).loss
        loss.backward()
        return inputs | {key: x.get() for key, x in held_tensors(model).items()}, loss.detach()

    plans = RandomPlans(sw.capture(model, inputs), mesh)
    captured = matching.capture_for(plans.searched, model)
    for seed in range(SEEDS):
        plan, draw = plans.draw(seed, staging=seed % 2 == 1), random.Random(seed)
        check(plan, captured, *unsharded(inputs))
        rows = BatchRows.planned(models.BATCH, plan._mesh, 1)
        counts, length = [0] * len(rows.counts), draw.randrange(3, models.SEQ)
        places = [*range(len(counts))] * max(rows.counts)
        for place in draw.sample(places, draw.randint(2, models.BATCH)):
            counts[place] += 1
        smaller = {name: x[-sum(counts) :, :length] for name, x in inputs.items()}
        check(plan, captured, *unsharded(smaller), rows.with_counts(tuple(counts)))
