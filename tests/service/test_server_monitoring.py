"""What an operator sees of the real server: health, reflection, metrics and the log."""

import re
import threading
from pathlib import Path

import grpc
import pytest
from bare_client import HEALTH_CHECK, NOT_SERVING, SERVICE, SERVING
from callers import plan_request, stream_request
from google.protobuf import descriptor_pb2, empty_pb2, unknown_fields, wrappers_pb2
from served import PATIENCE_SECONDS, wait_for

REFLECTION = "/grpc.reflection.{}.ServerReflection/ServerReflectionInfo"


def fields(serialized, number):
    """The values of one field of a message whose class we lack."""
    found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(serialized))
    return [each.data for each in found if each.field_number == number]


def test_both_ports_answer_health_checks_while_every_core_is_taken(start_server, connect, occupy):
    server = start_server("--max-calls 1 --max-queue 1")
    _running, _queued = occupy(server), connect(server.address).start("Plan", plan_request())
    server.wait_for_metric("queued_calls", 1)
    for client in map(connect, (server.address, server.health_address)):
        assert [client.health(name) for name in ("", SERVICE, "liveness")] == [SERVING] * 3
        with pytest.raises(grpc.RpcError) as unknown:
            client.health("other")
        assert unknown.value.code() == grpc.StatusCode.NOT_FOUND
    assert server.metric("queued_calls") == 1


def test_a_watcher_is_told_when_the_server_stops_being_ready(start_server, connect):
    server = start_server("--drain-delay 1")
    watch = connect(server.address).channel.unary_stream("/grpc.health.v1.Health/Watch")
    known, unknown = (watch(each, timeout=PATIENCE_SECONDS) for each in (b"", b"\x0a\x01x"))
    assert (next(known), next(unknown)) == (SERVING, b"\x08\x03")
    server.process.terminate()
    assert next(known) == NOT_SERVING


@pytest.mark.parametrize("port", ["address", "health_address"])
def test_health_checks_pass_those_that_stall(start_server, connect, port):
    client, never = connect(getattr(start_server(), port)), threading.Event()
    check = client.channel.stream_unary(HEALTH_CHECK)
    stalled = [check.future(iter(never.wait, True)) for _ in range(8)]
    wait_for(lambda: any(each.done() for each in stalled), "one to be dropped")
    assert client.health() == SERVING
    assert {each.code().name for each in stalled if each.done()} == {"UNAVAILABLE"}
    never.set()


@pytest.mark.parametrize("path", [HEALTH_CHECK, REFLECTION.format("v1")])
@pytest.mark.parametrize("port", ["address", "health_address"])
def test_large_messages_with_no_token_stay_in_the_budget(start_server, connect, port, path):
    server = start_server("--max-memory 512MiB")
    status, large = Path(f"/proc/{server.process.pid}/status"), bytes(16 << 20)
    clients = [connect(getattr(server, port)) for _ in range(16)]
    assert clients[0].health() == SERVING

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) << 10

    before = peak()
    calls = [each.channel.unary_unary(path).future(large) for each in clients]
    assert {each.code().name for each in calls} <= {"RESOURCE_EXHAUSTED", "UNAVAILABLE"}
    assert peak() - before < 5 * len(large)
    assert clients[0].health() == SERVING


@pytest.mark.parametrize(("size", "code"), [(4096, "NOT_FOUND"), (4097, "RESOURCE_EXHAUSTED")])
def test_a_health_check_may_have_4_kib(start_server, connect, size, code):
    request = wrappers_pb2.StringValue(value="x" * (size - 3)).SerializeToString()
    check = connect(start_server().address).channel.unary_unary(HEALTH_CHECK)
    assert (len(request), check.future(request).code().name) == (size, code)


def test_watchers_are_limited(start_server, connect):
    channel = connect(start_server("--max-memory 1GiB").address).channel
    watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
    watchers = []
    for _ in range(2048):
        watchers.append(watch(b""))
        assert next(watchers[-1]) == SERVING
    with pytest.raises(grpc.RpcError, match="too many watch"):
        next(watch(b""))


