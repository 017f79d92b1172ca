"""Watches Python run: all that it reads of the objects that it can reach, and all that it changes.

Attributes are seen as they are read. Globals and the members of classes and Python modules are
taken as read once running code names them. Containers and closures are read whole.
"""

import contextlib
import datetime
import os
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwright._capture import objects, sizes
from shardwright._capture.ir import Unsupported
from shardwright._capture.objects import MISSING, Reads, is_a, is_library
from shardwright._capture.snapshots import GROWING, Snapshot

_ASKS_FOR_GRAD_MODE = (torch.is_grad_enabled, torch.is_inference_mode_enabled)
_IMPORTER = "<frozen importlib._bootstrap>"
_READS_THE_ENVIRONMENT = type(os.environ).__getitem__.__code__
_CLOCKS = (datetime.datetime, datetime.date)
DRAWS = (
    "it draws random numbers from {}, so one draw would be kept for every step; draw them with "
    "torch and choose with torch.where, or outside the module"
)


@contextlib.contextmanager
def _profiled(function: Callable[..., Any] | None) -> Iterator[None]:
    before: Any = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        if before is None or callable(before):
            sys.setprofile(before)
        else:  # cProfile's.
            before.enable()


def unwatched() -> contextlib.AbstractContextManager[None]:
    """For PyTorch's own work, which watching would only slow."""
    return _profiled(None)


def _numpy_state(value: Any) -> Any:
    """Of one of NumPy's generators, and None for anything else."""
    module = sys.modules.get("numpy.random")
    if module and is_a(value, module.Generator):
        return value.bit_generator.state
    return value.get_state(legacy=False) if module and is_a(value, module.RandomState) else None


def _draws_for_model(frame: types.FrameType) -> bool:
    """Whether this is the module `random`. SymPy uses it too, on the numbers that are traced."""
    caller: types.FrameType | None = frame
    while caller and caller.f_globals is vars(random):
        caller = caller.f_back
    name = caller.f_globals.get("__name__", "") if caller else ""
    return caller is not frame and not name.startswith("sympy.")


def _is_instance(value: Any, kinds: Any) -> bool:
    """A size that is traced as a symbol is an int in any real call."""
    is_size = is_a(value, sizes.SYMBOLIC) and sizes.is_backed(value)
    return isinstance(value, kinds) or (is_size and isinstance(sizes.hint(value), kinds))


