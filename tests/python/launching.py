"""Exports launches, and runs their scripts and jobs with mocks in place of the starters."""

import dataclasses
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from checkout import ROOT, words_of

LAUNCHERS = ("torchrun", "slurm", "kubeflow")
_RECORD = """#!/bin/bash
printf '%s\\0' "${0##*/}" "$@" >"$RECORD/argv"
env -0 >"$RECORD/env"
"""
_MOCKS = {
    "torchrun": _RECORD,
    "accelerate": _RECORD,
    "srun": '#!/bin/bash\nwhile [[ $1 == -* ]]; do shift; done\nSLURM_NODEID=$NODE exec "$@"\n',
    "scontrol": "#!/bin/bash\nprintf 'first\\nsecond\\n'\n",
}


def shardwright(*words, code=0):
    done = subprocess.run(
        ["shardwright", *map(str, words)], cwd=ROOT, text=True, capture_output=True, timeout=600
    )
    assert done.returncode == code, done.stderr
    return done


def saved_plan(folder, verb, model, *flags):
    """The path of what `plan` or `evaluate` saves. `model` is a config or a path."""
    own = Path(tempfile.mkdtemp(dir=folder))
    if isinstance(model, dict):
        (own / "config.json").write_text(json.dumps(model))
        model = own / "config.json"
    shardwright(verb, model, *words_of(flags), "-o", own / "plan.json")
    return own / "plan.json"


def evaluated(folder, model, cluster, layout, *flags):
    return saved_plan(folder, "evaluate", model, "--cluster", cluster, "--layout", layout, *flags)


def export(plan, format, *flags):
    """The text. Each of `flags` is one word."""
    return shardwright("export", plan, "--format", format, *flags).stdout


@dataclasses.dataclass
class Started:
    """How a node's ranks were started."""

    starter: str
    argv: list[str]
    env: dict[str, str]

    @property
    def files(self):
        """The launch's own files, by name."""
        folder = self.env.get("LAUNCH_FILES")
        return {each.name: each for each in Path(folder).iterdir()} if folder else {}

    @property
    def command(self):
        """What torchrun has each rank run."""
        return self.argv[self.argv.index("--master-port") + 2 :]

    def value(self, flag):
        return self.argv[self.argv.index(flag) + 1]


def as_kubernetes_expands(text, variables):
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda x: variables.get(x[1], x[0]) if x[1] is not None else "$",
        text,
    )


def start(text, launcher, folder, node=0, extra=()):
    """Runs a launch as that node of it would, in a new folder within `folder`."""
    own = Path(tempfile.mkdtemp(dir=folder))
    for name, script in _MOCKS.items():
        (own / name).write_text(script)
        (own / name).chmod(0o755)
    env = {"PATH": f"{own}:{os.environ['PATH']}", "RECORD": str(own), "TMPDIR": str(own)}
    (own / "script").write_text(text)
    command = ["bash", own / "script", *extra]
    if launcher == "kubeflow":
        import yaml

        trainer = yaml.safe_load(text)["spec"]["trainer"]
        env |= {"PET_NODE_RANK": str(node), "PET_MASTER_ADDR": "first", "PET_MASTER_PORT": "29500"}
        for each in trainer.get("env", []):
            env[each["name"]] = as_kubernetes_expands(each["value"], env)
        command = [as_kubernetes_expands(word, env) for word in trainer["command"]]
    elif launcher == "slurm":
        env |= {"SLURM_JOB_NODELIST": "first,second", "NODE": str(node)}
    else:
        env |= {"NODE_RANK": str(node), "MASTER_ADDR": "first"}
    done = subprocess.run(command, cwd=own, env=env, text=True, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    starter, *argv = (own / "argv").read_bytes().decode().split("\0")[:-1]
    variables = (own / "env").read_bytes().decode().split("\0")[:-1]
    return Started(starter, argv, dict(each.split("=", 1) for each in variables))
