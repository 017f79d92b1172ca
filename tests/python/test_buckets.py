"""Parameters travel in the buckets, and as far ahead, as the plan says."""

import copy
import functools

import models
import pytest
import torch
import transformers as hf
from ranks import (
    Collectives,
    LiveBytes,
    as_fake_rank,
    close,
    on_ranks,
    planned_collectives,
    whole,
    whole_gradients,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardwright as sw


@functools.cache
def llama(layers=5, tied=False, **sizes):
    torch.manual_seed(0)
    config = models.DECODER | {"num_hidden_layers": layers, "tie_word_embeddings": tied} | sizes
    model, inputs = (
        hf.LlamaForCausalLM(hf.LlamaConfig(**config)).double(),
        models.token_inputs(8, 8),
    )
    return model, inputs, sw.capture(model, inputs)


def layer_bytes(model):
    return sum(x.nbytes for x in model.model.layers[0].parameters())


def of_parameters(counts):
    """Without the few numbers of a loss."""
    return {key: n for key, n in counts.items() if key[2] > 8 * 8}


def test_any_buckets_give_the_gradients_with_the_plans_collectives():
    model, inputs, graph = llama(3, tied=True)
    two = 3 * layer_bytes(model) // 2
    layouts = [
        f"zero=3,bucket={two},overlap=none,recompute=full",
        "zero=3,replicate=2,prefetch=0",
        "zero=2,tp=2,sp=1,prefetch=2",
        f"zero=2,micro=1,bucket={two}",
    ]
    plans = [sw.evaluate(graph, cluster="4xH100", layout=layout) for layout in layouts]
    piped = f"pp=2,micro=2,zero=3,bucket={two},prefetch=2,overlap=dp,schedule=zero-bubble"

    def on_rank():
        found = []
        for plan in plans:
            sharded = plan.apply(copy.deepcopy(model))
            with Collectives() as seen:
                sharded(**inputs).loss.backward()
            found.append((whole_gradients(sharded), seen.counts))
        sharded = pipeline.apply(copy.deepcopy(model))
        sharded(**inputs).loss.backward()
        return found, whole_gradients(sharded)

    pipeline = sw.evaluate(graph, cluster="4xH100", layout=piped)
    found, last = on_ranks(4, on_rank)[0]
    unsharded = copy.deepcopy(model)
    unsharded(**inputs).loss.backward()
    close(last, whole_gradients(unsharded))
    for layout, plan, (gradients, counts) in zip(layouts, plans, found, strict=True):
        close(gradients, whole_gradients(unsharded), msg=layout)
        assert of_parameters(counts) == of_parameters(planned_collectives(plan)), layout


def test_a_step_takes_no_more_collectives_than_fsdp2s():
    model, inputs, graph = llama(2)
    plan = sw.evaluate(graph, cluster="2xH100", layout="zero=3")

    def on_rank():
        ours, theirs = plan.apply(copy.deepcopy(model)), copy.deepcopy(model)
        for module in (*theirs.model.layers, theirs):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        counts = []
        for each in (ours, theirs):
            each(**inputs).loss.backward()
            with torch.autograd.profiler.profile() as profile:
                each(**inputs).loss.backward()
                nn.utils.clip_grad_norm_(each.parameters(), 1.0)
            counts.append(sum(x.name.startswith("gloo:") for x in profile.function_events))
        return counts

    ours, theirs = on_ranks(2, on_rank)[0]
    assert 5 < ours <= theirs


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ("overlap=none", 1),
        ("prefetch=0", 2),
        ("prefetch=1", 3),
        ("prefetch=3", 5),
        ("bucket=0", 27),
    ],
)
def test_so_many_collectives_are_under_way(settings, most):
    """Going backward: one bucket's reduction, the next's gather, and those ahead of that. The last
    layer is not gathered again, and a layer has nine parameters."""
    model, inputs, graph = llama()
    plan = sw.evaluate(graph, cluster="2xH100", layout=f"zero=3,{settings}")

    class UnderWay(Collectives):
        def __init__(self):
            super().__init__()
            self.calls, self.most = [], 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if func._opname == "wait_tensor":
                self.calls = [x for x in self.calls if x is not args[0]]
            elif func.namespace == "_c10d_functional" and "all_reduce" not in func._opname:
                self.calls.append(result[0] if isinstance(result, list) else result)
            self.most = max(self.most, len(self.calls))
            return result

    with as_fake_rank(0, 2):  # On the meta device, since gloo takes collectives in turn.
        sharded = plan.apply(copy.deepcopy(model), device="meta")
        with UnderWay() as seen:
            sharded(**inputs).loss.backward()
    assert (seen.most, seen.calls) == (most, [])


