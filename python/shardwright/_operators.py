"""One operator under one strategy."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright._client import binary, connection, flags
from shardwright._client.flags import Cluster

Input = Sequence[int] | tuple[Sequence[int], str] | str


def _input_text(given: Input) -> str:
    if isinstance(given, str):
        return given
    typed: Any = given if len(given) == 2 and isinstance(given[0], Sequence) else (given, "")
    return f"{list(typed[0])}:{typed[1]}"


def describe_operator(
    type: str,
    inputs: Sequence[Input] = (),
    *,
    cluster: Cluster,
    strategy: Sequence[Sequence[int]] | None = None,
    attrs: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """What `shardwright operator --json` says: whether a strategy is legal, all that MindSpore's
    OperatorInfo would infer from it, and its cost.

    inputs: Each a shape, or a shape and a type such as ((64,), "i64").
    strategy: For each input, the number of equal slices of each dimension. By default, no split.
    options: `outputs`, `rank`, `dtype`, `inference`, `nic_gbps`, `runtime`; and `server`, with
        how to call it.
    """
    flags.check_keywords("describe_operator", "operator", options, without=("input", "attr"))
    server = connection.take_flags("operator", options)
    options |= {
        "cluster": cluster,
        "input": [_input_text(each) for each in inputs],
        "attr": attrs or {},
        "strategy": None if strategy is None else str(strategy),
    }
    arguments = [*server, *flags.to_flags("operator", options), "--", type]
    return dict(json.loads(binary.result_of("operator", arguments)))
