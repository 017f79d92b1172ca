"""Finds the largest call that a trainer will make of its model, by running its own code."""

import contextlib
import copy
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import IterableDataset

from shardwright._capture.arguments import Signature
from shardwright._errors import BadInputError
from shardwright._trainers.calls import Calls
from shardwright._trainers.data_parallel import Arguments, batched
from shardwright._weights import collective

_ALIKE_SAMPLES = 256  # If so many have one size, all are taken to.
_MOST_STREAMED = 20_000


class _Called(BaseException):
    """Ends the trainer's step where it calls the model. No `except Exception` stops it."""


@contextlib.contextmanager
def _keeping_generators(device: torch.device) -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def _spare(original: Any) -> Any:
    """A copy, since it may have a generator or a position that the run must find untouched."""
    try:
        return copy.deepcopy(original)
    except (TypeError, RuntimeError):  # It holds such as an open file or a lock.
        return original


def _length(field: Any) -> int:
    """Several sequences, such as a question's choices, count as if padded to their longest."""
    if not isinstance(field, Sized) or getattr(field, "ndim", None) == 0:
        return 0
    if isinstance(field, list | tuple) and field and isinstance(field[0], list | Tensor):
        return max(map(_length, field)) * len(field) or len(field)
    return int(numpy.prod(field.shape)) if hasattr(field, "shape") else len(field)


def _sizes(sample: Any) -> list[int]:
    """The size of each of its fields."""
    is_record = isinstance(sample, Mapping | tuple)
    fields = (sample.values() if isinstance(sample, Mapping) else sample) if is_record else [sample]
    return [_length(x) for x in fields]


def _has_text(sample: Any) -> bool:
    """Whether the collator tokenizes, so that a sample's size says little. The text may be in
    lists, as a chat's messages are."""
    if isinstance(sample, Mapping) and any(str(key).endswith("_ids") for key in sample):
        return False
    leaves = pytree.tree_leaves(dict(sample) if isinstance(sample, Mapping) else sample)
    has_arrays = any(isinstance(x, Tensor | numpy.ndarray) for x in leaves)
    return not has_arrays and any(isinstance(x, str) for x in leaves)


def _sizes_in_table(dataset: Any) -> Any:
    """For a `datasets.Dataset`, without making Python objects of its samples."""
    import pyarrow
    import pyarrow.compute

    kinds = pyarrow.ListType | pyarrow.LargeListType

    def lengths_in(column: Any) -> Any:
        own = pyarrow.compute.list_value_length(column).fill_null(0).to_numpy()
        if not isinstance(column.type.value_type, kinds):
            return own
        longest = numpy.zeros(len(own), int)
        inner = lengths_in(pyarrow.compute.list_flatten(column))
        numpy.maximum.at(longest, numpy.arange(len(own)).repeat(own), inner)
        return own * longest

    def lengths(table: Any) -> Any:
        own = [lengths_in(x) for x in table.columns if isinstance(x.type, kinds)]
        return numpy.stack([numpy.zeros(len(table), int), *own], 1)

    return numpy.concatenate([lengths(x) for x in dataset.with_format("arrow").iter(100_000)])


