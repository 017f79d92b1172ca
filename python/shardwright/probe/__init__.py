"""Times this job's devices, links and host, for `shardwright calibrate`.

torchrun --nproc-per-node 8 -m shardwright.probe -o probe.json
"""

import os
import platform
import socket
from typing import Any

import torch
import torch.distributed as dist

from shardwright._errors import BadInputError
from shardwright._runtime.world import choose_device
from shardwright.probe import _collectives, _kernels, _steps
from shardwright.probe._clock import Clock

__all__ = ["measure"]


def _nodes() -> list[list[int]]:
    hosts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(hosts, (socket.gethostname(), os.environ.get("GROUP_RANK")))
    nodes: dict[Any, list[int]] = {}
    for rank, host in enumerate(hosts):
        nodes.setdefault(host, []).append(rank)
    if len({len(node) for node in nodes.values()}) > 1:
        raise BadInputError("every node must run the same number of ranks")
    return list(nodes.values())


def _facts(device: torch.device, ranks_here: int) -> dict[str, Any]:
    if device.type == "cpu":
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / ranks_here
        return {
            "name": f"CPU-{platform.machine()}",
            "memory_gib": memory / 2**30,
            "processors": torch.get_num_threads(),
            "synchronous": True,
        }
    properties = torch.get_device_module(device).get_device_properties(device)
    return {
        "name": properties.name,
        "memory_gib": properties.total_memory / 2**30,
        "processors": getattr(properties, "multi_processor_count", 100),
    }


def measure(device: torch.device | str | None = None, longest: float = 0.02) -> dict[str, Any]:
    """Returns measurements for `shardwright.calibrate`. Every rank must call this, and gets them.

    device: Where this rank computes. By default, its accelerator, unless the group is gloo's.
    longest: Kernels and collectives grow until one takes so many seconds.
    """
    if not dist.is_initialized():
        raise BadInputError("the probe needs a process group; run it under torchrun")
    if not longest > 0:
        raise BadInputError(f"longest is {longest!r}; give a positive number of seconds")
    clock = Clock(choose_device(device), longest)
    nodes = _nodes()
    kernels, peaks = _kernels.measure(clock)
    collectives = _collectives.measure(clock, nodes)
    facts = _facts(clock.device, len(nodes[0])) | peaks
    if collectives:
        facts["overlap_slowdown"] = _collectives.overlap_slowdown(clock)
    return {
        "format_version": 1,
        "device": facts,
        "topology": {"devices": len(nodes[0])},
        "kernels": kernels,
        "collectives": collectives,
        **_steps.measure(clock),
    }
