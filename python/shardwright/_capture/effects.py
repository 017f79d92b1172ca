"""What a forward leaves in Python's objects, such as the features that a hook records.

The trace's changes are made again after each call, with real tensors. That is right if every call
makes the same ones, so a forward that makes any is also traced as its second call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from shardwright._capture import objects
from shardwright._capture.ir import Unsupported, Value
from shardwright._capture.objects import MISSING, Reads, is_a
from shardwright._capture.sizes import pin
from shardwright._capture.snapshots import Snapshot, put

WHOLE: Any = object()  # As a key: all the entries of a sequence.


@dataclass(frozen=True)
class _Slot:
    index: int  # Among the tensors of one effect.


@dataclass
class Effect:
    owner: Any
    key: Any
    how: Literal["item", "field", "extend", "extend_item", "replace"]
    structure: Any
    leaves: list[Any]
    tensors: range  # Its own, among those of the trace and then of the capture.
    name: str
    holder: tuple[int, Any] | None = None  # The place of a list that it extends, in a dict.

    @staticmethod
    def of(owner: Any, key: Any, how: Any, value: Any, found: list[Tensor], name: str) -> "Effect":
        """Adds the value's tensors to `found`."""
        (leaves, structure), first = pytree.tree_flatten(value), len(found)
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                leaves[position] = _Slot(len(found) - first)
                found.append(leaf)
            else:
                leaves[position] = pin(leaf)
        return Effect(owner, key, how, structure, leaves, range(first, len(found)), name)

    @staticmethod
    def note(attributes: dict[str, Any], key: str, index: int) -> "Effect":
        """That of setting an attribute to one tensor."""
        leaves, structure = pytree.tree_flatten(_Slot(0))
        return Effect(attributes, key, "item", structure, leaves, range(index, index + 1), key)

    @property
    def place(self) -> tuple[int, Any]:
        return id(self.owner), self.key

    @property
    def is_data(self) -> bool:
        """Whether it holds nothing that the trace made, but for tensors."""
        return all(
            objects.is_scalar(leaf) or leaf is MISSING or is_a(leaf, (_Slot, nn.Module, tuple))
            for leaf in self.leaves
        )

    def make(self, owner: Any, tensors: Sequence[Any]) -> None:
        own = [tensors[self.tensors[x.index]] if is_a(x, _Slot) else x for x in self.leaves]
        value = pytree.tree_unflatten(own, self.structure)
        if self.how == "extend_item" and is_a(owner.get(self.key), list):
            owner[self.key].extend(value)
            return
        if self.how in ("item", "field", "extend_item"):
            put(owner, self.key, value, self.how == "field")
            return
        if self.how == "replace":
            owner.clear()
        owner.extend(value)


def find(snapshots: Sequence[Snapshot], found: list[Tensor], names: dict[int, str]) -> list[Effect]:
    """`names` has the paths of modules, by the ids of their dicts."""
    effects = []
    dicts = [each for each in snapshots if is_a(each.owner, dict)]
    for snapshot in snapshots:
        owner, changes, before = snapshot.owner, snapshot.changes(), snapshot.content
        name = f"a {type(owner).__name__}"
        if changes and snapshot.is_sequence and len(owner) != len(before):
            grown = min(changes) == len(before)
            entries = list(changes.values() if grown else owner)
            how = "extend" if grown else "replace"
            effects.append(Effect.of(owner, WHOLE, how, entries, found, name))
            places = ((id(x.owner), k) for x in dicts for k, y in x.content.items() if y is owner)
            effects[-1].holder = next(places, None) if grown else None
            continue
        for key, value in changes.items():
            own = f"the entry {key!r} of {name}"
            if id(owner) in names:
                own = "the attribute " + repr(f"{names[id(owner)]}.{key}".lstrip("."))
            elif key == "cell_contents":
                own = "a variable of an enclosing function"
            how = "field" if snapshot.by_field else "item"
            effects.append(Effect.of(owner, key, how, value, found, own))
    return effects


def _carries_over(effect: Effect) -> Unsupported:
    return Unsupported(
        f"it carries state from call to call in {effect.name}, which a graph cannot hold; keep "
        "that in a buffer of its final shape, or change it outside the module"
    )


def _rewrites(first: Effect, later: Sequence[Effect]) -> bool:
    """A list that is emptied and filled again keeps its length from the second call on."""
    return first.key is WHOLE and [each.key for each in later] == list(
        range(len(first.structure.children()))
    )


@dataclass
class Call:
    """The effects of one traced call."""

    effects: Sequence[Effect]
    values: Sequence[Value]  # Of their tensors.
    results: str  # The fingerprint of all else that it computes.
    fingerprint: Callable[[Sequence[Value]], str]
    reads: Reads

    def content(self, effects: Sequence[Effect]) -> tuple[list[Any], str]:
        leaves = [leaf for each in effects for leaf in each.leaves if not is_a(leaf, _Slot)]
        return leaves, self.fingerprint([self.values[i] for each in effects for i in each.tensors])


def settle(first: Call, second: Call) -> tuple[list[Effect], list[Effect]]:
    """Returns those of the first call's effects that every call has, and those that only it has.

    Left out is a cache that it fills with constants: the second call shows that to be harmless.
    """
    repeated, once = [], []
    left = list(second.effects)
    for call in (first, second):
        for effect in call.effects:
            if effect.how == "extend" and id(effect.owner) in call.reads.measured:
                raise _carries_over(effect)
    for effect in first.effects:
        later = [each for each in left if each.place == effect.place]
        if _rewrites(effect, entries := [each for each in left if each.owner is effect.owner]):
            later, effect.how = entries, "replace"
        elif effect.how == "item" and (growing := [x for x in left if x.holder == effect.place]):
            later, effect.how = growing, "extend_item"  # As setdefault(key, []).append() does.
        left = [each for each in left if not any(each is own for own in later)]
        if later:
            (ours, digest), (theirs, other) = first.content([effect]), second.content(later)
            if any(is_a(x, (torch.SymFloat, torch.SymInt, torch.SymBool)) for x in effect.leaves):
                raise Unsupported(
                    f"it keeps the result of item() in {effect.name}; keep the tensor, and call "
                    "item() after the model has run"
                )
            if not effect.is_data:
                raise Unsupported(
                    f"it keeps an object in {effect.name}; keep tensors, numbers, text, or "
                    "tuples, lists or dicts of those"
                )
            if digest != other or ours != theirs:
                raise _carries_over(effect)
            repeated.append(effect)
        elif any(first.values[i].role != "constant" for i in effect.tensors):
            raise _carries_over(effect)
        elif effect.is_data and not effect.tensors:
            if effect.key not in first.reads.keys.get(id(effect.owner), ()):
                once.append(effect)
    if left or first.results != second.results:
        raise _carries_over((left or first.effects)[0])
    return repeated, once
