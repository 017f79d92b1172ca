"""Takes a call's inputs in whichever form and size a rank has them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright._capture.arguments import Call, Input, Signature, describe, length_dims
from shardwright._errors import BadInputError, PlanMismatchError
from shardwright._runtime.batch_rows import BatchRows, Place
from shardwright._runtime.sharding import placements
from shardwright._spmd import resharding
from shardwright._spmd.groups import Rank
from shardwright._spmd.layout import Layout, Shape

# How a rank feeds the batch.
WAYS = WHOLE, OWN_ROWS, DISTRIBUTED = "the global batch", "its own rows", "a DTensor"
_MOST_CALLS = 16
_KEPT = "logits_to_keep"  # Of transformers: how many of the last, or their places.
_PLAN_LARGER = "plan with a larger {}=, or with an example of the largest size"

Shapes = tuple[Shape, ...]  # Of a call's inputs, in order.


def _is_like(x: Tensor, planned: Input) -> bool:
    """If not, it is taken as a new input. One row that served all may become a row for each."""
    if x.dim() != len(planned.shape):
        return False
    return not (planned.batch_dim is None and planned.shape[:1] == (1,) and len(x) > 1)


def _lengths(
    call: Call, known: Mapping[str, Input], tensors: Mapping[str, Tensor]
) -> list[tuple[int, int]]:
    """Of the known inputs in turn: the length beside the batch, now and at most."""
    found = [
        (tensors[name].shape[1 - x.batch_dim], x.shape[1 - x.batch_dim])
        for name, x in known.items()
        if x.batch_dim in (0, 1) and len(x.shape) > 1
    ]
    now = [x.shape[1] for x in tensors.values() if x.dim() > 1]
    most = [x.shape[1] for x in call.inputs.values() if x.batch_dim == 0 and len(x.shape) > 1]
    return found or list(zip(now[:1], most, strict=False))


def _new_batch_dim(name: str, x: Tensor, rows: int) -> int | None:
    if name == "position_ids" and x.dim() == 2:
        return 0
    has_none = name in (_KEPT, "num_items_in_batch", "cache_position")
    return None if has_none or x.shape[:1] != (rows,) else 0


def call_with(
    call: Call, arguments: dict[str, Any], tensors: Mapping[str, Tensor], grows: bool = False
) -> Call:
    """`call` with other arguments. A new tensor has the batch if it starts with as many rows as the
    known ones have, which may be only one rank's. It is as long as those that it is like now,
    or if it `grows` at least as long as it is."""
    inputs = {
        name: x._replace(dtype=x.dtype if x.dtype.is_floating_point else tensors[name].dtype)
        for name, x in call.inputs.items()
        if name in tensors and _is_like(tensors[name], x)
    }
    counts = [tensors[n].shape[x.batch_dim] for n, x in inputs.items() if x.batch_dim is not None]
    counts += [x.shape[0] for x in tensors.values() if x.dim()]
    if not counts:
        raise PlanMismatchError(f"no argument has the batch; the plan is for {list(call.inputs)}")
    lengths = _lengths(call, inputs, tensors)
    for name, x in tensors.items():
        if name in inputs:
            continue
        if "grid" in name and not x.is_floating_point():
            raise PlanMismatchError(
                f"the values of {name!r} are sizes, which the plan does not know; plan from the "
                "module with shardwright.plan(module, inputs, ...)"
            )
        dtype = call.dtype if call.dtype and x.is_floating_point() else x.dtype
        dim = _new_batch_dim(name, x, counts[0])
        shape = [call.batch if d == dim else n for d, n in enumerate(x.shape)]
        # The last that it is like counts: the encoder's input, unless it is one of the decoder's.
        is_decoded = name == "labels" or name.startswith("decoder_")
        for length, most in lengths if is_decoded else lengths[::-1]:
            is_kept = name == _KEPT and x.dim() == 1
            for d in [0] if is_kept else length_dims(name, x, dim, length):
                shape[d] = max(most, x.shape[d]) if grows else most
        inputs[name] = Input(tuple(shape), dtype, dim)
    return dataclasses.replace(call, arguments=arguments, inputs=inputs)


class Given(NamedTuple):
    call: int  # Which of the feeder's calls it is.
    tensors: list[Tensor]  # In the order of that call's inputs.
    way: str  # Empty until it is known.


class Batch(NamedTuple):
    """One call's batch, as the ranks have agreed on it."""

    way: str
    rows: BatchRows
    # By position in `rows`, or one for all: the shapes of inputs of the whole batch with the
    # lengths that the ranks there feed.
    shapes: tuple[Shapes, ...]


