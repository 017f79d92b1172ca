"""From Python keywords to the flags of the command line, which checks their values."""

import difflib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright._binary import Argument, Content, path_argument
from shardwright._errors import BadInputError

Cluster = str | os.PathLike[str] | Mapping[str, Any]

MODEL = ("batch", "seq", "dim", "dtype", "optimizer", "inference")
CLUSTER = ("cluster", "memory", "reserve", "nic_gbps", "no_overlap", "no_fusion", "runtime")
SEARCH = ("fix", "mesh", "pin", "time_limit", "gap", "threads", "seed", "full_sweep", "framework")
_JOINED = {"mesh": "x", "nodes": ","}
_SWITCHES = ("inference", "no_overlap", "no_fusion", "full_sweep", "baselines")


def check_keywords(function: str, given: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
            raise TypeError(f"{function}() has no keyword {name!r}; {hint}")


def whole_number(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not str(value).strip().isdecimal() or int(value) < 1:
        raise BadInputError(f"{name} is {value!r}; give a whole number from 1")
    return int(value)


def to_flags(options: Mapping[str, Any]) -> list[Argument]:
    flags: list[Argument] = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is None:
            continue
        if name in _SWITCHES:
            flags += [flag] if value else []
        elif name == "cluster" and isinstance(value, Mapping):
            flags += [flag, Content("the cluster", json.dumps(dict(value)))]
        elif name == "cluster" and isinstance(value, os.PathLike):
            flags += [flag, path_argument(value)]
        else:
            for text in _texts(name, value):
                flags += [f"{flag}={text}"] if text else [flag, ""]
    return flags


def _texts(name: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        pairs = [f"{key}={each}" for key, each in value.items()]
        return [",".join(pairs)] if name in ("layout", "fix") else pairs
    if isinstance(value, list | tuple):
        texts = [str(each) for each in value]
        return [_JOINED[name].join(texts)] if name in _JOINED else texts
    if name in ("memory", "reserve") and isinstance(value, float) and value.is_integer():
        return [str(int(value))]
    return [str(value)]
