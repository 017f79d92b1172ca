"""Experts that transformers runs one by one, each on as many tokens as have chosen it.

Their replacements keep the tokens in order, so that no size depends on the data.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from shardwright._capture.replacements import equivalence
from shardwright._capture.replacements.equivalence import Function, Trial, Trials, stand_in
from shardwright._runtime.kernels.products import grouped_linear

_TOKENS, _HIDDEN, _INNER = 5, 4, 3  # Of a trial.


def _agree(trials: Trials, call: Function, both: tuple[Function, Function], *shapes: Any) -> bool:
    """Whether `call` gives the same with the replacement and with the original."""

    def check(trial: Trial) -> bool:
        values = [trial.random(*shape) for shape in shapes]
        ours, theirs = (functools.partial(call, function) for function in both)
        outcomes = trial.outcome(ours, values), trial.outcome(trial.watched(theirs), values)
        return equivalence.alike(*outcomes, equivalence.SINGLE_PRECISION)

    return bool(trials.run(check))


def _flat_experts(module: Any, x: Tensor, choice: Tensor, scores: Tensor) -> Tensor:
    mlp, rows = module.mlp, x.reshape(-1, 1, x.shape[-1])
    gate, up, down = (w.unflatten(0, (module.num_experts, -1)) for w in (mlp.w1, mlp.v1, mlp.w2))
    inner = mlp.activation_fn(grouped_linear(rows, gate, choice)) * grouped_linear(rows, up, choice)
    y: Tensor = grouped_linear(inner, down.mT, choice) * scores.unsqueeze(-1)
    return y.sum(1).to(x.dtype).view(x.shape)


def _flat(trials: Trials, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """DBRX's, whose weights have each expert's rows in turn."""

    def call(function: Function, x: Tensor, logits: Tensor, *weights: Tensor) -> Any:
        mlp = stand_in(module.mlp, **dict(zip(("w1", "v1", "w2"), weights, strict=True)))
        small = stand_in(
            module, mlp=mlp, hidden_size=_HIDDEN, ffn_hidden_size=_INNER, num_experts=3
        )
        scores, choice = logits.topk(2)
        return function(small, x, choice, scores)

    if kwargs or len(args) != 3 or not equivalence.is_plain(module.mlp):
        return None
    shapes = [(1, _TOKENS, _HIDDEN), (_TOKENS, 3), *[(3 * _INNER, _HIDDEN)] * 3]
    agree = _agree(trials, call, (_flat_experts, original), *shapes)
    return _flat_experts(module, *args) if agree else None


def _route(module: Any, x: Tensor) -> tuple[Tensor, ...]:
    """Each row's place among the choices, its token, its score and its expert; and the logits."""
    logits = module.layer(x).float()
    best, choice = logits.topk(module.top_k)
    places = torch.arange(choice.numel())
    scores = best.softmax(-1).to(x.dtype)
    return places, places // module.top_k, scores.flatten(), choice.flatten(), logits


def _router(trials: Trials, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """JetMoE's. It sorts the rows by expert and counts them; the replacement names each row's."""

    def call(function: Function, x: Tensor) -> Any:
        places, tokens, scores, experts, logits = function(stand_in(module, layer=torch.sin), x)
        if isinstance(experts, list):
            experts = torch.repeat_interleave(torch.tensor(experts))
        return logits, (scores * (experts + 1) * (tokens + 1))[places.argsort()]

    if kwargs or len(args) != 1:
        return None
    agree = _agree(trials, call, (_route, original), (_TOKENS, module.num_experts))
    return _route(module, *args) if agree else None


def _routed(trials: Trials, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The layers that take that router's rows."""

    def ours(layer: Any, x: Tensor, experts: Tensor) -> Any:
        return grouped_linear(x, layer.weight, experts)

    def call(function: Function, x: Tensor, weight: Tensor) -> Any:
        counts = [2, 0, _TOKENS - 2]
        experts = torch.repeat_interleave(torch.tensor(counts)) if function is ours else counts
        return function(stand_in(module, weight=weight, num_experts=3), x, experts)

    if kwargs or len(args) != 2 or not isinstance(args[1], Tensor):
        return None
    agree = _agree(trials, call, (ours, original), (_TOKENS, _HIDDEN), (3, _INNER, _HIDDEN))
    return ours(module, *args) if agree else None


def replacement_for(module: nn.Module) -> Function | None:
    """Of the forward that transformers gave its class."""

    def has(owner: Any, names: str) -> bool:
        return all(hasattr(owner, name) for name in names.split())

    if has(module, "mlp num_experts") and has(module.mlp, "w1 v1 w2 activation_fn"):
        return _flat
    if has(module, "num_experts input_size top_k layer"):
        return _router
    return _routed if has(module, "num_experts input_size output_size weight") else None