def check_feed(feed: object) -> None:
    if feed not in (None, "rows", "batch"):
        raise BadInputError(f"feed is {feed!r}; give 'rows' or 'batch'")


def _first_difference(planned: Mapping[str, Any], given: Mapping[str, Any]) -> str:
    differing = (n for n in (*planned, *given) if planned.get(n, ...) != given.get(n, ...))
    return next(differing, next(iter(given)))


def with_rows(call: Call, shapes: Sequence[Sequence[int]], rows: int) -> Shapes:
    pairs = zip(call.inputs.values(), shapes, strict=True)
    return tuple(
        tuple(rows if d == x.batch_dim else n for d, n in enumerate(own)) for x, own in pairs
    )


class Feeder:
    def __init__(
        self, call: Call, signature: Signature, rank: Rank, parts: int, feed: str | None
    ) -> None:
        """The batch runs as so many `parts`."""
        self._call, self._signature, self._rank = call, signature, rank
        self.calls: tuple[Call, ...] = (call,)
        self._fixed = call.fixed
        self.rows = BatchRows.planned(call.batch, rank.mesh, parts)
        self.own_rows, self.most_rows = len(self.rows.own(rank.at)), max(self.rows.counts)
        self._whole_rows = call.batch
        self.divided = len(self.rows.counts) > 1
        self.state(feed)
        self.evaluates_outputs = False  # Calls under no_grad keep all of theirs.
        self.longest_evaluated = 0  # If set, those calls may be longer than the plan's.
        self.position = rank.mesh.position(rank.at, self.rows.axes)
        if self.divided:
            rank.group(self.rows.axes)

    def state(self, feed: str | None) -> None:
        self._stated, self._feeds_rows = feed, feed == "rows"
        self.feeds_whole = feed == "batch" or not self.divided

    def planned(self, given: Given, way: str) -> Batch:
        shapes = tuple(x.shape for x in self.calls[given.call].inputs.values())
        return Batch(way, self.rows, (shapes,))

    def _has_planned_sizes(self, given: Given, rows: int) -> bool:
        call = self.calls[given.call]
        wanted = with_rows(call, [x.shape for x in call.inputs.values()], rows)
        return all(tuple(x.shape) == own for x, own in zip(given.tensors, wanted, strict=True))

    def planned_way(self, given: Given) -> str:
        """Empty unless the inputs have the plan's own sizes, as the whole batch or as rows."""
        if self._has_planned_sizes(given, self._whole_rows):
            return given.way or WHOLE
        as_rows = not (given.way or self.feeds_whole)
        return OWN_ROWS if as_rows and self._has_planned_sizes(given, self.own_rows) else ""

    def way_of(self, given: Given) -> str:
        """Empty if only all ranks together can tell."""
        if given.way == DISTRIBUTED or self.feeds_whole:
            return given.way or WHOLE
        if self._feeds_rows and (rows := self.rows_of(given)) > self.most_rows:
            cause = f"feed={self._stated!r} says" if self._stated else "the first call settled"
            raise PlanMismatchError(
                f"the inputs have {rows} rows, but {cause} that each rank feeds {OWN_ROWS}, "
                f"which are at most {self.most_rows} of the plan's {self._whole_rows}; "
                + _PLAN_LARGER.format("batch")
            )
        return OWN_ROWS if self._feeds_rows else given.way

    def settle(self, way: str) -> None:
        self.feeds_whole |= way == WHOLE
        self._feeds_rows |= way == OWN_ROWS

    def rows_of(self, given: Given) -> int:
        pairs = zip(self.calls[given.call].inputs.values(), given.tensors, strict=True)
        return next(x.shape[own.batch_dim] for own, x in pairs if own.batch_dim is not None)

    def take(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Given:
        tensors: dict[str, Tensor] = {}
        named = self._signature.by_name(args, kwargs)
        if type(named.get(_KEPT)) is int and self._signature.may_be_tensor(_KEPT):
            named[_KEPT] = self._kept_places(named)
        given = {name: describe(value, name, tensors, self._fixed) for name, value in named.items()}
        forward_only = not (torch.is_grad_enabled() or self._call.inference)
        keeps = self._call.keep_outputs or (forward_only and self.evaluates_outputs)
        for index, call in enumerate(self.calls):
            serves = call.keep_outputs == keeps and (forward_only or not call.forward_only)
            if serves and given == call.arguments and self._suits(call, tensors):
                return self._checked(index, call, tensors)
        like = {"keep_outputs": keeps, "forward_only": forward_only}
        found: Given = self._take_another(given, tensors, like)
        return found

    def _kept_places(self, named: Mapping[str, Any]) -> Any:
        """If that number keeps changing, the places of the logits that it asks for."""
        count, tokens = named[_KEPT], named.get("input_ids", named.get("inputs_embeds"))
        known = [x for each in self.calls if type(x := each.arguments.get(_KEPT)) is int and x > 1]
        if count < 2 or count in known or not known or not isinstance(tokens, Tensor):
            return count
        return torch.arange(-min(count, tokens.shape[1]), 0, device="cpu")

    @property
    def _may_be_longer(self) -> bool:
        return self.longest_evaluated > 0 and not torch.is_grad_enabled()

    def _long_enough(self, call: Call, tensors: Mapping[str, Tensor]) -> Call:
        """Lengths double, so that few captures serve all."""
        shapes = [list(x.shape) for x in call.inputs.values()]
        for (name, x), shape in zip(call.inputs.items(), shapes, strict=True):
            while x.batch_dim == 0 and shape[1:] and shape[1] < (needed := tensors[name].shape[1]):
                shape[1] = min(2 * shape[1], max(self.longest_evaluated, needed))
        return call.with_shapes([tuple(shape) for shape in shapes])

    def _suits(self, call: Call, tensors: Mapping[str, Tensor]) -> bool:
        """If not, the same arguments make another call."""
        for name, own in call.inputs.items():
            x = tensors[name]
            if not (_is_like(x, own) and (own.dtype.is_floating_point or x.dtype == own.dtype)):
                return False
            sizes = enumerate(zip(x.shape, own.shape, strict=True))
            is_new = name not in self._call.inputs or self._may_be_longer
            if is_new and any(n > most for d, (n, most) in sizes if d != own.batch_dim):
                return False
        return True

    @torch.compiler.disable
    def _take_another(
        self, given: dict[str, Any], tensors: Mapping[str, Tensor], settings: dict[str, Any]
    ) -> Given:
        for name in given.keys() & self._fixed:
            planned, now = (own[name] for own in (self._call.arguments, given))
            if now != planned:
                raise PlanMismatchError(
                    f"the argument {name!r} was {planned['values'][0]} when the plan was made, and "
                    "the model takes sizes from it; resize the data to suit those"
                )
        if len(self.calls) == _MOST_CALLS:
            raise PlanMismatchError(
                f"the argument {_first_difference(self.calls[-1].arguments, given)!r} keeps "
                "changing, and each new value has the model captured again; pass it as a tensor"
            )
        call = dataclasses.replace(call_with(self._call, given, tensors), **settings)
        call = (self._long_enough(call, tensors) if self._may_be_longer else call).varied()
        found = self._checked(len(self.calls), call, tensors)  # A call that it refuses is not kept.
        self.calls = (*self.calls, call)
        return found

    def _checked(self, index: int, call: Call, tensors: Mapping[str, Tensor]) -> Given:
        own = [tensors[name] for name in call.inputs]
        batched = [
            (name, tensors[name], x.batch_dim)
            for name, x in call.inputs.items()
            if x.batch_dim is not None
        ]
        first, example, dim = batched[0]
        rows, distributed = example.shape[dim], isinstance(example, DTensor)
        for i, (name, wanted) in enumerate(call.inputs.items()):
            if name == "position_ids" and wanted.batch_dim == 0 and len(own[i]) == 1 != rows:
                own[i] = own[i].expand(rows, *own[i].shape[1:])
            self._check_input(name, own[i], wanted)
            if wanted.batch_dim is None:
                continue
            if own[i].shape[wanted.batch_dim] != rows:
                raise PlanMismatchError(
                    f"the input {first!r} has {rows} rows, but {name!r} has "
                    f"{own[i].shape[wanted.batch_dim]}"
                )
            if isinstance(own[i], DTensor) != distributed:
                raise PlanMismatchError(f"only one of {first!r} and {name!r} is a DTensor")
        if rows > self._whole_rows:
            raise PlanMismatchError(
                f"the input {first!r} has {rows} rows, but the plan is for at most "
                f"{self._whole_rows}; {_PLAN_LARGER.format('batch')}"
            )
        return Given(index, own, DISTRIBUTED if distributed else "")

    def _check_input(self, name: str, x: Tensor, wanted: Input) -> None:
        for dim, (size, most) in enumerate(zip(x.shape, wanted.shape, strict=True)):
            if dim != wanted.batch_dim and size > most:
                raise PlanMismatchError(
                    f"the input {name!r} has the shape {list(x.shape)}, but the plan is for at "
                    f"most {list(wanted.shape)}; truncate it, or {_PLAN_LARGER.format('seq')}"
                )
        cast = self._call.dtype is not None and x.is_floating_point()
        if x.dtype != wanted.dtype and not (cast and wanted.dtype.is_floating_point):
            raise PlanMismatchError(
                f"the input {name!r} is {x.dtype}, but the plan is for {wanted.dtype}"
            )
        if x.requires_grad and torch.is_grad_enabled():
            raise PlanMismatchError(
                f"the input {name!r} needs a gradient, which a plan gives only to "
                "parameters; detach it, or plan one module that holds what it comes from"
            )

    def shards(self, given: Given, batch: Batch, rows: BatchRows) -> dict[str, Tensor]:
        """This rank's, by input, for code that wants the batch in these `rows`."""
        found, inputs = {}, self.calls[given.call].inputs
        for (name, wanted), x in zip(inputs.items(), given.tensors, strict=True):
            if wanted.batch_dim is None:
                x = x.full_tensor() if isinstance(x, DTensor) else x
            else:
                x = self._shard(x, wanted.batch_dim, batch, rows)
            found[name] = x.to(self._rank.device, wanted.dtype)
        return found

    def _shard(self, x: Tensor, dim: int, batch: Batch, rows: BatchRows) -> Tensor:
        rank = self._rank
        if batch.way == OWN_ROWS and (batch.rows is rows or batch.rows == rows):
            return x
        if isinstance(x, DTensor) and not rows.split_counts(0):
            wanted = placements(rows.layout(tuple(x.shape), Place(dim)))
            return x.redistribute(rank.device_mesh, wanted).to_local()
        if isinstance(x, DTensor):
            x = x.full_tensor()
        elif batch.way == OWN_ROWS:
            shape = (*x.shape[:dim], batch.rows.total, *x.shape[dim + 1 :])
            ends = batch.rows.layout(shape, Place(dim)), Layout.whole(shape, rank.mesh)
            x = resharding.Step(*ends, batch.rows.axes, rank).forward(x.to(rank.device))
        own = rows.own(rank.at)
        return x.narrow(dim, own.start, len(own))
