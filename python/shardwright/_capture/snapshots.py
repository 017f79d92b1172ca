"""What one of Python's objects held, what has changed in it since, and how to put that back."""

import collections
import types
from collections.abc import Container
from typing import Any

from shardwright._capture import objects
from shardwright._capture.objects import MISSING, is_a

GROWING = (list, collections.deque)


def put(owner: Any, key: Any, value: Any, by_field: bool) -> None:
    """MISSING removes the entry."""
    if by_field:
        set_field, remove = (type.__setattr__, type.__delattr__)
        if not is_a(owner, type):
            set_field, remove = (object.__setattr__, object.__delattr__)
        remove(owner, key) if value is MISSING else set_field(owner, key, value)
    elif is_a(owner, set):
        owner.discard(key) if value is MISSING else owner.add(key)
    elif value is MISSING:
        owner.pop(key, None)
    else:
        owner[key] = value


class Snapshot:
    def __init__(
        self, owner: Any, fields: list[str] | None = None, only: Container[Any] | None = None
    ) -> None:
        """Of the `fields`, or else of the entries. Changes to `only` some keys may count."""
        self.owner, self._fields, self._only = owner, fields, only
        self.by_field = fields is not None or is_a(owner, type)
        self.content = self.now()

    @staticmethod
    def all_of(value: Any) -> "list[Snapshot]":
        found = [Snapshot(value)] if is_a(value, (dict, set, *GROWING)) else []
        if is_a(value, types.CellType):
            found.append(Snapshot(value, ["cell_contents"]))
        elif objects.has_attributes(value) and (slots := objects.slots(value)):
            found.append(Snapshot(value, slots))
        return found

    @property
    def is_sequence(self) -> bool:
        return not self.by_field and is_a(self.owner, GROWING)

    def now(self) -> dict[Any, Any]:
        owner = self.owner
        if self._fields is not None:
            return {name: objects.getter(owner, ("field", name))() for name in self._fields}
        if is_a(owner, type):
            return {name: each for name, each in vars(owner).items() if name != "__getattribute__"}
        if is_a(owner, dict):
            return dict(dict.items(owner))
        return dict.fromkeys(owner) if is_a(owner, set) else dict(enumerate(owner))

    def changes(self) -> dict[Any, Any]:
        """The new values by key, with MISSING for those that have gone."""
        now = self.now()
        return {
            key: now.get(key, MISSING)
            for key in self.content | now
            if (self._only is None or key in self._only)
            and not objects.alike(self.content.get(key, MISSING), now.get(key, MISSING))
        }

    def restore(self) -> None:
        changed = self.changes()
        if changed and self.is_sequence:
            self.owner.clear()
            self.owner.extend(self.content.values())
            return
        for key in changed:
            put(self.owner, key, self.content.get(key, MISSING), self.by_field)
