"""Seeded random things that users do, to a model under a random plan and to an unsharded one."""

import copy
import random
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkout import DRAWS, every_other
from models import Stack, stack_inputs
from random_plans import RandomPlans
from ranks import close, on_ranks, whole, whole_gradients
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import shardwright as sw

ACTIONS_A_RUN = 16


class Run:
    """Each action takes a generator, and returns what the user would see."""

    def __init__(self, apply, folder):
        self.apply, self.folder, self.saves = apply, folder, 0
        self.model = Stack().double()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        apply(self.model)
        self.handles, self.recorded = [], []

    def some_module(self, draw):
        return draw.choice([m for layer in self.model.layers for m in (layer, layer.up)])

    def some_parameter(self, draw):
        return draw.choice(list(self.model.parameters()))

    def accumulate(self, draw):
        loss = self.model(**stack_inputs(draw.randrange(9)))["loss"]
        (loss * draw.choice([1, 0.25])).backward()
        return loss.detach()

    def update(self, draw):
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=draw.random() < 0.5)

    def clip(self, draw):
        kind, foreach = draw.choice([1, 2]), draw.random() < 0.5
        return nn.utils.clip_grad_norm_(self.model.parameters(), 0.3, kind, foreach=foreach).item()

    def hook(self, draw):
        factor = draw.random()
        hook = draw.choice([lambda m, a, y: y * factor, lambda m, a, y: self.recorded.append(y)])
        self.handles.append(self.some_module(draw).register_forward_hook(hook))

    def unhook(self, draw):
        if self.handles:
            self.handles.pop(draw.randrange(len(self.handles))).remove()

    def edit_state(self, draw):
        self.model.settings["scale"] = draw.random()

    def edit_weight(self, draw):
        parameter, way = self.some_parameter(draw), draw.randrange(4)
        if way == 0:
            parameter.data = parameter.data * 0.5
        elif way == 1:
            parameter.data += 0.1
        elif way == 2:
            parameter.data.view(-1)[draw.randrange(parameter.numel())] = 0
        else:
            with torch.no_grad():
                parameter.copy_(torch.full(parameter.shape, 0.1))

    def freeze(self, draw):
        module = self.some_module(draw)
        module.requires_grad_(not next(module.parameters()).requires_grad)

    def evaluate_a_copy(self, draw):
        with torch.no_grad():
            return copy.deepcopy(self.model).eval()(**stack_inputs())["loss"]

    def resume(self, draw):
        self.saves += 1
        path = self.folder / str(self.saves)
        dcp.save(get_model_state_dict(self.model), checkpoint_id=path)
        self.model, self.handles = Stack().double(), []
        self.apply(self.model)
        state = get_model_state_dict(self.model)
        dcp.load(state, checkpoint_id=path)
        set_model_state_dict(self.model, state)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        return self.accumulate(draw)

    def short_batch(self, draw):
        loss = self.model(**stack_inputs(batch=draw.randrange(1, 4)))["loss"]
        loss.backward()
        return loss.detach()

    def play(self, seed):
        draw = random.Random(seed)
        actions = [self.hook, self.unhook, self.edit_state, self.edit_weight, self.freeze]
        actions += [self.update, self.clip, self.evaluate_a_copy, self.resume, self.short_batch]
        actions += draw.choices(actions, k=ACTIONS_A_RUN - len(actions))
        draw.shuffle(actions)
        seen = {"start": self.accumulate(draw)}
        for number, action in enumerate(actions):
            results = [action(draw), self.accumulate(draw) if draw.random() < 0.6 else None]
            recorded = [y.detach() for y in self.recorded]
            self.recorded.clear()
            tensors = whole(self.model.named_parameters()), whole_gradients(self.model)
            seen[f"{number} {action.__name__}"] = results, recorded, tensors
        return seen


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize(
    ("mesh", "fixed"),
    every_other(
        [
            ((3,), {"micro_batches": 1}),
            ((2,), {"micro_batches": 2}),
            ((2,), {"pp": 2, "micro_batches": 2}),
            ((1,), {"pp": 2, "micro_batches": 4}),
        ]
    ),
    ids=str,
)
def test_random_actions_give_the_unsharded_results(mesh, fixed, seed, tmp_path):
    model, inputs = Stack().double(), stack_inputs()
    part = sw.capture(model, inputs, batch=4 // fixed["micro_batches"])
    plan = RandomPlans(sw.capture(model, inputs), mesh, part, **fixed).draw(seed, staging=True)

    def play(apply, folder):
        with warnings.catch_warnings(action="ignore"):
            return Run(apply, tmp_path / folder).play(f"{mesh} {fixed} {seed}")

    found = on_ranks(plan.world_size, lambda: play(plan.apply, "sharded"))
    wanted = play(lambda model: None, "plain")
    close(found, [wanted] * plan.world_size, rtol=1e-7, atol=1e-9)
