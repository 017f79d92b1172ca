"""Plans with compile=1."""

import copy

import models
import pytest
import torch
import transformers as hf
from checkout import slow
from ranks import as_fake_rank, close, on_ranks, whole_gradients
from torch._dynamo.testing import CompileCounterWithBackend

import shardwright as sw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def llama(layers):
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**models.DECODER | {"num_hidden_layers": layers}))


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), whole_gradients(model)


def test_layers_and_lengths_share_a_compilation():
    model, backend = llama(3).to(DEVICE), "inductor" if DEVICE == "cuda" else "aot_eager"
    calls = [models.token_inputs(4, length) for length in (16, 11, 9, 14)]
    calls = [{key: x.to(DEVICE) for key, x in each.items()} for each in calls]
    wanted, counter = [step(model, each) for each in calls], CompileCounterWithBackend(backend)
    plan, counts = sw.evaluate(model, calls[0], cluster="1xH100", layout="compile=1"), []
    with as_fake_rank(0, 1), torch.compiler.set_stance(force_backend=counter):
        plan.apply(model, device=DEVICE)
        for inputs, own in zip(calls, wanted, strict=True):
            close(step(model, inputs), own, atol=1e-5)
            counts.append(counter.frame_count)
        code = sw.generated_code(model)
    assert 0 < counts[0] <= 5
    assert counts[1] == counts[3] <= 2 * counts[0]
    assert "aten.linear" not in code.partition("return")[0]


@pytest.mark.parametrize(
    "layout",
    [
        "pp=2,micro=2",
        pytest.param("pp=2,micro=2,recompute=full", marks=slow),
        pytest.param("zero=3,offload=activations", marks=slow),
        pytest.param("tp=2,sp=1,micro=2,fused_loss=1", marks=slow),
        pytest.param("pp=2,micro=1,schedule=zbv", marks=slow),
        pytest.param("cp=2,recompute=selective", marks=slow),
    ],
)
def test_compiled_stages_give_the_unsharded_step(layout):
    model, inputs = llama(2).double(), models.token_inputs(4, 8)
    if "pp" in layout:  # A layer makes the mask, reads it and passes it on.
        inputs["attention_mask"] = (torch.arange(8) < torch.tensor([[8], [3], [8], [6]])).long()
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout=f"{layout},compile=1")

    def on_rank():
        counter = CompileCounterWithBackend("aot_eager")
        with torch.compiler.set_stance(force_backend=counter):
            return step(plan.apply(copy.deepcopy(model), feed="batch"), inputs), counter.frame_count

    for found, compilations in on_ranks(2, on_rank):
        close(found, step(model, inputs))
        assert compilations > 0


class WithHidden(models.Stack):
    def forward(self, ids, labels):
        hidden = [self.embed(ids)]
        for layer in self.layers:
            hidden.append(layer(hidden[-1]))
        loss = torch.nn.functional.cross_entropy(self.head(hidden[-1]).mT, labels)
        return {"loss": loss, "hidden": hidden}


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_what_a_graph_returns_is_compiled_too(recompute):
    model, inputs = WithHidden().double(), models.stack_inputs()
    layout = f"compile=1,recompute={recompute}"
    plan = sw.evaluate(model, inputs, cluster="1xH100", layout=layout, keep_outputs=True)
    shapes = []

    def backend(graph, examples):
        shapes.extend(x.shape for x in examples if isinstance(x, torch.Tensor))
        return graph

    with as_fake_rank(0, 1), torch.compiler.set_stance(force_backend=backend):
        own = plan.apply(copy.deepcopy(model))
        close(own(**inputs), model(**inputs))
    assert model.layers[0].down.weight.shape in shapes
