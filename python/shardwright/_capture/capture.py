"""Captures a module: traces it, translates the trace, and keeps what the outputs depend on."""

import collections
import inspect
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.export.graph_signature import InputKind

from shardwright._capture import effects, functions, state
from shardwright._capture.arguments import Call
from shardwright._capture.effects import Effect
from shardwright._capture.host_reads import NeedsSizes
from shardwright._capture.interpreter import Interpreter, Tensor
from shardwright._capture.ir import Op, Unsupported, Value, declared_dtype, dtype_name
from shardwright._capture.objects import Reads, is_library
from shardwright._capture.outputs import Assemble, is_loss
from shardwright._capture.trace import Setting, Trace, describe_module, trace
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
    # The tensors of the module's result, with None for those left out; then those of the effects.
    results: list[Value | None]
    returned: list[Value]  # Those of them that are in the module's result.
    loss: Value | None  # The result of that name.
    assemble: Assemble
    new_buffers: dict[str, Value]
    outputs: list[Value]  # The results and new buffers that the plan has to compute.
    reads: Reads
    effects: list[Effect]  # Of every call.
    first_effects: list[Effect]  # Of a call in just the state that was read.
    fingerprint: str  # Of all that it computes.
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
            dtype = dtype_name(declared_dtype(value.dtype), f"the tensor {value.name!r}")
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
            "parameters": [
                tensor(x) | {"trainable": x.trained, "frozen": not x.trained}
                for x in self.parameters
            ],
            "constants": [tensor(x) for x in self.constants],
            "results": [tensor(x) for own in self.ops if own.foreign for x in own.outputs],
            "ops": [op(own) for own in self.ops],
            "outputs": [x.name for x in self.outputs],
            "plain_parameters": True,
            "outputs_like_inputs": True,
            "capture": self.call.to_dict(),
            "warnings": self.warnings,
        }


def capture_module(model: nn.Module, call: Call, setting: Setting | None = None) -> Captured:
    """A model that a plan has been applied to needs a `setting`."""
    if setting is None and any(isinstance(p, DTensor) for p in model.parameters()):
        raise BadInputError("the model is already sharded; start from a model that is not")
    setting = setting or Setting(model.forward, {}, in_eval=call.inference)
    try:
        return _capture(model, call, setting)
    except NeedsSizes as needed:
        return capture_module(model, call.with_fixed(needed.names), setting)


def _capture(model: nn.Module, call: Call, setting: Setting) -> Captured:
    with _one_at_a_time, functions.recording():
        traced, interpreter = trace(model, call, setting), Interpreter(call)
        second = trace(model, call, setting, second=True) if traced.outcome.effects else None
        try:
            with torch.device("cpu"), torch.autocast("cpu", enabled=False):
                interpreted = _Interpreted(traced, call, interpreter)
                later = (
                    interpreted if second is None else _Interpreted(second, call, Interpreter(call))
                )
                return _assemble(model, call, interpreted, later)
        except Unsupported as error:
            where = describe_module(model, interpreter.builder.module)
            raise CaptureError(f"cannot capture {where}: {error}") from None


