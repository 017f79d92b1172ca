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
            document = json.loads(source.export(kind))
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
    specs = {
        entry["name"]: [tuple(axes) if isinstance(axes, list) else axes for axes in entry["spec"]]
        for entry in document["parameters"]
    }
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

    def placement(text: str) -> Any:
        return Replicate() if text == "Replicate()" else Shard(int(text[len("Shard(") : -1]))

    return init_device_mesh(device_type, shape, mesh_dim_names=names), {
        entry["name"]: [placement(text) for text in entry["placements"]]
        for entry in document["parameters"]
    }
