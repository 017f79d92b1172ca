"""An optimizer's state and the weights on the host, or moments in bf16, in the user's own loop."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkout import slow
from models import Stack, stack_inputs
from ranks import as_fake_rank, close, on_ranks, whole, whole_gradients
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardwright as sw
from shardwright._runtime import working_weights
from shardwright._spmd import dtensors
from shardwright._spmd.hosted import Hosted
from shardwright._weights import checkpoints

OPTIMIZERS = [
    functools.partial(torch.optim.AdamW, lr=0.01, fused=True),
    functools.partial(torch.optim.Adam, lr=0.01, weight_decay=0.1, foreach=True),
    functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    torch.optim.Adafactor,
]


@functools.cache
def graph(dtype):
    return sw.capture(Stack(), stack_inputs(), dtype=dtype)


def planned(layout, dtype="f32", ranks=2, **options):
    return sw.evaluate(graph(dtype), cluster=f"{ranks}xH100", layout=layout, **options)


def places(tensors):
    """Where each of this rank's is stored, and in which type."""
    shards = [dtensors.shard_of(x) for x in tensors if x is not None and x.dim()]
    return {
        ("host" if x.on_host else "device", x.stored.dtype) if isinstance(x, Hosted) else "plain"
        for x in shards
        if not x.is_meta
    }


def state_of(optimizer):
    return [x for own in optimizer.state.values() for x in own.values()]


def train(model, optimizer):
    """It accumulates, clips, evaluates and edits, as loops do."""
    for step in range(3):
        for part in range(1 + step % 2):
            model(**stack_inputs(step + part))["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step != 1)
        with torch.inference_mode():
            model(**stack_inputs())
        model.to("cpu").layers[0].up.weight.data[1] = 0.5
        model.gain.data = model.gain.data * 0.9
    return whole(model.named_parameters())


def test_any_optimizer_trains_as_without_offload_and_keeps_its_state_where_it_was_planned():
    layouts = [
        "zero=3,offload=optimizer+parameters",
        "zero=1,micro=1,offload=optimizer+parameters+activations",
        "pp=2,micro=2,schedule=zero-bubble,offload=optimizer+parameters",
        "zero=2,offload=optimizer",
        "zero=1,offload=parameters,recompute=full",
    ]
    plans = list(map(planned, layouts))
    makers = [*OPTIMIZERS, OPTIMIZERS[0]]

    def run(plan, make):
        model = copy.deepcopy(plan.apply(Stack()))
        optimizer = make(model.parameters())
        return train(model, optimizer), places(state_of(optimizer)), places(model.parameters())

    found = on_ranks(2, lambda: list(map(run, plans, makers)))[0]
    on_host = {("host", torch.float32)}
    for layout, make, (weights, state, stored) in zip(layouts, makers, found, strict=True):
        model = Stack()
        close(weights, train(model, make(model.parameters())), rtol=1e-4, atol=1e-5)
        assert {type(x) for x in weights.values()} == {torch.Tensor}
        assert state == (on_host if "optimizer" in layout else {"plain"})
        assert stored - {"plain"} == on_host


@pytest.mark.parametrize(
    ("dtype", "stays"), [("bf16", ("device", torch.bfloat16)), ("f16", ("host", torch.float32))]
)
def test_a_narrow_gradient_stays_on_the_device_until_another_is_added(dtype, stays):
    found = []
    with as_fake_rank(0, 1):
        for layout in ("offload=optimizer", "offload=parameters", "offload=none"):
            model = planned(layout, dtype, 1).apply(Stack())
            optimizer, scaler = OPTIMIZERS[0](model.parameters()), torch.amp.GradScaler("cpu", 2**8)
            for seed, wanted in enumerate([stays, ("host", torch.float32)]):
                scaler.scale(model(**stack_inputs(seed))["loss"]).backward()
                own = places(x.grad for x in model.parameters() if x is not model.spare)
                assert own == ({"plain"} if "none" in layout else {wanted})
            scaler.step(optimizer)
            found.append((whole_gradients(model), model(**stack_inputs())["loss"].detach()))
    close(found[:2], found[2:] * 2, rtol=0, atol=0)


def test_a_checkpoint_moves_between_plans_with_and_without_offload(tmp_path):
    plans = [planned(x) for x in ("zero=3,offload=optimizer", "pp=2", "pp=2,offload=optimizer")]

    def on_rank():
        for step, plan in enumerate([*plans, plans[0]]):
            model = plan.apply(Stack())
            optimizer = OPTIMIZERS[0](x for x in model.parameters() if x is not model.spare)
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            if step == 3:
                checkpoints.load_model(model, tmp_path / "whole")
                checkpoints.load_optimizer(model, optimizer, tmp_path / "whole")
            elif step:
                dcp.load(state, checkpoint_id=tmp_path / str(step))
                set_state_dict(
                    model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
                )
            else:
                optimizer.state.clear()
            sw.step(model, stack_inputs(step), optimizer)
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=tmp_path / str(step + 1))
            checkpoints.save_model(model, tmp_path / "whole")
            checkpoints.save_optimizer(model, optimizer, tmp_path / "whole")
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        assert b"shardwright" not in file.getvalue()
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        sw.step(model, stack_inputs(4), optimizer)
        return whole(model.named_parameters()), places(state_of(optimizer))

    model = Stack()
    optimizer = OPTIMIZERS[0](model.parameters())
    for step in range(5):
        model(**stack_inputs(step))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    for weights, state in on_ranks(2, on_rank):
        close(weights, whole(model.named_parameters()), rtol=1e-4, atol=1e-5)
        assert state == {("host", torch.float32)}


