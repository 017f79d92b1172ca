import math

import onnx
import pytest
from onnx import TensorProto, helper

FLOPS_A_SAMPLE = {
    "light_bvlc_alexnet": 1_309_120_768,
    "light_inception_v1": 2_863_112_704,
    "light_resnet50": 8_178_368_512,
    "light_squeezenet": 698_303_872,
    "light_vgg19": 39_264_124_928,
}
TEXT_MODELS = [
    "bert_base_torchscript",
    "gpt2_dynamo",
    "gpt2_torchscript",
    "llama_small_torchscript",
]
ELEMENTWISE = {
    1: "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Floor "
    "Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu "
    "Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu",
    2: "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less "
    "LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Xor",
    3: "Where",
}


def tensor(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def model(nodes, inputs, outputs, opset=20, functions=(), **options):
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("lab", 1)]
    graph = helper.make_graph(nodes, "test", inputs, outputs, **options)
    return helper.make_model(graph, opset_imports=imports, functions=functions).SerializeToString()


@pytest.mark.parametrize(("name", "flops"), FLOPS_A_SAMPLE.items())
def test_flops_of_convolutional_networks_at_any_batch(cli, data, name, flops):
    path = data / "onnx" / f"{name}.onnx"
    assert cli.json("inspect", path)["forward_matmul_flops"] == flops
    assert cli.json("inspect", path, "--batch 48")["forward_matmul_flops"] == 48 * flops


def test_resnet50_counts_no_running_statistics(cli, data):
    assert cli.json("inspect", data / "onnx/light_resnet50.onnx")["parameter_count"] == "25557032"


@pytest.mark.parametrize(
    "name", [*FLOPS_A_SAMPLE, *TEXT_MODELS, "vit_base_dynamo", "resnet18_training"]
)
def test_every_sample_plans_and_its_plan_evaluates_the_same(cli, data, tmp_path, name):
    job = [data / "onnx" / f"{name}.onnx", "--cluster 2x3xA100-80GB --batch 16 --runtime ideal"]
    job += ["--seq 128"] if name in TEXT_MODELS else []
    plan = cli.json("plan", *job, "-o", tmp_path / "plan.json")
    assert not [w for w in plan["warnings"] if "unknown" in w or "ignored" in w]
    step = plan["cost"]["step_seconds"]
    assert 0.5 * step < plan["search"]["lower_bound_seconds"] <= step * (1 + 1e-9)
    assert all(step <= baseline["step_seconds"] for baseline in plan["baselines"])
    assert cli.json("evaluate", *job, "--plan", tmp_path / "plan.json")["cost"] == plan["cost"]


def test_a_training_graph_gets_no_second_backward_pass(cli, data):
    path = data / "onnx/resnet18_training.onnx"
    plan = cli.json("evaluate", path, "--cluster 4xH100 --layout dp=4")
    assert {c["phase"] for c in plan["collectives"]} == {"PHASE_FORWARD"}
    assert plan["cost"]["memory"]["gradient_bytes"] == "0"
    reduced = sum(int(c["bytes"]) * c["count"] for c in plan["collectives"])
    updates = cli.json("inspect", path)["outputs"]
    assert reduced == 4 * sum(math.prod(map(int, update["shape"])) for update in updates)


def test_unbound_dimensions_are_all_listed(cli, data):
    assert "'batch', 'seq'" in cli.error("inspect", data / "onnx/gpt2_dynamo.onnx")


def test_a_size_with_no_name_is_named_after_its_input(cli, write):
    nodes = [helper.make_node("Relu", ["x.1"], ["y"])]
    path = write(model(nodes, [tensor("x.1", [2, None])], [tensor("y", None)]))
    assert cli.json("inspect", path, "--dim x_1_1=5")["outputs"][0]["shape"] == ["2", "5"]


def test_every_elementwise_operator_is_known(cli, write):
    nodes = [
        helper.make_node(kind, ["x", "y", "x"][:count], [kind])
        for count, kinds in ELEMENTWISE.items()
        for kind in kinds.split()
    ]
    outputs = [tensor(node.output[0], None) for node in nodes]
    result = cli.json(
        "inspect", write(model(nodes, [tensor("x", [4, 6]), tensor("y", [6])], outputs))
    )
    assert result["unknown_ops"] == []
    assert [output["shape"] for output in result["outputs"]] == [["4", "6"]] * len(nodes)


