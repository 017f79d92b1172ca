"""Runs ONNX's reference on the shards that each strategy gives, and compares with the whole."""

import re
from dataclasses import dataclass, field

import numpy as np
import onnx.defs
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

draw = np.random.default_rng(0)


def reals(*shape):
    return draw.normal(size=shape).astype(np.float32)


def scales(*shape):
    return draw.uniform(0.1, 0.9, size=shape).astype(np.float32)


def below(limit, *shape, kind=np.int64):
    return draw.integers(limit, size=shape).astype(kind)


@dataclass
class Case:
    kind: str
    inputs: list  # None leaves one out, and a number or a list is a constant.
    splits: str  # The first result's layouts, under the strategies that do not replicate.
    attributes: dict = field(default_factory=dict)
    results: int = 1
    bias: int | None = None  # The input that one rank adds to a partial sum.


def recurrent(kind, gates, splits, states=1, directions=2, layout=0):
    x = reals(4, 6, 2) if layout else reals(6, 4, 2)
    weights = [reals(directions, gates * 8, size) for size in (2, 8)]
    first = [reals(4, directions, 8) if layout else reals(directions, 4, 8) for _ in range(states)]
    inputs = [x, *weights, reals(directions, gates * 16), None, *first]
    direction = "bidirectional" if directions == 2 else "forward"
    attributes = {"hidden_size": 8, "direction": direction, "layout": layout}
    return Case(kind, inputs, splits, attributes, 1 + states)


def heads(*counts):
    return [reals(2, count, 4, 6) for count in counts]


def packed(*counts):
    return [reals(2, 4, count * 6) for count in counts]


def past():
    return [reals(2, 2, 10, 6), reals(2, 2, 10, 6)]


