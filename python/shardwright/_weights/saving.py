"""`save_pretrained` of a sharded model."""

import inspect
import json
import os
import shutil
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright._capture import state
from shardwright._errors import BadInputError
from shardwright._runtime.constructors import is_pretrained_model
from shardwright._weights import collective, files, shards

Tensors = dict[str, Tensor]


def has_adapters(model: nn.Module) -> bool:
    """Whether `save_pretrained` writes adapters, as PEFT's models and transformers' own do."""
    is_peft = any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)
    return is_peft or bool(vars(model).get("_hf_peft_config_loaded"))


class _Sources(TorchDispatchMode):
    """Follows which of the given tensors each result is made from."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self._known = {id(x): (x, {name}) for name, x in tensors.items()}

    def of(self, tree: Any) -> set[str]:
        known = (self._known.get(id(x)) for x in pytree.tree_leaves(tree))
        return {name for each in known if each for name in each[1]}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, names = func(*args, **(kwargs or {})), self.of((args, kwargs))
        self._known |= {id(x): (x, names) for x in pytree.tree_leaves(result)}
        return result


class _Listing:
    """What the files hold, and how it comes from the model's tensors."""

    def __init__(self, tensors: Tensors, convert: Callable[[Tensors], Tensors]) -> None:
        """The tensors are on the meta device."""
        self._convert = convert
        with _Sources(tensors) as sources:
            self.saved = convert(dict(tensors))
        own = {id(x): name for name, x in tensors.items()}
        self._renamed = {own[id(x)]: name for name, x in self.saved.items() if id(x) in own}
        groups = {name: {name} for name in tensors}
        for x in self.saved.values():
            joined = {other for name in sources.of(x) for other in groups[name]}
            groups |= dict.fromkeys(joined, joined)
        self.groups = list(dict.fromkeys(tuple(sorted(each)) for each in groups.values()))

    def convert(self, group: Tensors) -> Tensors:
        if group.keys() <= self._renamed.keys():
            return {self._renamed[name]: x for name, x in group.items()}
        return self._convert(group)


def _left_out(model: Any) -> set[str]:
    """The other names of tied weights, and what transformers does not save."""
    names = set(own := model.state_dict())
    if not is_pretrained_model(model):
        return {name for held in state.held_tensors(model).values() for name in held.aliases[1:]}
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    kept = remove_tied_weights_from_state_dict(own, model)
    return names - kept.keys() | set(model._keys_to_ignore_on_save or ())


def _start_files(
    folder: Path, tensors: Tensors, options: Mapping[str, Any], parameters: int
) -> dict[str, files.Slot]:
    from huggingface_hub import split_torch_state_dict_into_shards

    variant = f".{options['variant']}" if options.get("variant") else ""
    split = split_torch_state_dict_into_shards(
        {name: torch.empty_like(x) for name, x in tensors.items()},  # No views of larger ones.
        filename_pattern=f"model{variant}{{suffix}}.safetensors",
        max_shard_size=options.get("max_shard_size", "50GB"),
    )
    if split.is_sharded:
        metadata = {"total_parameters": parameters, **split.metadata}
        index = {"metadata": metadata, "weight_map": split.tensor_to_filename}
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        (folder / f"model.safetensors.index{variant}.json").write_text(text, encoding="utf-8")
    slots: dict[str, files.Slot] = {}
    for file, names in split.filename_to_tensors.items():
        slots |= files.start_safetensors(folder / file, {name: tensors[name] for name in names})
    return slots


def _save_as_usual(model: Any, folder: Path, **options: Any) -> None:
    """On rank 0. transformers notes things in the config, which the other ranks' would lack."""
    config = getattr(getattr(model, "config", None), "__dict__", {})
    before = dict(config)
    try:
        type(model).save_pretrained(model, folder, **options)
    finally:
        config.update(before)


