"""Training with a plan, on real processes."""

import copy
import functools
import re
import subprocess
import sys
import warnings

import models
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchvision
from checkout import ROOT, slow
from models import Gated
from random_plans import RandomPlans
from ranks import (
    Collectives,
    as_fake_rank,
    close,
    on_ranks,
    planned_collectives,
    whole,
    whole_gradients,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import functional as F  # noqa: N812

import shardwright as sw


@functools.cache
def random_plans(name, mesh):
    return RandomPlans(sw.capture(*models.build(name)), mesh)


def train(model, optimizer, steps, feed=lambda x: x):
    losses = []
    for step in steps:
        loss = model(**{k: feed(x) for k, x in models.token_inputs(seed=step % 3).items()}).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_twenty_steps_follow_the_single_process_curve():
    model, _ = models.build("llama")
    plan = random_plans("llama", (2, 2)).draw(3)

    def on_rank():
        names, rows = list(model.state_dict()), plan.batch_rows()
        assert plan.apply(model) is model
        assert list(model.state_dict()) == names
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert all(isinstance(p, DTensor) for p in model.parameters())
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        return train(model, optimizer, range(20), lambda x: x[rows.start : rows.stop])

    curves = on_ranks(4, on_rank)
    wanted = train(model, torch.optim.AdamW(model.parameters(), lr=1e-2), range(20))
    assert wanted[-1] < wanted[0] * 0.6
    close(curves, [wanted] * 4)


def test_the_example_trains_under_torchrun():
    script = ROOT / "examples/train_llama.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    done = subprocess.run(
        [*launcher, "--local-addr=127.0.0.1", script, "--compare"],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    rows = re.findall(r"step +\d+ +loss (\S+) +unsharded (\S+)", done.stdout)
    assert len(rows) == 20
    assert [float(a) for a, _ in rows] == pytest.approx([float(b) for _, b in rows], rel=1e-3)


def test_a_checkpoint_moves_to_another_plan_and_world_size(tmp_path):
    model, _ = models.build("gpt2")
    model.eval()
    first = sw.evaluate(model, models.token_inputs(), cluster="4xH100", layout="dp=2,tp=2,zero=3")
    second = random_plans("gpt2", (3,)).draw(1)

    def save():
        optimizer = torch.optim.AdamW(first.apply(model).parameters(), lr=1e-2)
        train(model, optimizer, range(2))
        dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=tmp_path)

    def resume():
        with torch.device("meta"):
            empty = models.BUILDERS["gpt2"]().double().eval()
        optimizer = torch.optim.AdamW(second.apply(empty).parameters(), lr=1e-2)
        state = dict(enumerate(get_state_dict(empty, optimizer)))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(empty, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        return train(empty, optimizer, range(2, 5))

    on_ranks(4, save)
    curves = on_ranks(3, resume)
    close(curves, [train(model, torch.optim.AdamW(model.parameters(), lr=1e-2), range(5))[2:]] * 3)


@pytest.mark.parametrize("batch", [2, 7])
def test_every_way_of_feeding_gives_the_unsharded_gradients(batch):
    torch.manual_seed(0)
    plain, x, y = Gated().double(), torch.randn(batch, 6).double(), torch.randint(5, (batch,))
    plan = RandomPlans(sw.capture(plain, x[:1], batch=batch), (2, 2)).draw(batch)

    def on_rank():
        unfed = plan.apply(plain)
        rows, found = plan.batch_rows(), []
        mesh = unfed.gate.device_mesh
        for way in ("whole", "own", "distributed"):
            model = copy.deepcopy(unfed)
            if way == "own":
                loss = F.cross_entropy(model(x[rows.start : rows.stop]), y[rows.start : rows.stop])
            elif way == "whole":
                loss = F.cross_entropy(model(x), y)
            else:
                loss = F.cross_entropy(
                    model(distribute_tensor(x, mesh, [Shard(1), Shard(0)])).full_tensor(), y
                )
            loss.backward()
            found.append(whole_gradients(model))
        return found

    found = on_ranks(4, on_rank)
    F.cross_entropy(plain(x), y).backward()
    close(found, [[whole_gradients(plain)] * 3] * 4)


def test_gradients_accumulate_and_a_graph_can_be_retained():
    model, inputs = models.build("llama")
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout="zero=3")

    def steps(model):
        loss = model(**inputs).loss
        loss /= 3
        loss.backward(retain_graph=True)
        loss.backward()
        model(**models.token_inputs(seed=1)).loss.backward()
        return whole_gradients(model)

    close(on_ranks(2, lambda: steps(plan.apply(model)))[0], steps(model))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(3, 3), nn.Linear(3, 3)
        self.register_buffer("last", torch.zeros(2, 3))
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        y = self.student(x) * (self.mean + 1) + self.last
        self.last.copy_(y.detach())
        self.mean = 0.9 * self.mean + 0.1 * y.detach().mean(0)
        self.calls += 1
        return F.mse_loss(y, target) * self.calls


