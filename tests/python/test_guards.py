"""After `apply`, a module follows all that its forward reads, and leaves all that it writes."""

import collections
import contextlib
import copy
import ctypes
import dataclasses
import datetime
import itertools
import os
import random
import threading
import time
import types
import warnings
from unittest import mock

import models
import numpy as np
import pytest
import torch
import torch.distributed as dist
from models import Net, Stack, stack_inputs
from ranks import as_fake_rank, close, on_ranks, whole_gradients
from torch import nn

import shardwright as sw
from shardwright._runtime import variant_factory

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
GAIN = 2.0

pytestmark = pytest.mark.filterwarnings("ignore:.*a plan of its own")


@contextlib.contextmanager
def applied(model):
    """On one rank, where guards work as on many. It gives a mock that counts the later captures."""
    plan = sw.evaluate(model, X, cluster="1xH100", layout="dp=1")
    with as_fake_rank(0, 1):
        plan.apply(model)
        with mock.patch.object(
            variant_factory, "capture_module", wraps=variant_factory.capture_module
        ) as spy:
            yield spy


@dataclasses.dataclass
class Options:
    gain: float = 2.0
    unread: int = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 2.0


class Aliased:
    true_gain = 2.0

    def __getattribute__(self, name):
        return super().__getattribute__("true_gain" if name == "gain" else name)


class Defaults:
    gain = 2.0


def enclosing():
    gain = 2.0

    def change(new):
        nonlocal gain
        gain = new

    return types.SimpleNamespace(get=lambda: gain, change=change)


def change(target, key, value=3.0):
    target.__setitem__(key, value) if hasattr(target, "__setitem__") else setattr(
        target, key, value
    )


STATES = {  # How to make it, read it and change it.
    "dict": (lambda: {"a": {"b": 2.0}}, lambda s: s["a"]["b"], lambda s: change(s["a"], "b")),
    "absent key": (dict, lambda s: s.get("a", 2.0), lambda s: change(s, "a")),
    "list": (lambda: [2.0], sum, lambda s: s.append(1.0)),
    "set": (set, lambda s: 2.0 + ("on" in s), lambda s: s.add("on")),
    "object": (Options, lambda s: getattr(s, "GAIN".lower()), lambda s: change(s, "gain")),
    "absent attribute": (Options, lambda s: getattr(s, "new", 2.0), lambda s: change(s, "new")),
    "vars": (Options, lambda s: vars(s)["gain"], lambda s: change(s, "gain")),
    "slots": (Slotted, lambda s: s.gain, lambda s: change(s, "gain")),
    "alias": (Aliased, lambda s: s.gain, lambda s: change(s, "true_gain")),
    "namespace": (lambda: types.SimpleNamespace(a=2.0), lambda s: s.a, lambda s: change(s, "a")),
    "class": (Defaults, lambda s: s.gain, lambda s: change(Defaults, "gain")),
    "closure": (enclosing, lambda s: s.get(), lambda s: s.change(3.0)),
    "global": (list, lambda s: GAIN, lambda s: change(globals(), "GAIN")),
    "environment": (
        list,
        lambda s: float(os.environ.get("TEST_GAIN", 2)),
        lambda s: change(os.environ, "TEST_GAIN", "3"),
    ),
    "variable by a name": (
        lambda: "TEST_GAIN",
        lambda s: float(os.environ[s]),
        lambda s: change(os.environ, s, "3"),
    ),
    "event": (threading.Event, lambda s: 2.0 + s.is_set(), lambda s: s.set()),
    "thread's own": (threading.local, lambda s: getattr(s, "a", 2.0), lambda s: change(s, "a")),
    "buffer": (lambda: ctypes.c_double(2), lambda s: s.value, lambda s: change(s, "value")),
    "optimizer": (
        lambda: torch.optim.SGD([torch.zeros(1)], lr=2.0),
        lambda s: s.param_groups[0]["lr"],
        lambda s: change(s.param_groups[0], "lr"),
    ),
    "distribution": (
        lambda: torch.distributions.Normal(2.0, 1.0),
        lambda s: s.mean,
        lambda s: change(s, "loc", torch.tensor(3.0)),
    ),
    "tensor": (lambda: [torch.tensor(2.0)], lambda s: s[0], lambda s: s[0].data.add_(1)),
    "array": (lambda: np.array([2.0]), lambda s: float(s[0]), lambda s: change(s, 0)),
}


