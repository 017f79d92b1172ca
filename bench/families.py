"""How long the largest model of each family takes to read and to plan, beside DeepSeek-V3."""

import argparse
import json

from measure import ROOT, SHARDWRIGHT, measure

LARGE = "--cluster 256x8xH100 --batch 15360 --seq 4096"
SMALL = "--cluster 8x8xH100 --batch 512 --seq 4096"
# The first is the baseline. Each is a file of the public data or an example, with its job.
JOBS = {
    "deepseek-v3": LARGE,
    "kimi-k2": LARGE,
    "llama4-maverick": LARGE,
    "nemotron3-ultra-550b": LARGE,
    "gpt-oss-120b": LARGE,
    "qwen3-next-80b-a3b": LARGE,
    "qwen2.5-vl-7b": f"{SMALL} --dim images=1",
    "gemma-3-27b": f"{SMALL} --dim images=1",
}


def families(options: argparse.Namespace) -> None:
    baseline = None
    for name, job in JOBS.items():
        config = options.data / f"configs/{name}.json"
        if not config.exists():
            config = ROOT / f"examples/{name}.json"
        reading = measure(SHARDWRIGHT, "inspect", config).seconds
        run = measure(SHARDWRIGHT, "plan", config, *job.split(), "--time-limit=3600", "--json")
        plan = json.loads(run.output)
        baseline = baseline or run.seconds
        print(
            f"{name}: read in {reading:.2f} s and planned in {run.seconds:.1f} s,",
            f"{run.seconds / baseline:.2f} times the first;",
            f"{run.processor_seconds:.1f} s of processor time;",
            f"predicted step {plan['cost']['step_seconds']:.2f} s, {plan['status']}",
            flush=True,
        )