class Watcher:
    def __init__(self) -> None:
        self.reads = Reads()
        self.snapshots: list[Snapshot] = []
        self._is_users: dict[types.CodeType, bool] = {}
        self._namespaces: list[Any] = []
        self._before: dict[int, Snapshot] = {}  # Of the dicts of objects.
        self._generators: list[tuple[Any, Any]] = []
        self._patched: set[type] = set()
        self._undo = contextlib.ExitStack()
        self._importing: types.FrameType | None = None
        self._problem = ""

    def run(self, roots: list[Any], function: Callable[[], Any]) -> Any:
        """`function` reaches its state from `roots` and from globals."""
        with self._undo:
            self._patch(nn.Module)
            self._undo.callback(random.setstate, random.getstate())
            numpy = sys.modules.get("numpy.random")
            self.reads.globals[id(vars(nn.functional))] = vars(nn.functional)
            for root in [*roots, nn.functional, numpy and numpy.random.__self__]:
                self._visit(root)
            with _profiled(self._on_event):
                result = function()
            for generator, state in self._generators:
                if repr(_numpy_state(generator)) != repr(state):
                    self._problem = DRAWS.format("NumPy")
                    own = getattr(generator, "bit_generator", None)
                    generator.set_state(state) if own is None else setattr(own, "state", state)
        if self._problem:
            raise Unsupported(self._problem)
        return result

    def restore(self) -> None:
        """Takes back what the function changed."""
        for snapshot in self.snapshots:
            snapshot.restore()

    def _visit(self, first: Any) -> None:
        reads, waiting = self.reads, [first]
        while waiting:
            value = waiting.pop()
            if id(value) in reads.seen or objects.is_scalar(value) or value is MISSING:
                continue
            reads.seen[id(value)] = value
            self._meet(value)
            waiting += [objects.getter(value, link)() for link in reads.links(value)]

    def _meet(self, value: Any) -> None:
        own = objects.dict_of(value)
        if is_a(value, type):
            self.reads.members.setdefault(id(value), {})
            if not is_library(value.__module__):
                self._add_namespace(value)
        elif is_a(value, types.ModuleType):
            if self.reads.links(value):
                self._add_namespace(own)
        elif objects.has_attributes(value):
            # Its own __getattribute__ may answer to one name with the value of another.
            plain = is_a(value, nn.Module) or self._patch(type(value))
            if own is not None and own is not value and plain:
                self.reads.keys[id(own)] = dict.fromkeys(objects.always_read(value))
                self._before[id(own)] = snapshot = Snapshot(own)
                self.snapshots.append(snapshot)
        elif (state := _numpy_state(value)) is not None:
            self._generators.append((value, state))
        elif is_a(value, Iterator):
            self._problem = (
                f"it uses a {type(value).__name__}, which would move on only while it is captured; "
                "use that outside the module"
            )
        if id(value) not in self.reads.keys:
            self.snapshots += Snapshot.all_of(value)

    def _add_namespace(self, space: Any) -> None:
        if not any(space is each for each in self._namespaces):
            self._namespaces.append(space)
            if not is_a(space, type):
                self.reads.keys[id(space)] = {}
            self.snapshots.append(Snapshot(space, only=self.reads.names))
            self._read_names(space, self.reads.names)

    def _read_names(self, space: Any, names: set[str]) -> None:
        is_class = is_a(space, type)
        content = vars(space) if is_class else space
        read = (self.reads.members if is_class else self.reads.keys)[id(space)]
        for name in sorted(names.intersection(content).difference(read, ["__getattribute__"])):
            read[name] = None
            self._visit(content[name])

    def _patch(self, kind: type) -> bool:
        """Returns whether its instances' attributes are seen one by one."""
        inherited: Any = kind.__getattribute__
        if kind in self._patched or getattr(inherited, "__watcher__", None) is self:
            return True
        if not is_a(inherited, types.WrapperDescriptorType) or "__getattribute__" in vars(kind):
            return False

        def read(instance: Any, name: str) -> Any:
            self._on_attribute(instance, name)
            return inherited(instance, name)

        vars(read)["__watcher__"] = self
        try:
            type.__setattr__(kind, "__getattribute__", read)
        except TypeError:  # It is written in C.
            return False
        self._patched.add(kind)
        self._undo.callback(type.__delattr__, kind, "__getattribute__")
        return True

    def _on_attribute(self, instance: Any, name: str) -> None:
        own = objects.dict_of(instance)
        before = self._before.get(id(own))
        if own is None or before is None or name in (read := self.reads.keys[id(own)]):
            return
        names = [name]
        if name == "__dict__":
            caller = sys._getframe(2).f_globals.get("__name__")
            ignored = caller == __name__ or (is_a(instance, nn.Module) and is_library(caller))
            names = [] if ignored else list(own)
        for each in names:
            # What the code has already replaced was not read.
            if own.get(each, MISSING) is before.content.get(each, MISSING):
                read[each] = None
                self._visit(own.get(each))
                for kind in type(instance).__mro__[:-1]:
                    self.reads.members.setdefault(id(kind), {})[each] = None
                    self._visit(vars(kind).get(each))

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._importing is not None:
            if event == "return" and frame is self._importing:
                self._importing = None
        elif event == "call":
            if frame.f_code.co_filename == _IMPORTER:
                self._importing = frame
            elif frame.f_code is _READS_THE_ENVIRONMENT:
                self.reads.environment.add(frame.f_locals["key"])
            elif frame.f_code not in self._is_users:
                self._on_new_code(frame.f_code, frame.f_globals)
        elif event == "c_call":
            owner, name = getattr(argument, "__self__", None), argument.__name__
            if name == "manual_seed":
                self._problem = "it seeds PyTorch's generator; do that before the call"
            elif self._is_users.get(frame.f_code) or _draws_for_model(frame):
                if is_a(owner, random.Random) or name == "urandom":
                    self._problem = DRAWS.format("Python")
                elif (owner is sys.modules["time"] and name != "sleep") or (
                    name in ("now", "utcnow", "today") and any(owner is each for each in _CLOCKS)
                ):
                    self._problem = "it reads the time, which would stand still; pass that in"
                self.reads.grad_mode |= argument in _ASKS_FOR_GRAD_MODE

    def _shadow(self, space: dict[str, Any], builtin: Callable[..., Any]) -> None:
        """No event says what a builtin is called with, so code of that module calls this first."""

        def measure(*args: Any, **kwargs: Any) -> Any:
            if args and is_a(args[0], GROWING):
                self.reads.measured[id(args[0])] = args[0]
            if builtin is len and args and is_a(args[0], torch.Tensor) and args[0].dim():
                return args[0].shape[0]  # Which may be a symbol, as len() cannot give.
            return builtin(*args, **kwargs)

        own = _is_instance if builtin is isinstance else measure
        if builtin.__name__ not in space:
            space[builtin.__name__] = own
            self._undo.callback(space.pop, builtin.__name__)

    def _on_new_code(self, code: types.CodeType, space: dict[str, Any]) -> None:
        self._is_users[code] = not is_library(space.get("__name__"))
        if not self._is_users[code]:
            return
        texts = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
        new = {code.co_name, *code.co_names, *texts} - self.reads.names
        self.reads.names |= new
        self.reads.globals[id(space)] = space
        self._add_namespace(space)
        for name in code.co_names:  # Those that it imports for itself.
            if is_a(module := sys.modules.get(name), types.ModuleType) and name not in space:
                self._visit(module)
                if self.reads.links(module):
                    self.reads.globals[id(vars(module))] = vars(module)
        for each in list(self._namespaces):
            self._read_names(each, new)
        for builtin in (len, sum, isinstance):
            if builtin.__name__ in code.co_names:
                self._shadow(space, builtin)
