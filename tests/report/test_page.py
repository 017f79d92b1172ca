"""The report as text. test_browser.py has it in a browser."""

import html
import json
import re
from html.parser import HTMLParser

import pytest
from plans import HOSTILE, JOB

import shardwright as sw


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def after(self, text):
        return self.texts[self.texts.index(text) + 1]


def test_the_summary_comes_first_and_has_the_plans_numbers(cli, config, tmp_path):
    plan = cli.json("plan", config, JOB, "--mesh 2x4 -o", tmp_path / "plan.json")
    assert cli.run("report", tmp_path / "plan.json", "-o", tmp_path / "plan.html").stdout == ""
    page = Page((tmp_path / "plan.html").read_text())
    sections = [attributes["id"] for tag, attributes in page.tags if tag == "section"]
    assert sections == ["summary", "mesh", "step", "collectives", "model"]
    step = plan["cost"]["step_seconds"]
    assert page.after("Step time") == f"{step * 1e3:.2f} ms"
    assert page.after("Tokens a second a device") == f"{round(16 * 2048 / 8 / step):,}"
    assert page.after("Layout").startswith(f"dp={plan['parallelism']['dp']}, tp=")
    flops = cli.json("inspect", config, "--batch 16 --seq 2048")["forward_matmul_flops"]
    peak = 8 * plan["cluster"]["device"]["f16_teraflops"] * 1e12
    assert page.after("Model FLOPs utilisation") == f"{3 * flops / peak / step:.1%}"
    assert plan["baselines"]
    assert {each["name"] for each in plan["baselines"]} <= set(page.texts)
    assert set(plan["warnings"]) <= set(page.texts)


def test_the_best_of_each_trainer_is_shown(cli, config, tmp_path):
    plan = cli.json(
        "plan", config, "--cluster 2xH100 --batch 4 --seq 512 -o", tmp_path / "plan.json"
    )
    page = Page(cli.run("report", tmp_path / "plan.json").stdout)
    assert [each["name"] for each in plan["trainers"]] == ["megatron", "torchtitan"]
    for each in plan["trainers"]:
        mfu = plan["cost"]["mfu"] * plan["cost"]["step_seconds"] / each["step_seconds"]
        start = page.texts.index(each["layout"])
        time, _, shown = page.texts[start + 1 : start + 4]
        assert (time, shown) == (f"{each['step_seconds'] * 1e3:.2f} ms", f"{mfu:.1%}")


def test_a_budget_is_shown_with_its_range(cli, evaluated):
    path = evaluated(flags="--tokens 2T --price 3")
    plan, page = json.loads(path.read_text()), Page(cli.run("report", path).stdout)
    days, error = plan["cost"]["training_days"], plan["accuracy"]["expected_error"]
    assert page.after("Time for 2T tokens") == f"{days:.1f} days"
    assert page.after(f"{days:.1f} days").startswith(
        f"{days / (1 + error):.1f} days to {days / (1 - error):.1f} days"
    )
    assert page.after("Cost of 2T tokens") == f"${days * 24 * 8 * 3:,.0f}"


def test_a_comparison_is_drawn_if_given(cli, evaluated, comparison, hostile_plan):
    path = evaluated()
    page = Page(cli.run("report", path, "--compare", comparison).stdout)
    tags = [tag for tag, _ in page.tags]
    assert "img" not in tags
    assert tags.count("script") == 1
    assert tags.count("circle") == 3
    assert HOSTILE in page.texts
    assert {"* cheapest on time", "misses the deadline", "does not fit"} <= set(page.texts)
    saved = json.loads(comparison.read_text())
    assert Page(sw.Plan.load(path).report(compare=saved)).texts == page.texts
    assert "it has no clusters" in cli.error("report", path, "--compare", path)
    assert "is for the model 'llama'" in cli.error("report", hostile_plan, "--compare", comparison)
    saved["clusters"][0] |= {"price": 1e308, "expected_error": 1e308}
    saved["clusters"][1] |= {"devices": -1}
    assert [tag for tag, _ in Page(sw.Plan.load(path).report(compare=saved)).tags].count(
        "circle"
    ) == 1


def test_layers_are_folded_and_redistributions_evaluated(cli, evaluated):
    text = cli.run("report", evaluated()).stdout
    page = Page(text)
    assert any(re.fullmatch(r"model\.layers\.\{0-7\}\.mlp\.down_proj.*", t) for t in page.texts)
    assert "reduce-scatter, forward " in page.texts
    assert not [each for _, each in page.tags if "src" in each]
    assert all(each["href"].startswith("#") for _, each in page.tags if "href" in each)
    assert "url(" not in text


def test_a_group_is_drawn_on_the_links_that_it_crosses(cli, evaluated):
    page = Page(cli.run("report", evaluated()).stdout)
    assert page.after("pp = 2").startswith("over the network link")
    assert page.after("tp = 2") == "over the node link, 450 GB/s"


def test_names_stay_text(cli, hostile_plan):
    page = Page(cli.run("report", hostile_plan).stdout)
    tags = [tag for tag, _ in page.tags]
    assert "img" not in tags
    assert tags.count("script") == 1
    assert HOSTILE in page.texts


