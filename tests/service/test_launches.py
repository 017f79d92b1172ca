"""A launch's script or job starts the plan's ranks, and users' text reaches them as text."""

import json
import re
import subprocess

import pytest
import yaml
from checkout import ROOT
from launching import LAUNCHERS, evaluated, export, shardwright, start
from mock_hub import put_in_cache

import shardwright as sw

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 128}
LLAMA = SIZES | {"model_type": "llama", "intermediate_size": 96}
JOB = "--batch 16 --seq 32 --runtime megatron"
AWKWARD = (
    'a b\'s "c" $(touch ran) `touch ran` $$ $(PET_NODE_RANK) ${HOME} \\ * #; é: {x}',
    "first\ntouch ran\n#SBATCH --nodes=99\nEND_OF_FILE\t'\\\u2028kind: Other\x85",
)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return evaluated(tmp_path_factory.mktemp("plan"), LLAMA, "2x4xH100", "tp=2,zero=1", JOB)


def launched(plan, launcher, folder, *flags, **options):
    return start(
        export(plan, "megatron", "--launcher", launcher, *flags), launcher, folder, **options
    )


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_node_starts_its_ranks(plan, tmp_path, launcher):
    started = launched(plan, launcher, tmp_path, node=1)
    words = "--nnodes 2 --nproc-per-node 4 --node-rank 1 --master-addr first --master-port 29500"
    assert [started.starter, *started.argv[:11]] == ["torchrun", *words.split(), "pretrain_gpt.py"]
    assert started.env["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert (started.value("--num-layers"), started.value("--train-iters")) == ("2", "100")
    assert "--mock-data" in started.argv


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("text", AWKWARD, ids=["one line", "several"])
def test_text_stays_text(plan, tmp_path, write, launcher, text):
    fields = json.loads(plan.read_text())
    fields["model_name"] = fields["cluster"]["name"] = fields["source"]["hub_name"] = text
    flags = [f"--{x}={text}" for x in ("data", "checkpoints", "script", "job-name")]
    flags += [f"--image={text}"] if launcher == "kubeflow" else []
    script = export(write(fields), "megatron", "--launcher", launcher, *flags)
    started = start(script, launcher, tmp_path)
    values = [started.value(x) for x in ("--data-path", "--tokenizer-model", "--save")]
    assert [started.command[0], *values] == [text] * 4
    assert list(tmp_path.rglob("ran")) == []
    directives = re.findall(r"^#SBATCH (.*)", script, re.M)
    assert all(re.fullmatch(r"--[\w.=-]+", each, re.ASCII) for each in directives)
    assert "--nodes=99" not in directives
    if launcher == "kubeflow":
        job = yaml.safe_load(script)
        assert (job["kind"], job["spec"]["trainer"]["image"]) == ("TrainJob", text)
        assert re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", job["metadata"]["name"])


@pytest.mark.parametrize(
    ("cluster", "layout", "nodes", "each"),
    [
        ("8xH100", "dp=8", "1", "8"),
        ("4x4xH100", "devices=8", "2", "4"),
        ("8xH100", "devices=2", "1", "2"),
    ],
)
def test_it_asks_for_the_devices_that_the_plan_uses(tmp_path, cluster, layout, nodes, each):
    text = export(evaluated(tmp_path, LLAMA, cluster, layout, JOB), "megatron", "--launcher=slurm")
    assert f"--nodes={nodes}\n" in text
    assert f"--gpus-per-node={each}\n" in text
    assert start(text, "slurm", tmp_path).argv[:4] == ["--nnodes", nodes, "--nproc-per-node", each]


def test_a_later_node_must_know_the_first(plan, write):
    script = write(export(plan, "megatron", "--launcher=torchrun"), "train.sh")
    done = subprocess.run(["bash", script], env={"NODE_RANK": "1"}, text=True, capture_output=True)
    assert "MASTER_ADDR: set it to the address of node 0" in done.stderr


def test_the_steps_follow_the_tokens_and_a_scripts_arguments_come_last(tmp_path):
    plan = evaluated(tmp_path, LLAMA, "2xH100", "zero=3", JOB, "--tokens 1M")
    started = launched(plan, "slurm", tmp_path, extra=["--lr", "1 e"])
    assert started.value("--train-iters") == "1954"  # Of 512 tokens each.
    assert started.argv[-2:] == ["--lr", "1 e"]
    assert started.env["CUDA_DEVICE_MAX_CONNECTIONS"] != "1"


def test_without_a_launcher_the_data_and_the_schedule_are_the_users(plan, write):
    path = write(export(plan, "megatron"), "settings.sh")
    show = 'source "$0"; printenv CUDA_DEVICE_MAX_CONNECTIONS; echo "${MEGATRON_ARGS[@]}"'
    words = subprocess.check_output(["bash", "-c", show, path], text=True).split()
    assert words[0] == "1"
    assert {"--tensor-model-parallel-size", "--swiglu"} <= set(words)
    assert not {"--mock-data", "--tokenizer-type", "--lr", "--train-iters"} & set(words)


@pytest.mark.parametrize(
    ("keys", "feature"),
    [
        ({"model_type": "gemma2"}, "norms on both sides"),
        ({"model_type": "bert"}, "a model of the type 'bert'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "the head of"),
        ({"attention_bias": True}, "biases in attention's output"),
        ({"hidden_act": "gelu"}, "the gated activation 'gelu'"),
        ({"rope_scaling": {"type": "longrope"}}, "the rope scaling 'longrope'"),
        ({"rope_scaling": {"rope_type": "llama3", "high_freq_factor": 2}}, "Llama 3's rope"),
    ],
)
def test_a_model_is_never_exported_as_another(tmp_path, keys, feature):
    plan = evaluated(tmp_path, LLAMA | keys, "2xH100", "dp=2", JOB)
    flags = ("export", plan, "--format=megatron")
    assert f"cannot state {feature}" in shardwright(*flags, "--launcher=slurm", code=2).stderr
    done = shardwright(*flags)
    assert feature in done.stderr
    assert "--num-layers" not in done.stdout


def test_a_plan_without_a_config_takes_one(plan, write):
    fields = json.loads(plan.read_text())
    del fields["source"]
    flags = ("export", write(fields, "old.json"), "--format=megatron")
    assert "--tensor-model-parallel-size 2" in shardwright(*flags).stdout
    flags += ("--launcher=torchrun",)
    assert "give --model" in shardwright(*flags, code=2).stderr
    whole = shardwright(*flags, "--model", write(LLAMA)).stdout
    assert whole == export(plan, "megatron", "--launcher=torchrun")
    other = shardwright(*flags, "--model", ROOT / "examples/gpt2.json", code=2)
    assert "that is another model" in other.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format megatron --launcher slurn", "did you mean 'slurm'"),
        ("--format jax --launcher slurm", "are for --format megatron"),
        ("--format megatron --launcher slurm --image x", "needs --launcher kubeflow"),
        ("--format megatron --script x", "--script needs --launcher"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(cli, plan, flags, message):
    assert message in cli.error("export", plan, flags)


def test_python_and_a_server_write_the_same(plan, serve):
    text = export(plan, "megatron", "--launcher=slurm", "--steps=7", "--data", AWKWARD[1])
    options = {"launcher": "slurm", "steps": 7, "data": AWKWARD[1]}
    assert sw.Plan.load(plan).export("megatron", **options, server=serve()) == text


PRIVATE = {"_name_or_path": "/home/me/x", "token": "hf_me", "notes": {"by": "me"}, "paths": ["/me"]}


def test_a_plan_keeps_its_config_with_the_defaults_and_no_private_text(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    given = {"model_type": "Mistral", "Hidden_Size": "64", "rope_scaling": {"type": "linear"}}
    put_in_cache(tmp_path, "some/one", given | {"num_hidden_layers": 1} | PRIVATE)
    source = cli.json("evaluate some/one --cluster 2xH100 --layout dp=2", JOB)["source"]
    config = json.loads(source["config"])
    wanted = {"model_type": "mistral", "hidden_size": 64, "rope_scaling": {"type": "linear"}}
    wanted |= {"num_key_value_heads": 8, "hidden_act": "silu", "tie_word_embeddings": False}
    assert {key: config[key] for key in wanted} == wanted
    assert not PRIVATE.keys() & config.keys()
    assert (source["hub_name"], len(source["revision"])) == ("some/one", 40)


def test_a_module_of_transformers_is_exported_unless_it_was_changed(tmp_path):
    import torch
    from family_configs import module_of

    def planned(module):
        tokens = torch.zeros(2, 32, dtype=torch.long)
        example = {"input_ids": tokens, "labels": tokens}
        return sw.evaluate(module, example, cluster="2xH100", layout="dp=2")

    module = module_of(LLAMA | PRIVATE | {"num_hidden_layers": 1, "rope_theta": 77.0})
    own = planned(module)
    assert not PRIVATE.keys() & json.loads(own.to_dict()["source"]["config"]).keys()
    started = start(own.export("megatron", launcher="torchrun"), "torchrun", tmp_path)
    assert (started.value("--rotary-base"), started.value("--seq-length")) == ("77", "32")
    module.lm_head = torch.nn.Linear(64, 128, device="meta")
    with pytest.raises(sw.BadInputError, match="that is another model"):
        planned(module).export("megatron", launcher="torchrun")