@pytest.mark.parametrize("kind", STATES)
def test_state_that_forward_reads_is_followed(kind, monkeypatch):
    monkeypatch.setattr(Defaults, "gain", 2.0)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    monkeypatch.setenv("TEST_GAIN", "2")
    make, read, alter = STATES[kind]
    model = Net(lambda net, x: net.linear(x) * read(net.state), state=make())
    plain = model.linear(X)
    with applied(model) as captures:
        close(model(X), plain * 2)
        assert captures.call_count == 0
        alter(model.state)
        close(model(X), plain * 3)


def test_a_parameters_own_attributes_are_followed():
    def forward(net, x):
        return net.linear(x) * net.linear.weight.gain * getattr(net.linear.bias, "gain", 1.0)

    model = Net(forward)
    model.linear.weight.gain, plain = 2.0, model.linear(X)
    with applied(model):
        close(model(X), plain * 2)
        model.linear.weight.gain = 3.0
        close(model(X), plain * 3)
        model.linear.bias.gain = 2.0
        close(model(X), plain * 6)


def test_a_replaced_function_of_pytorchs_is_followed(monkeypatch):
    model = Net(lambda net, x: nn.functional.gelu(net.linear(x)))
    plain = model.linear(X)
    with applied(model):
        model(X)
        monkeypatch.setattr(nn.functional, "gelu", torch.relu)
        close(model(X), plain.relu())


def test_a_hook_may_start_the_list_that_it_appends_to():
    model = Net(lambda net, x: net.linear(x) * 2)
    plain, by_default, by_hand = model.linear(X), collections.defaultdict(list), {}
    model.linear.register_forward_hook(lambda m, a, y: by_default["y"].append(y))
    model.linear.register_forward_hook(lambda m, a, y: by_hand.setdefault("y", []).append(y))
    with applied(model) as captures:
        for calls in (3, 1):
            for _ in range(calls):
                model(X)
            close([by_default.pop("y"), by_hand.pop("y")], [[plain] * calls] * 2)
        assert captures.call_count == 0


def test_only_a_new_value_of_what_was_read_is_captured():
    model = Net(lambda net, x: net.linear(x) * net.a.gain * net.b[0], a=Options(), b=[1.0], step=0)
    plain = model.linear(X)
    with applied(model) as captures:
        model.step, model.a.unread, model.b, model.log = 1, 1, [1.0], [X]
        close(copy.deepcopy(model)(X), plain * 2)
        for gain in (2.0, 3.0, 2.0, 3.0):
            model.a.gain = gain
            close(model(X), plain * gain)
        assert captures.call_count == 1
        model.a.gain = 4.0
        model(X)
        model.a.gain = 5.0
        with pytest.warns(UserWarning, match="'a.gain' keeps changing"):
            model(X)


def test_a_copy_follows_its_own_state():
    model = Net(lambda net, x: net.linear(x) * net.state["gain"], state={"gain": 2.0})
    plain = model.linear(X)
    with applied(model):
        twin = copy.deepcopy(model)
        twin.state["gain"] = 3.0
        close([model(X), twin(X)], [plain * 2, plain * 3])


