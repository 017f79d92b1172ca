"""The configs of DeepSpeed and Accelerate. tests/launches gives such files to the real ones."""

import json
import re

import pytest
import yaml

SIZES = {"hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8, "vocab_size": 1024}
LLAMA = SIZES | {"model_type": "llama"}
HOST = {"device": "cpu", "pin_memory": True}


@pytest.fixture
def saved(cli, write, tmp_path):
    def saved(layout, flags=""):
        model = write(SIZES | {"model_type": "mixtral"} if "ep=" in layout else LLAMA)
        job = f"--cluster 2x4xH100 --batch 64 --seq 256 {flags} --layout {layout}"
        cli.run("evaluate", model, job, "-o", tmp_path / "plan.json")
        return tmp_path / "plan.json"

    return saved


def test_deepspeeds_file_is_all_of_standard_output(cli, saved):
    layout = "zero=3,micro=2,replicate=2,offload=optimizer+parameters,recompute=full,bucket=8MiB"
    done = cli.run("export --format deepspeed", saved(layout, "--grad-dtype fp32"))
    assert json.loads(done.stdout) == {
        "train_batch_size": 64,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": True,
            "reduce_bucket_size": 1 << 21,
            "stage3_gather_16bit_weights_on_model_save": True,
            "zero_hpz_partition_size": 4,
            "offload_param": HOST,
            "offload_optimizer": HOST,
        },
    }
    assert "turn on gradient checkpointing" in done.stderr


def test_accelerates_file_has_the_mesh_and_the_machines(cli, saved):
    done = cli.run("export --format accelerate", saved("zero=3,micro=2,cp=2,replicate=2"))
    file = yaml.safe_load(done.stdout)
    wanted = {"distributed_type": "FSDP", "num_machines": 2, "num_processes": 8}
    assert wanted.items() | {("mixed_precision", "bf16")} <= {
        x for x in file.items() if not isinstance(x[1], dict)
    }
    assert file["fsdp_config"]["fsdp_version"] == 2
    assert list(file["parallelism_config"].values()) == [2, 2, 1, 2, "alltoall"]
    assert "micro-batches of 2 samples of at most 256 tokens, 8 to a step" in done.stderr


@pytest.mark.parametrize(
    ("trainer", "layout", "flags", "code", "message"),
    [
        ("deepspeed", "pp=2,micro=1", "", 2, "use pp=1"),
        ("accelerate", "ep=2", "", 2, "ep=1"),
        ("deepspeed", "tp=2,sp=1", "", 2, "has sp=0"),
        ("deepspeed", "tp=2", "--lora 4", 2, "use tp=1"),
        ("deepspeed", "cp=2", "", 2, "export for accelerate"),
        ("deepspeed", "zero=1", "--dtype fp8", 2, "--dtype bf16"),
        ("deepspeed", "zero=1", "--optimizer muon", 2, "--optimizer adamw"),
        ("deepspeed", "zero=3", "--inference", 2, "for inference"),
        ("deepspeed", "zero=0", "--grad-dtype fp32", 0, "exported as stage 1"),
        ("deepspeed", "zero=2", "--lora 4", 0, "LoRA of rank 4"),
        ("deepspeed", "zero=2,recompute=full,recompute_layers=2", "", 0, "only 2 of the 6"),
        ("accelerate", "zero=1", "", 2, "use zero=2"),
        ("accelerate", "zero=3,cp=2,cp_mode=ulysses", "", 2, "cp_mode=ring"),
        ("accelerate", "zero=0,offload=optimizer", "", 2, "use zero=3"),
        ("accelerate", "zero=3,offload=activations", "", 2, "recompute=full"),
        ("accelerate", "zero=3", "--dtype fp8-rowwise", 2, "--dtype fp8"),
        ("accelerate", "zero=3,micro=1", "", 0, "sync_each_batch"),
        ("accelerate", "zero=3,tp=2", "", 0, "tp_size=2, fsdp_size=4"),
    ],
)
def test_what_a_trainer_lacks_is_named(cli, saved, trainer, layout, flags, code, message):
    assert message in cli.run("export --format", trainer, saved(layout, flags), code=code).stderr


def test_what_ddp_adds_must_still_fit(cli, saved):
    plan = cli.json("export --format json", saved("zero=0"))
    assert "DDP reduces a copy" in cli.run("export --format accelerate", saved("zero=0")).stderr
    tight = saved("zero=0", f"--memory {int(plan['cost']['peak_memory_bytes']) + 1000}")
    assert "use zero=2" in cli.error("export --format accelerate", tight)


@pytest.mark.parametrize("trainer", ["deepspeed", "accelerate"])
def test_a_plan_that_they_cannot_run_gives_way_to_a_baseline(cli, write, tmp_path, trainer):
    path, job = tmp_path / "plan.json", [write(LLAMA | {"hidden_size": 4096})]
    job.append("--cluster 4x1xH100 --batch 64 --seq 1024 --nic-gbps 1")
    plan = cli.json("plan", *job, "--fix devices=all -o", path)
    assert "pp=4" in plan["baselines"][-1]["layout"]
    settings = cli.json("export --format", trainer, path)
    assert re.search(r"not the plan, which takes \d.* which takes \d", settings["warnings"][0])
    assert settings["plan_step_seconds"] == plan["cost"]["step_seconds"]
    again = cli.json("evaluate", *job, "--layout", settings["layout"])
    assert "pipeline" not in again
    assert again["cost"]["step_seconds"] == pytest.approx(settings["step_seconds"])
    fsdp = next(x for x in plan["baselines"] if x["name"] == "fsdp")
    assert settings["step_seconds"] <= fsdp["step_seconds"]
