"""Configs whose type is not built in, which transformers builds."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from checkout import ROOT, slow
from served import is_running, wait_for

import shardwright as sw
from shardwright._capture.config_graph import capture_config
from shardwright._client.binary import find_binary

TEXT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 64}
WIDE = TEXT | {"intermediate_size": 64}
VISION = WIDE | {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {"d_model": 32, "vocab_size": 64, "pad_token_id": 1, "decoder_start_token_id": 2} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 64}.items()
}
OLMO = WIDE | {"model_type": "olmo", "architectures": ["OlmoForCausalLM"], "eos_token_id": 2}
JOB = "--cluster 2xH100 --batch 4 --seq 16"
REMOTE = {
    "model_type": "marked",
    "architectures": ["MarkedForCausalLM"],
    "auto_map": {"AutoConfig": "own.MarkedConfig", "AutoModel": "own.MarkedForCausalLM"},
    "trust_remote_code": True,
}
CODE = """
import pathlib
import torch
import transformers

pathlib.Path({mark!r}).touch()

class MarkedConfig(transformers.PretrainedConfig):
    model_type = "marked"

class MarkedForCausalLM(transformers.PreTrainedModel):
    config_class = MarkedConfig

    def __init__(self, config):
        super().__init__(config)
        self.words, self.head = torch.nn.Embedding(64, 32), torch.nn.Linear(32, 64, bias=False)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.words(input_ids)).flatten(0, 1)
        return {{"loss": torch.nn.functional.cross_entropy(logits, labels.flatten())}}
"""


def graph_of(config, origin="", call=None, **options):
    """What the binary's Python answers, but in this process."""
    usual = {"batch": 4, "seq": 16, "dims": {}, "dtype": "", "inference": False}
    options = usual | {"trust_remote_code": False} | options
    question = {"config": config, "options": options, "call": call, "assume_sizes": False}
    return json.loads(json.dumps(capture_config(question, str(origin), "")))


def inputs_of(graph):
    return {each["name"]: each["shape"][1:] for each in graph["inputs"]}


def of_class(name, model_type, sizes):
    return sizes | {"model_type": model_type, "architectures": [name]}


@pytest.fixture
def stub(tmp_path, monkeypatch):
    """Stands in for Python: it keeps the question and runs `script`. $answer is a descriptor."""

    def stub(script):
        path = tmp_path / "python stub"
        keep = f'cat /dev/fd/$6 >"{tmp_path}/question"; echo >>"{tmp_path}/runs"'
        path.write_text(f"#!/bin/bash\nanswer=$7; {keep}\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("SHARDWRIGHT_PYTHON", str(path))

    stub.question = lambda: json.loads((tmp_path / "question").read_text())
    stub.runs = lambda: len((tmp_path / "runs").read_text())
    return stub


@pytest.fixture(scope="module")
def olmo_graph():
    return graph_of(OLMO)


@pytest.fixture
def olmo(write, stub, olmo_graph):
    """A config, and a Python that answers at once with its graph."""
    stub(f'cat "{write(olmo_graph, "graph.json")}" >&$answer')
    return write(OLMO, "config.json")


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """A folder with code that leaves the file `mark`, whether transformers or Python imports it."""
    folder = tmp_path / "remote"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(REMOTE))
    for name in ("own", "torch", "json"):
        (folder / f"{name}.py").write_text(CODE.format(mark=str(tmp_path / "mark")))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    return folder


def test_the_plan_applies_to_the_module_of_that_config(write, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)  # It is this Python that has transformers.
    path = write(OLMO)
    plan = sw.plan(path, cluster="2xH100", batch=4, seq=16, dtype="fp32", time_limit=1)
    assert "sequence 16" in str(plan)
    model = transformers.AutoModelForCausalLM.from_config(transformers.OlmoConfig(**OLMO))
    tokens = torch.randint(64, (4, 16))
    assert sw.verify(model, {"input_ids": tokens, "labels": tokens}, plan).ok


TOKENS = {"input_ids": ["seq"], "labels": ["seq"]}
LLAVA = {"text_config": WIDE | {"model_type": "llama"}, "vision_config": VISION}
WHISPER = SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10}


