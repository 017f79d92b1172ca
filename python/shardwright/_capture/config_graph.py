"""From a config.json whose type the binary does not have, to the graph of its module."""

import dataclasses
from typing import Any

from shardwright._api import capture
from shardwright._capture.arguments import Call
from shardwright._capture.capture import capture_module
from shardwright._capture.config_inputs import Example
from shardwright._capture.config_module import OwnCode, build_module


def _as_planned(saved: dict[str, Any], batch: int, dtype: str, inference: bool) -> Call:
    """A plan's own call, so that its operators are found again."""
    call = Call.from_dict(saved | {"dtype": dtype, "inference": inference}, batch)
    inputs = {
        name: each._replace(dtype=call.dtype)
        if call.dtype and each.dtype.is_floating_point
        else each
        for name, each in call.inputs.items()
    }
    return dataclasses.replace(call, inputs=inputs)


def _name_the_sequence(graph: dict[str, Any], example: Example) -> None:
    """So that the plan records --seq, as that of a built-in type does."""
    for tensor in graph["inputs"]:
        spec = example.specs.get(tensor["name"])
        if spec and "seq" in spec.shape and len(tensor["shape"]) == 1 + len(spec.shape):
            tensor["shape"][1 + spec.shape.index("seq")] = "seq"
    limit = example.positions if "input_ids" in example.specs else 0
    graph["dims"].append({"name": "seq", "example": example.seq, "advised_max": limit})


def capture_config(question: dict[str, Any], origin: str, commit: str) -> dict[str, Any]:
    """`question` has the fields of CaptureRequest, in formats/import/python_capture.h."""
    options, saved = question["options"], question["call"]
    dims = {name: int(size) for name, size in options["dims"].items()}
    batch, seq, inference = int(options["batch"]) or 1, int(options["seq"]), options["inference"]
    warnings: list[str] = []
    code = OwnCode(origin, commit) if options["trust_remote_code"] else None
    model = build_module(question["config"], code, warnings)
    example = None
    if saved is None or seq:
        example = Example(model, seq, dims, not inference, question["assume_sizes"])
    if example and saved is None:
        warnings += example.warnings
        dtype = options["dtype"] or "bf16"
        graph = capture(model, example.tensors(batch), dtype=dtype, inference=inference).to_dict()
    else:
        call = _as_planned(saved, batch, options["dtype"], inference)
        graph = capture_module(model, call).to_dict()
    if example and example.has_seq:
        _name_the_sequence(graph, example)
    name = model.config.model_type or graph["name"]  # Plan.apply knows a config's plan by this.
    return graph | {"name": name, "warnings": [*warnings, *graph["warnings"]]}
