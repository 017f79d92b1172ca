"""Channels to a server's replicas, and the rules for trying a call again."""

import contextlib
import json
import random
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import grpc

from shardwright._connection import Connection, is_loopback
from shardwright._errors import (
    BadInputError,
    DeadlineExceededError,
    Error,
    InternalError,
    ServerBusyError,
    ServerError,
    ServerUnavailableError,
)

_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 8
_LEAST_PUSHBACK_SECONDS = 0.01
# We never cancel a call ourselves, so CANCELLED is from a server that stopped as the call arrived.
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_CHANNEL_OPTIONS: dict[str, int | str] = {
    "grpc.max_receive_message_length": -1,  # The server's operator sets the limit.
    "grpc.use_local_subchannel_pool": 1,  # A new channel then dials again at once.
    "grpc.service_config_disable_resolution": 1,
    "grpc.keepalive_time_ms": 60_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
}
# A new round_robin channel gives its first call to the address that connects first, which is always
# the nearest. So a call starts at a random address, and its retries take the addresses in turn, on
# a channel that has connected to them during the pause.
_AT_RANDOM = {"pick_first": {"shuffleAddressList": True}}
_IN_TURN: dict[str, Any] = {"round_robin": {}}

Answer = TypeVar("Answer")


def _open(connection: Connection, address: str, policy: dict[str, Any]) -> Any:
    options = dict(_CHANNEL_OPTIONS)
    options["grpc.service_config"] = json.dumps({"loadBalancingConfig": [policy]})
    if is_loopback(address):
        options["grpc.enable_http_proxy"] = 0  # Or a plaintext token would leave the machine.
    target = f"dns:///{address}"  # A host may have the name of one of gRPC's schemes.
    if not connection.tls:
        return grpc.insecure_channel(target, list(options.items()))
    if connection.server_name:
        options["grpc.ssl_target_name_override"] = connection.server_name
    ca, key, certificate = (
        text.encode() if text else None
        for text in (connection.authorities, connection.key, connection.certificate)
    )
    # Left to itself, grpcio trusts its own list, which lacks a company's authorities.
    if ca is None and (system := ssl.get_default_verify_paths().cafile):
        ca = Path(system).read_bytes()
    credentials = grpc.ssl_channel_credentials(ca, key, certificate)
    return grpc.secure_channel(target, credentials, list(options.items()))


class _Target:
    """One HOST:PORT, whose name may have many addresses."""

    def __init__(self, connection: Connection, address: str) -> None:
        self.address = address
        self._connection = connection
        self._in_turn: Any = None
        self._states: list[Any] = []  # Of that channel, the latest last.

    def _is_ready(self) -> bool:
        return self._states[-1:] == [grpc.ChannelConnectivity.READY]

    def channel(self) -> contextlib.AbstractContextManager[Any]:
        """For one attempt."""
        if self._is_ready():
            return contextlib.nullcontext(self._in_turn)
        return contextlib.closing(_open(self._connection, self.address, _AT_RANDOM))

    def prepare_retry(self) -> None:
        if not self._is_ready():
            self.close()
            self._in_turn, self._states = _open(self._connection, self.address, _IN_TURN), []
            self._in_turn.subscribe(self._states.append, try_to_connect=True)

    def close(self) -> None:
        if self._in_turn:
            self._in_turn.close()


def _pushback_seconds(error: Any) -> float | None:
    text = dict(error.trailing_metadata() or ()).get("grpc-retry-pushback-ms", "")
    if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED or not text.isdecimal():
        return None
    return max(int(text) / 1000, _LEAST_PUSHBACK_SECONDS)


def _refusal(error: Any, address: str, timeout: float) -> Error:
    code, details = error.code(), error.details()
    if code == grpc.StatusCode.INVALID_ARGUMENT:
        return BadInputError(details)
    if code == grpc.StatusCode.INTERNAL:
        return InternalError(f"the server at {address} failed: {details}")
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceededError(f"the server at {address} gave no answer in {timeout:g} s")
    return ServerError(f"the server at {address} refused the call ({code.name}): {details}")


def call_any(
    connection: Connection, timeout: float, send: Callable[[Any, float], Answer]
) -> Answer:
    """Calls `send` with a channel and the seconds left, until some replica answers or refuses."""
    deadline = time.monotonic() + timeout
    first = random.randrange(len(connection.replicas))
    order = connection.replicas[first:] + connection.replicas[:first]
    attempts = 0
    with contextlib.ExitStack() as opened:
        targets = [
            opened.enter_context(contextlib.closing(_Target(connection, address)))
            for address in order
        ]
        while True:
            busy, lost = [], []
            for target in targets:
                address = target.address
                try:
                    with target.channel() as channel:
                        return send(channel, deadline - time.monotonic())
                except grpc.RpcError as error:
                    if (seconds := _pushback_seconds(error)) is not None:
                        busy.append((seconds, f"the server at {address}", error.details()))
                    elif error.code() in _LOST:
                        lost.append(f"{address}: {error.details()}")
                    else:
                        raise _refusal(error, address, timeout) from None
            failure: Error
            if busy:
                seconds, server, details = min(busy)
                pause, again = seconds * random.uniform(1, 2), connection.retries > 0
                failure = ServerBusyError(f"{server} is busy: {details}")
            else:
                backoff = _FIRST_BACKOFF_SECONDS * 2 ** min(attempts, 16)
                attempts += 1
                pause = min(backoff, _LONGEST_BACKOFF_SECONDS) * random.uniform(0.5, 1)
                again = attempts <= connection.retries
                failure = ServerUnavailableError(
                    f"the server could not be reached (attempts: {attempts}): {'; '.join(lost)}"
                )
            if not again or time.monotonic() + pause >= deadline:
                raise failure
            for target in targets:
                target.prepare_retry()
            time.sleep(pause)