def test_reflection_streams_are_limited(start_server):
    # With so small a window, an answer that is not taken keeps its stream open.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    question = bytes([0x22, len(SERVICE)]) + SERVICE.encode()
    with grpc.insecure_channel(start_server().address, options) as channel:
        ask = channel.stream_stream(REFLECTION.format("v1"))
        streams = []
        for _ in range(64):
            streams.append(ask(iter([question] * 100)))
            assert fields(next(streams[-1]), 4)
        with pytest.raises(grpc.RpcError, match="too many reflection streams"):
            next(ask(iter([question])))


def test_the_health_port_plans_nothing(start_server, connect):
    client = connect(start_server().health_address)
    assert client.start("Plan", plan_request()).code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_lists_the_service_and_gives_its_protos(start_server, connect, version):
    ask = connect(start_server().address).channel.stream_stream(REFLECTION.format(version))
    list_services, file_with_symbol = b"\x3a\x00", bytes([0x22, len(SERVICE)]) + SERVICE.encode()
    questions = [list_services, file_with_symbol, b"\x22\x01x"]
    listing, files, unknown = ask(iter(questions), timeout=PATIENCE_SECONDS)
    assert fields(fields(unknown, 7)[0], 1) == [grpc.StatusCode.NOT_FOUND.value[0]]
    names = {fields(each, 1)[0].decode() for each in fields(fields(listing, 6)[0], 1)}
    assert {SERVICE, "grpc.health.v1.Health"} <= names
    file = descriptor_pb2.FileDescriptorProto.FromString(fields(fields(files, 4)[0], 1)[0])
    assert {"Plan", "StreamPlan"} <= {method.name for method in file.service[0].method}


def test_reflection_gives_the_extension_that_makes_a_field_a_flag(start_server, connect):
    ask = connect(start_server().address).channel.stream_stream(REFLECTION.format("v1"))
    name = b"google.protobuf.FieldOptions"
    sized, number = bytes([len(name)]) + name, b"\xd0\x86\x03"  # 50000.
    extension = b"\x0a" + sized + b"\x10" + number
    questions = [b"\x32" + sized, bytes([0x2A, len(extension)]) + extension]
    numbers, files = ask(iter(questions), timeout=PATIENCE_SECONDS)
    assert fields(fields(numbers, 5)[0], 2) == [number]
    file = descriptor_pb2.FileDescriptorProto.FromString(fields(fields(files, 4)[0], 1)[0])
    assert [each.name for each in file.extension] == ["flag"]


def test_metrics_count_calls_by_method_code_and_source(start_server, connect):
    server = start_server()
    client, bad = connect(server.address), plan_request()
    bad.cluster.device.name = "H1000"
    codes = [client.start("Plan", each).code().name for each in [plan_request()] * 3 + [bad]]
    assert codes == ["OK"] * 3 + ["INVALID_ARGUMENT"]
    client.start("ListOps", b"").result()
    server.wait_for_metric("calls_total", 5)
    server.wait_for_metric("call_seconds_count", 4, method="Plan")
    assert server.metric("calls_total", method="Plan", code="OK", source="worker") == 1
    assert server.metric("calls_total", method="Plan", code="OK", source="cache") == 2
    assert server.metric("calls_total", method="Plan", code="INVALID_ARGUMENT") == 1
    assert server.metric("call_seconds_sum", method="Plan") > 0
    assert server.metric("workers_total") == 3
    assert server.metric("cache_bytes") > 0
    wait_for(
        lambda: 0 < server.metric("held_bytes") <= server.metric("cache_bytes"),
        "only the cache to hold bytes",
    )
    for name in ("running_calls", "queued_calls", "open_calls"):
        server.wait_for_metric(name, 0)
        assert f"# TYPE shardwright_{name} gauge" in server.metrics_text()


@pytest.mark.parametrize(
    ("size", "compression", "code"),
    [
        (1025, None, "RESOURCE_EXHAUSTED"),
        (8 << 20, None, "RESOURCE_EXHAUSTED"),
        (1000, grpc.Compression.Gzip, "UNIMPLEMENTED"),
        (8 << 20, grpc.Compression.Deflate, "UNIMPLEMENTED"),
        (None, None, "INVALID_ARGUMENT"),
    ],
)
def test_a_refused_message_is_counted_with_the_callers_status(
    start_server, size, compression, code
):
    server = start_server("--max-message 1KiB")
    with grpc.insecure_channel(server.address, compression=compression) as channel:
        send = channel.stream_unary(f"/{SERVICE}/Plan").future
        for _ in range(5):
            assert send(iter([bytes(size)] if size else [])).code().name == code
    server.wait_for_metric("calls_total", 5)
    assert server.metric("calls_total", code=code) == 5
    assert re.findall(r"code=(\w+)", server.log.read_text()) == [code] * 5


