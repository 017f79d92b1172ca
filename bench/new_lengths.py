"""What a length that has not come before adds to a step of a thin Llama of 32 layers.

One process runs the first of four ranks, whose collectives do nothing. Times are processor time.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

import shardwright as sw

BATCH, SEQ, VOCABULARY = 8, 128, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--layout", default="dp=2,tp=2,sp=1,zero=3")
    options = parser.parse_args()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = {"vocab_size": VOCABULARY, "num_hidden_layers": options.layers, **sizes}
    model = LlamaForCausalLM(LlamaConfig.from_dict(config))

    def inputs(length: int) -> dict[str, torch.Tensor]:
        ids = torch.randint(VOCABULARY, (BATCH, length))
        return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}

    def step(length: int) -> float:
        own, start = inputs(length), time.process_time()
        sw.step(model, own)
        model.zero_grad()
        return time.process_time() - start

    start = time.process_time()
    plan = sw.evaluate(model, inputs(SEQ), cluster="4xH100", layout=options.layout)
    planned = time.process_time()
    plan.apply(model, feed="batch")
    print(f"capture: {planned - start:.1f} s; apply: {time.process_time() - planned:.1f} s")
    print(f"the planned length: {1e3 * min(step(SEQ) for _ in range(4)):.0f} ms")
    print(f"the first other length, once: {step(SEQ - 1):.1f} s")
    pairs = [(step(length), step(length)) for length in range(SEQ - 2, SEQ - 12, -1)]
    new, again = (1e3 * statistics.median(each) for each in zip(*pairs, strict=True))
    print(f"a new length: {new:.0f} ms; the same length again: {again:.0f} ms")


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    main()
    dist.destroy_process_group()
