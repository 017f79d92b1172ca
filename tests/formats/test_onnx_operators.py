"""ONNX's operators: their shapes against its own test cases, and their costs by hand."""

import collections
import importlib
import math
import pkgutil
import re
import warnings

import numpy as np
import onnx.compose
import onnx.defs
import pytest
from checkout import ROOT
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node as node_cases

node = helper.make_node
# These work out their results in Python's loops, for many seconds.
SLOW_CASES = {"averagepool", "lppool", "maxpool", "image_decoder", "ai_onnx_ml"}
DTYPES = {"bool": "bool", "float32": "f32", "float64": "f64", "float16": "f16", "int64": "i64"}
DTYPES |= {"int32": "i32", "int8": "i8", "uint8": "u8", "bfloat16": "bf16"}


def listed_as_unknown():
    table = (ROOT / "docs/formats.md").read_text().split("| Unknown | Why |")[1].split("\n\n")[0]
    return set(re.findall(r"`(\w+)`", table))


def test_the_manual_lists_the_standard_operators_that_are_unknown(cli):
    known = {alias for each in cli.json("ops")["ops"] for alias in each["aliases"]}
    standard = {each.name for each in onnx.defs.get_all_schemas() if not each.domain}
    unknown = {name for name in standard - {"Constant"} if f"onnx:{name}" not in known}
    assert unknown == listed_as_unknown() & standard


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def cases_by_opset():
    """Each case's graph, under names of its own and with its inputs stored, and its results."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name not in SLOW_CASES:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    unknown = listed_as_unknown()
    found = collections.defaultdict(list)
    for case in node_cases._NodeTestCases:
        first = case.model.graph.node[0]
        if "_expanded" in case.name or first.domain or first.op_type in unknown:
            continue
        if re.match("test_range_b?float16", case.name):  # Sizes are not followed in these types.
            continue
        inputs, results = ([as_array(each) for each in side] for side in case.data_sets[0])
        plain = (np.ndarray, np.generic)
        if not all(isinstance(x, plain) and x.dtype.kind not in "OUSc" for x in inputs + results):
            continue
        if any(x.size == 0 and x.dtype.kind == "f" for x in inputs):  # No weight may be empty.
            continue
        graph = onnx.compose.add_prefix_graph(case.model.graph, f"{case.name}/")
        for declared, value in zip(graph.input, inputs, strict=True):
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
        found[case.model.opset_import[0].version].append((graph, results))
    return found


def test_types_agree_with_the_test_cases_of_onnx(cli, write):
    checked = 0
    for opset, cases in cases_by_opset().items():
        joined = helper.make_graph([], "cases", [], [])
        for graph, _ in cases:
            joined.node.extend(graph.node)
            joined.initializer.extend(graph.initializer)
            joined.output.extend(helper.make_empty_tensor_value_info(y.name) for y in graph.output)
        own = helper.make_model(joined, opset_imports=[helper.make_opsetid("", opset)])
        found = cli.json("inspect", write(own.SerializeToString(), "cases.onnx"), "--inference")
        assert (found["unknown_ops"], [w for w in found["warnings"] if "ignored" in w]) == ([], [])
        expected = [result for _, results in cases for result in results]
        for output, result in zip(found["outputs"], expected, strict=True):
            assert tuple(map(int, output["shape"])) == result.shape, output
            if not output["name"].startswith("test_sce"):  # A loss is kept in f32.
                assert output["dtype"] == DTYPES.get(result.dtype.name, output["dtype"]), output
            checked += 1
    assert checked > 1000


@pytest.fixture
def save(write):
    """Inputs and weights are given by their shapes, or by a shape and a type."""

    def save(nodes, inputs, weights=None, outputs=("y",), constants=None):
        def typed(given):
            return given if isinstance(given, tuple) else (given, TensorProto.FLOAT)

        declared = [
            helper.make_tensor_value_info(name, typed(given)[1], typed(given)[0])
            for name, given in inputs.items()
        ]
        stored = [
            TensorProto(name=name, dims=typed(given)[0], data_type=typed(given)[1])
            for name, given in (weights or {}).items()
        ]
        stored += [numpy_helper.from_array(np.array(v), k) for k, v in (constants or {}).items()]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(nodes, "test", declared, results, stored)
        return write(helper.make_model(graph).SerializeToString(), "model.onnx")

    return save


@pytest.fixture
def cost_of(cli):
    """Of the operator named op, on one device."""
    return lambda path, *flags: cli.json(
        "strategies", path, "--cluster 1xH100 --op op --runtime ideal", *flags
    )["strategies"][0]


def lstm(save, steps, batch, features=32, hidden=64):
    own = node("LSTM", ["x", "w", "r", "b", "", "h", "h"], ["y"], "op", direction="bidirectional")
    weights = {"w": [2, 4 * hidden, features], "r": [2, 4 * hidden, hidden], "b": [2, 8 * hidden]}
    return save([own], {"x": [steps, batch, features]}, weights | {"h": [2, batch, hidden]})


def test_an_lstm_counts_its_weights_products_and_gates(cli, save, cost_of):
    path = lstm(save, steps=10, batch=4)
    assert cli.json("inspect", path)["parameter_count"] == str(2 * 256 * (32 + 64 + 2))
    cost = cost_of(path)
    from_input, from_state = (2 * 40 * 2 * 256 * size for size in (32, 64))
    assert cost["forward"]["flops"] == from_input + from_state
    assert cost["backward"]["flops"] == from_input + 2 * from_state  # x needs no gradient.
    operands = 40 * 32 + 2 * 256 * (32 + 64 + 2) + 2 * (2 * 4 * 64)
    assert int(cost["saved_bytes"]) == 4 * (operands + 40 * 2 * 64 * (4 + 1 + 1))


def test_the_steps_of_a_recurrence_run_in_turn(save, cost_of):
    def seconds(steps, batch):
        return cost_of(lstm(save, steps, batch))["seconds"]

    assert seconds(1024, 1) > 100 * seconds(1, 1024)
    assert seconds(1024, 1) == pytest.approx(2 * seconds(512, 1), rel=0.02)


@pytest.mark.parametrize(
    ("attributes", "keys"),
    [
        ({}, 1024),
        ({"is_causal": 1}, 768 + 256 / 2),
        ({"is_causal": 1, "left_window_size": 99}, 100),
    ],
)
def test_queries_see_all_of_the_past(save, cost_of, attributes, keys):
    own = node("Attention", ["q", "k", "k", "", "p", "p"], ["y"], "op", **attributes)
    path = save([own], {"q": [2, 8, 256, 64], "k": [2, 2, 256, 64], "p": [2, 2, 768, 64]})
    assert cost_of(path)["forward"]["flops"] == pytest.approx(4 * 2 * 8 * 256 * keys * 64)


PRODUCTS = [
    (
        node("GRU", ["x", "w", "r"], ["", "y"]),
        {"x": [5, 2, 4], "w": [1, 18, 4], "r": [1, 18, 6]},
        2 * 10 * 18 * (4 + 6),
    ),
    (
        node("Attention", ["q", "q", "q", "", "p", "p"], ["y"], is_causal=1),
        {"q": [1, 2, 4, 8], "p": [1, 2, 12, 8]},
        4 * 2 * 4 * (12 + 2) * 8,
    ),
    (
        node("DeformConv", ["x", "w", "o"], ["y"]),
        {"x": [2, 4, 5, 5], "w": [6, 4, 3, 3], "o": [2, 18, 3, 3]},
        2 * (2 * 9) * 6 * (4 * 9),
    ),
    (
        node("GroupedMatMul", ["x", "w", "i"], ["y"]),
        {"x": [10, 4], "w": [8, 4, 6], "i": ([10, 2], TensorProto.INT64)},
        2 * 20 * 4 * 6,
    ),
    (node("CausalConvWithState", ["x", "w"], ["y"]), {"x": [2, 4, 9], "w": [4, 1, 3]}, 2 * 72 * 3),
]


@pytest.mark.parametrize(("own", "inputs", "flops"), PRODUCTS, ids=[p[0].op_type for p in PRODUCTS])
def test_flops_of_products(cli, save, own, inputs, flops):
    assert cli.json("inspect", save([own], inputs))["forward_matmul_flops"] == pytest.approx(flops)


@pytest.mark.parametrize(
    ("kind", "inputs", "constants", "flops"),
    [
        ("DFT", {"x": [3, 64, 2]}, {}, 3 * 5 * 64 * 6),
        ("STFT", {"x": [3, 40, 1]}, {"step": 8, "window": [0.5] * 16}, 3 * 4 * 2.5 * 16 * 4),
        ("Det", {"x": [5, 6, 6]}, {}, 5 * 2 * 6**3 / 3),
        ("GridSample", {"x": [2, 3, 9, 9], "grid": [2, 4, 5, 2]}, {}, 2 * 3 * 20 * 2 * 4),
    ],
)
def test_flops_of_other_operators(save, cost_of, kind, inputs, constants, flops):
    path = save([node(kind, [*inputs, *constants], ["y"], "op")], inputs, constants=constants)
    assert cost_of(path)["forward"]["flops"] == pytest.approx(flops)


def test_operators_that_have_no_test_case(cli, save):
    nodes = [
        node("MaxRoiPool", ["x", "rois"], ["pooled"], pooled_shape=[2, 3]),
        node("Multinomial", ["rois"], ["classes"], sample_size=3),
        node("RandomNormal", [], ["normal"], shape=[4, 2], mean=1.0),
        node("RandomUniformLike", ["rois"], ["uniform"], high=2.0),
    ]
    path = save(nodes, {"x": [2, 4, 9, 9], "rois": [7, 5]}, outputs=[n.output[0] for n in nodes])
    found = cli.json("inspect", path, "--dtype bf16")
    assert [(y["dtype"], *map(int, y["shape"])) for y in found["outputs"]] == [
        ("bf16", 7, 4, 2, 3),
        ("i32", 7, 3),
        ("bf16", 4, 2),
        ("bf16", 7, 5),
    ]
    assert found["warnings"] == []


def test_tables_and_scales_are_no_weights_and_take_the_float_type_of_the_job(cli, save):
    nodes = [
        node("OneHot", ["ids", "depth", "values"], ["hot"]),
        node("DequantizeLinear", ["codes", "scale"], ["plain"]),
        node("RotaryEmbedding", ["x", "cos", "cos", "ids"], ["turned"]),
    ]
    inputs = {"ids": ([2, 4], TensorProto.INT64), "x": [2, 2, 4, 8]}
    stored = {"codes": ([8, 8], TensorProto.INT8), "cos": [64, 4]}
    constants = {"depth": 5, "values": np.float32([0, 1]), "scale": np.float32(0.1)}
    path = save(nodes, inputs, stored, ["hot", "plain", "turned"], constants)
    found = cli.json("inspect", path, "--dtype bf16")
    assert (found["parameter_count"], {y["dtype"] for y in found["outputs"]}) == ("0", {"bf16"})


def test_a_gradient_passes_through_simulated_quantization(cli, save, cost_of):
    nodes = [
        node("QuantizeLinear", ["w", "scale"], ["codes"], axis=1),
        node("DequantizeLinear", ["codes", "scale"], ["rounded"], axis=1),
        node("MatMul", ["x", "rounded"], ["h"]),
        node("QuantizeLinear", ["h", "scale"], ["q"], "op"),
        node("Transpose", ["q"], ["t"]),
        node("DequantizeLinear", ["t", "scale"], ["y"], axis=0),
    ]
    path = save(nodes, {"x": [8, 64]}, {"w": [64, 32], "scale": [32]})
    plan = cli.json("evaluate", path, "--cluster 2xH100 --layout dp=2")
    reduced = [c["tensor"] for c in plan["collectives"] if c["phase"] != "PHASE_FORWARD"]
    assert reduced == ["w"]
    assert int(cost_of(path)["result_bytes"]) == 4 * 8 * 32
    assert int(cost_of(path, "--inference")["result_bytes"]) == 8 * 32


@pytest.mark.parametrize(
    ("own", "inputs", "cause"),
    [
        (
            node("GRU", ["x", "w", "r"], ["y"], direction="bidirectional"),
            {"x": [5, 2, 4], "w": [1, 18, 4], "r": [1, 18, 6]},
            "where [2, 18, 4] is needed",
        ),
        (node("Attention", ["q", "q", "q", "", "q"], ["y"]), {"q": [1, 2, 4, 8]}, "or neither"),
        (node("RotaryEmbedding", ["x", "x", "x"], ["y"]), {"x": [2, 4, 8]}, "'num_heads'"),
        (node("STFT", ["x", "n"], ["y"]), {"x": [2, 9, 1], "n": [1]}, "frame_step must be a const"),
        (node("DepthToSpace", ["x"], ["y"], blocksize=2), {"x": [1, 6, 2, 2]}, "mismatched shapes"),
        (node("Det", ["x"], ["y"]), {"x": [2, 3]}, "where [3, 3] is needed"),
    ],
    ids=lambda each: getattr(each, "op_type", ""),
)
def test_errors_name_their_cause(cli, save, own, inputs, cause):
    assert cause in cli.error("inspect", save([own], inputs))


def test_a_decoder_with_a_past_splits_by_heads(cli, save):
    heads = {"q_num_heads": 8, "kv_num_heads": 4}
    nodes = [node("MatMul", ["x", f"w{name}"], [name]) for name in "qkv"]
    for name, count in zip("qk", heads.values(), strict=True):
        turn = node("RotaryEmbedding", [name, "cos", "sin", "at"], [name * 2], num_heads=count)
        nodes.append(turn)
    results = ["a", "keys", "values"]
    nodes += [
        node("Attention", ["qq", "kk", "v", "", "pk", "pv"], results, "op", is_causal=1, **heads),
        node("MatMul", ["a", "wo"], ["y"]),
    ]
    past = ["batch", 4, "past", 16]
    inputs = {"x": ["batch", 32, 128], "at": (["batch", 32], TensorProto.INT64)}
    weights = {"wq": [128, 128], "wk": [128, 64], "wv": [128, 64], "wo": [128, 128]}
    tables = {"cos": [256, 8], "sin": [256, 8]}
    path = save(nodes, inputs | {"pk": past, "pv": past}, weights | tables, ["y", *results[1:]])
    job = [path, "--batch 8 --dim past=96"]
    assert cli.json("inspect", *job)["parameter_count"] == str(
        sum(map(math.prod, weights.values()))
    )
    plan = cli.json("evaluate", *job, "--cluster 4xH100 --layout dp=2,tp=2,micro=1")
    (attention,) = (each for each in plan["operators"] if each["name"] == "op")
    assert [y["layout"] for y in attention["outputs"]] == ["S(0),S(2)", "S(0),S(1)", "S(0),S(1)"]