@pytest.mark.parametrize(("layout", "place"), [("dp=1", "device"), ("offload=optimizer", "host")])
def test_moments_in_bf16_decay_as_they_do_in_fp32(layout, place):
    with as_fake_rank(0, 1):
        model = planned(layout, "bf16", 1, optimizer_state="bf16").apply(Stack())
        weight = model.layers[0].up.weight
        optimizer = OPTIMIZERS[0]([weight])
        sw.step(model, stack_inputs(), optimizer)
        assert places(state_of(optimizer)) == {(place, torch.bfloat16)}
        first = optimizer.state[weight]["exp_avg_sq"].full_tensor()
        for _ in range(100):
            weight.grad = torch.zeros_like(weight)
            optimizer.step()
        close(
            optimizer.state[weight]["exp_avg_sq"].full_tensor(),
            first * 0.999**100,
            rtol=0.02,
            atol=0,
        )


@pytest.mark.parametrize(
    "layout",
    ["devices=2+1,zero=3+0,micro_batches=2", pytest.param("groups=replicas,zero=1+0", marks=slow)],
)
def test_groups_of_devices_offload_and_accumulate(layout):
    model, layout = Stack().double(), f"{layout},offload=activations+optimizer+parameters"
    plan = sw.evaluate(model, stack_inputs(), cluster="2xH100+1xA100-80GB", layout=layout)

    def updated(model):
        for step in range(2):
            model(**stack_inputs(step))["loss"].backward()
        OPTIMIZERS[2](model.parameters()).step()
        return whole(model.named_parameters())

    close(on_ranks(3, lambda: updated(plan.apply(model, feed="batch"))), [updated(model)] * 3)


def test_a_group_that_does_not_offload_holds_no_second_gradient_beside_those_that_do():
    model = Stack().double()
    plan = sw.evaluate(
        model, stack_inputs(), cluster="1xH100+1xA100-80GB", layout="groups=replicas"
    )

    def on_rank():
        plan.apply(model, feed="batch")
        working_weights.note_offloaded(model, dict(model.named_parameters()))
        seen = []
        for step in range(2):
            loss = model(**stack_inputs(step))["loss"]
            seen.append(places(x.grad for x in model.parameters()))
            loss.backward()
        seen.append(places(x.grad for x in model.parameters()))
        assert seen == [set(), {("host", torch.float64)}, {"plain"}]
        return whole_gradients(model)

    found = on_ranks(2, on_rank)
    for step in range(2):
        model(**stack_inputs(step))["loss"].backward()
    close(found, [whole_gradients(model)] * 2)
