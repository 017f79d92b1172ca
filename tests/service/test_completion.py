"""The scripts of `completion`, in the real shells. Bash and zsh are typed at, as by a user."""

import contextlib
import os
import pty
import re
import select
import shutil
import subprocess

import pytest

# What is typed after `shardwright`, and the line once Tab has been pressed.
LINES = {
    "eval": "evaluate",
    "--vers": "--version",
    "help calib": "help calibrate",
    "completion z": "completion zsh",
    "plan mod": "plan model.json",
    "plan model.json --clu": "plan model.json --cluster",
    "plan --verbose --time-l": "plan --verbose --time-limit",
    "serve --max-q": "serve --max-queue",
    "ops --clu": "ops --clu",
    "plan --batch mod": "plan --batch mod",
    "plan --cluster 4x8xMI": "plan --cluster 4x8xMI300X",
    "plan --cluster=8xH100+8xH2": "plan --cluster=8xH100+8xH200",
    "plan --cluster loc": "plan --cluster local",
    "plan --cluster rac": "plan --cluster racks.json",
    "plan --optimizer mu": "plan --optimizer muon",
    "plan --dtype=nv": "plan --dtype=nvfp4",
    "plan -o mod": "plan -o model.json",
    "export --format deep": "export --format deepspeed",
    "export --launcher k": "export --launcher kubeflow",
    "batch --out r": "batch --out results/",
    "plan --fix tp=2,sched": "plan --fix tp=2,schedule",
    "plan --fix tp=2 --fix schedule=d": "plan --fix tp=2 --fix schedule=dualpipev",
    "diff --layout=tp=2,offload=optimizer+a": "diff --layout=tp=2,offload=optimizer+activations",
    "plan --settings c": "plan --settings c",
    "plan --settings com": "plan --settings compile",
    "plan --settings ze": "plan --settings ze",
}
SHELLS = {
    "bash": (["--norc", "-i"], ""),
    "zsh": (["-f", "-i"], "autoload -U compinit; compinit -u -D; bindkey -e; unsetopt auto_list; "),
}


@pytest.fixture
def folder(cli, shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "results").mkdir()
    (tmp_path / "model.json").touch()
    (tmp_path / "racks.json").touch()
    (tmp_path / "_script").write_text(cli.run("completion", shell).stdout)
    return tmp_path


def environment(folder):
    return {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "dumb"}


def bare(line):
    """Shells differ in the separator that they add."""
    return line.rstrip(" =,/")


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_the_line(shell, folder):
    flags, setup = SHELLS[shell]
    ours, theirs = pty.openpty()
    # The function takes the program's place, and notes each line that is entered.
    first = f'{setup}source ./_script; shardwright() {{ echo "$*" >>_lines; }}; '
    keys = [first, *(f"shardwright {typed}\t" for typed in LINES), "exit"]
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    options = {"cwd": folder, "env": environment(folder), "start_new_session": True}
    with subprocess.Popen([shell, *flags], **streams, **options) as process:
        os.close(theirs)
        try:
            os.write(ours, "\n".join([*keys, ""]).encode())
            with contextlib.suppress(OSError):
                while select.select([ours], [], [], 120)[0] and os.read(ours, 4096):
                    pass
        finally:
            process.kill()
            os.close(ours)
    entered = (folder / "_lines").read_text().splitlines()
    assert list(map(bare, entered)) == list(map(bare, LINES.values()))


@pytest.mark.parametrize("shell", ["fish"])
def test_fish_offers_the_same(shell, folder):
    asked = "".join(f"complete -C 'shardwright {typed}'; echo END; " for typed in LINES)
    command = [shell, "--no-config", "-c", f"source _script; {asked}"]
    done = subprocess.run(
        command, cwd=folder, env=environment(folder), capture_output=True, text=True
    )
    assert done.stderr == ""
    for (typed, line), offers in zip(LINES.items(), done.stdout.split("END\n"), strict=False):
        word = typed.split()[-1]
        # Fish also offers what matches loosely.
        words = [x.split("\t")[0] for x in offers.splitlines() if x.startswith(word)]
        assert bare(os.path.commonprefix(words) or word) == bare(line.split()[-1]), typed


def test_the_values_that_are_offered_are_those_that_the_errors_list(cli):
    script = cli.run("completion bash").stdout
    commands = {
        "plan": "plan examples/mlp.json --cluster 8xH100",
        "export": "export tests/releases/0.1.0/plan.json",
    }
    cases = re.findall(r"(plan|export):(--[\w-]+)\) _shardwright_words '' (.*) ;;", script)
    assert len(cases) >= 10
    for verb, flag, offered in cases:
        needed = "--format megatron" if flag == "--launcher" else ""
        error = cli.error(commands[verb], needed, flag, "xyzzy")
        listed = set(re.findall(r"\w[\w-]*", error.split("; use ")[1]))
        assert listed - {"one", "of", "or", "the", "recipe"} == set(offered.split()), flag
