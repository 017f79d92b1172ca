"""Takes a call's inputs in whichever form a rank has them, and returns its outputs alike."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright._capture.arguments import Call, Input, Signature, describe
from shardwright._errors import BadInputError, PlanMismatchError
from shardwright._runtime.sharding import as_dtensor, placements
from shardwright._spmd import resharding
from shardwright._spmd.groups import Group, Rank
from shardwright._spmd.layout import Layout

# How a rank feeds the batch.
WAYS = WHOLE, OWN_ROWS, DISTRIBUTED = "the global batch", "its own rows", "a DTensor"
_FEEDS = {"batch": WHOLE, "rows": OWN_ROWS}
_MOST_CALLS = 16


def call_with(call: Call, arguments: dict[str, Any], tensors: Mapping[str, Tensor]) -> Call:
    """`call` with other arguments. A new tensor has the batch if it starts with as many rows as the
    known ones have, which may be only one rank's."""
    inputs = {name: x for name, x in call.inputs.items() if name in tensors}
    counts = [
        tensors[name].shape[x.batch_dim]
        for name, x in inputs.items()
        if x.batch_dim is not None and x.batch_dim < tensors[name].dim()
    ]
    counts += [x.shape[0] for x in tensors.values() if x.dim()]
    if not counts:
        raise PlanMismatchError(f"no argument has the batch; the plan is for {list(call.inputs)}")
    for name, x in tensors.items():
        if "grid" in name and name not in inputs and not x.is_floating_point():
            raise PlanMismatchError(
                f"the values of {name!r} are sizes, which the plan does not know; plan from the "
                "module with shardwright.plan(module, inputs, ...)"
            )
        dtype = call.dtype if call.dtype and x.is_floating_point() else x.dtype
        if x.shape[:1] == (counts[0],):
            inputs.setdefault(name, Input((call.batch, *x.shape[1:]), dtype, 0))
        else:
            inputs.setdefault(name, Input(tuple(x.shape), dtype, None))
    return dataclasses.replace(call, arguments=arguments, inputs=inputs)


class _Input:
    def __init__(self, name: str, call: Call, rank: Rank, parts: int) -> None:
        self.name = name
        self.shape, self.dtype, self.dim = call.inputs[name]
        layout = Layout.whole(self.shape, rank.mesh)
        self.start = 0
        if self.dim is not None:
            layout = Layout.by_batch(self.shape, self.dim, rank.mesh, parts)
            self.start = (layout.runs(self.dim, rank.at) or [range(0)])[0].start
        self.local_shape = layout.local_shape(rank.at)
        plain = all(split.inner == 1 for split in layout.splits().values())
        self.placements = placements(layout) if plain else None


class Fed(NamedTuple):
    shards: dict[str, Tensor]  # This rank's, by input.
    way: str
    common: list[Tensor]  # What all ranks must have alike,
    own: list[Tensor]  # and what those with the same rows must.
    call: int  # Which of the feeder's calls it is.


def check_feed(feed: object) -> None:
    if feed is not None and feed not in tuple(_FEEDS):
        raise BadInputError(f"feed is {feed!r}; give 'rows' or 'batch'")


