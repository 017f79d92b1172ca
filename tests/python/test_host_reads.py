"""A forward may read the values of tensors that are the same in every call, and of no others."""

import random

import pytest
import torch
from models import Net
from ranks import as_fake_rank
from torch import nn

import shardwright as sw

X = torch.linspace(-1, 1, 24).view(4, 6).sin()


def by_positions(net, x):
    places = torch.arange(5)
    places[1:3] += 2  # A change through a view counts.
    y = net.linear(x)
    torch._check_tensor_all(y.isfinite(), lambda: "an assertion does not run")
    y = y * 2 if places.sum() == 14 and x.new_ones(2).all() else y
    y = y[:, places > 2] * places.unique().sum()
    return y[:, : places[3]].repeat_interleave(torch.tensor([1, 0, 2]), 1) * places.tolist()[1]


def test_values_that_follow_from_sizes_may_be_read():
    model = Net(by_positions)
    result = sw.verify(model, X, sw.evaluate(model, X, cluster="2xH100", layout="dp=2"))
    assert result.ok, result.reason


def overwritten(net, x):
    flags = torch.zeros(4)
    flags[:2].copy_(x[0, :2])
    return flags


@pytest.mark.parametrize(
    "read", [overwritten, lambda net, x: net.gain, lambda net, x: torch.rand(2)]
)
def test_values_that_may_change_may_not(read):
    model = Net(lambda net, x: x if read(net, x).sum() > 0 else -x, gain=nn.Buffer(torch.ones(1)))
    with pytest.raises(sw.CaptureError, match="on the values of another"):
        sw.capture(model, X)


def test_a_number_that_is_read_only_for_an_assertion_is_left_out():
    def asserting(net, x):
        torch._check((x > 0).sum(1).max().item() <= 6)
        return net.linear(x)

    assert [op["type"] for op in sw.capture(Net(asserting), X).to_dict()["ops"]] == ["linear"]


def test_layer_drop_by_python_is_captured_only_if_it_is_off():
    model = Net(lambda net, x: x if random.uniform(0, 1) < net.rate else net.linear(x), rate=0.0)
    assert [op["type"] for op in sw.capture(model, X).to_dict()["ops"]] == ["linear"]
    model.rate = 0.1
    with pytest.raises(sw.CaptureError, match="draws random numbers from Python"):
        sw.capture(model, X)


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 5)

    def forward(self, x, grid, sizes):
        pieces = self.linear(x).split(grid.prod(-1).tolist(), 1)
        return torch.cat([piece.softmax(1) for piece in pieces], 1) * sizes[:, None]


def test_an_input_that_states_sizes_is_fixed_if_it_is_read():
    model = Patches()
    inputs = {"x": X, "grid": torch.tensor([[1, 2], [3, 1]]), "sizes": torch.arange(4)}
    plan = sw.evaluate(model, inputs, cluster="1xH100", layout="dp=1")
    other = inputs | {"sizes": torch.arange(4) + 3}
    wanted = model(**other)
    with as_fake_rank(0, 1):
        sw.Plan.from_dict(plan.to_dict()).apply(model)
        torch.testing.assert_close(model(**other), wanted)
        with pytest.raises(sw.PlanMismatchError, match=r"'grid' was \[\[1, 2\], \[3, 1\]\] when"):
            model(**inputs | {"grid": torch.tensor([[3, 1], [1, 2]])})
    with pytest.raises(sw.BadInputError, match="inputs of the whole global batch"):
        sw.capture(Patches(), inputs | {"x": X[:2], "sizes": torch.arange(2)}, batch=4)
