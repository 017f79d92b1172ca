"""The exports that annotate operators, and the search within what each can express."""

import json
import math

import onnx
import pytest
import simulation
import torch
from onnx import TensorProto, helper

import shardwright as sw
from shardwright._spmd.layout import Layout, Mesh

MESH, SHAPE = Mesh(("x", "y"), (2, 4)), (16, 24, 6)
# A layout; Paddle's dims_mapping and MindSpore's tensor_map, or None; and whether ONNX has it.
LAYOUTS = {
    "S(0),S(1)": ([0, 1, -1], [1, 0, -1], True),
    "I,S(1)": ([-1, 1, -1], [-1, 0, -1], True),
    "R,I": ([-1, -1, -1], [-1, -1, -1], True),
    "S(0),S(0)": (None, [[1, 0], -1, -1], True),
    "S(0,order=1),S(0,order=0)": (None, [[0, 1], -1, -1], True),
    "S(0,inner=8),S(0,outer=2)": (None, [[1, 0], -1, -1], True),
    "I,S(1,outer=3)": (None, None, True),
    "S(1),S(2)": (None, None, False),
    "P,S(0)": ([1, -1, -1], None, False),
}


def plan_of(write, layout):
    def tensor(name):
        return [{"tensor": name, "shape": SHAPE, "layout": layout}]

    axes = [{"name": n, "size": size} for n, size in zip(MESH.names, MESH.sizes, strict=True)]
    op = {"name": "negate", "type": "neg", "inputs": tensor("a"), "outputs": tensor("b")}
    return write({"mesh": {"axes": axes}, "operators": [op]}, "plan.json")


def model_of(nodes, shape, weights=()):
    ends = [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in "ab"]
    return helper.make_model(
        helper.make_graph(nodes, "g", ends[:1], ends[1:], weights), ir_version=8
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_paddle_and_mindspore_state_a_layout_or_say_that_they_cannot(cli, write, layout):
    for kind, key, wanted in zip(
        ("paddle", "mindspore"), ("dims_mapping", "tensor_map"), LAYOUTS[layout], strict=False
    ):
        done = cli.run("export", plan_of(write, layout), "--format", kind)
        (tensor,) = json.loads(done.stdout)["operators"][0]["inputs"]
        assert (tensor[key] if tensor["exact"] else None) == wanted
        assert ("cannot express" in done.stderr) == (wanted is None)


def onnx_shards(spec, whole):
    """By device, as ONNX's definition of a ShardingSpecProto deals them out."""
    shards = [whole]
    for dim in spec.sharded_dim:
        indices = [
            torch.arange(whole.shape[dim.axis]).view([f.dim_value for f in dim.simple_sharding])
        ]
        for position, factor in enumerate(dim.simple_sharding):
            indices = [own for x in indices for own in x.chunk(factor.num_shards, position)]
        shards = [x.index_select(dim.axis, own.flatten()) for x in shards for own in indices]
    groups = {group.key: group.value for group in spec.index_to_device_group_map}
    pairs = zip(spec.device, shards, strict=True)
    return {device: x.tolist() for key, x in pairs for device in groups.get(key, [key])}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_onnx_gives_each_device_the_plans_elements_or_the_export_says_why_not(
    write, tmp_path, layout
):
    source = write(model_of([helper.make_node("Neg", ["a"], ["b"])], SHAPE).SerializeToString())
    warnings = sw.Plan.load(plan_of(write, layout)).export_onnx(source, tmp_path / "out.onnx")
    model = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, model.configuration[0].num_devices) == (11, 8)
    assert (warnings == []) == LAYOUTS[layout][2]
    whole = torch.arange(math.prod(SHAPE)).view(SHAPE)
    own = Layout.parse(layout, SHAPE, MESH)
    planned = {r: simulation.shard(whole, own, MESH.coordinates(r)).tolist() for r in range(8)}
    found = onnx_shards(model.graph.node[0].device_configurations[0].sharding_spec[0], whole)
    assert found == planned or warnings