@pytest.mark.parametrize("code", ["CANCELLED", "DEADLINE_EXCEEDED"])
def test_a_caller_who_leaves_before_its_request_is_not_counted_as_refused(
    start_server, connect, code
):
    server, never = start_server(), threading.Event()
    client = connect(server.address)
    assert client.health() == SERVING
    send = client.channel.stream_unary(f"/{SERVICE}/Plan").future
    call = send(iter(never.wait, True), timeout=PATIENCE_SECONDS if code == "CANCELLED" else 2)
    assert client.health() == SERVING  # It follows the call's headers.
    if code == "CANCELLED":
        call.cancel()
    server.wait_for_metric("calls_total", 1)
    never.set()
    assert call.code().name == code
    assert server.metric("calls_total", code=code) == 1


def test_an_answer_that_is_not_taken_is_not_counted_as_given(start_server):
    server = start_server()
    # With so small a window, the answer waits for a read.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(server.address, options) as channel:
        call = channel.unary_stream(f"/{SERVICE}/ListOps")(b"")
        call.initial_metadata()
        call.cancel()
        server.wait_for_metric("calls_total", 1)
    assert server.metric("calls_total", code="CANCELLED") == 1


def test_a_caller_cannot_make_up_a_series(start_server, connect):
    server = start_server()
    call = connect(server.address).channel.unary_unary(f"/{SERVICE}/Invented").future(b"")
    assert call.code() == grpc.StatusCode.UNIMPLEMENTED
    assert "Invented" not in server.metrics_text()


@pytest.mark.parametrize("flags", ["", "--verbose"])
def test_the_log_has_one_line_a_call_and_no_token_or_graph(start_server, connect, write, flags):
    server = start_server(flags, "--token-file", write("right-s3cret", "tokens"))
    client, good, bad = connect(server.address), stream_request(), plan_request()
    for graph in (good.request.graph, bad.graph):
        graph.name, graph.ops[0].name = "private-model", "private-operator"
    bad.graph.ops[0].inputs[0] = "private-tensor"
    calls = {
        "searched": ("Plan", good.request, "right-s3cret", "OK"),
        "streamed": ("StreamPlan", good, "right-s3cret", "OK"),
        "mistaken": ("Plan", bad, "right-s3cret", "INVALID_ARGUMENT"),
        "stranger": ("Plan", good.request, "wrong-s3cret", "UNAUTHENTICATED"),
    }
    for name, (method, request, token, code) in calls.items():
        headers = [("x-request-id", name), ("authorization", f"Bearer {token}")]
        call = client.start(method, request, metadata=headers)
        if method == "StreamPlan":
            assert list(call)[-1].HasField("result")
        assert call.code().name == code
        assert ("private-tensor" in (call.details() or "")) == (name == "mistaken")
    assert server.stop() == 0
    log = server.log.read_text()
    for name, (method, _, _, code) in calls.items():
        [line] = [line for line in log.splitlines() if name in line]
        assert re.search(rf"\b{method}\b", line)
        assert re.search(rf"\b{code}\b", line)
    assert not re.search("s3cret|private", log)


def test_a_call_without_a_usable_id_is_given_one(start_server, connect):
    server = start_server()
    client, ids = connect(server.address), []
    for given in [None, None, "x" * 2000, 'forged" code=OK']:
        call = client.start("ListOps", b"", metadata=[("x-request-id", given)] if given else [])
        assert call.code() == grpc.StatusCode.OK
        ids.append(dict(call.initial_metadata() + call.trailing_metadata())["x-request-id"])
    assert len(set(ids)) == 4
    wait_for(lambda: all(each in server.log.read_text() for each in ids), "the lines")
    assert not re.search('x{200}|forged" ', server.log.read_text())
