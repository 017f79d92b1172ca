"""Two gloo ranks on loopback. They are forked, since importing a trainer takes many seconds."""

import multiprocessing
import os
import tempfile
import traceback


def _run_rank(rank, folder, function, results):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    # Trainers want to see an address, but the ranks meet through a file.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
    try:
        import torch

        torch.set_num_threads(1)
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/store", rank=rank, world_size=2
        )
        results.put((rank, function(), None))
        torch.distributed.barrier()
    except BaseException:
        results.put((rank, None, traceback.format_exc()))


def on_two_ranks(function):
    """What `function` returns on each rank."""
    fork = multiprocessing.get_context("fork")
    results, found = fork.Queue(), {}
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            fork.Process(target=_run_rank, args=(i, folder, function, results)) for i in (0, 1)
        ]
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