def test_onnx_annotates_both_nodes_of_a_fused_pair_and_each_stage(cli, serve, write, tmp_path):
    weights = [helper.make_tensor(n, TensorProto.FLOAT, [8, 8], [0] * 64) for n in "vw"]
    steps = [("MatMul", "av", "c"), ("Add", "ca", "d"), ("Relu", "d", "e"), ("MatMul", "ew", "b")]
    nodes = [helper.make_node(kind, list(inputs), [result]) for kind, inputs, result in steps]
    source = write(model_of(nodes, [4, 8], weights).SerializeToString(), "in.onnx")
    plan, out = tmp_path / "plan.json", tmp_path / "out.onnx"
    cli.run("evaluate", source, "--cluster 4xH100 --layout pp=2 -o", plan)
    cli.run("export", plan, "--format onnx --model", source, "-o", out, "--server", serve())
    model = onnx.load(out)
    onnx.checker.check_model(model, full_check=True)
    for node, stage in zip(model.graph.node, (0, 0, 0, 1), strict=True):
        (own,) = node.device_configurations
        assert [spec.tensor_name for spec in own.sharding_spec] == [*node.input, *node.output]
        assert (own.pipeline_stage, own.sharding_spec[0].device) == (
            stage,
            [2 * stage, 2 * stage + 1],
        )
    cli.run("export", plan, "--format onnx --model", out, "-o", tmp_path / "again.onnx")
    assert onnx.load(tmp_path / "again.onnx") == model

    assert "give --model FILE" in cli.error("export", plan, "--format onnx -o", out)
    assert "not an ONNX file" in cli.error(
        "export", plan, "--format onnx --model examples/mlp.json"
    )
    other = write(model_of([helper.make_node("Neg", ["a"], ["b"])], [4]).SerializeToString())
    assert "another model" in cli.error("export", plan, "--format onnx --model", other)


@pytest.mark.parametrize("name", ["light_resnet50", "light_bvlc_alexnet"])
def test_the_checker_accepts_an_old_public_model(cli, data, tmp_path, name):
    source, plan = data / f"onnx/{name}.onnx", tmp_path / "plan.json"
    export = ["export", plan, "--format onnx --model", source, "-o", tmp_path / "out.onnx"]
    cli.run("evaluate", source, "--cluster 8xH100 --batch 16 --layout tp=2 -o", plan)
    assert "it is for a size of 16 where" in cli.error(*export)
    cli.run("evaluate", source, "--cluster 2xH100 --layout tp=2 -o", plan)
    cli.run(*export)
    onnx.checker.check_model(tmp_path / "out.onnx")


@pytest.mark.parametrize("framework", ["paddle", "mindspore"])
@pytest.mark.parametrize("mesh", [None, "2x4"])
def test_a_search_within_a_framework_is_exported_whole(write, example, framework, mesh):
    small = {"n_layer": 2, "n_embd": 1024, "n_head": 16, "vocab_size": 5001}
    job = {"cluster": "8xH100", "batch": 4, "seq": 512, "mesh": mesh, "runtime": "ideal"}
    model = write(example("gpt2.json") | small)
    free, held = sw.plan(model, **job), sw.plan(model, **job, framework=framework)
    lost = [
        [each for each in json.loads(plan.export(framework))["warnings"] if "cannot" in each]
        for plan in (free, held)
    ]
    assert lost[0]
    assert lost[1] == []
    assert held.step_seconds > free.step_seconds


def test_a_choice_that_a_framework_lacks_is_refused(cli):
    job = "plan examples/mlp.json --cluster 8xH100 --framework"
    assert "MindSpore's annotations cannot express" in cli.error(job, "MindSpore --fix zero=3")
    assert "torchtitan, paddle, mindspore or onnx" in cli.error(job, "keras")
    assert cli.json(job, "onnx")["search"]["framework"] == "onnx"


def test_the_strategy_file_has_mindspores_form(cli, tmp_path):
    cli.run("evaluate examples/mlp.json --cluster 8xH100 --layout tp=4 -o", tmp_path / "p.json")
    alone = cli.json("export", tmp_path / "p.json", "--format mindspore-strategy")
    assert alone == cli.json("export", tmp_path / "p.json", "--format mindspore")["strategy_file"]
    assert alone["current_stage"] == 0
    assert alone["parallel_strategy_item"]["fc"] == {
        "stage": 0,
        "parallel_strategy": [[2, 1], [1, 4]],
    }
