"""Writes job files, and runs `batch` on them."""

import contextlib
import json
import shutil
import subprocess
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
# Never run to its end.
ENDLESS = {
    "name": "endless",
    "model": str(EXAMPLES / "llama-3-70b.json"),
    "cluster": "16x8xH100",
    "batch": 512,
    "seq": 4096,
    "gap": 0,
    "time_limit": 600,
}


def job(name, **keys):
    return {"name": name, "model": "mlp.json", "cluster": "2xH100", **keys}


class Batch:
    def __init__(self, cli, folder):
        self.cli, self.folder = cli, folder
        self.file, self.out = folder / "jobs.jsonl", folder / "out"
        shutil.copy(EXAMPLES / "mlp.json", folder)

    def write(self, *jobs):
        lines = [each if isinstance(each, str) else json.dumps(each) for each in jobs]
        self.file.write_text("\n".join(lines) + "\n")

    def run(self, *flags, **options):
        return self.cli.run("batch", self.file, "--out", self.out, *flags, **options)

    def jobs(self, *flags, **options):
        return json.loads(self.run("--json", *flags, **options).stdout)["jobs"]

    def states(self, *flags, **options):
        return states(self.jobs(*flags, **options))

    def command(self, *flags):
        return ["shardwright", "batch", self.file, "--out", self.out, "--json", *flags]

    @contextlib.contextmanager
    def start(self, *flags):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(self.command(*flags), text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def plan(self, name):
        plan = json.loads((self.out / f"{name}.plan.json").read_text())
        del plan["search"]["wall_seconds"]
        return plan

    def files(self):
        return sorted(path.name for path in self.out.iterdir() if path.name != ".batch")


def states(jobs):
    return " ".join(each["state"].removeprefix("STATE_").lower() for each in jobs)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def another_program(folder):
    other = Path(shutil.copy(shutil.which("shardwright"), folder))
    other.chmod(0o755)
    with other.open("ab") as file:
        file.write(b"\0")
    return other
