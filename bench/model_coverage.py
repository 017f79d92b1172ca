"""Captures, plans and verifies every causal language model of transformers, and some others.

Each model runs in a forked process of its own. docs/coverage.md has the results.
"""

import argparse
import collections
import copy
import gc
import json
import logging
import multiprocessing
import os
import resource
import signal
import sys
import textwrap
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # Some configs would fetch another.

import torch
import transformers
from coverage_models import CAUSAL, MODELS, OTHERS

import shardwright as sw

STAGES = ("unsharded", "capture", "plan", "verify")
MOST_PARAMETERS, MOST_BYTES = 30_000_000, 6 << 30
# So slow beside its links that even a tiny model gains by splitting weights and activations.
CLUSTER: dict[str, Any] = {
    "device": {
        "name": "slow",
        "memory_gib": 1,
        "memory_gigabytes_per_second": 1,
        "f32_teraflops": 0.001,
        "launch_microseconds": 0.01,
    },
    "levels": [{"size": 2, "gigabytes_per_second": 100, "latency_microseconds": 0.01}],
}
JOB: dict[str, Any] = {
    "cluster": CLUSTER,
    "mesh": (2,),
    "fix": {"pp": 1, "micro_batches": 1},
    "gap": 0.05,
    "threads": 1,
}
Result = dict[str, Any]


def _split_share(tensors: list[dict[str, Any]]) -> float:
    return round(sum("S" in each["layout"] for each in tensors) / len(tensors), 2)


def _sharded_plan(graph: sw.Graph, model: torch.nn.Module, result: Result) -> sw.Plan:
    """A model may be so small that it gains nothing by splitting. It is then pushed harder."""
    pins = {name: "S(0)" for name, p in model.named_parameters() if p.dim() > 1 and len(p) > 1}
    slower = CLUSTER | {"device": CLUSTER["device"] | {"f32_teraflops": 1e-5}}
    for more in ({}, {"pin": pins}, {"pin": pins, "cluster": slower}):
        plan = sw.plan(graph, **JOB | more)
        fields = plan.to_dict()
        result["split_parameters"] = _split_share(fields["parameters"])
        result["split_operators"] = _split_share([op["outputs"][0] for op in fields["operators"]])
        result["unknown"] = sorted({op["type"] for op in fields["operators"] if "." in op["type"]})
        if result["split_parameters"] and result["split_operators"]:
            return plan
    raise ValueError("its plan splits no parameter, or no operator")


def _run_unsharded(model: torch.nn.Module, inputs: dict[str, Any]) -> None:
    loss = model(**copy.deepcopy(inputs))[0].mean()
    loss.backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    if not all(x.isfinite().all() for x in (loss, *gradients)):
        raise ValueError("its loss or a gradient is not finite")


def stages_of(name: str, result: Result, padded: bool = False) -> Iterator[None]:
    """Yields after each of STAGES. The plan is made on the meta device, and verify captures the
    model again with its weights."""
    torch.manual_seed(0)
    build, inputs = MODELS[name].prepare()
    if padded and "input_ids" in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][-1, -3:] = 0
    with torch.device("meta"):
        empty = build()
    if (count := sum(p.numel() for p in empty.parameters())) > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    model = build()
    with torch.no_grad():  # No weight stays at 0 or 1, where a fault could hide.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 20)
    _run_unsharded(copy.deepcopy(model), inputs)
    yield
    graph = sw.capture(empty, inputs, **MODELS[name].options)
    yield
    plan = _sharded_plan(graph, empty, result)
    yield
    verified = sw.verify(model, inputs, plan)
    result["error"] = max(verified.loss_error, verified.max_gradient_error)
    if not verified.ok:
        raise ValueError(verified.reason)
    yield


def _in_child(name: str, options: argparse.Namespace, pipe: Any) -> None:
    last, seconds = options.until, options.seconds
    os.setpgid(0, 0)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    result: Result = {}
    stages = stages_of(name, result, options.padded)
    for stage in STAGES[: STAGES.index(last) + 1]:
        pipe.send(result | {"failed": stage, "cause": "it ran out of time or memory"})
        try:
            next(stages)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            pipe.send(result | {"failed": stage, "cause": cause, "trace": traceback.format_exc()})
            return
    pipe.send(result | {"passed": last})


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def try_model(name: str, options: argparse.Namespace) -> Result:
    context, before = multiprocessing.get_context("fork"), _processor_seconds()
    here, there = context.Pipe(duplex=False)
    child = context.Process(target=_in_child, args=(name, options, there))
    child.start()
    there.close()
    result: Result = {}
    deadline = time.monotonic() + 10 * options.seconds  # For ranks that wait for each other.
    try:
        while here.poll(max(deadline - time.monotonic(), 0)):
            result = here.recv()
    except EOFError:
        pass
    finally:
        assert child.pid is not None
        os.killpg(child.pid, signal.SIGKILL)
        child.join()
    return result | {"seconds": round(_processor_seconds() - before, 1)}


def _warm_up() -> None:
    """So that no child pays for PyTorch's lazy imports, or for collecting their objects."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    collections.deque(stages_of("llama", {}))
    gc.collect()
    gc.freeze()


def summarize(results: dict[str, Result]) -> None:
    for title, models in (("Causal language models", CAUSAL), ("Other models", OTHERS)):
        own = {name: results[name] for name in models if name in results}
        running = [name for name, each in own.items() if each.get("failed") != "unsharded"]
        good = [name for name, each in own.items() if each.get("passed") == "verify"]
        print(f"\n{title}: {len(own)} tried, {len(running)} run unsharded, {len(good)} verify")
        print(textwrap.fill(", ".join(good), 100, break_on_hyphens=False))
        for name, each in own.items():
            if "failed" in each:
                print(f"| {name} | {each['failed']} | {each['cause'].splitlines()[0]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; by default all")
    parser.add_argument("--results", type=Path, help="a JSON file to read, and update as it goes")
    parser.add_argument("--resume", action="store_true", help="skip those that passed there")
    parser.add_argument("--until", choices=STAGES, default="verify", help="the last stage")
    parser.add_argument("--padded", action="store_true", help="pass an attention_mask too")
    parser.add_argument("--seconds", type=int, default=60, help="of the processor, for a model")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    saved = options.results and options.results.exists()
    results: dict[str, Result] = json.loads(options.results.read_text()) if saved else {}
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    _warm_up()
    enough = STAGES[STAGES.index(options.until) :]
    for name in options.names or MODELS:
        if options.resume and results.get(name, {}).get("passed") in enough:
            continue
        own = results[name] = try_model(name, options)
        print(f"{name}: {own.get('failed', 'ok')}, {own['seconds']} s", file=sys.stderr)
        if options.results:
            options.results.write_text(json.dumps(results, indent=1))
    summarize(results)


if __name__ == "__main__":
    main()
