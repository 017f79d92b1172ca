"""One job on several clusters. docs/budget.md is its manual."""

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwright import _api
from shardwright._client import binary, connection, flags
from shardwright._client.flags import Cluster
from shardwright._errors import BadInputError
from shardwright._results import Findings

Offer = Cluster | tuple[Cluster, float | str | None]


def _offer_text(offer: Offer, number: int, folder: Path) -> str:
    """As `--cluster` takes it. A cluster that is a dict is saved in the folder."""
    cluster, price = offer if isinstance(offer, tuple | list) and len(offer) == 2 else (offer, None)
    if isinstance(cluster, Mapping):
        path = folder / f"cluster-{number}.json"
        path.write_text(json.dumps(dict(cluster)), encoding="utf-8")
        name = re.sub("[=/]", " ", str(cluster.get("name") or f"cluster {number}"))
        cluster = f"{name}={path}"
    if not isinstance(cluster, str | os.PathLike):
        raise BadInputError(f"cluster {number} is {offer!r}; give a cluster, or (cluster, price)")
    return os.fspath(cluster) + ("" if price is None else f"@{price}")


def compare(
    model: _api.Model,
    inputs: _api.Inputs | None = None,
    *,
    cluster: Sequence[Offer],
    plot: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Findings:
    """What `shardwright compare --json` says: the best plan's numbers on each of the `clusters`.

    cluster: A list. Each is a cluster, one with its price such as "8xH100@2.5", or a pair of both.
    plot: Where to draw cost against time, as SVG.
    options: The keywords of `plan`, and `deadline`.
    """
    flags.check_keywords("compare", "compare", options, also=_api._CAPTURE)
    if isinstance(cluster, str | os.PathLike | Mapping):
        raise BadInputError("cluster is one cluster; give a list of those to compare")
    server = connection.take_flags("compare", options)
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        options["cluster"] = [_offer_text(x, i, Path(folder)) for i, x in enumerate(cluster, 1)]
        job, _ = _api._model_arguments("compare", model, inputs, options)
        arguments, saved = [*server, *job], Path(folder, "comparison.json")
        drawn = [] if plot is None else [f"--plot={os.fspath(plot)}"]
        summary = binary.run(["compare", *arguments, *drawn, f"--output={saved}"]).decode()
        # Nothing is saved if no plan fits.
        text = saved.read_bytes() if saved.exists() else binary.result_of("compare", arguments)
        return Findings(json.loads(text), summary)