@pytest.mark.parametrize(
    ("config", "options", "inputs"),
    [
        (WIDE | {"model_type": "electra"}, {}, TOKENS),
        (
            of_class("ElectraForSequenceClassification", "electra", WIDE),
            {},
            {"input_ids": ["seq"], "labels": []},
        ),
        (
            of_class("BartForConditionalGeneration", "bart", SEQ2SEQ),
            {"dims": {"decoder_seq": 8}},
            {"input_ids": ["seq"], "labels": [8]},
        ),
        (
            of_class("BartForConditionalGeneration", "bart", SEQ2SEQ),
            {"inference": True},
            {"input_ids": ["seq"], "decoder_input_ids": [16]},
        ),
        (
            of_class("Dinov2ForImageClassification", "dinov2", VISION),
            {"seq": 0},
            {"pixel_values": [3, 16, 16], "labels": []},
        ),
        (
            of_class("WhisperForConditionalGeneration", "whisper", WHISPER),
            {},
            {"input_features": [8, 20], "labels": ["seq"]},
        ),
        (
            of_class("BartForConditionalGeneration", "bart", SEQ2SEQ | {"pad_token_id": None}),
            {},
            {"input_ids": ["seq"], "labels": [16], "decoder_input_ids": [16]},
        ),
        (of_class("LlavaForConditionalGeneration", "llava", LLAVA), {}, TOKENS),
        (
            of_class("LlavaForConditionalGeneration", "llava", LLAVA),
            {"dims": {"images": 1}},
            TOKENS | {"pixel_values": [3, 16, 16]},
        ),
    ],
)
def test_each_kind_gets_its_inputs(config, options, inputs, write):
    graph = graph_of(config, **options)
    assert inputs_of(graph) == inputs
    found = sw.inspect(write(graph), inference=options.get("inference"))
    with torch.device("meta"):
        kind = getattr(transformers, config.get("architectures", ["ElectraForMaskedLM"])[0])
        model = kind(kind.config_class.from_dict(dict(config)))
    assert {x["name"] for x in graph["parameters"]} == dict(model.named_parameters()).keys()
    assert ([] in [each["shape"] for each in found["outputs"]]) == ("labels" in inputs)


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (OLMO, {"seq": 0}, "give --seq N"),
        (OLMO, {"dims": {"depth": 2}}, "no such dimension"),
        (WIDE | {"model_type": "electra"}, {"seq": 513}, "maximum of 512"),
        ({"model_type": "olmoo"}, {}, "has no 'olmoo' either"),
        (OLMO | {"architectures": ["pipeline"]}, {}, "has no 'pipeline' either"),
        (OLMO | {"architectures": ["BloomForCausalLM"]}, {}, "not a class of model_type 'olmo'"),
        (OLMO | {"hidden_size": "wide"}, {}, "transformers cannot build the model"),
    ],
)
def test_what_cannot_be_built_says_why(config, options, words):
    with pytest.raises(sw.BadInputError, match=words):
        graph_of(config, **options)


def test_a_config_cannot_ask_for_a_kernel(olmo_graph):
    keys = ("attn_implementation", "_attn_implementation", "_attn_implementation_internal")
    assert graph_of(OLMO | dict.fromkeys(keys, "acme/kernel")) == olmo_graph


def test_every_verb_takes_it(cli, olmo, stub, serve, tmp_path):
    saved = tmp_path / "plan.json"
    plan = cli.json("plan", olmo, JOB, "--dtype BFloat16 -o", saved)
    assert stub.question()["options"]["dtype"] == "bf16"
    assert (plan["options"]["seq"], plan["options"]["dtype"]) == ("16", "")
    assert not any("seq" in each for each in plan["warnings"])
    assert cli.json("plan", olmo, JOB, "--server", serve())["cost"] == plan["cost"]
    assert cli.json("frontier", olmo, JOB, "--points 2")["points"]
    assert cli.json("scaling", olmo, JOB, "--nodes 1")["points"]
    assert "assumed 'seq' = 16" in cli.json("inspect", olmo)["warnings"]
    cli.run("plan", olmo, JOB, "--request", tmp_path / "request")
    assert b"lm_head.weight" in (tmp_path / "request").read_bytes()
    cli.run("export", saved, "--format schedule --model", olmo)
    assert cli.json("evaluate", olmo, "--cluster 2xH100 --plan", saved)["cost"] == plan["cost"]
    asked = stub.question()
    assert graph_of(OLMO, call=asked["call"], **asked["options"]) == graph_of(OLMO)
    cli.run("evaluate", olmo, "--cluster 2xH100 --seq 32 --plan", saved, code=2)
    assert stub.question()["call"] is None


def test_a_table_of_steps_captures_once_for_each_job(cli, olmo, stub, write):
    rows = [f"config.json,4,16,bf16,{layout},0.01" for layout in ("dp=2", "tp=2")]
    rows.append("config.json,4,16,f16,dp=2,0.01")
    table = write("\n".join(["model,batch,seq,dtype,layout,step_seconds", *rows]), "steps.csv")
    cli.run("calibrate", table, "--cluster 2xH100 --trust-remote-code")
    assert stub.runs() == 2
    assert stub.question()["options"]["trust_remote_code"]


def test_a_batch_notices_changed_code_and_retries_for_memory(cli, olmo, stub, write, tmp_path):
    def state():
        jobs = cli.json("batch", tmp_path / "jobs.csv", "--out", tmp_path / "out", "--parallel 2")
        return [each["state"] for each in jobs["jobs"]]

    header = "name,model,cluster,batch,seq,trust_remote_code"
    write(f"{header}\na,config.json,2xH100,4,16,true\nb,config.json,2xH100,4,16,", "jobs.csv")
    fail_once = f'mkdir "{tmp_path}/failed" && echo MemoryError && exit 1'
    stub(f'{fail_once}; cat "{tmp_path}/graph.json" >&$answer')
    assert state() == ["STATE_DONE"] * 2
    write("", "own.py")
    assert state() == ["STATE_DONE", "STATE_KEPT"]


