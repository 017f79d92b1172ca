"""Calls a server through grpcio, in the short-lived process that _remote.py starts.

The message classes are built from the binary's own descriptors, so there is no generated code to
disagree with a trainer's protobuf.
"""

import functools
import json
import random
import time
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
def _classes() -> dict[str, Any]:
    files = descriptor_pb2.FileDescriptorSet.FromString(_binary.run(["protoset"])).file
    return dict(message_factory.GetMessages(files, descriptor_pool.DescriptorPool()))


def _message(name: str) -> Any:
    return _classes()[f"shardwright.v1.{name}"]


def _to_dict(message: Any) -> dict[str, Any]:
    return dict(json_format.MessageToDict(message, preserving_proto_field_name=True))


def _report(kind: str, content: Any) -> None:
    print(json.dumps([kind, content]), flush=True)


def main(verb: str, path: str, server: str, timeout: float | None, retries: int) -> None:
    """Sends the request in the file `path`. Prints any progress, and then a plan or an error."""
    request = _message(f"{verb.title()}Request").FromString(Path(path).read_bytes())
    try:
        _report("plan", _to_dict(_call(verb, request, server, timeout, retries).plan))
    except Error as error:
        _report(type(error).__name__, str(error))


def _call(verb: str, request: Any, server: str, timeout: float | None, retries: int) -> Any:
    if timeout is None:
        limited = verb == "plan" and request.search.HasField("time_limit_seconds")
        search = request.search.time_limit_seconds if limited else _DEFAULT_TIME_LIMIT_SECONDS
        timeout = search + _PATIENCE_SECONDS
    deadline = time.monotonic() + min(timeout, _LONGEST_SECONDS)
    attempt = 0
    while True:
        try:
            with grpc.insecure_channel(server, _CHANNEL_OPTIONS) as channel:
                return _send(channel, verb, request, deadline - time.monotonic())
        except grpc.RpcError as error:
            code, details = error.code(), error.details()
        backoff = min(_FIRST_BACKOFF_SECONDS * 2**attempt, _LONGEST_BACKOFF_SECONDS)
        pause = backoff * random.uniform(0.5, 1)
        attempt += 1
        lost = code == grpc.StatusCode.UNAVAILABLE
        if not lost or attempt > retries or time.monotonic() + pause >= deadline:
            raise _failure(code, details, server, attempt, timeout)
        time.sleep(pause)


def _send(channel: Any, verb: str, request: Any, seconds: float) -> Any:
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
        elif update.HasField("progress"):
            _report("progress", _to_dict(update.progress))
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
