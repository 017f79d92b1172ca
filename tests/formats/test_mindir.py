"""MindIR written by hand. tests/frameworks has the files that MindSpore itself exports."""

import pytest


def message(*fields):
    """Protobuf's wire format, for numbers under 128 and for texts under 16 KiB."""
    data = b""
    for number, value in fields:
        if isinstance(value, int):
            data += bytes([number << 3, value])
        else:
            own = value.encode() if isinstance(value, str) else value
            data += bytes([number << 3 | 2, len(own) & 127 | 128, len(own) >> 7]) + own
    return data


def product(scope):
    square = [(1, 8), (1, 8), (2, 1)]
    result = message((12, message(*square)))
    node = message((1, "g:x"), (1, "g:w"), (2, "y"), (4, "MatMul"), (5, result), (7, scope))
    source = message((1, "g:x"), (2, message(*square)))
    weight = message(*square, (7, "g:w"))
    graph = message((1, node), (2, "g"), (3, weight), (5, source), (6, message((1, "y"))))
    return b"\x0a\x01v\x12\x09MindSpore" + message((7, graph))


@pytest.mark.parametrize(("scope", "holds"), [("Default", False), ("Gradients/Default", True)])
def test_a_graph_that_returns_gradients_gets_no_second_backward_pass(cli, write, scope, holds):
    model = cli.json("inspect", write(product(f"{scope}/MatMul-op0"), "model.mindir"))
    assert model.get("holds_backward", False) == holds
    assert model["parameter_count"] == "64"
