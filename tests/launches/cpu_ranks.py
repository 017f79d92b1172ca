"""Two gloo ranks on loopback. They are forked, since importing a trainer takes many seconds."""

import multiprocessing
import os
import socket
import traceback


def _run_rank(rank, port, function, results):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    try:
        import torch

        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo")
        results.put((rank, function(), None))
        torch.distributed.barrier()
    except BaseException:
        results.put((rank, None, traceback.format_exc()))


def on_two_ranks(function):
    """What `function` returns on each rank."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    results, found = fork.Queue(), {}
    ranks = [fork.Process(target=_run_rank, args=(i, port, function, results)) for i in range(2)]
    try:
        for rank in ranks:
            rank.start()
        while len(found) < 2:
            rank, found[rank], error = results.get(timeout=900)
            assert error is None, error
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    return [found[0], found[1]]
