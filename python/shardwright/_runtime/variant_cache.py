"""Finds the variant whose trace read what the model holds now, or captures another."""

import collections
import contextlib
import copy
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardwright._capture import state
from shardwright._capture.arguments import Call
from shardwright._capture.capture import Captured
from shardwright._errors import CaptureError, Error
from shardwright._runtime.batch_rows import Place
from shardwright._runtime.guards import Description, Guards
from shardwright._runtime.variant import Variant
from shardwright._runtime.variant_factory import VariantFactory

_MOST_VARIANTS = 8
_CAPTURES_BEFORE_WARNING = 3  # That one thing causes.


class Bound:
    """A variant, with one model's own objects."""

    def __init__(self, variant: Variant, description: Description) -> None:
        self.variant, self.guards = variant, Guards(description)
        self.tensors: Mapping[str, state.Held] = {}
        self.branches: Any = None  # For the sizes at which the variant does not hold.

    @torch.compiler.disable
    def make_effects(self, results: Sequence[Any]) -> None:
        for effect in self.variant.effects:
            effect.make(self.guards.counterpart(effect.owner), results)


class Variants:
    def __init__(self, model: nn.Module, factory: VariantFactory) -> None:
        """The model still has its own forward."""
        self._model, self._factory = model, factory
        self._own_forward = vars(model).get("forward")
        self._known: dict[str, Bound] = {}
        self._recent: list[str] = []  # The last to be used is first.
        self._causes: collections.Counter[str] = collections.Counter()
        self._change = ""
        self._make_probe()

    def _make_probe(self) -> None:
        """torch.compile does not trace a Python module's __getattr__, but asks it before each call
        whether the answer is the same. So the guards run outside compiled code, and choose it."""

        def answer(name: str) -> str:
            if name != "variant":
                raise AttributeError(name)
            with contextlib.suppress(Error):  # Capturing again raises it.
                return self._find()
            return ""

        self._probe = types.ModuleType("shardwright.guards")
        vars(self._probe)["__getattr__"] = answer

    def __deepcopy__(self, memo: dict[int, Any]) -> "Variants":
        twin = copy.copy(self)
        twin._model, twin._own_forward = copy.deepcopy((self._model, self._own_forward), memo)
        twin._known = {k: Bound(x.variant, x.guards.description) for k, x in self._known.items()}
        twin._recent, twin._causes = list(self._recent), collections.Counter()
        twin._make_probe()
        return twin

    def for_call(self, call: Call, places: Sequence[Place | None] | None = None) -> "Variants":
        """Those of the same model for other arguments, of which there are none yet."""
        return self._made_by(self._factory.for_call(call, places))

    def for_whole_batch(self) -> "Variants":
        return self._made_by(self._factory.for_whole_batch())

    def _made_by(self, factory: VariantFactory) -> "Variants":
        other = Variants(self._model, factory)
        other._own_forward = self._own_forward
        return other

    @property
    def _forward(self) -> Callable[..., Any]:
        return self._own_forward or types.MethodType(type(self._model).forward, self._model)

    def start(self, captured: Captured, schedule: Mapping[str, Any]) -> Variant:
        factory = self._factory
        variant = factory.generate(self._model, self._forward, captured, schedule, factory.plan)
        variant.connect()
        self._add(variant, captured, gradients=True)
        return variant

    def _add(self, variant: Variant, captured: Captured, gradients: bool) -> None:
        name = variant.name
        description = Description(captured, self._model, self._forward, gradients)
        self._known[name] = Bound(variant, description)
        self._recent.insert(0, name)
        if len(self._recent) > _MOST_VARIANTS:
            del self._known[self._recent.pop()]

    def _find(self) -> str:
        """The name of the variant, or "" if there is none."""
        found = next((name for name in self._recent if self._known[name].guards.hold()), "")
        if not found:
            tensors, changes = self._factory.tensors_of(self._model), []
            for name in self._recent:
                changes.append(self._known[name].guards.match(self._model, self._forward))
                if changes[-1] is None:
                    found, self._known[name].tensors = name, tensors
                    break
            self._change = next(iter(changes), None) or ""
        if found and found != self._recent[0]:
            self._recent.remove(found)
            self._recent.insert(0, found)
        return found

    def _capture(self, may_plan: bool) -> None:
        known = self._known.values()
        asks = any(each.guards.description.reads_grad_mode for each in known)
        gradients = torch.is_grad_enabled() or not asks
        if made := self._factory.again(self._model, self._forward, gradients, may_plan):
            self._add(*made, gradients)
            self._causes[self._change] += 1
            if self._causes[self._change] == _CAPTURES_BEFORE_WARNING:
                warnings.warn(
                    f"{self._change} keeps changing, and each new value has the model captured "
                    "again, which is slow; keep it in a buffer",
                    stacklevel=2,
                )

    def prepare(self) -> None:
        """Captures a new mode now, since a compiled forward could not. No other rank takes part."""
        if not self._find():
            self._capture(may_plan=False)

    @torch.compiler.disable
    def current(self) -> Bound:
        # Only a capture tells that a model asks for the grad mode, and so may need a second.
        for attempt in range(3):
            if name := self._find():
                return self._known[name]
            if attempt < 2:
                self._capture(may_plan=True)
        raise CaptureError(f"{self._change} changes while the model is captured; keep it steady")

    def for_compiler(self) -> Bound:
        name = self._probe.variant
        return self._known[name] if name else self.current()
