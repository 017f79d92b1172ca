"""What `evaluate --from` makes of the settings of Megatron, DeepSpeed and Accelerate."""

import json

import pytest
from trainer_files import CLUSTER, EXPERTS, FLAGS, MODEL, Reader, has

import shardwright as sw

TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
FULL = "--recompute-granularity full --recompute-method"
RUN = f"torchrun --nproc_per_node 4 --nnodes 2 pretrain_gpt.py {FLAGS}"
SEQ = "--seq 1024"


@pytest.fixture
def read(cli, write):
    return Reader(cli, write)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "dp=8,zero=0,overlap=none,runtime=megatron,dtype=bf16,grad_dtype=,recompute="),
        (f"{TP} 2 --sequence-parallel --tp-comm-overlap", "tp=2,sp=1,overlap=tp"),
        ("--context-parallel-size 2 --cp-comm-type a2a", "cp=2,cp_mode=ulysses"),
        (f"{PP} 2 --num-layers-per-virtual-pipeline-stage 2", "vpp=2,overlap=pp"),
        (
            f"{PP} 4 --num-virtual-stages-per-pipeline-rank 2 --no-overlap-p2p-communication",
            "vpp=2,overlap=none",
        ),
        (f"{PP} 2 --pipeline-model-parallel-layout 'Et|(t*3|)*2,tL'", "vpp=2,stage_layers=1+2x3+1"),
        (f"{PP} 4 --decoder-first-pipeline-num-layers 5", "stage_layers=5+3x1"),
        (f"{FULL} block --recompute-num-layers 3", "recompute=full,recompute_layers=3"),
        (f"{FULL} uniform --recompute-num-layers 1", "recompute=full,recompute_layers="),
        ("--recompute-activations", "recompute=core_attn"),
        (
            "--recompute-granularity selective --recompute-modules mlp layernorm",
            "recompute=layernorm+mlp",
        ),
        (
            "--use-distributed-optimizer --overlap-grad-reduce --ddp-bucket-size 1_048_576",
            "zero=1,overlap=dp,bucket=4MiB",
        ),
        ("--use-megatron-fsdp --num-distributed-optimizer-instances 2", "zero=3,replicate=2"),
        ("--fp8-format hybrid --grad-reduce-in-bf16", "dtype=fp8,grad_dtype=bf16"),
        ("--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16", "optimizer_state=bf16"),
        ("--optimizer sgd --optimizer-cpu-offload", "optimizer=OPTIMIZER_SGD,offload=optimizer"),
        (
            "--deepspeed --zero-stage 1 --checkpoint-activations",
            "zero=1,recompute=full,attention=plain,runtime=megatron-deepspeed",
        ),
    ],
)
def test_megatrons_flags(read, flags, expected):
    plan = read(f"{RUN} {flags}")
    has(plan, expected)
    assert plan["trainer"] == "megatron"


