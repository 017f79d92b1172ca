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
from shardwright._runtime.padding import unpad
from shardwright._runtime.variant import Variant
from shardwright._trainers import exchange, padding
from shardwright._trainers.padding import IGNORED_LABEL, Shapes, predicts_next_token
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
    vars(model).pop("train", None)  # It captures a new mode early, which only a compiler needs.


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


def _pads_left(model: nn.Module, named: Arguments) -> bool:
    """A call that reads the last positions must find its samples' own there."""
    kept = named.get("logits_to_keep")
    if not ((isinstance(kept, int) and kept > 0) or forward.of(model).planned.resizing.reads_end):
        return False
    if "attention_mask" not in named:
        raise PlanMismatchError(
            "the ranks' samples differ in length, and the model reads their last positions; pad "
            "them to one length, or pass an attention_mask"
        )
    return True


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
        """Under no_grad, a batch that is larger or longer than the plan's runs in parts.

        real_rows: Of all ranks' in turn, if the rest only fill a last batch. Those get zeros.
        """
        inputs = batched(named)
        rows = len(next(iter(inputs.values())))
        shapes = {name: tuple(x.shape) for name, x in inputs.items()}
        every = collective.from_all(_Loaded(shapes, _labels_by_row(model, named, rows)))
        if any(each.shapes.keys() != shapes.keys() for each in every):
            names = sorted({tuple(each.shapes) for each in every})
            raise PlanMismatchError(f"the ranks' batches have different tensors: {names}")
        common = padding.common_shapes(model, [x.shapes for x in every])
        left = bool(common) and _pads_left(model, named)
        for name, sample in common.items():
            inputs[name] = padding.padded(model, name, inputs[name], sample, left)
        labels = [count for each in every for count in each.labels][:real_rows]
        if not labels:
            raise PlanMismatchError("the batch has no rows")
        if torch.is_grad_enabled() and len(labels) > self.batch:
            raise PlanMismatchError(
                f"the ranks have {len(labels)} rows together, but the plan is for at most "
                f"{self.batch}; plan with batch= the samples that all ranks load for one call"
            )
        ends = [0, *itertools.accumulate(len(each.labels) for each in every)]
        parts, done, most = [], 0, self._rows_at_once(model, inputs)
        for start in range(0, len(labels), most):
            stop = min(start + most, len(labels))
            counts = [max(min(stop, b) - max(start, a), 0) for a, b in itertools.pairwise(ends)]
            count = counts[dist.get_rank()]
            own = {name: x[done : done + count] for name, x in inputs.items()}
            done += count
            missing = rows - done if stop == len(labels) else 0
            part = self._run(model, run, named | own, shapes, left, counts, missing)
            parts.append(part._replace(labels=sum(labels[start:stop])))
        return self._join(parts, is_counted=COUNT in named)

    def _rows_at_once(self, model: nn.Module, inputs: Mapping[str, Tensor]) -> int:
        """An evaluation may have longer rows than the plan, and then takes fewer."""
        planned, most = forward.of(model).factory.call.inputs, self.batch
        for name, x in () if torch.is_grad_enabled() else inputs.items():
            if name in planned and x.dim() == len(planned[name].shape) > 1:
                most = min(most, self.batch * planned[name].shape[1] // max(x.shape[1], 1))
        return max(most, 1)

    def _run(
        self,
        model: nn.Module,
        run: Run,
        named: Arguments,
        loaded: Shapes,
        left: bool,
        counts: Sequence[int],
        missing: int,
    ) -> _Part:
        """`loaded` has the shapes before padding, which may be on the `left`. Results get so many
        `missing` rows of zeros."""
        moves = exchange.between(tuple(counts), self._planned, dist.get_rank())
        device, total = forward.of(model).factory.rank.device, sum(counts)
        fed = {name: moves.there(named[name].to(device)) for name in loaded}
        forward.of(model).feed_like_a_trainer(padding.most_positions(model))
        tensors: list[tuple[str, Tensor]] = []
        assemble = outputs.take_apart(run(**named | fed), tensors)
        variant = forward.of(model).last
        assert variant is not None
        inputs = variant.resizing.call.inputs
        padded, own = (
            tuple((total, *sizes[n][1:]) if n in loaded else x.shape for n, x in inputs.items())
            for sizes in ({name: tuple(x.shape) for name, x in fed.items()}, loaded)
        )
        # Among the variant's results are those that it leaves out, and those that it stores.
        kept = [i for i, position in enumerate(variant.positions) if position is not None]
        results: list[Tensor | None] = [None] * len(variant.positions)
        row_sizes = [self._row_size(variant, i, padded, total) for i in kept[: len(tensors)]]
        for i, (_, x), size in zip(kept, tensors, row_sizes, strict=False):
            if size:
                x = moves.give(x.unflatten(0, (moves.fed_rows, size)))
                x = torch.cat([x, x.new_zeros((missing, *x.shape[1:]))]) if missing else x
                x = x.flatten(0, 1)
            elif x.requires_grad:
                x = _Averaged.apply(x)
            is_narrow = x.dtype in (torch.float16, torch.bfloat16)
            results[i] = x.float() if self._widens and is_narrow else x
        if own != padded:
            results = unpad(results, variant, total, padded, own, left)
        found = [x.contiguous() for x in results if x is not None]
        keyed = [(key, x) for (key, _), x in zip(tensors, found, strict=True)]
        return _Part(keyed, [size > 0 for size in row_sizes], assemble, 0)

    def _row_size(self, variant: Variant, index: int, shapes: Any, rows: int) -> int:
        """What a result has along its first dimension for each row, or 0 if it has no batch."""
        place, shape = variant.places[index], variant.result_shapes[index]
        planned_rows = variant.resizing.call.batch
        if place is None:  # A plan for one rank does not tell.
            return int(len(self._planned) == 1 and shape[:1] == (planned_rows,))
        if place != Place(0):
            raise PlanMismatchError(
                f"a result of the shape {list(shape)} must have the batch first"
            )
        if shape[0] == planned_rows or not variant.resizing.plan:
            return shape[0] // planned_rows
        return variant.resizing.result_shapes(shapes)[index][0] // rows

    def _join(self, parts: Sequence[_Part], is_counted: bool) -> Any:
        """A loss that is divided by the count of all ranks' labels adds up over parts and ranks."""
        first, joined = parts[0], []
        total = sum(part.labels for part in parts)
        for i, (key, x) in enumerate(first.tensors):
            every = [part.tensors[i][1] for part in parts]
            is_sum = is_counted and x.dim() == 0 and (key == "loss" or (not key and i == 0))
            if first.has_rows[i]:
                x = torch.cat(every) if len(parts) > 1 else x
            elif is_sum:
                x = sum(every[1:], x) / dist.get_world_size()
            elif len(parts) > 1 and x.is_floating_point() and total:
                pairs = zip(every, parts, strict=True)
                x = torch.stack([y * (p.labels / total) for y, p in pairs if p.labels]).sum(0)
            joined.append(x)
        return first.assemble(joined)
