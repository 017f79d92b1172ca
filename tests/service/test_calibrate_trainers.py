"""Step times from trainers' own logs."""

import json

import pytest
from bare_client import message
from trainer_files import CLUSTER, FLAGS, MODEL

import shardwright as sw

ARGUMENTS = {
    "attention_backend": "AttnBackend.auto",
    "bf16": True,
    "cuda_graph_impl": "none",
    "fp16": False,
    "fp8": None,
    "fp8_recipe": "delayed",
    "global_batch_size": 32,
    "micro_batch_size": 1,
    "num_layers": 8,
    "overlap_p2p_comm": False,
    "pipeline_model_parallel_size": 1,
    "rampup_batch_size": None,
    "recompute_granularity": "selective",
    "recompute_modules": ["layernorm", "mlp"],
    "seq_length": 1024,
    "sequence_parallel": True,
    "tensor_model_parallel_size": 2,
    "use_distributed_optimizer": True,
    "wandb_api_key": "0123456789abcdef",
    "world_size": 8,
}


def arguments(**changes):
    lines = [
        f"  {key} {'.' * (48 - len(key))} {value}" for key, value in (ARGUMENTS | changes).items()
    ]
    return [f"{'-' * 24} arguments {'-' * 24}", *lines, f"{'-' * 20} end of arguments {'-' * 21}"]


def iteration(step, milliseconds, batch=32, skipped=0):
    return (
        f" [2026-03-01 10:00:00] iteration {step:8d}/     100 | consumed samples: {step:12d} | "
        f"elapsed time per iteration (ms): {milliseconds:.1f} | global batch size: {batch:5d} | "
        f"lm loss: 1.0E+01 | number of skipped iterations: {skipped:3d} |"
    )


# Only those of 110, 120 and 140 ms are steady.
ITERATIONS = [
    iteration(1, 9000, batch=16),
    iteration(3, 70, batch=16),
    iteration(4, 110),
    "  [2026-03-01 10:00:01] saving checkpoint at iteration       4 to /checkpoints",
    iteration(5, 3000),
    iteration(6, 140),
    " validation loss at iteration 6 | lm loss value: 1.0E+01 |",
    iteration(7, 2000),
    iteration(8, 120),
    iteration(9, 500, skipped=1),
]


@pytest.fixture
def steps(cli, write, tmp_path):
    """The steps that a log puts in the request."""

    def steps(lines, flags="", prefix=""):
        log = write("".join(f"{prefix}{line}\r\n" for line in lines), "run.log")
        path = tmp_path / "request"
        cli.run("calibrate", log, "--model", write(MODEL), CLUSTER, flags, "--request", path)
        assert b"0123456789abcdef" not in path.read_bytes()
        return message("CalibrateRequest").FromString(path.read_bytes()).measurements[0].steps

    return steps


def keys(step):
    return set(step.layout.split(","))


@pytest.mark.parametrize("prefix", ["", " 7: ", "[default3]:", "node-1: 2026-03-01T10:00:00Z "])
def test_megatrons_log_gives_the_median_and_the_layout(steps, prefix):
    [step] = steps(arguments() + ITERATIONS, prefix=prefix)
    assert step.seconds == pytest.approx(0.12)
    assert {"tp=2", "sp=1", "zero=1", "recompute=layernorm+mlp", "runtime=megatron"} <= keys(step)
    assert (step.options.batch, step.options.seq, step.options.dtype) == (32, 1024, "bf16")


def test_each_run_is_a_step_on_its_own_ranks(steps):
    first, second = steps(arguments() + ITERATIONS + arguments(world_size=4) + ITERATIONS)
    assert not first.HasField("cluster")
    assert [level.size for level in second.cluster.levels] == [4]


def test_a_log_without_settings_takes_them_from_a_script_or_a_layout(steps, write):
    script = write(f"torchrun a.py {FLAGS} --tensor-model-parallel-size 4", "job.sh")
    assert "tp=4" in keys(steps(ITERATIONS, f"--from {script}")[0])
    line = "Training epoch 0, iteration {0}/9 | global_batch_size: 8 | global_step: {0} | "
    line += "train_step_timing in s: {1}"
    [step] = steps([line.format(0, 7.1), line.format(5, 0.25)], "--layout tp=4 --seq 512")
    assert (step.seconds, step.options.batch, keys(step)) == (0.25, 8, {"tp=4", "runtime=nemo"})


