"""Captures a module: traces it, translates the trace, and keeps what the outputs depend on."""

import collections
import contextlib
import dataclasses
import inspect
import itertools
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from shardwright._capture.source import source_of
from shardwright._capture.trace import Exported, Outcome, Setting, describe_module, trace
from shardwright._errors import BadInputError, CaptureError

one_at_a_time = threading.RLock()  # Tracing changes the module, and PyTorch's global state.


class Picks(NamedTuple):
    """Where a graph's ends are among the values that its trace returns or changes."""

    results: list[int | None]
    buffers: dict[str, int]


class Graph(NamedTuple):
    results: list[Value | None]
    new_buffers: dict[str, Value]
    outputs: list[Value]
    ops: list[Op]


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
    exported: Exported
    picks: Picks
    source: dict[str, str] | None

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
        } | ({"source": self.source} if self.source else {})


def capture_module(model: nn.Module, call: Call, setting: Setting | None = None) -> Captured:
    """A model that a plan has been applied to needs a `setting`."""
    if setting is None and any(isinstance(p, DTensor) for p in model.parameters()):
        raise BadInputError("the model is already sharded; start from a model that is not")
    setting = setting or Setting(model.forward, {}, in_eval=call.inference)
    try:
        if call.varying:
            with contextlib.suppress(CaptureError):  # It may yet run with plain numbers for sizes.
                return _capture(model, call, call, setting)
        return _capture(model, call, dataclasses.replace(call, varying=frozenset()), setting)
    except NeedsSizes as needed:
        return capture_module(model, call.with_fixed(needed.names), setting)


def _capture(model: nn.Module, call: Call, traced: Call, setting: Setting) -> Captured:
    with one_at_a_time, functions.recording():
        (exported, outcome), interpreter = trace(model, traced, setting), Interpreter(call)
        second = trace(model, traced, setting, second=True) if outcome.effects else None
        try:
            with torch.device("cpu"), torch.autocast("cpu", enabled=False):
                first = later = _Call(Interpreted(exported, call, interpreter), outcome)
                if second:
                    later = _Call(Interpreted(second[0], call, Interpreter(call)), second[1])
                return _assemble(model, call, first, later)
        except Unsupported as error:
            where = describe_module(model, interpreter.builder.module)
            raise CaptureError(f"cannot capture {where}: {error}") from None


def _arguments(
    traced: Exported,
    inputs: Iterable[Value],
    held: Mapping[Value, Tensor],
    interpreter: Interpreter,
) -> list[Tensor]:
    """One for each placeholder of the exported graph."""
    given, arguments = iter(inputs), []
    for spec in traced.sources:
        path = (spec.target or "").removeprefix("model.")
        if spec.kind == InputKind.USER_INPUT:
            arguments.append(Tensor(next(given)))
        elif path in traced.tensors:
            arguments.append(held[traced.tensors[path]])
        else:
            found = traced.constants.get(spec.target or "")
            if not isinstance(found, torch.Tensor):
                raise Unsupported(f"it uses {path!r}, which is no tensor, parameter or buffer")
            arguments.append(interpreter.literal(found))
            arguments[-1].foreign = True
    return arguments


class Interpreted:
    """A trace, with a Value for each of its tensors."""

    def __init__(self, traced: Exported, call: Call, interpreter: Interpreter) -> None:
        self.traced, self.interpreter = traced, interpreter
        placeholders = [node for node in traced.code.graph.nodes if node.op == "placeholder"]
        kinds = (spec.kind == InputKind.USER_INPUT for spec in traced.sources)
        examples = [node.meta["val"] for node in itertools.compress(placeholders, kinds)]
        self.inputs = {
            key: Value(tuple(map(interpreter.calls.number, x.shape)), x.dtype, "input", key)
            for key, x in zip(call.inputs, examples, strict=True)
        }
        held = {value: Tensor(value) for value in traced.tensors.values()}
        self.parameters = [x for x in held if x.role == "parameter"]
        for value in self.parameters:
            held[value].parameter = value.name
        arguments = _arguments(traced, self.inputs.values(), held, interpreter)
        self.returned = list(interpreter.read(interpreter.run(traced.code, arguments)))
        interpreter.builder.module = ""
        self.changed = {old.name: tensor.value for old, tensor in held.items() if tensor.changes}
        self.values: list[Value] = [*self.returned, *self.changed.values()]
        used = {id(x) for node, x in zip(placeholders, arguments, strict=True) if node.users}
        self.read = {value for value, tensor in held.items() if id(tensor) in used}

    def graph(self, picks: Picks) -> Graph:
        builder = self.interpreter.builder
        results = [None if i is None else builder.operand(self.values[i]) for i in picks.results]
        buffers = {name: builder.stop_gradient(self.values[i]) for name, i in picks.buffers.items()}
        computed = [x for x in buffers.values() if x.role != "constant"]
        outputs = list(dict.fromkeys([x for x in results if x] + computed))
        return Graph(results, buffers, outputs, _needed(builder.ops, outputs))


