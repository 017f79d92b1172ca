"""Runs a function on each rank of a gloo group of local processes, on loopback."""

import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import debug

from shardwright._errors import BadInputError

Result = TypeVar("Result")

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_USE_AGENT_STORE")


class RankFailedError(Exception):
    """A rank raised an exception, died, or did not finish in time."""


def _rank_main(job: Any, rank: int, size: int, folder: str, timeout: float, pipe: Any) -> None:
    try:
        torch.set_num_threads(1)
        for name in _LAUNCHER_VARIABLES:
            os.environ.pop(name, None)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # gloo announces each connection there.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        # A fork inherits DTensor's cached results, whose meshes hold an earlier group's ranks.
        debug._clear_python_sharding_prop_cache()
        debug._clear_fast_path_sharding_prop_cache()
        job = pickle.loads(job) if isinstance(job, bytes) else job
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(str(Path(folder, "store")), size),
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=timeout),
        )
        pipe.send_bytes(pickle.dumps((True, job())))
    except BaseException:
        pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
    # The others may still be talking to this rank, so it stays until it is killed.
    multiprocessing.connection.wait([pipe], timeout)


def _autograd_threads() -> bool:
    """Once it has any, autograd refuses to run in a forked process."""
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has ended.
            if path.read_bytes().startswith(b"pt_autograd"):
                return True
    return False


def run(job: Callable[[], Result], size: int, timeout: float) -> list[Result]:
    """Forks where that is safe, which needs neither pickling nor a guarded __main__."""
    forks = not (dist.is_initialized() or torch.accelerator.is_available() or _autograd_threads())
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    try:
        sent = job if forks else pickle.dumps(job)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise BadInputError(
            f"the model cannot be sent to other processes ({error}); define its classes at the top "
            "level of a module"
        ) from error
    deadline, pipes, processes = time.monotonic() + timeout, {}, []
    results: dict[int, Result] = {}
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        try:
            for rank in range(size):
                here, there = context.Pipe()
                arguments = (sent, rank, size, folder, timeout, there)
                process = context.Process(target=_rank_main, args=arguments)
                process.start()
                processes.append(process)
                there.close()
                pipes[here] = rank
            while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
                ready: Any = multiprocessing.connection.wait(
                    waiting, max(deadline - time.monotonic(), 0)
                )
                if not ready:
                    raise RankFailedError(
                        f"rank {pipes[waiting[0]]} did not finish in {timeout:g} s"
                    )
                results[pipes[ready[0]]] = _receive(ready[0], pipes[ready[0]])
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
            for pipe in pipes:
                pipe.close()
    return [results[rank] for rank in range(size)]


def _receive(pipe: Any, rank: int) -> Any:
    try:
        succeeded, result = pickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        raise RankFailedError(f"rank {rank} died; it may have run out of memory") from None
    if not succeeded:
        raise RankFailedError(f"rank {rank} failed:\n{result}")
    return result