def test_the_stages_of_hybrids_and_of_multi_token_prediction(read):
    hybrid = {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*M-M-"}
    script = f"{RUN} {PP} 2 --hybrid-layer-pattern 'M|-M*|M-|M-'"
    has(read(script, model=hybrid), "vpp=2,stage_layers=1+3+2x2,overlap=pp")
    latent = {"model_type": "deepseek_v3", "num_hidden_layers": 4}
    script = f"{RUN} {PP} 2 --mtp-num-layers 1"
    has(read(script, model=latent), "stage_layers=2+3")
    script += " --pipeline-model-parallel-layout 'Et|t*3mL'"
    has(read(script, model=latent), "stage_layers=1+4")


def test_a_job_keeps_its_ranks_if_it_does_not_divide_among_the_clusters(read):
    has(read(RUN, "--cluster 3x4xH100"), "dp=8,devices=8")


def test_fp16_may_have_gradients_in_fp32(read):
    script = RUN.replace("--bf16", "--fp16 --accumulate-allreduce-grads-in-fp32")
    has(read(script), "dtype=f16,grad_dtype=fp32")


def test_the_estimate_is_that_of_the_layout(cli, read, write):
    flags = f"{TP} 2 --sequence-parallel --num-experts 8 --expert-model-parallel-size 8"
    plan = read(f"{RUN} {flags} --expert-tensor-parallel-size 1", model=EXPERTS)
    layout = "--layout tp=2,sp=1,ep=8,etp=1,micro=1,runtime=megatron"
    assert (
        plan["cost"]
        == cli.json("evaluate", write(EXPERTS), CLUSTER, SEQ, "--batch 32", layout)["cost"]
    )


def test_what_is_given_overrides_and_what_differs_is_said(read):
    script = f"{RUN} {TP} 2 --num-layers 32 --hidden-size 512 --moe-shared-expert-overlap"
    flags = "--cluster 4x4xH100 --batch 64 --layout tp=4"
    has(read(script, flags), "dp=4,tp=4,batch=64")
    warnings = read.warnings(script, flags)
    assert "--batch 64 overrides the file's 32" in warnings
    assert "tp=4 overrides the file's 2" in warnings
    assert "it launches 8 ranks, but the cluster has 16 devices" in warnings
    assert "--num-layers is 32, but the model has 8." in warnings
    assert "--moe-shared-expert-overlap" in warnings
    assert read.warnings(f"{RUN} --num-layers 8") == ""
    assert "trains in fp32" in read.warnings(RUN.replace("--bf16", ""))
    assert f"{TP} is 'two'" in read.error(f"{RUN} {TP} two")
    assert "found no flag of Megatron" in read.error("python train.py --lr 1")


def test_megatron_deepspeeds_config_is_read_from_its_heredoc(read):
    script = (
        '#SBATCH -N 2\n#SBATCH --gres=gpu:l4:4\nZ=2\nF="./ds.$SLURM_JOB_ID.json"\ncat <<EOT > $F\n'
        '{"zero_optimization": {"stage": $Z, "overlap_comm": true}, "dump_state": $N}\nEOT\n'
        f"deepspeed a.py {FLAGS} --global-batch-size $((SLURM_NNODES * 8)) --use-flash-attn-v2 "
        "--deepspeed --deepspeed_config $F"
    )
    has(read(script), "zero=2,overlap=dp,batch=16,attention=,runtime=megatron-deepspeed")


DEEPSPEED = """\ufeff// Stage 3
{
  "Train_Micro_Batch_Size_Per_GPU": "2",  # quoted
  gradient_accumulation_steps: 4
  "bf16": {"enabled": True}, /* and no fp16 */
  "optimizer": {"type": "AdamW", "params": {"betas": [0.9, 0.95,], "lr": "auto"}},
  "zero_optimization": {
    "stage": 3, "reduce_bucket_size": 5e7,
    "offload_optimizer": {"device": "cpu", "nvme_path": "/a//b"},
    "offload_param": {"device": "none"},
  },
}"""
AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
}