BY_HEADS = "S(0) S(1) S(1,outer=2) S(2)"
PACKED = {"q_num_heads": 4, "kv_num_heads": 2}
EVERY_AXIS = "S(0) S(1) S(2)"
CASES = [
    recurrent("LSTM", 4, "S(2)", states=2),
    recurrent("LSTM", 4, "S(0)", states=2, directions=1, layout=1),
    recurrent("GRU", 3, "S(2)"),
    recurrent("RNN", 1, "S(2)"),
    Case("Attention", [*heads(4, 2, 2), None, *past()], BY_HEADS, {"is_causal": 1}, 3),
    Case("Attention", [*heads(4, 2, 2), reals(2, 4, 4, 14), *past()], BY_HEADS, results=4),
    Case("Attention", [*heads(4, 2, 2), reals(4, 3)], BY_HEADS),
    Case("Attention", [*heads(4, 2, 2), None, None, None, np.array([3, 4])], BY_HEADS),
    Case("Attention", heads(4, 2, 2), BY_HEADS, {"is_causal": 1, "left_window_size": 1}),
    Case(
        "Attention",
        [*packed(4, 2, 2), reals(2, 1, 4, 14), *past()],
        "S(0) S(1) S(2) S(2,outer=2)",
        PACKED,
        3,
    ),
    Case("RotaryEmbedding", [*heads(4), reals(9, 3), reals(9, 3), below(9, 2, 4)], EVERY_AXIS),
    Case(
        "RotaryEmbedding",
        [*packed(4), reals(2, 4, 2), reals(2, 4, 2)],
        EVERY_AXIS,
        {"num_heads": 4, "rotary_embedding_dim": 4, "interleaved": 1},
    ),
    Case(
        "LinearAttention",
        [*packed(4, 2, 2), reals(2, 2, 6, 6), -scales(2, 4, 12), scales(2, 4, 1)],
        "S(0) S(2)",
        PACKED,
        3,
    ),
    Case(
        "LinearAttention",
        [*packed(2, 2, 4), None, None, scales(2, 4, 4)],
        "S(0) S(2) S(2,outer=2)",
        {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4, "update_rule": "delta"},
        2,
    ),
    Case(
        "CausalConvWithState",
        [reals(2, 4, 6), reals(4, 1, 3), None, reals(2, 4, 4)],
        "S(0) S(1)",
        {"activation": "silu", "dilation": 2},
        2,
    ),
    Case(
        "GroupedMatMul",
        [reals(6, 4), reals(2, 4, 8), below(2, 6, 2), reals(2, 8)],
        f"P {EVERY_AXIS}",
        bias=3,
    ),
    Case(
        "GroupedMatMul",
        [reals(6, 4), reals(2, 8, 4), below(2, 6, 2)],
        f"P {EVERY_AXIS}",
        {"transB": 1},
    ),
    Case("TensorScatter", [reals(2, 8, 4), reals(2, 2, 4), np.array([1, 5])], "P S(0) S(2)"),
    Case("OneHot", [below(6, 2, 4), 6, [0.5, 2.0]], "S(0) S(2)", {"axis": 1}),
    Case("Scatter", [reals(4, 6), below(6, 4, 1), reals(4, 1)], "S(0)", {"axis": 1}),
    Case("ReverseSequence", [reals(6, 2, 4), np.array([3, 6])], "P S(1) S(2)"),
    Case("DFT", [reals(2, 8, 4, 2), 6, 1], "P S(0) S(2)"),
    Case("DFT", [reals(2, 4, 6, 1)], "P S(0) S(1)", {"onesided": 1}),
    Case("STFT", [reals(2, 20, 1), 4, scales(8)], "P S(0)"),
    Case("AffineGrid", [reals(2, 2, 3), [2, 1, 4, 6]], "S(0)"),
    Case("GridSample", [reals(2, 2, 4, 6), reals(2, 4, 2, 2)], "S(0) S(1) S(2) S(3)"),
    Case(
        "RoiAlign",
        [reals(2, 2, 6, 6), np.sort(5 * scales(4, 4)), np.array([1, 0, 0, 1])],
        "S(0) S(1)",
        {"output_height": 2, "output_width": 2},
    ),
    Case(
        "DeformConv",
        [reals(2, 4, 3, 3), reals(4, 2, 2, 2), reals(2, 8, 2, 2), reals(4), scales(2, 4, 2, 2)],
        "P S(0) S(1) S(1,outer=2)",
        {"group": 2},
        bias=3,
    ),
    Case(
        "DeformConv",
        [reals(2, 4, 3, 3), reals(2, 4, 2, 2), reals(2, 16, 2, 2), None, scales(2, 8, 2, 2)],
        "S(0) S(1)",
        {"offset_group": 2},
    ),
    Case("Col2Im", [reals(2, 8, 4), [3, 3], [2, 2]], "P S(0) S(1)"),
    *(
        Case("DepthToSpace", [reals(2, 8, 2, 4)], f"P {EVERY_AXIS} S(3)", {"blocksize": 2} | mode)
        for mode in ({}, {"mode": "CRD"})
    ),
    Case("SpaceToDepth", [reals(2, 2, 4, 4)], "P S(0) S(1,outer=4) S(2) S(3)", {"blocksize": 2}),
    Case("CenterCropPad", [reals(2, 4, 6), [8, 2]], "P S(0)", {"axes": [1, 2]}),
    Case("Det", [reals(4, 2, 2)], "S(0)"),
    Case("CumProd", [reals(2, 4, 6), 1], "S(0) S(2)", {"reverse": 1}),
    Case("LogCumSumExp", [reals(2, 4)], "S(1)"),
    Case("Hardmax", [reals(2, 4, 6)], "S(0) S(2)", {"axis": 1}),
    Case("MeanVarianceNormalization", [reals(2, 4, 2, 6)], "S(1)"),
    Case("SwiGLU", [reals(2, 4), reals(2, 4)], "S(0) S(1)"),
    Case("QuantizeLinear", [reals(2, 4), scales(4), below(9, 4, kind=np.int8)], "S(0) S(1)"),
    Case("QuantizeLinear", [reals(2, 8), scales(2, 2)], "S(0) S(1)", {"block_size": 4}),
    Case("QuantizeLinear", [reals(2, 10), scales(2, 4)], "S(0)", {"block_size": 3}),
    Case("DequantizeLinear", [below(9, 2, 4, kind=np.int8), scales(2)], "S(0) S(1)", {"axis": 0}),
    Case("Unpack", [below(256, 2, 4, kind=np.uint8), 8], "S(0)", {"bits": 4}),
]


def model_of(nodes, inputs, results, constants=()):
    def typed(name, value):
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(name, kind, value.shape)

    declared = [typed(*each) for each in inputs.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in results]
    return helper.make_model(helper.make_graph(nodes, "test", declared, outputs, constants))


def model_for(case, arrays):
    """With the attributes that count heads or groups, and a grid's batch, of these shards."""
    attributes = dict(case.attributes)
    for name, place in (
        ("num_heads", 0),
        ("q_num_heads", 0),
        ("kv_num_heads", 1),
        ("v_num_heads", 2),
    ):
        if name in attributes:
            attributes[name] = arrays[f"in{place}"].shape[2] // 6
    if "group" in attributes:
        attributes["group"] = arrays["in0"].shape[1] // arrays["in1"].shape[1]
    names = ["" if value is None else f"in{n}" for n, value in enumerate(case.inputs)]
    constants = []
    for name, value in zip(names, case.inputs, strict=True):
        if isinstance(value, int | list):
            own = [len(arrays["in0"]), *value[1:]] if case.kind == "AffineGrid" else value
            constants.append(numpy_helper.from_array(np.array(own), name))
    results = [f"out{n}" for n in range(case.results)]
    node = helper.make_node(case.kind, names, results, name="op", **attributes)
    return model_of([node], arrays, results, constants)


