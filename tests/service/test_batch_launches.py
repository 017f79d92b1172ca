"""Jobs of a batch that have a budget, are evaluated, or are exported."""

import csv
from pathlib import Path

import pytest
from batches import Batch, job

LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 1024,
}
LAYOUT = "tp=2,micro=1,zero=1,runtime=megatron"
SCRIPT = """source sizes.sh
torchrun --nproc_per_node 4 pretrain_gpt.py --tensor-model-parallel-size $TP --bf16 \\
  --micro-batch-size 1 --global-batch-size 8 --seq-length 1024
"""


@pytest.fixture
def batch(cli, write, tmp_path):
    write(LLAMA, "llama.json")
    return Batch(cli, tmp_path)


def llama(name, **keys):
    return job(name, model="llama.json", cluster="4xH100", **keys)


def sized(name, **keys):
    return llama(name, seq="1k", batch_tokens="8k", **keys)


def test_the_summary_is_in_the_plans_units(batch):
    batch.write(
        sized(
            "searched", tokens="15T", price="$2.50", framework="megatron", fix=["tp=2", {"pp": 1}]
        ),
        sized("given", layout=LAYOUT, time_limit=5),
        sized("tight", layout=LAYOUT, memory="1MiB"),
        job("plain"),
    )
    summary = batch.folder / "summary.csv"
    rows = batch.jobs("--summary", summary)
    plan = batch.plan("searched")
    assert (plan["trainer"], plan["batch"], plan["options"]["tokens"]) == ("megatron", "8", 15e12)
    with summary.open(newline="") as file:
        cells = list(csv.DictReader(file))
    released = "line name state step_seconds peak_memory_bytes search_seconds mesh plan_file"
    assert list(cells[0])[:10] == [*released.split(), "warnings", "error"]
    for key in "tokens_per_second_per_device", "mfu", "training_days", "training_dollars":
        assert rows[0][key] == plan["cost"][key] == pytest.approx(float(cells[0][key]))
    assert rows[1]["layout"] == cells[1]["layout"]
    assert rows[1]["layout"].startswith("dp=2, tp=2")
    assert [each["fits"] for each in cells] == ["true", "true", "false", "true"]
    assert cells[1]["training_days"] == cells[3]["tokens_per_second_per_device"] == ""
    table = batch.run().stdout.splitlines()
    assert all(each in table[1] for each in ("kept", "tp=2", "%", "$"))
    assert "does not fit" in table[3]

    batch.file.write_text(
        "name,model,cluster,seq,batch_tokens,tokens,price,framework,fix\n"
        'searched,llama.json,4xH100,1024,8192,1.5E+13,2.5,megatron,"tp=2,pp=1"\n'
    )
    assert batch.states() == "kept"
    batch.file.write_text(batch.file.read_text().replace("2.5", "5"))
    assert batch.jobs()[0]["training_dollars"] == pytest.approx(2 * rows[0]["training_dollars"])


def test_a_job_follows_its_trainers_file(cli, batch, write, serve):
    script, sizes, server = write(SCRIPT, "train.sh"), write("TP=2", "sizes.sh"), serve()
    batch.write(llama("a", **{"from": "train.sh"}))
    assert batch.jobs("--server", server)[0]["layout"].startswith("dp=2, tp=2")
    assert batch.states("--server", server) == "kept"
    sizes.write_text("TP=4")
    assert batch.jobs()[0]["layout"].startswith("dp=1, tp=4")
    script.write_text(SCRIPT.replace("$TP", "1"))
    assert batch.jobs()[0]["layout"].startswith("dp=4, tp=1")
    for file in script, sizes:
        assert "would overwrite" in batch.run("--summary", file, code=2).stderr
    evaluate = "evaluate", batch.folder / "llama.json", "--cluster 4xH100 --from", script
    assert "would overwrite" in cli.error(*evaluate, "-o", sizes)


def test_an_export_follows_its_plan_and_its_own_keys(cli, batch):
    keys = {"layout": LAYOUT, "export": "megatron", "launcher": "slurm", "data": "-a $b"}
    plan, script = batch.out / "a.plan.json", batch.out / "a.megatron.sbatch"
    batch.write(sized("a", steps="2k", **keys))
    assert batch.jobs()[0]["export_file"] == str(script)
    flags = "--format megatron --launcher slurm --job-name a --steps 2k"
    first = cli.run("export", plan, flags, Path("--data=-a $b")).stdout
    assert script.read_text() == first
    assert batch.states() == "kept"

    written = plan.stat().st_mtime_ns
    batch.write(sized("a", steps=77777, **keys))
    assert batch.states() == "done"
    assert "77777" in script.read_text()
    assert plan.stat().st_mtime_ns == written
    assert batch.files() == [script.name, plan.name]

    script.write_text("edited")
    assert [batch.states(), batch.states()] == ["done", "kept"]
    assert script.with_suffix(".sbatch.stale").read_text() == "edited"

    batch.write(sized("a", **keys | {"layout": "tp=3"}))
    assert batch.states(code=1) == "failed"
    assert not script.exists()


def test_a_bad_export_or_evaluation_costs_only_its_job(batch):
    bad = [
        (sized("format", export="../megatorn"), "export is '../megatorn'"),
        (sized("launcher", export="megatron", launcher="slrum"), "did you mean 'slurm'"),
        (sized("steps", export="megatron", steps="many"), "--steps is 'many'"),
        (sized("alone", launcher="slurm"), "'launcher' needs the key 'export'"),
        (sized("both", layout=LAYOUT, fix="pp=1"), "'fix' is for a search"),
        (sized("absent", **{"from": "absent.sh"}), "absent.sh: cannot read"),
        (job("refused", export="onnx"), "export: "),
    ]
    batch.write(*(line for line, _ in bad), job("good", export="JAX"))
    for row, (_, words) in zip(batch.jobs(code=1), bad, strict=False):
        assert row["state"] == "STATE_FAILED"
        assert words in row["error"]
    assert batch.files() == ["good.jax.json", "good.plan.json", "refused.plan.json"]