def test_deepspeeds_json(read):
    plan = read(DEEPSPEED, SEQ)
    has(plan, "zero=3,micro=2,batch=64,offload=optimizer,overlap=dp,bucket=100000000,dtype=bf16")
    assert plan["trainer"] == "deepspeed"
    assert 'train_batch_size is "auto"; give --batch' in read.error(AUTO, SEQ)
    assert "--layout micro=N" in read.warnings(AUTO, f"{SEQ} --batch 32")
    has(read(AUTO, f"{SEQ} --batch-tokens 32k --layout micro=2"), "zero=2,micro=2,batch=32")
    has(read(AUTO | {"gradient_accumulation_steps": 2}, f"{SEQ} --batch 32"), "micro=2")
    sizes = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
    assert "with 16 such ranks" in read.error(AUTO | sizes | {"train_batch_size": 32}, SEQ)
    assert "line 3: it seems to be cut off" in read.error('{\n"bf16": {\n', SEQ)
    assert "neither DeepSpeed's keys" in read.error(MODEL, SEQ)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("distributed_type: MULTI_GPU", "dp=8,zero=0,runtime=fsdp"),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: 2}", "zero=2"),
        (
            "distributed_type: FSDP\nfsdp_config:\n  fsdp_sharding_strategy: HYBRID_SHARD\n"
            "  fsdp_activation_checkpointing: true\n  fsdp_offload_params: false",
            "zero=3,replicate=2,recompute=full,offload=",
        ),
        (
            "distributed_type: FSDP\n"
            "fsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: true}\n"
            "dynamo_config: {dynamo_backend: INDUCTOR}\nparallelism_config:\n"
            "  parallelism_config_dp_replicate_size: 2\n  parallelism_config_dp_shard_size: 2\n"
            "  parallelism_config_tp_size: 2",
            "dp=4,tp=2,replicate=2,zero=3,compile=1,runtime=torchtitan",
        ),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 3\n"
            "  gradient_accumulation_steps: 4\n  offload_optimizer_device: cpu",
            "zero=3,micro=1,offload=optimizer",
        ),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: a/ds.json",
            "zero=2",
        ),
        (
            "distributed_type: MEGATRON_LM\nmegatron_lm_config:\n  megatron_lm_tp_degree: 2\n"
            "  megatron_lm_pp_degree: 2\n  megatron_lm_num_micro_batches: 8\n"
            "  megatron_lm_sequence_parallelism: true\n"
            "  megatron_lm_use_distributed_optimizer: true",
            "dp=2,tp=2,pp=2,sp=1,zero=1,micro=2",
        ),
    ],
)
def test_accelerates_config(read, write, text, expected):
    write(AUTO, "ds.json")
    text = f"# Mine\n---\ncompute_environment: LOCAL_MACHINE\n{text}\n"
    text += "mixed_precision: fp16\nnum_processes: 8\n"
    plan = read(text, f"{SEQ} --batch 32")
    has(plan, expected + ",dtype=f16")
    assert plan["trainer"] == "accelerate"


def test_accelerates_json_and_its_faults(read):
    config = {"distributed_type": "FSDP", "mixed_precision": "bf16", "num_processes": 16}
    assert "it launches 16 ranks" in read.warnings(config, f"{SEQ} --batch 32")
    assert "give --batch" in read.error(config, SEQ)
    assert "invalid YAML, at line 3" in read.error("distributed_type: FSDP\na: [\n")
    assert "no distributed_type" in read.error("fsdp_config: {fsdp_version: 2}")
    has(read("```yaml\rdistributed_type:\u00a0FSDP\r```", f"{SEQ} --batch 8"), "zero=3")
    assert "too large" in read.error("distributed_type: &a [*a, *a]\n")
    missing = "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: no.json}"
    assert "deepspeed_config_file: there is no such file" in read.error(missing)


def test_a_script_of_trainer_brings_its_config_and_its_arguments(read, write):
    write(AUTO, "ds.json")
    script = (
        "deepspeed sft.py --deepspeed ds.json --per_device_train_batch_size 2 --bf16 True "
        "--gradient_accumulation_steps 3 --max_length 512 --gradient_checkpointing"
    )
    has(read(script), "zero=2,micro=2,batch=48,seq=512,recompute=full")


def test_trainers_own_fsdp_and_adapters(read, write):
    run = "torchrun sft.py --per_device_train_batch_size 2 --max_length 512 --bf16"
    has(read(f'{run} --fsdp "shard_grad_op auto_wrap"'), "zero=2,runtime=fsdp")
    has(read(f'{run} --fsdp ""'), "zero=0")
    write({"activation_checkpointing": True}, "fsdp.json")
    has(read(f"{run} --fsdp --fsdp_config fsdp.json"), "zero=3,recompute=full,runtime=torchtitan")
    plan = read(f"{run} --use_peft --lora_r 16 --lora_target_modules q_proj v_proj --load_in_4bit")
    has(plan, "lora=16,frozen_dtype=FROZEN_DTYPE_NF4")
    assert plan["options"]["lora_targets"] == ["q_proj", "v_proj"]
    has(read(f"{run} --use_peft False --lora_r 16"), "lora=0")


