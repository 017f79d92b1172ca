"""One rank of a large job, on a group whose collectives send nothing, beside its prediction."""

import contextlib
import functools
import gc
import json
import os
import statistics
import time
from unittest import mock

import torch
import transformers as hf
from checkout import ROOT
from gpu_rows import as_predicted, judged
from ranks import LiveBytes, as_fake_rank

import shardwright as sw

TIME_TARGET, MEMORY_TARGET = 0.10, 0.05
NODE = 8  # Devices.
WARM_STEPS, TIMED_STEPS = 2, 3


def _cluster(config, ranks, seq):
    """So many of this machine's device. Its kernels lose nothing to transfers, since none run."""
    sizes = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(min(ranks, NODE))}
    with mock.patch.dict(os.environ, sizes):
        plan = sw.evaluate(config, cluster="local", batch=ranks, seq=seq, layout="zero=3")
    return plan.to_dict()["cluster"]


def _without_transfers(cluster):
    return cluster | {"device": cluster["device"] | {"overlap_slowdown": 0}}


@contextlib.contextmanager
def _peak_of(model, optimizer, device):
    """Gives a function that returns the most bytes that tensors have held."""
    if device.type == "cpu":
        with LiveBytes(*model.parameters(), *model.buffers(), *optimizer.state.values()) as live:
            yield lambda: live.peak
    else:
        torch.cuda.reset_peak_memory_stats(device)
        yield functools.partial(torch.cuda.max_memory_allocated, device)


def rehearse(config, ranks, batch, seq, device):
    gc.collect()  # The tensors of earlier checks.
    cluster = _cluster(config, ranks, seq)
    fields = hf.AutoConfig.for_model(**json.loads(config.read_text()))
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(fields, dtype=torch.bfloat16)
    ids = torch.randint(fields.vocab_size, (batch, seq))
    graph = sw.capture(model, {"input_ids": ids, "labels": ids})
    # All ranks then do the same, and the host needs no room for state.
    plan = sw.plan(graph, cluster=cluster, fix="pp=1,offload=none,devices=all", time_limit=20)
    cost = sw.evaluate(graph, cluster=_without_transfers(cluster), plan=plan).to_dict()["cost"]
    with as_fake_rank(0, ranks):
        plan.apply(model, device=device, feed="rows")
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
        rows = plan.batch_rows()
        own = ids[rows.start : rows.stop].to(device)

        def step():
            start = time.perf_counter()
            loss = sw.step(model, {"input_ids": own, "labels": own}, optimizer)
            torch.get_device_module(device).synchronize(device)
            return time.perf_counter() - start, loss

        for _ in range(WARM_STEPS - 1):
            step()
        with _peak_of(model, optimizer, device) as peak:
            step()
            held = peak()
        seconds, losses = zip(*(step() for _ in range(TIMED_STEPS)), strict=True)
    # A device multiplies NaNs faster than it does numbers.
    layout = f"mesh {plan.mesh}, {plan.micro_batches} micro-batches, loss {losses[-1].item():.3g}"
    yield judged("finite loss", losses[-1].isfinite().item(), layout)
    predicted = cost["compute_seconds"]
    yield as_predicted("compute time", statistics.median(seconds), predicted, "s", TIME_TARGET)
    predicted = int(cost["peak_memory_bytes"]) - int(cost["memory"]["allocator_bytes"])
    yield as_predicted("peak memory", held / 2**30, predicted / 2**30, "GiB", MEMORY_TARGET)


CHECKS = {
    "llama-3-8b": functools.partial(rehearse, ROOT / "examples/llama-3-8b.json", 16, 32, 4096),
    "llama-3-70b": functools.partial(rehearse, ROOT / "examples/llama-3-70b.json", 128, 128, 4096),
}
