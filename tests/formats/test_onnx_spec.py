"""ONNX's functions, defaults and shape arithmetic, against its specification."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

node = helper.make_node


def tensor(name, shape=None, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def imports(opset):
    return [helper.make_opsetid("", opset), helper.make_opsetid("lab", 1)]


def model(nodes, shape, opset=21, functions=(), inputs=(), **options):
    graph = helper.make_graph(
        nodes, "test", [tensor("x", shape), *inputs], [tensor("y")], **options
    )
    return helper.make_model(graph, opset_imports=imports(opset), functions=functions)


def constant(name, value, kind=np.int64):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.array(value, kind)))


def function(name, nodes, opset=21, attributes=(), **defaults):
    usual = [helper.make_attribute(*each) for each in defaults.items()]
    return helper.make_function("lab", name, ["x"], ["y"], nodes, imports(opset), attributes, usual)


def call(name, **attributes):
    return node(name, ["x"], ["y"], domain="lab", **attributes)


def referring(own, name, to):
    own.attribute.append(AttributeProto(name=name, ref_attr_name=to, type=AttributeProto.INT))
    return own


@pytest.fixture
def save(write):
    return lambda own: write(own.SerializeToString(), "model.onnx")


@pytest.fixture
def shape_of(cli, save):
    def shape_of(own, *flags):
        return [int(size) for size in cli.json("inspect", save(own), *flags)["outputs"][0]["shape"]]

    return shape_of


FUNCTIONS = [
    function("Flat", [referring(node("Flatten", ["x"], ["y"]), "axis", "at")], at=2),
    function("Passes", [referring(call("Flat"), "at", "cut")], attributes=["cut"]),
    function("Overrides", [referring(call("Flat"), "at", "cut")], cut=3),
    function("Plain", [referring(node("Flatten", ["x"], ["y"]), "axis", "at")], attributes=["at"]),
]


@pytest.mark.parametrize(
    ("name", "attributes", "rows"),
    [
        ("Flat", {}, 6),
        ("Flat", {"at": 0}, 1),
        ("Passes", {}, 6),
        ("Passes", {"cut": 3}, 30),
        ("Overrides", {}, 30),
        ("Overrides", {"cut": 1}, 2),
        ("Plain", {}, 2),
    ],
)
def test_an_attribute_comes_from_the_call_or_the_nearest_default(shape_of, name, attributes, rows):
    own = model([call(name, **attributes)], [2, 3, 5, 7], functions=FUNCTIONS)
    assert shape_of(own) == [rows, 210 // rows]


def test_one_function_may_be_called_with_an_attribute_and_without(shape_of):
    nodes = [
        node("Passes", ["x"], ["a"], domain="lab", cut=3),
        node("Passes", ["x"], ["b"], domain="lab"),
        node("Einsum", ["a", "b"], ["y"], equation="ab,cd->abcd"),
    ]
    assert shape_of(model(nodes, [2, 3, 5, 7], functions=FUNCTIONS)) == [30, 7, 6, 35]


def test_defaults_reach_a_call_in_a_branch(shape_of):
    branch = helper.make_graph([node("Flat", ["x"], ["z"], domain="lab")], "b", [], [tensor("z")])
    nodes = [node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)]
    condition = tensor("c", [], TensorProto.BOOL)
    assert shape_of(model(nodes, [2, 3, 5, 7], functions=FUNCTIONS, inputs=[condition])) == [6, 35]


def split_rows(cli, path):
    """The layouts under which the one operator needs statistics from other devices."""
    (name,) = (each["name"] for each in cli.json("plan", path, "--cluster 2xH100")["operators"])
    listed = cli.json("strategies", path, "--cluster 2xH100 --op", name)["strategies"]
    return {s["inputs"][0]["layout"] for s in listed if s["forward"]["communication_seconds"]}


def test_a_function_follows_its_own_opset(cli, save, shape_of):
    old = function("Old", [node("Unsqueeze", ["x"], ["y"], axes=[1])], opset=11)
    assert shape_of(model([call("Old")], [4, 6], functions=[old])) == [4, 1, 6]
    old = function("Old", [node("Softmax", ["x"], ["y"])], opset=11)
    path = save(model([call("Old")], [4, 4, 4], functions=[old]))
    assert split_rows(cli, path) == {"S(1)", "S(2)"}


@pytest.mark.parametrize(("kind", "holds"), [("Relu", True), ("Softmax", False)])
def test_an_export_keeps_the_meaning_of_an_older_function(cli, save, tmp_path, kind, holds):
    old = function("Old", [node(kind, ["x"], ["y"])], opset=11)
    path = save(model([call("Old")], [4, 4, 4], functions=[old]))
    cli.run("plan", path, "--cluster 2xH100 -o", tmp_path / "plan.json")
    export = ["export", tmp_path / "plan.json", "--format onnx --model", path, "-o", tmp_path / "o"]
    if holds:
        cli.run(*export)
        (own,) = onnx.load_from_string((tmp_path / "o").read_bytes()).graph.node
        assert (own.op_type, list(own.metadata_props)) == ("Relu", [])
    else:
        assert "Softmax follows opset 11" in cli.error(*export)


@pytest.mark.parametrize("kind", ["LayerNormalization", "RMSNormalization"])
def test_a_norm_takes_the_last_axis_whatever_its_scale(cli, save, kind):
    scale = numpy_helper.from_array(np.ones((4, 4), np.float32), "w")
    own = model([node(kind, ["x", "w"], ["y"])], [4, 4, 4], opset=23, initializer=[scale])
    assert split_rows(cli, save(own)) == {"S(2)"}


def unknown(x, **attributes):
    codes = node("DynamicQuantizeLinear", [x], ["codes", "scale", "zero"], **attributes)
    return [codes, node("Cast", ["codes"], ["y"], to=TensorProto.FLOAT)]


def test_defaults_are_those_of_the_opset(shape_of):
    assert shape_of(model([node("Concat", ["x", "x"], ["y"])], [2, 3], opset=1)) == [2, 6]
    nodes = [
        constant("step", 8),
        constant("size", 16),
        node("STFT", ["x", "step", "", "size"], ["y"]),
    ]
    assert shape_of(model(nodes, [1, 128, 1])) == [1, 15, 9, 2]
    nodes[-1].output[0] = "spectrum"  # ONNX itself now has to follow the shapes.
    nodes += unknown("spectrum")
    assert shape_of(model(nodes, [1, 128, 1])) == [1, 15, 9, 2]
    for opset, shape in ((17, [2, 5, 6, 2]), (20, [2, 8, 4, 2])):
        assert (
            shape_of(model([node("DFT", ["x"], ["y"], onesided=1)], [2, 8, 6, 1], opset)) == shape
        )


def test_an_attribute_of_a_later_opset_is_not_passed_over(cli, save, shape_of):
    assert shape_of(model(unknown("x"), [2, 3], opset=999)) == [2, 3]
    later = model(unknown("x", axis=1), [2, 3], opset=999)
    assert "is not declared" in cli.error("inspect", save(later))


@pytest.mark.parametrize("flags", ["", "--dtype bf16", "--dtype f64"])
@pytest.mark.parametrize(("size", "scale", "scaled"), [(10, 0.7, 7), (10, 0.9, 9), (1001, 1, 1001)])
def test_sizes_are_worked_out_in_f32(shape_of, flags, size, scale, scaled):
    resize = [constant("s", [scale], np.float32), node("Resize", ["x", "", "s"], ["y"])]
    product = [
        constant("s", scale, np.float32),
        node("Shape", ["x"], ["n"]),
        node("Cast", ["n"], ["f"], to=TensorProto.FLOAT),
        node("Mul", ["f", "s"], ["p"]),
        node("Cast", ["p"], ["m"], to=TensorProto.INT64),
        node("Resize", ["x", "", "", "m"], ["y"]),
    ]
    assert shape_of(model(resize, [size]), flags) == [scaled]
    assert shape_of(model(product, [size]), flags) == [scaled]


SHAPE_ARITHMETIC = [
    [constant("e", 0.5, np.float32), node("Pow", ["s", "e"], ["r"])],
    [constant("k", 5), node("Clip", ["s", "k"], ["r"])],
    [constant("k", 5), node("Clip", ["s", "", "k"], ["r"])],
    [constant("k", 0), node("CumSum", ["s", "k"], ["r"])],
    [constant("k", 0), node("CumSum", ["s", "k"], ["r"], reverse=1, exclusive=1)],
    [
        constant("k", 257),
        node("Mul", ["s", "k"], ["wide"]),
        node("Cast", ["wide"], ["r"], to=TensorProto.UINT8),
    ],
    [node("Sum", ["s"], ["r"])],
    [node("Sum", ["s", "s", "s"], ["r"])],
    [constant("k", 12), node("BitwiseAnd", ["s", "k"], ["r"])],
    [constant("k", [3, 1], np.int16), node("CastLike", ["k", "s"], ["r"])],
    [constant("k", [-1, 0]), node("GatherElements", ["s", "k"], ["r"])],
    [constant("k", [[2], [-3]]), node("GatherND", ["s", "k"], ["r"])],
    [constant("k", [[1]]), constant("v", [7]), node("ScatterND", ["s", "k", "v"], ["r"])],
    [constant("k", [-1]), constant("v", [7]), node("ScatterElements", ["s", "k", "v"], ["r"])],
    [
        constant("k", [[1], [2]]),
        constant("axes", [0]),
        node("Mul", ["s", "k"], ["m"]),
        node("ReduceSum", ["m", "axes"], ["r"], keepdims=0),
    ],
    [
        node("Split", ["s"], ["a", "b", "c"], num_outputs=3),
        node("Concat", ["c", "a"], ["r"], axis=0),
    ],
]


@pytest.mark.parametrize("steps", SHAPE_ARITHMETIC, ids=lambda steps: steps[-1].op_type)
def test_shape_arithmetic_agrees_with_the_reference(shape_of, steps):
    nodes = [node("Shape", ["x"], ["s"]), *steps, node("ConstantOfShape", ["r"], ["y"])]
    own = model(nodes, [4, 9, 16])
    (result,) = ReferenceEvaluator(own).run(None, {"x": np.zeros((4, 9, 16), np.float32)})
    assert shape_of(own) == list(result.shape)


@pytest.mark.parametrize(
    ("kind", "bits"), [("INT4", 4), ("UINT4", 4), ("FLOAT4E2M1", 4), ("INT2", 2)]
)
def test_narrow_types_are_packed(cli, save, kind, bits):
    def peak(name):
        table = TensorProto(name="q", data_type=getattr(TensorProto, name), dims=[4096, 1024])
        nodes = [
            node("Cast", ["q"], ["w"], to=TensorProto.FLOAT),
            node("MatMul", ["x", "w"], ["y"]),
        ]
        path = save(model(nodes, [2, 4096], initializer=[table]))
        plan = cli.json("evaluate", path, "--cluster 1xH100 --layout dp=1 --inference")
        return int(plan["cost"]["peak_memory_bytes"])

    assert peak("INT8") - peak(kind) == 4096 * 1024 * (8 - bits) // 8


def test_weights_count_wherever_they_are_stored(cli, save):
    weight = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[6, 9])
    product = [node("MatMul", ["x", "w"], ["z"])]
    branch = helper.make_graph(product, "b", [], [tensor("z")], initializer=[weight])
    nodes = [node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)]
    own = model(nodes, [2, 6], inputs=[tensor("c", [], TensorProto.BOOL)])
    assert cli.json("inspect", save(own))["parameter_count"] == "108"
    values = numpy_helper.from_array(np.ones(1, np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([3])), [6, 9])
    own = model([node("MatMul", ["x", "w"], ["y"])], [2, 6], sparse_initializer=[sparse])
    assert cli.json("inspect", save(own))["parameter_count"] == "54"