def test_only_this_call_can_allow_remote_code(cli, olmo, stub, serve, tmp_path):
    saved = tmp_path / "plan.json"
    cli.run("plan", olmo, JOB, "--trust-remote-code --server", serve(), "-o", saved)
    assert stub.question()["options"]["trust_remote_code"]
    assert stub.runs() == 1  # The server has the same Python, and has not run it.
    for words in [
        ("evaluate", olmo, "--cluster 2xH100 --plan", saved),
        ("export", saved, "--format schedule --model", olmo),
    ]:
        cli.run(*words)
        assert not stub.question()["options"]["trust_remote_code"]
        cli.run(*words, "--trust-remote-code")
        assert stub.question()["options"]["trust_remote_code"]


def test_false_does_not_allow_remote_code(cli, olmo, stub):
    cli.run("inspect", olmo, "--trust-remote-code=false")
    assert not stub.question()["options"]["trust_remote_code"]
    with pytest.raises(sw.BadInputError, match="give True or False"):
        sw.inspect(olmo, trust_remote_code="false")


def test_remote_code_runs_only_if_trusted(remote, tmp_path):
    with pytest.raises(sw.BadInputError, match="--trust-remote-code"):
        graph_of(REMOTE, remote)
    graph_of(OLMO | {"auto_map": REMOTE["auto_map"]}, remote)
    built_in = json.loads((ROOT / "examples/gpt2.json").read_text())
    (remote / "gpt2.json").write_text(json.dumps(built_in | {"auto_map": REMOTE["auto_map"]}))
    sw.inspect(remote / "gpt2.json", trust_remote_code=True)
    assert not (tmp_path / "mark").exists()

    # With no PYTHONPATH to the package, and from where `import json` would find the model's file.
    environment = os.environ | {"PYTHONPATH": "", "SHARDWRIGHT_PYTHON": sys.executable}
    command = [find_binary(), "inspect", ".", "--json", "--trust-remote-code"]
    done = subprocess.run(command, cwd=remote, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(json.loads(done.stdout)["parameter_count"]) == 2 * 64 * 32
    assert (tmp_path / "mark").exists()


@slow
def test_remote_code_comes_from_the_configs_commit(cli, hub, tmp_path):
    commit = hub.publish("acme/own", REMOTE, code={"own.py": CODE.format(mark=str(tmp_path / "m"))})
    assert "--trust-remote-code" in cli.error("inspect acme/own")
    assert hub.methods() == "HEAD GET"
    cli.run("inspect acme/own --trust-remote-code")
    assert {path for _, path, _ in hub.requests if ".py" in path} == {
        f"/acme/own/resolve/{commit}/own.py"
    }


def test_without_its_libraries_the_message_says_what_to_install(cli, remote, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    monkeypatch.setenv("PYTHONPATH", str(remote))  # Which has a torch.py.
    monkeypatch.setenv("SHARDWRIGHT_PYTHON", str(tmp_path / "bare/bin/python"))
    assert "pip install torch transformers" in cli.error("inspect", remote)
    assert not (tmp_path / "mark").exists()
    alone = shutil.copy(find_binary(), tmp_path)
    done = subprocess.run([alone, "inspect", remote], capture_output=True, text=True)
    assert "lacks the shardwright package" in done.stderr
    monkeypatch.setenv("SHARDWRIGHT_PYTHON", str(tmp_path / "absent"))
    assert "pip install torch transformers" in cli.error("inspect", remote)


def test_what_is_wrong_is_said_before_python_starts(cli, olmo, tmp_path):
    assert "give --batch N" in cli.error("plan", olmo, "--cluster 2xH100")
    assert "--dtype is 'i8'" in cli.error("plan", olmo, JOB, "--dtype i8")
    assert "--mtp" in cli.error("plan", olmo, JOB, "--mtp 1")
    assert "--mtp is 1" in cli.error("inspect examples/mlp.json --mtp 1")
    assert not (tmp_path / "runs").exists()


def test_a_config_that_an_old_transformers_saved_with_infinity(cli, olmo, stub, write):
    numbers = {"limit": [0.0, float("inf")], "note": 'a "NaN"', "least": -float("inf")}
    cli.run("inspect", write(json.dumps(OLMO | numbers).encode("utf-16")))
    assert stub.question()["config"] == OLMO | numbers
    assert "allows no Infinity" in cli.error("inspect", write('{"ops": [Infinity]}'))


def test_capture_is_not_timed_and_ends_with_the_command(cli, olmo, stub, tmp_path):
    stub(f'sleep 4.5; cat "{tmp_path}/graph.json" >&$answer')
    cli.run("plan", olmo, JOB, "--time-limit 3")
    stub("echo 'Segmentation fault'; exit 139")
    assert "exited with 139, after 'Segmentation fault'" in cli.error("inspect", olmo)
    stub(f'echo $$ >"{tmp_path}/new"; mv "{tmp_path}/new" "{tmp_path}/pid"; exec sleep 600')
    with subprocess.Popen(["shardwright", "inspect", olmo]) as process:
        wait_for((tmp_path / "pid").exists, "Python's start")
        process.kill()
    wait_for(lambda: not is_running(int((tmp_path / "pid").read_text())), "Python's end")
