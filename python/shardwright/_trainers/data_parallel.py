"""Makes a sharded module look as it would under DDP, whatever its plan.

Each rank passes the samples that it loaded and gets their results, and the ranks' gradients are
averaged. So a trainer's own loaders, counts and metrics stay right, also where the plan has several
ranks work on the same rows. A loss that the module returns is that of all ranks' rows.
"""

import functools
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright._capture import outputs
from shardwright._capture.arguments import Signature
from shardwright._errors import PlanMismatchError
from shardwright._runtime import forward
from shardwright._runtime.batch_rows import Place
from shardwright._trainers import exchange
from shardwright._trainers.padding import IGNORED_LABEL, Padding, Shapes, predicts_next_token
from shardwright._weights import collective

COUNT = "num_items_in_batch"

Arguments = dict[str, Any]
Run = Callable[..., Any]


def wrap_forward(model: nn.Module, around: Callable[[nn.Module, Run, Arguments], Any]) -> None:
    """`around` takes the module, its forward until now, and the arguments by name."""
    inner: Any = model.forward
    function, signature = inner.__func__, Signature(inner)

    def by_name(module: nn.Module, /, **named: Any) -> Any:
        args, kwargs = signature.split(named)
        return function(module, *args, **kwargs)

    @torch.compiler.disable
    @functools.wraps(function)
    def wrapped(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return around(module, functools.partial(by_name, module), signature.by_name(args, kwargs))

    vars(model)["forward"] = types.MethodType(wrapped, model)


def batched(named: Mapping[str, Any]) -> dict[str, Tensor]:
    """The batch leads the first tensor, and every other that starts with that size."""
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor) and x.dim()}
    if not tensors:
        raise PlanMismatchError(f"none of the arguments {list(named)} is a tensor with a batch")
    rows = len(next(iter(tensors.values())))
    return {name: x for name, x in tensors.items() if len(x) == rows}


class _Loaded(NamedTuple):
    """What a rank tells the others of its batch."""

    shapes: Shapes
    labels: list[int]  # For each row, those that a mean loss divides by.