def test_buffers_change_as_in_the_unsharded_model():
    model, x = Stateful(), torch.randn(2, 3)
    plan = sw.evaluate(model, x, cluster="2xH100", layout="zero=3")

    def steps(model):
        for _ in range(3):
            model(x).backward()
        return whole_gradients(model), whole(model.named_buffers())

    close(on_ranks(2, lambda: steps(plan.apply(model))), [steps(model)] * 2)


class TwoBiases(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = nn.Parameter(torch.ones(4, 3)), nn.Parameter(torch.ones(4, 3))

    def forward(self, x):
        return (x * (self.one + self.two)).sum()


def test_parameters_with_equal_gradients_do_not_share_them():
    model, x = TwoBiases(), torch.randn(4, 3)
    plan = sw.plan(model, x, cluster="1xH100")

    def on_rank():
        loss = plan.apply(model)(x)
        model.zero_grad()
        loss.backward()
        model.one.grad.mul_(2)
        return model.two.grad.full_tensor()

    close(on_ranks(1, on_rank), [x])


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8, dtype=torch.float64))

    def forward(self, x):
        heads = x.view(4, 2, 8, 8) * self.weight
        attended = F.scaled_dot_product_attention(
            heads, heads, heads, dropout_p=0.5 * self.training
        )
        dropped = F.dropout(x.view(4, 16, 8) * self.weight, 0.25, self.training)
        return dropped, attended, torch.rand_like(x)


@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_agrees_across_replicas_and_differs_across_shards_and_steps(compiled):
    model, x = Dropping(), torch.rand(1, 128, dtype=torch.float64).expand(4, 128) + 1
    plan = sw.evaluate(model, x, cluster="4xH100", layout="dp=2,tp=2")

    def on_rank():
        plan.apply(model)
        run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        torch.manual_seed(dist.get_rank())
        first, second = run(x), run(x)
        # Each output is homogeneous in the weight only if backward uses the forward's masks.
        (by_weight,) = torch.autograd.grad(first[0].sum(), model.weight, retain_graph=True)
        close(by_weight.full_tensor().sum(), first[0].sum())
        first[1].sum().backward()
        return [[y.detach() for y in each] for each in (first, second)], whole_gradients(model)

    found = on_ranks(4, on_rank)
    torch.testing.assert_close(found, [found[0]] * 4, rtol=0, atol=0)
    first, second = found[0][0]
    assert 0.15 < (first[0] == 0).double().mean() < 0.35
    close(first[0].flatten()[first[0].flatten() != 0], x.flatten()[first[0].flatten() != 0] / 0.75)
    for now, later in zip(first, second, strict=True):
        assert not torch.equal(now, later)
        assert not torch.equal(now[0], now[2])


