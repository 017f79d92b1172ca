"""PEFT's methods that add, load or remove a sharded model's parameters.

Its other methods work on the shards as they are. After these, the next call plans the model again,
with every parameter where it is.
"""

import contextlib
import functools
import inspect
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

from shardwright._capture import state
from shardwright._capture.capture import Captured
from shardwright._errors import BadInputError
from shardwright._plan import Plan
from shardwright._runtime import forward, matching, randomness
from shardwright._spmd import dtensors
from shardwright._weights import collective, on_demand, shards
from shardwright._weights.on_demand import OnDemand


def _neighbours(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """For each name, the first known one in the smallest module that has both."""

    def modules(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[:count]) for count in reversed(range(len(parts)))]

    first = {module: name for name in reversed(list(known)) for module in modules(name)}
    return {name: next(first[x] for x in modules(name) if x in first) for name in names}


def inactive(model: nn.Module, captured: Captured) -> dict[str, str]:
    """The adapters' tensors that the graph does not read, each with a neighbour that it does."""
    names = {name for module in model.modules() for name in vars(module).get("peft_config", ())}
    read = {x.name: x for op in captured.ops for x in op.inputs if x.role == "parameter"}
    unread = [x.name for x in captured.parameters if x.name not in read]
    return _neighbours([x for x in unread if read and not names.isdisjoint(x.split("."))], read)


def placed_beside(plan: Plan, neighbours: Mapping[str, str]) -> Plan:
    """A plan leaves what it does not read on the first stage, where it could not be trained."""
    if not neighbours:
        return plan
    own = Plan._of(json.dumps(plan._fields))
    planned: Any = matching.planned_parameters(own)
    for name, neighbour in neighbours.items():
        planned[name]["stages"] = planned[neighbour]["stages"]
    return Plan._of(json.dumps(own._fields))


def twins(neighbours: Mapping[str, str]) -> dict[str, str]:
    """Those whose neighbour is the same tensor of another adapter."""

    def differences(*names: str) -> int:
        return sum(a != b for a, b in itertools.zip_longest(*(x.split(".") for x in names)))

    return {name: other for name, other in neighbours.items() if differences(name, other) == 1}


def _shard_beside(like: DTensor, held: state.Held, dtype: torch.dtype | None) -> None:
    """It is split as its neighbour is if it has that shape, and else whole on that one's stages."""
    x, mesh = held.get(), like.device_mesh
    if x.is_meta:
        raise BadInputError(f"{held.name!r} is on the meta device; drop low_cpu_mem_usage")
    types = shards.Types(x.dtype, state.compute_dtype(held, dtype))
    stored = types.computed
    if x.is_floating_point() and stored.itemsize < 4:
        stored = torch.float32
    whole = x.detach().to(like.device, stored, memory_format=torch.contiguous_format, copy=True)
    dist.broadcast(whole, 0)
    pattern = like
    if x.shape != like.shape:
        pattern = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim)
        pattern = dtensors.held_by(pattern, dtensors.owners_of(like))
    new = nn.Parameter(dtensors.laid_out_like(pattern, whole).clone(), x.requires_grad)
    shards.note(new, types, shards.planned_name(like))
    held.set(new)


def _put_back(model: nn.Module, before: Mapping[str, DTensor]) -> list[state.Held]:
    """Returns the parameters that are new."""
    new = []
    for name, held in state.held_tensors(model).items():
        x = held.get()
        if isinstance(x, OnDemand):
            held.set(x.source.requires_grad_(x.requires_grad))
        elif name in before and x.shape == before[name].shape:  # Loaded by assignment.
            before[name].detach().copy_(x.detach())
            held.set(before[name].requires_grad_(x.requires_grad))
        elif held.is_parameter:
            new.append(held)
    return new


@contextlib.contextmanager
def as_plain(model: nn.Module) -> Iterator[None]:
    """Inside, the model seems to have plain parameters. Those that it gains are then sharded."""
    sharded = forward.of(shards.root_of(model))
    device = sharded.factory.rank.device
    before = {name: x for name, x in model.named_parameters() if isinstance(x, DTensor)}
    generator = collective.from_first(randomness.state_of(device))
    for name, held in state.held_tensors(model).items():
        if (x := before.get(name)) is not None:
            fetch = functools.partial(on_demand.gather, x, x.dtype)
            held.set(OnDemand(x, x.dtype, fetch).requires_grad_(x.requires_grad))
    try:
        with collective.failing_together(), randomness.following(generator, device):
            yield
    finally:
        new = _put_back(model, before)
        now = {name: x for name, x in model.named_parameters() if isinstance(x, DTensor)}
        sharded.outdated |= bool(new) or now.keys() != before.keys()
        # A load that fails has added its adapter all the same.
        names = [held.name for held in new]
        if all(other == names for other in collective.from_all(names)):
            for held, neighbour in zip(new, _neighbours(names, now).values(), strict=True):
                _shard_beside(now[neighbour], held, sharded.factory.call.dtype)


def change(model: nn.Module, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    name = inspect.signature(usual).bind(*args, **kwargs).arguments.get("adapter_name")
    is_new = (name or "default") not in getattr(model, "peft_config", ())
    if is_new and forward.of(shards.root_of(model)).factory.rank.world:
        raise BadInputError(
            "under groups of devices or with idle ranks, the model must have all of its adapters "
            f"when it is planned, and it has none named {name!r}; add that one first"
        )
    collective.meet(usual.__name__)
    with as_plain(model):
        return usual(*args, **kwargs)


def unload(tuner: nn.Module, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The base model that it returns is sharded in its own right."""
    root = shards.root_of(tuner)
    sharded = forward.of(root)
    collective.meet(usual.__name__)
    base = usual(*args, **kwargs)
    sharded.outdated = True
    if getattr(getattr(base, "config", None), "tie_word_embeddings", False):
        ends: Any = base.get_input_embeddings(), base.get_output_embeddings()
        # PEFT compares their addresses, which shards do not have.
        base.config.tie_word_embeddings = ends[1] is None or ends[0].weight is ends[1].weight
    if root is tuner or getattr(root, "base_model", None) is tuner:
        forward.uninstall(root)
        sharded.move_to(base)
        shards.note_root(base, root.modules())
    return base


def disable(tuner: nn.Module, usual: Callable[..., Any]) -> Any:
    """PEFT would unmerge them in the next forward pass, which cannot change weights."""
    for layer in tuner.modules():
        if vars(layer).get("merged_adapters"):
            own: Any = layer
            own.unmerge()
    return usual()


def disable_prompt(model: Any, usual: Callable[..., Any]) -> Any:
    if model.active_peft_config.is_prompt_learning:
        raise BadInputError(
            "PEFT disables a learned prompt by replacing the model's forward, which is the plan's; "
            "apply a plan to a copy of the base model, and call that"
        )
    return usual()