class _Averaged(torch.autograd.Function):
    """For a result that all ranks get alike."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / dist.get_world_size()


def _labels_by_row(model: nn.Module, named: Arguments, rows: int) -> list[int]:
    labels = named.get("shift_labels", named.get("labels"))
    if torch.is_grad_enabled() or not isinstance(labels, Tensor) or labels.is_floating_point():
        return [1] * rows
    if labels.dim() == 2 and "shift_labels" not in named and predicts_next_token(model):
        labels = labels[:, 1:]
    return [int(n) for n in (labels != IGNORED_LABEL).unsqueeze(-1).flatten(1).sum(1).tolist()]


class _Part(NamedTuple):
    """The results of some rows of a batch."""

    tensors: list[tuple[str, Tensor]]
    has_rows: list[bool]
    assemble: outputs.Assemble
    labels: int


class DataParallel:
    def __init__(self, model: nn.Module, widens: bool) -> None:
        """It `widens` results to fp32, as Accelerate does under mixed precision."""
        plan = forward.of(model).factory.plan
        self._planned = tuple(plan.batch_rows(rank) for rank in range(dist.get_world_size()))
        self.batch = max(run.stop for run in self._planned)
        self._widens = widens

    def __call__(
        self, model: nn.Module, run: Run, named: Arguments, real_rows: int | None = None
    ) -> Any:
        """Under no_grad, a batch that is larger than the plan's runs in parts.

        real_rows: Of all ranks' in turn, if the rest only fill a last batch. Those get zeros.
        """
        inputs = batched(named)
        rows = len(next(iter(inputs.values())))
        shapes = {name: tuple(x.shape) for name, x in inputs.items()}
        every = collective.from_all(_Loaded(shapes, _labels_by_row(model, named, rows)))
        if any(each.shapes.keys() != shapes.keys() for each in every):
            names = sorted({tuple(each.shapes) for each in every})
            raise PlanMismatchError(f"the ranks' batches have different tensors: {names}")
        padding = Padding(model, shapes, [each.shapes for each in every])
        inputs = {name: padding.add(name, x) for name, x in inputs.items()}
        labels = [count for each in every for count in each.labels][:real_rows]
        if not labels:
            raise PlanMismatchError("the batch has no rows")
        if torch.is_grad_enabled() and len(labels) > self.batch:
            raise PlanMismatchError(
                f"the ranks have {len(labels)} rows together, but the plan is for at most "
                f"{self.batch}; plan with batch= the samples that all ranks load for one call"
            )
        ends = [0, *itertools.accumulate(len(each.labels) for each in every)]
        parts, done = [], 0
        for start in range(0, len(labels), self.batch):
            stop = min(start + self.batch, len(labels))
            counts = [max(min(stop, b) - max(start, a), 0) for a, b in itertools.pairwise(ends)]
            count = counts[dist.get_rank()]
            own = {name: x[done : done + count] for name, x in inputs.items()}
            done += count
            part = self._run(model, run, named, own, counts, padding)
            parts.append(part._replace(labels=sum(labels[start:stop])))
        return self._join(parts, rows - done, is_counted=COUNT in named)

    def _run(
        self,
        model: nn.Module,
        run: Run,
        named: Arguments,
        own: Mapping[str, Tensor],
        counts: Sequence[int],
        padding: Padding,
    ) -> _Part:
        sharded = forward.of(model)
        moves = exchange.between(tuple(counts), self._planned, dist.get_rank())
        fed = {name: moves.there(x.to(sharded.factory.rank.device)) for name, x in own.items()}
        sharded.feed_rows()
        tensors: list[tuple[str, Tensor]] = []
        assemble = outputs.take_apart(run(**named | fed), tensors)
        results, has_rows, variant = [], [], sharded.last
        assert variant is not None
        described = zip(variant.positions, variant.places, variant.result_shapes, strict=True)
        kept = [(place, shape) for position, place, shape in described if position is not None]
        for (key, x), (place, shape) in zip(tensors, kept, strict=False):
            if place is None and len(set(self._planned)) == 1 and shape[:1] == (self.batch,):
                place = Place(0)  # A plan that divides no rows does not tell.
            if place is None:
                x = _Averaged.apply(x) if x.requires_grad else x
            elif place.dim == 0 and shape[0] > self.batch:  # A row for each token.
                x = moves.give(x.unflatten(0, (moves.fed_rows, padding.tokens(key))))
                x = padding.remove("", x).flatten(0, 1)
            elif place.dim == 0:
                x = padding.remove(key, moves.give(x))
            else:
                raise PlanMismatchError(f"the result {key!r} must have the batch first")
            is_narrow = x.dtype in (torch.float16, torch.bfloat16)
            results.append((key, x.float() if self._widens and is_narrow else x))
            has_rows.append(place is not None)
        return _Part(results, has_rows, assemble, 0)

    def _join(self, parts: Sequence[_Part], missing: int, is_counted: bool) -> Any:
        """A loss that is divided by the count of all ranks' labels adds up over parts and ranks."""
        first, joined = parts[0], []
        total = sum(part.labels for part in parts)
        for i, (key, x) in enumerate(first.tensors):
            every = [part.tensors[i][1] for part in parts]
            is_sum = is_counted and x.dim() == 0 and (key == "loss" or (not key and i == 0))
            if first.has_rows[i] and (missing or len(parts) > 1):
                x = torch.cat([*every, x.new_zeros((missing, *x.shape[1:]))])
            elif is_sum:
                x = sum(every[1:], x) / dist.get_world_size()
            elif len(parts) > 1 and x.is_floating_point() and total:
                pairs = zip(every, parts, strict=True)
                x = torch.stack([y * (p.labels / total) for y, p in pairs if p.labels]).sum(0)
            joined.append(x)
        return first.assemble(joined)
