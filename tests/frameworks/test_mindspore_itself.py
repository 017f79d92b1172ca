"""MindIR that real MindSpore exports, and our annotations in real MindSpore."""

import json
import math

import mindspore as ms
import mindspore_models as models
import numpy as np
import pytest
from mindspore.parallel._tensor import _get_tensor_strategy, _load_tensor

import shardwright as sw

JOB = {"cluster": "8xAscend-910B", "runtime": "ideal"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By name: the file, and MindSpore's count of its parameters."""
    folder = tmp_path_factory.mktemp("mindir")
    names = [
        "perceptron",
        "transformer",
        "convolutional",
        "assorted",
        "any_batch",
        "branching",
        "training",
        "scaled_training",
        "upsampling",
    ]
    paths = {name: folder / f"{name}.mindir" for name in names}
    return {name: (path, models.save(getattr(models, name), path)) for name, path in paths.items()}


@pytest.mark.parametrize(
    "name", ["perceptron", "transformer", "convolutional", "assorted", "branching", "upsampling"]
)
def test_a_network_has_mindspores_own_parameters_and_result(saved, name):
    path, count = saved[name]
    found = sw.inspect(path)
    assert (found["unknown_ops"], int(found["parameter_count"])) == ([], count)
    assert [each.split()[0] for each in found["warnings"]] == ["control"] * (name == "branching")
    network, inputs = getattr(models, name)()
    results = network(*inputs)
    shapes = [list(x.shape) for x in (results if isinstance(results, tuple) else [results])]
    assert [list(map(int, each["shape"])) for each in found["outputs"]] == shapes
    assert sw.plan(path, **JOB).step_seconds > 0


def test_an_open_batch_a_new_batch_and_a_training_step_are_the_same_network(saved):
    costs = [
        sw.evaluate(saved[name][0], **JOB, batch=64, layout="dp=8").to_dict()["cost"]
        for name in ("convolutional", "any_batch", "training", "scaled_training")
    ]
    constants = {(cost["step_seconds"], cost["peak_memory_bytes"]) for cost in costs}
    assert len(constants) == 1


@pytest.mark.parametrize("name", ["transformer", "assorted", "upsampling"])
def test_constants_that_were_folded_from_the_batch_follow_it(saved, name):
    small, large = (sw.inspect(saved[name][0], batch=batch) for batch in (8, 24))
    assert large["forward_matmul_flops"] == 3 * small["forward_matmul_flops"] > 0


def test_a_file_that_is_cut_off_is_refused(saved, write):
    whole = saved["transformer"][0].read_bytes()
    for size in (20, len(whole) // 2, len(whole) - 5):
        with pytest.raises(sw.BadInputError, match="MindIR file is cut off"):
            sw.inspect(write(whole[:size], "cut.mindir"))


def test_primitives_accept_our_strategies_and_layouts(saved):
    pins = {"up": "I,S(1)", "down": "I,S(0)"}
    plan = sw.plan(saved["perceptron"][0], **JOB, framework="mindspore", mesh="2x4", pin=pins)
    file = json.loads(plan.export("mindspore-strategy"))["parallel_strategy_item"]
    layouts, network = sw.mindspore_layouts(plan), models.Perceptron()
    primitives = {
        "Default/MatMul-op0": network.first,
        "Default/ReLU-op0": network.activate,
        "Default/MatMul-op1": network.second,
        "Default/Softmax-op0": network.normalize,
    }
    assert layouts.keys() == file.keys() == primitives.keys()
    for name, primitive in primitives.items():
        strategy = tuple(map(tuple, file[name]["parallel_strategy"]))
        assert primitive.shard(strategy).attrs["in_strategy"] == strategy
        assert len(primitive.shard(layouts[name]).attrs["in_layout"]) == len(strategy)


@pytest.mark.parametrize("name", ["perceptron", "transformer"])
def test_mindspore_cuts_our_slices_for_every_operand(saved, name):
    plan = sw.evaluate(saved[name][0], **JOB, layout="tp=4")
    layouts, split = sw.mindspore_layouts(plan), 0
    for op in json.loads(plan.export("mindspore"))["operators"]:
        for tensor, layout in zip(op["inputs"], layouts[op["name"]], strict=True):
            own, shape = layout.to_dict(), list(map(int, tensor["shape"]))
            assert json.loads(json.dumps(own["tensor_map"])) == tensor["tensor_map"]
            cut = list(map(int, tensor["slice_shape"]))
            parts = _get_tensor_strategy(own["device_matrix"], own["tensor_map"])
            assert cut == [size / part for size, part in zip(shape, parts, strict=True)]
            split += cut != shape
            # `_load_tensor` cannot cut a dimension that lies on several axes.
            if shape and all(isinstance(axis, int) for axis in own["tensor_map"]):
                whole = ms.Tensor(np.arange(math.prod(shape)).reshape(shape))
                piece = _load_tensor(whole, own["device_matrix"], own["tensor_map"], rank_id=5)
                assert list(piece.shape) == cut
    assert split >= 6


def test_mindspore_cuts_the_slices_of_one_described_operator():
    shapes, strategy = [(8, 16), (16, 4)], [(2, 2), (2, 1)]
    found = sw.describe_operator("MatMul", shapes, cluster="8xH100", strategy=strategy, rank=2)
    matrix = list(map(int, found["device_matrix"]))
    for shape, operand in zip(shapes, found["inputs"], strict=True):
        whole = ms.Tensor(np.arange(math.prod(shape)).reshape(shape))
        cuts = [_load_tensor(whole, matrix, operand["tensor_map"], rank_id=r) for r in range(8)]
        assert list(cuts[2].shape) == list(map(int, operand["slice_shape"]))
        alike = [rank for rank, cut in enumerate(cuts) if (cut == cuts[2]).all()]
        assert alike == list(map(int, operand["gradient_reduction"]["group"]))
