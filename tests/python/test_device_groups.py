"""Plans whose groups of devices have their own meshes, and ranks that a plan leaves idle."""

import copy

import models
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from checkout import slow
from ranks import close, on_ranks, whole, whole_gradients
from test_losses import Scored, masked_means, products_of_means, scored_inputs
from torch import nn
from torch.distributed.checkpoint import state_dict as states

import shardwright as sw

MIXED = "2xH100+1xA100-80GB"
STAGES = ("3xH100", "devices=2+1,zero=3+0,micro_batches=2")
REPLICAS = (MIXED, "groups=replicas,zero=1+0,micro=1")


def llama():
    torch.manual_seed(0)
    sizes = models.DECODER | {"num_hidden_layers": 3, "tie_word_embeddings": True}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).double()


@slow
@pytest.mark.parametrize(
    ("cluster", "layout"),
    [
        ("4xH100", "devices=2+2,tp=2+1,sp=1+0,zero=0+2,micro_batches=3"),
        (MIXED, "groups=replicas,tp=2+1,micro=2"),
        ("5xH100", "devices=1+4,tp=1+2,sp=0+1,micro_batches=2,schedule=zbv"),
        ("6xH100", "devices=4+2,pp=2+1,cp=2+1,tp=1+2,micro_batches=6"),
        (f"{MIXED}+2xL4", "groups=replicas,pp=2+1+1,zero=0+0+3,micro=1"),
    ],
)
def test_groups_verify(cluster, layout):
    model, inputs = llama(), models.token_inputs(12, 8)
    plan = sw.evaluate(model, inputs, cluster=cluster, layout=layout)
    assert len(plan.to_dict()["allocation"]["groups"]) > 1
    result = sw.verify(model, inputs, plan)
    assert result.ok, result.reason


@pytest.mark.parametrize(
    ("loss", "cluster", "layout"),
    [
        (masked_means, *REPLICAS),
        pytest.param(products_of_means, *REPLICAS, marks=slow),
        pytest.param(masked_means, *STAGES, marks=slow),
    ],
)
def test_sums_span_the_groups(loss, cluster, layout):
    model, inputs = Scored(loss).double(), scored_inputs()
    result = sw.verify(model, inputs, sw.evaluate(model, inputs, cluster=cluster, layout=layout))
    assert result.ok, result.reason


def train(model, rows=slice(None)):
    """With the caller's own loss, a short batch, accumulation, clipping and two optimizers."""
    matrices = [x for name, x in model.named_parameters() if name.endswith("up.weight")]
    others = [x for x in model.parameters() if all(x is not each for each in matrices)]
    optimizers = torch.optim.Adafactor(matrices, lr=1e-2), torch.optim.AdamW(others, lr=1e-2)
    seen = []
    for step in range(2):
        inputs = {k: x[rows] for k, x in models.stack_inputs(step, 12).items()}
        result = model(**inputs)
        (result["loss"] + result["logits"].sin().mean()).backward()
        if rows == slice(None):
            model(**{k: x[:5, :2] for k, x in inputs.items()})["loss"].backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        seen += [result["loss"].item(), float(norm), model.embed.weight.abs().max().item()]
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return seen, whole(model.named_parameters())


class WithLogits(models.Stack):
    def forward(self, ids, labels):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        logits = self.head(x) * self.gain
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


@pytest.mark.parametrize(
    ("cluster", "layout"),
    [
        STAGES,
        pytest.param(*REPLICAS, marks=slow),
        pytest.param("3xH100", "devices=2,pp=2,micro_batches=2", marks=slow),
    ],
)
def test_parameters_behave_as_one_models(cluster, layout, tmp_path):
    model, inputs = WithLogits(layers=3).double(), models.stack_inputs(batch=12)
    plan = sw.evaluate(model, inputs, cluster=cluster, layout=layout, keep_outputs=True)
    full = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)

    def on_rank():
        first, second = (plan.apply(copy.deepcopy(model)) for _ in range(2))
        rows = plan.batch_rows()
        found = train(first), train(second, slice(rows.start, rows.stop))
        dcp.save(states.get_model_state_dict(first), checkpoint_id=tmp_path)
        dcp.load(state := states.get_model_state_dict(second), checkpoint_id=tmp_path)
        close(whole(state), whole(first.state_dict()), rtol=0, atol=0)
        start = model.state_dict() if dist.get_rank() == 0 else {}
        states.set_model_state_dict(first, dict(start), options=full)
        if layout != REPLICAS[1]:  # One sample is another graph.
            lone = {key: x[:1] for key, x in inputs.items()}
            close(first(**lone)["loss"], model(**lone)["loss"])
        first(**inputs)["loss"].backward()
        return *found, sw.clip_grad_norm_(first, 0.01), whole_gradients(first)

    found = on_ranks(3, on_rank)
    wanted = train(copy.deepcopy(model)), train(copy.deepcopy(model), slice(0, 12))
    model(**inputs)["loss"].backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    close(found, [(*wanted, norm, whole_gradients(model))] * 3)


def test_a_configs_groups_are_carried_to_its_module(tmp_path):
    model, inputs = llama(), models.token_inputs(4, 8)
    model.config.save_pretrained(tmp_path)
    layout = "devices=1+2,tp=1+2,sp=0+1,micro_batches=2"
    plan = sw.evaluate(tmp_path / "config.json", cluster="3xH100", layout=layout, batch=4, seq=8)
    masked = inputs | {"attention_mask": (inputs["input_ids"] > 3).long()}

    def step(model):
        loss = model(**masked).loss
        loss.backward()
        with torch.no_grad():
            return loss.detach(), whole_gradients(model), model(inputs["input_ids"]).logits

    def on_rank():
        found = step(plan.apply(model))
        model.save_pretrained(tmp_path / "saved")
        return found

    close(on_ranks(3, on_rank), [step(copy.deepcopy(model))] * 3)
    saved = hf.LlamaForCausalLM.from_pretrained(tmp_path / "saved", dtype=torch.float64)
    close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)
