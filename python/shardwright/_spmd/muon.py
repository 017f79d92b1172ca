"""Runs torch.optim.Muon on a plan's DTensors as the cost model has it.

Its Newton-Schulz iteration needs a whole matrix. The ranks that share one take as many like
matrices as they are, and trade shards so that each has one of them whole. Stacked experts are
a matrix each.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.optim import _muon

from shardwright._spmd import dtensors
from shardwright._spmd.layout import Coordinates, Layout, Split

if TYPE_CHECKING:
    from shardwright._spmd.groups import Rank

_PYTORCHS = _muon._single_tensor_muon
_ranks: "dict[DeviceMesh, Rank]" = {}


def _layout_of(x: DTensor, rank: "Rank") -> Layout:
    """Of each of its matrices."""
    dims = [p.dim - (x.dim() - 2) if isinstance(p, Shard) else -1 for p in x.placements]
    placements = [Split(dim, 1, 1, 0) if dim >= 0 else "I" for dim in dims]
    return Layout(rank.mesh, tuple(x.shape[-2:]), tuple(placements))


def _region(layout: Layout, at: Coordinates) -> tuple[slice, ...]:
    runs = [next(iter(layout.runs(dim, at)), range(0)) for dim in range(len(layout.shape))]
    return tuple(slice(run.start, run.stop) for run in runs)


def _on_whole(
    function: Callable[[Tensor], Tensor], shards: list[Tensor], layout: Layout, rank: "Rank"
) -> list[Tensor]:
    """The shards of the function of each tensor. The i-th of the ranks that share them has the i-th
    tensor to itself."""
    axes = tuple(layout.splits())
    if not axes:
        return [function(x) for x in shards]
    group, members = rank.group(axes), rank.mesh.group(rank.at, axes)
    works = members.index(rank.at) < len(shards)
    sent = [shards[0].numel() if i < len(shards) else 0 for i in range(group.size)]
    received = [math.prod(layout.local_shape(at)) if works else 0 for at in members]
    flat = group.start_all_to_all(torch.cat([x.flatten() for x in shards]), sent, received)()
    if works:
        whole = flat.new_empty(layout.shape)
        for at, piece in zip(members, flat.split(received), strict=True):
            whole[_region(layout, at)] = piece.view(layout.local_shape(at))
        del flat, piece
        whole = function(whole)
        flat = torch.cat([whole[_region(layout, at)].flatten() for at in members])
    flat = group.start_all_to_all(flat, received, sent)()
    return list(flat.view(len(shards), *shards[0].shape))


def _update(alike: list[tuple[DTensor, Tensor, Tensor]], options: dict[str, Any]) -> None:
    """Each entry is a parameter, its gradient and its momentum."""
    first, momentum, lr = alike[0][0], options["momentum"], float(options["lr"])
    rank, owners = _ranks[first.device_mesh], dtensors.owners_of(first)
    layout, here = _layout_of(first, rank), owners is None or owners.here
    axes = tuple(layout.splits())
    if axes and not rank.group(axes).name:
        rank.connect(())
    iterate = functools.partial(
        _muon._zeropower_via_newtonschulz,
        **{name: options[name] for name in ("ns_coefficients", "ns_steps", "eps")},
    )
    rate = _muon._adjust_lr(lr, options["adjust_lr_fn"], first.shape[-2:])

    def matrices() -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's shard of each, and of the direction that it is to go in."""
        for parameter, gradient, buffer in alike:
            buffer.lerp_(gradient, 1 - momentum)
            parameter.mul_(1 - lr * options["weight_decay"])
            like = [parameter, *(dtensors.laid_out_like(first, x) for x in (gradient, buffer))]
            stacks = [x if x.dim() == 3 else x[None] for x in map(dtensors.shard_of, like)]
            for weight, new, mean in zip(*stacks, strict=True) if here else ():
                yield weight, (new.lerp(mean, momentum) if options["nesterov"] else mean).bfloat16()

    ways, waiting = math.prod(rank.mesh.sizes[axis] for axis in axes), matrices()
    while batch := list(itertools.islice(waiting, ways)):
        shards = _on_whole(iterate, [direction for _, direction in batch], layout, rank)
        for (weight, _), shard in zip(batch, shards, strict=True):
            weight.add_(shard, alpha=-rate)


def _step(params: list[Tensor], grads: list[Tensor], buffers: list[Tensor], **options: Any) -> None:
    kinds = collections.defaultdict(list)
    for x, gradient, buffer in zip(params, grads, buffers, strict=True):
        if isinstance(x, DTensor) and (owners := dtensors.owners_of(x)) and owners.meshes:
            if not owners.here:
                continue
            x, gradient, buffer = map(dtensors.in_group, (x, gradient, buffer))  # type: ignore[arg-type]
        if isinstance(x, DTensor) and x.device_mesh in _ranks and x.dim() in (2, 3):
            kind = x.device_mesh, x.shape, x.placements, dtensors.owners_of(x)
            kinds[kind].append((x, gradient, buffer))
        else:
            _PYTORCHS([x], [gradient], [buffer], **options)
    for alike in kinds.values():
        _update(alike, options)


def adopt(rank: "Rank") -> None:
    _ranks[rank.device_mesh] = rank
    _muon._single_tensor_muon = _step  # type: ignore[assignment]
