"""Products in fp8, against torchao's own layers."""

import copy
import functools
import sys
from unittest import mock

import models
import pytest
import torch
import transformers as hf
from checkout import slow
from ranks import LiveBytes, as_fake_rank, on_ranks, whole_gradients
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import shardwright as sw
from shardwright._runtime.kernels import compiled, float8

torchao = pytest.importorskip("torchao.float8")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RECIPES = {"fp8": "tensorwise", "fp8-rowwise": "rowwise"}
SIZES = models.DECODER | {"hidden_size": 64, "intermediate_size": 96}
INPUTS = models.token_inputs(4, 16)


def llama(**sizes):
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | sizes, attention_bias=True)).bfloat16()


def converted(model, recipe):
    config = torchao.Float8LinearConfig.from_recipe_name(RECIPES[recipe])
    object.__setattr__(config, "emulate", next(model.parameters()).is_cpu)
    return torchao.convert_to_float8_training(
        copy.deepcopy(model), config=config, module_filter_fn=lambda _, name: name != "lm_head"
    )


def gradients(model, inputs=INPUTS):
    model(**inputs)["loss"].backward()
    return whole_gradients(model)


def distance(found, wanted):
    assert found.keys() == wanted.keys()
    flat = [torch.cat([x[key].double().flatten() for key in wanted]) for x in (found, wanted)]
    return float((flat[0] - flat[1]).norm() / flat[1].norm())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = nn.Linear(32, 48), nn.Linear(32, 48, bias=False)
        self.three, self.lm_head = nn.Linear(48, 32), nn.Linear(32, 16)

    def forward(self, x):
        return {"loss": self.lm_head(self.three(self.one(x) * self.two(x))).square().sum()}


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_rank_computes_what_torchaos_layers_do(recipe):
    torch.manual_seed(0)
    model = Stack().to(DEVICE, torch.bfloat16)
    inputs = {"x": torch.randn(4, 8, 32).to(DEVICE, torch.bfloat16)}
    wanted, wide = (gradients(x, inputs) for x in (converted(model, recipe), copy.deepcopy(model)))
    plan = sw.evaluate(model, inputs, cluster="1xH100", layout="dp=1", dtype=recipe)
    with as_fake_rank(0, 1):
        found = gradients(plan.apply(model, device=DEVICE), inputs)
    assert distance(found, wanted) <= (0 if DEVICE == "cpu" else 0.01) < distance(found, wide)


@pytest.mark.parametrize("recipe", ["fp8", pytest.param("fp8-rowwise", marks=slow)])
def test_shards_are_as_near_to_the_wide_step_as_torchao_is(recipe):
    model = llama()
    graph = sw.capture(model, INPUTS)
    layouts = ["tp=2,sp=1", "zero=3,recompute=full", "pp=2,micro=2,schedule=zbv"]
    layouts += ["dp=2,recompute=per-op", "tp=2,recompute=layernorm+mlp"] * (recipe != "fp8")
    plans = [sw.evaluate(graph, cluster="2xH100", layout=x, dtype=recipe) for x in layouts]
    found = on_ranks(
        2, lambda: [gradients(plan.apply(copy.deepcopy(model), feed="batch")) for plan in plans]
    )
    theirs, wide = gradients(converted(model, recipe)), gradients(model.double())
    for own in found[0]:
        assert 0.7 < distance(own, wide) / distance(theirs, wide) < 1.3


