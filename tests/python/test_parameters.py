"""PyTorch's usual utilities give the unsharded result on every rank, under every kind of plan."""

import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import Stack, stack_inputs
from ranks import close, on_ranks, whole, whole_gradients
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor
from torch.optim import swa_utils

import shardwright as sw

LAYOUTS = {"dp=2,zero=3": 2, "pp=3,micro=2": 3, "pp=2,tp=2,micro=2": 4}


def backward(model, seed=0):
    model(**stack_inputs(seed))["loss"].backward()
    return [p for p in model.parameters() if p.grad is not None]


def norms(model):
    trained = backward(model)
    found = [p.grad.norm().item() for p in trained]
    found += [float(p.detach().abs().max()) for p in model.parameters()]
    found += [bool((p.grad > 0.05).any()) for p in trained]
    found.append(nn.utils.parameters_to_vector(trained).square().sum().item())
    for kind, foreach in [(2, False), (2, True), (1, None), (math.inf, None)]:
        found.append(nn.utils.clip_grad_norm_(trained, 0.2 / kind + 0.01, kind, True, foreach))
        found[-1] = found[-1].item()
    nn.utils.clip_grad_value_(trained, 0.005)
    return found, whole_gradients(model)


def optimizers(model):
    for seed, make in enumerate(
        [
            lambda own: torch.optim.AdamW(own, foreach=True),
            lambda own: torch.optim.AdamW(own, fused=True, amsgrad=True),
            lambda own: torch.optim.SGD(own, 0.1, 0.9, weight_decay=0.1, foreach=True),
            lambda own: torch.optim.SGD(own, 0.1, 0.9, fused=True),
            torch.optim.RMSprop,
        ]
    ):
        optimizer = make(model.parameters())
        for _ in range(2):
            backward(model, seed)
            optimizer.step()
            optimizer.zero_grad()
    return whole(model.named_parameters())


def averages(model):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    for seed in range(2):
        for p in backward(model, seed):
            p.grad.data = p.grad.data.sign()
            p.data = p.data - 0.1 * p.grad
        average.update_parameters(model)
    own = [p.data for p in model.parameters()]
    for p, mean in zip(model.parameters(), average.parameters(), strict=True):
        p.data = mean.data
    losses = [model(**stack_inputs())["loss"].item(), average(**stack_inputs())["loss"].item()]
    for p, data in zip(model.parameters(), own, strict=True):
        p.data = data
    model.layers[0].up.weight.data = torch.eye(10, 8).double()
    return losses, model(**stack_inputs())["loss"].item()


def penalties(model):
    penalty = sum(p.square().sum() for p in model.parameters())
    matrix = model.layers[0].up.weight
    if isinstance(penalty, DTensor):
        penalty, matrix = penalty.full_tensor(), matrix.full_tensor()
    (model(**stack_inputs())["loss"] + penalty + matrix[1].sum()).backward()
    return whole_gradients(model)


def scaler(model):
    own, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), 0.1)
    for seed in range(3):
        own.scale(model(**stack_inputs(seed))["loss"]).backward()
        if seed == 1:  # One element of one shard overflows.
            gradient = model.layers[1].up.weight.grad
            spike = torch.zeros(10, 8).double().index_fill_(0, torch.tensor(9), math.inf).tril(-9)
            gradient.add_(torch.empty_like(gradient).copy_(spike))
        own.step(optimizer)
        own.update()
        optimizer.zero_grad()
    return own.get_scale(), whole(model.named_parameters())


def state_dicts(model):
    optimizer, full = torch.optim.AdamW(model.parameters()), StateDictOptions(full_state_dict=True)
    backward(model)
    optimizer.step()
    state = copy.deepcopy(get_model_state_dict(model, options=full))
    assert {type(x) for x in state.values()} == {torch.Tensor}
    found = [state, get_optimizer_state_dict(model, optimizer, options=full)["state"]]
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    model.load_state_dict({name: x * 2 for name, x in state.items()})
    found.append(whole(model.state_dict()))
    if dist.is_initialized():
        full.broadcast_from_rank0 = True
    set_model_state_dict(model, {name: x * 3 for name, x in state.items()}, options=full)
    found.append(whole(model.state_dict()))
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return found, whole(model.state_dict())