class _Call:
    """One traced call. Its tensors are known by their places among the interpreted values."""

    def __init__(self, interpreted: Interpreted, outcome: Outcome) -> None:
        self.interpreted, self.outcome = interpreted, outcome
        count, returned = len(outcome.keys), len(interpreted.returned)
        self.assigned = {
            interpreted.traced.tensors[name]: i for i, name in enumerate(outcome.assigned, count)
        }
        self.changed = {name: i for i, name in enumerate(interpreted.changed, returned)}
        self.kept = range(count + len(self.assigned), returned)  # By its effects.
        values, digests = interpreted.values, interpreted.interpreter.fingerprints.of
        computed = digests([*values[: self.kept.start], *values[returned:]])
        kept = values[self.kept.start : returned]
        self.effects = effects.Call(outcome.effects, kept, computed, digests, outcome.reads)


def _is_reparametrized(module: nn.Module) -> bool:
    """As by weight_norm or pruning, whose hook sets a weight that only forward has a use for."""
    return any(
        is_library(type(hook).__module__) and not inspect.isfunction(hook)
        for hook in module._forward_pre_hooks.values()
    )


def _new_buffers(model: nn.Module, first: _Call) -> tuple[dict[str, int], dict[str, int]]:
    """By name: the new values of buffers, and of plain attributes that forward only sets."""
    registered, interpreted = {name for name, _ in model.named_buffers()}, first.interpreted
    buffers, notes = dict(first.changed), {}
    for old, index in first.assigned.items():
        new = interpreted.values[index]
        if old.name in registered or old in interpreted.read:
            if new.shape != old.shape:
                raise Unsupported(
                    f"it replaces {old.name!r}, of shape {list(old.shape)}, with a tensor of shape "
                    f"{list(new.shape)}; give it its final shape beforehand"
                )
            buffers[old.name] = index
        elif not _is_reparametrized(model.get_submodule(old.name.rpartition(".")[0])):
            notes[old.name] = index
    for name, held in state.held_tensors(model).items():
        x, is_read = held.get(), interpreted.traced.tensors[name] in interpreted.read
        if is_read and not held.is_parameter and (x.requires_grad or isinstance(x, DTensor)):
            raise Unsupported(
                f"it reads {name!r}, which is computed from parameters; compute that in forward, "
                "or detach it and make it whole"
            )
    return buffers, notes


def _assemble(model: nn.Module, call: Call, first: _Call, later: _Call) -> Captured:
    """`later` is the call after that."""
    interpreted, outcome = first.interpreted, first.outcome
    builder, values = interpreted.interpreter.builder, interpreted.values
    if unused := call.rules.keys() - interpreted.interpreter.calls.foreign_types:
        raise BadInputError(f"there is a rule for {min(unused)}, which the model does not call")
    keyed = list(zip(outcome.keys, values, strict=False))
    loss = next((x for key, x in keyed if is_loss(key, x)), None)
    lean = loss is not None and not (call.keep_outputs or builder.inference)
    given = [None if lean and x.numel() > 1 else i for i, (_, x) in enumerate(keyed)]
    if all(i is None for i in given):
        raise Unsupported("it returns no tensor")

    changed, notes = _new_buffers(model, first)
    repeated, once = effects.settle(first.effects, later.effects)
    for effect in repeated:
        start = len(given)
        given += [first.kept[i] for i in effect.tensors]
        effect.tensors = range(start, len(given))
    for name, index in notes.items():
        path, _, key = name.rpartition(".")
        repeated.append(Effect.note(vars(model.get_submodule(path)), key, len(given)))
        given.append(index)
    ends = [None if i is None else values[i] for i in (*given, *changed.values())]
    fingerprint = interpreted.interpreter.fingerprints.of(ends)
    if any(x and x.dtype.is_complex for x in ends):
        raise Unsupported("it keeps a complex tensor after the call; keep its torch.view_as_real")

    picks = Picks(given, changed)
    results, new_buffers, outputs, ops = interpreted.graph(picks)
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
        returned=[x for x in results[: len(keyed)] if x],
        loss=loss,
        assemble=outcome.assemble,
        new_buffers=new_buffers,
        outputs=outputs,
        reads=outcome.reads,
        effects=repeated,
        first_effects=once,
        fingerprint=fingerprint,
        warnings=builder.warnings,
        exported=interpreted.traced,
        picks=picks,
        source=source_of(model),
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
