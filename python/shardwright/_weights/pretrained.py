"""Finds each of a model's tensors in a checkpoint, under the names that transformers gives them."""

import collections
import copy
import functools
import os
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwright._capture import state
from shardwright._errors import BadInputError
from shardwright._runtime.constructors import is_pretrained_model
from shardwright._weights.stored import Checkpoint, Stored, Whole, open_checkpoint

_JOINS = ("MergeModulelist", "Concatenate")  # The conversions that only stack and concatenate.


def base_of(model: Any) -> nn.Module:
    """Without PEFT's wrapper."""
    base: nn.Module = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    return base


def _own_tensors(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The saved tensors by the names that they have without adapters. The copies that PEFT makes
    for `modules_to_save` follow their originals, under the same names."""
    children: dict[str, Any] = module._modules
    is_peft = type(module).__module__.startswith("peft.")
    wrapped = [children[n] for n in ("base_layer", "original_module") if is_peft and n in children]
    if wrapped:
        for each in (*wrapped, *children.get("modules_to_save", {}).values()):
            yield from _own_tensors(each, prefix)
        return
    for key, x in (module._parameters | module._buffers).items():
        if x is not None and key not in module._non_persistent_buffers_set:
            yield prefix + key, x
    for key, child in children.items():
        if child is not None:
            yield from _own_tensors(child, f"{prefix}{key}.")


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:3]))
    return shown + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class _Converter:
    """Renames and converts a checkpoint's tensors as `from_pretrained` does."""

    def __init__(self, model: Any, checkpoint: Checkpoint, wanted: Mapping[str, Tensor]) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self._checkpoint = model, checkpoint
        transforms = get_model_conversion_mapping(model)
        renamings = [x for x in transforms if isinstance(x, loading.WeightRenaming)]
        converters = [x for x in transforms if isinstance(x, loading.WeightConverter)]
        self._by_pattern = {key: x for x in converters for key in x.source_patterns}
        self._sources: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
        self._last: tuple[str, dict[str, Any]] = "", {}
        self.tensors: dict[str, Stored] = {}
        context = model.base_model_prefix, dict(wanted)
        for key in sorted(checkpoint.tensors, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, *context)
            if name not in wanted and key in wanted:
                name, pattern = loading.rename_source_key(key, [], [], *context)
            if pattern is None or name not in wanted:
                self.tensors[name] = checkpoint.tensors[key]
            else:
                self._sources[name].append((key, pattern))
        for name in self._sources:
            self.tensors |= self._targets(name)
        self.used = [x for x in transforms if x.was_used()]

    def _convert(self, name: str, read: Callable[[Whole], Any]) -> dict[str, Any]:
        converter = copy.deepcopy(self._by_pattern[self._sources[name][0][1]])
        for key, pattern in self._sources[name]:
            converter.add_tensor(name, key, pattern, read(self._checkpoint.tensors[key]))
        found = converter.convert(name, model=self._model, config=self._model.config)
        return {key: x[0] if isinstance(x, list) else x for key, x in found.items()}

    def _converted(self, name: str, target: str) -> Tensor:
        if self._last[0] != name:
            self._last = "", {}  # Freed before the next is made.
            self._last = name, self._convert(name, lambda x: x.load())
        found: Tensor = self._last[1][target]
        return found

    def _targets(self, name: str) -> dict[str, Stored]:
        steps = self._by_pattern[self._sources[name][0][1]].operations
        try:
            if all(type(step).__name__ in _JOINS for step in steps):
                return self._convert(name, lambda x: x)
            empty = self._convert(name, lambda x: torch.empty(x.shape, device="meta"))
        except (RuntimeError, ValueError) as error:
            raise BadInputError(
                f"the tensors in {self._checkpoint.name!r} do not make up {name!r}: {error}"
            ) from error
        load = functools.partial(self._converted, name)
        return {key: Whole(x.shape, functools.partial(load, key)) for key, x in empty.items()}


def _first_row(stored: Stored) -> Tensor:
    shape = [min(size, 1) for size in stored.shape[:1]] + list(stored.shape[1:])
    row = torch.empty(shape, dtype=torch.float64, device="cpu")
    stored.fill(row, tuple(slice(0, size) for size in shape))
    return row


class Pretrained:
    """Making one checks the checkpoint against the model, and changes nothing."""

    def __init__(self, model: nn.Module, source: str | os.PathLike[str]) -> None:
        self._base: Any = base_of(model)
        self._checkpoint = checkpoint = open_checkpoint(source)
        self._config = checkpoint.json("config.json")
        if self._config.get("quantization_config"):
            raise BadInputError(
                f"the weights in {checkpoint.name!r} are quantised, and a sharded model stores its "
                "own in full; give a checkpoint that is not"
            )
        names = {id(held.get()): name for name, held in state.held_tensors(model).items()}
        wanted: dict[str, Tensor] = {}
        keys = collections.defaultdict(list)
        # By a copy for `modules_to_save`, the name of its original.
        self.originals: dict[str, str] = {}
        for key, x in _own_tensors(self._base):
            keys[names[id(x)]].append(key)
            if wanted.setdefault(key, x) is not x:
                self.originals[names[id(x)]] = names[id(wanted[key])]
        self._converter = None
        found: Mapping[str, Stored] = checkpoint.tensors
        if is_pretrained_model(self._base):
            self._converter = _Converter(self._base, checkpoint, wanted)
            found = self._converter.tensors
        self.tensors: dict[str, Stored] = {}  # By the model's names.
        for name, own in keys.items():
            # A copy of a tied weight may be saved under the name of what its original is tied to.
            own = [key for key in own if key in found]
            own = own or [key for key in keys.get(self.originals.get(name, ""), ()) if key in found]
            if own:
                self._check(own, found, wanted[own[0]])
                self.tensors[name] = found[own[0]]
        self.of_base = set(keys)  # And not of an adapter.
        lacking = keys.keys() - self.tensors.keys()
        self._report({keys[name][0] for name in lacking}, found.keys() - wanted.keys())

    def _check(self, keys: Sequence[str], found: Mapping[str, Stored], x: Tensor) -> None:
        where, first = self._checkpoint.name, keys[0]
        for key in keys:
            if found[key].shape != x.shape:
                raise BadInputError(
                    f"{key!r} is {list(found[key].shape)} in {where!r}, but {list(x.shape)} in the "
                    "model; build the model from that checkpoint's config, or else load it with "
                    "from_pretrained and change it before it is planned"
                )
            if key != first and not _first_row(found[key]).equal(_first_row(found[first])):
                raise BadInputError(
                    f"the model ties {key!r} to {first!r}, but they differ in {where!r}; build it "
                    "without that tie, as with tie_word_embeddings=False"
                )

    def _is_head(self, key: str) -> bool:
        """Whether a checkpoint may lack the tensor for being of another class."""
        base = self._base
        if not self._converter or type(base).__name__ in (self._config.get("architectures") or ()):
            return False
        if base.base_model is base:
            return "pooler" in key.split(".")
        return "pooler" in key.split(".") or not key.startswith(f"{base.base_model_prefix}.")

    def _report(self, missing: set[str], unused: set[str]) -> None:
        where = self._checkpoint.name
        info = types.SimpleNamespace(missing_keys=missing, unexpected_keys=unused)
        if self._converter:
            self._base._adjust_missing_and_unexpected_keys(info)
        fresh, spare = sorted(info.missing_keys), sorted(info.unexpected_keys)
        if lacking := [key for key in fresh if not self._is_head(key)]:
            hint = f", and has {_some(spare)}, which the model lacks" if spare else ""
            raise BadInputError(
                f"{where!r} lacks {_some(lacking)}{hint}; give this model's weights"
            )
        if fresh:
            warnings.warn(f"{where!r} lacks {_some(fresh)}, which must be trained", stacklevel=2)
        if spare:
            warnings.warn(f"the model has no use for {_some(spare)} in {where!r}", stacklevel=2)

    def note_in_model(self) -> None:
        """What `from_pretrained` leaves for saving and generating."""
        if not self._converter:
            return
        base = self._base
        base._weight_conversions = self._converter.used
        if base.can_generate() and (saved := self._checkpoint.json("generation_config.json")):
            kind = type(base.generation_config)
            if base.generation_config == kind.from_model_config(base.config):  # Nobody has set it.
                base.generation_config = kind.from_dict(saved)
