"""A model's and an optimizer's state in ordinary files, which load under any plan or none.

Every rank calls each function, and all raise an error if one does.
"""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardwright._capture import state
from shardwright._errors import BadInputError
from shardwright._runtime import optimizer_state
from shardwright._weights import adapters, collective, files, saving, shards
from shardwright._weights.pretrained import Pretrained
from shardwright._weights.stored import Whole

Folder = str | os.PathLike[str]

_OPTIMIZER = "optimizer.pt"  # As transformers' Trainer names it.

save_model = saving.save


def _load_adapters(model: Any, folder: Path) -> bool:
    """Returns whether the folder has any."""
    import peft

    own = {name: folder / name for name in model.peft_config}
    if "default" in own or len(own) == 1:
        name = "default" if "default" in own else next(iter(own))
        own[name] = own[name] if (own[name] / "adapter_config.json").is_file() else folder
    own = {name: path for name, path in own.items() if (path / "adapter_config.json").is_file()}
    for name, path in own.items():
        with adapters.as_plain(model):
            weights = peft.load_peft_weights(str(path), device="cpu")
            result: Any = peft.set_peft_model_state_dict(model, weights, name)
        trained = {key for key, x in model.named_parameters() if x.requires_grad}
        wrong = [key for key in result.missing_keys if name in key.split(".") and key in trained]
        if wrong := wrong + result.unexpected_keys:
            raise BadInputError(
                f"only one of {str(path)!r} and the model has {wrong[0]!r}; give the model the "
                "adapters of that folder's adapter_config.json"
            )
    return bool(own)


def load_model(model: nn.Module, source: Folder) -> None:
    """Into a sharded model. What the source may lack, such as a head, stays as it is."""
    if saving.has_adapters(model) and _load_adapters(model, Path(source)):
        return
    with collective.failing_together():
        pretrained = Pretrained(model, source)
    with collective.failing_together():
        for name, held in state.held_tensors(model).items():
            if name in pretrained.tensors:
                shards.fill(held.get(), pretrained.tensors[name])
        pretrained.note_in_model()


def load_pretrained(model: nn.Module, source: Folder) -> None:
    if not shards.has_shards(model):
        raise BadInputError("no plan has been applied to the model; give plan.apply an `init`")
    collective.meet("load_pretrained")
    load_model(model, source)


def _named_groups(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[dict[str, Tensor]]:
    names = {id(x): name for name, x in model.named_parameters()}
    return [
        {names.get(id(x), f"#{i}"): x for i, x in enumerate(group["params"])}
        for group in optimizer.param_groups
    ]


def has_optimizer(folder: Folder) -> bool:
    return Path(folder, _OPTIMIZER).is_file()


def save_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Folder) -> None:
    """Its whole state dict, with the parameters' names, and the master weights that `save_model`
    rounds."""
    groups = _named_groups(model, optimizer)
    saved = optimizer.state_dict() | {
        "names": [list(group) for group in groups],
        "master_weights": {
            name: x
            for group in groups
            for name, x in group.items()
            if x.itemsize > shards.types_of(x).given.itemsize
        },
    }
    save_tensors(saved, Path(folder, _OPTIMIZER))


def save_tensors(tree: Any, path: Path, as_safetensors: bool = False) -> None:
    """As `torch.save` or safetensors would if its tensors were whole."""
    leaves = [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]
    tensors = dict(tree) if as_safetensors else {str(i): x for i, x in enumerate(leaves)}
    slots: dict[str, files.Slot] = {}

    def write(group: Mapping[str, Tensor]) -> None:
        for key, x in group.items():
            slots[key].write(x)

    sharded = [(key, x.shape, x.dtype) for key, x in tensors.items() if isinstance(x, DTensor)]
    if any(other != sharded for other in collective.from_all(sharded)):
        raise BadInputError(
            "the ranks are saving different tensors, or in another order; save the same on all"
        )
    path = Path(os.path.realpath(path))  # Or the file would take the place of a link to it.
    with files.staged(path.parent, f"-{path.name}") as staging:
        with collective.failing_together():
            if path.exists() and not path.is_file():
                raise BadInputError(f"{str(path)!r} is not a regular file; save to one")
            if collective.is_first() and as_safetensors:
                slots = files.start_safetensors(staging / path.name, tensors)
            elif collective.is_first():
                slots = dict(
                    zip(tensors, files.start_pickle(staging / path.name, tree), strict=True)
                )
        shards.stream_to_first(tensors, {key: x.dtype for key, x in tensors.items()}, write)


def _match(
    saved: Mapping[str, Any], groups: list[dict[str, Tensor]], path: Path
) -> list[dict[str, int]]:
    """For each group, the saved number of each parameter. PyTorch's own files go by order."""
    numbers = [group["params"] for group in saved["param_groups"]]
    sizes = [[len(group) for group in each] for each in (numbers, groups)]
    names = saved.get("names", groups)
    if sizes[0] != sizes[1] or [set(x) for x in names] != [set(x) for x in groups]:
        raise BadInputError(
            f"{str(path)!r} is for other parameters, in groups of {sizes[0]}, than this "
            f"optimizer's, in groups of {sizes[1]}; build it as the saved one was built"
        )
    found = [dict(zip(*pair, strict=True)) for pair in zip(names, numbers, strict=True)]
    for group, own in zip(groups, found, strict=True):
        for name, x in group.items():
            held = saved["state"].get(own[name], {}), saved.get("master_weights", {}).get(name)
            for other in pytree.tree_leaves(held):
                shape = other.shape if isinstance(other, Tensor) and other.dim() == x.dim() else ()
                if any(a not in (1, b) for a, b in zip(shape, x.shape, strict=False)):
                    raise BadInputError(
                        f"{name!r} is {list(shape)} in {str(path)!r}, but {list(x.shape)} here"
                    )
    return found


def load_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Folder) -> None:
    """Call it after `load_model`, whose weights it may replace with more exact ones."""
    path, groups = Path(folder, _OPTIMIZER), _named_groups(model, optimizer)
    with collective.failing_together():
        try:
            saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        except Exception as error:
            raise BadInputError(f"cannot read {str(path)!r}: {error}") from error
        numbers = _match(saved, groups, path)
    optimizer.state.clear()
    own: dict[str, Any] = {"state": {}, "param_groups": []}
    for group, number, settings in zip(groups, numbers, saved["param_groups"], strict=True):
        own["param_groups"].append(settings | {"params": [number[name] for name in group]})
        for name, x in group.items():
            if name in saved.get("master_weights", ()):
                shards.fill(x, Whole.of(saved["master_weights"][name]))
            if number[name] in saved["state"]:
                shard = functools.partial(shards.state_like, x)
                own["state"][number[name]] = {
                    key: pytree.tree_map_only(Tensor, torch.clone if key == "step" else shard, each)
                    for key, each in saved["state"][number[name]].items()
                }
    optimizer.load_state_dict(own)
    optimizer_state.place(optimizer)
