"""Calls a server through grpcio, in the short-lived process that _remote.py starts.

The message classes are built from the binary's own descriptors, so there is no generated code to
disagree with a trainer's protobuf.
"""

import functools
import inspect
import json
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from shardwright import _binary
from shardwright._connection import Connection
from shardwright._errors import Error, ServerError
from shardwright._replicas import call_any

_SERVICE = "/shardwright.v1.PlannerService/"
# By verb: the method, and the field of its response that the verb prints, if not all of it.
_METHODS = {
    "plan": ("Plan", "plan"),
    "evaluate": ("Evaluate", "plan"),
    "frontier": ("Frontier", None),
    "scaling": ("Scaling", None),
    "explain": ("Explain", None),
    "diff": ("Diff", None),
    "report": ("Report", None),
    "inspect": ("Inspect", None),
    "calibrate": ("Calibrate", "cluster"),
    "operator": ("DescribeOperator", "description"),
}
_DEFAULT_TIME_LIMIT_SECONDS = 60
_MOST_SEARCHES = 65  # Of a series.
_PATIENCE_SECONDS = 300  # Beyond the search: for sending, preparing and writing the largest graph.
_LONGEST_SECONDS = 1e7


@functools.cache
def _classes() -> dict[str, Any]:
    files = descriptor_pb2.FileDescriptorSet.FromString(_binary.run(["protoset"])).file
    return dict(message_factory.GetMessages(files, descriptor_pool.DescriptorPool()))


def message(name: str) -> Any:
    """The class of a message of shardwright.v1."""
    return _classes()[f"shardwright.v1.{name}"]


def _to_dict(content: Any) -> dict[str, Any]:
    """As the binary prints it."""
    defaults = "always_print_fields_with_no_presence"
    if defaults not in inspect.signature(json_format.MessageToDict).parameters:
        defaults = "including_default_value_fields"  # Before protobuf 5.26.
    options = {"preserving_proto_field_name": True, defaults: True}
    return dict(json_format.MessageToDict(content, **options))


def _report(kind: str, content: Any) -> None:
    print(json.dumps([kind, content]), flush=True)


def main(verb: str, path: str, settings: dict[str, Any]) -> None:
    """Sends the request in the file `path`. Prints any progress, and then a result or an error."""
    connection = Connection(**settings)
    method, part = _METHODS[verb]
    request = message(f"{method}Request").FromString(Path(path).read_bytes())
    timeout = connection.timeout or _search_seconds(verb, request) + _PATIENCE_SECONDS
    metadata = [("authorization", f"Bearer {connection.token}")] if connection.token else []
    if verb == "plan":
        request = message("StreamPlanRequest")(request=request)
    payload = request.SerializeToString()

    def send(channel: Any, seconds: float) -> Any:
        if verb == "plan":
            stream = channel.unary_stream(_SERVICE + "StreamPlan")
            return _follow(stream(payload, timeout=seconds, metadata=metadata))
        raw = channel.unary_unary(_SERVICE + method)(payload, timeout=seconds, metadata=metadata)
        return message(f"{method}Response").FromString(raw)

    try:
        response = call_any(connection, min(timeout, _LONGEST_SECONDS), send)
        _report("result", _to_dict(getattr(response, part) if part else response))
    except Error as error:
        _report(type(error).__name__, str(error))


def _search_seconds(verb: str, request: Any) -> float:
    if verb in ("frontier", "scaling"):
        return _MOST_SEARCHES * _search_seconds("plan", request.request)
    if verb == "explain":
        return _MOST_SEARCHES * _search_seconds("plan", request)
    if verb == "plan" and request.search.HasField("time_limit_seconds"):
        return max(0.0, float(request.search.time_limit_seconds))
    return _DEFAULT_TIME_LIMIT_SECONDS


def _follow(stream: Any) -> Any:
    updates = message("StreamPlanResponse")
    # An update has one field, so its first byte says which. A best plan is large, and is not read.
    best_plan = updates(best_plan={}).SerializeToString()[:1]
    result = None
    for raw in stream:
        if raw[:1] == best_plan:
            continue
        update = updates.FromString(raw)
        if update.HasField("result"):
            result = update.result
        elif update.HasField("progress"):
            _report("progress", _to_dict(update.progress))
    if result is None:
        raise ServerError("the server ended the call without a plan")
    return result
