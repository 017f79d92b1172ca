"""A small training job. Run this to save its plans and checkpoints in a new release's folder."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardwright as sw

LAYOUTS = {"sharded": "dp=2,zero=3", "staged": "pp=2,micro=2"}
SAVED_STEPS = 2


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2)))
        with torch.no_grad():  # No generator, whose numbers might change with PyTorch.
            for index, each in enumerate(self.parameters()):
                each.copy_((torch.arange(each.numel()) + index).sin().view_as(each))

    def forward(self, x):
        return {"loss": (self.layers(x) - x).square().mean()}


def batch(step):
    return {"x": (torch.arange(20.0) * (step + 1)).cos().view(4, 5)}


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        losses.append(model(**batch(step))["loss"])
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each.item() for each in losses]


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


if __name__ == "__main__":  # Under torchrun, on two ranks.
    for name, layout in LAYOUTS.items():
        model = Regression()
        plan = sw.evaluate(model, batch(0), cluster="2xH100", layout=layout)
        optimizer = optimizer_of(plan.apply(model))
        train(model, optimizer, range(SAVED_STEPS))
        dcp.save(state_of(model, optimizer), checkpoint_id=Path(sys.argv[1], name))
        if dist.get_rank() == 0:
            plan.save(Path(sys.argv[1], name, "plan.json"))
    dist.barrier()
    dist.destroy_process_group()
