"""Captures a module: traces it, translates the trace, and keeps what the outputs depend on."""

import collections
import threading
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.export.graph_signature import InputKind

from shardwright._capture import functions
from shardwright._capture.arguments import Call
from shardwright._capture.ir import Op, Unsupported, Value, dtype_name
from shardwright._capture.outputs import Assemble, is_loss
from shardwright._capture.trace import Trace, describe_module, trace
from shardwright._capture.walk import Tensor, Walker
from shardwright._errors import BadInputError, CaptureError

_one_at_a_time = threading.RLock()  # Tracing changes the module, and PyTorch's global state.


@dataclass
class Captured:
    name: str
    call: Call
    inputs: dict[str, Value]  # By the call's names for them.
    parameters: list[Value]
    constants: list[Value]
    ops: list[Op]
    results: list[Value | None]  # The tensors of the module's result. None is left out.
    loss: Value | None  # The result of that name.
    assemble: Assemble
    new_buffers: dict[str, Value]
    outputs: list[Value]  # The results and new buffers that the plan has to compute.
    attributes_read: list[tuple[str, str]]  # By module path and name: the plain values it rests on.
    warnings: list[str]

    def behind(self, values: Iterable[Value]) -> set[Value]:
        """What a gradient can come back to from these."""
        found = set(values)
        for op in reversed(self.ops):
            if any(x.trained and x in found for x in op.outputs):
                found.update(op.inputs)
        return found

    def to_dict(self) -> dict[str, Any]:
        def tensor(value: Value) -> dict[str, Any]:
            dtype = dtype_name(value.dtype, f"the tensor {value.name!r}")
            return {"name": value.name, "shape": list(value.shape), "dtype": dtype}

        def op(own: Op) -> dict[str, Any]:
            names = {key: [x.name for x in getattr(own, key)] for key in ("inputs", "outputs")}
            return {"name": own.name, "type": own.type, **names, "attrs": own.attrs}

        inputs = [(self.inputs[name].name, own) for name, own in self.call.inputs.items()]
        return {
            "name": self.name,
            "format_version": 1,
            "inputs": [own.to_dict(name) for name, own in inputs],
            "dims": [{"name": "batch", "example": self.call.batch}],
            "parameters": [tensor(x) | {"trainable": x.trained} for x in self.parameters],
            "constants": [tensor(x) for x in self.constants],
            "results": [tensor(x) for own in self.ops if own.foreign for x in own.outputs],
            "ops": [op(own) for own in self.ops],
            "outputs": [x.name for x in self.outputs],
            "plain_parameters": True,
            "outputs_like_inputs": True,
            "capture": self.call.to_dict(),
            "warnings": self.warnings,
        }


def capture_module(
    model: nn.Module,
    call: Call,
    forward: Callable[..., Any] | None = None,
    dtypes: Mapping[str, torch.dtype] | None = None,
) -> Captured:
    """A model that a plan has been applied to needs its own `forward`, and its plan's `dtypes`."""
    if forward is None and any(isinstance(p, DTensor) for p in model.parameters()):
        raise BadInputError("the model is already sharded; start from a model that is not")
    with _one_at_a_time, functions.recording():
        traced = trace(model, forward or model.forward, call, dtypes or {})
        walker = Walker(call.batch, call.inference, call.rules)
        try:
            with torch.device("cpu"), torch.autocast("cpu", enabled=False):
                return _translate(model, traced, call, walker)
        except Unsupported as error:
            where = describe_module(model, walker.builder.module)
            raise CaptureError(f"cannot capture {where}: {error}") from None


def _arguments(
    traced: Trace, inputs: Iterable[Value], held: Mapping[Value, Tensor], walker: Walker
) -> list[Tensor]:
    """One for each placeholder of the exported graph."""
    given, arguments = iter(inputs), []
    for spec in traced.program.graph_signature.input_specs:
        path = (spec.target or "").removeprefix("model.")
        if spec.kind == InputKind.USER_INPUT:
            arguments.append(Tensor(next(given)))
        elif path in traced.tensors:
            arguments.append(held[traced.tensors[path]])
        else:
            found = traced.program.constants.get(spec.target or "")
            if not isinstance(found, torch.Tensor):
                raise Unsupported(f"it uses {path!r}, which is no tensor, parameter or buffer")
            arguments.append(walker.literal(found))
            arguments[-1].foreign = True
    return arguments


