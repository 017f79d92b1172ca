"""Pairs of small jobs, of which one is looser: it must not be slower by more than the gap."""

import argparse
import math
import random
import shlex
from collections import Counter
from typing import NamedTuple

from measure import BAD_INPUT, NO_FIT, SHARDWRIGHT, job_arguments, measure

GAP = 0.005
TRIES = 10  # For each pair. A tight job may have no plan, and is then drawn again.
# Each model's longest sequence, and the GiB of its parameters with their state.
MODELS = {"gpt2": (1024, 2), "llama-3.2-1b": (4096, 19), "small-experts": (2048, 8)}
CLUSTERS = ((1, 2), (1, 4), (1, 6), (1, 8), (2, 2), (2, 4), (3, 2), (2, 8))  # Nodes, and devices.
DEVICES = ("H100", "A100-40GB", "L4")
NETWORK_GBPS = (2, 5, 10, 25, 50, 100, 400)
KEYS = {
    "pp": ("1", "2"),
    "tp": ("1", "2"),
    "cp": ("1", "2"),
    "sp": ("0", "1"),
    "micro_batches": ("1", "2", "4"),
    "zero": ("0", "1", "2", "3"),
    "recompute": ("none", "selective", "full", "per-op"),
    "schedule": ("1f1b", "zero-bubble", "zbv", "dualpipev"),
    "offload": ("none", "activations", "optimizer"),
    "replicate": ("1", "2"),
    "prefetch": ("0", "1", "2"),
    "devices": ("all", "2", "4"),
    "groups": ("none",),
}
EXPERT_KEYS = {"ep": ("1", "2", "4"), "etp": ("1", "2")}


class Pair(NamedTuple):
    kind: str
    loose: str
    tight: str


def _draw(generator: random.Random) -> Pair:
    kind = generator.choice(("more memory", "a faster network", "fewer fixed keys"))
    model = generator.choice(list(MODELS))
    longest, state = MODELS[model]
    nodes, each = generator.choice([c for c in CLUSTERS if c[0] > 1 or kind != "a faster network"])
    batch = nodes * each * generator.choice((1, 2, 4, 8))
    job = f"{model} --cluster {nodes}x{each}x{generator.choice(DEVICES)} --batch {batch}"
    job += f" --seq {longest // generator.choice((1, 2, 4))}"

    least = state / (nodes * each) + 0.5
    memory = sorted(least * 2 ** generator.uniform(0, 3) for _ in range(2))
    network = sorted(generator.sample(NETWORK_GBPS, 2))
    keys = KEYS | EXPERT_KEYS if "experts" in model else KEYS
    fixed = [f"{key}={generator.choice(keys[key])}" for key in generator.sample(list(keys), 2)]
    kept = generator.choice((0, 0, 1))

    def flags(looser: str) -> str:
        text = f"{job} --memory {memory[looser == 'more memory']:.2f}GiB"
        text += f" --nic-gbps {network[looser == 'a faster network']}" if nodes > 1 else ""
        count = kept + (kind == "fewer fixed keys" and not looser)
        return f"{text} --fix {','.join(fixed[:count])}" if count else text

    return Pair(kind, flags(kind), flags(""))


class Result(NamedTuple):
    seconds: float  # Infinite without a plan.
    bound: float = 0


def _plan(job: str) -> Result:
    command = [SHARDWRIGHT, "plan", *job_arguments(job), "--gap", GAP, "--json"]
    run = measure(*command, allow=(BAD_INPUT, NO_FIT))
    if run.code:
        return Result(math.inf)
    plan = run.json()
    return Result(plan["cost"]["step_seconds"], plan["search"]["lower_bound_seconds"])


def _with_a_plan(generator: random.Random) -> tuple[Pair, float]:
    for _ in range(TRIES):
        pair = _draw(generator)
        if (tight := _plan(pair.tight).seconds) < math.inf:
            return pair, tight
    raise SystemExit(f"none of {TRIES} jobs in a row has a plan; the last is {pair.tight}")


def monotone(options: argparse.Namespace) -> None:
    drawn: Counter[str] = Counter()
    failed: Counter[str] = Counter()
    worst = 0.0
    for index in range(options.pairs):
        pair, tight = _with_a_plan(random.Random(f"{options.seed} {index}"))
        loose, bound = _plan(pair.loose)
        if bound > tight * (1 + 1e-9):
            print(f"pair {index}: THE BOUND of {pair.loose} IS ABOVE the plan of {pair.tight}")
        drawn[pair.kind] += 1
        worst = max(worst, loose / tight - 1)
        if loose * (1 - GAP) > tight:
            failed[pair.kind] += 1
            print(f"pair {index}: {pair.kind} is slower by {loose / tight - 1:.1%}")
            for job, seconds in ((pair.loose, loose), (pair.tight, tight)):
                print(f"  shardwright plan {shlex.join(job_arguments(job))}  # {seconds:.5g} s")
    print(
        f"The looser job is slower by over the gap of {GAP:.1%} in {failed.total()} of",
        f"{drawn.total()} pairs ({failed.total() / max(drawn.total(), 1):.1%}), and at worst by",
        f"{worst:.1%}:",
        ", ".join(f"{failed[kind]} of {count} with {kind}" for kind, count in drawn.items()),
    )