def test_mxfp8_computes_what_torchaos_product_does():
    from torchao.prototype.moe_training import mxfp8_linear as mx

    casts = mx.MXFP8Dim0CastKernelChoice.TORCH, mx.MXFP8Dim1CastKernelChoice.TORCH
    form = (*[torch.float8_e4m3fn] * 3, 32, mx.KernelPreference.EMULATED, *casts)

    def narrow(layer, x):
        return mx.mx_mm.apply(x, layer.weight, *form, mx.ScaleCalculationMode.RCEIL, False)

    torch.manual_seed(0)
    model, inputs = Stack(), {"x": torch.randn(4, 8, 32).bfloat16()}
    model.one, model.two, model.three = (nn.Linear(32, 32, bias=False) for _ in range(3))
    theirs, wide = (copy.deepcopy(model.bfloat16()) for _ in range(2))
    for layer in (theirs.one, theirs.two, theirs.three):
        layer.forward = functools.partial(narrow, layer)
    plan = sw.evaluate(model, inputs, cluster="1xB200", layout="dp=1", dtype="mxfp8")
    with as_fake_rank(0, 1):
        found = gradients(plan.apply(model, device="cpu"), inputs)
        model.zero_grad()
        short = [gradients(x, {"x": inputs["x"][:3]}) for x in (model, copy.deepcopy(wide))]
    assert distance(found, gradients(theirs, inputs)) == 0
    assert distance(found, gradients(wide, inputs)) > 0.01
    assert distance(*short) < 0.15


class Equation(Stack):
    def forward(self, x):
        y = torch.einsum("bsi,oi->obs", x, self.one.weight).movedim(0, -1)
        return {"loss": self.lm_head(y @ self.two.weight).square().sum()}


@pytest.mark.parametrize("name", ["experts", "equation"])
def test_other_products_are_narrow_too(name):
    torch.manual_seed(0)
    model, inputs = Equation(), {"x": torch.randn(3, 5, 32).bfloat16()}
    if name == "experts":  # Every token goes to both, so that rounding changes no choice.
        model, inputs = (
            hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, num_local_experts=2)),
            INPUTS,
        )
    wide = gradients(copy.deepcopy(model.bfloat16()), inputs)
    plan = sw.evaluate(model, inputs, cluster="1xH100", layout="dp=1", dtype="fp8-rowwise")
    with as_fake_rank(0, 1), mock.patch.object(float8, "_multiply", wraps=float8._multiply) as seen:
        found = gradients(plan.apply(model, device="cpu"), inputs)
    assert seen.call_count == (2 * 3 * (4 + 2 * 2) if name == "experts" else 5)
    assert 0.01 < distance(found, wide) < 0.15


def test_it_saves_the_narrow_inputs_that_were_planned():
    inputs, peaks = models.token_inputs(16, 64), []
    for dtype in ("bf16", "fp8"):
        model = llama(num_hidden_layers=3)
        job = {"cluster": "1xH100", "layout": "dp=1", "optimizer": "sgd"}
        plan = sw.evaluate(model, inputs, dtype=dtype, **job)
        with as_fake_rank(0, 1):
            plan.apply(model, device="cpu")
            with LiveBytes(list(model.parameters())) as live:
                loss = model(**inputs).loss
                peaks.append((live.live, plan.peak_memory_bytes))
            del loss
    (wide, planned_wide), (narrow, planned_narrow) = peaks
    assert wide - narrow == pytest.approx(planned_wide - planned_narrow, rel=0.2)


@pytest.mark.parametrize("recipe", [*RECIPES, "mxfp8"])
@pytest.mark.parametrize("which", ["output", "grad_input", "grad_weight"])
def test_a_gpu_is_given_sizes_and_strides_that_it_takes(recipe, which):
    with FakeTensorMode(), mock.patch.object(compiled, "fuses", return_value=False):
        a, b = (torch.empty(x, dtype=torch.bfloat16, device="cuda") for x in [(21, 7), (21, 40)])
        y = float8.product(a.T, b, recipe, which)
    assert (y.shape, y.dtype) == ((7, 40), torch.bfloat16)


def test_without_torchao_apply_says_what_to_install():
    model = llama()
    plan = sw.evaluate(model, INPUTS, cluster="1xH100", layout="dp=1", dtype="fp8")
    assert sw.verify(model, INPUTS, plan).ok
    with (
        mock.patch.dict(sys.modules, torchao=None),
        pytest.raises(sw.BadInputError, match=r"shardwright\[fp8\]"),
    ):
        plan.apply(model)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
