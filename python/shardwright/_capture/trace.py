"""Runs torch.export on fake tensors for a module's tensors, which have shapes but no memory."""

import contextlib
import dataclasses
import functools
import io
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.graph_signature import InputSpec
from torch.utils._traceback import CapturedTraceback

from shardwright._capture import effects, functions, huggingface, outputs, peft, state, trl
from shardwright._capture.arguments import Call, Signature, rebuild
from shardwright._capture.host_reads import HostReads, NeedsSizes
from shardwright._capture.ir import Unsupported, Value
from shardwright._capture.objects import Reads
from shardwright._capture.replacements.attention import drop_unused, with_bands_kept
from shardwright._capture.sizes import Symbols
from shardwright._capture.substitutions import replace_synchronized_norms, substituted
from shardwright._capture.watching import Watcher
from shardwright._errors import CaptureError

_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent.parent) + "/")
GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


@dataclass(frozen=True)
class Setting:
    """How a module is traced."""

    forward: Callable[..., Any]
    # The types that parameters are computed with, where they are stored in others.
    dtypes: Mapping[str, torch.dtype]
    in_eval: bool  # Whatever mode it is in.
    gradients: bool = True  # What torch.is_grad_enabled() tells it.


@dataclass
class Outcome:
    """What the traced call did. The program returns the tensors of the module's result, then the
    values of the `assigned`, then those of the `effects`."""

    keys: list[str]  # That each tensor is under in the module's result.
    assemble: outputs.Assemble
    assigned: list[str]  # The buffers that forward replaces.
    effects: list[effects.Effect]
    reads: Reads


@dataclass(frozen=True)
class Exported:
    """All that translating a trace takes. It holds no part of the model."""

    code: fx.GraphModule
    sources: list[InputSpec]  # Of its placeholders.
    constants: Mapping[str, Any]
    tensors: dict[str, Value]  # The model's, by each of their names.
    symbols: Symbols
    functions: list[Any]  # The calls of autograd.Functions that it has recorded.


