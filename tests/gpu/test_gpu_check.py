"""gpu-check's own code, where there is no GPU."""

import functools
import json
import os
import subprocess
import time

import fake_cuda
import gpu_check
import gpu_comparisons
import gpu_rehearsals
import pytest
import torch
from checkout import ROOT, THOROUGH
from gpu_comparisons import Case
from gpu_rows import judged
from ranks import as_fake_rank

import shardwright as sw
from shardwright._spmd.hosted import Hosted

TINY = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 256, "vocab_size": 128}
TINY |= {"num_attention_heads": 4, "num_hidden_layers": 3}


def results(checks):
    table = gpu_check.run(checks, "cpu", time.monotonic() + 1200)
    return {(row["check"], row["what"]): row["result"] for row in table}


def dev(tmp_path, gpus, *arguments):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [ROOT / "dev", "gpu-check", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_without_a_gpu_it_says_so(tmp_path):
    done = dev(tmp_path, "No devices were found")
    assert (done.returncode, done.stdout) == (2, "")
    assert "needs a GPU" in done.stderr


def test_a_bundle_is_the_binary_of_the_python_on_the_path(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/shardwright").touch(0o755)
    script = 'cd "${PYTHONPATH%%:*}" && readlink -f shardwright/_bundle/bin/* && echo "$2"'
    (tmp_path / "python3").write_text(f"#!/bin/sh\n{script}\nexit 1\n")
    (tmp_path / "python3").chmod(0o755)
    done = dev(tmp_path, "GPU 0: NVIDIA L4", "--bundle", tmp_path, "bf16")
    assert (done.returncode, done.stdout.split()) == (1, [f"{tmp_path}/bin/shardwright", "bf16"])


def test_it_goes_on_after_a_failure_and_then_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "LONGEST_CHECK", 10)
    checks = {
        "raises": lambda device: 1 / 0,
        "dies": lambda device: os._exit(1),
        "hangs": lambda device: time.sleep(60),
        "passes": lambda device: [judged("it", True, "")],
    }
    assert gpu_check.main(["--output", str(tmp_path / "table")], checks, "cpu") == 1
    table = json.loads((tmp_path / "table").read_text())
    assert [row["result"] for row in table] == ["FAILED"] * 3 + ["ok"]
    assert gpu_check.main(["passes"], checks, "cpu") == 0


def test_the_comparisons_pass_on_the_cpu():
    every = gpu_comparisons.EAGER | gpu_comparisons.COMPILED
    found = results(every if THOROUGH else {name: every[name] for name in ("nccl", "offload-all")})
    assert set(found.values()) == {"ok"}


def test_a_comparison_notices_weights_that_were_not_sent_back(monkeypatch):
    monkeypatch.setattr(Hosted, "will_change", lambda own: None)
    found = results({"stale": gpu_comparisons.EAGER["offload-optimizer"]})
    assert found == {("stale", "gradients"): "FAILED", ("stale", "updates"): "ok"}


def test_a_rehearsal_measures_time_and_memory(write, monkeypatch):
    monkeypatch.setattr(gpu_rehearsals, "TIME_TARGET", 0)
    found = results({"tiny": functools.partial(gpu_rehearsals.rehearse, write(TINY), 4, 8, 64)})
    assert {what: result for (_, what), result in found.items()} == {
        "finite loss": "ok",
        "compute time": "FAILED",
        "peak memory": "ok",
    }


def sharded_steps(case, device):
    model, batches = case.build(device)
    plan = case.plan(model, batches[0], ranks=4)
    with as_fake_rank(3, 4):
        optimizer = torch.optim.AdamW(plan.apply(model, device=device).parameters(), fused=True)
        for _ in range(2):
            loss = sw.step(model, batches[0], optimizer, max_grad_norm=1.0)
    return [judged("device", loss.device == device, "")]


SHARDED = [
    Case(
        "pp=2,micro=1,zero=3,schedule=zbv,recompute=per-op,offload=activations+optimizer+parameters"
    ),
    Case("cp=2,tp=2,sp=1,recompute=full", family="mistral", config={"attention_dropout": 0.1}),
    Case("tp=2,zero=1,offload=parameters", family="mixtral", config={"num_local_experts": 4}),
    Case("cp=2,zero=2,micro=1", family="gemma2", inputs="padded"),
]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU is real")
def test_fake_cuda_tensors_meet_on_one_device_and_the_host_never_waits():
    checks = {case.layout: functools.partial(sharded_steps, case) for case in SHARDED}
    if not THOROUGH:
        checks = dict([*checks.items()][:1])
    checks |= gpu_comparisons.EAGER if THOROUGH else {"bf16": gpu_comparisons.EAGER["bf16"]}

    def read_back(device):
        torch.cuda.set_sync_debug_mode("error")
        return [judged("", torch.ones(2, device=device).sum().item(), "")]

    checks |= {
        "waits": read_back,
        "mixes": lambda device: torch.ones(2, device=device) + torch.ones(2),
    }

    def faked(check, device):
        fake_cuda.install()
        return list(check(fake_cuda.DEVICE))

    found = results({name: functools.partial(faked, check) for name, check in checks.items()})
    assert [name for name, what in found if what == "runs"] == ["waits", "mixes"]
