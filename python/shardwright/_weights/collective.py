"""Work that all ranks do together, so that one rank's absence or failure hangs no other."""

import contextlib
import json
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from shardwright._errors import BadInputError, Error

Item = TypeVar("Item")

_SECONDS_TO_WARNING = 10.0
_SECONDS_FOR_FIRST_RANK = 60.0  # The others wait for as long as the process group would.


def is_alone() -> bool:
    return not dist.is_initialized() or dist.get_world_size() == 1 or dist.get_backend() == "fake"


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def from_all(own: Item) -> list[Item]:
    """By rank."""
    if is_alone():
        return [own]
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found


def to_first(own: Item) -> list[Item]:
    """By rank on rank 0, and empty on the others."""
    if is_alone():
        return [own]
    found: list[Any] = [None] * dist.get_world_size() if is_first() else []
    dist.gather_object(own, found or None)
    return found


def from_first(own: Item) -> Item:
    found = [own]
    if not is_alone():
        dist.broadcast_object_list(found)
    return found[0]


def meet(method: str, said: Any = None) -> list[Any]:
    """Returns what each rank has `said`, in any order, once all have come to this `method`. A
    barrier could pair up with another rank's unrelated collective, so this counts in the store."""
    if is_alone():
        return [said]
    shared: Any = dist.distributed_c10d._get_default_store()
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # The store outlives one.
    store: Any = dist.PrefixStore(f"shardwright/{restart}/meetings/{method}", shared)
    number, start = store.add("count", 0), time.monotonic()
    verdict = f"{number}/verdict"

    def decide(text: str) -> None:
        store.set("count", str(number + 1))
        store.compare_set(verdict, "", text)

    # A FileStore would drop a line that is the same as the first.
    store.append(f"{number}/said", json.dumps([dist.get_rank(), said]) + "\n")
    if store.add(f"{number}/present", 1) == dist.get_world_size():
        decide("met")
    advice = f"{method} of a sharded model needs every rank, so call it on all of them"
    patience, limit = _SECONDS_TO_WARNING, _SECONDS_FOR_FIRST_RANK
    if not is_first():
        patience, limit = limit, shared.timeout.total_seconds()
    while not store.check([verdict]):
        waited = time.monotonic() - start
        if waited > limit:
            decide("gave up")
        elif waited > patience:
            warnings.warn(f"{advice}; rank {dist.get_rank()} is still waiting", stacklevel=4)
            patience = limit
        time.sleep(min(waited / 8, 0.5))
    if store.get(verdict) != b"met":
        raise BadInputError(
            f"{advice}; some had not come after {time.monotonic() - start:.0f} s. If they are only "
            "late, call torch.distributed.barrier() first"
        )
    return [json.loads(line)[1] for line in store.get(f"{number}/said").splitlines()]


def raise_on_all(failure: Exception | None) -> None:
    """Every rank raises an error if any has one."""
    kind = next((k for k in (BadInputError, OSError) if isinstance(failure, k)), Error)
    for rank, other in enumerate(from_all(failure and (kind, repr(failure)))):
        if failure:
            raise failure
        if other:
            raise other[0](f"rank {rank} failed with {other[1]}")


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """For a block without collectives."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    raise_on_all(failure)