class _Caller(nn.Module):
    """Takes and returns only tensors, whatever the model does."""

    def __init__(self, model: nn.Module, run: Callable[[Any], tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.run(tensors)


def _take_back(held: state.Held, old: torch.Tensor) -> torch.Tensor | None:
    """Puts `old` in its places again, and returns what forward had put there instead."""
    found = None
    for holder, key in held.places:
        new, holder[key] = holder.get(key), old
        if new is not old and (held.is_parameter or not isinstance(new, torch.Tensor)):
            raise Unsupported(f"it replaces or removes {held.name!r}; do that outside forward")
        found = found if new is old else new
    return found


def _call_once(
    model: nn.Module,
    run: Callable[[], Any],
    tensors: Sequence[state.Held],
    undo: ExitStack,
    host_reads: HostReads,
) -> tuple[Outcome, list[torch.Tensor]]:
    """What it changes in Python's objects lasts until `undo` is closed."""
    before = [(held, held.get()) for held in tensors]
    watcher, found = Watcher(), list[tuple[str, torch.Tensor]]()
    undo.callback(watcher.restore)
    with substituted(host_reads):
        result = watcher.run([model, run], run)
    assemble = outputs.take_apart(result, found)
    taken = {held.name: _take_back(held, old) for held, old in before}
    assigned = {name: x for name, x in taken.items() if x is not None}
    kept: list[torch.Tensor] = []
    paths = {id(vars(module)): path for path, module in model.named_modules()}
    made = effects.find(watcher.snapshots, kept, paths)
    keys = [key for key, _ in found]
    outcome = Outcome(keys, assemble, list(assigned), made, watcher.reads)
    return outcome, [*(x for _, x in found), *assigned.values(), *kept]


def _call_before(
    model: nn.Module,
    run: Callable[[], Any],
    tensors: Sequence[state.Held],
    undo: ExitStack,
    host_reads: HostReads,
) -> list[torch.Tensor]:
    """A call that changes Python's objects but no buffer. Returns the tensors that it leaves."""
    buffers = [(x, x.get()) for x in tensors if not x.is_parameter]
    for held, old in buffers:
        held.set(old.clone())
    outcome, found = _call_once(model, run, tensors, undo, host_reads)
    for held, old in buffers:
        held.set(old)
    return found[len(outcome.keys) + len(outcome.assigned) :]


def _refuse_hooks(model: nn.Module) -> None:
    """Of those that a graph cannot hold. The model's own run outside it."""
    for path, module in model.named_modules():
        if path and (module._backward_hooks or module._backward_pre_hooks):
            raise CaptureError(
                f"cannot capture {describe_module(model, path)}: it has a backward hook, and no "
                "rank has its gradients whole; hook the parameters, or use an autograd.Function"
            )
    if any(GLOBAL_HOOKS):
        raise CaptureError(
            "cannot capture a model while hooks are registered for all modules; remove them, and "
            "register hooks on the modules that need them"
        )


def _bound(forward: Callable[..., Any], call: Call, tensors: Any) -> Callable[[], Any]:
    named = rebuild({"dict": call.arguments}, dict(zip(call.inputs, tensors, strict=True)))
    args, kwargs = Signature(forward).split(named)
    return functools.partial(forward, *args, **kwargs)


def _attributes_to_buffers(model: nn.Module) -> None:
    """torch.export would want the values of a tensor that is a plain attribute."""
    for module in model.modules():
        for key in [key for key, each in vars(module).items() if isinstance(each, torch.Tensor)]:
            module._buffers[key] = vars(module).pop(key)


@functools.cache
def _start_autograd() -> None:
    """Where CUDA has no device, fake tensors leave a pretended one behind. Autograd would start a
    thread for it, after which no forked process, such as verify's, can run a backward pass."""
    if not torch.accelerator.is_available():
        with torch.inference_mode(False), torch.enable_grad():
            torch.zeros((), device="cpu", requires_grad=True).backward()


def _no_frames(_: CapturedTraceback) -> traceback.StackSummary:
    return traceback.StackSummary()


def _dynamic_shapes(call: Call) -> Any:
    dims = [
        {
            d: torch.export.Dim.AUTO
            for d, n in enumerate(x.shape)
            if n > 1 and (name, d) in call.varying
        }
        for name, x in call.inputs.items()
    ]
    return (tuple(dims),) if any(dims) else None


def trace(
    model: nn.Module, call: Call, setting: Setting, second: bool = False
) -> tuple[Exported, Outcome]:
    """Of the model's next call, or of the `second` from now.

    The fake tensors pose as CPU tensors, so that the graph is the same wherever the model lies, and
    the constants that it makes keep their values.
    """
    _start_autograd()
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    tensors: dict[str, Value] = {}
    outcomes: list[Outcome] = []
    symbols = Symbols()
    attributes = {name: vars(x.get()) for name, x in state.held_tensors(model).items()}
    _refuse_hooks(model)
    call = dataclasses.replace(call, arguments=huggingface.declining_cache(model, call.arguments))

    def run(inputs: Any) -> tuple[torch.Tensor, ...]:
        named = dict(zip(call.inputs, inputs, strict=True))
        symbols.bind(named, [x.batch_dim for x in call.inputs.values()])
        reads = HostReads({name: named[name] for name in call.sizes}, symbols)
        with ExitStack() as undo:
            held, left = list(state.held_tensors(model).values()), []
            for each in held:
                vars(each.get()).update(attributes.get(each.name, {}) | vars(each.get()))
            if second:
                before = _bound(setting.forward, call, [x.clone() for x in inputs])
                left = [(x, x._version) for x in _call_before(model, before, held, undo, reads)]
            own = _bound(setting.forward, call, inputs)
            outcome, found = _call_once(model, own, held, undo, reads)
        if any(x._version != version for x, version in left):
            raise Unsupported("it changes a tensor that an earlier call made; use register_buffer")
        outcomes.append(outcome)
        return tuple(found)

    def make_fake(held: state.Held) -> torch.Tensor:
        real = held.get()
        if nn.parameter.is_lazy(real):
            raise CaptureError(f"{held.name!r} has no shape yet; run the lazy module once first")
        if real.requires_grad and real.is_leaf and not held.is_parameter:
            raise CaptureError(f"{held.name!r} needs a gradient; make it an nn.Parameter")
        dtype = setting.dtypes.get(held.name) or state.compute_dtype(held, call.dtype)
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
    with (
        state.replaced(model, make_fake),
        huggingface.plainly_configured(model, call.inputs),
        huggingface.with_usual_masks(),
        with_bands_kept(),
        huggingface.with_fused_operators(model),
        trl.with_plain_head(),
        torch.inference_mode(False),
        torch.set_grad_enabled(setting.gradients),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        # Recording where each node comes from is a sixth of the work.
        mock.patch.object(CapturedTraceback, "summary", _no_frames),
        contextlib.redirect_stderr(io.StringIO()),  # It prints the graph so far when it fails.
    ):
        _attributes_to_buffers(model)
        replace_synchronized_norms(model)
        peft.replace_parametrizations(model)
        if setting.in_eval:
            type(model).train(model, False)
        try:
            program = torch.export.export(
                _Caller(model, run),
                tuple(inputs),
                dynamic_shapes=_dynamic_shapes(call),
                strict=False,
            )
        except NeedsSizes:
            raise
        except Exception as error:
            raise _explain(model, error) from error
    drop_unused(program.graph_module)
    parts = program.graph_module, program.graph_signature.input_specs, program.constants
    return Exported(*parts, tensors, symbols, functions.recorded()), outcomes[-1]


def describe_module(model: nn.Module, path: str) -> str:
    with contextlib.suppress(AttributeError):
        if path:
            return f"the module {path!r} ({type(model.get_submodule(path)).__name__})"
    return f"the module {path or type(model).__name__!r}"


def _explain(model: nn.Module, error: Exception) -> CaptureError:
    paths = {id(module): path for path, module in model.named_modules()}
    path, place, branches = "", "", False
    for frame, line in traceback.walk_tb(error.__traceback__):
        path = paths.get(id(frame.f_locals.get("self")), path)
        file = frame.f_code.co_filename
        branches |= "_higher_order_ops" in file  # Such as torch.cond.
        if not file.startswith(_LIBRARY_FOLDERS) and not file.startswith("<"):
            place = f" at {file}:{line}"
    kind, text = type(error).__name__, str(error).strip().partition("\n")[0]
    if isinstance(error, Unsupported):
        advice = text
    elif "DataDependent" in kind or "DynamicOutputShape" in kind or branches:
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
