"""From Python keywords to the flags of the command line, which checks their values.

The binary says which flags each verb has, so a new flag is a keyword with no change here.
"""

import difflib
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright._client.binary import Argument, Content, run
from shardwright._errors import BadInputError

Cluster = str | os.PathLike[str] | Mapping[str, Any]


@functools.cache
def _kinds() -> dict[str, dict[str, str]]:
    """By verb and keyword: "switch", "value" or "repeatable"."""
    kinds: dict[str, dict[str, str]] = {}
    for verb, flag, kind in map(str.split, run(["list-flags"]).decode().splitlines()):
        kinds.setdefault(verb, {})[flag.replace("-", "_")] = kind
    return kinds


def check_keywords(
    function: str,
    verb: str,
    given: Mapping[str, Any],
    also: Sequence[str] = (),
    without: Sequence[str] = (),
) -> None:
    """A function takes its verb's flags, but for those of output; and `token`."""
    known = [name for name in (*_kinds()[verb], "token", *also) if name not in without]
    for name in given:
        if name not in known:
            hint = suggestion(name, known) or f"; it takes {', '.join(known)}"
            raise TypeError(f"{function}() has no keyword {name!r}{hint}")


def suggestion(text: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(text, known, n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def sizes(
    batch: Any = None, seq: Any = None, batch_tokens: Any = None
) -> tuple[int | None, int | None]:
    """The batch in samples and the length, from such as 64, "8k" or "4M tokens"."""
    given = {"batch": batch, "seq": seq, "batch_tokens": batch_tokens}
    texts = {name: str(value).strip() for name, value in given.items() if value is not None}
    for name, text in texts.items():
        if not re.search("[1-9]", text) or text.startswith("-"):
            raise BadInputError(f"{name} is {given[name]!r}; give a whole number from 1")
    if batch_tokens is not None or not all(map(str.isdecimal, texts.values())):
        batch, seq = run(["read-sizes", *to_flags("read-sizes", given)]).split()
    return int(batch or 0) or None, int(seq or 0) or None


def counts_tokens(batch: Any) -> bool:
    return "tok" in str(batch).lower()


def choices_text(value: Any) -> str:
    """A layout, `fix` or `settings`, from text, a dict by key, or a list of those."""
    if isinstance(value, Mapping):
        return ",".join(f"{key}={_entry(each)}" for key, each in value.items())
    return ",".join(map(choices_text, value)) if isinstance(value, list | tuple) else str(value)


def to_flags(verb: str, options: Mapping[str, Any]) -> list[Argument]:
    flags: list[Argument] = []
    for name, value in options.items():
        flag, kind = "--" + name.replace("_", "-"), _kinds()[verb][name]
        if value is None:
            continue
        if name == "trust_remote_code" and value not in (True, False):  # "false" would be true.
            raise BadInputError(f"{name} is {value!r}; give True or False")
        if kind == "switch":
            flags += [flag] if value else []
        elif name == "cluster" and isinstance(value, Mapping):
            flags += [flag, Content("the cluster", json.dumps(dict(value)))]
        elif isinstance(value, Content):
            flags += [flag, value]
        else:
            if name in ("layout", "fix", "settings"):
                value = choices_text(value)
            texts = _texts(value)
            for text in texts if kind == "repeatable" else [",".join(texts)]:
                flags += [f"{flag}={text}"] if text else [flag, ""]
    return flags


def is_recipe(dtype: Any) -> bool:
    """Whether it names 8 bits or fewer. The planner says which recipe that is, if any."""
    return re.search(r"(f|fp|float)[48](?!\d)|e4m3|e5m2", str(dtype).lower()) is not None


def _entry(value: Any) -> str:
    """Of a layout's key: a switch is 0 or 1, and a list's parts are joined by '+'."""
    if isinstance(value, list | tuple):
        return "+".join(map(str, value)) or "none"
    return str(int(value) if isinstance(value, bool) else value)


def _texts(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{key}={each}" for key, each in value.items()]
    items = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in items]
