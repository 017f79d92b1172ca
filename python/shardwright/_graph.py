"""A captured graph."""

import json
import os
from typing import Any

from shardwright._client.binary import write_atomically


class Graph:
    """An operator graph in the native format, from `capture`. `plan` takes it in place of a module,
    as it does the path that it was saved to."""

    _text: str

    def __init__(self) -> None:
        raise TypeError("get a Graph from shardwright.capture")

    @classmethod
    def _of(cls, fields: dict[str, Any]) -> "Graph":
        graph = object.__new__(cls)
        graph._text = json.dumps(fields)
        return graph

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self._text))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, json.dumps(self.to_dict(), indent=1) + "\n")
