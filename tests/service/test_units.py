"""A plan in its users' units: degrees, tokens a second, MFU, days and dollars."""

import json
import math
import re

import grpc
import pytest
from bare_client import BareClient, request_of
from checkout import ROOT

import shardwright as sw

LLAMA = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "vocab_size": 4099,
}
EXPERTS = LLAMA | {
    "model_type": "mixtral",
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
SIZES = "--batch 16 --seq 1024"
JOB = f"--cluster 8xH100 {SIZES}"
DEGREES = ("dp", "tp", "pp", "vpp", "cp", "ep", "zero", "sp")


@pytest.fixture
def model(write):
    return write(LLAMA, "llama.json")


def peak_flops(cluster):
    return sum(
        part["device"]["f16_teraflops"] * 1e12 * math.prod(int(x["size"]) for x in part["levels"])
        for part in cluster["parts"] or [cluster]
    )


def model_flops(plan):
    return plan["cost"]["mfu"] * plan["cost"]["step_seconds"] * peak_flops(plan["cluster"])


@pytest.mark.parametrize(
    ("flags", "devices", "passes"),
    [
        ("--cluster 8xH100 --layout tp=2,pp=2,micro=1,recompute=full", 8, 3),
        ("--cluster 8xH100 --layout tp=2,attention=plain,runtime=nemo --dtype fp8", 8, 3),
        ("--cluster 8xH100 --layout zero=3 --dtype f32", 8, 3),
        ("--cluster 2x4xH100 --layout devices=4", 8, 3),
        ("--cluster 4xH100+4xA100-80GB --layout zero=1", 8, 3),
        ("--cluster 2xH100 --layout dp=2 --inference", 2, 1),
    ],
)
def test_the_units_follow_from_the_step_and_all_devices(cli, model, flags, devices, passes):
    plan = cli.json("evaluate", model, SIZES, flags, "--tokens 15T --price 2.5")
    cost, step = plan["cost"], plan["cost"]["step_seconds"]
    forward = cli.json("inspect", model, SIZES)["forward_matmul_flops"]
    assert model_flops(plan) == pytest.approx(passes * forward)
    assert cost["samples_per_second"] == pytest.approx(16 / step)
    assert cost["tokens_per_second_per_device"] == pytest.approx(16 * 1024 / step / devices)
    seconds = 15e12 / (16 * 1024) * step
    assert cost["training_days"] == pytest.approx(seconds / 86400)
    assert cost["training_dollars"] == pytest.approx(seconds / 3600 * devices * 2.5)


@pytest.mark.parametrize("config", [LLAMA, EXPERTS])
def test_frozen_weights_need_no_products_for_their_gradients(cli, write, config):
    model, frozen = write(config), "--freeze *.mlp.*proj*"
    full, part = (cli.json("evaluate", model, JOB, "--layout zero=1", x) for x in ("", frozen))
    perceptrons = 4 * config.get("num_experts_per_tok", 1) * 3 * 2 * 16 * 1024 * 1024 * 4096
    assert model_flops(full) - model_flops(part) == pytest.approx(perceptrons)


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (LLAMA, "dp=8,zero=0"),
        (LLAMA, "dp=4,tp=2,zero=3"),
        (LLAMA, "dp=2,tp=2,pp=2,vpp=2,sp=1,zero=1,micro_batches=4"),
        (LLAMA, "dp=2,tp=2,cp=2,sp=1,zero=2"),
        (LLAMA, "dp=4,cp=2,cp_mode=ulysses,zero=1"),
        (LLAMA, "dp=8,zero=3,replicate=2"),
        (EXPERTS, "dp=8,ep=4,zero=1"),
        (EXPERTS, "dp=4,tp=2,sp=1,ep=4,etp=1,zero=1"),
    ],
)
def test_a_layouts_degrees_can_be_read_from_its_operators_alone(cli, write, config, layout):
    model, keys = write(config), dict(each.split("=") for each in layout.split(","))
    expected = {key: int(keys.get(key, key not in ("zero", "sp"))) for key in DEGREES}
    plan = cli.json("evaluate", model, JOB, "--layout", layout)
    assert sw.Plan.from_dict(plan).parallelism == expected | {"approximate": False}
    again = cli.json("evaluate", model, JOB, "--plan", write(plan, "plan.json"))
    assert again["parallelism"] == plan["parallelism"]
    del plan["layout"], plan["parallelism"]
    assert sw.Plan.from_dict(plan).parallelism == expected | {"approximate": True}


def test_replicas_with_their_own_meshes_add_up(cli, model):
    flags = "--cluster 4xH100+4xA100-80GB --layout devices=4+4,groups=replicas,tp=1+2"
    degrees = cli.json("evaluate", model, SIZES, flags)["parallelism"]
    assert (degrees["dp"], degrees["approximate"]) == ("6", True)


def test_a_budget_changes_neither_the_search_nor_a_diff(cli, model, write):
    job = f"--cluster 2xH100 {SIZES}"
    plain, priced = (cli.json("plan", model, job, x) for x in ("", "--tokens 1T --price 2"))
    assert "training_days" not in plain["cost"]
    paths = write(plain, "plain.json"), write(priced, "priced.json")
    summary = cli.run("diff", *paths).stdout
    assert "The plans are the same." in summary
    assert summary.count(f"${priced['cost']['training_dollars']:,.0f}") == 2
    del priced["cost"]["training_days"], priced["cost"]["training_dollars"]
    assert priced | {"options": plain["options"]} == plain


