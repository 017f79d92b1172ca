"""Mixtures of experts, written so that every tensor keeps its tokens in order and can be split."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from shardwright._capture.replacements import equivalence
from shardwright._capture.replacements.equivalence import Function, Trial, Trials
from shardwright._runtime.kernels.activations import ACTIVATIONS
from shardwright._runtime.kernels.experts import Perceptron, experts
from shardwright._runtime.kernels.products import grouped_linear

_DOUBLE_PRECISION = 1e-12


def _number(module: nn.Module, name: str) -> float | None:
    found = getattr(module, name, getattr(module, f"swiglu_{name}", None))
    return float(found) if isinstance(found, int | float) else None


def _recognise(trials: Trials, module: Any, function: Function, gated: bool) -> Perceptron | None:
    """The activation, if `function` is one that the kernel has."""
    inner = getattr(module, "act_fn", None)
    if isinstance(inner, nn.Module) and not equivalence.is_plain(inner):
        return None
    if not (function is inner and isinstance(inner, nn.Module)) and not equivalence.is_published(
        function
    ):
        return None
    limit, slope = _number(module, "limit"), _number(module, "alpha")
    forms = [Perceptron(name) for name in ACTIVATIONS]
    if gated:
        forms += [Perceptron("silu", slope=slope)] if slope else []
        choices = itertools.product(forms, (False, True), (0.0, limit or 0.0))
        forms = [form._replace(interleaved=mixed, limit=most) for form, mixed, most in choices]

    def check(trial: Trial) -> Perceptron | None:
        # Each size by itself, so that the large cannot hide an error in the small.
        values = [size * trial.random(8, 6, dtype=torch.float64) for size in (1, 10, 1e4)]
        wanted = trial.outcome(trial.watched(lambda *xs: [function(x) for x in xs]), values)
        for form in dict.fromkeys(forms):
            found = trial.outcome(lambda *xs, f=form: [f.activate(x, gated) for x in xs], values)
            if equivalence.alike(found, wanted, _DOUBLE_PRECISION):
                return form
        return None

    return trials.run(check)


def _listed(
    trials: Trials,
    original: Function,
    module: Any,
    /,
    *args: Tensor,
    **kwargs: Tensor,
) -> Tensor | None:
    """Experts that are given each token's choices and their scores."""
    named = equivalence.bind(original, (module, *args), kwargs)
    if named is None or len(named) != 4:
        return None
    _, x, choice, scores = named.values()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    activate = module._apply_gate if module.has_gate else module.act_fn
    normalizes = getattr(module, "has_post_expert_norm", False)
    if not normalizes and (form := _recognise(trials, module, activate, module.has_gate)):
        weights = [getattr(module, name) for name in names]
        biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
        form = form._replace(transposed=module.is_transposed)
        return experts(x, *weights, choice, scores, *form, *biases)

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        y: Tensor = grouped_linear(x, weight.mT if module.is_transposed else weight, choice)
        if module.has_bias:
            return y + torch.embedding(getattr(module, f"{name}_bias"), choice)
        return y

    y = project(activate(project(x.unsqueeze(1), names[0])), names[1])
    if normalizes:
        y = module._apply_post_expert_norm(y.flatten(0, 1), choice.flatten()).view(y.shape)
    total: Tensor = (y * scores.unsqueeze(-1)).sum(1)
    return total.to(x.dtype)


def _sparse(form: Perceptron, module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    every, logits = module.router(x)
    scores, choice = every.topk(module.router.top_k)
    weights = (module.experts.gate_up_proj, module.experts.down_proj)
    return module.shared_expert(x) + experts(x, *weights, choice, scores, *form), logits


def _dense(trials: Trials, original: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Llama 4's. Every expert gets every token times its score, which is 0 unless it was chosen."""
    router, bank = module.router, module.experts
    if (
        kwargs
        or len(args) != 1
        or not (equivalence.is_plain(bank) and equivalence.is_plain(router))
    ):
        return None
    found = _recognise(trials, bank, bank.act_fn, gated=False)
    if found is None:
        return None
    form, count = found._replace(transposed=True, weigh_input=True), len(bank.gate_up_proj)

    def call(function: Function, x: Tensor, weight: Tensor, first: Tensor, second: Tensor) -> Any:
        small = equivalence.stand_in(
            module,
            hidden_dim=4,
            shared_expert=torch.sin,
            router=equivalence.stand_in(router, weight=weight),
            experts=equivalence.stand_in(bank, hidden_size=4, gate_up_proj=first, down_proj=second),
        )
        return function(small, x)

    def check(trial: Trial) -> bool:
        shapes = [(2, 5, 4), (count, 4), (count, 4, 6), (count, 3, 4)]
        values = [trial.random(*shape) for shape in shapes]
        ours = trial.outcome(functools.partial(call, functools.partial(_sparse, form)), values)
        theirs = trial.outcome(trial.watched(functools.partial(call, original)), values)
        return equivalence.alike(ours, theirs, equivalence.SINGLE_PRECISION)

    return _sparse(form, module, *args) if trials.run(check) else None


def replacement_for(module: nn.Module) -> Function | None:
    """Of the forward that transformers gave its class."""

    def has(owner: Any, names: str) -> bool:
        return all(hasattr(owner, name) for name in names.split())

    if has(module, "has_gate has_bias is_transposed _apply_gate down_proj"):
        return _listed
    dense = has(module, "router experts shared_expert") and has(module.router, "top_k")
    if dense and has(module.experts, "gate_up_proj down_proj act_fn"):
        return None if has(module.experts, "has_gate") else _dense
    return None