@pytest.mark.parametrize(
    "layout",
    [
        "zero=3",
        "zero=3,prefetch=3",
        "zero=3,bucket=1GiB",
        "zero=3,bucket=2MiB,overlap=none",
        "dp=8,bucket=2MiB",
    ],
)
def test_buckets_take_no_more_memory_than_the_plan_counts(layout):
    """The weights are nearly all of it."""
    model, inputs, graph = llama(hidden_size=128, intermediate_size=384, vocab_size=1024)
    plan = sw.evaluate(graph, cluster="8xH100", layout=layout, optimizer="sgd")
    with as_fake_rank(0, 8):
        sharded = plan.apply(copy.deepcopy(model))
        with LiveBytes(list(sharded.parameters())) as live:
            sharded(**inputs).loss.backward()
    assert 0.7 < live.peak / plan.peak_memory_bytes < 1.02


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).half().requires_grad_(False)
        self.first, self.second = nn.Linear(6, 4).double(), nn.Linear(6, 4).double()

    def forward(self, x):
        x = x @ self.frozen.weight.double()
        return self.first(x), self.second(x)


def test_a_bucket_holds_several_types_and_a_weight_that_the_loss_does_not_reach():
    torch.manual_seed(0)
    model, x = TwoHeads(), torch.randn(4, 6).double()
    plan = sw.evaluate(model, x, cluster="2xH100", layout="zero=3,bucket=1GiB")
    kinds = [each["kind"] for each in plan.to_dict()["collectives"]]
    assert kinds.count("KIND_ALL_GATHER") == kinds.count("KIND_REDUCE_SCATTER") == 1

    def gradients(model):
        model(x)[0].square().mean().backward()
        return whole_gradients(model)

    found = on_ranks(2, lambda: gradients(plan.apply(model)))
    assert sorted(found[0]) == ["first.bias", "first.weight"]
    close(found, [gradients(model)] * 2)


def test_the_search_joins_small_layers_unless_that_is_fixed():
    graph = llama()[2]
    job = {"cluster": "2x2xH100", "gap": 0.05}
    free = sw.plan(graph, fix="dp=4,zero=3,micro_batches=1", **job)
    fixed = sw.plan(graph, fix="dp=4,zero=3,micro_batches=1,bucket=1KiB", **job)
    assert free.step_seconds < fixed.step_seconds
    assert planned_collectives(free).total() < planned_collectives(fixed).total()
    again = sw.evaluate(graph, cluster=job["cluster"], plan=sw.Plan.from_dict(free.to_dict()))
    assert again.step_seconds == free.step_seconds


@pytest.mark.parametrize("layout", ["tp=2", "pp=2,micro=4"])
def test_elementwise_operators_on_shards_give_what_they_do_on_whole_tensors(layout):
    model, _, graph = llama(2)
    plan = sw.evaluate(graph, cluster="2xH100", layout=layout)

    @torch.no_grad()
    def edit(model):
        own, layers = list(model.parameters()), model.model.layers
        q, o = layers[0].self_attn.q_proj.weight, layers[-1].self_attn.o_proj.weight
        torch._foreach_mul_(own, [1 + i / 10 for i in range(len(own))])
        torch._foreach_addcmul_(own, torch._foreach_abs(own), own, value=0.5)
        q.add_(o).mul_(o.norm()).lerp_(q.sin(), torch.tensor(0.25, dtype=q.dtype))
        o.sub_(layers[0].input_layernorm.weight)
        return whole([*model.named_parameters(), ("signs", q > 0)])

    found = on_ranks(2, lambda: edit(plan.apply(model)))
    close(found, [edit(copy.deepcopy(model))] * 2)
