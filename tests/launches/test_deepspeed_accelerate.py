"""Configs in the real DeepSpeed and Accelerate."""

import io
import json
import os
import sys
import types
from unittest import mock

import accelerate
import deepspeed
import pytest
import torch
import transformers
from accelerate.commands import launch
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils.launch import prepare_multi_gpu_env
from cpu_ranks import on_two_ranks
from deepspeed.runtime.config import DeepSpeedConfig
from launching import start
from small_models import SMALL
from transformers.distributed import DistributedConfig
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

BATCH, SEQ = 8, 16


@pytest.fixture
def export(cli, write, tmp_path):
    def export(trainer, layout, job="--cluster 2x4xH100 --batch 32 --seq 256", flags=""):
        path = tmp_path / "plan.json"
        cli.run("evaluate", write(SMALL["llama"]), job, "--layout", layout, "-o", path)
        return cli.run("export --format", trainer, path, flags).stdout

    return export


def deepspeed_config(text, ranks):
    group = types.SimpleNamespace(get_data_parallel_world_size=lambda: ranks)
    with mock.patch("deepspeed.runtime.config.dist.get_rank", return_value=0):
        return DeepSpeedConfig(json.loads(text), mpu=group)


def accelerate_environment(arguments):
    """What `accelerate launch` validates, and then gives its ranks."""
    parsed = launch.launch_command_parser().parse_args(arguments)
    parsed, _, _ = launch._validate_launch_command(parsed)
    with mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False):
        environment = prepare_multi_gpu_env(parsed)
    return parsed, {k: v for k, v in environment.items() if os.environ.get(k) != v}


@pytest.mark.parametrize(
    ("layout", "flags", "wanted"),
    [
        ("zero=0,micro=1", "", {"stage": 0}),
        ("zero=1,bucket=8MiB", "--grad-dtype fp32", {"stage": 1, "reduce_bucket_size": 1 << 21}),
        ("zero=2,micro=2,overlap=none", "--dtype f16", {"stage": 2, "overlap_comm": False}),
        ("zero=3,replicate=2", "--lora 4", {"stage": 3, "zero_hpz_partition_size": 4}),
        ("zero=3,offload=optimizer+parameters", "--optimizer sgd", {"stage": 3}),
        ("zero=1,tp=2,micro=2", "--dtype f32", {"stage": 1}),
    ],
)
def test_deepspeed_takes_its_config(export, layout, flags, wanted):
    text = export("deepspeed", layout, f"--cluster 2x4xH100 --batch 32 --seq 256 {flags}")
    config = deepspeed_config(text, 4 if "tp=2" in layout else 8)
    zero = config.zero_config
    assert config.train_batch_size == 32
    assert {key: getattr(zero, key) for key in wanted} == wanted
    assert (config.float16_config.enabled, config.bfloat16_config.enabled) == (
        "f16" in flags,
        "--dtype" not in flags,
    )
    assert bool(zero.offload_param and zero.offload_optimizer) == ("offload" in layout)


@pytest.mark.parametrize(
    ("layout", "flags", "mesh", "wanted"),
    [
        ("zero=0", "--dtype f16", None, {"ACCELERATE_MIXED_PRECISION": "fp16"}),
        ("zero=2,compile=1", "", None, {"ACCELERATE_DYNAMO_BACKEND": "INDUCTOR"}),
        ("zero=3", "--dtype fp8", None, {"ACCELERATE_FP8_BACKEND": "AO"}),
        ("zero=3,offload=optimizer+parameters", "", None, {"FSDP_OFFLOAD_PARAMS": "true"}),
        ("zero=3,replicate=2,recompute=full", "", (2, 4, 1, 1), {}),
        ("zero=3,cp=2", "", (1, 4, 1, 2), {"PARALLELISM_CONFIG_CP_COMM_STRATEGY": "alltoall"}),
        ("zero=0,tp=2", "", (1, 4, 2, 1), {}),
        ("zero=3,tp=2", "--dtype f32", (1, 4, 2, 1), {"ACCELERATE_MIXED_PRECISION": "no"}),
    ],
)
def test_accelerate_takes_its_config(export, write, monkeypatch, layout, flags, mesh, wanted):
    text = export("accelerate", layout, f"--cluster 2x4xH100 --batch 32 --seq 256 {flags}")
    file = str(write(text, "accelerate.yaml"))
    parsed, environment = accelerate_environment(["--config_file", file, "train.py"])
    assert (parsed.nnodes, parsed.nproc_per_node) == ("2", "4")
    assert wanted.items() <= environment.items()
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert parsed.use_fsdp == ("zero=0" not in layout and "tp" not in layout)
    if parsed.use_fsdp:
        PartialState(cpu=True)  # For its logger.
        plugin = accelerate.FullyShardedDataParallelPlugin()
        assert (plugin.fsdp_version, plugin.reshard_after_forward) == (2, "zero=3" in layout)
        assert plugin.activation_checkpointing == ("recompute" in layout)
        PartialState._reset_state()
    sizes = accelerate.ParallelismConfig()
    found = (sizes.dp_replicate_size, sizes.dp_shard_size, sizes.tp_size, sizes.cp_size)
    assert found == (mesh or (1, 1, 1, 1))


