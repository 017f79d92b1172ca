"""What the ranks settle among themselves as each call starts, in one small exchange: that they
run the same graph on the same data, the sizes of that data, and the seed of the call's random
numbers."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from shardwright._capture.fingerprint import digest, tensor_digest
from shardwright._errors import PlanMismatchError
from shardwright._runtime import pipeline
from shardwright._runtime.feeding import (
    DISTRIBUTED,
    OWN_ROWS,
    WAYS,
    WHOLE,
    Batch,
    Feeder,
    Given,
    Shapes,
    with_rows,
)
from shardwright._spmd.groups import Rank

_SILENT = -(1 << 62)  # Below anything that a rank can say.
_numbers = itertools.count()
_by_name: "weakref.WeakValueDictionary[str, ConsistencyCheck]" = weakref.WeakValueDictionary()


class CallSummary(NamedTuple):
    fingerprint: str
    draws: bool  # The graph draws random numbers.
    gradients: bool
    given: Given
    compiled: bool = False  # Its code is for the plan's own sizes.


class _Said(NamedTuple):
    """The least and the most that the ranks said to one question."""

    least: int
    most: int

    @property
    def differs(self) -> bool:
        return self.most not in (self.least, _SILENT)


class _Answers(NamedTuple):
    graph: _Said
    way: _Said
    common: _Said  # The inputs that have no batch,
    batched: _Said  # and the others.
    lengths: _Said
    rows: _Said
    planned_rows: _Said  # Whether a rank has as many rows as the plan gives it.
    compiled: _Said


def _number(content: object) -> int:
    return int(digest(content)[:15], 16)


def _data(tensors: Iterable[Tensor], values: bool) -> int:
    return _number(
        [(tuple(x.shape), values and not x.is_meta and tensor_digest(x)) for x in tensors]
    )


class ConsistencyCheck:
    def __init__(self, rank: Rank, feeder: Feeder, admit: Callable[[int, Batch], object]) -> None:
        """`admit` is for compiled code: it refuses a batch that other ranks will refuse."""
        self._rank, self._feeder, self.admit = rank, feeder, weakref.WeakMethod(admit)
        self._calls, self._last = 0, ""
        self._posted: tuple[list[int], Tensor] | None = None
        self.name = str(next(_numbers))
        self.token = torch.zeros((), device="cpu")
        _by_name[self.name] = self

    def _exchange(self, said: list[int], wait: bool) -> list[int] | None:
        """The most that any rank said. A rank that does not `wait` does not stall its device."""
        with _disable_current_modes(), torch.inference_mode(False):
            if self._posted is None or self._posted[0] != said:
                self._posted = said, torch.tensor(said, device=self._rank.device)
            rank, own = self._rank, self._posted[1]
            if rank.pipeline_size == dist.get_world_size() and rank.world is None:
                own = pipeline.most_along(own, rank)
            else:
                dist.all_reduce(own := own.clone(), dist.ReduceOp.MAX)
            return own.tolist() if wait else None

    def _message(self, failed: bool, seed: int, claims: Sequence[int | None]) -> list[int]:
        """After the `_Answers` come the rows and the data of each position."""
        count = len(_Answers._fields) + 2 * len(self._feeder.rows.counts)
        claims = [*claims, *[None] * (count - len(claims))]
        pairs = [(_SILENT, _SILENT) if claim is None else (-claim, claim) for claim in claims]
        first = dist.get_rank() == 0
        return [dist.get_rank() if failed else -1, seed * first, *itertools.chain(*pairs)]

    @torch.compiler.disable
    def refuse(self) -> None:
        """Tells the other ranks that this one is about to raise an error."""
        self._calls += 1
        if not self._rank.alone:
            self._exchange(self._message(True, 0, []), wait=True)

    def _claims(self, own: CallSummary, thorough: bool) -> list[int | None]:
        feeder, given = self._feeder, own.given
        claims: list[int | None] = [_number((own.fingerprint, own.gradients))]
        claims.append(WAYS.index(given.way) if given.way else None)
        if given.way == DISTRIBUTED:  # A DTensor says for itself what it is.
            return claims
        call, rows = feeder.calls[given.call], feeder.rows_of(given)
        pairs = list(zip(call.inputs.values(), given.tensors, strict=True))
        common = _data((x for each, x in pairs if each.batch_dim is None), thorough)
        batched = _data((x for each, x in pairs if each.batch_dim is not None), thorough)
        lengths = _number(with_rows(call, [x.shape for x in given.tensors], 0))
        claims += [common, batched, lengths, rows, rows == feeder.own_rows, own.compiled]
        return [*claims, *[None] * (2 * feeder.position), rows, batched]

    @torch.compiler.disable
    def check(self, own: CallSummary) -> tuple[Tensor, Batch]:
        """Returns the seed, which rank 0's generator gives, and what all ranks feed together."""
        device, feeder = self._rank.device, self._feeder
        try:
            given = own.given._replace(way=feeder.way_of(own.given))
        except PlanMismatchError:
            self.refuse()
            raise
        usual = given.way != OWN_ROWS and (own.compiled or feeder.planned_way(own.given))
        own = own._replace(given=given)
        self._calls += 1
        seed = 0
        if own.draws:
            seed = int(
                torch.randint(1 << 62, (), device="cpu" if device.type == "meta" else device)
            )
        changed, self._last = own.fingerprint != self._last, own.fingerprint
        most = None
        if not self._rank.alone:
            # Reading the data stalls an accelerator, so there calls 1, 2, 4 and so on do it.
            thorough = device.type == "cpu" or self._calls.bit_count() == 1 or not given.way
            message = self._message(False, seed, self._claims(own, thorough))
            most = self._exchange(message, thorough or changed or own.draws or not usual)
        batch = self._by_itself(own) if most is None else self._judge(most, own)
        if batch.rows.total == 0:
            raise PlanMismatchError("the batch has no rows")
        feeder.settle(batch.way)
        return torch.tensor(seed if most is None else most[1], device="cpu"), batch

    def _by_itself(self, own: CallSummary, way: str = "") -> Batch:
        """If every rank feeds as this one does."""
        feeder, given = self._feeder, own.given
        if own.compiled:
            return feeder.planned(given, given.way)
        rows = feeder.rows_of(given)
        way = way or given.way or (OWN_ROWS if rows == feeder.own_rows else WHOLE)
        if way != OWN_ROWS:
            spread = feeder.rows.dealt(rows)
        elif rows == feeder.own_rows:
            spread = feeder.rows
        else:
            spread = feeder.rows.with_counts((rows,) * len(feeder.rows.counts))
        return Batch(way, spread, (self._shapes(given, spread.total),))

    def _shapes(self, given: Given, rows: int) -> Shapes:
        return with_rows(self._feeder.calls[given.call], [x.shape for x in given.tensors], rows)

    def _way(self, said: _Answers) -> str:
        if said.way.most != _SILENT:
            return WAYS[said.way.most]
        if said.planned_rows.least:
            return OWN_ROWS
        is_whole = said.rows.most > self._feeder.most_rows or not said.batched.differs
        return WHOLE if is_whole else OWN_ROWS

    def _judge(self, most: list[int], own: CallSummary) -> Batch:
        if most[0] >= 0:
            raise PlanMismatchError(f"rank {most[0]} has refused this call; its own error says why")
        every = [_Said(-low, high) for low, high in zip(most[2::2], most[3::2], strict=True)]
        count, feeder = len(_Answers._fields), self._feeder
        said = _Answers(*every[:count])
        if said.graph.differs:
            raise PlanMismatchError(
                "the ranks' models differ, in a mode, a hook, an argument or something else that "
                "forward reads; make every change on all ranks, and call the model on all of them"
            )
        way = self._way(said)
        if said.way.differs or (way == DISTRIBUTED and said.rows.most != _SILENT):
            raise PlanMismatchError(f"one rank feeds {way}, but another does not; feed all alike")
        if way == WHOLE and said.batched.differs:
            raise PlanMismatchError(
                "the ranks feed different data, each as the whole global batch; feed all the same "
                "batch, or plan with batch= the samples of all ranks together, and feed each rank "
                "its plan.batch_rows()"
            )
        if said.common.differs:
            raise PlanMismatchError("the ranks feed different values of an input that has no batch")
        if way != OWN_ROWS:
            return self._by_itself(own, way)
        if any(each.differs for each in every[count + 1 :: 2]):
            raise PlanMismatchError(
                f"ranks with the same plan.batch_rows() feed different data, each as {OWN_ROWS}; "
                "take a rank's samples by that range, and not by its rank"
            )
        rows = feeder.rows.with_counts(tuple(each.most for each in every[count::2]))
        if rows.total > feeder.rows.total or said.rows.most > feeder.most_rows:
            raise PlanMismatchError(
                f"the ranks feed {list(rows.counts)} rows, but the plan is for at most "
                f"{list(feeder.rows.counts)}; plan with a larger batch="
            )
        if said.compiled.most and rows != feeder.rows:
            raise PlanMismatchError(
                "under torch.compile, a rank that feeds all of its rows takes the others to do so "
                "too; drop a short last batch, spread it evenly, or call the model uncompiled"
            )
        shapes = self._shapes(own.given, rows.total)
        return Batch(
            way, rows, self._gather(shapes, rows.counts) if said.lengths.differs else (shapes,)
        )

    def _gather(self, shapes: Shapes, counts: Sequence[int]) -> tuple[Shapes, ...]:
        """Those of each position. One that has no rows takes the lengths of the first that has."""
        own = list(itertools.chain(*shapes))
        before, after = self._feeder.position, len(counts) - self._feeder.position - 1
        most = self._exchange([0] * (before * len(own)) + own + [0] * (after * len(own)), True)
        sizes = iter(most or ())
        found = [tuple(tuple(itertools.islice(sizes, len(x))) for x in shapes) for _ in counts]
        first = next(itertools.compress(found, counts))
        return tuple(each if count else first for each, count in zip(found, counts, strict=True))


@torch.library.custom_op("shardwright::check_consistency", mutates_args=("token",))
def traced_check(
    token: Tensor,
    name: str,
    fingerprint: str,
    draws: bool,
    gradients: bool,
    call: int,
    tensors: list[Tensor],
    way: str,
) -> Tensor:
    """`check`, for compiled code. The token keeps a compiler from leaving it out."""
    own = _by_name[name]
    summary = CallSummary(fingerprint, draws, gradients, Given(call, tensors, way), compiled=True)
    seed: Tensor
    seed, batch = own.check(summary)
    if len(batch.shapes) > 1 and (admit := own.admit()):
        admit(call, batch)
    return seed


traced_check.register_fake(lambda *arguments: torch.empty((), dtype=torch.int64, device="cpu"))
