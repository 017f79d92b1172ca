"""Complex parameters, buffers, inputs and results. operator_cases.py has the operators."""

import pytest
import torch
from models import Net
from random_plans import RandomPlans
from torch import nn

import shardwright as sw

X = torch.linspace(-1, 1, 24).view(4, 6).sin()


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def filtered(net, x):
    z = torch.fft.fft(net.linear(x.real * x.imag)) * net.turns.conj()
    return nn.functional.linear(z, net.weight, net.bias).mH.sum(0)


def test_complex_parameters_buffers_inputs_and_results_verify():
    weight, bias = nn.Parameter(numbers(3, 5)), nn.Parameter(numbers(3))
    model = Net(filtered, weight=weight, bias=bias, turns=nn.Buffer(numbers(5)))
    graph = sw.capture(model, numbers(4, 6))
    assert sw.inspect(graph)["warnings"] == []
    sharded = sw.evaluate(graph, cluster="2xH100", layout="dp=2,zero=3")
    for plan in (sharded, RandomPlans(graph, (2,)).draw(0)):
        result = sw.verify(model, numbers(4, 6), plan)
        assert result.ok, result.reason


def test_a_complex_tensor_has_the_bytes_of_both_its_parts():
    model = Net(lambda net, x: (x * net.weight).abs(), weight=nn.Parameter(numbers(6)))
    fields = sw.evaluate(model, X, cluster="1xH100", layout="dp=1").to_dict()
    (product,) = (op["outputs"][0] for op in fields["operators"] if op["type"] == "complex_mul")
    assert [int(size) for size in product["shape"]] == [4, 6, 2]
    (weight,) = (each for each in fields["parameters"] if each["name"] == "weight")
    assert (weight["dtype"], [int(size) for size in weight["shape"]]) == ("f64", [6])


def test_an_unknown_complex_operator_runs_whole():
    def spectrogram(net, x):
        return torch.stft(net.linear(x), 4, 1, window=torch.hann_window(4), return_complex=True)

    model = Net(spectrogram)
    plan = sw.evaluate(model, X, cluster="2xH100", layout="dp=2")
    assert any("stft" in text for text in plan.warnings)
    assert sw.verify(model, X, plan).ok


def test_what_no_real_type_can_hold_is_refused():
    wide = nn.Parameter(numbers(6, dtype=torch.complex128))
    with pytest.raises(sw.CaptureError, match="'weight' is torch.complex128; use complex64"):
        sw.capture(Net(lambda net, x: (x * net.weight).real, weight=wide), X)
    model = Net(lambda net, x: net.total.add_(x.sum(0)).real, total=nn.Buffer(numbers(6)))
    with pytest.raises(sw.CaptureError, match="keeps a complex tensor after the call"):
        sw.capture(model, X)
