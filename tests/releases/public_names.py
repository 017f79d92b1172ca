"""Lists the verbs, flags and Python names. Run it to print a new release's names.json."""

import inspect
import json
import re
import subprocess
import sys

import pytest

import shardwright as sw
from shardwright import probe


def help_of(*verb):
    return subprocess.check_output(["shardwright", *verb, "--help"], text=True)


def keywords_of(function):
    """Those that its `**options` take, which its refusal of another one lists."""
    parameters = inspect.signature(function).parameters.values()
    needed = {p.name: None for p in parameters if p.default is p.empty and "VAR" not in p.kind.name}
    with pytest.raises(TypeError, match="it takes") as refusal:
        function(**needed, zzzz=None)
    return str(refusal.value).split("it takes ")[1].split(", ")


def python_names(name, value):
    yield name
    if inspect.isclass(value):
        for member in sorted({*vars(value), *getattr(value, "__dataclass_fields__", ())}):
            if not member.startswith("_"):
                yield from python_names(f"{name}.{member}", getattr(value, member, None))
    elif callable(value):
        for index, each in enumerate(inspect.signature(value).parameters.values()):
            positional = each.kind == each.POSITIONAL_OR_KEYWORD
            yield f"{name}({index}: {each.name})" if positional else f"{name}({each.name})"
            if each.kind == each.VAR_KEYWORD:
                yield from (f"{name}({keyword})" for keyword in keywords_of(value))


def public_names():
    for verb in re.findall(r"^  ([a-z]+) {2,}", help_of().split("SUBCOMMANDS:")[1], re.M):
        yield verb
        for flags in re.findall(r"^ {2,10}((?:-\w, +)?--[\w-]+)", help_of(verb), re.M):
            yield from (f"{verb} {flag}" for flag in re.findall(r"-[\w-]+", flags))
    for name in sw.__all__:
        yield from python_names(f"sw.{name}", getattr(sw, name))
    yield from python_names("sw.probe.measure", probe.measure)
    usage = subprocess.check_output([sys.executable, "-m", "shardwright.probe", "-h"], text=True)
    yield from (
        f"probe {flag}" for flag in re.findall(r"(?<= )--?[a-z]+\b", usage.split("options:")[1])
    )


if __name__ == "__main__":
    print(json.dumps(sorted(set(public_names())), indent=0))