def _largest_batches(samples: Any, size: int) -> Iterator[list[Any]]:
    """Batches among which is the longest by any field, and by fields that the collator joins."""
    count = len(samples)
    if _has_text(samples[0]):
        yield from (
            [samples[i] for i in range(a, min(a + size, count))] for a in range(0, count, size)
        )
        return
    if type(samples).__module__.startswith("datasets.") and samples.format["type"] != "custom":
        sizes = _sizes_in_table(samples)
    else:
        some = [_sizes(samples[i]) for i in range(0, count, -(-count // _ALIKE_SAMPLES))]
        is_alike = all(each == some[0] for each in some) and count > _ALIKE_SAMPLES
        every = some[:1] if is_alike else [_sizes(samples[i]) for i in range(count)]
        sizes = numpy.array(list(itertools.zip_longest(*every, fillvalue=0))).T
    total = sizes.sum(1)
    measures = [total, *sizes.T, *(total - column for column in sizes.T)]
    chosen = {tuple(numpy.argsort(-x, kind="stable")[:size].tolist()) for x in measures}
    for indices in sorted(chosen):
        yield [samples[i] for i in itertools.islice(itertools.cycle(indices), size)]


def _streamed(dataset: Any, needed: int | None, few: bool) -> tuple[list[Any], bool]:
    """The first samples, and whether the run's largest is known to be among them."""
    stream = iter(_spare(dataset))
    samples = list(itertools.islice(stream, min(needed or _ALIKE_SAMPLES, _ALIKE_SAMPLES)))
    if len(samples) < _ALIKE_SAMPLES or all(_sizes(x) == _sizes(samples[0]) for x in samples):
        return samples, True
    if few:
        return samples, False
    samples += itertools.islice(
        stream, min(needed or _MOST_STREAMED, _MOST_STREAMED) - len(samples)
    )
    return samples, len(samples) < _MOST_STREAMED


def _shapes(named: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(x.shape) for name, x in named.items() if isinstance(x, Tensor)}


def _widest(every: Sequence[Mapping[str, tuple[int, ...]]]) -> dict[str, tuple[int, ...]]:
    """For the tensors of the first."""
    own = {name: [each[name] for each in every if name in each] for name in every[0]}
    return {name: tuple(map(max, zip(*x, strict=False))) for name, x in own.items()}


def _record(trainer: Any, calls: Calls, batch: Any) -> Arguments:
    model, found = trainer.model, []
    usual, signature = model.forward, Signature(model.forward)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return usual(*args, **kwargs)
        found.append(calls.planned(signature.by_name(args, kwargs)))
        raise _Called

    def backward(*args: Any, **kwargs: Any) -> None:
        raise _Called

    (batch,), count = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
    with (
        contextlib.suppress(_Called),
        mock.patch.dict(vars(trainer)),  # Its step may count itself.
        mock.patch.dict(vars(model), forward=forward),
        mock.patch.object(trainer.accelerator, "backward", backward),
    ):
        trainer.current_gradient_accumulation_steps = trainer.args.gradient_accumulation_steps
        trainer.training_step(model, batch, count)
    if not found:
        raise BadInputError(
            "the trainer's loss does not call the model itself, and a sharded model's submodules "
            "cannot be called alone; move that code into the model's forward"
        )
    return found[0]


class _Scan:
    """The largest shapes in the batches of some loaders."""

    def __init__(self, length: int | None, is_stated: bool) -> None:
        """No sample is over `length`, if that is known. If it `is_stated`, some may reach it."""
        self._length, self._is_stated = length, is_stated
        self.first: Any = None
        self.shapes: list[Mapping[str, tuple[int, ...]]] = []

    def add(self, loader: Any, size: int, needed: int | None) -> None:
        samples, is_complete = loader.dataset, True
        if isinstance(samples, IterableDataset):
            samples, is_complete = _streamed(samples, needed, few=self._length is not None)
        if not (is_complete or self._length):
            raise BadInputError(
                "the stream's samples vary in length, and it is too long to read beforehand; give "
                "the longest sequence as seq="
            )
        collate = _spare(loader.collate_fn)
        for each in _largest_batches(samples, size) if len(samples) else ():
            batch = collate(each)
            if self.first is None:
                self.first = batch
            shapes = _shapes(batch)
            rows = len(next(iter(batched(batch).values())))
            if self._length and (self._is_stated or not is_complete):
                # A collator without padding joins its samples into one row.
                length = self._length * (len(each) if rows == 1 else 1)
                step = getattr(getattr(collate, "data_collator", collate), "pad_to_multiple_of", 1)
                length += -length % (step or 1)
                tokens = [n for n, x in batched(batch).items() if _has_tokens(n, x, batch)]
                shapes |= {n: (rows, max(length, shapes[n][1]), *shapes[n][2:]) for n in tokens}
            self.shapes.append(shapes)


def _has_tokens(name: str, x: Tensor, batch: Mapping[str, Any]) -> bool:
    first = batch.get("input_ids", next(iter(batched(batch).values())))
    is_decoded = (
        x.dim() == 2 and not x.is_floating_point() and ("decoder" in name or name == "labels")
    )
    return x.dim() > 1 and first.dim() in (2, 3) and (x.shape[1] == first.shape[1] or is_decoded)


def _evaluation_loaders(trainer: Any) -> list[Any]:
    given = trainer.eval_dataset
    if isinstance(given, dict):
        return [trainer.get_eval_dataloader(name) for name in given]
    return [] if given is None else [trainer.get_eval_dataloader()]


def find(trainer: Any, calls: Calls, seq: int | None) -> Arguments:
    """The arguments of one rank's call in training, with the largest sizes of all its data."""
    args, accelerator = trainer.args, trainer.accelerator
    sharing = accelerator.num_processes if accelerator.split_batches else 1
    size = args.train_batch_size // sharing
    scan = _Scan(seq or getattr(args, "max_length", None), is_stated=seq is not None)
    with _keeping_generators(args.device):
        if trainer.train_dataset is not None:
            loader = trainer.get_train_dataloader()
            steps = max(args.max_steps, 0) * args.gradient_accumulation_steps
            steps *= args.dataloader_num_workers < 2  # Several read a stream in another order.
            scan.add(loader, size, steps * size * accelerator.num_processes or None)
        for loader in _evaluation_loaders(trainer):
            scan.add(loader, size, None)
        if scan.first is None:
            raise BadInputError("the trainer has no samples to plan from; give it a train_dataset")
        shapes = _widest(collective.from_all(_widest(scan.shapes)))
        return _record(trainer, calls, _grown(scan.first, shapes))


def _grown(batch: Any, shapes: Mapping[str, tuple[int, ...]]) -> Any:
    """Its last row and column repeat, so that its values stay such as the trainer expects."""
    grown = dict(batch)
    for name, x in batched(batch).items():
        for dim, size in enumerate(shapes[name]):
            if size > x.shape[dim] > 0:
                x = x.index_select(dim, torch.arange(size).clamp(max=x.shape[dim] - 1))
        grown[name] = x
    return grown
