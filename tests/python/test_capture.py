"""From a module to a graph."""

import dataclasses
import json

import models
import operator_cases
import pytest
import torch
import torchvision
import transformers as hf
from checkout import ROOT
from random_plans import RandomPlans
from ranks import on_ranks
from torch import nn
from torch.nn import functional as F  # noqa: N812

import shardwright as sw


class Function(nn.Module):
    """forward(x) is function(x, weight)."""

    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape, dtype=torch.float64))

    def forward(self, x):
        return self.function(x, self.weight)


def ops(graph, kind):
    return [op for op in graph.to_dict()["ops"] if op["type"] == kind]


def tokens(seq):
    ids = torch.zeros(1, seq, dtype=torch.long)
    return {"input_ids": ids, "labels": ids}


def test_resnet_50_plans_with_no_unknown_operator():
    with torch.device("meta"):
        model = torchvision.models.resnet50()
    graph = sw.capture(model, torch.zeros(1, 3, 224, 224), batch=256)
    found = sw.inspect(graph)
    assert found["unknown_ops"] == []
    assert int(found["parameter_count"]) == 25_557_032
    assert found["forward_matmul_flops"] == pytest.approx(256 * 2 * 4.089e9, rel=1e-3)
    assert sw.plan(graph, cluster="8xH100", runtime="ideal").warnings == []


@pytest.mark.parametrize(("config", "seq"), [("llama-3-8b.json", 8192), ("gpt2.json", 1024)])
def test_a_captured_model_agrees_with_its_config(config, seq, write):
    fields = json.loads((ROOT / "examples" / config).read_text())
    fields |= {"num_hidden_layers": 4} if "llama" in config else {"n_layer": 4}
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**fields))
    graph = sw.capture(model, tokens(16), batch=32, seq=seq, dtype="bf16")
    path, sizes = write(fields), {"batch": 32, "seq": seq}
    assert model.config.use_cache  # As it was.
    assert (
        sw.inspect(graph)["forward_matmul_flops"]
        == sw.inspect(path, **sizes)["forward_matmul_flops"]
    )
    # A module's pipeline also hands its results to every rank, which a config's does not.
    cases = [(sw.plan, {"fix": "pp=1"}), (sw.evaluate, {"layout": "tp=4,sp=1,zero=3"})]
    for function, options in cases:
        captured = function(graph, cluster="2x8xH100", runtime="ideal", **options)
        read = function(path, cluster="2x8xH100", runtime="ideal", **sizes, **options)
        assert captured.step_seconds == pytest.approx(read.step_seconds, rel=0.05)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_a_captured_mixture_of_experts_agrees_with_its_config(kind, write):
    fields = {"model_type": kind, "num_hidden_layers": 4}
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**fields))
    sizes, job = {"batch": 16, "seq": 4096}, {"cluster": "2x8xH100", "layout": "zero=3"}
    graph, path = sw.capture(model, tokens(16), dtype="bf16", **sizes), write(fields)
    flops = sw.inspect(path, **sizes)["forward_matmul_flops"]
    assert sw.inspect(graph)["forward_matmul_flops"] == flops
    read = sw.evaluate(path, **job, **sizes)
    assert sw.evaluate(graph, **job).step_seconds == pytest.approx(read.step_seconds, rel=0.05)


def test_the_graph_is_the_same_on_the_meta_device_and_the_command_line_reads_it(cli, tmp_path):
    model, inputs = models.build("llama")
    with torch.device("meta"):
        empty = models.BUILDERS["llama"]().double()
    graph = sw.capture(model, inputs)
    assert (
        graph.to_dict() == sw.capture(empty, {k: x.to("meta") for k, x in inputs.items()}).to_dict()
    )
    graph.save(tmp_path / "graph.json")
    cli.run("plan", tmp_path / "graph.json", "--cluster 2xH100 -o", tmp_path / "plan.json")
    assert sw.verify(model, inputs, sw.Plan.load(tmp_path / "plan.json")).ok
    with pytest.raises(sw.BadInputError, match="was captured at 4"):
        sw.plan(graph, cluster="2xH100", batch=8)


BEHIND = torch.arange(6)[:, None] - torch.arange(6)
ONE_HOLE = (BEHIND >= 0) & ~((BEHIND == 2) & (torch.arange(6) == 1))


@pytest.mark.parametrize(
    ("mask", "causal", "window", "inputs"),
    [
        (BEHIND >= 0, True, 0, 3),
        ((BEHIND >= 0) & (BEHIND < 4), True, 4, 3),
        (torch.full((6, 6), -torch.inf, dtype=torch.float64).triu(1), True, 0, 3),
        (torch.ones(6, 6, dtype=torch.bool), False, 0, 3),
        (ONE_HOLE, False, 0, 4),
        (BEHIND <= 0, False, 0, 4),
        (torch.stack([BEHIND >= 0, ONE_HOLE]), False, 0, 4),
        (-BEHIND.abs().double(), False, 0, 4),
    ],
)
def test_a_mask_is_dropped_only_if_it_is_exactly_a_band(mask, causal, window, inputs):
    model = Function(lambda x, w: F.scaled_dot_product_attention(x * w, x, x, mask), 4)
    (attention,) = ops(sw.capture(model, torch.zeros(3, 2, 6, 4).double()), "attention")
    assert attention["attrs"] == {"causal": causal, "window": window}
    assert len(attention["inputs"]) == inputs


