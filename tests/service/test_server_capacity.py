"""The real server's bounds: its queue, its memory, its cache, and one search for equal calls."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from bare_client import SERVING, message, pushback_ms
from callers import (
    FITS,
    SMALL,
    RefusedError,
    each_client,
    fits,
    plan_request,
    stream_request,
)
from served import wait_for

EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED


def test_past_the_queue_a_caller_is_told_when_to_retry(start_server, connect, occupy):
    server = start_server("--max-calls 1 --max-queue 2")
    client = connect(server.address)
    client.start("Plan", plan_request(seed=9)).result()
    running = occupy(server)
    queued = [client.start("Plan", plan_request(seed=seed)) for seed in (1, 2)]
    server.wait_for_metric("queued_calls", 2)
    refused = client.start("Plan", plan_request(seed=3))
    assert refused.code() == EXHAUSTED
    assert pushback_ms(refused) > 0
    assert fits(client.start("Plan", plan_request(seed=9)).result().plan)  # From the cache.
    queued.pop().cancel()
    server.wait_for_metric("queued_calls", 1)
    queued.append(client.start("Plan", plan_request(seed=3)))
    server.wait_for_metric("queued_calls", 2)
    assert server.metric("running_calls") == 1
    running.cancel()
    assert all(fits(call.result().plan) for call in queued)
    assert server.metric("workers_total") == 4  # None for the call that left the queue.


@each_client
def test_our_clients_wait_for_a_busy_server(plan, start_server, occupy):
    server = start_server("--max-calls 1 --max-queue 0")
    running, job = occupy(server), {**SMALL, "server": server.address}
    with pytest.raises(RefusedError, match="busy"):
        plan(**job, retries=0)
    server.wait_for_metric("calls_total", 1, code=EXHAUSTED.name)
    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(plan, **job, retries=1)
        try:
            # More often than `retries`, which is for a server that cannot be reached.
            wait_for(lambda: server.metric("calls_total") >= 3 or patient.done(), "two refusals")
        finally:
            running.cancel()
        assert patient.result()["status"] in FITS


@each_client
def test_our_clients_go_from_a_busy_replica_to_a_free_one(plan, start_server, occupy):
    busy, free = start_server("--max-calls 1 --max-queue 0"), start_server()
    _running = occupy(busy)
    replicas = ",".join([busy.address] * 7 + [free.address])
    assert plan(**SMALL, server=replicas, retries=0)["status"] in FITS


@each_client
def test_an_oversized_message_is_refused_once(plan, start_server, write, example):
    server = start_server("--max-message 64KiB")
    model = write({**example("mlp.json"), "name": "n" * 66_000})
    with pytest.raises(RefusedError, match="refused the call"):
        plan(model=model, cluster="8xH100", server=server.address)
    assert server.metric("workers_total") == 0
    assert plan(**SMALL, server=server.address)["status"] in FITS


def test_an_oversized_response_is_refused(start_server, connect):
    call = connect(start_server("--max-message 1KiB").address).start("ListOps", b"")
    assert (call.code(), pushback_ms(call)) == (EXHAUSTED, None)


def test_a_request_too_large_for_its_memory_costs_only_itself(start_server, connect, occupy):
    server = start_server("--max-memory 600MiB --max-calls 2")
    client, neighbour = connect(server.address), occupy(server)
    # Two bytes each on the wire, and a hundred times that once parsed.
    ops = b"\x2a\x00" * 2**22
    call = client.start("Inspect", b"\x0a\x80\x80\x80\x04" + ops)
    assert (call.code(), pushback_ms(call)) == (EXHAUSTED, None)
    assert "memory" in call.details()
    assert client.health() == SERVING
    assert fits(client.start("Plan", plan_request()).result().plan)
    assert neighbour.is_active()


def test_bytes_that_are_no_request_are_bad_input(start_server, connect):
    client = connect(start_server().address)
    for method in ("Plan", "StreamPlan", "Solve"):
        assert client.start(method, b"\x0a\x7fshort").code() == grpc.StatusCode.INVALID_ARGUMENT


def test_an_option_of_a_newer_client_is_not_passed_over(start_server, connect):
    request = plan_request()
    request.search.MergeFromString(b"\xf8\x7f\x01")  # Field 2047.
    call = connect(start_server().address).start("Plan", request)
    assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "upgrade" in call.details()


def test_a_dead_worker_fails_only_its_own_call(start_server, connect, occupy):
    server = start_server("--max-calls 1")
    running = occupy(server)
    queued = connect(server.address).start("Plan", plan_request())
    [worker] = server.workers()
    os.kill(worker, signal.SIGKILL)
    with pytest.raises(grpc.RpcError):
        list(running)
    assert fits(queued.result().plan)


def test_the_cache_keeps_the_latest_results_within_its_bound(start_server, connect):
    def searches_for(*seeds):
        before = server.metric("workers_total")
        for seed in seeds:
            assert fits(client.start("Plan", plan_request(seed=seed)).result().plan)
            assert server.metric("cache_bytes") <= bound
        return server.metric("workers_total") - before

    bound = 40_000
    server = start_server("--max-cache", bound)
    client = connect(server.address)
    assert searches_for(1, 1) == 1
    room = int(bound // server.metric("cache_bytes"))
    assert 3 <= room <= 40
    assert searches_for(*(seed for new in range(2, room + 4) for seed in (new, 1))) == room + 2
    assert searches_for(1, room + 3) == 0
    assert searches_for(2) == 1


def test_without_a_cache_every_call_searches(start_server, connect):
    server = start_server("--max-cache 0")
    client = connect(server.address)
    assert all(fits(client.start("Plan", plan_request()).result().plan) for _ in range(2))
    assert (server.metric("workers_total"), server.metric("cache_bytes")) == (2, 0)


def test_the_order_of_map_entries_does_not_make_another_call(start_server, connect):
    def wrapped(number, payload):
        assert len(payload) < 128
        return bytes([number << 3 | 2, len(payload)]) + payload

    def serialized(attrs):
        """A second copy of a field is merged into the first, so this appends an operator."""
        op = message("Op")(type="mean", inputs=["y"], outputs=["z"]).SerializeToString()
        for name, value in attrs:
            entry = message("Op")()
            entry.attrs[name].number_value = value
            op += entry.SerializeToString()
        graph = wrapped(6, op) + message("Graph")(outputs=["z"]).SerializeToString()
        return plan_request().SerializeToString() + wrapped(1, graph)

    server = start_server()
    client, attrs = connect(server.address), [("axes", 1), ("keepdims", 1)]
    first, second = map(serialized, itertools.permutations(attrs))
    assert first != second
    assert client.start("Plan", first).result() == client.start("Plan", second).result()
    assert server.metric("workers_total") == 1
    client.start("Plan", serialized([("axes", 1), ("keepdims", 0)])).result()
    assert server.metric("workers_total") == 2


def test_1024_ranks_share_one_search_even_if_the_first_leaves(start_server, connect, occupy):
    """There is no cache, so each of them must have joined the first one's call."""
    server = start_server("--max-calls 1 --max-queue 1 --max-cache 0")
    running, clients = occupy(server), [connect(server.address) for _ in range(16)]
    first = clients[0].start("Plan", plan_request())
    server.wait_for_metric("queued_calls", 1)
    payload = plan_request().SerializeToString()
    others = [clients[rank % 16].start("Plan", payload) for rank in range(1022)]
    streaming = clients[0].start("StreamPlan", stream_request())
    server.wait_for_metric("open_calls", 1025)
    first.cancel()
    server.wait_for_metric("calls_total", 1, code="CANCELLED")
    running.cancel()
    result = list(streaming)[-1].result
    assert fits(result.plan)
    assert all(call.result() == result for call in others)  # Its wall_seconds too.
    assert server.metric("workers_total") == 2
    server.wait_for_metric("calls_total", 1023, code="OK", source="shared")
