"""The weights that a sharded model starts from."""

import warnings

import models
import pytest
import torch
import torch.distributed as dist
from checkout import every_other
from models import Gated
from ranks import as_fake_rank, close, on_ranks, whole
from torch import nn

import shardwright as sw


def test_ranks_that_built_different_weights_start_from_the_first():
    model, inputs = models.build("llama")
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout="dp=2")

    def on_rank():
        with torch.no_grad():
            model.model.norm.weight.add_(dist.get_rank())
        return plan.apply(model).model.norm.weight.to_local().detach()

    close(on_ranks(2, on_rank), [model.model.norm.weight.detach()] * 2)


@pytest.mark.parametrize("name", every_other(["gemma", "gpt2", "t5", "bert", "mixtral", "vit"]))
def test_a_meta_model_is_initialized_as_its_constructor_would(name):
    built, inputs = models.BUILDERS[name](), models.build(name, torch.float32)[1]
    with torch.device("meta"):
        model = models.BUILDERS[name]()
    inputs = {key: x[:3].repeat_interleave(2, 0) for key, x in inputs.items()}
    graph = sw.capture(model, inputs)

    def initial_state(layout, size):
        plan = sw.evaluate(graph, cluster=f"{size}xH100", layout=layout)

        def on_rank():
            torch.manual_seed(dist.get_rank())
            with warnings.catch_warnings(action="error", category=UserWarning):
                plan.apply(model)
            assert model(**inputs).loss.isfinite()
            return whole([*model.named_parameters(), *model.named_buffers()])

        return on_ranks(size, on_rank)

    states = initial_state("zero=3", 3) + initial_state("tp=2", 2)
    torch.testing.assert_close(states, [states[0]] * 5, rtol=0, atol=0)
    close({n: states[0][n] for n, _ in built.named_buffers()}, dict(built.named_buffers()))
    for key, wanted in built.named_parameters():
        found = states[0][key]
        assert torch.equal(found == 0, wanted == 0), key  # Such as the row for padding.
        if wanted.std() == 0:
            close(found, wanted.detach())
        else:  # Five standard errors of the ratio.
            assert (found.std() / wanted.std()).log().abs() < 5 / wanted.numel() ** 0.5, key


def test_no_rank_holds_the_whole_of_a_meta_model():
    with torch.device("meta"):
        model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(16)])
    size = sum(p.nbytes for p in model.parameters())
    plan = sw.evaluate(model, (torch.zeros(4, 512),), cluster="4xH100", layout="zero=3")

    def on_rank():
        with torch.profiler.profile(profile_memory=True) as profile:
            plan.apply(model)
        changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        return int(torch.tensor([event.nbytes() for event in changes]).cumsum(0).max())

    assert all(size / 4 < peak < size / 4 + 3 * size / 16 for peak in on_ranks(4, on_rank))


def test_init_sets_what_no_initializer_does():
    real, x = Gated(), torch.randn(4, 6)
    plan = sw.evaluate(real, x, cluster="2xH100", layout="zero=3")

    def on_rank():
        with torch.device("meta"):
            bare, by_function, by_name = Gated(), Gated(), Gated()
        with pytest.raises(sw.BadInputError, match="nothing initializes 'gate'"):
            plan.apply(bare)
        with pytest.raises(sw.BadInputError, match="'gate' has no value yet"):
            plan.apply(bare, init={})(x)
        bare.load_state_dict(real.state_dict())
        close(bare(x), real(x))
        plan.apply(by_function, init=lambda model: nn.init.constant_(model.gate, 2.0))
        close(by_function.gate.full_tensor(), torch.full((5,), 2.0))
        with pytest.raises(sw.BadInputError, match=r"init has \[3\] for 'gate'"):
            plan.apply(by_name, init={"gate": torch.ones(3)})
        close(plan.apply(by_name, init=real.state_dict())(x), real(x))

    on_ranks(2, on_rank)


def narrow(module):
    if isinstance(module, nn.Linear):
        module.weight.data.normal_(std=0.02)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 50)

    def forward(self, x):
        return self.linear(x)


class Direct(Plain):
    def __init__(self):
        super().__init__()
        nn.init.normal_(self.linear.weight, std=0.02)


class ByMethod(Plain):
    def __init__(self):
        super().__init__()
        self.apply(self._init_weights)

    def _init_weights(self, module):
        narrow(module)


class Replacing(Plain):
    def __init__(self):
        super().__init__()
        self.linear.weight = nn.Parameter(torch.randn(50, 6) * 0.02)


class NarrowLinear(nn.Linear):
    def __init__(self):
        super().__init__(6, 50)
        self.weight = nn.Parameter(torch.randn(50, 6) * 0.02)


class Subclassing(Plain):
    def __init__(self):
        super().__init__()
        self.linear = NarrowLinear()


class Resetting(Plain):
    def __init__(self):
        super().__init__()
        self.reset_parameters()

    def reset_parameters(self):
        narrow(self.linear)


def afterwards():
    model = Plain()
    nn.init.normal_(model.linear.weight, std=0.02)
    return model


@pytest.mark.parametrize("make", [Direct, ByMethod, Replacing, Subclassing, afterwards, Resetting])
def test_weights_that_a_meta_model_set_by_itself_are_right_or_refused(make):
    plan = sw.evaluate(Plain(), torch.zeros(4, 6), cluster="1xH100", layout="dp=1")
    with torch.device("meta"):
        model, plain = make(), Plain()
    with as_fake_rank(0, 1):
        assert plan.apply(plain).linear.weight.full_tensor().std() > 0.2
        if make is not Resetting:
            with pytest.raises(sw.BadInputError, match="Give plan.apply an `init`"):
                plan.apply(model)
        plan.apply(model, init=None if make is Resetting else lambda own: own.apply(narrow))
        assert 0.015 < model.linear.weight.full_tensor().std() < 0.025
