"""One plan serves every smaller batch and length, and arguments that come and go."""

import torch
from models import build
from ranks import close, on_ranks, whole_gradients

import shardwright as sw


def tokens(batch, seq, seed=1):
    ids = torch.randint(53, (batch, seq), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.where(ids > 9, -100)}


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), whole_gradients(model)


def test_arguments_come_and_go():
    model, inputs = build("llama")
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout="zero=3")
    short = tokens(3, 5)
    mask = (torch.arange(5) < torch.tensor([[5], [2], [4]])).long()
    packed = {"position_ids": torch.tensor([[0, 1, 0, 1, 2]]), "use_cache": False}
    calls = [
        short | {"attention_mask": mask, "use_cache": True, "num_items_in_batch": 7},
        short | {"attention_mask": mask, "use_cache": True, "num_items_in_batch": 9},
        short | packed,
    ]
    wanted = [step(model, each) for each in calls]

    def on_rank():
        plan.apply(model, feed="batch")
        return [step(model, each) for each in calls]

    close(on_ranks(2, on_rank), [wanted] * 2)
