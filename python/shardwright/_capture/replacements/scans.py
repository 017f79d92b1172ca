"""The scans and the causal convolution, which many models' files define under the same names."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from shardwright._capture.ir import Unsupported
from shardwright._capture.replacements import equivalence
from shardwright._capture.replacements.equivalence import Function, Trial, Trials
from shardwright._runtime.kernels.scans import Scan, scan

# ruff: noqa: N803


def _causal_conv(
    dtype: torch.dtype,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **ignored: Any,
) -> Tensor:
    names = {None: "identity", "swish": "silu"}
    spec = Scan("causal_conv", dtype, names.get(activation) or str(activation), dilation)
    tensors = [hidden_states.mT, weight.unsqueeze(1), *([] if bias is None else [bias])]
    return scan(tensors, 0, *spec).mT.contiguous()


def _selective_scan(
    dtype: torch.dtype,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    **ignored: Any,
) -> Tensor:
    vectors = [A.new_zeros(len(A)) if x is None else x for x in (D, delta_bias)]
    tensors = [hidden_states.mT, dt.mT, A, B.mT, C.mT, *vectors, *([] if z is None else [z.mT])]
    return scan(tensors, 0, *Scan("selective_scan", dtype)).mT.contiguous()


def _chunked_scan(
    dtype: torch.dtype,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **ignored: Any,
) -> Tensor:
    vectors = [A.new_zeros(len(A)) if x is None else x for x in (D, dt_bias)]
    spec = Scan("chunked_scan", dtype, shortest=dt_limit[0], longest=dt_limit[1])
    return scan([hidden_states, dt, A, B, C, *vectors], chunk_size, *spec)


def _delta_rule(
    dtype: torch.dtype,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    use_qk_l2norm_in_kernel: bool = False,
    **ignored: Any,
) -> tuple[Tensor, None]:
    spec = Scan("gated_delta_rule", dtype, normalized=use_qk_l2norm_in_kernel)
    return scan([query, key, value, g, beta], chunk_size, *spec), None


class _Form(NamedTuple):
    function: Function  # It takes the result's type, and then what the original takes.
    # A letter for each dimension of each tensor, in order: batch, time, channels, groups, heads,
    # the state's two sides, and a filter's taps.
    shapes: str


_FORMS = {
    "causal_conv1d_fn": _Form(_causal_conv, "bct ck c"),
    "mamba_selective_scan": _Form(_selective_scan, "bct bct cn bnt bnt c bct c"),
    "mamba2_chunk_scan": _Form(_chunked_scan, "bthp bth h btgn btgn h h"),
    "torch_chunk_gated_delta_rule": _Form(_delta_rule, "btgn btgn bthp bth bth"),
    "chunk_kimi_delta_attention": _Form(_delta_rule, "btgn btgn bthp bthn bth"),
}
# What a trial makes of its random numbers, so that states do not grow without bound.
_RANGES = {"A": lambda x: -x.abs() / 4, "g": lambda x: -x.abs() / 8, "beta": Tensor.sigmoid}


def _sizes(tensors: Mapping[str, Tensor], letters: Mapping[str, str]) -> dict[str, int] | None:
    """By letter. None if the tensors disagree, as those that broadcast would."""
    sizes: dict[str, int] = {}
    for name, x in tensors.items():
        if x.dim() != len(letters[name]) or not x.is_floating_point() or x.numel() == 0:
            return None
        if any(sizes.setdefault(d, n) != n for d, n in zip(letters[name], x.shape, strict=True)):
            return None
    return sizes


def _replace(form: _Form, trials: Trials, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    # Under torch.export, the original may ignore these even where its kernel would not.
    if packing := [name for name in ("seq_idx", "cu_seqlens") if kwargs.get(name) is not None]:
        raise Unsupported(
            f"its scan or convolution is given {packing[0]}, and under a plan cannot keep packed "
            "sequences apart; give each sequence a row of its own, with an attention_mask"
        )
    named = equivalence.bind(form.function, (None, *args), kwargs)
    if named is None:
        return None
    names = [name for name, kind in form.function.__annotations__.items() if "Tensor" in str(kind)]
    letters = dict(zip(names, form.shapes.split(), strict=False))
    tensors = {name: named[name] for name in letters if named[name] is not None}
    sizes = _sizes(tensors, letters)
    if sizes is None:
        return None
    heads = 2 if sizes.get("h") == sizes.get("g") else 4
    steps = named.get("chunk_size", 16) + 3
    small = sizes | {"b": 2, "t": steps, "c": 5, "g": 2, "h": heads, "n": 4, "p": 3}
    settings = kwargs | equivalence.opaque(named["ignored"])

    def call(function: Function, *values: Tensor) -> Any:
        """With the arguments as the model passed them, by position or by name."""
        own = dict(zip(tensors, values, strict=True))
        positional = [own.get(name, x) for name, x in zip(list(named)[1:], args, strict=False)]
        return function(*positional, **{name: own.get(name, x) for name, x in settings.items()})

    def check(trial: Trial) -> torch.dtype | None:
        values = [
            _RANGES.get(name, Tensor.clone)(trial.random(*(small[d] for d in letters[name])))
            for name in tensors
        ]
        ours = functools.partial(call, functools.partial(form.function, torch.float32))
        theirs = functools.partial(call, original)
        found, wanted = trial.outcome(ours, values), trial.outcome(theirs, values)
        if not equivalence.alike(found, wanted, equivalence.SINGLE_PRECISION):
            return None
        typed = [x.to(dtype) for x, dtype in zip(values, dtypes, strict=True)]
        dtype: torch.dtype = pytree.tree_leaves(trial.watched(theirs)(*typed))[0].dtype
        return dtype

    dtypes = [x.dtype for x in tensors.values()]
    described = pytree.tree_map_only(Tensor, lambda x: (x.dtype, x.shape), (args, kwargs))
    dtype = trials.run(check, key=(original, repr(described)))
    return dtype and form.function(dtype, *args, **kwargs)


REPLACEMENTS = {name: functools.partial(_replace, form) for name, form in _FORMS.items()}
