"""Gives every rank of a job the same answer to the same question.

A search that ends at its time limit can differ from rank to rank. So the first rank to ask does
the work, and the others read its answer from the job's rendezvous store. That is no collective:
it does not hang if only some ranks ask, and under torchrun it works before init_process_group.
"""

import collections
import datetime
import hashlib
import json
import os
import sys
import zlib
from collections.abc import Callable
from typing import Any

from shardwright import _errors

_LONGEST_WAIT = datetime.timedelta(days=1)  # The launcher ends the job if the working rank dies.
_times_asked: collections.Counter[str] = collections.Counter()


def _store() -> Any:
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    under_torchrun = several and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if sys.modules.get("torch") is None and not under_torchrun:
        return None
    import torch.distributed as dist

    # The launcher's store comes first, so that ranks meet whether or not they have a group yet.
    if under_torchrun:
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if not dist.is_available() or not dist.is_initialized() or dist.get_backend() == "fake":
        return None
    return dist.distributed_c10d._get_default_store() if dist.get_world_size() > 1 else None


def once_for_all_ranks(question: str, answer: Callable[[], str]) -> str:
    store = _store()
    if store is None:
        return answer()
    digest = hashlib.sha256(question.encode(errors="replace")).hexdigest()
    _times_asked[digest] += 1
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = f"shardwright/{restart}/{digest}/{_times_asked[digest]}"

    def publish(kind: str, text: str) -> None:
        store.set(key, zlib.compress(json.dumps([kind, text]).encode()))

    if store.add(f"{key}/askers", 1) == 1:
        try:
            text = answer()
        except BaseException as error:
            own = isinstance(error, _errors.Error)
            publish(type(error).__name__ if own else "Error", str(error) if own else repr(error))
            raise
        publish("", text)
        return text
    store.wait([key], _LONGEST_WAIT)
    kind, text = json.loads(zlib.decompress(store.get(key)))
    if kind:
        raise getattr(_errors, kind, _errors.Error)(text)
    return str(text)