def test_modules_methods_and_the_grad_mode_are_followed():
    def forward(net, x):
        return net.act(net.linear(x)) * (1 if torch.is_grad_enabled() else 2)

    model = Net(forward, act=nn.ReLU())
    plain = model.linear(X)
    with applied(model):
        model.act = nn.Tanh()
        close(model(X), plain.tanh())
        model.act.forward = torch.sin
        close(model(X), plain.sin())
        with torch.no_grad():
            close(model(X), plain.sin() * 2)


def test_compiled_code_follows_state_too():
    model = Net(lambda net, x: net.linear(x) * net.state["gain"], state={"gain": 2.0})
    plain = model.linear(X)
    with applied(model):
        compiled = torch.compile(model, backend="aot_eager")
        for gain in (2.0, 3.0, 2.0, 4.0, 3.0):
            model.state["gain"] = gain
            close(compiled(X), plain * gain)


@pytest.mark.parametrize("layout", ["dp=2,zero=3", "pp=2,micro=1"])
def test_hooks_record_and_change_what_they_would_unsharded(layout):
    model, seen, features = Stack().double(), [], {}
    model.layers[0].register_forward_hook(lambda module, args, y: seen.append(y))
    plan = sw.evaluate(model, stack_inputs(), cluster="2xH100", layout=layout)
    assert seen == []

    def loop(model):
        first = model(**stack_inputs(0))["loss"]
        (first + seen[0].square().mean()).backward()
        handles = [
            model.layers[1].up.register_forward_pre_hook(lambda module, args: args[0] * 3),
            model.layers[1].register_forward_hook(lambda m, a, y: features.update(last=y.detach())),
        ]
        hooked = [model(**stack_inputs(seed))["loss"].item() for seed in (1, 2)]
        for handle in handles:
            handle.remove()
        losses = [first.item(), *hooked, model(**stack_inputs(3))["loss"].item()]
        return losses, [y.detach() for y in seen], features, whole_gradients(model)

    close(on_ranks(2, lambda: loop(plan.apply(model))), [loop(model)] * 2)
    assert len(seen) == 4


def test_what_forward_leaves_in_attributes_is_left_there():
    def forward(net, x):
        y = net.linear(x)
        net.penalty, net.old_penalty, net.width = y.square().mean(), y.sum(), y.shape[1]
        net.layers.clear()
        net.layers.append(y.detach())
        return y

    def loop(model):
        for x in (X, X + 1):
            (model(x).sum() + model.penalty).backward()
        return model.old_penalty.detach(), model.width, model.layers, whole_gradients(model)

    model = Net(forward, old_penalty=torch.zeros(()), layers=[])
    wanted = loop(copy.deepcopy(model))
    with applied(model) as captures:
        assert not hasattr(model, "penalty")
        close(loop(model), wanted)
        assert captures.call_count == 0


def test_a_cache_of_constants_is_no_state():
    def forward(net, x):
        if net.length != x.shape[1]:
            net.length, net.table = x.shape[1], torch.arange(x.shape[1])
        return net.linear(x * net.table)

    model = Net(forward, length=None, table=None)
    wanted = copy.deepcopy(model)(X)
    with applied(model) as captures:
        close([model(X), model(X)], [wanted] * 2)
        assert captures.call_count == 0


def counts(net, x):
    net.step += 1
    return x


def differs_at_first(net, x):
    y, net.step = x * (net.step + 1), 1
    return y


def remembers_its_first_input(net, x):
    net.first = x if net.first is None else net.first
    return x - net.first


def adds_up(net, x):
    net.totals["sum"] += x.sum()
    return x


