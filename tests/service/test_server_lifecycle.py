"""How the real server's calls end early: deadlines, cancels, SIGTERM, and lost replicas."""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from bare_client import NOT_SERVING, SERVICE, SERVING, BareClient
from callers import (
    FITS,
    LONG,
    SMALL,
    STREAMING,
    RefusedError,
    by_command,
    by_python,
    each_client,
    fits,
    flags_of,
    plan_request,
    stream_request,
)
from served import children_of, is_running, wait_for


def first_plan(stream):
    return next(update.best_plan for update in stream if update.HasField("best_plan"))


def cut_short(warnings):
    return any(
        "time limit" in each or "no time to end" in each or "interrupted" in each
        for each in warnings
    )


def test_a_stream_has_progress_and_better_plans_and_then_its_result(start_server, connect):
    client = connect(start_server().address)
    job = {**LONG, "cluster": "2x4xH100", "batch": 8, "seq": 256, "gap": 0.005}
    updates = list(client.start("StreamPlan", stream_request(job)))
    kinds = [update.WhichOneof("update") for update in updates]
    assert (set(kinds[:-1]), kinds[-1]) == ({"progress", "best_plan"}, "result")
    plans = [each.best_plan for each in updates if each.HasField("best_plan")]
    steps = [plan.cost.step_seconds for plan in plans]
    assert steps == sorted(set(steps), reverse=True)
    assert steps[-1] >= updates[-1].result.plan.cost.step_seconds
    assert all(fits(plan) and plan.parameters for plan in plans)


@each_client
def test_just_before_its_deadline_a_call_returns_its_best_plan(plan, start_server):
    server = start_server()
    for timeout in (2, 8, 32):  # An overloaded machine may miss the first.
        with contextlib.suppress(RefusedError):
            best = plan(**LONG, server=server.address, timeout=timeout)
            break
    else:
        pytest.fail("no deadline gave a plan")
    assert best["status"] == "STATUS_FEASIBLE"
    assert cut_short(best["warnings"])
    assert 0 < best["search"]["lower_bound_seconds"] < best["search"]["objective_seconds"]
    assert server.metric("cache_bytes") == 0  # A more patient caller should get a better one.


def test_a_hurried_caller_does_not_cut_short_a_shared_search(start_server, connect):
    server = start_server()
    client = connect(server.address)
    patient = client.start("StreamPlan", stream_request(STREAMING))
    first_plan(patient)
    [worker] = server.workers()
    os.kill(worker, signal.SIGSTOP)  # So that it cannot end meanwhile.
    hurried = (client.start("Plan", plan_request(STREAMING), timeout) for timeout in (2, 8, 32))
    answered = next(call for call in hurried if call.code() == grpc.StatusCode.OK)
    assert fits(answered.result().plan)
    assert server.workers() == [worker]
    assert is_running(worker)
    assert server.metric("calls_total", method="StreamPlan") == 0


@pytest.mark.parametrize("method", ["Plan", "StreamPlan"])
def test_a_cancel_ends_the_worker(start_server, connect, method):
    server = start_server()
    request = (plan_request if method == "Plan" else stream_request)(LONG)
    call = connect(server.address).start(method, request, timeout=600)
    [worker] = wait_for(server.workers, "a worker")
    # It cannot end by itself now, so only the server can have ended it.
    os.kill(worker, signal.SIGSTOP)
    call.cancel()
    wait_for(lambda: not server.workers(), "the worker to end")
    server.wait_for_metric("calls_total", 1, code="CANCELLED")
    server.wait_for_metric("running_calls", 0)
    server.wait_for_metric("held_bytes", 0)
    assert server.metric("cache_bytes") == 0


def test_a_killed_caller_frees_its_core(start_server):
    server = start_server()
    with subprocess.Popen(["shardwright", "plan", *flags_of(**LONG, server=server.address)]) as own:
        try:
            server.wait_for_metric("running_calls", 1)
        finally:
            own.kill()
    server.wait_for_metric("calls_total", 1, code="CANCELLED")
    wait_for(lambda: not server.workers(), "the worker to end")


def test_a_spare_worker_that_was_killed_costs_no_call(start_server, connect):
    server = start_server()
    [spare] = children_of(server.process.pid)
    os.kill(spare, signal.SIGKILL)
    wait_for(lambda: not is_running(spare), "it to end")
    assert fits(connect(server.address).start("Plan", plan_request()).result().plan)


def test_a_killed_server_leaves_no_worker(start_server, occupy):
    server = start_server()
    _running = occupy(server)
    [worker] = server.workers()
    server.process.kill()
    server.process.wait()
    wait_for(lambda: not is_running(worker), "the worker to end")