@pytest.mark.parametrize("name", ["resnet", "gpt2"])
def test_one_plan_serves_train_and_eval(name):
    model, inputs = models.build(name)
    plan = random_plans(name, (2,)).draw(0)

    def both_modes(model):
        run = (lambda: model(*inputs)) if name == "resnet" else lambda: model(**inputs).loss
        with warnings.catch_warnings(action="error", category=UserWarning):
            model.train()
            trained = run().detach()
            model.eval()
            with torch.no_grad():
                evaluated = run()
        assert not torch.allclose(trained, evaluated)
        return evaluated, whole(model.named_buffers())

    close(on_ranks(2, lambda: both_modes(plan.apply(model.eval()))), [both_modes(model)] * 2)


def test_a_mode_with_another_graph_gets_a_plan_of_its_own():
    model = nn.Sequential(
        nn.Linear(6, 6), torchvision.ops.StochasticDepth(0.5, "row"), nn.Linear(6, 3)
    )
    x = torch.randn(4, 6)
    plan = sw.evaluate(model, x, cluster="2xH100", layout="tp=2")

    def on_rank():
        plan.apply(model)(x).sum().backward()
        with pytest.warns(UserWarning, match="a plan of its own"):
            return model.eval()(x).detach()

    close(on_ranks(2, on_rank), [model.eval()(x).detach()] * 2)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("mixtral", "aot_eager"),
        pytest.param("llama", "inductor", marks=slow),
        pytest.param("t5", "aot_eager", marks=slow),
        pytest.param("resnet", "aot_eager", marks=slow),
    ],
)
def test_torch_compile_gives_the_same_step_and_the_same_collectives(
    name, backend, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, inputs = models.build(name, torch.float64 if name == "resnet" else torch.float32)
    model.train(name != "t5")
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout="zero=3")

    def step(run):
        loss = run(*inputs).square().mean() if name == "resnet" else run(**inputs).loss
        loss.backward()
        return loss.detach()

    def on_rank():
        compiled = torch.compile(plan.apply(model), backend=backend, fullgraph=True)
        step(compiled)
        with torch.profiler.profile() as profile:
            loss = step(compiled)
        gathers = sum(e.name == "gloo:all_gather" for e in profile.events())
        return (loss, whole_gradients(model), whole(model.named_buffers())), gathers

    found = on_ranks(2, on_rank)
    step(model)
    wanted = (step(model), whole_gradients(model), whole(model.named_buffers()))
    close(found[0][0], wanted, rtol=1e-4, atol=1e-5)
    planned = sum(n for (kind, *_), n in planned_collectives(plan).items() if kind == "all_gather")
    assert found[0][1] == planned + (name == "resnet")  # Its output is gathered for the caller.


def test_attention_stays_fused_and_causal_with_grouped_heads():
    model, inputs = models.build("llama", torch.float32)
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout="dp=2")

    def on_rank():
        plan.apply(model)
        with torch.profiler.profile(record_shapes=True) as profile:
            model(**inputs).loss.backward()
        fused = [
            e
            for e in profile.events()
            if e.name == "aten::_scaled_dot_product_flash_attention_for_cpu"
        ]
        return [(e.input_shapes[0][1], e.input_shapes[1][1], e.concrete_inputs[4]) for e in fused]

    assert on_ranks(2, on_rank)[0] == [(4, 2, True)] * 2


def test_mixed_precision_keeps_master_weights():
    model, inputs = models.build("llama", torch.bfloat16)
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout="zero=3")

    def on_rank():
        narrow = plan.apply(copy.deepcopy(model), master_weights=False)
        plan.apply(model)
        with Collectives() as seen:
            loss = model(**inputs).loss
            loss.backward()
        assert seen.counts == planned_collectives(plan)
        assert loss == narrow(**inputs).loss
        return {p.grad.dtype for p in model.parameters()}, {p.dtype for p in narrow.parameters()}

    assert on_ranks(2, on_rank)[0] == ({torch.float32}, {torch.bfloat16})