def _save_weights(
    model: Any, folder: Path, given: Tensors, dtype: torch.dtype | None, options: dict[str, Any]
) -> None:
    is_hugging_face, slots = is_pretrained_model(model), {}

    def convert(group: Tensors) -> Tensors:
        if not (is_hugging_face and options.get("save_original_format", True)):
            return group
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(model, group))

    with collective.failing_together(), shards.unsharded(model, {}, dtype):
        own, left_out = model.state_dict(), _left_out(model)
        tensors = {name: x for name, x in given.items() if name not in left_out}
        dtypes = {name: own.get(name, x).dtype for name, x in tensors.items()}
        empty = {
            n: torch.empty(x.shape, dtype=dtypes[n], device="meta") for n, x in tensors.items()
        }
        listing = _Listing(empty, convert)
        if collective.is_first():
            if is_hugging_face:
                _save_as_usual(model, folder, state_dict={}, **options)  # The configs.
            parameters = sum(x.numel() for x in model.parameters())
            slots = _start_files(folder, listing.saved, options, parameters)

    def write(group: Tensors) -> None:
        for name, x in listing.convert(group).items():
            slots[name].write(x)

    shards.stream_to_first(tensors, dtypes, write, listing.groups)


def _save_adapters(
    model: Any, folder: Path, given: Tensors, dtype: torch.dtype | None, options: dict[str, Any]
) -> None:
    """Rank 0 gets the tensors that PEFT saves, and then leaves the rest to it."""
    import peft

    values: Tensors = {}
    tensors = state.held_tensors(model)

    def gather(names: list[str]) -> None:
        held = {name: tensors[name].get() for name in names}
        dtypes = {name: shards.types_of(x).given for name, x in held.items()}
        dtypes |= {name: dtype for name, x in held.items() if dtype and x.is_floating_point()}
        shards.stream_to_first({n: given.get(n, x) for n, x in held.items()}, dtypes, values.update)

    adapters = options.get("selected_adapters") or list(model.peft_config)
    adapters = [name for name in adapters if name in model.peft_config]  # PEFT refuses the others.
    parts = {name: ".".join(held.aliases).split(".") for name, held in tensors.items()}
    gather([name for name in tensors if any(each in parts[name] for each in adapters)])
    more: list[str] = []  # Of the base model, such as biases and resized embeddings.
    with collective.failing_together(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Saving gives them again.
        if collective.is_first():
            with shards.unsharded(model, values) as plain:
                own, embeddings = model.state_dict(keep_vars=True), "save_embedding_layers"
                asked = {embeddings: options.get(embeddings, "auto")}
                found = [peft.get_peft_model_state_dict(model, own, x, **asked) for x in adapters]
                saved = {id(x) for x in pytree.tree_leaves(found) if x.is_meta}
                more = [name for name, held in plain.items() if id(held.get()) in saved]
    gather(collective.from_first(more))
    with collective.failing_together():
        if collective.is_first():
            if (card := folder.parent / "README.md").is_file():  # PEFT adds to it.
                shutil.copy(card, folder)
            with shards.unsharded(model, values):
                _save_as_usual(model, folder, **options)


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    state_dict: Tensors | None = None,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> None:
    """Any module that is not transformers' or PEFT's gets only its model.safetensors."""
    if options.get("push_to_hub"):
        raise BadInputError(
            "a sharded model is not pushed to the hub as it is saved; save it, and then call "
            "huggingface_hub.upload_folder on rank 0"
        )
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise BadInputError(f"dtype is {dtype!r}; give one such as torch.float32")
    write = _save_adapters if has_adapters(model) else _save_weights
    with files.staged(folder) as staging, torch.no_grad():
        write(model, staging, state_dict or model.state_dict(), dtype, options)


def save_pretrained(model: nn.Module, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With the arguments of the library's `own`, which one rank can call with whole weights."""
    bound = inspect.signature(own).bind(*args, **kwargs)
    options = dict(bound.arguments)
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            options |= options.pop(name, {})
    given = options.get("state_dict")
    if given is not None and not any(isinstance(x, DTensor) for x in given.values()):
        return own(*args, **kwargs)
    options.pop("is_main_process", None)
    collective.meet("save_pretrained")
    return save(model, options.pop(next(iter(options))), **options)
