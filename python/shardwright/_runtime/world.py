"""Joins the process group, and chooses this rank's device."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from shardwright._capture import fingerprint, state
from shardwright._errors import PlanMismatchError
from shardwright._plan import Plan
from shardwright._spmd.groups import Rank
from shardwright._spmd.layout import Mesh
from shardwright._spmd.sections import Section, WorldRank

# The variables in which each gives a process's number on its node, and the count of all processes.
_LAUNCHERS = (
    ("SLURM_LOCALID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_SIZE"),
    ("MPI_LOCALRANKID", "PMI_SIZE"),
)


def _size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", "1"))


def check_size(plan: Plan) -> None:
    size = _size()
    if size not in (plan.world_size, plan._cluster_size):
        idle = plan._cluster_size - plan.world_size
        also = f" (or {plan._cluster_size}, of which {idle} stay idle)" if idle else ""
        raise PlanMismatchError(
            f"the plan is for a world size of {plan.world_size}{also}, but this job's is {size}; "
            f"start {plan.world_size} ranks with torchrun, or plan for a cluster of {size} devices"
        )


def _sections(plan: Plan, schedule: Mapping[str, Any]) -> list[Section]:
    """Ranks are numbered through the cluster's parts in order: all their devices, or those used."""
    allocation, cluster = plan._fields["allocation"], plan._fields["cluster"]
    sizes = used = [int(count) for count in allocation["devices"]]
    if _size() > plan.world_size:
        parts = cluster.get("parts") or [cluster]
        sizes = [math.prod(int(level["size"]) for level in part["levels"]) for part in parts]
    starts = list(itertools.accumulate(sizes, initial=0))
    if not plan._has_groups:
        ranks = (
            start + i for start, count in zip(starts, used, strict=False) for i in range(count)
        )
        return [Section(plan._stage_mesh, tuple(ranks))]
    found = []
    for group, own in zip(allocation["groups"], schedule["groups"], strict=True):
        first = starts[group["part"]] + int(group["first_device"])
        ranks_of_group = range(first, first + int(group["devices"]))
        found.append(Section(Mesh.from_dict(own["mesh"]), tuple(ranks_of_group)))
    return found


def _local_rank(current: int) -> int:
    """This rank's number on its node. `current` is the device that the process is set to."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    if current:
        return current
    for local, count in _LAUNCHERS:
        # A launcher that started another number of processes has not numbered these.
        if local in os.environ and os.environ.get(count) == str(_size()):
            return int(os.environ[local])
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def choose_device(given: torch.device | str | None, placed: Iterable[Tensor] = ()) -> torch.device:
    """Unless it is given: the kind that `placed` tensors are on, or else the group's own kind."""
    if given is None:
        kinds = (x.device.type for x in placed if x.device.type not in ("cpu", "meta"))
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
        given = next(kinds, None) or (accelerator.type if accelerator and not on_gloo else "cpu")
    device = torch.device(given)
    if device.type in ("cpu", "meta"):
        return device
    module = torch.get_device_module(device.type)
    if device.index is None:
        index = _local_rank(module.current_device()) % module.device_count()
        device = torch.device(device.type, index)
    module.set_device(device)
    return device


def join(
    plan: Plan, model: nn.Module, given: torch.device | str | None, schedule: Mapping[str, Any]
) -> Rank:
    device = choose_device(given, model.parameters())
    kind = "cpu" if device.type == "meta" else device.type
    if not dist.is_initialized():
        backend = dist.get_default_backend_for_device(kind)
        if "RANK" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if plan._has_groups or _size() > plan.world_size:
        chained = plan._fields["allocation"]["grouping"] != "GROUPING_REPLICAS"
        return WorldRank(_sections(plan, schedule), chained, device)
    mesh = plan._mesh
    whole = init_device_mesh(kind, mesh.sizes, mesh_dim_names=mesh.names)
    return Rank(plan._stage_mesh, whole, device)


def _digest(content: object) -> int:
    return int(fingerprint.digest(json.dumps(content, sort_keys=True))[:14], 16)


def agree_on_seed(plan: Plan, model: nn.Module, device: torch.device, initializes: bool) -> int:
    """Returns a seed from rank 0's generator, once it is sure that all ranks start alike.

    The generator moves on only if `apply` `initializes` weights: it may have been restored already.
    """
    on_meta = [held.get().is_meta for held in state.held_tensors(model).values()]
    with torch.random.fork_rng(devices=[], enabled=not (initializes and any(on_meta))):
        seed = int(torch.randint(1 << 62, (), device="cpu"))
    if device.type == "meta" or dist.get_backend() == "fake":
        return seed
    keys = ("mesh", "parameters", "buffers", "operators", "shared_tensors", "outputs", "cluster")
    more = ("blocks", "micro_batches", "direct_routes")
    fields = [plan._schedule, *(plan._fields[key] for key in (*keys, *more))]
    fields += [plan._fields.get(key) for key in ("bucket_bytes", "prefetch", "allocation")]
    ours = _digest([fields, *(plan._fields["options"][key] for key in ("no_overlap", "settings"))])
    meta = _digest(on_meta)
    own = torch.tensor([ours, -ours, meta, -meta, 0 if dist.get_rank() else seed], device=device)
    dist.all_reduce(own, dist.ReduceOp.MAX)
    most = own.tolist()
    if most[0] != -most[1]:
        raise PlanMismatchError("the ranks have different plans; give all of them the same one")
    if most[2] != -most[3]:
        raise PlanMismatchError(
            "the ranks differ in which weights are on the meta device; build the model alike on "
            "all of them, and give the values of a meta model as `init`"
        )
    return int(most[4])
