"""The limits in docs/command-line.md, each reached and passed by one, in bounded memory and time.

Those that take over five seconds run only with SHARDWRIGHT_SLOW_TESTS=1.
"""

import gzip
import json
import os
import subprocess

import grpc
import pytest
from bare_client import message
from checkout import ROOT, slow, words_of
from measure import measure
from onnx import TensorProto, helper

MLP = "examples/mlp.json"


def capped(*arguments, gibibytes=1, cpu_seconds=20):
    """The cap is on processor time, which the machine's load does not stretch."""
    caps = f'ulimit -d {gibibytes << 20} -t {cpu_seconds} && exec shardwright "$@" --json'
    command = ["bash", "-c", caps, "-", *words_of(arguments)]
    # Each thread's stack counts as data, so the cores are capped too.
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    return ["taskset", "-c", cores, *command]


def run(*arguments, **caps):
    command = capped(*arguments, **caps)
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1800)


def accepted(*arguments, **caps):
    done = run(*arguments, **caps)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refused(*arguments, **caps):
    done = run(*arguments, **caps)
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    return done.stderr


def chain(length=1, shape=(8, 8)):
    ops = [{"type": "relu", "inputs": [f"t{n}"], "outputs": [f"t{n + 1}"]} for n in range(length)]
    x = {"name": "t0", "shape": shape, "dtype": "f32"}
    return json.dumps({"inputs": [x], "ops": ops, "outputs": [f"t{length}"]})


def packed(*parts):
    """Gzip of each (text, times) in turn. Members may follow one another, so little is deflated."""
    members = []
    for text, times in parts:
        blocks, rest = divmod(times, 1 << 20)
        members += [gzip.compress(text.encode() * (1 << 20))] * blocks if blocks else []
        members.append(gzip.compress(text.encode() * rest))
    return b"".join(members)


def rows(name, row, count):
    return [(f'"{name}":[{row}', 1), (f",{row}", count - 1), ("]", 1)]


def problem(nodes=1, strategies=1, edges=0, edge_costs=1):
    """Every cost is 1, and every edge joins the first two nodes."""
    own, comma = "[" + ",".join("1" * strategies) + "]", [(",", 1)]
    parts = [('{"problem":{"nodes":{', 1), *rows("intervals", "[0,1]", nodes), *comma]
    parts += [*rows("costs", own, nodes), *comma, *rows("usages", own, nodes), ('},"edges":{', 1)]
    if edges:
        parts += rows("nodes", "[0,1]", edges) + comma
        parts += [('"costs":[[1', 1), (",1", edge_costs - 1), ("],[1", edges - 1), ("]]", 1)]
    else:
        parts += [('"nodes":[],"costs":[]', 1)]
    return packed(*parts, ("}}}", 1))


@slow
def test_operators(write):
    caps = {"gibibytes": 6, "cpu_seconds": 120}
    assert accepted("inspect", write(chain(10**6)), **caps)["operator_count"] == 10**6
    assert "1,000,000" in refused("inspect", write(chain(10**6 + 1)), gibibytes=2)


def test_rank(write):
    plan = accepted("plan", write(chain(shape=[2] * 16)), "--cluster 2xH100")
    assert len(plan["operators"][0]["outputs"][0]["tensor_map"]) == 16
    assert "limit of 16" in refused("inspect", write(chain(shape=[2] * 17)))


def test_elements(write):
    assert accepted("inspect", write(chain(shape=[2**56])))["outputs"][0]["shape"] == [str(2**56)]
    assert "limit of 2^56" in refused("inspect", write(chain(shape=[2**56 + 1])))


def test_devices():
    plan = accepted("plan", MLP, f"--cluster {2**17}x8xH100 --mesh {2**17}x8")
    assert [axis["size"] for axis in plan["mesh"]["axes"]] == [str(2**17), "8"]
    assert "limit of 1,048,576" in refused("plan", MLP, f"--cluster {2**20 + 1}x1xH100")


def test_mesh_axes():
    assert len(accepted("plan", MLP, "--cluster 4x8xH100 --mesh 2x2x2x2x2")["mesh"]["axes"]) == 5
    assert "limit is 1 to 5" in refused("plan", MLP, "--cluster 8x8xH100 --mesh 2x2x2x2x2x2")