def places(layout, shape, rank):
    """The index of a rank's elements, of two ranks'."""
    split = re.fullmatch(r"S\((\d+)(?:,outer=(\d+))?\)", layout)
    if not split:
        assert layout in {"I", "R", "P"}
        return ...
    dim, outer = int(split[1]), int(split[2] or 1)
    return (slice(None),) * dim + (np.arange(shape[dim]).reshape(outer, 2, -1)[:, rank].ravel(),)


def check(case, strategy, arrays, whole):
    layouts = {each["tensor"]: each["layout"] for each in strategy["inputs"] + strategy["outputs"]}
    # A rank with some of the queries must know where they are, and gets zeros for the others.
    in_place = "is_causal" in case.attributes and layouts["in0"] == "S(2)"
    shares = {name: reals(*value.shape) for name, value in arrays.items()}
    results = []
    for rank in range(2):
        shards = {}
        for name, value in arrays.items():
            own = places(layouts[name], value.shape, rank)
            shards[name] = value[own]
            if layouts[name] == "P":
                shards[name] = value - shares[name] if rank else shares[name]
            elif rank and name == f"in{case.bias}" and layouts["out0"] == "P":
                shards[name] = np.zeros_like(value)
            elif in_place:
                shards[name] = np.zeros_like(value)
                shards[name][own] = value[own]
        results.append(ReferenceEvaluator(model_for(case, shards)).run(None, shards))
    for n, expected in enumerate(whole):
        layout = layouts[f"out{n}"]
        for rank in range(2):
            own = places(layout, expected.shape, rank)
            found = results[0][n] + results[1][n] if layout == "P" else results[rank][n]
            found = found[own] if in_place else found
            assert found.shape == expected[own].shape, layouts
            np.testing.assert_allclose(found, expected[own], 1e-4, 1e-4, err_msg=str(layouts))


@pytest.fixture
def strategies_of(cli, write):
    """Those that share out the work, and need no communication of their own."""

    def strategies_of(model):
        path = write(model.SerializeToString(), "model.onnx")
        listed = cli.json("strategies", path, "--cluster 2xH100 --op op --inference")
        assert not [each for each in listed["warnings"] if "ignored" in each or "unknown" in each]
        return [
            each
            for each in listed["strategies"]
            if each["outputs"][0]["layout"] != "I"
            and (listed["type"] == "attention" or not each["forward"]["communication_seconds"])
        ]

    return strategies_of


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.kind)
def test_every_split_gives_what_the_whole_does(strategies_of, case):
    if not onnx.defs.has(case.kind):
        pytest.skip("this onnx is older than the operator")
    arrays = {f"in{n}": each for n, each in enumerate(case.inputs) if isinstance(each, np.ndarray)}
    model = model_for(case, arrays)
    strategies = strategies_of(model)
    assert {each["outputs"][0]["layout"] for each in strategies} == set(case.splits.split())
    if case.kind == "Scatter":  # The reference has it only under its newer name.
        case = Case("ScatterElements", case.inputs, case.splits, case.attributes)
    whole = ReferenceEvaluator(model_for(case, arrays)).run(None, arrays)
    for strategy in strategies:
        check(case, strategy, arrays, whole)


def test_unpooling_splits_only_indices_that_come_from_a_pool(strategies_of):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    pool = helper.make_node("MaxPool", ["x"], ["p", "i"], **window)
    unpool = helper.make_node("MaxUnpool", ["p", "i"], ["y"], name="op", **window)
    x = reals(2, 4, 4, 4)

    def layouts(model):
        return {each["outputs"][0]["layout"] for each in strategies_of(model)}

    def run(own):
        return ReferenceEvaluator(model_of([pool, unpool], {"x": own}, "y")).run(None, {"x": own})[
            0
        ]

    given = {"p": reals(2, 4, 2, 2), "i": below(128, 2, 4, 2, 2)}
    assert layouts(model_of([unpool], given, "y")) == {"P"}
    assert layouts(model_of([pool, unpool], {"x": x}, "y")) == {"P", "S(0)", "S(1)"}
    for dim in (0, 1):
        shards = [run(shard) for shard in np.split(x, 2, dim)]
        np.testing.assert_array_equal(np.concatenate(shards, dim), run(x))