def _first_difference(planned: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    return next(n for n in (*planned, *given) if planned.get(n, ...) != given.get(n, ...))


class Feeder:
    def __init__(
        self,
        call: Call,
        signature: Signature,
        rank: Rank,
        parts: int,
        feed: str | None,
        any_arguments: bool,
    ) -> None:
        """The batch runs as so many `parts`. With `any_arguments`, other calls are taken too."""
        self._call, self._signature, self._rank = call, signature, rank
        self._parts, self._any_arguments = parts, any_arguments
        self.calls: tuple[Call, ...] = (call,)
        self._inputs: tuple[list[_Input], ...] = (self._inputs_of(call),)
        self._fixed, self._stated = call.fixed, feed
        self._settled = _FEEDS[feed] if feed else None
        axes = Layout.by_batch([call.batch], 0, rank.mesh, parts).splits()
        ranges = math.prod(rank.mesh.sizes[axis] for axis in axes)
        self._divided = ranges > 1
        self.range_index = rank.mesh.position(rank.at, axes)
        # The count of ranges of rows, if several ranks have each.
        self.shared_ranges = ranges if ranges < rank.mesh.devices * rank.pipeline_size else 0

    def _inputs_of(self, call: Call) -> list[_Input]:
        return [_Input(name, call, self._rank, self._parts) for name in call.inputs]

    def take(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Fed:
        tensors: dict[str, Tensor] = {}
        named = self._signature.by_name(args, kwargs)
        given = {name: describe(value, name, tensors, self._fixed) for name, value in named.items()}
        for index, call in enumerate(self.calls):
            if given == call.arguments:
                return self._feed(tensors, self._inputs[index], index)
        fed: Fed = self._take_another(given, tensors)
        return fed

    @torch.compiler.disable
    def _take_another(self, given: dict[str, Any], tensors: Mapping[str, Tensor]) -> Fed:
        if not self._any_arguments:
            self._refuse_arguments(given)
        if len(self.calls) == _MOST_CALLS:
            raise PlanMismatchError(
                f"the argument {_first_difference(self.calls[-1].arguments, given)!r} keeps "
                "changing, and each new value has the model captured again; pass it as a tensor"
            )
        call = call_with(self._call, given, tensors)
        inputs = self._inputs_of(call)
        fed = self._feed(tensors, inputs, len(self.calls))  # A call that it refuses is not kept.
        self.calls, self._inputs = (*self.calls, call), (*self._inputs, inputs)
        return fed

    def _feed(self, tensors: Mapping[str, Tensor], inputs: Sequence[_Input], call: int) -> Fed:
        shards, ways, common = {}, [], []
        own: list[Tensor] = []
        for wanted in inputs:
            shards[wanted.name], way = self._shard(tensors[wanted.name], wanted)
            if wanted.dim is not None and way not in ways:
                ways.append(way)
            if way == WHOLE:
                common.append(tensors[wanted.name].detach())
            else:
                (common if wanted.dim is None else own).append(shards[wanted.name].detach())
        if len(ways) > 1:
            raise PlanMismatchError(f"one input is fed as {ways[0]}, but another as {ways[1]}")
        return Fed(shards, ways[0], common, own, call)

    def check(self, way: str) -> None:
        """A DTensor says for itself how it is divided."""
        if self._divided and way != DISTRIBUTED and self._settled not in (None, way):
            cause = f"feed={self._stated!r} says" if self._stated else "the first call settled"
            raise PlanMismatchError(
                f"the inputs have the shape of {way}, but {cause} that each rank feeds "
                f"{self._settled}; a plan is for one size of batch, so drop a short one, or pad "
                "it with ignored labels"
            )

    def settle(self, way: str) -> None:
        if self._settled is None and way != DISTRIBUTED:
            self._settled = way

    def _refuse_arguments(self, given: Mapping[str, Any]) -> None:
        def show(arguments: Mapping[str, Any], name: str) -> str:
            own = arguments.get(name, ...)
            if isinstance(own, dict) and "values" in own:
                return str(own["values"][0])
            is_tensor = isinstance(own, dict) and "tensor" in own
            return "absent" if own is ... else "a tensor" if is_tensor else repr(own)

        planned = self._call.arguments
        name = _first_difference(planned, given)
        raise PlanMismatchError(
            f"the argument {name!r} was {show(planned, name)} when the plan was made, but is "
            f"{show(given, name)} now; plan with the arguments that you train with"
        )

    def _shard(self, x: Tensor, wanted: _Input) -> tuple[Tensor, str]:
        shape = tuple(x.shape)
        if isinstance(x, DTensor) and shape == wanted.shape and wanted.placements:
            x, way = (
                x.redistribute(self._rank.device_mesh, wanted.placements).to_local(),
                DISTRIBUTED,
            )
        elif shape == wanted.shape:
            x, way = (x.full_tensor(), DISTRIBUTED) if isinstance(x, DTensor) else (x, WHOLE)
            if wanted.dim is not None:
                x = x.narrow(wanted.dim, wanted.start, wanted.local_shape[wanted.dim])
        elif shape == wanted.local_shape and not isinstance(x, DTensor):
            way = OWN_ROWS
        else:
            raise PlanMismatchError(
                f"the input {wanted.name!r} has the shape {list(shape)}, but the plan is for "
                f"{list(wanted.shape)}, or this rank's own rows, {list(wanted.local_shape)}; "
                "pad the batch to that, with ignored labels, or drop it"
            )
        cast = self._call.dtype is not None and x.is_floating_point()
        if x.dtype != wanted.dtype and not (cast and wanted.dtype.is_floating_point):
            raise PlanMismatchError(
                f"the input {wanted.name!r} is {x.dtype}, but the plan is for {wanted.dtype}"
            )
        if x.requires_grad and torch.is_grad_enabled():
            raise PlanMismatchError(
                f"the input {wanted.name!r} needs a gradient, which a plan gives only to "
                "parameters; detach it, or plan one module that holds what it comes from"
            )
        return x.to(self._rank.device, wanted.dtype), way


class Output:
    """Turns a shard of one output into what the caller gets."""

    def __init__(self, ending: Layout, batch_dim: int | None, rank: Rank, parts: int) -> None:
        """`batch_dim` is that of an output which has the batch, and yet ends whole."""
        self._ending, self._rank = ending, rank
        whole = Layout.whole(ending.shape, rank.mesh)
        by_rows = ending
        if batch_dim is not None:
            by_rows = Layout.by_batch(ending.shape, batch_dim, rank.mesh, parts)
        self.has_rows = bool(by_rows.splits())
        self.feeders: Group | None = None  # The ranks over which its gradient is averaged.
        axes = tuple(by_rows.splits())
        self._gather = resharding.Step(ending, whole, axes, rank) if ending.splits() else None
        self._slice = resharding.Step(whole, by_rows, axes, rank) if by_rows != ending else None
        own = torch.Size(by_rows.local_shape(rank.at)).numel()
        self.share = own / max(torch.Size(ending.shape).numel(), 1)
        self._plain = all(split.inner == 1 for split in ending.splits().values())

    def give(self, x: Tensor, way: str) -> Tensor:
        if way == OWN_ROWS:
            x = self._slice(x) if self._slice else x
            # As under DDP, each rank's loss is a mean over its own rows.
            return resharding.paired(x, resharding.unchanged, self._weigh)
        if self._gather is None:
            return x
        if way == WHOLE or not self._plain:
            return self._gather(x)
        return as_dtensor(x, self._ending, self._rank.device_mesh)

    def _weigh(self, gradient: Tensor) -> Tensor:
        own = gradient * self.share if self.share else torch.zeros_like(gradient)
        return self.feeders.all_reduce(own) if self.feeders else own


def share_gradients(results: Sequence[Output], batch: int, rank: Rank, parts: int) -> None:
    """Once ranks get rows of their own, their losses differ, and so do the gradients that they
    return for the other results."""
    if not any(each.has_rows for each in results):
        return
    rows = Layout.by_batch([batch], 0, rank.mesh, parts)
    for each in results:
        if not each.has_rows:
            each.share = rows.local_shape(rank.at)[0] / batch
            each.feeders = rank.group(tuple(rows.splits()))
