"""Edits of sharded parameters and gradients that DTensor alone would lose or decline."""

import copy

import pytest
import torch
import torch.distributed as dist
from models import Stack, stack_inputs
from ranks import as_fake_rank, close, on_ranks, whole, whole_gradients
from torch import nn
from torch.optim.swa_utils import AveragedModel

import shardwright as sw


def a_row(w):
    w[3] = 0


def a_column(w):
    w[:, :3] *= 2


def one_element(w):
    w[-1, -1] = 5
    w.view(-1)[7] += 1


def rows_from_the_others(w):
    w[-2:] = w[:-2].mean(0, keepdim=True)


def listed_rows(w):
    w[[0, len(w) - 1]] = 1


def a_view_of_a_view(w):
    w.chunk(2)[1].t()[1].detach().fill_(1)


def a_view_that_outlives_a_change(w):
    row = w[1]
    w.mul_(2)
    w[0] = row


def plain_operands(w):
    w.mul_(torch.ones(w.shape).tril())
    w.copy_(w + torch.arange(w.shape[1]))


def draws(w):
    nn.init.normal_(w)
    w.add_(torch.rand_like(w))


def numbers(w):
    w.add_(w.argmax().item() + torch.allclose(w, w + 1))


EDITS = [a_row, a_column, one_element, rows_from_the_others, listed_rows, a_view_of_a_view]
EDITS += [a_view_that_outlives_a_change, plain_operands, draws, numbers, nn.init.eye_]


@pytest.mark.parametrize("layout", ["dp=2,zero=3", "tp=2", "pp=2,micro=2"])
def test_an_edit_gives_what_it_would_unsharded(layout):
    model, inputs = Stack().double(), stack_inputs()
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout=layout)

    def loop(apply):
        own = copy.deepcopy(model)
        average, seen = AveragedModel(own), {}
        apply(own)
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        own(**inputs)["loss"].backward()
        average.update_parameters(own)
        torch.optim.Adafactor(own.parameters()).step()
        average.update_parameters(own)
        for edit in EDITS:
            for layer in own.layers:
                edit(layer.up.weight.data)
                edit(layer.down.weight.grad)
            seen[edit.__name__] = whole(own.named_parameters()), whole_gradients(own)
        return seen, average.state_dict(), own(**inputs)["loss"].detach()

    close(on_ranks(2, lambda: loop(plan.apply)), [loop(lambda own: None)] * 2)


def test_apply_leaves_a_restored_generator_as_it_is():
    model = Stack()
    plan = sw.evaluate(model, stack_inputs(), cluster="1xH100", layout="dp=1")
    before = torch.get_rng_state()
    with as_fake_rank(0, 1):
        plan.apply(model)
    assert torch.equal(torch.get_rng_state(), before)