def test_trainers_arguments_in_a_file(read, write):
    write(AUTO, "ds.json")
    recipe = "deepspeed: ds.json\nfinetuning_type: lora\nlora_rank: 4\nlora_target: all\n"
    recipe += "cutoff_len: 512\nper_device_train_batch_size: 1\ngradient_accumulation_steps: 2\n"
    recipe += "bf16: true\n"
    has(read(recipe), "zero=2,micro=1,batch=16,seq=512,lora=4,recompute=full,dtype=bf16")
    write(recipe, "sft.yaml")
    script = "deepspeed sft.py --config sft.yaml --per_device_train_batch_size 2"
    has(read(script), "zero=2,micro=2,batch=32,seq=512")
    has(read("python run.py sft.yaml"), "zero=2,micro=1,batch=16,seq=512,lora=4")
    has(read("cp sft.yaml old.yaml\nllamafactory-cli train sft.yaml cutoff_len=256"), "seq=256")
    write("distributed_type: MULTI_GPU", "ddp.yaml")
    script = "accelerate launch --config_file ddp.yaml -m train absent.yml"
    assert "a config that was not found" in read.error(script, f"{SEQ} --batch 8")
    assert "for another trainer" in read.error("base_model: a\ngradient_accumulation_steps: 2\n")


ROUND_TRIPS = [
    ("megatron", "tp=2,sp=1,pp=2,vpp=2,micro=1,zero=1,overlap=tp+dp+pp,runtime=megatron"),
    ("megatron", "pp=2,ep=4,micro=1,zero=1,stage_layers=5+3,recompute=moe,overlap=dp,runtime=nemo"),
    (
        "deepspeed",
        "micro=2,zero=3,recompute=full,overlap=dp,bucket=8MiB,runtime=megatron-deepspeed",
    ),
    ("deepspeed", "micro=2,zero=2,recompute=full,overlap=dp,runtime=megatron-deepspeed"),
    ("accelerate", "micro=2,zero=3,replicate=2,recompute=full,runtime=torchtitan"),
]


@pytest.mark.parametrize(("trainer", "layout"), ROUND_TRIPS)
@pytest.mark.parametrize("launcher", ["torchrun", "slurm", "kubeflow"])
def test_an_export_reads_back(cli, read, write, tmp_path, trainer, layout, launcher):
    model, path = EXPERTS if "ep=" in layout else MODEL, tmp_path / "plan.json"
    cli.run("evaluate", write(model), CLUSTER, SEQ, "--batch 32 --layout", layout, "-o", path)
    text = cli.run("export", path, "--format", trainer, "--launcher", launcher).stdout
    plan = read(text, "" if trainer == "megatron" else SEQ, model)
    assert plan["cost"] == json.loads(path.read_text())["cost"]


def test_python_and_a_server(cli, write, serve):
    model, script = write(MODEL), write(f"{RUN} {TP} 2 --num-layers 9", "job.sh")
    plan = sw.evaluate(model, cluster="2x4xH100", from_=script, server=serve()).to_dict()
    assert plan == cli.json("evaluate", model, CLUSTER, "--from", script)
    assert "would overwrite an input" in cli.error(
        "evaluate", model, CLUSTER, "--from", script, "-o", script
    )


def test_a_batch_runs_again_when_a_sourced_file_changes(cli, write, tmp_path):
    write(MODEL)
    write(f"source sizes.sh\n{RUN} {TP} $T", "job.sh")
    job = {"name": "mine", "model": "model.json", "cluster": "2x4xH100", "from": "job.sh"}
    jobs = write(json.dumps(job), "jobs.jsonl")
    for size in (2, 4):
        write(f"T={size}", "sizes.sh")
        cli.run("batch", jobs, "--out", tmp_path / "out")
        [plan] = (tmp_path / "out").glob("mine*.json")
        has(json.loads(plan.read_text()), f"tp={size}")