@pytest.mark.parametrize(
    ("flags", "size"),
    [("--max-message 1MiB", 2**20), pytest.param("--max-memory 8GiB", 2**28, marks=slow)],
)
def test_message_bytes(start_server, connect, flags, size):
    def request(total):
        """Padded with a field that the server does not know."""
        padded = message("SolveRequest")(problem=b"x" * total)
        padded.problem = padded.problem[: 2 * total - padded.ByteSize()]
        padded.problem += b"x" * (total - padded.ByteSize())  # If its length lost a byte.
        assert padded.ByteSize() == total
        return padded.SerializeToString()

    client = connect(start_server(flags).address)
    assert "does not know" in client.start("ListOps", request(size)).details()  # It was read.
    over = client.start("ListOps", request(size + 1))
    assert over.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert str(size) in over.details()


@slow
def test_file_bytes(write):
    path = write(chain())
    try:
        with path.open("ab") as file:
            while left := 2**31 - file.tell():
                file.write(b" " * min(left, 2**24))
        # The JSON parser reserves, and does not touch, many times the text.
        done = measure(*capped("inspect", path, gibibytes=64, cpu_seconds=120))
        assert json.loads(done.output)["operator_count"] == 1
        assert done.megabytes < 7000
        with path.open("ab") as file:
            file.write(b" ")
        assert "2 GiB" in refused("inspect", path)
    finally:
        path.unlink()


@slow
def test_problem_bytes(write):
    def padded(size):
        return write(problem() + packed((" ", size - len(gzip.decompress(problem())))))

    assert accepted("solve", padded(2**32), cpu_seconds=120)["cost"] == "1"
    assert "limit of 4 GiB" in refused("solve", padded(2**32 + 1), cpu_seconds=120)


@slow
def test_nodes_of_a_problem(write):
    caps = {"gibibytes": 12, "cpu_seconds": 600}
    assert accepted("solve", write(problem(nodes=2**25)), **caps)["cost"] == str(2**25)
    assert f"limit is {2**25}" in refused("solve", write(problem(nodes=2**25 + 1)), gibibytes=2)


@slow
def test_edges_of_a_problem(write):
    caps = {"gibibytes": 12, "cpu_seconds": 600}
    assert accepted("solve", write(problem(2, edges=2**25)), **caps)["cost"] == str(2**25 + 2)
    assert f"limit is {2**25}" in refused("solve", write(problem(2, edges=2**25 + 1)), gibibytes=2)


def test_strategies_of_a_node(write):
    assert accepted("solve", write(problem(strategies=2**16)))["cost"] == "1"
    assert "limit is 65536" in refused("solve", write(problem(strategies=2**16 + 1)))


@slow
def test_costs_of_an_edge(write):
    caps = {"gibibytes": 12, "cpu_seconds": 600}
    assert accepted("solve", write(problem(2, 2**14, 1, 2**28)), **caps)["cost"] == "3"
    assert f"limit of {2**28}" in refused("solve", write(problem(2, 2**14, 1, 2**28 + 1)), **caps)


@pytest.mark.parametrize(
    ("command", "name"), [("solve", "problem.json"), ("inspect --batch 1 --seq 8", "gpt2.json")]
)
def test_nesting_in_json(write, example, command, name):
    def nested(depth):
        extra = json.loads("[" * (depth - 1) + "0" + "]" * (depth - 1))
        return write({**example(name), "extra": extra})

    plain, deep = accepted(command, f"examples/{name}"), accepted(command, nested(100))
    key = "cost" if command == "solve" else "parameter_count"
    assert deep[key] == plain[key]
    assert "limit of 100" in refused(command, nested(101))


def test_nesting_in_protobuf(write):
    def nested(depth):
        """An ONNX model, and in a field that ONNX lacks, groups within groups."""
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4]) for name in "xy")
        graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", [x], [y])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
        return write(model.SerializeToString() + b"\x9b\x06" * depth + b"\x9c\x06" * depth)

    assert accepted("inspect", nested(100))["operator_count"] == 1
    assert "limit of 100" in refused("inspect", nested(101))


@slow
def test_strategies_in_a_listing(write):
    """The count is a power of the choices on one axis, so these are the nearest on either side."""

    def listing(rank):
        graph = write(chain(shape=[32] * rank))
        return "strategies", graph, "--op relu_0 --cluster 4x8xH100 --mesh 2x2x2x2x2"

    assert len(accepted(*listing(10), gibibytes=4, cpu_seconds=120)["strategies"]) == 11**5
    assert "limit for a listing is 200,000" in refused(*listing(11))


def test_points():
    assert accepted("frontier", MLP, "--cluster 2xH100 --points 64")["points"]
    assert "from 2 to 64" in refused("frontier", MLP, "--cluster 2xH100 --points 65")


def test_node_counts():
    def scaling(count):
        return "scaling", MLP, "--cluster 1xH100 --nodes", ",".join(map(str, range(1, count + 1)))

    assert len(accepted(*scaling(64))["points"]) == 64
    assert "limit is 64" in refused(*scaling(65))