def _new_buffers(
    model: nn.Module,
    held: Mapping[Value, Tensor],
    assigned: Mapping[Value, Value],
    read: Container[Tensor],
) -> dict[str, Value]:
    """A plain attribute that forward sets and never reads is only a note, and is not kept."""
    registered = {name for name, _ in model.named_buffers()}
    found = {old.name: tensor.value for old, tensor in held.items() if tensor.changes}
    for old, new in assigned.items():
        if old.name in registered or held[old] in read:
            if new.shape != old.shape:
                raise Unsupported(
                    f"it replaces {old.name!r}, of shape {list(old.shape)}, with a tensor of shape "
                    f"{list(new.shape)}; give it its final shape beforehand"
                )
            found[old.name] = new
    return found


def _translate(model: nn.Module, traced: Trace, call: Call, walker: Walker) -> Captured:
    builder, program = walker.builder, traced.program
    inputs = {key: Value(x.shape, x.dtype, "input", key) for key, x in call.inputs.items()}
    held = {value: Tensor(value) for value in traced.tensors.values()}
    parameters = [x for x in held if x.role == "parameter"]
    for value in parameters:
        held[value].parameter = value.name
    arguments = _arguments(traced, inputs.values(), held, walker)
    returned = walker.read(walker.walk(program.graph_module, arguments))
    builder.module = ""
    if unused := call.rules.keys() - walker.calls.foreign_types:
        raise BadInputError(f"there is a rule for {min(unused)}, which the model does not call")

    keyed = list(zip(traced.keys, returned, strict=False))
    loss = next((x for key, x in keyed if is_loss(key, x)), None)
    lean = loss is not None and not (call.keep_outputs or builder.inference)
    results = [None if lean and x.numel() > 1 else builder.operand(x) for _, x in keyed]
    if not any(results):
        raise Unsupported("it returns no tensor")
    assigned = zip(traced.assigned, returned[len(keyed) :], strict=True)
    placeholders = zip(program.graph.nodes, arguments, strict=False)
    read = [tensor for node, tensor in placeholders if node.users]
    changed = _new_buffers(model, held, {traced.tensors[n]: x for n, x in assigned}, read)
    new_buffers = {name: builder.stop_gradient(x) for name, x in changed.items()}
    computed = [x for x in new_buffers.values() if x.role != "constant"]
    outputs = list(dict.fromkeys([x for x in results if x] + computed))

    ops = _needed(builder.ops, outputs)
    operands = dict.fromkeys([x for op in ops for x in op.inputs] + outputs)
    constants = [x for x in operands if x.role == "constant"]
    _give_names(ops, constants, list(inputs.values()), set(traced.tensors))
    return Captured(
        name=type(model).__name__,
        call=call,
        inputs=inputs,
        parameters=parameters,
        constants=constants,
        ops=ops,
        results=results,
        loss=loss,
        assemble=traced.assemble,
        new_buffers=new_buffers,
        outputs=outputs,
        attributes_read=list(traced.python.read),
        warnings=traced.python.warnings + builder.warnings,
    )


def _needed(ops: list[Op], outputs: list[Value]) -> list[Op]:
    needed = {value.op for value in outputs}
    for op in reversed(ops):
        if op in needed:
            needed.update(value.op for value in op.inputs)
    return [op for op in ops if op in needed]


def _give_names(
    ops: list[Op], constants: list[Value], inputs: list[Value], taken: set[str]
) -> None:
    """An operator is named for its module and type. Its results add ":0", ":1" and so on."""
    counts: collections.Counter[str] = collections.Counter()
    for op in ops:
        stem = ".".join(filter(None, [op.module, op.type.rpartition(".")[2]]))
        op.name = f"{stem}#{counts[stem] + 1}" if counts[stem] else stem
        counts[stem] += 1
        for index, value in enumerate(op.outputs):
            value.name = f"{op.name}:{index}"
    for index, value in enumerate(x for x in constants if not x.name):
        value.name = f"table:#{index}"
    for value in inputs:
        value.name = f"input:{value.name}" if value.name in taken else value.name
