"""A step of several micro-batches or stages, as one node of autograd.

A micro-batch's backward pass cannot wait for the whole batch's loss. So the forward call guesses
the gradients of its outputs, runs both passes, and keeps the parameters' gradients until `backward`
asks for them. If there is no guess, or it was wrong, the step runs again inside `backward`.

Gradients that are still set leave no room for those that would be kept. The step then adds to them
in place. It can do so in the forward call only if `backward` is sure to follow.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright._runtime.loss_weights import Weights
from shardwright._runtime.staged import Gradients, Run, Staged
from shardwright._runtime.totals import Totals
from shardwright._spmd import dtensors
from shardwright._spmd.resharding import refuse_second_derivatives

# The calls that have taken over gradients, if that is allowed.
_borrowers = contextvars.ContextVar[list["_Call"] | None]("borrowers", default=None)


@contextlib.contextmanager
def backward_follows() -> Iterator[None]:
    """Inside, nobody reads or changes a `.grad` between a model's call and its backward pass."""
    calls: list[_Call] = []
    token = _borrowers.set(calls)
    try:
        yield
        for call in calls:
            call.give_back(undoes=True)
    finally:
        _borrowers.reset(token)
        for call in calls:  # After an error, which may be this rank's alone.
            call.give_back(undoes=False)


def _is_set(x: Tensor) -> bool:
    return x.is_leaf and x.grad is not None


def _will_accumulate(node: Any) -> bool:
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # Under torch.autograd.grad.
        return False


def _unless_stored(node: Any, gradient: Tensor) -> Tensor | None:
    """Autograd takes a parameter's first gradient through DTensor's dispatcher, which is slow."""
    x = getattr(node, "variable", None)
    if x is None or x.grad is not None or x._backward_hooks or x._post_accumulate_grad_hooks:
        return gradient
    if not (x.requires_grad and x.dtype == gradient.dtype and _will_accumulate(node)):
        return gradient
    x.grad = gradient
    return None


