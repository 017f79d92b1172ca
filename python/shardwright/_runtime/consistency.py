"""What the ranks settle among themselves as each call starts, in one small all-reduce: that they
run the same graph on the same data, and the seed of the call's random numbers."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from shardwright._capture.fingerprint import digest, tensor_digest
from shardwright._errors import PlanMismatchError
from shardwright._runtime.feeding import OWN_ROWS, WHOLE, Feeder
from shardwright._spmd.groups import Rank

_SILENT = -(1 << 62)  # Below anything that a rank can say.
_numbers = itertools.count()
_by_name: "weakref.WeakValueDictionary[str, ConsistencyCheck]" = weakref.WeakValueDictionary()


class CallSummary(NamedTuple):
    fingerprint: str
    draws: bool  # The graph draws random numbers.
    gradients: bool
    way: str
    common: Sequence[Tensor]  # The inputs that all ranks must have alike,
    own: Sequence[Tensor]  # and those that the ranks with the same rows must.


def _number(content: object) -> int:
    return int(digest(content)[:15], 16)


def _data(tensors: Iterable[Tensor]) -> int:
    return _number([None if x.is_meta else tensor_digest(x) for x in tensors])


class ConsistencyCheck:
    def __init__(self, rank: Rank, feeder: Feeder) -> None:
        self._rank, self._feeder = rank, feeder
        self._calls, self._last = 0, ""
        self._posted: tuple[list[int], Tensor] | None = None
        self.name = str(next(_numbers))
        self.token = torch.zeros((), device="cpu")
        _by_name[self.name] = self

    def _exchange(self, said: list[int], wait: bool) -> list[int] | None:
        """The most that any rank said. A rank that does not `wait` does not stall its device."""
        if self._rank.alone:
            return said
        with _disable_current_modes(), torch.inference_mode(False):
            if self._posted is None or self._posted[0] != said:
                self._posted = said, torch.tensor(said, device=self._rank.device)
            own = self._posted[1].clone()
            dist.all_reduce(own, dist.ReduceOp.MAX)
            return own.tolist() if wait else None

    def _message(self, failed: bool, seed: int, claims: Sequence[int | None]) -> list[int]:
        claims = [*claims, *[None] * (3 + self._feeder.shared_ranges - len(claims))]
        pairs = [(_SILENT, _SILENT) if claim is None else (claim, -claim) for claim in claims]
        first = dist.get_rank() == 0
        return [dist.get_rank() if failed else -1, seed * first, *itertools.chain(*pairs)]

    @torch.compiler.disable
    def refuse(self) -> None:
        """Tells the other ranks that this one is about to raise an error."""
        self._calls += 1
        self._exchange(self._message(True, 0, []), wait=True)

    @torch.compiler.disable
    def check(self, own: CallSummary) -> Tensor:
        """Returns the seed, which rank 0's generator gives."""
        try:
            self._feeder.check(own.way)
        except PlanMismatchError:
            self.refuse()
            raise
        self._calls += 1
        device = self._rank.device
        seed = 0
        if own.draws:
            seed = int(
                torch.randint(1 << 62, (), device="cpu" if device.type == "meta" else device)
            )
        # Reading the data stalls an accelerator, so there it is done at calls 1, 2, 4, 8 and so on.
        thorough = device.type == "cpu" or self._calls.bit_count() == 1
        claims: list[int | None] = [_number((own.fingerprint, own.gradients)), _number(own.way)]
        if thorough and not self._rank.alone:
            claims.append(_data(own.common))
            if self._feeder.shared_ranges:
                claims += [None] * self._feeder.range_index + [_data(own.own)]
        changed, self._last = own.fingerprint != self._last, own.fingerprint
        most = self._exchange(self._message(False, seed, claims), thorough or changed or own.draws)
        if most is not None:
            self._judge(most, own.way)
            seed = most[1] if not self._rank.alone else seed
        self._feeder.settle(own.way)
        return torch.tensor(seed, device="cpu")

    def _judge(self, most: list[int], way: str) -> None:
        if most[0] >= 0:
            raise PlanMismatchError(f"rank {most[0]} has refused this call; its own error says why")
        pairs = zip(most[2::2], most[3::2], strict=True)
        graph, ways, common, *ranges = (high not in (-low, _SILENT) for high, low in pairs)
        if graph:
            raise PlanMismatchError(
                "the ranks' models differ, in a mode, a hook or something else that forward reads; "
                "make every change on all ranks, and call the model on all of them"
            )
        if ways:
            raise PlanMismatchError(f"this rank feeds {way}, but another does not; feed all alike")
        if common and way == WHOLE:
            raise PlanMismatchError(
                "the ranks feed different data, each as the whole global batch; feed all the same "
                "batch, or plan with batch= the samples of all ranks together, and feed each rank "
                "its plan.batch_rows()"
            )
        if common:
            raise PlanMismatchError("the ranks feed different values of an input that has no batch")
        if any(ranges):
            raise PlanMismatchError(
                f"ranks with the same plan.batch_rows() feed different data, each as {OWN_ROWS}; "
                "take a rank's samples by that range, and not by its rank"
            )


@torch.library.custom_op("shardwright::check_consistency", mutates_args=("token",))
def traced_check(
    token: Tensor,
    name: str,
    fingerprint: str,
    draws: bool,
    gradients: bool,
    way: str,
    common: list[Tensor],
    own: list[Tensor],
) -> Tensor:
    """`check`, for compiled code. The token keeps a compiler from leaving it out."""
    seed: Tensor = _by_name[name].check(
        CallSummary(fingerprint, draws, gradients, way, common, own)
    )
    return seed


traced_check.register_fake(lambda *arguments: torch.empty((), dtype=torch.int64, device="cpu"))