def hooks_a_tensor(net, x):
    y = net.linear(x)
    y.register_hook(torch.neg)
    return y


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (counts, "from call to call in the attribute 'step'"),
        (differs_at_first, "from call to call in the attribute 'step'"),
        (remembers_its_first_input, "from call to call in the attribute 'first'"),
        (adds_up, "a tensor that an earlier call made"),
        (hooks_a_tensor, "register_hook"),
        (lambda net, x: x * next(net.schedule), "it uses a count"),
        (lambda net, x: x * time.time(), "reads the time"),
        (lambda net, x: x * (datetime.date.today().year > 2000), "reads the time"),
        (lambda net, x: net.log.append(1) or x * (len(net.log) > 3), "from call to call in a list"),
        (lambda net, x: net.log.append(x.sum().item()) or x, "result of item"),
        (lambda net, x: torch.manual_seed(0) and torch.rand_like(x), "seeds PyTorch's generator"),
        (lambda net, x: x * (net.linear.weight.grad is None), "a parameter's .grad"),
        (lambda net, x: x * random.random(), "random numbers from Python"),
        (lambda net, x: x * net.python.gauss(0, 1), "random numbers from Python"),
        (lambda net, x: x * np.random.rand(), "random numbers from NumPy"),
        (lambda net, x: x * net.numpy.random(), "random numbers from NumPy"),
        (lambda net, x: x * np.random.default_rng().random(), "random numbers"),
        (lambda net, x: x * net.derived, "computed from parameters"),
    ],
)
def test_python_that_a_graph_cannot_hold_is_refused(function, text):
    generators = {"python": random.Random(0), "numpy": np.random.default_rng(0)}
    model = Net(function, step=0, log=[], first=None, totals={"sum": 0.0}, **generators)
    model.schedule, model.derived = itertools.count(), model.linear.bias.sum()
    with pytest.raises(sw.CaptureError, match=text):
        sw.capture(model, X)
    assert (model.step, model.first, model.totals) == (0, None, {"sum": 0.0})


def globally(model, stack):
    stack.callback(nn.modules.module.register_module_forward_hook(lambda *_: None).remove)


@pytest.mark.parametrize(
    ("alter", "text"),
    [
        (lambda m, _: m.linear.register_full_backward_hook(print), "has a backward hook"),
        (globally, "registered for all modules"),
        (lambda m, _: m.add_module("more", nn.Linear(1, 1)), "'more.weight' has been added"),
        (lambda m, _: change(m.linear, "bias", None), "'linear.bias' has been removed"),
        (
            lambda m, _: change(m.linear, "bias", nn.Parameter(torch.ones(5))),
            "'linear.bias' has been replaced",
        ),
        (lambda m, _: m.double(), "has become torch.float64"),
        (lambda m, stack: stack.enter_context(torch.autocast("cpu")), "plan with dtype="),
    ],
)
def test_a_change_that_no_plan_can_follow_is_refused(alter, text):
    model = Net(lambda net, x: net.linear(x))
    with applied(model), contextlib.ExitStack() as stack:
        alter(model, stack)
        with pytest.raises(sw.BadInputError, match=text):
            model(X)


def test_a_change_on_one_rank_is_refused_on_all():
    model = Stack()
    plan = sw.evaluate(model, stack_inputs(), cluster="2xH100", layout="tp=2")

    def on_rank():
        plan.apply(model)(**stack_inputs())
        model(**stack_inputs())
        model.settings["scale"] += dist.get_rank()
        with pytest.raises(sw.PlanMismatchError, match="the ranks' models differ"):
            model(**stack_inputs())

    on_ranks(2, on_rank)


@pytest.mark.parametrize("layout", ["dp=2,zero=3", "pp=2,micro=2"])
def test_an_adapter_merges_and_switches_off(layout):
    peft = pytest.importorskip("peft")
    base, inputs = models.build("llama")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout=layout)

    def loop(model):
        model(**inputs).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        losses = {}
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            for name, action in [("merged", model.merge_adapter), ("apart", model.unmerge_adapter)]:
                action()
                losses[name] = model(**inputs).loss.item()
            with model.disable_adapter():
                losses["off"] = model(**inputs).loss.item()
        return losses

    found, wanted = on_ranks(2, lambda: loop(plan.apply(model))), loop(model)
    assert wanted["merged"] != pytest.approx(wanted["off"], rel=2e-4)
    close(found, [wanted] * 2)