def refusal(plan, model, size=2):
    before = dict(model.named_parameters())
    with as_fake_rank(0, size), pytest.raises(sw.PlanMismatchError) as caught:
        plan.apply(model)
    assert all(p is before[name] for name, p in model.named_parameters())
    return str(caught.value)


def test_a_plan_for_something_else_is_refused_by_name():
    def mlp(hidden=8, activation=nn.ReLU, bias=True):
        return nn.Sequential(nn.Linear(6, hidden), activation(), nn.Linear(hidden, 3, bias))

    plan = sw.plan(mlp(), torch.zeros(4, 6), cluster="2xH100")
    assert "world size of 2, but this job's is 3" in refusal(plan, mlp(), size=3)
    assert "'0.weight' is [8, 6] in the plan, but [9, 6] in the model" in refusal(plan, mlp(9))
    assert "lacks '2.bias'" in refusal(plan, mlp(bias=False))
    assert "operator '1.gelu'" in refusal(plan, mlp(activation=nn.GELU))
    assert "is torch.float32 in the plan, but torch.float64" in refusal(plan, mlp().double())
    assert "is trained in the plan, but frozen" in refusal(plan, mlp().requires_grad_(False))
    assert "made from a model file" in refusal(
        sw.plan(ROOT / "examples/mlp.json", cluster="2xH100"), mlp()
    )

    with as_fake_rank(1, 2):
        model = plan.apply(mlp())
        for x, text in [
            (torch.zeros(5, 6), "has 5 rows, but the plan is for at most 4; plan with a larger"),
            (torch.zeros(4, 6).double(), "is torch.float64, but the plan is for torch.float32"),
            (torch.zeros(4, 6, requires_grad=True), "needs a gradient"),
            (None, "no argument has the batch"),
        ]:
            with pytest.raises(sw.PlanMismatchError, match=text):
                model(x)
        with pytest.raises(sw.BadInputError, match="first derivatives only"):
            model(torch.zeros(4, 6)).sum().backward(create_graph=True)
        with pytest.raises(sw.BadInputError, match="already sharded"):
            plan.apply(model)


def test_weights_that_only_some_ranks_have_are_refused():
    plan = sw.evaluate(Gated(), torch.zeros(4, 6), cluster="2xH100", layout="dp=2")

    def on_rank():
        with pytest.raises(sw.PlanMismatchError, match="which weights are on the meta device"):
            plan.apply(Gated().to("meta" if dist.get_rank() else "cpu"))

    on_ranks(2, on_rank)


def test_a_plan_is_evaluated_again_at_its_own_batch_and_type():
    model, x = Gated(), torch.zeros(4, 6)
    plan = sw.plan(model, x, cluster="2xH100", batch=64, dtype="bf16")
    again = sw.evaluate(model, x, cluster="2xH100", plan=plan)
    assert again.to_dict()["cost"] == plan.to_dict()["cost"]


def test_ranks_with_different_plans_are_refused():
    model, x = Gated(), torch.zeros(4, 6)
    plans = [sw.evaluate(model, x, cluster="2xH100", layout=each) for each in ("dp=2", "zero=3")]

    def on_rank():
        with pytest.raises(sw.PlanMismatchError, match="different plans"):
            plans[dist.get_rank()].apply(model)

    on_ranks(2, on_rank)


def test_a_users_names_stay_text_in_the_generated_code(tmp_path):
    name = f"x')\nopen('{tmp_path}/ran', 'w')#".replace(".", "")
    model, x = nn.Sequential(), torch.randn(4, 6)
    model.add_module(name, Gated())
    plan = sw.evaluate(model, x, cluster="2xH100", layout="zero=3")
    assert sw.verify(model, x, plan).ok
    with as_fake_rank(0, 2):
        code = sw.generated_code(plan.apply(model))
    assert "all_gather" in code
    assert "open" not in code
