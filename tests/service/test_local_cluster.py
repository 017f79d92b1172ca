"""`--cluster local`, against a mock nvidia-smi and the variables of launchers."""

import json
import os

import pytest
from checkout import ROOT

H100 = "NVIDIA H100 80GB HBM3, 81559"
JOB = "examples/mlp.json --cluster local --batch 64"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives this process those GPUs and those variables."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "MV2_", "CUDA_")) or name.endswith("WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def set_up(gpus, variables=""):
        lines = "\n".join(gpus) or "NVIDIA-SMI has failed because it couldn't communicate"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncat <<END\n{lines}\nEND\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        for each in variables.split():
            monkeypatch.setenv(*each.split("="))

    return set_up


@pytest.mark.parametrize(
    ("gpus", "variables", "expected"),
    [
        ([H100] * 8, "", "8xH100"),
        (["NVIDIA A100-SXM4-80GB, 81920"] * 2, "", "2xA100-80GB"),
        (["NVIDIA A100-SXM4-40GB, 40960"], "", "1xA100-40GB"),
        (["Tesla T4, 15360", H100, H100], "CUDA_VISIBLE_DEVICES=1,2,-1,0", "2xH100"),
        ([H100] * 8, "CUDA_VISIBLE_DEVICES=GPU-1f,GPU-2e", "2xH100"),
        ([H100] * 8, "WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", "2x4xH100"),
        ([H100] * 8, "WORLD_SIZE=16", "2x8xH100"),
        ([H100] * 8, "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2", "2xH100"),
        ([H100] * 4, "SLURM_JOB_NUM_NODES=2 SLURM_NTASKS=2", "2x4xH100"),
        ([H100], "SLURM_NNODES=4 SLURM_GPUS_PER_NODE=h100:8", "4x8xH100"),
        ([H100], "SLURM_NNODES=2 SLURM_GPUS=16 SLURM_GPUS_ON_NODE=1 SLURM_STEP_ID=0", "2x8xH100"),
        ([H100], "SLURM_NNODES=2 SLURM_NTASKS=8 SLURM_GPUS_PER_TASK=1", "2x4xH100"),
        ([H100] * 8, "SLURM_NNODES=4 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", "2xH100"),
    ],
)
def test_it_is_the_short_form_of_what_is_there(cli, machine, gpus, variables, expected):
    machine(gpus, variables)
    named = JOB.replace("local", expected)
    assert cli.json(f"evaluate {JOB} --layout zero=1") == cli.json(
        f"evaluate {named} --layout zero=1"
    )


@pytest.mark.parametrize(
    ("gpus", "variables", "name", "gib", "warning"),
    [
        ([], "WORLD_SIZE=4", "4xCPU", None, "assumed to be a CPU"),
        ([H100], "CUDA_VISIBLE_DEVICES=", "1xCPU", None, "assumed to be a CPU"),
        ([], "SLURM_NNODES=2 SLURM_NTASKS=4", "2x2xCPU", None, "assumed to be a CPU"),
        (["Tesla T4, 15360"] * 2, "", "2xL4", 15, "'Tesla T4' is no known device"),
        (["NVIDIA H100 NVL, 96256"] * 2, "", "2xH100", 94, "only over PCIe"),
        (["NVIDIA H800, 81559"] * 2, "", "2xH100", 80, "an NVLink of 200 GB/s"),
        (["NVIDIA GH200 480GB, 98304"], "", "1xH100", 96, "the rates of an H100"),
        ([H100], "CUDA_VISIBLE_DEVICES=MIG-4b", "1xH100", None, "give its memory with --memory"),
        ([], "SLURM_NNODES=2 SLURM_GPUS_PER_NODE=h200:2", "2x2xH200", None, "Slurm's name"),
        (["Tesla T4, 15360"], "SLURM_NNODES=1 SLURM_GPUS=a100_80gb:2", "2xA100-80GB", 80, "srun"),
        ([H100, "NVIDIA L40S, 46080"], "", "2xL40S", 45, "GPUs differ"),
    ],
)
def test_what_is_assumed_is_a_warning(cli, machine, gpus, variables, name, gib, warning):
    machine(gpus, variables)
    plan = cli.json(f"plan {JOB}")
    assert plan["cluster"]["name"] == name
    assert gib in (None, plan["cluster"]["device"]["memory_gib"])
    assert any(warning in text for text in plan["warnings"])


def test_nodes_that_differ_are_refused(cli, machine):
    machine([H100] * 8, "WORLD_SIZE=12 LOCAL_WORLD_SIZE=8")
    assert "8 of its 12 ranks" in cli.error(f"plan {JOB}")


@pytest.mark.parametrize(
    ("gpus", "variables", "words"),
    [
        ([H100] * 8, "SLURM_NNODES=2 SLURM_GPUS=12 SLURM_GPUS_ON_NODE=8", "12 GPUs unevenly"),
        ([H100] * 4, "SLURM_NNODES=2 SLURM_GPUS=12 SLURM_GPUS_ON_NODE=4", "12 GPUs unevenly"),
        ([], "SLURM_NNODES=2 SLURM_GPUS_PER_NODE=8", "run this under srun"),
    ],
)
def test_an_allocation_that_cannot_be_told_is_refused(cli, machine, gpus, variables, words):
    machine(gpus, variables)
    assert words in cli.error(f"plan {JOB}")


def test_it_can_be_compared_at_a_price(cli, machine):
    machine([H100] * 2)
    (row,) = cli.json("compare", JOB.replace("local", "local@2"))["clusters"]
    assert (row["cluster"], row["devices"], row["price"]) == ("local", "2", 2)


def test_a_batch_plans_again_on_another_machine(cli, machine, write, tmp_path):
    job = {"name": "a", "model": str(ROOT / "examples/mlp.json"), "cluster": "local", "batch": 64}
    jobs = write(json.dumps(job), "jobs.jsonl")
    for count in (2, 4):
        machine([H100] * count)
        cli.run("batch", jobs, "--out", tmp_path / "out")
        (saved,) = (tmp_path / "out").rglob("a.*json")
        assert json.loads(saved.read_text())["cluster"]["name"] == f"{count}xH100"
