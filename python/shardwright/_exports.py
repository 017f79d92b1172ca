"""Loads what `export` writes into the framework that it is for."""

import json
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwright._errors import BadInputError, PlanMismatchError
from shardwright._plan import Plan

Exported = Plan | Mapping[str, Any] | str | os.PathLike[str]


def _document(source: Exported, kind: str, key: str) -> Mapping[str, Any]:
    try:
        document: Any = source
        if isinstance(source, Plan):
            document = json.loads(source._export(kind))
        elif not isinstance(source, Mapping):
            document = json.loads(Path(source).read_bytes())
        entries = document["parameters"]
        known = int(document["format_version"]) == 1 and all(key in each for each in entries)
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError):
        known = False
    if not known:
        raise BadInputError(f"give a Plan, or what `export --format {kind}` wrote in version 1")
    if not all(each["exact"] for each in entries):
        warnings.warn("; ".join(document["warnings"]), stacklevel=3)
    return dict(document)


def _check_devices(document: Mapping[str, Any], count: int) -> None:
    needed = math.prod(document["mesh_shape"])
    if needed != count:
        raise PlanMismatchError(f"the plan is for {needed} devices, but there are {count}")


def _tuples(entries: Sequence[Any]) -> list[Any]:
    return [tuple(each) if isinstance(each, list) else each for each in entries]


def _placements(entry: Mapping[str, Any], replicate: Any, shard: Any) -> list[Any]:
    return [
        replicate() if text == "Replicate()" else shard(int(text[len("Shard(") : -1]))
        for text in entry["placements"]
    ]


def jax_shardings(
    source: Exported, devices: Sequence[Any] | None = None
) -> tuple[Any, dict[str, Any]]:
    """Returns a jax.sharding.Mesh of `devices` (all, by default), and NamedShardings by name."""
    import jax
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    document = _document(source, "jax", "spec")
    grid = np.array(jax.devices() if devices is None else devices)
    _check_devices(document, grid.size)
    mesh = Mesh(grid.reshape(document["mesh_shape"]), tuple(document["axis_names"]))
    specs = {entry["name"]: _tuples(entry["spec"]) for entry in document["parameters"]}
    return mesh, {name: NamedSharding(mesh, PartitionSpec(*spec)) for name, spec in specs.items()}


def torch_placements(source: Exported, device_type: str) -> tuple[Any, dict[str, list[Any]]]:
    """Returns a DeviceMesh of the whole process group, and DTensor placements by name."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard

    document = _document(source, "torch", "placements")
    if dist.is_initialized():
        _check_devices(document, dist.get_world_size())
    shape, names = tuple(document["mesh_shape"]), tuple(document["axis_names"])

    return init_device_mesh(device_type, shape, mesh_dim_names=names), {
        entry["name"]: _placements(entry, Replicate, Shard) for entry in document["parameters"]
    }


def paddle_placements(source: Exported) -> dict[str, tuple[Any, list[Any]]]:
    """By parameter: the ProcessMesh of its first stage, and its placements, for `shard_tensor`."""
    import numpy as np
    from paddle.distributed import ProcessMesh, Replicate, Shard

    document = _document(source, "paddle", "dims_mapping")
    meshes = [
        ProcessMesh(np.reshape(own["process_ids"], own["shape"]).tolist(), own["dim_names"])
        for own in document["stage_meshes"] or [document["process_mesh"]]
    ]
    return {
        entry["name"]: (meshes[min(entry["stages"] or [0])], _placements(entry, Replicate, Shard))
        for entry in document["parameters"]
    }


def mindspore_layouts(source: Exported) -> dict[str, tuple[Any, ...]]:
    """By operator: a mindspore Layout for each input, as `Primitive.shard` takes them."""
    from mindspore.parallel import Layout

    document = _document(source, "mindspore", "tensor_map")
    layout = Layout(tuple(document["device_matrix"]), tuple(document["alias_name"]))
    return {
        op["name"]: tuple(layout(*_tuples(each["layout"])) for each in op["inputs"])
        for op in document["operators"]
    }
