"""Training steps under a plan, beside PyTorch's own FSDP2, tensor parallelism and pipelining.

    ./dev python bench/versus_fsdp.py [example] [100M] [tight] [--steps N]

Two gloo ranks of one thread each train a Llama in fp32 with fused AdamW. The sides of a comparison
take their steps in turn, so that all meet the same noise.
"""

import argparse
import collections
import functools
import json
import runpy
import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

STARTED = time.perf_counter()

import pytorch_layouts  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed.tensor import DTensor  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM  # noqa: E402

THEIR_IMPORTS = time.perf_counter() - STARTED

import shardwright as sw  # noqa: E402
from shardwright import probe  # noqa: E402
from shardwright._runtime import processes  # noqa: E402

OUR_IMPORTS = time.perf_counter() - STARTED
RANKS, WARM_UP, TIMEOUT = 2, 1, 1200
TIGHT_MIB = (70, 75, 80, 90, 100)
EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/train_llama.py"))
Step = Callable[[], torch.Tensor]  # Returns this rank's part of the loss.
Side = Callable[[], tuple[Step, Any]]  # Builds and shards a model. Also returns its optimizer.


@dataclass(frozen=True)
class Job:
    config: LlamaConfig
    batch: int
    seq: int
    steps: int

    def build(self) -> tuple[Any, torch.Tensor]:
        torch.manual_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig.from_dict(self.config.to_dict() | {"use_cache": False})
        )
        return model, torch.randint(self.config.vocab_size, (self.batch, self.seq))


def llama(layers: int, hidden: int, intermediate: int, vocabulary: int) -> LlamaConfig:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": vocabulary}
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": 2}
    return LlamaConfig.from_dict(sizes | heads | {"num_hidden_layers": layers})


JOBS = {
    "example": Job(EXAMPLE["CONFIG"], EXAMPLE["BATCH"], EXAMPLE["SEQ"], 40),
    "100M": Job(llama(12, 768, 2048, 16384), 4, 32, 3),
    "tight": Job(llama(6, 256, 1024, 2048), 2, 512, 5),
}


def training(model: Any, passes: Callable[[], torch.Tensor]) -> tuple[Step, Any]:
    kinds = collections.defaultdict(list)  # A fused kernel takes no mixture of them.
    for parameter in model.parameters():
        kinds[isinstance(parameter, DTensor)].append(parameter)
    optimizer = torch.optim.AdamW([{"params": own} for own in kinds.values()], fused=True)

    def step() -> torch.Tensor:
        loss = passes()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step, optimizer


def ours(job: Job, make_plan: Callable[..., sw.Plan]) -> tuple[Step, Any]:
    model, ids = job.build()
    plan = make_plan(model, {"input_ids": ids, "labels": ids})
    plan.apply(model, feed="rows")
    rows = ids[plan.batch_rows()]

    def passes() -> torch.Tensor:
        loss: torch.Tensor = model(input_ids=rows, labels=rows).loss
        loss.backward()
        return loss.detach() / RANKS

    return training(model, passes)


def theirs(job: Job, shard: Any, micro_batches: int, every: int = 0) -> tuple[Step, Any]:
    """With activation checkpointing of one layer in `every`, unless that is 0."""
    model, ids = job.build()
    for layer in model.model.layers[::every] if every else ():
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    return training(model, functools.partial(shard(model, micro_batches), ids))


