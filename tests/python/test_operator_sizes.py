"""Every lowering, at smaller sizes than those that it was captured at."""

import contextlib
import os

import pytest
import torch
from operator_cases import CASES, Case
from ranks import as_fake_rank
from torch import nn

import shardwright as sw

pytestmark = pytest.mark.skipif(
    os.environ.get("SHARDWRIGHT_SLOW_TESTS") != "1", reason="SHARDWRIGHT_SLOW_TESTS is not 1"
)


class OfInputs(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, batch, *tensors):
        return self.function(*(x * self.gain if x.is_floating_point() else x for x in tensors))


def smaller(model, tensors):
    """Each size in turn is one less, wherever it occurs and PyTorch takes that."""
    for size in sorted({n for x in tensors for n in x.shape if n > 2}):
        own = [x[tuple(slice(n - (n == size)) for n in x.shape)].contiguous() for x in tensors]
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            yield own, model(None, *own)


# Shrinking the rows of that one's weights leaves it no experts that the planner takes.
@pytest.mark.parametrize("name", [x for x in CASES if x != "experts_that_weigh_their_input"])
@pytest.mark.filterwarnings("ignore:the model is captured again")
def test_a_smaller_call_computes_what_pytorch_does(name):
    case = Case(name)
    tensors = [x.detach() for x in case.parameters()]
    model, batch = OfInputs(case.function), torch.zeros(11)
    calls = [(tensors, model(None, *tensors)), *smaller(model, tensors)]
    plan = sw.evaluate(model, (batch, *tensors), cluster="1xH100", layout="dp=1")
    with as_fake_rank(0, 1):
        plan.apply(model)
        for own, wanted in calls:
            torch.testing.assert_close(model(batch, *own), wanted, equal_nan=True)