def test_every_summary_leads_with_the_units(cli, model, tmp_path):
    path, budget = tmp_path / "plan.json", "--tokens 1T --price 2.5"
    text = cli.run("evaluate", model, JOB, budget, "--layout tp=2,sp=1,zero=1 -o", path).stdout
    plan = sw.Plan.load(path)
    days, error = plan.training_days, plan.expected_error
    lead = [
        "layout dp=4, tp=2, pp=1, cp=1, ep=1, ZeRO 1, sp",
        f"throughput {plan.tokens_per_second_per_device:,.0f} tokens/s a device "
        f"({1024 * plan.samples_per_second:,.0f} in all), MFU {plan.mfu:.1%}",
        f"training time {days:.1f} days for 1T tokens "
        f"({days / (1 + error):.1f} days to {days / (1 - error):.1f} days",
        f"training cost ${plan.training_dollars:,.0f} for 1T tokens",
    ]
    for summary in (text, str(plan), cli.run("explain", path, "--time-limit 1").stdout):
        for line, start in zip(summary.splitlines()[1:], lead, strict=False):
            assert " ".join(line.split()).startswith(start)
    first = cli.run("diff", path, "zero=3").stdout.splitlines()[2].split()
    assert first[:7] == ["first", "4", "2", "1", "1", "1", "1"]
    for verb, flag in (("frontier", "--points 2"), ("scaling", "--nodes 1")):
        done = cli.run(verb, model, "--cluster 2xH100", SIZES, budget, flag, "-o", path)
        cost, row = json.loads(path.read_text())["points"][0]["cost"], done.stdout.splitlines()[2]
        assert f"{cost['tokens_per_second_per_device']:,.0f}  {cost['mfu']:.1%}" in row
        assert f"{cost['training_days']:.1f} days" in row
        assert f"${cost['training_dollars']:,.0f}" in row
        error = json.loads(path.read_text())["points"][0]["expected_error"]
        assert error == pytest.approx(plan.expected_error, rel=0.5)
        assert row.endswith(f"{1 / (1 + error) - 1:+.0%} to {1 / (1 - error) - 1:+.0%}")


def test_a_price_alone_gives_the_cost_of_an_hour_and_of_a_round_amount(model):
    plan = sw.evaluate(model, cluster="8xH100", batch=16, seq=1024, layout="dp=8", price=2.5)
    assert plan.training_days is plan.training_dollars is None
    dollars = 1e9 / plan.tokens_per_second_per_device / 3600 * 2.5
    assert f"${dollars:.2f} for 1B tokens" in str(plan)
    assert "$20.00 an hour" in str(plan)
    mlp = sw.evaluate(ROOT / "examples/mlp.json", cluster="1xH100", layout="dp=1", price=2.5)
    assert mlp.tokens_per_second_per_device is None
    assert re.search(r"samples/s.*\n.* for 1M samples", str(mlp))


def test_a_saved_price_holds_only_for_the_same_device(model):
    job = {"batch": 16, "seq": 1024, "layout": "dp=2", "tokens": "1B", "price": 2}
    plan = sw.evaluate(model, cluster="2xH100", **job)
    assert sw.evaluate(model, cluster="2xH100", plan=plan).training_dollars == plan.training_dollars
    other = sw.evaluate(model, cluster="2xA100-80GB", plan=plan)
    assert other.training_days > plan.training_days
    assert other.training_dollars is None


def test_a_plan_of_the_first_release_gains_the_units_of_its_own_step():
    path = ROOT / "tests/releases/0.1.0/plan.json"
    step, plan = json.loads(path.read_text())["cost"]["step_seconds"], sw.Plan.load(path)
    assert plan.samples_per_second == pytest.approx(4096 / step)
    assert model_flops(plan.to_dict()) == pytest.approx(3 * 2 * 2 * 4096 * 1024 * 8192)
    assert "dp=1, tp=2, pp=1, cp=1, ep=1, ZeRO 0 (approximate" in str(plan)


def test_a_batch_in_tokens_is_the_same_job(cli, model, write):
    job = "--cluster 8xH100 --seq 1024 --layout zero=1"
    plan = cli.json("evaluate", model, job, "--batch-tokens 16384")
    assert plan == cli.json("evaluate", model, job, "--batch 16")
    again = "--cluster 8xH100 --batch-tokens 32768 --plan", write(plan, "plan.json")
    assert cli.json("evaluate", model, *again)["batch"] == "32"
    assert cli.json("inspect", model, "--seq 1024 --batch-tokens 16384") == cli.json(
        "inspect", model, SIZES
    )


@pytest.mark.parametrize(
    ("graph", "flags", "words"),
    [
        ("gpt2", "--seq 1000 --batch-tokens 4096", "give 4000 (--batch 4) or 5000 (--batch 5)"),
        ("gpt2", "--batch-tokens 4096", "--batch-tokens needs --seq"),
        ("gpt2", "--seq 64 --batch 8 --batch-tokens 512", "not both"),
        ("mlp", "--seq 64 --batch-tokens 512", "the model's inputs have none"),
        ("mlp", "--tokens 1B", "needs a model whose inputs have a sequence"),
        ("mlp", "--seq 64 --tokens 1B", "needs a model whose inputs have a sequence"),
    ],
)
def test_tokens_need_a_sequence(cli, graph, flags, words):
    assert words in cli.error(f"plan examples/{graph}.json --cluster 2xH100", flags)


def test_a_server_checks_a_budget_itself(serve):
    with BareClient(serve()) as client:
        for field, value in [
            ("tokens", math.nan),
            ("tokens", -1),
            ("tokens", math.inf),
            ("price", math.nan),
            ("price", -2),
            ("batch_tokens", -8),
        ]:
            request = request_of("plan", str(ROOT / "examples/mlp.json"), "--cluster=2xH100")
            setattr(request.options, field, value)
            with pytest.raises(grpc.RpcError, match=f"--{field.replace('_', '-')} is") as caught:
                client.start("Plan", request).result()
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
