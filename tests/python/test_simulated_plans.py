"""Many random plans on awkward meshes, with simulated ranks: every route, even and uneven."""

import os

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
from shardwright._runtime.micro_batches import MicroBatch
from shardwright._runtime.operand_resharding import RankPlan
from shardwright._spmd.layout import Layout

SEEDS = int(os.environ.get("SHARDWRIGHT_RANDOM_PLANS", "2"))


def check(plan, captured, tensors, loss):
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
            if name in layouts
        }
        generated = program.generate(RankPlan(captured, schedule, rank, {}), dropout=False)
        given = [(tensors | own)[x] if isinstance(x, str) else x for x in generated.tensors]
        with regather.SavedTensorHooks() as hooks:
            (found, *_), _ = generated.stages[0].forward(
                torch.tensor(0), hooks, given, MicroBatch(), ()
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
    with huggingface.plainly_configured(model.eval()), huggingface.without_narrowing(model):
        loss = model(**inputs).loss
    loss.backward()
    tensors = inputs | {key: held.get() for key, held in held_tensors(model).items()}
    plans = RandomPlans(sw.capture(model, inputs), mesh)
    captured = matching.capture_for(plans.searched, model)
    for seed in range(SEEDS):
        check(plans.draw(seed, staging=seed % 2 == 1), captured, tensors, loss.detach())
