"""What the service's tests share: their jobs, and our two clients behind one face."""

import functools
import json
import os
import subprocess

import pytest
from bare_client import message, request_of, with_seed
from checkout import ROOT

import shardwright as sw

SMALL = {"model": ROOT / "examples/mlp.json", "cluster": "8xH100"}
# Searches for minutes, and has a plan that fits whenever it is stopped.
LONG = {
    "model": ROOT / "examples/gpt2.json",
    "cluster": "90x8xH100",
    "batch": 5040,
    "seq": 960,
    "gap": 0,
    "full_sweep": True,
    "threads": 1,
    "time_limit": 600,
}
# Streams a plan early, and then searches for many seconds more.
STREAMING = {key: value for key, value in LONG.items() if key != "full_sweep"}
FITS = ("STATUS_OPTIMAL", "STATUS_FEASIBLE")


class RefusedError(Exception):
    """Exit code 4, or a sw.ServerError."""


def flags_of(model, **options):
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return [str(model), *(f if value is True else f"{f}={value}" for f, value in flags.items())]


def by_command(**job):
    command = ["shardwright", "plan", *flags_of(**job), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if done.returncode in (2, 4):
        raise (RefusedError if done.returncode == 4 else sw.BadInputError)(done.stderr)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def by_python(**job):
    try:
        return sw.plan(**job).to_dict()
    except sw.ServerError as error:
        raise RefusedError(str(error)) from error


each_client = pytest.mark.parametrize("plan", [by_command, by_python], ids=["command", "python"])


@functools.cache
def _request(*flags):
    return request_of("plan", *flags)


def plan_request(job=SMALL, seed=0):
    return with_seed(_request(*flags_of(**job)), seed)


def stream_request(job=SMALL, seed=0):
    return message("StreamPlanRequest")(request=plan_request(job, seed))


def fits(plan):
    return plan.Status.Name(plan.status) in FITS


def replace(path, content):
    """Atomically, as a rotation must."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    os.replace(partial, path)
