"""What the checks at the start of a call add to a step of the example's Llama."""

import os
import runpy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import LlamaForCausalLM

import shardwright as sw
from shardwright._runtime.consistency import ConsistencyCheck
from shardwright._runtime.variant_cache import Variants

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/train_llama.py"))
STEPS = 200


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    return run


def main() -> None:
    model = LlamaForCausalLM(EXAMPLE["CONFIG"])
    ids = torch.zeros(EXAMPLE["BATCH"], EXAMPLE["SEQ"], dtype=torch.long)
    inputs = {"input_ids": ids, "labels": ids}
    sw.plan(model, inputs, cluster=f"{dist.get_world_size()}xH100").apply(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    steps: list[float] = []
    parts: dict[str, list[float]] = {"the guards": [], "the ranks' comparison": []}
    Variants.current = timed(Variants.current, parts["the guards"])  # type: ignore[method-assign]
    ConsistencyCheck.check = timed(ConsistencyCheck.check, parts["the ranks' comparison"])  # type: ignore[method-assign]
    for _ in range(STEPS):
        dist.barrier()
        timed(sw.step, steps)(model, inputs, optimizer, max_grad_norm=1.0)
    if dist.get_rank() == 0:
        step = statistics.median(steps)
        print(f"a step: {1e3 * step:.1f} ms")
        for name, seconds in parts.items():
            own = statistics.median(seconds)
            print(f"{name}: {1e3 * own:.2f} ms, {own / step:.2%} of it")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