def new_model():
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SMALL["llama"], use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config)


def training_arguments(arguments):
    defaults = ["--logging_steps=1", "--learning_rate=0.01", "--save_strategy=no"]
    defaults += [
        "--disable_tqdm=true",
        "--optim=adamw_torch",
        "--train_sampling_strategy=sequential",
    ]
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    return parser.parse_args_into_dataclasses(defaults + arguments)[0]


def trainer_losses(arguments, model):
    """A script as users write them."""
    args = training_arguments(arguments)
    rows = torch.randint(128, (BATCH, SEQ), generator=torch.Generator().manual_seed(1))
    data = [{"input_ids": x, "labels": x} for x in rows]
    trainer = transformers.Trainer(model(), args, train_dataset=data)
    trainer.train()
    return [x["loss"] for x in trainer.state.log_history if "loss" in x]


def run_as_launched(environment, arguments, model):
    for state in (AcceleratorState, PartialState, GradientState):
        state._shared_state.clear()
    with mock.patch.dict(os.environ, environment):
        return trainer_losses(arguments, model)


@pytest.fixture(scope="module")
def wanted_losses():
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    rows = torch.randint(128, (BATCH, SEQ), generator=torch.Generator().manual_seed(1))
    losses = []
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 3)
        loss = model(rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[2] < losses[0] - 0.3
    return losses


def launches(export, tmp_path, trainer, layouts):
    job = f"--cluster 2xH100 --batch {BATCH} --seq {SEQ} --dtype"
    flags = f"--launcher torchrun --script mine.py --steps 3 --checkpoints {tmp_path}/out"
    for index, (layout, dtype) in enumerate(layouts):
        (folder := tmp_path / str(index)).mkdir()
        started = start(export(trainer, layout, f"{job} {dtype}", flags), "torchrun", folder)
        script = started.argv.index("mine.py")
        yield started, started.argv[:script], started.argv[script + 1 :]


def load_storage(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def test_deepspeed_trains_as_one_process_does(export, tmp_path, monkeypatch, wanted_losses):
    layouts = [("zero=0,micro=2", "f32"), ("zero=1,micro=1", "bf16"), ("zero=2,micro=2", "f32")]
    layouts += [("zero=3,micro=2,recompute=full", "f32"), ("tp=2,zero=1,micro=4", "f32")]
    runs = [arguments for _, _, arguments in launches(export, tmp_path, "deepspeed", layouts)]
    # It would take a minute to compile, and gloo does the same.
    monkeypatch.setattr(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None)
    # PyTorch's own, which the import of Megatron replaces. AutoTP's ranks pickle their inputs.
    monkeypatch.setattr(torch.storage, "_load_from_bytes", load_storage)

    def losses(arguments):
        *others, flag, config = arguments
        for_trainer = HfTrainerDeepSpeedConfig(config)
        for_trainer.trainer_config_process(training_arguments([*others, "--use_cpu"]))
        assert (flag, for_trainer.mismatches) == ("--deepspeed", [])
        del for_trainer  # While it lives, transformers builds models in shards, with other weights.
        model = new_model()
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        rows = torch.randint(128, (BATCH, SEQ), generator=torch.Generator().manual_seed(1))
        own = rows if engine.autotp_size() > 1 else rows.chunk(2)[torch.distributed.get_rank()]
        parts = own.split(engine.train_micro_batch_size_per_gpu())
        assert len(parts) == engine.gradient_accumulation_steps()
        found = torch.zeros(3)
        for step in range(3):
            engine.optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 3)
            for part in parts:
                loss = engine(part, labels=part).loss
                engine.backward(loss)
                engine.step()
                found[step] += loss.item() / len(parts) / 2
        torch.distributed.all_reduce(found)
        return found.tolist()

    for (layout, dtype), found in zip(
        layouts, on_two_ranks(lambda: [losses(x) for x in runs])[0], strict=True
    ):
        assert found == pytest.approx(wanted_losses, abs=1e-3 if dtype == "f32" else 0.05), layout


def test_accelerate_trains_as_one_process_does(export, tmp_path, wanted_losses):
    layouts = [("zero=0,micro=2", "f32"), ("zero=3,micro=2,recompute=full", "f32")]
    layouts += [("zero=2,micro=4", "f32"), ("tp=2,micro=4", "f32")]
    runs = []
    new_model().save_pretrained(tmp_path / "model")
    for started, starter, arguments in launches(export, tmp_path, "accelerate", layouts):
        _, environment = accelerate_environment([*starter[starter.index("launch") + 1 :], "x"])
        environment["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = started.env[
            "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"
        ]
        runs.append((environment, arguments))

    def model(layout):
        split = {"distributed_config": DistributedConfig(tp_size=2)} if "tp" in layout else {}
        return lambda: transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "model", **split
        )

    def train():
        present_cpus_as_gpus()
        return [run_as_launched(*run, model(x)) for run, (x, _) in zip(runs, layouts, strict=True)]

    for (layout, _), found in zip(layouts, on_two_ranks(train)[0], strict=True):
        assert found == pytest.approx(wanted_losses, abs=1e-3), layout


def present_cpus_as_gpus():
    """Accelerate applies FSDP and a mesh only to processes that it takes for GPUs."""
    PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
