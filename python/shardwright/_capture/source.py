"""What another trainer needs to build a model of transformers again."""

import json
import math
import os
import re
from typing import Any

from torch import nn

# As in formats/import/huggingface/source.cc: a key's text is kept if its name has one of these.
_CHOOSING_WORDS = re.compile(
    "act|activation|architectures|dtype|fn|func|function|method|mode|norm|pattern|proj|rank|style"
    "|type|types"
)
_PLAIN_WORD = re.compile(r"[\w*+.-]*", re.ASCII)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_PRIVATE = object()


def _public(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        kept = {
            name: _public(name, each)
            for name, each in value.items()
            if isinstance(name, str) and _PLAIN_WORD.fullmatch(name)
            if not name.startswith("_") and name not in ("id2label", "label2id")
        }
        if value.get("id2label"):
            kept["num_labels"] = len(value["id2label"])
        return {name: each for name, each in kept.items() if each is not _PRIVATE} or _PRIVATE
    if isinstance(value, list | tuple):
        items = [_public(key, each) for each in value]
        return _PRIVATE if any(each is _PRIVATE for each in items) else items
    if isinstance(value, str):
        chooses = any(map(_CHOOSING_WORDS.fullmatch, key.split("_")))
        return value if chooses and _PLAIN_WORD.fullmatch(value) else _PRIVATE
    plain = value is None or (isinstance(value, int | float) and math.isfinite(value))
    return value if plain else _PRIVATE


def source_of(model: nn.Module) -> dict[str, str] | None:
    """A ModelSource. None for a class of the user's own, which no config describes."""
    if type(model).__module__.startswith("peft.") and hasattr(model, "peft_config"):
        model = model.get_base_model()  # type: ignore[operator]
    config: Any = getattr(model, "config", None)
    if not type(model).__module__.startswith("transformers") or not hasattr(config, "to_dict"):
        return None
    fields = _public("", config.to_dict() | {"architectures": [type(model).__name__]})
    name = str(getattr(config, "name_or_path", ""))
    named = _HUB_NAME.fullmatch(name) and not os.path.exists(name)
    return {
        "hub_name": name if named else "",
        "revision": (getattr(config, "_commit_hash", None) or "") if named else "",
        "config": json.dumps(fields, sort_keys=True, separators=(",", ":")),
    }