def test_an_absent_weight_file_is_not_needed(cli, write):
    weight = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[6, 9])
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="absent.bin")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    path = write(model(nodes, [tensor("x", [None, 6])], [tensor("y", None)], initializer=[weight]))
    result = cli.json("inspect", path, "--batch 5")
    assert (result["parameter_count"], result["forward_matmul_flops"]) == ("54", 2 * 5 * 54)


def test_old_softmax_covers_all_the_later_axes(cli, write):
    def own_collectives(opset):
        node = helper.make_node("Softmax", ["x"], ["y"], name="s", axis=1)
        path = write(model([node], [tensor("x", [4, 4, 4])], [tensor("y", None)], opset))
        listed = cli.json("strategies", path, "--cluster 2xH100 --op s")["strategies"]
        return {s["inputs"][0]["layout"] for s in listed if s["forward"]["communication_seconds"]}

    assert own_collectives(11) == {"S(1)", "S(2)"}
    assert own_collectives(13) == {"S(1)"}


def test_unknown_operators(cli, write):
    nodes = [helper.make_node("Relu", ["x"], ["y"], name="odd", domain="lab")]
    inputs = [tensor("x", ["batch", 6])]
    path = write(model(nodes, inputs, [tensor("y", ["2*batch", 3])]))
    result = cli.json("inspect", path, "--batch 4")
    assert (result["unknown_ops"], result["outputs"][0]["shape"]) == (["Relu"], ["8", "3"])
    path = write(model(nodes, inputs, [tensor("y", None)]))
    assert "'odd' (onnx:lab.Relu): unknown" in cli.error("inspect", path, "--batch 4")


def test_onnx_types_the_standard_operators_that_we_lack(cli, write):
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        helper.make_node("MatMulInteger", ["q", "q"], ["p"]),
        helper.make_node("Relu", ["p"], ["y"]),
    ]
    result = cli.json("inspect", write(model(nodes, [tensor("x", [5, 3, 3])], [tensor("y", None)])))
    assert result["unknown_ops"] == ["DynamicQuantizeLinear", "MatMulInteger"]
    assert result["outputs"][0]["shape"] == ["5", "3", "3"]


def test_an_unknown_operator_with_an_unnamed_batch_and_a_result_left_out(cli, write):
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "", "zero"]),
        helper.make_node("Sub", ["q", "zero"], ["y"]),
    ]
    inputs = [tensor("x", [None, 7, 4])]
    result = cli.json("inspect", write(model(nodes, inputs, [tensor("y", None)])), "--batch 24")
    assert result["outputs"][0]["shape"] == ["24", "7", "4"]


def test_the_constants_of_an_exported_group_norm_are_no_parameters(cli, write):
    ones = helper.make_tensor("ones", TensorProto.FLOAT, [4], [1] * 4)
    nodes = [
        helper.make_node("Constant", [], ["c"], value=ones),
        helper.make_node("InstanceNormalization", ["x", "c", "c"], ["y"]),
    ]
    path = write(model(nodes, [tensor("x", [2, 4, 9])], [tensor("y", None)]))
    assert cli.json("inspect", path)["parameter_count"] == "0"


@pytest.mark.parametrize(("calls", "cause"), [(2, "1,000,000 operators"), (0, "call themselves")])
def test_functions_that_would_inline_without_end_are_refused(cli, write, calls, cause):
    def call(name):
        return helper.make_node(name, ["x"], ["y"], domain="lab")

    functions = [
        helper.make_function(
            "lab", f"f{n}", ["x"], ["y"], [call(f"f{n + 1}")] * calls or [call("f0")], []
        )
        for n in range(60)
    ]
    path = write(model([call("f0")], [tensor("x", [4])], [tensor("y", None)], functions=functions))
    assert cause in cli.error("inspect", path)


def test_functions_are_inlined(cli, write):
    body = [helper.make_node("MatMul", ["a", "a"], ["b"])]
    square = helper.make_function(
        "lab", "Square", ["a"], ["b"], body, [onnx.OperatorSetIdProto(version=20)]
    )
    nodes = [helper.make_node("Square", ["x"], ["y"], domain="lab")]
    path = write(model(nodes, [tensor("x", [4, 4])], [tensor("y", None)], functions=[square]))
    assert cli.json("inspect", path)["forward_matmul_flops"] == 2 * 4**3


def test_every_cut_off_file_is_refused(cli, write):
    whole = model([helper.make_node("Relu", ["x"], ["y"])], [tensor("x", [4])], [tensor("y", [4])])
    for length in range(1, len(whole) - 20, 5):
        assert "cut off" in cli.error("inspect", write(whole[:length]))
