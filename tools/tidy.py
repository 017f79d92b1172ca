"""Runs clang-tidy with Bazel's own flags, and remembers by content which files have passed."""

import hashlib
import json
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
# Starts each source in a unit that bazel/part.bzl has joined.
MARKER = re.compile(r'^#line 1 "([^"]+)"', re.MULTILINE)
PASSED = Path(os.environ["SHARDWRIGHT_CACHE"]) / "tidy"
COMMON_HEADERS = "bazel/common_headers.h"
# The flags that say what the code means; the rest are GCC's own.
WITH_VALUE = ("-isystem", "-iquote")
JOINED = ("-D", "-I", "-std=")


def bazel(*arguments: str) -> str:
    command = ["./dev", "bazel", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def compile_flags(joined: bool) -> dict[str, list[str]]:
    """By translation unit, with paths that hold from the root of the checkout."""
    if joined:
        bazel("build", *bazel("query", "kind(_join, //...)").split())
    unity = [] if joined else ["--define=unity=off"]
    external = Path(bazel("info", "output_base").strip()) / "external"
    query = bazel(
        "aquery", *unity, "--output=jsonproto", 'mnemonic("CppCompile", //... - //protos:all)'
    )
    flags = {}
    for action in json.loads(query)["actions"]:
        words = [re.sub("^external/", f"{external}/", word) for word in action["arguments"]]
        prefix = Path(words[0]).parent.parent
        target = "x86_64-conda-linux-gnu"
        own = [
            f"--target={target}",
            f"--gcc-toolchain={prefix}",
            f"--sysroot={prefix / target}/sysroot",
        ]
        for before, word in zip(words, words[1:], strict=False):
            if word in WITH_VALUE or before in WITH_VALUE or word.startswith(JOINED):
                own.append(word)
        flags[words[words.index("-c") + 1]] = [*own, "-w"]
    return flags


@cache
def includes(name: str) -> list[str]:
    """The project's own files that this one includes; for a generated header, its proto."""
    found = [
        re.sub(r"^(.*?)(\.grpc)?\.pb\.h$", r"protos/\1.proto", each)
        for each in INCLUDE.findall(Path(name).read_text())
    ]
    return [each for each in found if Path(each).is_file()]


def sources_of(unit: str) -> list[str]:
    return MARKER.findall(Path(unit).read_text()) if ".unity" in unit else [unit]


def in_sources(report: str, unit: str) -> str:
    """Turns the places in a joined unit into places in its sources."""
    lines = Path(unit).read_text().splitlines() if ".unity" in unit else []
    starts = [(n, found[1]) for n, line in enumerate(lines, 1) if (found := MARKER.match(line))]

    def place(found: re.Match[str]) -> str:
        start, source = max(each for each in starts if each[0] <= int(found[1]))
        return f"{source}:{int(found[1]) - start}"

    return re.sub(rf"\S*{re.escape(Path(unit).name)}:(\d+)", place, report) if starts else report


def closure(name: str) -> list[str]:
    seen = [name]
    for each in seen:
        seen.extend(other for other in includes(each) if other not in seen)
    return seen


def check_one(name: str, flags: list[str]) -> bool:
    inputs = [*closure(name), ".clang-tidy", "tools/envs/lint.yml", "tools/envs/build.yml"]
    inputs += [COMMON_HEADERS] if "-include-pch" in flags else []
    stamp = PASSED / hashlib.sha256(b"\0".join(Path(f).read_bytes() for f in inputs)).hexdigest()
    if stamp.exists():
        return True
    done = subprocess.run(
        ["clang-tidy", "--quiet", "--config-file=.clang-tidy", name, "--", *flags],
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        print(in_sources(done.stdout or done.stderr, name), flush=True)
        return False
    stamp.touch()
    return True


def precompile(flags: list[str], path: Path) -> list[str]:
    """Returns the flags that read the common headers from `path`."""
    command = ["clang", "--no-default-config", "--driver-mode=g++", "-fpch-instantiate-templates"]
    shared = [flag for flag in flags if not flag.startswith("-D") or flag == "-DNDEBUG"]
    subprocess.run([*command, *shared, "-xc++-header", COMMON_HEADERS, "-o", path], check=True)
    return ["-include-pch", str(path)]


def check(names: list[str], quickly: bool) -> bool:
    """Checks the sources among `names`, and each header through a source that includes it.

    quickly: Takes the units that the build joins, and precompiles the common headers. That is
        several times as fast, but does not notice an include that a file lacks.
    """
    flags = {
        unit: own
        for unit, own in compile_flags(joined=quickly).items()
        if ".unity" in unit or not unit.startswith("bazel-")
    }
    sources = [unit for unit in flags if set(names).intersection(sources_of(unit))]
    for header in (name for name in names if name.endswith(".h")):
        if not any(header in closure(source) for source in sources):
            sources.extend([source for source in sorted(flags) if header in closure(source)][:1])
    PASSED.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):
        more = precompile(flags[sources[0]], Path(folder, "pch")) if quickly and sources else []
        return all(list(pool.map(lambda name: check_one(name, flags[name] + more), sources)))
