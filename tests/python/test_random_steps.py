"""Seeded plans from all that the search may choose: a rank sends and holds what the plan says."""

import collections
import copy
import functools
import gc
import math
import random

import models
import pytest
import torch
import transformers as hf
from checkout import slow
from random_plans import RandomPlans, draw_staging
from ranks import Collectives, LiveBytes, as_fake_rank, planned_collectives

import shardwright as sw
from shardwright._runtime import matching, offload
from shardwright._runtime.apply import apply_checked
from shardwright._spmd import hosted

BATCH, SEQ = 8, 48
SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 96}
FAMILIES = {
    "llama": {"intermediate_size": 192, "num_key_value_heads": 2},
    "gpt2": {"n_positions": SEQ, "bos_token_id": 0, "eos_token_id": 0, "attn_pdrop": 0.0},
    "mixtral": {"intermediate_size": 96, "num_key_value_heads": 2, "num_local_experts": 4},
}
SCHEDULES = [("1f1b", 1), ("1f1b", 2), ("zero-bubble", 1), ("zbv", 2), ("dualpipev", 2)]
# What the measured peak may be, of the plan's.
LEAST, MOST = 0.8, 1.05


@functools.cache
def prepared(family, dtype):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model, inputs = hf.AutoModelForCausalLM.from_config(config), models.token_inputs(BATCH, SEQ)
    graph = sw.capture(model, inputs, dtype=dtype)
    plan = sw.evaluate(graph, cluster="1xH100", layout="dp=1")
    return model, inputs, graph, matching.capture_for(plan, model)


def conventional(draw, family, graph, staging):
    stage = {key: draw.choice([1, 2]) for key in ("dp", "tp", "cp")}
    stage["dp"] *= draw.choice([1, 2]) if staging["micro_batches"] < 4 else 1
    own = {"zero": draw.randrange(4) if stage["dp"] * stage["cp"] > 1 else 0}
    own |= {"sp": draw.randrange(2)} if stage["tp"] > 1 else {}
    own |= {"replicate": 2} if stage["dp"] == 4 and own["zero"] and draw.random() < 0.5 else {}
    own |= {"cp_mode": draw.choice(["ring", "ulysses"])} if stage["cp"] > stage["tp"] else {}
    own |= {"ep": 2} if family == "mixtral" and stage["dp"] > 1 and "replicate" not in own else {}
    layout = stage | own | {key: x for key, x in staging.items() if key != "micro_batches"}
    layout["micro"] = BATCH // stage["dp"] // staging["micro_batches"]
    cluster = f"{math.prod(stage.values()) * staging['pp']}xH100"
    return sw.evaluate(graph, cluster=cluster, layout=layout), layout


def drawn(seed):
    """One seed in four has random strategies for its operators, and the others a layout's."""
    draw = random.Random(seed)
    family, dtype = list(FAMILIES)[seed % len(FAMILIES)], draw.choice(["f32", "bf16"])
    model, inputs, graph, captured = prepared(family, dtype)
    staging = {"pp": 1, "micro_batches": draw.choice([1, 1, 2, 4])}
    if draw.random() < 0.4:
        schedule, chunks = draw.choice(SCHEDULES)
        staging = {"pp": 2, "vpp": chunks, "schedule": schedule, "micro_batches": 4}
    if seed % 4 == 3:
        mesh = draw.choice([(2,), (4,), (2, 2)])
        part = sw.capture(model, inputs, dtype=dtype, batch=BATCH // staging["micro_batches"])
        plan, what = RandomPlans(graph, mesh, part, **staging).draw(seed), staging | {"mesh": mesh}
    else:
        plan, what = conventional(draw, family, graph, staging)
    fields = plan.to_dict()
    draw_staging(draw, fields)
    job = {"cluster": f"{plan.world_size}xH100", "plan": sw.Plan.from_dict(fields)}
    if dtype == "bf16":
        job["grad_dtype"] = draw.choice([None, None, "bf16", "fp32"])
    print(family, dtype, what)
    plan = sw.evaluate(graph, **job)
    return plan, model, inputs, captured


def traced_step(plan, model, inputs, captured, schedule, rank, monkeypatch):
    """The second step's collectives, and the peak of both steps."""
    model, rows = copy.deepcopy(model), plan.batch_rows(rank)
    own = {name: x[rows.start : rows.stop].clone() for name, x in inputs.items()}
    with as_fake_rank(rank, plan.world_size), monkeypatch.context() as patched:
        apply_checked(plan, model, captured, schedule, "cpu", feed="rows")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        gc.collect()
        with LiveBytes(*model.parameters(), *model.buffers(), *own.values()) as live:
            patched.setattr(offload, "host_buffer", live.uncounted(offload.host_buffer))
            patched.setattr(hosted, "host_copy", live.uncounted(hosted.host_copy))
            sw.step(model, own, optimizer)
            with Collectives() as seen:
                sw.step(model, own)
    # A plan lists a send once, and counts the last stage's handing over of the loss only as time.
    counts = {key: n for key, n in seen.counts.items() if key[0] not in ("recv_", "broadcast_")}
    return collections.Counter(counts), live.peak


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(x, marks=slow) for x in range(3, 60))])
def test_the_collectives_and_the_peak_are_the_plans(seed, monkeypatch):
    plan, model, inputs, captured = drawn(seed)
    schedule, peaks = matching.schedule_of(plan, captured), []
    ranks = plan.mesh.get("pp", 1)
    for rank in range(ranks):  # The first of a stage has the largest shards.
        first = rank * plan.world_size // ranks
        found, peak = traced_step(plan, model, inputs, captured, schedule, first, monkeypatch)
        wanted, parts = planned_collectives(plan, rank), plan.micro_batches
        assert not wanted - found
        # Counting the labels beforehand moves them a second time.
        assert all(size <= 8 * BATCH * (SEQ + 1) for _, _, size in found - wanted)
        assert (found - wanted).total() <= 2 * parts * (parts > 1)
        peaks.append(peak)
    print(f"\n>> {seed}: the peak is {max(peaks) / plan.peak_memory_bytes:.3f} of the plan's")
    assert LEAST < max(peaks) / plan.peak_memory_bytes < MOST
