"""The process in which the binary has a config's model built and captured.

formats/import/python_capture.cc starts it, and reads its answer: the graph, or what is wrong.
"""

import gc
import json
import os
import sys
from typing import Any, NoReturn

from shardwright._errors import BadInputError

_CAPTURED, _REFUSED, _CANNOT_BUILD = 0, 2, 3


def _answer(question: dict[str, Any], origin: str, commit: str) -> tuple[int, str]:
    # transformers would fetch kernels, which are code, and the weights of a backbone.
    os.environ.update(USE_HUB_KERNELS="NO", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if not question["options"]["trust_remote_code"]:
        os.environ["HF_HUB_OFFLINE"] = "1"
    gc.disable()  # The imports make millions of objects, and no garbage.
    try:
        from shardwright._capture import config_graph, config_module
    except ImportError as error:
        if (error.path or "").endswith(".so"):  # It is installed, but cannot be loaded.
            raise
        return _CANNOT_BUILD, (
            "Any other model is built with transformers 5 and torch 2.10 or later, which "
            f"{sys.executable} cannot import ({error}): run `pip install torch transformers` for "
            "it, or name another Python in SHARDWRIGHT_PYTHON"
        )
    gc.freeze()
    gc.enable()
    try:
        return _CAPTURED, json.dumps(config_graph.capture_config(question, origin, commit))
    except config_module.UnknownModel as error:
        return _CANNOT_BUILD, str(error)
    except BadInputError as error:
        return _REFUSED, str(error)


def main(origin: str, commit: str, question_file: str, answer_file: str) -> NoReturn:
    """The files are open descriptors."""
    with open(int(question_file), encoding="utf-8") as file:
        file.seek(0)
        question = json.load(file)
    code, text = _answer(question, origin, commit)
    with open(int(answer_file), "w", encoding="utf-8", errors="replace") as file:
        file.write(text if code == _CAPTURED else " ".join(text.split()))
    os._exit(code)  # Freeing PyTorch would take another second.
