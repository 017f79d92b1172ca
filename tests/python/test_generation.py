"""`generate` on a sharded model, beside the same in one process."""

import copy

import models
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from checkout import slow
from ranks import LiveBytes, close, on_ranks, whole

import shardwright as sw
from shardwright._runtime import variant_factory
from shardwright._weights import generation


def prompts(seed, rows=2, length=5):
    """Padded on the left."""
    ids = torch.randint(1, 53, (rows, length), generator=torch.Generator().manual_seed(seed))
    ids[0, :2] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "pad_token_id": 0}


def samples(model, rank):
    """The ranks have other prompts and ways, and end at other times, past the plan's length."""
    own = prompts(rank, rows=1 + rank, length=5 + rank)
    found = [model.generate(**own, max_new_tokens=5 - 4 * rank, num_beams=1 + rank)]
    torch.manual_seed(rank)
    found.append(model.generate(**own, max_new_tokens=2, do_sample=True))
    return [*found, torch.rand(())]


@pytest.mark.parametrize(
    ("name", "layout", "share"),
    [
        ("mixtral", "dp=2,ep=2,zero=3", 0),
        pytest.param("llama", "pp=2,micro=2", 0, marks=slow),
        pytest.param("t5", "tp=2", 0.5, marks=slow),
    ],
)
def test_each_rank_generates_what_one_process_would(name, layout, share, monkeypatch):
    model, inputs = models.build(name)
    if name == "mixtral":  # Then the ranks read the experts in different orders.
        model.set_experts_implementation("eager")
        model.config.output_router_logits = False
    plan = sw.evaluate(model.eval(), inputs, cluster="2xH100", layout=layout)
    monkeypatch.setattr(generation, "_SHARE_FOR_WEIGHTS", share)

    def train(model, rank):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for index in range(2):
            model(**inputs).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if index == 0:
                monkeypatch.setattr(variant_factory, "capture_module", None)
                found = samples(model, rank)
        return found, whole(model.named_parameters())

    found = on_ranks(2, lambda: train(plan.apply(model), dist.get_rank()))
    close(found, [train(copy.deepcopy(model), rank) for rank in range(2)])


def test_generating_stays_within_a_tight_plans_memory_and_fails_on_all_ranks():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 5}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**models.DECODER | sizes)).requires_grad_(False)
    model.model.norm.requires_grad_()
    total, graph = (
        sum(x.nbytes for x in model.parameters()),
        sw.capture(model, models.token_inputs()),
    )
    job = {"cluster": "2xH100", "layout": "zero=3"}
    limit = sw.evaluate(graph, **job).peak_memory_bytes
    plan = sw.evaluate(graph, memory=f"{limit}B", **job)
    sampling = prompts(0) | {"max_new_tokens": 2, "do_sample": True}

    def on_rank():
        plan.apply(model)
        torch.manual_seed(dist.get_rank())
        with LiveBytes(*model.parameters(), *model.buffers()) as memory:
            found = model.generate(**sampling)
        with pytest.raises((ValueError, sw.Error), match="max_new_tokens"):
            model.generate(**prompts(0), max_new_tokens=1 - 2 * dist.get_rank())
        with pytest.raises(sw.BadInputError, match="cache and logits have grown"):
            model.generate(**prompts(0, rows=1 + 31 * dist.get_rank()), max_new_tokens=4)
        return found, memory.peak

    found = on_ranks(2, on_rank)
    torch.manual_seed(0)
    close([tokens for tokens, _ in found], [model.generate(**sampling)] * 2)
    assert all(total / 2 < peak <= limit < total for _, peak in found)
