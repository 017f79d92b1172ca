"""Where a rank's shard lies in its tensor, and moving whole tensors to and from the shards."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardwright._capture import state
from shardwright._errors import InternalError
from shardwright._spmd import dtensors
from shardwright._weights import collective
from shardwright._weights.stored import Box, Stored, Whole

ROOT = "_shardwright_root"  # An attribute of the modules that need `root_of`.


class Types(NamedTuple):
    """Of a tensor that `apply` may store in yet another."""

    given: torch.dtype  # Before `apply`.
    computed: torch.dtype


def note(x: Tensor, types: Types, name: str) -> None:
    """These stay with the tensor when the model is copied, or its modules are renamed."""
    vars(x).update(_shardwright_types=tuple(types), _shardwright_name=name)


def types_of(x: Tensor) -> Types:
    return Types(*vars(x).get("_shardwright_types", (x.dtype, x.dtype)))


def planned_name(x: Tensor) -> str:
    """The plan's name for it, or for a parameter whose stages it shares. Empty if it has none."""
    return str(vars(x).get("_shardwright_name", ""))


def note_root(root: nn.Module, modules: Iterable[nn.Module]) -> None:
    for module in (each for each in modules if ROOT in vars(each)):
        vars(module)[ROOT] = (root,)


def root_of(module: nn.Module) -> nn.Module:
    """The model that the plan was applied to, of which this is a part."""
    root: nn.Module = vars(module)[ROOT][0]
    return root


def has_shards(model: nn.Module) -> bool:
    return any(isinstance(x, DTensor) for x in model.parameters())


def box_of(x: DTensor) -> Box:
    x = dtensors.in_group(x)
    box, at = [range(size) for size in x.shape], x.device_mesh.get_coordinate() or ()
    for placement, ways, index in zip(x.placements, x.device_mesh.shape, at, strict=True):
        if isinstance(placement, Shard):
            chunk = -(-len(box[placement.dim]) // ways)
            box[placement.dim] = box[placement.dim][chunk * index : chunk * (index + 1)]
    return tuple(slice(each.start, max(each.start, each.stop)) for each in box)


def fill(x: Tensor, stored: Stored) -> None:
    """Reads only what this rank has of x."""
    if not isinstance(x, DTensor):
        stored.fill(x.detach(), tuple(slice(0, size) for size in x.shape))
    elif not (shard := dtensors.shard_of(x)).is_meta:
        stored.fill(shard, box_of(x))
    torch.autograd.graph.increment_version(x)


def state_like(parameter: Tensor, whole: Tensor) -> Tensor:
    """A copy of some of an optimizer's state, laid out as its parameter is."""
    if not isinstance(parameter, DTensor) or whole.dim() != parameter.dim():
        return whole.clone()
    like = parameter.detach()
    if whole.shape == like.shape:
        own = torch.empty_like(like, dtype=whole.dtype)
    else:  # Such as Adafactor's number for each row.
        own = like.new_zeros(whole.shape, dtype=whole.dtype)
    fill(own, Whole.of(whole))
    return own


def _completed(x: Tensor) -> Tensor:
    if not (isinstance(x, DTensor) and any(each.is_partial() for each in x.placements)):
        return x
    return x.redistribute(placements=[Replicate() if p.is_partial() else p for p in x.placements])


def _sent_box(x: Tensor) -> Box | None:
    """Of the ranks that have the same elements, only the first sends them."""
    if not isinstance(x, DTensor):
        return None
    own = dtensors.in_group(x)
    places = zip(own.placements, own.device_mesh.get_coordinate() or (), strict=True)
    is_first = dtensors.is_first_owner(x) and all(p.is_shard() or i == 0 for p, i in places)
    return box_of(x) if is_first and own._local_tensor.numel() else None


def _transfer(operation: Callable[..., dist.Work | None], x: Tensor, peer: int) -> None:
    """As a batch, NCCL makes no communicator for the pair."""
    for work in dist.batch_isend_irecv([dist.P2POp(operation, x.view(-1).view(torch.uint8), peer)]):
        work.wait()


def _send(x: DTensor, dtype: torch.dtype) -> None:
    shard = dtensors.shard_of(x)
    sent = torch.empty(shard.shape, dtype=dtype, device=x.device_mesh.device_type)
    _transfer(dist.isend, sent.copy_(shard), 0)


def _collect(x: Tensor, dtype: torch.dtype, senders: Mapping[int, Box]) -> Tensor:
    """On rank 0."""
    if not isinstance(x, DTensor):
        return x.detach().to("cpu", dtype, copy=True)
    whole, received = torch.empty(x.shape, dtype=dtype, device="cpu"), 0
    for rank, box in senders.items():
        part = arriving = whole[box]
        if rank == 0:
            arriving = dtensors.shard_of(x)
        else:
            if not part.is_contiguous() or x.device_mesh.device_type != "cpu":
                arriving = torch.empty(part.shape, dtype=dtype, device=x.device_mesh.device_type)
            _transfer(dist.irecv, arriving, rank)
        part.copy_(arriving)
        received += part.numel()
    if received != whole.numel() and dist.get_backend() != "fake":
        raise InternalError(f"the shards have {received} of a tensor's {whole.numel()} elements")
    return whole


def stream_to_first(
    tensors: Mapping[str, Tensor],
    dtypes: Mapping[str, torch.dtype],
    take: Callable[[dict[str, Tensor]], object],
    groups: Sequence[Sequence[str]] | None = None,
) -> None:
    """Rank 0 `take`s the whole tensors on its CPU, one group at a time; by default one by one.
    Every other rank holds no more than a copy of one shard."""
    tensors = {name: _completed(x.detach()) for name, x in tensors.items()}
    own = {name: box for name, x in tensors.items() if (box := _sent_box(x)) is not None}
    boxes, failure = collective.to_first(own), None
    for group in groups or [[name] for name in tensors]:
        found = {}
        for name in group:
            x = tensors[name]
            if collective.is_first():
                senders = {rank: each[name] for rank, each in enumerate(boxes) if name in each}
                found[name] = _collect(x, dtypes[name], senders)
            elif name in own and isinstance(x, DTensor):
                _send(x, dtypes[name])
        try:
            if found and failure is None:
                take(found)
        except Exception as error:  # The others go on sending.
            failure = error
    collective.raise_on_all(failure)


@contextlib.contextmanager
def unsharded(
    model: nn.Module, values: Mapping[str, Tensor], dtype: torch.dtype | None = None
) -> Iterator[dict[str, state.Held]]:
    """Inside, the model is a plain one of the types that it had before `apply`, or of `dtype`. The
    tensors that have no `values` are on the meta device."""

    def make(held: state.Held) -> Tensor:
        x = held.get()
        cast = dtype and x.is_floating_point() and (held.is_parameter or x.dim() > 1)
        own = values.get(held.name)
        if own is None:
            own = torch.empty(x.shape, dtype=dtype if cast else types_of(x).given, device="meta")
        return nn.Parameter(own, x.requires_grad) if held.is_parameter else own

    with state.replaced(model, make) as tensors:
        yield tensors
