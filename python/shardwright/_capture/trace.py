"""Runs torch.export on stand-ins for a module's tensors, which have shapes but no memory."""

import contextlib
import io
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from shardwright._capture import huggingface, outputs, state
from shardwright._capture.arguments import Call, Signature, rebuild
from shardwright._capture.ir import Unsupported, Value
from shardwright._capture.python_state import PythonState, watching
from shardwright._capture.substitutions import replace_synchronized_norms, substituted
from shardwright._errors import CaptureError

_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent.parent) + "/")


@dataclass
class Trace:
    program: torch.export.ExportedProgram
    tensors: dict[str, Value]  # The model's, by each of their names.
    python: PythonState
    keys: list[str]  # That each output is under in the module's result.
    assemble: outputs.Assemble
    assigned: list[str]  # The buffers that forward replaces. Their values follow the outputs.


class _Caller(nn.Module):
    """Takes and returns only tensors, whatever the model does."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any], call: Call) -> None:
        super().__init__()
        self.model, self.python = model, PythonState()
        self.run = lambda tensors: _call_with(forward, call, tensors)
        self.report: Callable[[list[str], outputs.Assemble, list[str]], None]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found: list[tuple[str, torch.Tensor]] = []
        before = [(held, held.get()) for held in state.held_tensors(self.model).values()]
        with watching(self.model, self.python), substituted(self.python):
            assemble = outputs.take_apart(self.run(tensors), found)
        assigned = {}
        for held, old in before:
            for holder, key in held.places:
                new, holder[key] = holder.get(key), old
                if isinstance(new, torch.Tensor) and new is not old and not held.is_parameter:
                    assigned[held.name] = new
        self.report([key for key, _ in found], assemble, list(assigned))
        return (*(tensor for _, tensor in found), *assigned.values())


def _call_with(forward: Callable[..., Any], call: Call, tensors: Any) -> Any:
    named = rebuild({"dict": call.arguments}, dict(zip(call.inputs, tensors, strict=True)))
    args, kwargs = Signature(forward).split(named)
    return forward(*args, **kwargs)


def _attributes_to_buffers(model: nn.Module) -> None:
    """torch.export would want the values of a tensor that is a plain attribute."""
    for module in model.modules():
        for key in [key for key, each in vars(module).items() if isinstance(each, torch.Tensor)]:
            module._buffers[key] = vars(module).pop(key)


def trace(
    model: nn.Module,
    forward: Callable[..., Any],
    call: Call,
    dtypes: Mapping[str, torch.dtype],
) -> Trace:
    """`dtypes` gives the types that parameters are computed with, where they are stored in others.

    The stand-ins pose as CPU tensors, so that the graph is the same wherever the model lies, and
    the constants that it makes keep their values.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    tensors: dict[str, Value] = {}
    reported: list[Any] = []

    def stand_in(held: state.Held) -> torch.Tensor:
        real = held.get()
        if nn.parameter.is_lazy(real):
            raise CaptureError(f"{held.name!r} has no shape yet; run the lazy module once first")
        if real.requires_grad and real.is_leaf and not held.is_parameter:
            raise CaptureError(f"{held.name!r} needs a gradient; make it an nn.Parameter")
        dtype = dtypes.get(held.name) or state.compute_dtype(held, call.dtype)
        trained = held.is_parameter and real.requires_grad
        role: Any = "parameter" if held.is_parameter else "constant"
        value = Value(tuple(real.shape), dtype, role, held.name, trained=trained)
        value.from_buffers = not held.is_parameter
        tensors.update(dict.fromkeys(held.aliases, value))
        with mode:
            fake = torch.empty(value.shape, dtype=dtype, device="cpu")
            return nn.Parameter(fake, trained) if held.is_parameter else fake

    with mode:
        inputs = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in call.inputs.values()]
    caller = _Caller(model, forward, call)
    caller.report = lambda *found: reported.extend(found)
    with (
        state.replaced(model, stand_in),
        huggingface.plainly_configured(model),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        contextlib.redirect_stderr(io.StringIO()),  # It prints the graph so far when it fails.
    ):
        _attributes_to_buffers(model)
        huggingface.replace_experts(model)
        replace_synchronized_norms(model)
        if call.inference:
            type(model).train(model, False)
        try:
            program = torch.export.export(caller, tuple(inputs), strict=False)
        except Exception as error:
            raise _explain(model, error) from error
    return Trace(program, tensors, caller.python, *reported[-3:])


def describe_module(model: nn.Module, path: str) -> str:
    with contextlib.suppress(AttributeError):
        if path:
            return f"the module {path!r} ({type(model.get_submodule(path)).__name__})"
    return f"the module {path or type(model).__name__!r}"


def _explain(model: nn.Module, error: Exception) -> CaptureError:
    paths = {id(module): path for path, module in model.named_modules()}
    path, place = "", ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        path = paths.get(id(frame.f_locals.get("self")), path)
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARY_FOLDERS) and not file.startswith("<"):
            place = f" at {file}:{line}"
    kind, text = type(error).__name__, str(error).strip().partition("\n")[0]
    if isinstance(error, Unsupported):
        advice = text
    elif "DataDependent" in kind or "DynamicOutputShape" in kind:
        advice = (
            "it branches, loops or sizes a tensor on the values of another; use torch.where or "
            "masks of fixed size, or decide outside the module"
        )
    elif "fake impl" in str(error) or "UnsupportedOperator" in kind:
        advice = f"{text} Give the operator its shapes with torch.library.register_fake"
    elif "numpy" in text or "data pointer" in text:
        advice = (
            "it reads a tensor's memory outside PyTorch; wrap that code in "
            "torch.library.custom_op, with register_fake"
        )
    else:
        advice = (
            f"{kind}: {text}\nCheck that it runs on these inputs at the global batch (a batch size "
            "must not be written into it, and batch_dim says where the batch is), and that "
            "torch.export.export can trace it"
        )
    return CaptureError(f"cannot capture {describe_module(model, path)}{place}: {advice}")