def test_after_sigterm_the_server_is_not_ready_but_takes_calls_for_a_while(start_server, connect):
    server = start_server("--drain-delay 600")
    clients = [connect(server.address), connect(server.health_address)]
    server.process.terminate()
    for client in clients:
        for name in ("", SERVICE):
            wait_for(lambda c=client, n=name: c.health(n) == NOT_SERVING, "readiness to end")
        assert client.health("liveness") == SERVING
    assert fits(connect(server.address).start("Plan", plan_request()).result().plan)
    server.process.kill()
    server.process.wait()


def test_on_sigterm_searches_return_their_best(start_server, connect, occupy):
    server = start_server("--max-calls 2")
    client = connect(server.address)
    planning, solving = client.start("StreamPlan", stream_request(STREAMING)), occupy(server)
    first, queued = first_plan(planning), client.start("Plan", plan_request())
    server.wait_for_metric("queued_calls", 1)
    server.process.terminate()
    best = list(planning)[-1].result.plan
    assert fits(best)
    assert cut_short(best.warnings)
    assert best.cost.step_seconds <= first.cost.step_seconds
    assert list(solving)[-1].last
    assert queued.code() == grpc.StatusCode.UNAVAILABLE  # So that it goes to another replica.
    assert server.stop() == 0


def test_a_draining_replica_sends_its_clients_away_while_a_search_ends(start_server, occupy):
    draining, healthy = start_server(), start_server()
    running = occupy(draining)
    [worker] = draining.workers()
    options = [("grpc.lb_policy_name", "round_robin"), ("grpc.enable_http_proxy", 0)]
    states = []
    with (
        grpc.insecure_channel(f"ipv4:{draining.address},{healthy.address}", options) as both,
        grpc.insecure_channel(draining.address, options[1:]) as watching,
    ):
        call = functools.partial(both.unary_unary(f"/{SERVICE}/ListOps"), b"", timeout=120)
        wait_for(lambda: call() and draining.metric("calls_total"), "both replicas to be used")
        watching.subscribe(states.append, try_to_connect=True)
        wait_for(lambda: states[-1:] == [grpc.ChannelConnectivity.READY], "a connection")
        os.kill(worker, signal.SIGSTOP)  # So that the drain lasts.
        draining.process.terminate()
        wait_for(lambda: states[-1] != grpc.ChannelConnectivity.READY, "the GOAWAY")
        watching.unsubscribe(states.append)
        assert all(call() for _ in range(20))
    with BareClient(draining.health_address) as probe:
        assert probe.health("liveness") == SERVING
    os.kill(worker, signal.SIGCONT)
    assert list(running)[-1].last
    assert draining.process.wait(120) == 0


def test_killing_one_replica_and_restarting_the_others_loses_no_call(start_server):
    # Each has an address of its own, on which no outgoing connection can take its port meanwhile.
    flags = "--max-calls 1 --drain-delay 0.1"
    replicas = [start_server(flags, listen=f"127.0.0.{host}:0") for host in (2, 3, 4)]
    job = {**SMALL, "server": ",".join(each.address for each in replicas)}
    expected = by_command(**SMALL)["cost"]["step_seconds"]
    seeds, done = itertools.count(), threading.Event()

    def load(plan):
        steps = []
        while not done.is_set() or not steps:
            result = plan(**job, seed=next(seeds))
            assert result["status"] in FITS
            steps.append(result["cost"]["step_seconds"])
        return steps

    def hold_a_call(server):
        """Pauses the server while a worker has a call, so that the call is caught in flight."""
        for caller in callers:
            if caller.done():
                caller.result()
        if not server.workers():
            return False
        server.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
        if any(map(is_running, server.workers())):
            return True
        server.process.send_signal(signal.SIGCONT)
        return False

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(load, plan) for plan in (by_command, by_python) * 2]
        try:
            for index, old in enumerate(replicas):
                wait_for(lambda old=old: hold_a_call(old), "a call in flight", period=0.002)
                old.process.send_signal(signal.SIGTERM if index else signal.SIGKILL)
                old.process.send_signal(signal.SIGCONT)
                assert old.process.wait(120) == (0 if index else -signal.SIGKILL)
                new = start_server(flags, listen=old.address)
                wait_for(lambda new=new: new.metric("calls_total", code="OK"), "it to be used")
        finally:
            done.set()
        steps = [step for caller in callers for step in caller.result()]
    assert len(steps) == next(seeds)
    assert min(steps) == expected
