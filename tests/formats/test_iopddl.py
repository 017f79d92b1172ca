"""Reading the IOPDDL format: what is legal, its ordinary variants, and clear errors."""

import gzip
import json
from pathlib import Path

import pytest
from checkout import slow

FORBIDDEN = 10**18
LARGEST = 2**63 - 1


def problem(costs, usages=None, intervals=None, edges=(), **rest):
    nodes = {
        "costs": costs,
        "usages": usages or [[0] * len(own) for own in costs],
        "intervals": intervals or [[0, 1]] * len(costs),
    }
    edges = {"nodes": [edge[:2] for edge in edges], "costs": [edge[2] for edge in edges]}
    return {"problem": {"nodes": nodes, "edges": edges, **rest}}


def answer(cli, path):
    result = cli.json("solve", path)
    assert result["status"] == "STATUS_OPTIMAL"
    assert result["lower_bound"] == result["cost"]
    return int(result["cost"]), result["assignment"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (problem([]), (0, [])),
        (problem([[3, 2], [1, 4]]), (3, [1, 0])),
        (problem([[3, 2]], usage_limit=None), (2, [1])),
        (
            problem([[0, 0], [0, 1]], edges=[(0, 1, [5, 0, 9, 9]), (1, 0, [0, 9, 2, 9])]),
            (3, [0, 1]),
        ),
        (problem([[0, 3]], edges=[(0, 0, [7, 0, 0, 1])]), (4, [1])),
        (problem([[1, 2]], [[9, 0]], [[4, 4]], usage_limit=0), (1, [0])),
        (problem([[1, 2]] * 2, [[5, 0]] * 2, [[0, 1], [1, 2]], usage_limit=5), (2, [0, 0])),
        (problem([[1, 2]], [[LARGEST, LARGEST - 1]], usage_limit=LARGEST - 1), (2, [1])),
        (problem([[f"{LARGEST}.0", "9.223372036854775806e18"]]), (LARGEST - 1, [1])),
        (problem([[LARGEST, LARGEST - 1]] * 3), (3 * LARGEST - 3, [1, 1, 1])),
        (problem([[0, FORBIDDEN]], [[2, 1]], usage_limit=1), (FORBIDDEN, [1])),
        (problem([[-5, 2]], [[0, 0]], [[-LARGEST, LARGEST]], usage_limit=0), (-5, [0])),
    ],
)
def test_legal_corners(cli, write, content, expected):
    assert answer(cli, write(content)) == expected


def change_leaves(value, key=lambda k: k, number=lambda n: n):
    if isinstance(value, dict):
        return {key(k): change_leaves(v, key, number) for k, v in reversed(value.items())}
    if isinstance(value, list):
        return [change_leaves(v, key, number) for v in value]
    return number(value) if isinstance(value, int) else value