def test_megatron_bridges_summary(steps):
    summary = [
        "Configuration Summary (Non-Default Values vs Megatron Core)",
        "  use_distributed_optimizer: True  (Mcore default: False)",
        "  bf16: True  (Mcore default: False)",
        "  tensor_model_parallel_size: 4  (Mcore default: 1)",
        "  micro_batch_size: 2",
        "  seq_length: 1024",
    ]
    [step] = steps(summary + ITERATIONS)
    assert {"tp=4", "micro=2", "zero=1", "runtime=nemo"} <= keys(step)


@pytest.mark.parametrize(
    "sizes",
    [
        "local batch size 2, global batch size 16, gradient accumulation steps 2, "
        "sequence length 1024",
        "2048 tokens per DP rank, 16384 tokens per train step, maximum context length 1024",
    ],
)
def test_torchtitans_tokens_a_second(steps, sizes):
    line = "\x1b[31mstep: {:2}  \x1b[32mloss:  7.7  \x1b[34mtps: {:,}  \x1b[35mmfu: 9.7%\x1b[39m"
    lines = [
        "Building device mesh with parallelism: pp=1, dp_replicate=2, dp_shard=2, cp=1, tp=2, ep=1",
        "Applied FullAC activation checkpointing to the model",
        f"Trainer is initialized with {sizes}, total steps 99",
        *(line.format(*each) for each in [(1, 90), (1, 91), (10, 20480), (10, 20480)]),
        "\x1b[33mvalidate step: 10  loss:  7.7  tps: 99,000",
        line.format(20, 3000),
    ]
    [step] = steps(lines, prefix="[rank0]:[titan] 2026-02-11 01:22:00,096 - root - INFO - ")
    assert step.seconds == pytest.approx(16 * 1024 / 8 / 20480)
    assert {"tp=2", "zero=3", "replicate=2", "micro=2", "recompute=full"} <= keys(step)


def test_deepspeeds_samples_a_second(steps):
    config = {
        "train_batch_size": 32,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 2},
    }
    dump = "[config.py:989:print_user_config]   json = " + json.dumps(config, indent=4)
    line = "[timer.py:264:stop] epoch=0/micro_step=9/global_step={}, RunningAvgSamplesPerSec=9.0"
    line += ", CurrSamplesPerSec={}, MemAllocated=1GB"
    lines = [*dump.splitlines(), line.format(10, 50), line.format(20, 160.0)]
    [step] = steps(lines, "--seq 1024 --layout recompute=full", prefix="node-1: ")
    assert step.seconds == pytest.approx(0.2)
    assert {"zero=2", "micro=2", "recompute=full"} <= keys(step)


def test_trainers_progress_bar(steps):
    bar = "\r {0}%|#         | {0}/{1} [00:09<01:00,  {2}]"
    lines = [
        "Loading checkpoint shards:" + bar.format(1, 4, "90.00s/it").strip(),
        "  Total train batch size (w. parallel, distributed & accumulation) = 1,024",
        bar.format(1, 100, "9.00s/it")
        + bar.format(5, 100, "4.00it/s")
        + bar.format(2, 7, "50.00it/s"),
    ]
    [step] = steps(lines, "--seq 64 --layout zero=3")
    assert (step.seconds, step.options.batch) == (0.25, 1024)


def test_the_fit_moves_toward_the_log(cli, write):
    model, log = write(MODEL), write("\n".join(arguments() + ITERATIONS), "run.log")
    cluster = sw.calibrate(log, model=model, cluster="2x4xH100")
    [step] = cluster["calibration"]["steps"]
    assert step["measured_seconds"] == pytest.approx(0.12)
    assert "give --model" in cli.error("calibrate", log, CLUSTER)

    def error(lines):
        return cli.error("calibrate", write("\n".join(lines), "b.log"), "--model", model, CLUSTER)

    assert "num_layers is 32, but the model has 8" in error(arguments(num_layers=32) + ITERATIONS)
    assert "give them with --from" in error(ITERATIONS)
    assert "only its first step" in error([*arguments(), iteration(1, 9000)])
    assert "no line that times a step" in error(arguments())
