"""Calls a server with grpcio alone: no retries and no checks. The service's tests use this too."""

import functools
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from measure import ROOT
from served import PATIENCE_SECONDS

SERVICE = "shardwright.v1.PlannerService"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"  # A HealthCheckResponse, serialized.


@functools.cache
def _classes() -> dict[str, Any]:
    protoset = subprocess.check_output(["shardwright", "protoset"])
    files = descriptor_pb2.FileDescriptorSet.FromString(protoset).file
    return dict(message_factory.GetMessages(files, descriptor_pool.DescriptorPool()))


def message(name: str) -> Any:
    """The class of a message of shardwright.v1, from the binary's own descriptors."""
    return _classes()[f"shardwright.v1.{name}"]


def request_of(verb: str, *flags: object) -> Any:
    """What the command line would send. Paths are relative to the checkout."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "request")
        command = ["shardwright", verb, *map(str, flags), "--request", str(path)]
        subprocess.run(command, cwd=ROOT, check=True)
        return message(f"{verb.title()}Request").FromString(path.read_bytes())


def with_seed(request: Any, seed: int) -> Any:
    """The same work, as a call that the server takes for another."""
    copy = type(request)()
    copy.CopyFrom(request)
    copy.search.seed = seed
    return copy


def pushback_ms(error: Any) -> int | None:
    text = dict(error.trailing_metadata() or ()).get("grpc-retry-pushback-ms")
    return None if text is None else int(text)


class BareClient:
    """One connection of its own."""

    def __init__(self, address: str, credentials: Any = None) -> None:
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.enable_http_proxy", 0),
        ]
        self.channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )

    def __enter__(self) -> "BareClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()

    def start(
        self,
        method: str,
        request: Any,
        timeout: float = PATIENCE_SECONDS,
        metadata: Sequence[tuple[str, str]] = (),
    ) -> Any:
        """Returns a future, or for a streaming method an iterator. `request` may be bytes."""
        payload = request if isinstance(request, bytes) else request.SerializeToString()
        path, parse = f"/{SERVICE}/{method}", message(f"{method}Response").FromString
        if method in ("StreamPlan", "Solve"):
            send = self.channel.unary_stream(path, response_deserializer=parse)
        else:
            send = self.channel.unary_unary(path, response_deserializer=parse).future
        return send(payload, timeout=timeout, metadata=metadata)

    def health(self, service: str = "") -> bytes:
        request = bytes([0x0A, len(service)]) + service.encode()
        return bytes(self.channel.unary_unary(HEALTH_CHECK)(request, timeout=PATIENCE_SECONDS))