LOOPS = [norms, optimizers, averages, penalties, scaler, state_dicts]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_loops_over_all_parameters_give_the_unsharded_result(layout):
    model, size = Stack(3).double(), LAYOUTS[layout]
    plan = sw.evaluate(model, stack_inputs(), cluster=f"{size}xH100", layout=layout)

    def run(model):
        return {loop.__name__: loop(copy.deepcopy(model)) for loop in LOOPS}

    found, wanted = on_ranks(size, lambda: run(plan.apply(model))), run(model)
    assert wanted["scaler"][0] == 2.0**15
    close(found, [wanted] * size, rtol=1e-7, atol=1e-9)


def test_a_stage_stores_only_its_own_and_tied_copies_stay_equal():
    model = Stack(3)
    plan = sw.evaluate(model, stack_inputs(), cluster="3xH100", layout="pp=3,micro=2")

    def on_rank():
        plan.apply(model)
        torch.manual_seed(dist.get_rank())
        nn.init.normal_(model.embed.weight)
        norm = nn.utils.clip_grad_norm_(backward(model), 1.0)
        alone = norm.item() if dist.get_rank() == 1 else None  # It must need no other rank.
        return {n: p.to_local().detach().clone() for n, p in model.named_parameters()}, alone

    shards = [own for own, _ in on_ranks(3, on_rank)]
    assert torch.equal(shards[0]["embed.weight"], shards[2]["embed.weight"])
    for name, parameter in model.named_parameters():
        copies = 2 if name == "embed.weight" else 1
        assert sum(own[name].numel() for own in shards) == copies * parameter.numel()


@pytest.mark.parametrize("layout", ["dp=2,zero=3", "pp=2,micro=1"])
def test_what_was_attached_to_parameters_before_apply_stays_attached(layout):
    model = Stack().double()
    plan = sw.evaluate(model, stack_inputs(), cluster="2xH100", layout=layout)

    def loop(apply):
        listed, calls = list(model.parameters()), []
        optimizer = torch.optim.Adagrad(listed, lr=0.1)
        model.gain.note = "kept"
        doubling = model.layers[0].up.weight.register_hook(lambda gradient: gradient * 2)
        model.layers[1].up.bias.register_post_accumulate_grad_hook(lambda p: calls.append(1))
        for seed in range(4):
            backward(model, seed)
            if seed == 1:  # With a state in the optimizer, and gradients waiting.
                apply(model)
            if seed == 2:
                doubling.remove()
            nn.utils.clip_grad_norm_(listed, 0.1)
            optimizer.step()
            optimizer.zero_grad()
        assert model.gain.note == "kept"
        return whole(model.named_parameters()), calls

    close(on_ranks(2, lambda: loop(plan.apply)), [loop(lambda model: None)] * 2)


def test_a_forward_alone_gives_no_gradient():
    model = Stack()
    plan = sw.evaluate(model, stack_inputs(), cluster="2xH100", layout="dp=2")

    def on_rank():
        plan.apply(model)(**stack_inputs())
        return [name for name, p in model.named_parameters() if p.grad is not None]

    assert on_ranks(2, on_rank) == [[], []]


@pytest.mark.parametrize("layout", ["dp=2,zero=3", "pp=2,micro=1"])
def test_a_resumed_run_continues_bit_for_bit(layout, tmp_path):
    plan = sw.evaluate(Stack(dropout=0.5), stack_inputs(), cluster="2xH100", layout=layout)

    def start(seed):
        model = plan.apply(Stack(dropout=0.5))
        model.spare.requires_grad_(False)  # It would have no state to load.
        torch.manual_seed(seed + dist.get_rank())
        return model, torch.optim.AdamW(model.parameters())

    def steps(model, optimizer):
        return [sw.step(model, stack_inputs(), optimizer, max_grad_norm=1).item() for _ in "ab"]

    def on_rank():
        run = start(0)
        steps(*run)
        dcp.save(dict(enumerate(get_state_dict(*run))), checkpoint_id=tmp_path)
        generator, wanted = torch.get_rng_state(), steps(*run)
        again = start(7)
        state = dict(enumerate(get_state_dict(*again)))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(*again, model_state_dict=state[0], optim_state_dict=state[1])
        torch.set_rng_state(generator)
        assert steps(*again) == wanted
        close(whole(again[0].state_dict()), whole(run[0].state_dict()), rtol=0, atol=0)

    on_ranks(2, on_rank)
