"""The version, help, suggestions and the list of devices."""

import re

import pytest
from checkout import ROOT

import shardwright as sw

JOB = "examples/mlp.json --cluster 8xH100"


def test_the_binary_the_package_and_the_chart_have_one_version(cli):
    assert (
        cli.run("--version").stdout
        == cli.run("version").stdout
        == f"shardwright {sw.__version__}\n"
    )
    chart = (ROOT / "deploy/chart/Chart.yaml").read_text()
    assert re.findall(r'^(?:v|appV)ersion: "?([\d.]+)', chart, re.M) == [sw.__version__] * 2


def test_help_is_a_verb(cli):
    listing = cli.run("help").stdout
    assert listing == cli.run("--help").stdout
    verbs = re.findall(r"^  ([a-z-]+)  ", listing, re.M)
    assert {"plan", "devices", "completion", "help"} <= set(verbs)
    assert "list-flags" not in verbs
    for verb in set(verbs) - {"help"}:
        assert cli.run("help", verb).stdout == cli.run(verb, "--help").stdout != listing


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        ("paln", "plan"),
        ("eval --help", "evaluate"),
        ("help exprot", "export"),
        ("--verison", "--version"),
        ("completion zhs", "zsh"),
        ("plan examples/mlp.json --clustr 8xH100", "--cluster"),
        (f"plan {JOB} --time_limit=3", "--time-limit"),
        (f"plan {JOB} --global-batch-size 8", "--batch"),
        (f"plan {JOB} --fix recompte=full", "recompute"),
        (f"plan {JOB} --fix recompute=ful", "full"),
        (f"plan {JOB} --fix schedule=zero_buble", "zero-bubble"),
        (f"plan {JOB} --settings complie=1", "compile"),
        (f"plan {JOB} --dtype bf61", "bf16"),
        (f"plan {JOB} --grad-dtype fp23", "fp32"),
        (f"plan {JOB} --optimizer adam", "adamw"),
        (f"plan {JOB} --runtime megatorn", "megatron"),
        (f"plan {JOB} --framework torchtitian", "torchtitan"),
        (f"evaluate {JOB} --layout zeor=1", "zero"),
        ("plan examples/mlp.json --cluster 8xA100", "A100-80GB"),
        ("plan examples/mlp.json --cluster 8xH100-80GB", "H100"),
        ("plan examples/mlp.json --cluster 8x4090", "RTX4090"),
        ("plan examples/mlp.json --cluster 8xMI3000X", "MI300X"),
        ("export tests/releases/0.1.0/plan.json --format megatorn", "megatron"),
        ("export tests/releases/0.1.0/plan.json --format megatron --launcher slrum", "slurm"),
    ],
)
def test_a_slip_names_what_was_meant(cli, arguments, meant):
    assert f"did you mean '{meant}'?" in cli.error(arguments)


def test_what_is_close_to_nothing_gets_no_guess(cli):
    for arguments in "xyzzy", f"plan {JOB} --xyzzy", f"plan {JOB} --fix xyzzy=1":
        assert "did you mean" not in cli.error(arguments)
    assert "'--layout'; it is a flag of evaluate" in cli.error("plan", JOB, "--layout tp=2")


def test_the_listed_devices_are_those_that_plans_use(cli, serve):
    server = serve()
    devices = cli.json("devices")["devices"]
    assert devices == cli.json("devices --server", server)["devices"]
    assert devices == sw.devices() == sw.devices(server=server)
    table, help_text = cli.run("devices").stdout, cli.run("help plan").stdout
    for each in devices:
        name = each["name"]
        plan = cli.json(f"evaluate examples/mlp.json --cluster 1x{name} --layout dp=1")
        for key in "memory_gib", "memory_gigabytes_per_second":
            assert plan["cluster"]["device"][key] == each[key]
        assert re.search(rf"^ *{name} +{each['memory_gib']} ", table, re.M)
        assert name in help_text
    peaks = {each["name"]: (each["bf16_teraflops"], each["fp8_teraflops"]) for each in devices}
    assert (peaks["H100"], peaks["A100-80GB"]) == ((989, 1979), (312, 0))
