"""Equivalents for the calls and modules that torch.export cannot follow, or follows wrongly."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode

from shardwright._capture.host_reads import UNKNOWN, HostReads
from shardwright._capture.ir import Unsupported
from shardwright._capture.watching import DRAWS, unwatched
from shardwright._runtime.kernels.lookup import checked_places

_MOST_BINS = 4096


def _count(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """bincount with exactly `minlength` bins. A larger value is an error when it runs."""
    if not 0 < minlength <= _MOST_BINS:
        return torch.bincount(input, weights, minlength)
    dtype = torch.int64 if weights is None else torch.promote_types(weights.dtype, torch.float32)
    hits = torch.embedding(torch.eye(minlength, dtype=dtype), input.long())
    return (hits if weights is None else hits * weights[:, None]).sum(0)


def _histogram(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """histc as a sum, which can be split."""
    if not (min < max and bins <= _MOST_BINS):
        return torch.histc(input, bins, min, max)
    x = input.detach().flatten()
    places = ((x - min) * bins / (max - min)).clamp(0, bins - 1)
    return _count(places, ((x >= min) & (x <= max)).float(), bins).to(input.dtype)


@contextlib.contextmanager
def _keeping_gradients(arguments: list[Any]) -> Iterator[None]:
    """A call such as x.to(x.dtype) returns x itself, and the tracer then takes x for that call's
    result. Under no_grad, that would cut off the gradient of every later use of x."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    mode = proxy_tensor.get_proxy_mode() if tensors else None
    known: Any = mode.tracer.tensor_tracker if mode else {}
    before = [(x, x._version, known[x]) for x in tensors if x in known]
    yield
    for x, version, traced in before:
        if x._version == version:
            known[x] = traced


class _Substitutions(TorchFunctionMode):
    def __init__(self, host_reads: HostReads) -> None:
        super().__init__()
        self._host_reads = host_reads
        self._drawn: Tensor | None = None
        self._conditions: list[Tensor] = []

    def note_check(self, error: type, condition: Tensor, message: Any = None) -> None:
        """Like any assertion on values it is dropped, unless a masked_scatter follows. That would
        take too many values in silence, and give images to the wrong samples."""
        self._conditions.append(condition)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unwatched():
            if torch.is_grad_enabled() or func in (Tensor.detach_, torch.detach_):
                return self._call(func, args, dict(kwargs or {}))
            with _keeping_gradients([*args, *(kwargs or {}).values()]):
                return self._call(func, args, dict(kwargs or {}))

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(func, "__self__", None) is Tensor.data:
            alias = args[0].detach()
            return alias if func.__name__ == "__get__" else alias.copy_(args[1].detach())
        if getattr(func, "__self__", None) is Tensor.grad and isinstance(args[0], nn.Parameter):
            raise Unsupported("it uses a parameter's .grad; do that outside forward")
        if func in (torch.bincount, Tensor.bincount):
            return _count(*args, **kwargs)
        if func in (torch.histc, Tensor.histc):
            return _histogram(*args, **kwargs)
        if func in (torch.masked_scatter, Tensor.masked_scatter, Tensor.masked_scatter_):
            while self._conditions and len(args) > 1:
                args = (args[0], checked_places(args[1], self._conditions.pop().all()), *args[2:])
        # LayerDrop that is switched off: `if torch.rand([]) < 0.0`.
        compared = func in (Tensor.lt, Tensor.__lt__) and args[0] is self._drawn
        if compared and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        if func in (Tensor.register_hook, Tensor.retain_grad):
            raise Unsupported(
                f"it calls {func.__name__}() on a tensor, whose gradient no rank has whole; change "
                "a gradient with a torch.autograd.Function, or return the tensor"
            )
        # Every device stands for the rank's own.
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to and isinstance(args[1:2] and args[1], str | torch.device):
            args = (args[0], "cpu", *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        if (result := self._host_reads.answer(func, args, kwargs)) is UNKNOWN:
            result = func(*args, **kwargs)
        self._drawn = result if func is torch.rand and result.dim() == 0 else None
        return result


class _Uniform:
    """What random.uniform gives. It serves only LayerDrop that is switched off."""

    def __init__(self, a: float, b: float) -> None:
        self._least = min(a, b)

    def _refuse(self, *_: Any) -> Any:
        raise Unsupported(DRAWS.format("Python"))

    def __lt__(self, bound: Any) -> Any:
        return False if isinstance(bound, int | float) and bound <= self._least else self._refuse()

    __gt__ = __le__ = __ge__ = __eq__ = __bool__ = __float__ = __int__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __hash__ = _refuse


def _enter_inference_mode(mode: Any) -> None:
    mode.no_grad = torch.set_grad_enabled(torch.is_grad_enabled() and not mode.mode)


@contextlib.contextmanager
def substituted(host_reads: HostReads) -> Iterator[None]:
    symbolic_list = FakeTensor.tolist

    def as_list(x: FakeTensor) -> Any:
        with unwatched():
            found = host_reads.answer(Tensor.tolist, (x,), {})
            return symbolic_list(x) if found is UNKNOWN else found

    with (
        mock.patch.object(FakeTensor, "tolist", as_list),  # No mode sees that call.
        _Substitutions(host_reads) as mode,
        mock.patch("random.uniform", _Uniform),
        mock.patch("torch._check_tensor_all_with", mode.note_check),
        # A graph records no_grad, and not this.
        mock.patch.multiple(
            torch.inference_mode,
            __enter__=_enter_inference_mode,
            __exit__=lambda mode, *error: mode.no_grad.__exit__(*error),
        ),
        # It would look at the mask's values. Without the hint, the mask itself is used.
        mock.patch(
            "torch.nn.modules.transformer._detect_is_causal_mask",
            lambda mask, is_causal=None, size=None: is_causal is True,
        ),
    ):
        yield


def replace_synchronized_norms(model: nn.Module) -> None:
    """Every batch norm is synchronized under a plan. For use inside state.replaced()."""
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            plain = nn.modules.batchnorm._BatchNorm.forward
            vars(module)["forward"] = functools.partial(plain, module)
