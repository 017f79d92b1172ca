"""Runs the manual's commands and programs, and checks the links, paths and names in it.

A page's `sh` blocks run in order, in one folder. A block that follows "as `NAME`:" is first saved
there under that name, and run if it is Python.
"""

import ast
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from checkout import ROOT
from mock_hub import put_in_cache

import shardwright as sw

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SEEDS = ROOT / "tests/fuzz/seeds"
# Samples of the files that a reader brings.
BROUGHT = {
    "all_reduce.log": SEEDS / "measurements/nccl.txt",
    "topo.txt": SEEDS / "measurements/topology.txt",
    "probe.json": SEEDS / "measurements/probe.json",
    "config.json": ROOT / "examples/llama-3-8b.json",
    "model.pdmodel": SEEDS / "models/training.pdmodel.txtpb",
    "paddle_cluster.json": SEEDS / "clusters/paddle.json",
}
# The models that the manual names. The tests are offline, so these are put in the hub's cache.
NAMED = {
    "Qwen/Qwen3-8B": {
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    },
    "HuggingFaceTB/SmolLM2-1.7B": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
    },
}
SEARCHES = ("plan", "frontier", "scaling", "compare", "explain")


def for_each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def files_of(page):
    return dict(re.findall(r"as `([\w.]+)`:\n\n```\w+\n(.*?)^```", page.read_text(), re.M | re.S))


def programs_of(page):
    return [text for name, text in files_of(page).items() if name.endswith(".py")]


def commands_of(page):
    script = "".join(blocks_of(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"^(?:shardwright|\./dev run) (.*)", script, re.M)
    # Those that need a certificate call a cluster; tests/deploy runs the chart's server.
    return [shlex.split(line, comments=True) for line in lines if "--tls" not in line]


def links_of(page):
    return re.findall(r"\]\((?!https:)([^)#]*)(?:#([^)]*))?\)", page.read_text())


@pytest.fixture
def folder(page, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    for name, config in NAMED.items():
        put_in_cache(tmp_path / "hub", name, config)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name, source in BROUGHT.items():
        shutil.copy(source, tmp_path / name)
    for name, text in files_of(page).items():
        (tmp_path / name).write_text(text)
    return tmp_path


@for_each(filter(commands_of, PAGES))
def test_the_commands_run(page, folder, serve):
    replaced = {"32x8xH100": "2x2xH100"}  # The samples are from so small a cluster.
    for words in commands_of(page):
        if words[0] == "serve":
            replaced[words[2]] = serve(*words[3:])  # On a free port.
            continue
        words = [replaced.get(word, word) for word in words]
        hurry = ["--time-limit=1"] if words[0] in SEARCHES else []
        done = subprocess.run(["shardwright", *words, *hurry], cwd=folder, capture_output=True)
        assert done.returncode == 0, (words, done.stderr)


@for_each(filter(programs_of, PAGES))
def test_the_programs_run(page, folder):
    for program in programs_of(page):
        done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()


@for_each(PAGES)
def test_the_python_parses_and_its_names_exist(page):
    for block in blocks_of(page, "python"):
        ast.parse(block)
    text = page.read_text()
    assert set(re.findall(r"\bsw\.(\w+)", text)) <= set(sw.__all__)
    assert set(re.findall(r"(?<![\w/-])plan\.(\w+)\(", text)) <= set(dir(sw.Plan))


@for_each([*PAGES, ROOT / "CHANGELOG.md"])
def test_the_links_lead_somewhere(page):
    for path, anchor in links_of(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, (path, anchor)


def test_the_readme_leads_to_every_page():
    reached = [ROOT / "README.md"]
    for page in reached:
        targets = {(page.parent / path).resolve() for path, _ in links_of(page)}
        reached += [each for each in PAGES if each.resolve() in targets and each not in reached]
    assert set(reached) == set(PAGES)


@for_each(PAGES)
def test_the_paths_exist(page):
    """Those that start at the root, and the bare names of source files. Capitals are variables."""
    roots = [each for each in ROOT.iterdir() if each.is_dir() and not each.is_symlink()]
    sources = [each for each in roots if each.name == ".ci" or not each.name.startswith(".")]
    for path in re.findall(r"`([\w./*-]+)`", page.read_text()):
        if "/" in path and ROOT / path.split("/")[0] in sources and not path.startswith("dist/"):
            assert any(ROOT.glob(re.sub(r"\b[A-Z]{3,}\b", "*", path).rstrip("/"))), path
        elif re.fullmatch(r"[\w/]+\.(cc|h|inc|proto|bzl|py)", path) and path not in files_of(page):
            assert any(any(each.rglob(path)) for each in sources), path


def test_the_messages_to_troubleshoot_are_the_products():
    folders = ["base", "passes", "graph", "costmodel", "strategy", "formats", "service", "python"]
    files = (each for folder in folders for each in (ROOT / folder).rglob("*.*"))
    source = "".join(each.read_text() for each in files if each.suffix in (".cc", ".h", ".py"))
    source = re.sub(r'",?\s+f?"', "", source)  # Joins a text that goes on in the next line.
    messages = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    parts = [part.strip() for message in messages for part in message.split("…")]
    assert len(messages) > 20
    assert [part for part in parts if part not in source] == []
