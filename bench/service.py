"""The server's speed, and its conduct under overload: service.py [SECONDS_OF_OVERLOAD]."""

import collections
import functools
import itertools
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from bare_client import (
    HEALTH_CHECK,
    SERVICE,
    SERVING,
    BareClient,
    message,
    pushback_ms,
    request_of,
    with_seed,
)
from measure import ROOT, SHARDWRIGHT, measure
from served import PATIENCE_SECONDS, Server, resident_bytes, wait_for

SMALL = "mlp.json --cluster 8xH100"
MEDIUM = "gpt2.json --cluster 8xH100 --batch 8 --seq 256"
LLAMA = "llama-3-8b.json --cluster 8x8xH100 --batch 64 --seq 8192"
ROUNDS = 5
ROUND_SECONDS = 2
CALLERS = 4
CANCELS = 20
OVERLOAD = 4
MEMORY_ROWS = 10


def flags_of(job: str) -> list[object]:
    model, *flags = job.split()
    return [ROOT / "examples" / model, *flags]


@contextmanager
def running(*flags: object) -> Iterator[tuple[Server, BareClient]]:
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder, "log"), *flags)
        try:
            with BareClient(server.address) as client:
                yield server, client
        finally:
            if status := server.stop():
                raise SystemExit(f"the server ended with the status {status}")


def repeat(call: Callable[[], object], threads: int, seconds: float) -> tuple[int, float]:
    """How many calls were made, and in what time."""

    def loop(_: int) -> int:
        count = 0
        while time.perf_counter() < start + seconds:
            call()
            count += 1
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(loop, range(threads))), time.perf_counter() - start


def cached_against_health() -> None:
    """Neither response is parsed, so the client does the same work for both."""
    plan = request_of("plan", *flags_of(SMALL)).SerializeToString()
    with running() as (server, client):
        client.start("Plan", plan).result()
        calls = {"health check": (HEALTH_CHECK, b""), "cached call": (f"/{SERVICE}/Plan", plan)}
        rates, cpu = collections.defaultdict(list), collections.defaultdict(list)
        for _, (name, (path, payload)) in itertools.product(range(ROUNDS), calls.items()):
            send, before = client.channel.unary_unary(path), server.cpu_seconds()
            count, seconds = repeat(functools.partial(send, payload), CALLERS, ROUND_SECONDS)
            rates[name].append(count / seconds)
            cpu[name].append((server.cpu_seconds() - before) / count)
        if server.metric("workers_total") != 1:
            raise SystemExit("the calls did not come from the cache")
    rate, cost = ([statistics.median(each[name]) for name in calls] for each in (rates, cpu))
    for name, own_rate, own_cost in zip(calls, rate, cost, strict=True):
        print(f"{name}: {own_rate:,.0f} a second, {own_cost * 1e6:.0f} us of the server's CPU each")
    print(
        f"  a cached call runs at {rate[1] / rate[0]:.2f} of the rate of a health check;",
        f"by the server's CPU time, at {cost[0] / cost[1]:.2f}",
    )


def uncached_against_local(label: str, job: str, rounds: int) -> None:
    """Times whole commands in turn."""
    command = [SHARDWRIGHT, "plan", *flags_of(job), "--json"]
    with running("--max-cache", 0) as (server, _):
        pairs = [
            [measure(*command, *where) for where in ([], ["--server", server.address])]
            for _ in range(rounds)
        ]
        if server.metric("workers_total") != rounds:
            raise SystemExit("not every call was a search")
    if len({json.loads(run.output)["cost"]["step_seconds"] for pair in pairs for run in pair}) > 1:
        raise SystemExit("the server and the command disagree")
    local, remote = (statistics.median(pair[side].seconds for pair in pairs) for side in (0, 1))
    print(f"{label}: {local:.3f} s locally, {remote:.3f} s uncached: {remote / local:.2f} times")


def cancellation() -> None:
    """A worker counts as gone once the server has reaped it."""
    request, times = request_of("plan", *flags_of(LLAMA)), []
    with running() as (server, client):
        for seed in range(CANCELS):
            wrapped = message("StreamPlanRequest")(request=with_seed(request, seed))
            stream = client.start("StreamPlan", wrapped)
            next(stream)
            [worker] = wait_for(server.workers, "a worker")
            folder, start = Path(f"/proc/{worker}"), time.perf_counter()
            stream.cancel()
            while folder.exists():
                time.sleep(0.0005)
            times.append(1e3 * (time.perf_counter() - start))
        server.wait_for_metric("calls_total", CANCELS, code="CANCELLED")
    print(
        f"from a cancel until the worker is gone: median {statistics.median(times):.1f} ms,",
        f"worst {max(times):.1f} ms of {CANCELS}",
    )


