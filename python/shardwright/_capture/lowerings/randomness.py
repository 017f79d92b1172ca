"""Dropout and random numbers."""

from shardwright._capture.aten import AtenCall, aten
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Type, Value, dtype_name
from shardwright._capture.lowerings.table import Lowered, lowers
from shardwright._runtime.kernels import basic


@lowers("dropout feature_dropout")
def _dropout(b: Builder, call: AtenCall) -> Lowered:
    """In eval() it stays in a training graph and does nothing, so that one plan serves both."""
    ratio, active = call["p"], call["train"]
    if ratio == 0 or (b.inference and not active):
        return call.x
    if b.inference:  # The planner takes dropout in inference for a view.
        return None
    independent = call.x.rank if call.name == "dropout" else min(call.x.rank, 2)
    kernel = basic.dropout(ratio, active, independent)
    return b.emit("dropout", [call.x], call.results, kernel, detail=bool(active), ratio=ratio)


def _draw(b: Builder, result: Type, kind: str, probability: float = 0.0) -> Value:
    dtype = dtype_name(result.dtype, f"a random tensor in {b.module!r}")
    kernel = basic.random(kind, probability)
    return b.emit("random", [], [result], kernel, shape=result.shape, dtype=dtype)[0]


@lowers("rand rand_like randn randn_like uniform normal_functional bernoulli")
def _random(b: Builder, call: AtenCall) -> Lowered:
    if call.get("generator") is not None:
        return None
    if call.name == "bernoulli":
        chance = call.get("p", call.x)
        if not isinstance(chance, Value):
            return _draw(b, call.results[0], "bernoulli", chance)
        noise = _draw(b, Type(call.shape, chance.dtype), "uniform")
        return b.cast(b.aten(aten.lt.Tensor, noise, chance), call.dtype)
    normal = call.name.startswith(("randn", "normal"))
    noise = _draw(b, call.results[0], "normal" if normal else "uniform")
    low = call.get("mean", call.get("from", 0))
    spread = call.get("std", 1) if normal else call.get("to", 1) - low
    noise = noise if spread == 1 else b.aten(aten.mul.Tensor, noise, spread)
    return noise if low == 0 else b.aten(aten.add.Tensor, noise, low)
