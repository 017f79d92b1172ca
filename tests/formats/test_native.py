"""Graph, cluster and plan files: their ordinary variants, and what is wrong with bad ones."""

import json

import pytest

ON_FOUR = "--cluster 4xH100"


def field(number, payload):
    """One length-delimited protobuf field, of under 16,384 bytes."""
    payload = payload.encode() if isinstance(payload, str) else payload
    size = len(payload)
    length = [size] if size < 128 else [size & 127 | 128, size >> 7]
    return bytes([number << 3 | 2, *length]) + payload


def binary_mlp(name):
    def tensor(name, *sizes):
        shape = b"".join(field(2, field(3, str(size))) for size in sizes)
        return field(1, name) + shape + field(3, "f32")

    fc = field(1, "fc") + field(2, "matmul") + field(3, "x") + field(3, "w") + field(4, "h")
    act = field(1, "act") + field(2, "softmax") + field(3, "h") + field(4, "y")
    tensors = field(3, tensor("x", 64, 1024)) + field(4, tensor("w", 1024, 4096))
    return field(1, name) + tensors + field(6, fc) + field(6, act) + field(7, "y")


VARIANTS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF and blank lines": lambda text: "\r\n" + text.replace("\n", "\r\n\r\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "big-endian UTF-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "quoted numbers": lambda text: text.replace("1024", '"1024"').replace("-1", '"-1"'),
    "decimal points": lambda text: text.replace("4096", "4096.0"),
    "letter case": lambda text: text.replace("f32", "F32").replace('"shape"', '"Shape"'),
    "other names": lambda text: text.replace("matmul", "onnx:MatMul").replace("axis", "dim"),
    "binary": lambda text: binary_mlp("mlp"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_clean_result(cli, write, example, variant):
    path = write(VARIANTS[variant](json.dumps(example("mlp.json"), indent=1)))
    plan, clean = cli.json("plan", path, ON_FOUR), cli.json("plan examples/mlp.json", ON_FOUR)
    if variant in ("other names", "binary"):  # The plan keeps the graph's own words.
        plan["graph_gzip"] = clean["graph_gzip"]
    assert plan == clean


def test_a_binary_graph_may_start_like_json(cli, write):
    assert cli.json("inspect", write(binary_mlp("n" * ord("{"))))["operator_count"] == 2


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("ops", 0, "inputs", 0), "y", "cycle through the operators"),
        (("ops", 0, "inputs", 1), "w2", "operator 'fc': missing tensor 'w2'"),
        (("ops", 1, "outputs", 0), "h", "duplicate tensor 'h'"),
        (("ops", 1, "name"), "fc", "duplicate operator name 'fc'"),
        (("ops", 1, "type"), "sofmax", "did you mean 'softmax'"),
        (("ops", 1, "attrs", "axis"), 2, "operator 'act' (softmax): axis 2 is out of range"),
        (("ops", 1, "inputs"), "h", "ops[1].inputs: needs a list"),
        (("ops", 1, "input"), ["h"], "ops[1]: unknown key 'input'"),
        (("inputs", 0, "shape", 1), 1000, "mismatched shapes"),
        (("inputs", 0, "shape", 0), -4, "negative size"),
        (("inputs", 0, "shape", 0), 0, "size of 0"),
        (("inputs", 0, "shape", 0), 1.5, "not a whole number"),
        (("inputs", 0, "shape", 0), 2**46 + 1, "limit of 2^56"),
        (("inputs", 0, "shape", 0), 2**70, f"inputs[0].shape: the number '{2**70}' overflows"),
        (("inputs", 0, "shape"), [1] * 16 + [1024], "limit of 16"),
        (("inputs", 0, "dtype"), "f33", "unknown dtype 'f33'"),
        (("outputs",), [], "no outputs"),
        (("format_version",), 2, "later release"),
    ],
)
def test_bad_graphs(cli, write, example, path, value, message):
    place = graph = example("mlp.json")
    for step in path[:-1]:
        place = place[step]
    place[path[-1]] = value
    file = write(graph)
    error = cli.error("plan", file, ON_FOUR)
    assert message in error
    assert str(file) in error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ('{"ops": [{"name": "fc", ', "cut off"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ('{"ops": ' + "[" * 101 + "]" * 101 + "}", "limit of 100"),
        ('{"ops": [' + "{}," * 10**6 + "{}]}", "limit is 1,000,000"),
        ('{"name": "a", "name": "b", "ops": []}', "given twice"),
        ('{"ops": [{}, {"attrs": {"a": 1, "a": 2}}]}', "ops[1].attrs: the key 'a' is given twice"),
        ('{\n"ops": [1,],\n"name": "a"}', "at line 2"),
        ('{\n"ops": []\n"name": "a"}', """at line 3: syntax error at '"name": "a"}'"""),
        ('{"name": "café"}'.encode("latin-1"), "neither UTF-8 nor marked as UTF-16"),
        ('{"ops": ' + "[" * 10**6, "limit of 100"),
        ("just some words", "no model"),
        (binary_mlp("mlp")[:-9], "cut off"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_bad_files(cli, write, content, message):
    assert message in cli.error("inspect", write(content))


def test_a_huge_file_is_refused_unread(cli, write):
    path = write("{")
    with path.open("ab") as file:
        file.truncate(2**31 + 1)
    assert "2 GiB" in cli.error("inspect", path)


def test_tensors_at_the_limits_plan(cli, write):
    x = {"name": "x", "shape": [2**41] + [2] * 15, "dtype": "f32"}
    graph = {"inputs": [x], "ops": [{"type": "relu", "inputs": ["x"], "outputs": ["y"]}]}
    error = cli.error("plan", write({**graph, "outputs": ["y"]}), "--cluster 8xH100", code=3)
    assert "64.00 PiB" in error


def test_names_stay_text(cli, write, example):
    text = json.dumps(example("mlp.json")).replace('"fc"', json.dumps("f\x1b[2J\nc"))
    assert "f\\x1b[2J\\x0ac" in cli.run("plan", write(text), ON_FOUR).stdout
    assert cli.json("plan", write(text), ON_FOUR)["operators"][0]["name"] == "f\x1b[2J\nc"


def test_a_cluster_file_equals_its_short_form(cli, write):
    short = cli.json("plan examples/mlp.json --cluster 2X4xa100-40gb --nic-gbps 100")
    levels = [{"size": 4}, {"size": "2", "shared_gigabytes_per_second": 50}]
    path = write({"device": {"name": "A100-40GB"}, "levels": levels}, "cluster.json")
    assert cli.json("plan examples/mlp.json --cluster", path)["cost"] == short["cost"]
    assert not [warning for warning in short["warnings"] if "assumed" in warning]


def test_a_custom_device_on_three_levels(cli, write, example):
    job = "evaluate examples/gpt2.json --batch 32 --seq 64 --layout dp=32 --cluster"
    cluster = example("cluster.json")
    before = cli.json(job, write(cluster))
    cluster["levels"][2]["gigabytes_per_second"] = 1
    del cluster["device"]["matmul_efficiency"]
    after = cli.json(job, write(cluster))
    assert before["warnings"] == []
    assert "assumed typical values for matmul_efficiency" in after["warnings"][0]
    assert after["cost"]["communication_seconds"] > 2 * before["cost"]["communication_seconds"]


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ("8xH1000", "'H100'"),
        ("H100", "NODESxPER_NODExDEVICE"),
        ("0xH100", "the least is 1"),
        ("131073x8xH100", "limit of 1,048,576 devices"),
        ({"device": {"name": "X", "memory_gib": 8}, "levels": [{"size": 2}]}, "needs memory_gib"),
        ({"device": {"name": "H100"}, "levels": [{"size": 2, "efficiency": 7}]}, "efficiency is 7"),
        ({"device": {"name": "H100"}}, "'levels'"),
        ({"device": {"name": 100}}, "json: device.name: needs text, but is '100'"),
        ({"levels": [{}, {"size": "two"}]}, "json: levels[1].size: needs a number"),
        ({"levels": [{"size": 2.5}]}, "json: levels[0].size: expected integer"),
        ({"levels": [{"size": 2, "Size": 4}]}, "levels[0]: the key 'Size' is given twice"),
        ({"levels": [{"gigabytes_per_second": 1, "shared_gigabytes_per_second": 1}]}, "not both"),
        ({"levels": [{"efficiency": "NaN"}]}, "levels[0].efficiency: needs a number"),
    ],
)
def test_bad_clusters(cli, write, cluster, message):
    given = cluster if isinstance(cluster, str) else write(cluster)
    assert message in cli.error("plan examples/mlp.json --cluster", given)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p["operators"][1]["outputs"][0].update(layout="P"), "operator 'act'"),
        (lambda p: p["operators"].pop(), "lacks the model's operator 'act'"),
        (lambda p: p["parameters"][0].update(shape=[2, 2]), "[2, 2] in the plan"),
        (lambda p: p["parameters"][0].update(layout="P"), "partial sum"),
        (lambda p: p["mesh"]["axes"][0].update(size=8), "the cluster has 4"),
        (lambda p: p.update(status=77), "status: needs one of 'STATUS_UNSPECIFIED'"),
        (lambda p: p.update(format_version=2, novelty=1), "later release"),
    ],
)
def test_bad_plans(cli, write, change, message):
    plan = cli.json("plan examples/mlp.json --mesh 4", ON_FOUR)
    change(plan)
    assert message in cli.error("evaluate examples/mlp.json", ON_FOUR, "--plan", write(plan))


def test_damaged_utf16_does_not_join_the_digits_around_it(cli, write, example):
    text = json.dumps(example("mlp.json") | {"format_version": "0\ud8001"}, ensure_ascii=False)
    assert "format_version" in cli.error("inspect", write(text.encode("utf-16", "surrogatepass")))
