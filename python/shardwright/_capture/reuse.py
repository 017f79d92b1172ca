"""Keeps the capture that a plan was made from, so that applying the plan need not capture again."""

import dataclasses
import os
import weakref

import torch.distributed as dist
from torch import nn

from shardwright._capture.arguments import Call
from shardwright._capture.capture import Captured, capture_module
from shardwright._runtime.guards import Description, Guards


class Kept:
    """It keeps the model's parameters alive only if forward writes to the model."""

    def __init__(self, model: nn.Module, captured: Captured) -> None:
        self._model = weakref.ref(model)
        self._description = description = Description(captured, model, model.forward, True)
        reads, known = captured.reads, description.origins
        reads = dataclasses.replace(
            reads,
            seen={},
            measured={},
            keys={origin: own for origin, own in reads.keys.items() if origin in known},
            members={origin: own for origin, own in reads.members.items() if origin in known},
        )
        self.captured = dataclasses.replace(captured, reads=reads)

    def holds_for(self, model: nn.Module, call: Call) -> bool:
        own = self.captured
        if self._model() is not model or own.call.to_dict() != call.to_dict():
            return False
        guards = Guards(self._description)
        if own.call.batch != call.batch or guards.match(model, model.forward):
            return False
        return guards.has_the_same(own.reads.keys.keys() | own.reads.members.keys())


_kept: "weakref.WeakSet[Kept]" = weakref.WeakSet()


def may_be_applied(model: nn.Module) -> bool:
    """If not, symbols for its sizes are not worth their time, which is twice that of numbers."""
    in_job = "RANK" in os.environ or (dist.is_available() and dist.is_initialized())
    return in_job or not any(each.is_meta for each in model.parameters())


def capture(model: nn.Module, call: Call) -> Kept:
    """The same as an earlier capture, while someone holds that and the model has not changed."""
    found = next((each for each in _kept if each.holds_for(model, call)), None)
    if found is None:
        found = Kept(model, capture_module(model, call))
        _kept.add(found)
    return found
