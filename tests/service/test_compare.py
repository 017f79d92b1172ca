"""`compare`: one job on several clusters."""

import json
import math
from xml.etree import ElementTree

import grpc
import pytest
from bare_client import BareClient, request_of
from checkout import ROOT
from test_units import LLAMA

import shardwright as sw

SIZES = {"batch": 8, "seq": 1024, "fix": "pp=1,offload=none"}
JOB = " ".join(f"--{key} {value}" for key, value in SIZES.items())
H100 = {"device": {"name": "H100"}, "levels": [{"size": 1}]}
TINY = H100 | {"device": {"name": "H100", "memory_gib": 2}}


@pytest.fixture
def model(write):
    return write(LLAMA, "llama.json")


def offers(*texts):
    return [f"--cluster={text}" for text in texts]


@pytest.mark.parametrize("framework", ["", "--framework megatron"])
def test_each_row_is_the_plan_of_its_cluster(cli, model, framework):
    job = JOB, framework, "--tokens 1T"
    clusters = offers("2xH100", "1xA100-80GB@1.2")
    rows = cli.json("compare", model, *clusters, *job, "--price 2.5")["clusters"]
    for row, (cluster, price) in zip(rows, [("2xH100", 2.5), ("1xA100-80GB", 1.2)], strict=True):
        plan = cli.json("plan", model, *job, f"--cluster {cluster} --price {price}")
        dollars = plan["cost"].pop("training_dollars")
        assert row["cost"].pop("training_dollars") == pytest.approx(dollars)
        assert (row["cluster"], row["price"], row["cost"]) == (cluster, price, plan["cost"])
        assert (row["parallelism"], row["layout"]) == (plan["parallelism"], plan["layout"])
        assert row["expected_error"] == plan["accuracy"]["expected_error"]


def test_the_cheapest_that_meets_the_deadline_is_marked(model):
    def compare(days=None):
        clusters = ["1xH100@9", "1xA100-40GB@1", "1xH100@8", "1xH100@8"]
        deadline = days and f"{days:.6f}d"
        found = sw.compare(model, cluster=clusters, tokens="1T", deadline=deadline, **SIZES)
        return found["clusters"], [row["cheapest"] for row in found["clusters"]], str(found)

    rows, marks, text = compare()
    assert marks == [False, True, False, False]
    assert "meets_deadline" not in rows[0]
    fast, slow = (row["cost"]["training_days"] for row in rows[:2])
    assert 1.2 * fast < slow

    rows, marks, text = compare(10 * slow)
    assert marks == [False, True, False, False]
    assert "may miss" not in text
    rows, marks, text = compare(1.01 * slow)
    assert marks == [False, True, False, False]
    assert "may miss the deadline" in text
    rows, marks, text = compare(0.99 * slow)
    assert marks == [False, False, True, False]
    assert [row["meets_deadline"] for row in rows] == [True, False, True, True]
    assert " is 1xH100 (number 3): " in text
    assert "1xA100-40GB costs less, and misses by less than the expected error" in text
    rows, marks, text = compare(0.99 * fast)
    assert not any(marks)
    assert "No cluster meets the deadline" in text
    assert "misses by less than" in text
    assert "misses by less than" not in compare(0.1 * fast)[2]


def test_a_cluster_that_cannot_take_the_job_is_a_row(cli, model, write, tmp_path):
    tiny, plot, saved = write(TINY, "tiny.json"), tmp_path / "plot.svg", tmp_path / "saved.json"
    flags = JOB, "--dtype fp8 --tokens 1T --price 2 --deadline 900d --plot", plot, "-o", saved
    done = cli.run("compare", model, *offers("1xA100-80GB", tiny), *flags, code=3)
    assert "fits on none" in done.stdout
    assert not plot.exists()
    assert not saved.exists()
    done = cli.run("compare", model, *offers("1xA100-80GB", tiny, "1xH100"), *flags)
    refused, full, good = json.loads(saved.read_text())["clusters"]
    assert "has no fp8 matrix products" in refused["error"]
    assert refused["error"] in done.stdout
    assert "training_days" not in full["cost"]
    for key in ("fits", "meets_deadline", "cheapest"):
        assert [row[key] for row in (refused, full, good)] == [False, False, True]
    assert "no fp8" in cli.error("compare", model, *offers("1xA100-80GB", "1xV100-32GB"), *flags)


def test_the_plots_put_each_cluster_at_its_time_and_cost(cli, model, tmp_path):
    plot, saved, name = tmp_path / "plot.svg", tmp_path / "saved.json", "<b>&\"x'"
    clusters = offers(f"{name}=1xH100@9", "1xA100-40GB@1", "2xH100")
    done = cli.run("compare", model, *clusters, JOB, "--tokens 1T --plot", plot, "-o", saved)
    assert "no price for '2xH100'" in done.stderr
    costs = [row["cost"] for row in json.loads(saved.read_text())["clusters"]]
    assert "training_dollars" not in costs[2]
    svg = ElementTree.parse(plot).getroot()
    assert name in svg.itertext()
    x0, y0 = (float(svg.find(".//{*}line").get(key).rstrip("%")) for key in ("x1", "y1"))
    (x1, y1), (x2, y2) = (
        (float(each.get("cx").rstrip("%")) - x0, y0 - float(each.get("cy")))
        for each in svg.findall(".//{*}circle")
    )
    times, dollars = (
        costs[0][key] / costs[1][key] for key in ("training_days", "training_dollars")
    )
    assert (x1 / x2, y1 / y2) == pytest.approx((times, dollars), rel=0.01)
    lines = [line.partition("|")[2] for line in done.stdout.splitlines() if "|" in line]
    (up1, x1), (up2, x2) = (
        next((len(lines) - i, line.index(mark) + 1) for i, line in enumerate(lines) if mark in line)
        for mark in ("1", "2*")
    )
    assert x1 == pytest.approx(x2 * times, abs=1)
    assert up2 == pytest.approx(up1 / dollars, abs=1)