def _arguments(
    traced: Trace, inputs: Iterable[Value], held: Mapping[Value, Tensor], interpreter: Interpreter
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
            arguments.append(interpreter.literal(found))
            arguments[-1].foreign = True
    return arguments


class _Interpreted:
    """A trace, with a Value for each of its tensors."""

    def __init__(self, traced: Trace, call: Call, interpreter: Interpreter) -> None:
        self.traced, self.interpreter = traced, interpreter
        outcome, program = traced.outcome, traced.program
        self.inputs = {key: Value(x.shape, x.dtype, "input", key) for key, x in call.inputs.items()}
        held = {value: Tensor(value) for value in traced.tensors.values()}
        self.parameters = [x for x in held if x.role == "parameter"]
        for value in self.parameters:
            held[value].parameter = value.name
        arguments = _arguments(traced, self.inputs.values(), held, interpreter)
        values = iter(interpreter.read(interpreter.run(program.graph_module, arguments)))
        interpreter.builder.module = ""
        self.keyed = [(key, next(values)) for key in outcome.keys]
        self.assigned = {traced.tensors[name]: next(values) for name in outcome.assigned}
        self.changed = {old.name: tensor.value for old, tensor in held.items() if tensor.changes}
        placeholders = zip(program.graph.nodes, arguments, strict=False)
        used = {id(tensor) for node, tensor in placeholders if node.users}
        self.read = {value for value, tensor in held.items() if id(tensor) in used}
        computed = [*(x for _, x in self.keyed), *self.assigned.values(), *self.changed.values()]
        digests = interpreter.fingerprints.of
        self.call = effects.Call(
            outcome.effects, list(values), digests(computed), digests, outcome.reads
        )


def _is_reparametrized(module: nn.Module) -> bool:
    """As by weight_norm or pruning, whose hook sets a weight that only forward has a use for."""
    return any(
        is_library(type(hook).__module__) and not inspect.isfunction(hook)
        for hook in module._forward_pre_hooks.values()
    )


def _new_buffers(
    model: nn.Module, interpreted: _Interpreted
) -> tuple[dict[str, Value], dict[str, Value]]:
    """By name: the new values of buffers, and of plain attributes that forward only sets."""
    registered = {name for name, _ in model.named_buffers()}
    buffers, notes = dict(interpreted.changed), {}
    for old, new in interpreted.assigned.items():
        if old.name in registered or old in interpreted.read:
            if new.shape != old.shape:
                raise Unsupported(
                    f"it replaces {old.name!r}, of shape {list(old.shape)}, with a tensor of shape "
                    f"{list(new.shape)}; give it its final shape beforehand"
                )
            buffers[old.name] = new
        elif not _is_reparametrized(model.get_submodule(old.name.rpartition(".")[0])):
            notes[old.name] = new
    for name, held in state.held_tensors(model).items():
        x, is_read = held.get(), interpreted.traced.tensors[name] in interpreted.read
        if is_read and not held.is_parameter and (x.requires_grad or isinstance(x, DTensor)):
            raise Unsupported(
                f"it reads {name!r}, which is computed from parameters; compute that in forward, "
                "or detach it and make it whole"
            )
    return buffers, notes


def _assemble(
    model: nn.Module, call: Call, interpreted: _Interpreted, later: _Interpreted
) -> Captured:
    """`later` is the call after that."""
    builder, outcome = interpreted.interpreter.builder, interpreted.traced.outcome
    if unused := call.rules.keys() - interpreted.interpreter.calls.foreign_types:
        raise BadInputError(f"there is a rule for {min(unused)}, which the model does not call")
    loss = next((x for key, x in interpreted.keyed if is_loss(key, x)), None)
    lean = loss is not None and not (call.keep_outputs or builder.inference)
    given = [None if lean and x.numel() > 1 else x for _, x in interpreted.keyed]
    if not any(given):
        raise Unsupported("it returns no tensor")

    changed, notes = _new_buffers(model, interpreted)
    repeated, once = effects.settle(interpreted.call, later.call)
    for effect in repeated:
        first = len(given)
        given += [interpreted.call.values[i] for i in effect.tensors]
        effect.tensors = range(first, len(given))
    for name, value in notes.items():
        path, _, key = name.rpartition(".")
        repeated.append(Effect.note(vars(model.get_submodule(path)), key, len(given)))
        given.append(value)
    fingerprint = interpreted.interpreter.fingerprints.of([*given, *changed.values()])
    if any(x and x.dtype.is_complex for x in (*given, *changed.values())):
        raise Unsupported("it keeps a complex tensor after the call; keep its torch.view_as_real")

    results = [x and builder.operand(x) for x in given]
    new_buffers = {name: builder.stop_gradient(x) for name, x in changed.items()}
    computed = [x for x in new_buffers.values() if x.role != "constant"]
    outputs = list(dict.fromkeys([x for x in results if x] + computed))
    ops = _needed(builder.ops, outputs)
    operands = dict.fromkeys([x for op in ops for x in op.inputs] + outputs)
    constants = [x for x in operands if x.role == "constant"]
    _give_names(ops, constants, list(interpreted.inputs.values()), set(interpreted.traced.tensors))
    return Captured(
        name=type(model).__name__,
        call=call,
        inputs=interpreted.inputs,
        parameters=interpreted.parameters,
        constants=constants,
        ops=ops,
        results=results,
        returned=[x for x in results[: len(interpreted.keyed)] if x],
        loss=loss,
        assemble=outcome.assemble,
        new_buffers=new_buffers,
        outputs=outputs,
        reads=outcome.reads,
        effects=repeated,
        first_effects=once,
        fingerprint=fingerprint,
        warnings=builder.warnings,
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
