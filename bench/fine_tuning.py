"""Runs examples/fine_tune.py on four ranks, kills it, and resumes it on two under another plan.

It fails unless the losses are those of one process without Shardwright, and the saved model
generates the same text there.
"""

import argparse
import json
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from transformers.trainer import DEFAULT_CALLBACKS

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/fine_tune.py"))
TOLERANCE = 1e-3  # Of a loss or a gradient's norm, relative, in fp32.
SAVED_AT = 2
SECONDS = 3600


class Interruption(transformers.TrainerCallback):
    def __init__(self, first: int, last: int | None) -> None:
        """The run must start after step `first`, and is killed once it has taken step `last`."""
        self._first, self._last = first, last

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step != self._first:
            raise RuntimeError(f"it starts after step {state.global_step}, not {self._first}")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self._last:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def _rank(words: list[str], rank: int, size: int, store: str, interruption: Any) -> None:
    """As torchrun would start it, but forked, so that the libraries are imported only once."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(1)
    os.environ.update(OMP_NUM_THREADS="1", TQDM_DISABLE="1", CUDA_VISIBLE_DEVICES="")
    if size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(LOCAL_WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", store=dist.FileStore(store), rank=rank, world_size=size)
    DEFAULT_CALLBACKS.append(interruption)
    sys.argv = ["fine_tune.py", *words]
    EXAMPLE["main"]()


def launch(size: int, words: list[str], first: int = 0, last: int | None = None) -> None:
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + SECONDS
    with tempfile.TemporaryDirectory() as folder:
        shared = size, f"{folder}/store", Interruption(first, last)
        ranks = [context.Process(target=_rank, args=(words, i, *shared)) for i in range(size)]
        for each in ranks:
            each.start()
        ends: list[int | None] = [None]
        while None in ends and not any(ends) and time.monotonic() < deadline:
            time.sleep(0.05)
            ends = [each.exitcode for each in ranks]
        for each in ranks:
            each.kill()
            each.join()
    if not (-signal.SIGKILL in ends if last else set(ends) == {0}):
        raise RuntimeError(f"the ranks of fine_tune.py {' '.join(words)} ended with {ends}")


def logs_in(folder: Path) -> list[dict[str, float]]:
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [each for each in history if "loss" in each]


def generate_from(folder: Path, lora: int) -> str:
    kind: Any = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32)
    return str(EXAMPLE["generate"](model, transformers.AutoTokenizer.from_pretrained(folder)))


def compare(
    model: str | Path,
    lora: int,
    folder: Path,
    steps: int = 5,
    length: int = 32,
    second_layout: str = "pp=2,micro=2",
) -> dict[str, Any]:
    alone, sharded = folder / "alone", folder / "sharded"
    job = f"--lora {lora} --steps {steps} --batch 4 --length {length}".split()
    job += ["--model", str(model), "--save-steps"]
    launch(1, [str(alone), *job, str(steps), "--unsharded"])
    launch(4, [str(sharded), *job, str(SAVED_AT)], last=SAVED_AT + 1)
    launch(2, [str(sharded), *job, str(steps), "--layout", second_layout], first=SAVED_AT)
    pairs = list(zip(logs_in(sharded), logs_in(alone), strict=True))
    texts = [json.loads((each / "generated.json").read_text()) for each in (alone, sharded)]
    return {
        "losses": [own["loss"] for own, _ in pairs],
        "loss_error": max(abs(own["loss"] / other["loss"] - 1) for own, other in pairs),
        "norm_error": max(abs(own["grad_norm"] / other["grad_norm"] - 1) for own, other in pairs),
        "texts": {*texts, generate_from(sharded, lora)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, or a folder")
    model, failed = parser.parse_args().model, False
    torch.set_num_threads(1)  # A pool of threads would not survive a fork.
    for lora in (0, 8):
        with tempfile.TemporaryDirectory() as folder:
            found = compare(model, lora, Path(folder))
        print(
            f"{model} {'with LoRA' if lora else 'in full'}:",
            f"losses {' '.join(f'{x:.4f}' for x in found['losses'])};",
            f"off one process's by {found['loss_error']:.1e}, norms by {found['norm_error']:.1e};",
            f"generates {' or '.join(map(repr, found['texts']))}",
            flush=True,
        )
        failed |= not max(found["loss_error"], found["norm_error"]) < TOLERANCE
        failed |= len(found["texts"]) > 1
    sys.exit(failed)


if __name__ == "__main__":
    main()
