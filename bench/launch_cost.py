"""What a collective takes the host under Plan.apply, beside a kernel's launch.

The model is so narrow that its kernels take no time, and the process group moves no data. Two
depths are timed, so that the difference leaves out what a call costs once.
"""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright as sw

DEPTHS, ROUNDS = (2, 6), 25
LAYOUTS = ("dp=2,bucket=0", "dp=2", "zero=3,bucket=0", "zero=3", "tp=2", "tp=2,sp=1")
NARROW = {"n_embd": 16, "n_head": 2, "vocab_size": 64, "attn_pdrop": 0, "use_cache": False}
IDS = torch.zeros(2, 8, dtype=torch.long)


@dataclass
class Case:
    plan: Any
    model: Any
    seconds: list[float] = field(default_factory=list)

    def run(self) -> None:
        self.model.zero_grad()
        start = time.process_time()
        self.model(input_ids=IDS, labels=IDS).loss.backward()
        self.seconds.append(time.process_time() - start)

    def figures(self) -> tuple[float, float, float]:
        """The time of a quiet round, the predicted time, and the collectives."""
        calls = sum(each["count"] for each in self.plan.to_dict()["collectives"])
        return sorted(self.seconds)[ROUNDS // 5], self.plan.step_seconds, calls


def cases(depth: int) -> list[Case]:
    """The first has no collectives."""
    config = hf.GPT2Config.from_dict(
        NARROW | {"n_layer": depth, "bos_token_id": 0, "eos_token_id": 0}
    )
    graph = sw.capture(hf.GPT2LMHeadModel(config), {"input_ids": IDS, "labels": IDS}, batch=2)
    fixed = "micro_batches=1,recompute=none"
    plans = [sw.plan(graph, cluster="2xH100", pin=["*=replicated"], fix=fixed)]
    plans += [sw.evaluate(graph, cluster="2xH100", layout=layout) for layout in LAYOUTS]
    return [Case(plan, plan.apply(hf.GPT2LMHeadModel(config), feed="batch")) for plan in plans]


def main() -> None:
    shallow, deep = map(cases, DEPTHS)
    for case in (shallow + deep) * ROUNDS:
        case.run()
    (whole, predicted, _), *others = (
        [(b - a) / (DEPTHS[1] - DEPTHS[0]) for a, b in zip(x.figures(), y.figures(), strict=True)]
        for x, y in zip(shallow, deep, strict=True)
    )
    launches = 1e6 * predicted / deep[0].plan.to_dict()["runtime"]["host_microseconds"]
    print(
        f"a layer that is not split: {1e3 * whole:.1f} ms, {1e6 * whole / launches:.0f} us a launch"
    )
    for layout, (seconds, _, calls) in zip(LAYOUTS, others, strict=True):
        each = (seconds - whole) / calls / (whole / launches)
        print(f"{layout}: {1e3 * seconds:.1f} ms; {calls:g} collectives of {each:.1f} launches")


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    main()
