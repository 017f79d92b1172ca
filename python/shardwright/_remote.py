"""Calls a server through grpcio.

The message classes are built from the binary's own descriptors, so there is no generated code to
disagree with a trainer's protobuf. Each call has a channel of its own, closed before it returns,
because gRPC's state does not survive a fork.
"""

import functools
import json
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from shardwright import _binary
from shardwright._errors import (
    BadInputError,
    DeadlineExceededError,
    Error,
    InternalError,
    ServerError,
    ServerUnavailableError,
)
from shardwright._results import OnProgress, Progress

_SERVICE = "/shardwright.v1.PlannerService/"
_DEFAULT_TIME_LIMIT_SECONDS = 60
_PATIENCE_SECONDS = 300  # Beyond the search: for sending, preparing and writing the largest graph.
_LONGEST_SECONDS = 1e7
_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 8
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # The server's operator sets the limit.
    ("grpc.use_local_subchannel_pool", 1),  # A retry then dials again at once.
]


@functools.cache
def _pool() -> Any:
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(_binary.run(["protoset"])).file:
        pool.Add(file)
    return pool


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"shardwright.v1.{name}"))


def _to_dict(message: Any) -> dict[str, Any]:
    return dict(json_format.MessageToDict(message, preserving_proto_field_name=True))


def call(
    verb: str,
    arguments: Sequence[_binary.Argument],
    server: str,
    timeout: float | None,
    retries: int,
    progress: OnProgress | None,
) -> str:
    """Has the server do `plan` or `evaluate` with these flags, and returns the plan's JSON."""
    host, _, port = server.rpartition(":")
    if not host or not port.isdecimal() or int(port) >= 1 << 16:
        raise BadInputError(f"server is {server!r}; write HOST:PORT, such as 127.0.0.1:50051")
    if retries < 0 or not (timeout is None or timeout > 0):
        raise BadInputError("timeout must be positive, and retries must not be negative")
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        path = Path(folder, "request")
        _binary.run([verb, *arguments, f"--request={path}"])
        request = _message(f"{verb.title()}Request").FromString(path.read_bytes())
    if timeout is None:
        limited = verb == "plan" and request.search.HasField("time_limit_seconds")
        search = request.search.time_limit_seconds if limited else _DEFAULT_TIME_LIMIT_SECONDS
        timeout = search + _PATIENCE_SECONDS
    deadline = time.monotonic() + min(timeout, _LONGEST_SECONDS)
    attempt = 0
    while True:
        try:
            with grpc.insecure_channel(server, _CHANNEL_OPTIONS) as channel:
                response = _send(channel, verb, request, deadline - time.monotonic(), progress)
            return json.dumps(_to_dict(response.plan))
        except grpc.RpcError as error:
            code, details = error.code(), error.details()
        backoff = min(_FIRST_BACKOFF_SECONDS * 2**attempt, _LONGEST_BACKOFF_SECONDS)
        pause = backoff * random.SystemRandom().uniform(0.5, 1)
        attempt += 1
        lost = code == grpc.StatusCode.UNAVAILABLE
        if not lost or attempt > retries or time.monotonic() + pause >= deadline:
            raise _failure(code, details, server, attempt, timeout)
        time.sleep(pause)


def _send(
    channel: Any, verb: str, request: Any, seconds: float, progress: OnProgress | None
) -> Any:
    if verb == "evaluate":
        method = channel.unary_unary(_SERVICE + "Evaluate")
        return _message("EvaluateResponse").FromString(
            method(request.SerializeToString(), timeout=seconds)
        )
    wrapped = _message("StreamPlanRequest")(request=request).SerializeToString()
    result = None
    for raw in channel.unary_stream(_SERVICE + "StreamPlan")(wrapped, timeout=seconds):
        update = _message("StreamPlanResponse").FromString(raw)
        if update.HasField("result"):
            result = update.result
        elif progress and update.HasField("progress"):
            progress(Progress._from_dict(_to_dict(update.progress)))
    if result is None:
        raise ServerError("the server ended the call without a plan")
    return result


def _failure(code: Any, details: str, server: str, attempts: int, timeout: float) -> Error:
    if code == grpc.StatusCode.INVALID_ARGUMENT:
        return BadInputError(details)
    if code == grpc.StatusCode.INTERNAL:
        return InternalError(f"the server at {server} failed: {details}")
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceededError(f"the server at {server} gave no answer in {timeout:g} s")
    if code == grpc.StatusCode.UNAVAILABLE:
        return ServerUnavailableError(
            f"the server at {server} could not be reached (attempts: {attempts}): {details}"
        )
    return ServerError(f"the server at {server} refused the call ({code.name}): {details}")
