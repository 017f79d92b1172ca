"""Planning a PyTorch model, beside what torch.export takes for the same model."""

import json
import time
from typing import Any
from unittest import mock

import torch
from measure import ROOT
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright as sw

JOBS = [
    ("llama-3-8b.json", "8x8xH100", 64, 8192),
    ("llama-3-70b.json", "32x8xH100", 128, 4096),
]


def compare(name: str, cluster: str, batch: int, seq: int) -> str:
    path = ROOT / "examples" / name
    config = LlamaConfig.from_dict(json.loads(path.read_text()) | {"use_cache": False})
    with torch.device("meta"):
        model: torch.nn.Module = LlamaForCausalLM(config)
        model.to(torch.bfloat16)
        inputs = {key: torch.zeros(batch, seq, dtype=torch.long) for key in ("input_ids", "labels")}
    export, exports = torch.export.export, []

    def timed_export(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        program = export(*args, **kwargs)
        exports.append(time.perf_counter() - start)
        return program

    timed_export(model, (), inputs)
    with mock.patch("torch.export.export", timed_export):
        start = time.perf_counter()
        graph = sw.capture(model, inputs)
        captured = time.perf_counter()
        plan = sw.plan(graph, cluster=cluster)
        searched = time.perf_counter()
    alone, within = exports
    read = sw.plan(path, cluster=cluster, batch=batch, seq=seq)
    return (
        f"{name} on {cluster}: torch.export alone {alone:.1f} s. sw.plan: its own export "
        f"{within:.1f} s, then translation {captured - start - within:.1f} s and search "
        f"{searched - captured:.1f} s, together {(searched - start - within) / alone:.2f} of "
        f"torch.export's time. Predicted step {plan.step_seconds:.4f} s, and from the config.json "
        f"{read.step_seconds:.4f} s"
    )


if __name__ == "__main__":
    sw.capture(torch.nn.Linear(2, 2), torch.zeros(2, 2))  # Pays for the imports that both need.
    for job in JOBS:
        print(compare(*job), flush=True)
