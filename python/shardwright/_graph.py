"""A captured graph."""

import json
import os
from typing import Any

from shardwright._binary import write_atomically


class Graph:
    """An operator graph in the native format. `plan` takes it in place of a module."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._text = json.dumps(fields)

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self._text))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON that the command line reads as a model."""
        write_atomically(path, json.dumps(self.to_dict(), indent=1) + "\n")
