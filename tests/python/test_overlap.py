"""Under overlap=tp, an activation's collectives run beside the products that make or read it."""

import copy

import models
import pytest
import torch
import transformers as hf
from checkout import slow
from ranks import LiveBytes, as_fake_rank, close, on_ranks, whole_gradients
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw

SIZES = models.DECODER | {"hidden_size": 96, "intermediate_size": 64, "attention_bias": True}
INPUTS, SHORT = models.token_inputs(4, 8), models.token_inputs(3, 5)


def built(family, **sizes):
    torch.manual_seed(0)
    if family == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | sizes))
    config = hf.GPT2Config(n_embd=96, n_layer=2, n_head=4, vocab_size=64, **models.TOKENS)
    return hf.GPT2LMHeadModel(config).eval()


def planned(graph, layout, **options):
    return sw.evaluate(graph, cluster="2xB200", layout=f"{layout},overlap=tp+dp", **options)


def results(model):
    losses = [model(**inputs).loss for inputs in (INPUTS, SHORT)]
    for loss in losses:
        loss.backward()
    return [loss.detach() for loss in losses], whole_gradients(model)


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("llama", ["tp=2,sp=1", "tp=2,micro=2,recompute=full"]),
        pytest.param(
            "llama",
            [
                f"tp=2,sp=1,{x}"
                for x in (
                    "recompute=per-op",
                    "recompute=layernorm",
                    "offload=activations",
                    "fused_loss=1,micro=1",
                )
            ],
            marks=slow,
        ),
        pytest.param("gpt2", ["tp=2,sp=1", "tp=2"], marks=slow),
    ],
)
def test_it_computes_what_one_process_does(family, layouts):
    model = built(family).double()
    graph = sw.capture(model, INPUTS)
    plans = [planned(graph, layout) for layout in layouts]

    def on_rank():
        sharded = [plan.apply(copy.deepcopy(model), feed="batch") for plan in plans]
        assert all(f"{x}_linear" in sw.generated_code(sharded[-1]) for x in ("gathered", "reduced"))
        return [results(each) for each in sharded]

    close(on_ranks(2, on_rank), [[results(model)] * len(plans)] * 2)


@slow
def test_a_split_backward_pass_leaves_their_weights_gradients_for_later():
    model = built("llama").double()
    layout = "pp=2,tp=2,sp=1,micro=2,schedule=zero-bubble,overlap=tp+dp+pp"
    plan = sw.evaluate(model, INPUTS, cluster="4xH100", layout=layout)
    close(on_ranks(4, lambda: results(plan.apply(model, feed="batch"))), [results(model)] * 4)


@slow
@pytest.mark.parametrize("dtype", ["fp8", "mxfp8"])
def test_narrow_products_round_as_they_do_without_it(dtype):
    model = built("llama").bfloat16()
    graph = sw.capture(model, INPUTS)
    plans = [planned(graph, f"tp=2,sp={sp}", dtype=dtype) for sp in (0, 1)]
    plans.append(sw.evaluate(graph, cluster="2xB200", layout="tp=2,sp=1", dtype=dtype))
    found = on_ranks(
        2, lambda: [results(x.apply(copy.deepcopy(model), feed="batch"))[1] for x in plans]
    )
    wide = results(model.double())[1]
    *errors, usual = (sum((own[n] - x).square().sum() for n, x in wide.items()) for own in found[0])
    assert all(0.4 < error / usual < 1.5 for error in errors)


class Beside(TorchDispatchMode):
    """For each collective of activations, whether a product ran between its start and its wait."""

    def __init__(self):
        super().__init__()
        self.hidden, self._under_way = [], {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func._opname in ("all_gather_into_tensor", "reduce_scatter_tensor"):
            self._under_way[result.data_ptr()] = False
        elif func._opname == "wait_tensor" and args[0].data_ptr() in self._under_way:
            self.hidden.append(self._under_way.pop(args[0].data_ptr()))
        elif func._opname in ("mm", "addmm_"):
            self._under_way = dict.fromkeys(self._under_way, True)
        return result


def test_a_layers_collectives_are_beside_products_and_take_the_plans_memory():
    inputs, counts = models.token_inputs(4, 32), []
    for layers in (1, 2):
        model = built("llama", hidden_size=128, intermediate_size=384, num_hidden_layers=layers)
        layout = "tp=2,sp=1,overlap=tp+dp"
        plan = sw.evaluate(model, inputs, cluster="2xH100", layout=layout, optimizer="sgd")
        with as_fake_rank(0, 2):
            plan.apply(model, feed="batch")
            with LiveBytes(list(model.parameters())) as live, Beside() as seen:
                sw.step(model, inputs)
        counts.append(torch.tensor([seen.hidden.count(True), len(seen.hidden)]))
        assert 0.8 < live.peak / plan.peak_memory_bytes < 1.05
    # Attention and the perceptron each have three collectives in four chunks, of which one chunk
    # has no product beside it, and two whole ones going backward.
    assert (counts[1] - counts[0]).tolist() == [2 * (3 * 3 + 2), 2 * (3 * 4 + 2)]


def test_the_estimate_hides_only_the_collectives_that_linear_layers_take_over():
    graph = sw.capture(built("llama", num_hidden_layers=1), INPUTS)

    def hidden(keys):
        calls = planned(graph, f"tp=2,sp=1,{keys}").to_dict()["collectives"]
        names = (x["tensor"] for x in calls if x["background"] and ":" in x["tensor"])
        return {name.split(".")[-2] for name in names}

    attention, perceptron = {"input_layernorm", "o_proj"}, {"post_attention_layernorm", "down_proj"}
    assert hidden("recompute=none") == attention | perceptron | {"norm"}
    assert hidden("recompute=mlp,fused_loss=1") == attention
    assert {"embed_tokens", *perceptron} <= hidden("recompute=mlp,runtime=nemo")
