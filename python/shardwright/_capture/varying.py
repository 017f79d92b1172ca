"""Translates a trace a second time, with symbols for its sizes, to run it at other sizes.

A plan is made from the first translation, with plain numbers. The second has to give the same
operators, and says how their shapes and arguments follow from the inputs' sizes.
"""

import dataclasses
from dataclasses import dataclass
from typing import cast

import torch
from torch._dispatch.python import enable_python_dispatcher

from shardwright._capture import functions, sizes
from shardwright._capture.capture import Captured, Interpreted, one_at_a_time
from shardwright._capture.interpreter import Interpreter
from shardwright._capture.ir import Op, Unsupported, Value
from shardwright._capture.varying_constants import Corners, GuardedConstants


@dataclass(frozen=True)
class Varying:
    captured: Captured  # With kernels that take the sizes as they come.
    twins: dict[Value, Value]  # Each of its values, with Sizes in its shape and formula.
    counting: set[Op]  # The operators that have a size as an argument.
    corners: Corners


def _pair(plain: list[Value], varying: list[Value], twins: dict[Value, Value]) -> None:
    if len(plain) != len(varying):
        raise Unsupported("its operators depend on its sizes")
    for value, twin in zip(plain, varying, strict=True):
        alike = (value.shape, value.dtype, value.role) == (
            sizes.hints(twin.shape),
            twin.dtype,
            twin.role,
        )
        if not alike or twins.setdefault(value, twin) is not twin:
            raise Unsupported("its operators depend on its sizes")


def translate(captured: Captured) -> Varying:
    """Its guards are added to those of the trace's symbols."""
    exported, picks = captured.exported, captured.picks
    exported.symbols.closed = False
    interpreter = Interpreter(captured.call, exported.symbols)
    with (
        one_at_a_time,
        functions.recalling(exported.functions),
        enable_python_dispatcher(),  # Without it, many operators take no symbols.
        torch.inference_mode(False),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
    ):
        tensors = {x: dataclasses.replace(x, pairs=None) for x in exported.tensors.values()}
        own = dataclasses.replace(
            exported, tensors={name: tensors[x] for name, x in exported.tensors.items()}
        )
        interpreted = Interpreted(own, captured.call, interpreter)
        graph = interpreted.graph(picks)
    exported.symbols.take_guards()
    if len(graph.ops) != len(captured.ops):
        raise Unsupported("its operators depend on its sizes")
    twins: dict[Value, Value] = {}
    _pair(list(captured.inputs.values()), list(interpreted.inputs.values()), twins)
    _pair(captured.outputs, graph.outputs, twins)
    _pair(list(captured.new_buffers.values()), list(graph.new_buffers.values()), twins)
    ops, counting = [], set()
    for op, twin in zip(captured.ops, graph.ops, strict=True):
        _pair(op.inputs + op.outputs, twin.inputs + twin.outputs, twins)
        ops.append(dataclasses.replace(op, kernel=twin.kernel))
        if twin in interpreter.calls.counting:
            counting.add(ops[-1])
    for value, each in twins.items():
        each.name = value.name
    corners = cast(GuardedConstants, interpreter.builder.constants).corners
    return Varying(dataclasses.replace(captured, ops=ops), twins, counting, corners)
