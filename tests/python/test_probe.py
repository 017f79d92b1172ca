"""The probe, under torchrun on loopback."""

import json
import os
import subprocess
import sys

import shardwright as sw


def test_the_probe_makes_a_cluster_to_plan_on(tmp_path):
    saved = tmp_path / "probe.json"
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    command = [
        sys.executable,
        *launcher.split(),
        "-m",
        "shardwright.probe",
        "--cpu",
        "--longest=0.001",
    ]
    subprocess.run(
        [*command, "-o", saved], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    cluster = sw.calibrate(saved)
    assert cluster["levels"] == sw.calibrate(json.loads(saved.read_text()))["levels"]
    assert [level["size"] for level in cluster["levels"]] == ["2", "1"]
    assert cluster["device"]["synchronous"]
    subjects = {fit["subject"].split()[0] for fit in cluster["calibration"]["fits"]}
    assert subjects == {"matmuls", "attention", "other", "collectives", "steps"}
    plan = sw.plan("examples/mlp.json", cluster=cluster)
    assert plan.world_size == 2
    assert plan.expected_error >= cluster["calibration"]["fits"][-1]["expected_error"]
