"""Runs the linters or the formatters: lint.py check [--recent] | lint.py format."""

import os
import subprocess
import sys
from pathlib import Path

import tidy

# Buildifier wants these loaded from rules_cc, which would be a download.
NATIVE_RULES = ",".join(
    f"-native-{rule}" for rule in ("cc-binary", "cc-library", "cc-test", "cc-toolchain")
)


def git(*arguments: str) -> list[str]:
    done = subprocess.run(["git", *arguments], check=True, capture_output=True, text=True)
    return [name for name in done.stdout.split("\0") if Path(name.strip()).is_file()]


def files(*patterns: str) -> list[str]:
    return git("ls-files", "-z", "--cached", "--others", "--exclude-standard", *patterns)


def recently_changed() -> set[str]:
    committed = git("log", "-z", "--since=1 day ago", "--name-only", "--format=")
    pending = git("diff", "-z", "--name-only", "HEAD")
    untracked = git("ls-files", "-z", "--others", "--exclude-standard")
    return {name.strip() for name in committed + pending + untracked}


def main() -> int:
    cpp = files("*.cc", "*.h")
    bazel = files("*BUILD", "*.bzl", "WORKSPACE")
    typed = [name for name in files("*.py") if not name.startswith("tests/")]
    if sys.argv[1] == "format":
        commands = [
            ["clang-format", "-i", *cpp],
            ["buildifier", *bazel],
            ["buf", "format", "--write", "protos"],
            ["ruff", "check", "--quiet", "--fix-only"],
            ["ruff", "format", "--quiet"],
        ]
    else:
        python = os.environ["SHARDWRIGHT_PYTHON"]  # The one that has PyTorch, for its types.
        commands = [
            ["clang-format", "--dry-run", "--Werror", *cpp],
            ["buildifier", "--mode=check", "--lint=warn", f"--warnings={NATIVE_RULES}", *bazel],
            ["buf", "format", "--diff", "--exit-code", "protos"],
            ["buf", "lint", "protos"],
            *(["buf", "breaking", "protos", "--against", old] for old in files("tests/*.binpb")),
            ["ruff", "check", "--quiet"],
            ["ruff", "format", "--quiet", "--check"],
            ["mypy", "--no-error-summary", f"--python-executable={python}", *typed],
        ]
    failed = [" ".join(c[:2]) for c in commands if subprocess.run(c).returncode != 0]
    if sys.argv[1] == "check":
        recent = "--recent" in sys.argv
        changed = recently_changed() if recent else set(cpp)
        if not tidy.check([name for name in cpp if name in changed], quickly=recent):
            failed.append("clang-tidy")
    if failed:
        print("failed:", ", ".join(failed), file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