class LiveBytes(TorchDispatchMode):
    """The most bytes that tensors hold at once."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__()
        self.peak = 0
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        own = [group["params"] for group in optimizer.param_groups]
        self._note([own, list(optimizer.state.values())])

    def _note(self, tree: Any) -> None:
        for leaf in pytree.tree_leaves(tree):
            x = getattr(leaf, "_local_tensor", leaf)
            x = getattr(x, "shard", x)  # Of a pipeline's stage.
            if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu:
                self._live.add(x.untyped_storage())
        # FSDP2 resizes storages, so their sizes are read afresh.
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        self._note((args, result))
        return result


@dataclass
class Result:
    seconds: float
    processor_seconds: float  # Of both ranks.
    collectives: int
    sends: int  # And receives.
    peak: int
    loss: float

    def __str__(self) -> str:
        sends = f" and {self.sends} sends or receives" if self.sends else ""
        return (
            f"{1e3 * self.seconds:.1f} ms ({1e3 * self.processor_seconds:.1f} ms of processor), "
            f"{self.collectives} collectives{sends}, {self.peak / 2**20:.1f} MiB, "
            f"loss {self.loss:.4f}"
        )


def measure(sides: Sequence[Side], steps: int, planned: int = 1) -> list[Result]:
    """Each side's median step, and what one more step does on the busier rank. So many of the
    first are `planned`."""

    def on_rank() -> list[Result]:
        # Applying a plan overrides some of DTensor's operators. PyTorch's sides get their own back.
        handlers = DTensor._op_dispatcher._custom_op_handlers
        pristine = dict(handlers)
        runs = [side() for side in sides]
        by_side = [dict(handlers)] * planned + [pristine] * (len(runs) - planned)
        times: list[list[tuple[float, float]]] = [[] for _ in runs]
        for _ in range(WARM_UP + steps):
            for (step, _), own, wanted in zip(runs, times, by_side, strict=True):
                handlers.clear()
                handlers.update(wanted)
                dist.barrier()
                start, busy = time.perf_counter(), time.process_time()
                step()
                dist.barrier()
                own.append((time.perf_counter() - start, time.process_time() - busy))
        handlers.update(by_side[0])
        results = []
        for (step, optimizer), own in zip(runs, times, strict=True):
            with LiveBytes(optimizer) as live, torch.autograd.profiler.profile() as profile:
                loss = float(step())
            calls = [x.name for x in profile.function_events if x.name.startswith("gloo:")]
            sends = sum(name in ("gloo:send", "gloo:recv") for name in calls)
            seconds, busy = map(statistics.median, zip(*own[WARM_UP:], strict=True))
            results.append(Result(seconds, busy, len(calls) - sends, sends, live.peak, loss))
        return results

    combine: list[Any] = [max, sum, max, max, max, sum]
    return [
        Result(*(how(x) for how, *x in zip(combine, *(vars(r).values() for r in own), strict=True)))
        for own in zip(*processes.run(on_rank, RANKS, TIMEOUT), strict=True)
    ]


def first_step(side: Side) -> float:
    """In fresh processes, from the end of the imports."""

    def on_rank() -> float:
        start = time.perf_counter()
        side()[0]()
        return time.perf_counter() - start

    return max(processes.run(on_rank, RANKS, TIMEOUT))


def same_layouts(name: str, job: Job, steps: int) -> None:
    layouts = {
        "FSDP2": ("zero=3", pytorch_layouts.fsdp2, 1),
        "tensor parallelism": (f"tp={RANKS}", pytorch_layouts.tensor_parallel, 1),
        "pipelining": (f"pp={RANKS},micro={job.batch // 4}", pytorch_layouts.pipeline, 4),
    }
    with torch.device("meta"):
        count = sum(x.numel() for x in LlamaForCausalLM(job.config).parameters())
    print(f"{name}: {count / 1e6:.1f}M parameters, {job.batch} samples of {job.seq} tokens")
    for title, (layout, shard, micro_batches) in layouts.items():
        make_plan = functools.partial(sw.evaluate, cluster=f"{RANKS}xH100", layout=layout)
        sides: list[Side] = [
            functools.partial(ours, job, make_plan),
            functools.partial(theirs, job, shard, micro_batches),
        ]
        mine, other = measure(sides, steps)
        print(f"  {layout}: {mine}\n  {title}: {other}")
        print(
            f"    {mine.seconds / other.seconds:.2f} times the step,",
            f"{mine.processor_seconds / other.processor_seconds:.2f} times the processor",
            flush=True,
        )
    searched = functools.partial(sw.plan, cluster=f"{RANKS}xH100")
    start = OUR_IMPORTS + first_step(functools.partial(ours, job, searched))
    other_start = THEIR_IMPORTS + first_step(
        functools.partial(theirs, job, pytorch_layouts.fsdp2, 1)
    )
    print(
        f"  from the start to the end of the first step: {start:.1f} s with a search, and",
        f"{other_start:.1f} s under FSDP2, of which imports take {THEIR_IMPORTS:.1f} s:",
        f"{start / other_start:.2f} times",
        flush=True,
    )


def tight_memory(job: Job, steps: int, limits: Sequence[int], cluster: Any) -> None:
    """Each of PyTorch's layouts, with three amounts of checkpointing, and in any micro-batches.
    The `limits` are in MiB."""
    print(f"tight: {job.batch} samples of {job.seq} tokens")
    counts = [n for n in range(1, job.batch + 1) if job.batch % n == 0]
    layouts = {
        "FSDP2": (pytorch_layouts.fsdp2, [n for n in counts if job.batch % (n * RANKS) == 0]),
        "tensor parallelism": (pytorch_layouts.tensor_parallel, counts),
        "pipelining": (pytorch_layouts.pipeline, [n for n in counts if n >= RANKS]),
    }
    checkpoints = {"no layer": 0, "every other layer": 2, "every layer": 1}
    sides: dict[str, Side] = {
        f"{title}, micro_batches={n}, {which} checkpointed": functools.partial(
            theirs, job, shard, n, every
        )
        for title, (shard, own) in layouts.items()
        for n in own
        for which, every in checkpoints.items()
    }
    model, ids = job.build()
    graph = sw.capture(model, {"input_ids": ids, "labels": ids})
    # A CPU's memory is its host's, so offload would free none.
    plans = [sw.plan(graph, cluster=cluster, memory=x << 20, fix="offload=none") for x in limits]
    searched = [functools.partial(ours, job, lambda *_, plan=plan: plan) for plan in plans]
    results = measure([*searched, *sides.values()], steps, len(plans))
    others = dict(zip(sides, results[len(plans) :], strict=True))
    for title, result in others.items():
        print(f"  {title}: {result}")
    for limit, plan, mine in zip(limits, plans, results, strict=False):
        print(
            f"  in {limit} MiB, on {plan.mesh}: {mine}; predicted",
            f"{1e3 * plan.step_seconds:.1f} ms and {plan.peak_memory_bytes / 2**20:.1f} MiB",
        )
        fitting = [(x.seconds, title) for title, x in others.items() if x.peak <= limit << 20]
        if not fitting:
            print("    none of PyTorch's fits")
            continue
        best = others[title := min(fitting)[1]]
        print(
            f"    {best.seconds / mine.seconds:.2f} times as fast as {title};",
            f"{best.processor_seconds / mine.processor_seconds:.2f} times by the processor",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Times plans beside PyTorch's own layouts.")
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--steps", type=int, help="how many are timed")
    parser.add_argument(
        "--memory-mib", type=int, nargs="+", default=TIGHT_MIB, help="the limits of `tight`"
    )
    parser.add_argument("--cluster", type=Path, help="for `tight`; by default it runs the probe")
    arguments = parser.parse_args()
    for name in arguments.jobs:
        steps = arguments.steps or JOBS[name].steps
        if name != "tight":
            same_layouts(name, JOBS[name], steps)
            continue
        if arguments.cluster:
            cluster = json.loads(arguments.cluster.read_text())
        else:
            cluster = sw.calibrate(processes.run(lambda: probe.measure("cpu"), RANKS, TIMEOUT)[0])
        tight_memory(JOBS[name], steps, arguments.memory_mib, cluster)


if __name__ == "__main__":
    main()