class _Call:
    """One call of the model, until its backward pass."""

    def __init__(self, staged: Staged, seed: Tensor) -> None:
        self.staged, self._seed = staged, seed
        self._totals = Totals(staged.rank_plan.batching.count, staged.add_replicas)
        self._guess: Weights | None = None
        self._kept: dict[str, Tensor] | None = None
        self._borrowed: Sequence[Tensor] = ()  # Its tensors, while it has the earlier gradients.
        self._met_gradients = False

    def _parameters(self, tensors: Sequence[Tensor]) -> dict[str, DTensor]:
        own = tensors[len(self.staged.program.tensors) :]
        return dict(zip(self.staged.parameters, cast(Sequence[DTensor], own), strict=True))

    def _take_over(self, parameters: dict[str, DTensor], given: Gradients) -> dict[str, Tensor]:
        """The shards of the gradients that the step will add to. A hook must see only its own."""
        taken = {}
        for name in sorted(self.staged.reached(given) & parameters.keys()):
            x = parameters[name]
            if _is_set(x) and not x._backward_hooks and x.grad is not None:
                own, x.grad = dtensors.laid_out_like(x, x.grad), None
                taken[name] = dtensors.shard_of(own)
        return taken

    def _guessed(self) -> list[Tensor | None]:
        guess, plan = self._guess or {}, self.staged.rank_plan
        return [
            torch.full(x.shape, float(guess[i]), dtype=x.dtype, device=plan.rank.device)
            if i in guess
            else None
            for i, x in enumerate(plan.captured.outputs)
        ]

    def forward(self, tensors: Sequence[Tensor], trained: bool) -> list[Tensor]:
        staged, parameters, calls = self.staged, self._parameters(tensors), _borrowers.get()
        held = {name for name, x in parameters.items() if trained and _is_set(x)}
        self._met_gradients, crowded = bool(held), not staged.has_room_beside(held)
        hooked = crowded and any(x._backward_hooks for x in parameters.values())
        if trained and (not crowded or (calls is not None and not hooked)):
            self._guess = staged.loss_weights.guess(exact=crowded)
        gradients, onto = self._guessed() if self._guess else None, {}
        if gradients and crowded and calls is not None:
            onto, self._borrowed = self._take_over(parameters, gradients), tensors
            calls.append(self)
        run = Run(staged, self._seed, tensors, self._totals, gradients, onto)
        found = run.run(first=True)
        self._kept = found if gradients else None
        return run.results()

    def _again(
        self, tensors: Sequence[Tensor], given: Gradients, onto: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        own = self.staged.take_gradients(given)
        return Run(self.staged, self._seed, tensors, self._totals, own, onto).run(first=False)

    def _corrected(
        self, tensors: Sequence[Tensor], given: Gradients, found: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """What was `found` holds earlier gradients, and the step's for a wrong guess."""
        pairs = zip(given, self._guessed(), strict=True)
        rest = [x if guess is None else -guess if x is None else x - guess for x, guess in pairs]
        return self._again(tensors, rest, found)

    def give_back(self, undoes: bool) -> None:
        """The earlier gradients, if no backward pass has come for them. It takes all ranks and
        another step to undo what this one has added."""
        tensors, found = self._borrowed, self._kept
        if not tensors or found is None:
            return
        self._borrowed, self._kept = (), None
        self.staged.loss_weights.note(None)
        parameters, nothing = self._parameters(tensors), [None] * len(self._guessed())
        with torch.no_grad():
            found = self._corrected(tensors, nothing, found) if undoes else found
            for name, shard in found.items():
                x, own = parameters[name], dtensors.stored_like(parameters[name], shard)
                x.grad = own if x.grad is None else x.grad.add_(own)

    def backward(
        self, tensors: Sequence[Tensor], given: Gradients, nodes: Sequence[Any]
    ) -> list[Tensor | None]:
        """`nodes` are those that the parameters' gradients go to."""
        staged, parameters = self.staged, self._parameters(tensors)
        found, self._kept, borrowed, self._borrowed = self._kept, None, bool(self._borrowed), ()
        weights = staged.weights_of(given)
        staged.loss_weights.note(weights)
        if self._met_gradients and not borrowed:
            staged.loss_weights.clears_late = not any(map(_is_set, parameters.values()))
        factor = None
        if found is not None and self._guess:
            factor = staged.loss_weights.factor(self._guess, weights, exact=borrowed)
        if found is not None and borrowed:
            found = found if factor is not None else self._corrected(tensors, given, found)
        elif found is not None and factor is not None:
            # Looking at it would stall an accelerator.
            if not (staged.rank_plan.rank.device.type == "cpu" and factor == 1):
                found = {name: x if x.is_meta else x.mul_(factor) for name, x in found.items()}
        else:
            del found
            pairs = zip(parameters.items(), nodes, strict=True)
            added = {name: x for (name, x), node in pairs if _will_accumulate(node)}
            found = self._again(tensors, given, self._take_over(added, given))
        return [
            _unless_stored(node, dtensors.stored_like(x, found.pop(name).contiguous()))
            if name in found
            else None
            for (name, x), node in zip(parameters.items(), nodes, strict=True)
        ]


class _WholeStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, trained: bool, anchor: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, results = call.staged.rank_plan.captured.outputs, call.forward(tensors, trained)
        ctx.call = call
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        flags = [x.trained for x in outputs] + [False] * (len(results) - len(outputs))
        ctx.mark_non_differentiable(*(x for x, own in zip(results, flags, strict=True) if not own))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        staged: Staged = ctx.call.staged
        listed, given = len(staged.program.tensors), len(staged.rank_plan.captured.outputs)
        nodes = [node for node, _ in ctx.next_functions[1 + listed :]]
        own = ctx.call.backward(ctx.saved_tensors, gradients[:given], nodes)
        return (*[None] * (3 + listed), *own)


def run(staged: Staged, seed: Tensor, fed: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Takes the tensors of its `sources`. Returns the outputs and the new buffers."""
    outputs = staged.rank_plan.captured.outputs
    trained = torch.is_grad_enabled() and any(x.trained for x in outputs)
    # A rank that has no trained parameter must take part in the backward pass all the same.
    anchor = torch.empty(0, requires_grad=trained)
    found = _WholeStep.apply(_Call(staged, seed), trained, anchor, *staged.take_inputs(fed))
    return list(found[: len(outputs)]), list(found[len(outputs) :])