VARIANTS = {
    "keys in another order and case": lambda p: change_leaves(p, key=str.upper),
    "numbers in quotes": lambda p: change_leaves(p, number=str),
    "whole numbers with a point": lambda p: change_leaves(p, number=float),
    "byte-order mark": lambda p: json.dumps(p).encode("utf-8-sig"),
    "CRLF and blank lines": lambda p: "\r\n" + json.dumps(p, indent=1).replace("\n", "\r\n\r\n"),
    "UTF-16": lambda p: json.dumps(p).encode("utf-16"),
    "UTF-16, big end first": lambda p: ("\ufeff" + json.dumps(p)).encode("utf-16-be"),
    "gzipped UTF-16": lambda p: gzip.compress(json.dumps(p).encode("utf-16")),
    "gzip padded with zeros": lambda p: gzip.compress(json.dumps(p).encode()) + bytes(700),
    "gzip in many members": lambda p: b"".join(gzip.compress(c.encode()) for c in json.dumps(p)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_same_answer(cli, write, example, variant):
    assert answer(cli, write(VARIANTS[variant](example("problem.json")))) == (65, [1, 2, 2])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(3))
def test_tokens_may_span_blocks(cli, write, encoding, shift):
    name = "x" * shift + "\U0001f600" * 100_000
    content = problem([[f"{10**15 + n}", 1e17] for n in range(20_000)], name=name)
    result = cli.json("solve", write(json.dumps(content, ensure_ascii=False).encode(encoding)))
    assert result["problem_name"] == name
    assert int(result["cost"]) == sum(10**15 + n for n in range(20_000))


def test_unknown_keys_are_a_warning(cli, write):
    result = cli.json("solve", write(problem([[1]], usage_limt=0, notes={"a": [[1.5], None]})))
    assert result["warnings"] == ["unknown keys were ignored: 'usage_limt', 'notes'"]


GOOD = json.dumps(problem([[1, 2], [3]], edges=[(0, 1, [4, 5])]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD.replace("[4, 5]", "[4, 5, 6]"), "edge 0 has 3 costs, but nodes 0 and 1 need 2 x 1"),
        (problem([[1]], edges=[(0, 0, [1]), (0, 1, [1])]), "edge 1 names node 1, but there are 1"),
        (problem([[1]], edges=[(-1, 0, [1])]), "edge 0 names node -1"),
        (problem([[1]], edges=[(2**32, 0, [1])]), "edge 0 names no node: 4294967296"),
        (problem([[1], []]), "node 1 has no strategy"),
        (problem([[1], [2]], [[0], [0, 0]]), "node 1 has 1 costs but 2 usages"),
        (problem([[1], [2]], [[0]]), "node 1 is incomplete"),
        (problem([[1]], intervals=[[0, 1, 2]]), "node 0 in nodes.intervals: it has 3 numbers"),
        (problem([[0] * 65537]), "node 0 has 65537 strategies; the limit is 65536"),
        (GOOD.replace("[3]", "[3.5]"), "node 1 in nodes.costs: '3.5' is a fraction"),
        (GOOD.replace("5]", "9007199254740992.5]"), "edge 0 in edges.costs: '9007199254740992.5'"),
        (GOOD.replace("[3]", f"[{2**63}]"), "node 1 in nodes.costs: '9223372036854775808' is past"),
        (GOOD.replace("[3]", "[1e400]"), "is past the limit"),
        (GOOD.replace("[3]", '["three"]'), "node 1 in nodes.costs: 'three' is not a number"),
        (GOOD.replace("[3]", '["nan"]'), "'nan' is not a number"),
        (GOOD.replace("[3]", "[true]"), "'true' is not a number"),
        (GOOD.replace("[3]", "[null]"), "found null where a whole number belongs"),
        (GOOD.replace("[3]", "3"), "node 1 in nodes.costs: found a number where a list"),
        (problem([[1]], usage_limit=0.5), "usage_limit: '0.5' is a fraction"),
        (GOOD.replace('"usages"', '"costs"'), "nodes.costs: it is given twice"),
        (GOOD[:-8], "edge 0 in edges.costs: not valid JSON"),
        (GOOD + "{}", "not valid JSON"),
        (gzip.compress(GOOD.encode())[:-3], "the gzip stream is cut off"),
        (gzip.compress(GOOD.encode())[:40], "the gzip stream is cut off"),
        (gzip.compress(GOOD.encode())[:-8] + bytes(8), "the gzip stream is damaged"),
        ('{"a": ' + "[" * 200, "nested past the limit of 100"),
        ({"name": "mlp"}, "not an IOPDDL problem"),
        ("[]", "found a list where an object belongs"),
        ("", "the file is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_bad_input(cli, write, content, message):
    path = write(content, "bad.json")
    error = cli.error("solve", path)
    assert error.startswith(f"error: {path}: ")
    assert message in error


@slow
def test_a_problem_over_the_size_limit(cli, write):
    spaces = gzip.compress(b" " * 2**24)
    assert "limit of 4 GiB" in cli.error("solve", write(gzip.compress(b"{") + spaces * 257))
    with write("{").open("r+") as sparse:
        sparse.truncate(2**32 + 1)
    assert "over the limit of 4 GiB" in cli.error("solve", Path(sparse.name))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_may_span_two_members_of_a_gzip_file(cli, write, example, encoding):
    text = json.dumps(example("problem.json")).encode(encoding)
    path = write(gzip.compress(text[:1]) + gzip.compress(text[1:]))
    assert cli.json("solve", path)["cost"] == cli.json("solve examples/problem.json")["cost"]