@pytest.mark.parametrize("chunk", [2, 4, 5])
def test_a_mask_of_chunks_is_recognised(chunk):
    mask = operator_cases.chunks(6, chunk)
    model = Function(lambda x, w: F.scaled_dot_product_attention(x * w, x, x, mask), 4)
    (attention,) = ops(sw.capture(model, torch.zeros(3, 2, 6, 4).double()), "attention")
    assert attention["attrs"] == {"causal": True, "window": 0, "chunk": chunk}


def test_batch_dim_says_where_the_batch_is():
    class SequenceFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(8, 2, 12)

        def forward(self, x, mask):
            return self.layer(x, src_mask=mask)

    model, inputs = (
        SequenceFirst().double(),
        (torch.randn(3, 3, 8).double(), torch.randn(3, 3).double()),
    )
    graph = sw.capture(model, inputs, batch=5, batch_dim={"x": 1, "mask": None})
    assert [each["shape"] for each in graph.to_dict()["inputs"]] == [[3, "batch", 8], [3, 3]]
    assert sw.inspect(graph)["unknown_ops"] == []
    result = sw.verify(model, inputs, RandomPlans(graph, (2,)).draw(0))
    assert result.ok, result.reason


def test_arguments_and_results_keep_their_structure():
    @dataclasses.dataclass
    class Result:
        loss: torch.Tensor
        parts: dict
        note: str

    class Nested(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.shift = nn.Linear(3, 2), torch.tensor([1.0, 2.0])

        def forward(self, pair, *rest, scale=1, **more):
            y = (self.linear(pair[0] + rest[0]) + self.shift) * scale * more["by"]["x"]
            return Result(y.sum(), {"y": [y, None], "top": y.max()}, pair[1])

    model, x, by = Nested(), torch.randn(4, 3), {"x": torch.randn(4, 1)}
    wrapped = Function(lambda x, w: model((x, "hi"), x, scale=2.5, by={"x": x[:, :1]}), 1)
    wrapped.inner = model
    lean, full = (
        sw.plan(wrapped, x, cluster="2xH100", keep_outputs=keep) for keep in (False, True)
    )
    wanted = wrapped(x)
    found = on_ranks(2, lambda: vars(full.apply(wrapped)(x)))[0]
    assert found.pop("note") == "hi"
    torch.testing.assert_close(found, {"loss": wanted.loss, "parts": wanted.parts})
    assert on_ranks(2, lambda: lean.apply(wrapped)(x).parts["y"])[0] == [None, None]
    with pytest.raises(sw.BadInputError, match="do not suit Nested.forward"):
        sw.capture(model, {"by": by})


def test_layer_drop_that_is_switched_off_is_captured():
    config = hf.OPTConfig(**models.ENCODER, ffn_dim=40, word_embed_proj_dim=24)
    assert sw.inspect(hf.OPTForCausalLM(config), tokens(8))["unknown_ops"] == []
    config.layerdrop = 0.1
    with pytest.raises(sw.CaptureError, match="'model.decoder'"):
        sw.capture(hf.OPTForCausalLM(config), tokens(8))


def test_autocast_inside_a_module_becomes_casts():
    def mixed(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, w).relu()

    model, x = Function(mixed, 5, 3).float(), torch.randn(4, 3)
    graph = sw.capture(model, x)
    assert [op["attrs"]["to"] for op in ops(graph, "cast")] == ["bf16", "bf16"]
    assert sw.verify(
        model, x, sw.evaluate(graph, cluster="2xH100", layout="dp=2"), tolerance=0.02
    ).ok


@torch.library.custom_op("tests::scaled_product", mutates_args=())
def scaled_product(x: torch.Tensor, w: torch.Tensor, scale: float) -> torch.Tensor:
    return x @ w * scale


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.scale = inputs[2]


scaled_product.register_fake(lambda x, w, scale: x @ w)
scaled_product.register_autograd(
    lambda ctx, g: (
        g @ ctx.saved_tensors[1].T * ctx.scale,
        ctx.saved_tensors[0].T @ g * ctx.scale,
        None,
    ),
    setup_context=_save,
)
CUSTOM = Function(lambda x, w: scaled_product(x, w, 3.0).sin(), 5, 7), torch.randn(4, 5).double()


def test_a_custom_operator_without_a_rule_is_replicated_with_a_warning():
    plan = sw.plan(*CUSTOM, cluster="3xH100")
    assert "unknown operator type 'torch.ops.tests.scaled_product'" in plan.warnings[0]
    assert sw.verify(*CUSTOM, plan).ok


@pytest.mark.parametrize(
    "key", [scaled_product, torch.ops.tests.scaled_product, "tests::scaled_product"]
)
def test_a_rule_travels_with_the_graph_and_the_plan(key, tmp_path):
    graph = sw.capture(*CUSTOM, rules={key: "bi,io->bo; sum=i"})
    assert graph.to_dict()["ops"][0]["attrs"] == {"rule": "bi,io->bo; sum=i"}
    found = sw.inspect(graph)
    assert (found["unknown_ops"], found["forward_matmul_flops"]) == ([], 2 * 4 * 5 * 7)
    sw.plan(graph, cluster="3xH100", pin="scaled_product=P").save(tmp_path / "plan.json")
    assert sw.verify(*CUSTOM, sw.Plan.load(tmp_path / "plan.json")).ok


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.softmax(-1)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.weight * gradient, None


def test_an_autograd_function_keeps_its_own_backward_and_verify_finds_a_wrong_rule():
    model, x = Function(lambda x, w: Reversed.apply(x @ w, 2.0), 5, 6), CUSTOM[1]
    assert sw.verify(model, x, sw.plan(model, x, cluster="2xH100")).ok
    for rule, pin, ok in [("bo->bo; whole=o", "S(0)", True), ("bo->bo", "S(1)", False)]:
        plan = sw.plan(model, x, cluster="2xH100", rules={Reversed: rule}, pin={"Reversed": pin})
        assert sw.verify(model, x, plan).ok == ok


reverse = Reversed.apply


def test_an_autograd_function_keeps_its_backward_under_another_name():
    model, x = Function(lambda x, w: reverse(x @ w, 2.0), 5, 6), CUSTOM[1]
    assert sw.verify(model, x, sw.plan(model, x, cluster="2xH100")).ok


def test_a_histogram_counts_its_edges_as_pytorch_does():
    model = Function(lambda x, w: (x * 2).round().histc(4, -1, 1).square().sum() * (x @ w), 5, 6)
    assert sw.verify(model, CUSTOM[1], sw.plan(model, CUSTOM[1], cluster="2xH100")).ok


def test_checkpointed_code_is_captured_with_its_gradients():
    def checkpointed(x, w):
        y = torch.utils.checkpoint.checkpoint(torch.sin, x @ w, use_reentrant=True)
        return torch.utils.checkpoint.checkpoint(torch.cos, y, use_reentrant=False)

    model = Function(checkpointed, 5, 6)
    assert sw.verify(model, CUSTOM[1], sw.plan(model, CUSTOM[1], cluster="2xH100")).ok


@pytest.mark.parametrize(
    ("rules", "text"),
    [
        ({scaled_product: "bi->bo"}, "a term for each input"),
        ({scaled_product: "bi,io->ob"}, r"gives a result of \[7, 4\]"),
        ({scaled_product: "bi,io->bo; sum=o"}, "that no result has"),
        ({scaled_product: "bi,io->bo; total=i"}, "use sum=LABELS or whole=LABELS"),
        ({"tests::scaled": "bi,io->bo"}, "which the model does not call"),
        ({len: "bi,io->bo"}, "give a torch.library operator"),
    ],
)
def test_a_bad_rule_is_refused(rules, text):
    with pytest.raises(sw.BadInputError, match=text):
        sw.plan(*CUSTOM, cluster="2xH100", rules=rules)


@torch.library.custom_op("tests::shapeless", mutates_args=())
def shapeless(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x, w: x * w if x.sum() > 0 else x, "use torch.where"),
        (lambda x, w: (x * w)[x > 0], "size depends on the data"),
        (lambda x, w: w * x.sum().item(), r"\.item\(\)"),
        (lambda x, w: torch.from_numpy(x.numpy()) * w, "torch.library.custom_op"),
        (lambda x, w: shapeless(x * w), "register_fake"),
        (lambda x, w: x.view(4, 5) * w, "must not be written into it"),
        (lambda x, w: x * w.data.clamp_(0), "changes the parameter 'inner.0.weight'"),
        (lambda x, w: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * w,)), "torch.where"),
    ],
)
def test_a_failed_capture_names_the_module_and_what_to_change(function, advice):
    model = nn.Sequential()
    model.inner = nn.Sequential(Function(function, 5))
    weight = model.inner[0].weight
    with pytest.raises(sw.CaptureError, match=advice) as caught:
        sw.capture(model, CUSTOM[1], batch=8)
    assert "the module 'inner.0' (Function)" in str(caught.value)
    assert model.inner[0].weight is weight


def test_verify_allows_for_an_fp64_models_own_rounding_to_fp32():
    class Narrowing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(8, dtype=torch.float64))

        def forward(self, x):
            return (x.float() * self.weight.float()).sum(0).double()

    torch.manual_seed(0)
    x = torch.randn(64, 8, dtype=torch.float64)
    x = x + 30 * torch.arange(64).lt(32).double().sub(0.5)[:, None]  # The halves cancel.
    model = Narrowing()
    plan = sw.evaluate(model, (x,), cluster="2xH100", layout="dp=2")
    found = sw.verify(model, (x,), plan)
    assert found.ok, found.reason
    assert 1e-6 < max(found.loss_error, found.max_gradient_error) < found.tolerance <= 1e-4
    assert not sw.verify(model, (x,), plan, tolerance=1e-6)