def test_fronts_are_drawn_if_given(cli, tmp_path):
    job = {"cluster": "2x2xH100", "fix": "pp=1"}
    plan = sw.plan("examples/mlp.json", **job)
    frontier, scaling = (
        sw.frontier("examples/mlp.json", **job),
        sw.scaling("examples/mlp.json", **job),
    )
    text = plan.report(tmp_path / "plan.html", frontier=frontier, scaling=scaling)
    assert text == (tmp_path / "plan.html").read_text()
    dots = [each for _, each in Page(text).tags if each.get("class") == "dot"]
    assert len(dots) == len(frontier["points"]) + len(scaling["points"])
    plan.save(tmp_path / "plan.json")
    wrong = cli.error("report", tmp_path / "plan.json", "--frontier", tmp_path / "plan.json")
    assert "not a front" in wrong
    with pytest.raises(sw.BadInputError, match="a point on 2 devices, and the plan is for 4"):
        plan.report(frontier={"points": scaling["points"]})
    with pytest.raises(sw.BadInputError, match="for the model 'other', and the plan for 'mlp'"):
        plan.report(scaling=scaling | {"model_name": "other"})
    assert frontier["model_name"] == scaling["model_name"] == "mlp"
    assert "html" not in cli.json("report", tmp_path / "plan.json", "-o", tmp_path / "plan.html")


def test_a_notebook_shows_the_same_page(hostile_plan):
    plan = sw.Plan.load(hostile_plan)
    [(tag, attributes)] = Page(plan._repr_html_()).tags
    assert (tag, attributes["sandbox"]) == ("iframe", "allow-scripts")
    assert attributes["srcdoc"] == plan.report()


def test_a_long_step_is_shortened_and_says_so(cli, evaluated):
    path = evaluated("pp=2,micro=1", "--cluster 2xH100 --batch 100000 --seq 64")
    text = cli.run("report", path).stdout
    assert len(text) < 1e6
    assert "of the 100000 micro-batches are drawn" in html.unescape(text)
    assert "of the 100000 micro-batches" in cli.run("export", path, "--format trace").stderr


def damage(name):
    def cut(plan):
        return json.dumps(plan)[:5000]

    changes = {
        "cut": cut,
        "empty": lambda plan: "",
        "no mesh": lambda plan: {},
        "later": lambda plan: plan | {"format_version": 2, "new": 1},
        "no graph": lambda plan: plan | {"graph_gzip": ""},
        "cut graph": lambda plan: plan | {"graph_gzip": plan["graph_gzip"][:400]},
        "no base64": lambda plan: plan | {"graph_gzip": "!"},
        "lost operator": lambda plan: plan | {"operators": plan["operators"][:-9]},
        "wrong type": lambda plan: plan | {"mesh": 3},
    }
    return changes[name]


@pytest.mark.parametrize(
    "name",
    [
        "cut",
        "empty",
        "no mesh",
        "later",
        "no graph",
        "cut graph",
        "no base64",
        "lost operator",
        "wrong type",
    ],
)
def test_a_damaged_or_later_plan_is_refused(cli, evaluated, write, tmp_path, name):
    good = evaluated()
    bad = write(damage(name)(json.loads(good.read_text())), "bad.json")
    out = tmp_path / "out"
    for command in (
        ["report", bad],
        ["explain", bad],
        ["export", bad, "--format dot" if name == "no graph" else "--format jax"],
        ["diff", good, bad],
        ["diff", bad, "dp=8"],
    ):
        message = cli.error(*command, "-o", out)
        assert f"{bad}: " in message
        assert ("a later release" if name == "later" else "damaged") in message
    assert not out.exists()


def test_an_edited_figure_is_evaluated_again_with_a_warning(cli, evaluated, write):
    plan = json.loads(evaluated().read_text())
    step, plan["cost"]["step_seconds"] = plan["cost"]["step_seconds"], 1e-3
    done = cli.run("report", write(plan))
    assert "the plan states 1.00 ms" in done.stderr
    assert Page(done.stdout).after("Step time") == f"{step * 1e3:.2f} ms"


@pytest.mark.parametrize(
    "flags",
    [
        "--inference",
        "--runtime megatron",
        "--no-overlap",
        "--nic-gbps 25 --optimizer sgd",
        "--memory 1GiB",
    ],
)
def test_a_plan_alone_estimates_as_it_did(cli, evaluated, flags):
    assert cli.run("report", evaluated("pp=2,tp=2,micro=2,attention=plain", flags)).stderr == ""


def test_a_server_gives_the_same_answers(cli, evaluated, serve):
    path, address = evaluated("tp=2"), serve()
    for command in (
        ["report", path],
        ["explain", path, "--op lm_head.weight --alternatives 1"],
        ["diff", path, "zero=3"],
    ):
        assert cli.run(*command, "--server", address).stdout == cli.run(*command).stdout


def test_the_page_does_not_overwrite_its_plan(cli, evaluated):
    path = evaluated()
    assert "would overwrite an input" in cli.error("report", path, "-o", path)
