"""Counts, durations and prices, as people write them."""

import pytest
from bare_client import request_of
from checkout import ROOT

import shardwright as sw

MODEL = str(ROOT / "examples/gpt2.json")
JOB = "examples/gpt2.json --cluster 8xH100"


def options_of(*flags):
    return request_of("plan", MODEL, "--cluster=8xH100", *flags).options


@pytest.mark.parametrize(
    ("field", "value", "spellings"),
    [
        ("seq", 131_072, ["128k", "128K", "128Ki", "131_072", "131,072", "128 k tokens"]),
        ("batch", 524_288, ["0.5M", "512k", "524288.0"]),
        ("batch", 1000, ["1e3", "1,000"]),
        ("tokens", 15e12, ["15T", "15t", "15e12", "15000B", "15000000000000.0", "15 trillion"]),
        ("tokens", 1.1e12, ["1.1T", "1100B tokens"]),
        ("tokens", 500_000, ["500k", "0.5m"]),
        ("price", 2.5, ["2.5", "$2.50", "2.5/h"]),
    ],
)
def test_each_spelling_gives_its_number(field, value, spellings):
    for text in spellings:
        assert getattr(options_of(f"--{field}={text}"), field) == value, text


def test_a_batch_may_be_in_tokens(cli):
    for flag in "--batch-tokens=4M", "--batch=4Mtok", "--batch=4Mtokens", "--batch=4M tokens":
        options = options_of(flag, "--seq=1k")
        assert (options.batch, options.batch_tokens) == (0, 4 << 20)
    plan = cli.json("evaluate", JOB, "--seq 1k --batch 4Mtok --layout micro=0.25k")
    assert (plan["batch"], int(plan["micro_batches"])) == ("4096", 2)
    assert not any("counts samples" in each for each in plan["warnings"])
    bare = cli.run("evaluate", JOB, "--seq 1k --batch 4M --layout micro=64k")
    assert "for a batch of 4,194,304 tokens, give --batch-tokens 4194304" in bare.stderr


def test_other_counts_take_suffixes(cli):
    assert options_of("--dim=seq=2k").dims == {"seq": 2048}
    series = request_of("scaling", MODEL, "--cluster=2kx8xH100", "--nodes=3,1k", "--nodes=2k")
    assert list(series.nodes) == [3, 1024, 2048]
    assert series.request.cluster.levels[1].size == 2048
    relu = "operator relu --cluster 8xH100 --input"
    assert cli.json(relu, "2kx4k") == cli.json(relu, "2048x4096")


def test_a_deadline_has_a_unit(cli):
    job = [MODEL, "--cluster=8xH100", "--tokens=1T"]
    hours = {"30d": 720, "1.5 days": 36, "1d12h": 36, "2w": 336, "90min": 1.5, "3600s": 1}
    for text, value in hours.items():
        assert request_of("compare", *job, f"--deadline={text}").deadline_seconds == value * 3600
    for text in "30", "0d", "3M", "5ms", "1d12", "d":
        assert "give a positive time with its unit" in cli.error(
            "compare", *job, "--deadline", text
        )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--seq 8q", "--seq is '8q'; give a whole number from 1"),
        ("--seq k", "--seq is 'k'"),
        ("--seq 1.000", "--seq is '1.000'"),
        ("--batch 1B", "--batch is '1B'"),
        ("--batch 4.2Mtok", "--batch is '4.2M'; that lies between 4404019 and 4404020"),
        ("--batch 4Mtok --batch-tokens 4M", "both give the batch"),
        ("--batch 9223372036854775808", "too large"),
        ("--seq 9000000000G", "too large"),
        ("--tokens 1e400", "too large"),
        ("--tokens 1,500T", "--tokens is '1,500T'"),
        ("--tokens 0", "--tokens is '0'"),
        ("--price .50", "what a shell leaves of $2.50"),
        ("--price 2,5", "--price is '2,5'"),
    ],
)
def test_nonsense_is_refused(cli, flags, words):
    assert words in cli.error("plan", JOB, flags)


def test_choices_may_be_repeated(cli):
    job = {"cluster": "2xH100", "batch": "8", "seq": "0.125k"}
    listed = sw.plan(
        MODEL, **job, fix=["tp=2", {"zero": 0}, "TP=2"], settings=["compile=1", "overlap=none"]
    )
    flags = "examples/gpt2.json --cluster 2xH100 --batch 8 --seq 128"
    joined = cli.json("plan", flags, "--fix tp=2,zero=0 --settings compile=1,overlap=none")
    repeated = cli.json(
        "plan", flags, "--fix tp=2 --fix zero=0 --settings compile=1 --settings overlap=none"
    )
    assert repeated == joined
    assert listed.to_dict()["cost"] == joined["cost"]
    assert "tp is given twice, as 2 and as 1" in cli.error("plan", flags, "--fix tp=2 --fix tp=1")


def test_a_module_is_captured_at_such_sizes():
    import torch

    model, example = torch.nn.Linear(4, 4), torch.zeros(2, 16, 4)

    def sizes(**keywords):
        graph = sw.capture(model, example, **keywords).to_dict()
        return int(graph["dims"][0]["example"]), graph["inputs"][0]["shape"][1]

    assert sizes(batch="1k", seq="2k") == (1024, 2048)
    assert sizes(batch="4M tokens", seq="8k") == (512, 8192)
    plan = sw.evaluate(model, example, cluster="2xH100", layout="dp=2", batch_tokens="1k")
    assert int(plan.to_dict()["batch"]) == 64
    for keywords, words in ({"batch_tokens": 100}, "multiple"), ({"seq": "8q"}, "'8q'"):
        with pytest.raises(sw.BadInputError, match=words):
            sizes(**keywords)
