"""Runs the `shardwright` binary, and turns its exit codes into exceptions."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardwright._errors import (
    BadInputError,
    DeadlineExceededError,
    InternalError,
    ServerBusyError,
    ServerError,
    ServerUnavailableError,
)
from shardwright._results import OnProgress, Progress

_BAD_INPUT, _NO_FIT, _SERVER = 2, 3, 4
_SERVER_ERRORS = {
    "could not be reached": ServerUnavailableError,
    "is busy": ServerBusyError,
    "gave no answer": DeadlineExceededError,
}


def find_binary() -> Path:
    package = Path(__file__).resolve().parents[1]
    in_checkout = package.parent.parent / "bazel-bin/service/shardwright"
    for path in (package / "_bundle/bin/shardwright", in_checkout):
        if path.is_file():
            return path
    raise InternalError(
        "the package lacks its binary: install the wheel, or in a checkout use ./dev python"
    )


def environment() -> dict[str, str]:
    """The binary's. It captures a model that is not built in with this Python, by default."""
    return {"SHARDWRIGHT_PYTHON": sys.executable or "", **os.environ}


class Content:
    """An argument that is passed as a file. Messages call that file `label`."""

    def __init__(self, label: str, text: str) -> None:
        self.label = label
        self.text = text


class Secret(Content):
    """Passed through a pipe: anyone can read a command line, and a file may outlast the call."""


Argument = str | Content


def run(
    arguments: Sequence[Argument], progress: OnProgress | None = None, warn: bool = False
) -> bytes:
    """Returns the standard output. That nothing fits is left for the caller to read there.

    warn: Raise the binary's warnings as Python's, since the output does not hold them.
    """
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        words, labels, secret = [], {}, ""
        for index, argument in enumerate(arguments):
            if isinstance(argument, Secret):
                labels["/dev/stdin"], secret = argument.label, argument.text
                argument = "/dev/stdin"
            elif isinstance(argument, Content):
                path = Path(folder, f"{index}.json")
                path.write_text(argument.text, encoding="utf-8")
                labels[str(path)] = argument.label
                argument = str(path)
            if "\0" in argument:
                raise BadInputError(f"{argument!r} holds a null character")
            words.append(argument)
        return _run(words, labels, secret, progress, warn)


def result_of(verb: str, arguments: Sequence[Argument], progress: OnProgress | None = None) -> str:
    """What the verb prints with these arguments and --json."""
    flags = ["--json", "--progress"] if progress else ["--json"]
    return run([verb, *flags, *arguments], progress).decode()


def _run(
    words: list[str],
    labels: Mapping[str, str],
    secret: str,
    progress: OnProgress | None,
    warn: bool,
) -> bytes:
    messages = []
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(
            [find_binary(), *words],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.PIPE,
            env=environment(),
        ) as process:
            try:
                assert process.stdin
                with contextlib.suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(secret.encode())
                for raw in process.stderr or ():
                    line = raw.decode(errors="replace")
                    if progress and line.startswith("{"):
                        progress(Progress._from_dict(json.loads(line)))
                    elif not line.startswith("warning: "):
                        messages.append(line)
                    elif warn:
                        warnings.warn(line.removeprefix("warning: ").strip(), stacklevel=5)
            except BaseException:
                process.kill()
                raise
        output.seek(0)
        if process.returncode in (0, _NO_FIT):
            return output.read()
    message = "".join(messages).strip().removeprefix("error: ")
    for path, label in labels.items():
        message = message.replace(path, label)
    if process.returncode == _BAD_INPUT:
        raise BadInputError(message)
    if process.returncode == _SERVER:
        for words_after_address, error in _SERVER_ERRORS.items():
            if re.match(rf"the server at \S+ {words_after_address}", message):
                raise error(message)
        raise ServerError(message)
    raise InternalError(message or f"the binary ended with the status {process.returncode}")


def path_argument(path: str | os.PathLike[str]) -> str:
    """A path that cannot be taken for a flag."""
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Leaves the old file or the whole new one, even if every rank writes at once."""
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)