def outcome_of(call: Any) -> str:
    if call.code() == grpc.StatusCode.OK:
        return "answered" if call.result().plan.cost.step_seconds > 0 else "answered with no plan"
    if call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and pushback_ms(call) is not None:
        return "refused"
    return f"{call.code().name}: {call.details()}"


class Watcher(threading.Thread):
    """Checks health ten times a second on a connection of its own, and notes the memory."""

    def __init__(self, server: Server) -> None:
        super().__init__(daemon=True)
        self.server, self.done = server, threading.Event()
        self.latencies: list[float] = []
        self.failed_checks = 0
        self.own_bytes: list[int] = []
        self.workers_bytes: list[int] = []

    def run(self) -> None:
        with BareClient(self.server.address) as client:
            while not self.done.wait(0.1):
                start = time.perf_counter()
                try:
                    self.failed_checks += client.health() != SERVING
                except grpc.RpcError:
                    self.failed_checks += 1
                self.latencies.append(time.perf_counter() - start)
                self.own_bytes.append(resident_bytes(self.server.process.pid))
                self.workers_bytes.append(sum(map(resident_bytes, self.server.workers())))


def overload(seconds: float) -> None:
    """Distinct calls arrive at a fixed rate, whatever becomes of those before them."""
    request, seeds = request_of("plan", *flags_of(MEDIUM)), itertools.count()
    outcomes: list[str] = []
    with running() as (server, client):

        def start() -> Any:
            return client.start("Plan", with_seed(request, next(seeds)))

        callers = 2 * len(os.sched_getaffinity(0))
        count, took = repeat(lambda: start().result(), callers, min(10, seconds))
        rate = OVERLOAD * count / took
        print(f"capacity: {count / took:.1f} calls a second; offering {rate:.1f} for {seconds:g} s")
        watcher, sent, first = Watcher(server), int(rate * seconds), time.perf_counter()
        watcher.start()
        for index in range(sent):
            time.sleep(max(0, first + index / rate - time.perf_counter()))
            start().add_done_callback(lambda call: outcomes.append(outcome_of(call)))
        offered = sent / (time.perf_counter() - first)
        wait_for(lambda: len(outcomes) == sent, "the last calls")
        watcher.done.set()
        watcher.join(PATIENCE_SECONDS)
        alive = server.process.poll() is None
        cached = server.metric("cache_bytes") if alive else 0
    counts = collections.Counter(outcomes)
    answered, refused = counts.pop("answered", 0), counts.pop("refused", 0)
    print(f"{sent:,} calls at {offered:.1f} a second: {answered:,} answered,", end=" ")
    print(f"{refused:,} refused with a time to retry, {counts.total():,} otherwise")
    for outcome, number in counts.most_common():
        print(f"  {number:,}: {outcome}")
    crashed = sum(number for outcome, number in counts.items() if outcome.startswith("INTERNAL"))
    print(f"crashes: {int(not alive)} of the server, {crashed} of workers")
    print(
        f"{len(watcher.latencies):,} health checks: {watcher.failed_checks} failed; median",
        f"{1e3 * statistics.median(watcher.latencies):.1f} ms,",
        f"worst {1e3 * max(watcher.latencies):.1f} ms",
    )
    for name, samples in [("the server", watcher.own_bytes), ("workers", watcher.workers_bytes)]:
        ends = [len(samples) * row // MEMORY_ROWS for row in range(MEMORY_ROWS + 1)]
        peaks = [max(samples[a:b]) for a, b in itertools.pairwise(ends) if a < b]
        print(f"peak MB of {name}, by tenth of the run:", *(f"{each / 1e6:.0f}" for each in peaks))
    print(f"  of which the cache, at the end: {cached / 1e6:.0f} MB")


def main() -> None:
    if sys.argv[1:]:
        overload(float(sys.argv[1]))
        return
    cached_against_health()
    uncached_against_local("Llama 3 8B on 64 devices", LLAMA, ROUNDS)
    uncached_against_local("GPT-2 on 8 devices", MEDIUM, ROUNDS)
    uncached_against_local("a two-operator graph", SMALL, 5 * ROUNDS)
    cancellation()


if __name__ == "__main__":
    main()