def test_times_that_lie_far_apart_are_plotted_by_their_ratios(cli, model, tmp_path):
    clusters, plot = offers("1xB200@6", "1xA100-40GB@2", "1xL4@0.5"), tmp_path / "plot.svg"
    rows = cli.json("compare", model, *clusters, JOB, "--tokens 1T --plot", plot)["clusters"]
    svg = ElementTree.parse(plot).getroot()
    assert "(logarithmic time)" in svg.find("{*}title").text
    x1, x2, x3 = sorted(float(x.get("cx").rstrip("%")) for x in svg.findall(".//{*}circle"))
    t1, t2, t3 = sorted(math.log(row["cost"]["training_days"]) for row in rows)
    assert (x2 - x1) / (x3 - x1) == pytest.approx((t2 - t1) / (t3 - t1), abs=0.001)


def test_a_price_is_told_from_a_path_and_shared_over_the_parts(cli, write, tmp_path):
    (tmp_path / "me@host").mkdir()
    paths = [write(H100, name) for name in ("me@host/c.json", "c@3", "a=b+c@d.json")]
    clusters = [*paths, *(f"{each}@$1.50" for each in paths), "1xH100+1xH200@2", "1xH100@4+3xL4@1"]
    rows = cli.json("compare examples/mlp.json", *offers(*clusters))["clusters"]
    assert [row.get("price") for row in rows] == [None] * 3 + [1.5] * 3 + [2, 1.75]
    names = [*map(str, paths * 2), "1xH100+1xH200", "1xH100+3xL4"]
    assert [row["cluster"] for row in rows] == names
    # Without tokens, it is the cheapest for each sample.
    costs = [
        x.get("price", math.inf) * int(x["devices"]) / x["cost"]["samples_per_second"] for x in rows
    ]
    assert [row["cheapest"] for row in rows].index(True) == costs.index(min(costs))
    assert "overwrite an input" in cli.error(
        "compare examples/mlp.json", *offers(clusters[3]), "--plot", paths[0]
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--cluster 2xH100 --deadline 30d", "--deadline needs --tokens"),
        ("--cluster 2xH100 --tokens 1T", "inputs have a sequence"),
        ("--cluster 2xH100 --cluster 2xH10", "2xH10: "),
        ("--cluster 2xH100@", "2xH100@: its price is ''"),
        ("--cluster 2xH100@0", "its price is '0'"),
        ("--cluster 2xH100@3+2xL4", "give every part a price"),
        ("--cluster me@host/absent.json", "me@host/absent.json: there is no such file"),
        ("--cluster 2xH100 --plot /dev/null", "it needs --price"),
        ("--cluster 2xH100 --dim t=1", "examples/mlp.json: --dim 't'"),
        ("--cluster 1xH100 " * 65, "give from 1 to 64"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_is_an_error_and_no_row(cli, flags, words):
    assert words in cli.error("compare examples/mlp.json", flags)


def test_python_takes_pairs_and_dicts(tmp_path):
    clusters = [("2xH100", 3), H100, (H100 | {"name": "ours"}, 0.1)]
    found = sw.compare(ROOT / "examples/mlp.json", cluster=clusters, plot=tmp_path / "plot.svg")
    rows = [(row["cluster"], row.get("price"), row["cheapest"]) for row in found["clusters"]]
    assert rows == [("2xH100", 3, False), ("cluster 2", None, False), ("ours", 0.1, True)]
    assert "The cheapest is ours" in str(found)
    assert "ours" in (tmp_path / "plot.svg").read_text()
    none = sw.compare(ROOT / "examples/mlp.json", cluster=["1xH100"], memory="1MiB")
    assert not none["clusters"][0]["fits"]
    with pytest.raises(sw.BadInputError, match="give a list"):
        sw.compare(ROOT / "examples/mlp.json", cluster="8xH100")


def test_a_server_gives_the_same_answer_and_checks_the_request(cli, model, serve):
    address = serve()
    words = [str(model), *offers("2xH100", "1xL4@1"), *JOB.split(), "--tokens=1B", "--deadline=1d"]
    here, there = (cli.run("compare", *words, x) for x in ("", f"--server {address}"))
    assert (there.stdout, there.stderr) == (here.stdout, here.stderr)
    with BareClient(address) as client:
        assert len(client.start("Compare", request_of("compare", *words)).result().clusters) == 2
        for spoil, message in [
            (lambda x: setattr(x, "deadline_seconds", math.nan), "--deadline is nan"),
            (lambda x: setattr(x.offers[1], "price", -1), "1xL4: its price is -1"),
            (lambda x: x.ClearField("offers"), "there are 0 clusters"),
            (lambda x: x.request.cluster.CopyFrom(x.offers[0].cluster), "as one of the offers"),
        ]:
            request = request_of("compare", *words)
            spoil(request)
            with pytest.raises(grpc.RpcError, match=message):
                client.start("Compare", request).result()
