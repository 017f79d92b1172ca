"""A training step under an FSDP-like plan, beside PyTorch's FSDP2 on the same gloo ranks."""

import copy
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright as sw

WARM_UP, STEPS, LAYERS = 3, 15, 4
SIZES = [(128, 64), (512, 128), (1024, 128)]  # Hidden size, and tokens a rank.


def compare(hidden: int, seq: int) -> str:
    ranks = dist.get_world_size()
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": 8 * hidden}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": LAYERS}
    torch.manual_seed(0)
    ours = LlamaForCausalLM(LlamaConfig.from_dict(sizes | heads | {"use_cache": False}))
    theirs = copy.deepcopy(ours)
    ids = torch.randint(8 * hidden, (ranks, seq))[dist.get_rank()][None]
    inputs = {"input_ids": ids, "labels": ids}
    sw.evaluate(ours, inputs, cluster=f"{ranks}xH100", batch=ranks, layout="zero=3").apply(ours)
    mesh = init_device_mesh("cpu", (ranks,))
    for module in (*theirs.model.layers, theirs):
        fully_shard(module, mesh=mesh)

    runs = [(m, torch.optim.AdamW(m.parameters(), fused=True)) for m in (ours, theirs)]
    seconds: list[list[float]] = [[], []]
    losses = torch.zeros(2)
    for _ in range(WARM_UP + STEPS):  # In turn, so that both meet the same noise.
        for index, (model, optimizer) in enumerate(runs):
            dist.barrier()
            start = time.perf_counter()
            loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
            seconds[index].append(time.perf_counter() - start)
            losses[index] = loss.detach() / ranks
    dist.all_reduce(losses)
    mine, other = (statistics.median(each[WARM_UP:]) for each in seconds)
    return (
        f"{sum(p.numel() for p in ours.parameters()) / 1e6:.0f}M parameters, {seq} tokens on each "
        f"of {ranks} ranks: ours {1e3 * mine:.0f} ms, FSDP2 {1e3 * other:.0f} ms, "
        f"{mine / other:.2f} times; last losses {losses[0]:.4f} and {losses[1]:.4f}"
    )


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    for size in SIZES:
        line = compare(*size)
        if dist.get_rank() == 0:
            print(line, flush=True)
    dist.destroy_process_group()
