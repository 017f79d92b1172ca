"""Has a server do the work.

gRPC's state does not survive a fork, and trainers fork their data loaders. So grpcio is never
loaded into the caller's process: each call runs it in a process of its own.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from shardwright import _binary, _errors
from shardwright._results import OnProgress, Progress

_CLIENT = """
import json, sys
sys.path[:], arguments = json.loads(sys.argv[1])
from shardwright._grpc_client import main
main(*arguments)
"""


def call(
    verb: str,
    arguments: Sequence[_binary.Argument],
    server: str,
    timeout: float | None,
    retries: int,
    progress: OnProgress | None,
) -> str:
    """Does `plan` or `evaluate` with these flags, and returns the plan's JSON."""
    host, _, port = str(server).rpartition(":")
    if not host or not port.isdecimal() or int(port) >= 1 << 16:
        raise _errors.BadInputError(f"server is {server!r}; write HOST:PORT, as in 127.0.0.1:50051")
    if retries < 0 or not (timeout is None or timeout > 0):
        raise _errors.BadInputError("timeout must be positive, and retries must not be negative")
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        request, log = Path(folder, "request"), Path(folder, "log")
        _binary.run([verb, *arguments, f"--request={request}"])
        paths = [str(path) for path in sys.path]
        job = json.dumps([paths, [verb, str(request), server, timeout, retries]])
        command = [sys.executable, "-I", "-c", _CLIENT, job]
        with (
            log.open("wb") as errors,
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
            ) as client,
        ):
            try:
                for line in client.stdout or ():
                    kind, content = json.loads(line)
                    if kind == "plan":
                        return json.dumps(content)
                    if kind != "progress":
                        raise getattr(_errors, kind)(content)
                    if progress:
                        progress(Progress._from_dict(content))
            finally:
                client.kill()
        failure = log.read_text(errors="replace").strip() or f"status {client.returncode}"
        raise _errors.InternalError(
            f"the client, which needs grpcio and protobuf, failed: {failure}"
        )
