"""`export`, loaded in the frameworks that it is for."""

import json
import os
import subprocess
import sys

import pytest
import simulation
import torch
from ranks import on_ranks
from torch.distributed.tensor import distribute_tensor

import shardwright as sw
from shardwright._spmd.layout import Layout, Mesh

MESH = Mesh(("x", "y"), (2, 4))
# A layout, and whether JAX and PyTorch can state it.
LAYOUTS = {
    "rows_and_columns": ("S(0),S(1)", True, True),
    "nested": ("S(0),S(0)", True, True),
    "replicated": ("I,I", True, True),
    "reversed": ("S(0,order=1),S(0,order=0)", True, False),
    "adjacent_factors": ("S(0,inner=8),S(0,outer=2)", True, False),
    "inner_factor": ("I,S(1,outer=3)", False, False),
    "uneven_heads": ("I,S(1,inner=4)", False, False),
    "uneven": ("S(1),S(2)", False, True),
}
SHAPE = (16, 24, 6)


@pytest.fixture
def plan_file(write):
    parameters = [{"name": n, "shape": SHAPE, "layout": own[0]} for n, own in LAYOUTS.items()]
    axes = [{"name": n, "size": size} for n, size in zip(MESH.names, MESH.sizes, strict=True)]
    return write({"mesh": {"axes": axes}, "parameters": parameters}, "plan.json")


def planned_shard(name, rank):
    whole = torch.arange(torch.Size(SHAPE).numel()).view(SHAPE)
    layout = Layout.parse(LAYOUTS[name][0], SHAPE, MESH)
    return simulation.shard(whole, layout, MESH.coordinates(rank)).tolist()


def check(cli, plan_file, kind, column, load):
    path = plan_file.with_name("export.json")
    warned = cli.run("export", plan_file, "--format", kind, "-o", path).stderr
    shards, document = load(path), json.loads(path.read_text())
    for (name, own), entry in zip(LAYOUTS.items(), document["parameters"], strict=True):
        same = all(shards[rank][name] == planned_shard(name, rank) for rank in range(8))
        assert (entry["name"], entry["exact"]) == (name, own[column])
        assert (f"'{name}'" in warned) != own[column]
        assert same or not own[column], name


def in_jax(path):
    code = """
import json, math, sys, jax, numpy, shardwright as sw
mesh, shardings = sw.jax_shardings(sys.argv[1])
parameters = {each["name"]: each for each in json.load(open(sys.argv[1]))["parameters"]}
found = [{} for _ in range(8)]
for name, sharding in shardings.items():
    shape = [int(size) for size in parameters[name]["shape"]]
    whole = numpy.arange(math.prod(shape), dtype="int32").reshape(shape)
    for shard in jax.device_put(whole, sharding).addressable_shards:
        own = shard.data
        found[shard.device.id][name] = own.tolist() if whole.size < 5000 else own.shape
print(json.dumps(found))
"""
    environment = os.environ | {
        "XLA_FLAGS": "--xla_force_host_platform_device_count=8",
        "JAX_PLATFORMS": "cpu",
    }
    return json.loads(subprocess.check_output([sys.executable, "-c", code, path], env=environment))


def test_jax_gives_each_device_the_plans_elements_or_the_export_says_why_not(cli, plan_file):
    check(cli, plan_file, "jax", 1, in_jax)


def test_torch_gives_each_rank_the_plans_elements_or_the_export_says_why_not(cli, plan_file):
    def load(path):
        with pytest.warns(UserWarning, match="Shard splits whole dimensions"):
            mesh, placements = sw.torch_placements(path, "cpu")
        whole = torch.arange(torch.Size(SHAPE).numel()).view(SHAPE)
        return {
            n: distribute_tensor(whole, mesh, p).to_local().tolist() for n, p in placements.items()
        }

    check(cli, plan_file, "torch", 2, lambda path: on_ranks(8, lambda: load(path)))


def test_a_real_plan_loads_in_jax(cli, write, example, tmp_path):
    config = write(
        example("llama-3-8b.json")
        | {"num_hidden_layers": 1, "hidden_size": 256, "vocab_size": 512, "intermediate_size": 512}
    )
    plan = sw.evaluate(config, cluster="8xH100", batch=8, seq=64, layout="dp=2,tp=4,zero=3")
    (tmp_path / "jax.json").write_text(plan.export("JAX"))
    shards = in_jax(tmp_path / "jax.json")[0]
    matrices = [each for each in plan.to_dict()["parameters"] if len(each["shape"]) == 2]
    assert [shards[p["name"]] for p in matrices] == [
        list(map(int, p["local_shape"])) for p in matrices
    ]


def test_export_is_the_same_through_a_server_and_refuses_bad_input(cli, serve, tmp_path, write):
    path = tmp_path / "plan.json"
    cli.run("evaluate examples/mlp.json --cluster 8xH100 --layout zero=3 -o", path)
    for flags in ("jax", "torch", "json", "summary", "schedule --model examples/mlp.json"):
        local = cli.run("export", path, "--format", flags).stdout
        assert local == cli.run("export", path, "--format", flags, "--server", serve()).stdout
    (weight,) = [r for r in json.loads(local)["operators"][0]["inputs"] if r["value"] == "w"]
    assert weight["route"]["steps"] == [{"axes": ["dp"], "layout": "R"}]
    assert "use jax, torch" in cli.error("export", path, "--format tensorflow")
    assert cli.run("export", path, "--format schedule").stdout == local
    assert "give --model" in cli.error(
        "export", path, "--format onnx -o", path.with_suffix(".onnx")
    )
    assert "would overwrite" in cli.error("export", path, "--format jax -o", path)
    assert "it has no mesh" in cli.error("export", write({}), "--format jax")
