"""`generate` on a sharded model.

A step's graph has no cache of keys and values, and every rank must run it alike. So each rank runs
the model's own Python on its own prompts instead, with whole weights. Those that fit beside the
training state are gathered once, and the others at each use.
"""

import collections
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from shardwright._capture import fingerprint, peft, state
from shardwright._errors import BadInputError
from shardwright._plan import Plan
from shardwright._runtime import forward, randomness
from shardwright._spmd import dtensors
from shardwright._weights import collective, on_demand, shards

_SHARE_FOR_WEIGHTS = 0.5  # Of the spare memory. The rest is for the cache and the activations.
_FINISHED = sys.maxsize


def _spare_bytes(plan: Plan, device: torch.device) -> int:
    """What the plan's limit leaves between two steps, if the device still has that much."""
    cost = plan._fields["cost"]
    lasting = ("parameter_bytes", "gradient_bytes", "optimizer_state_bytes")
    spare = int(cost["memory_limit_bytes"]) - sum(int(cost["memory"][key]) for key in lasting)
    if device.type == "cpu":
        return spare
    module = torch.get_device_module(device)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return int(min(spare, module.mem_get_info(device)[0] + cached))


def _gathered_bytes(x: DTensor) -> int:
    dtype = shards.types_of(x).computed
    return 0 if dtensors.is_whole(x) and x.dtype == dtype else x.numel() * dtype.itemsize


def _gather(x: DTensor) -> Tensor:
    return on_demand.gather(x, shards.types_of(x).computed)


class _Requests:
    """Gathers weights for ranks that may each want another, or none any more. In each round all
    ranks gather the one that the rank which is furthest behind wants."""

    def __init__(self, tensors: Sequence[DTensor], device: torch.device) -> None:
        self._tensors, self._device = tensors, device
        self._uses = [0] * len(tensors)
        # A loop over experts takes turns with two stacks of them.
        self._recent: collections.deque[tuple[int, Tensor]] = collections.deque(maxlen=2)

    def _agree(self, wanted: int) -> int | None:
        least = torch.tensor(wanted, device=self._device)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return None if int(least) == _FINISHED else int(least) % len(self._tensors)

    def get(self, index: int) -> Tensor:
        if found := [x for own, x in self._recent if own == index]:
            return found[0]
        self._uses[index] += 1
        while (chosen := self._agree(self._uses[index] * len(self._tensors) + index)) != index:
            _gather(self._tensors[chosen or 0])
        if len(self._recent) == self._recent.maxlen:
            self._recent.popleft()
        self._recent.append((index, _gather(self._tensors[index])))
        return self._recent[-1][1]

    def serve_others(self) -> None:
        self._recent.clear()
        while self._tensors and (chosen := self._agree(_FINISHED)) is not None:
            _gather(self._tensors[chosen])


@contextlib.contextmanager
def _whole_weights(model: nn.Module, budget: float, device: torch.device) -> Iterator[int]:
    """Gives the bytes of those that stay. Whatever happens to the modules inside is undone."""
    sharded = {name: x for name, x in model.named_parameters() if isinstance(x, DTensor)}
    passing: dict[str, int] = {}
    for name in sorted(sharded, key=lambda name: _gathered_bytes(sharded[name])):
        budget -= (size := _gathered_bytes(sharded[name]))
        if budget < 0 and size:
            passing[name] = len(passing)
    requests = _Requests([sharded[name] for name in passing], device)

    def make(held: state.Held) -> Tensor:
        x = held.get()
        if not isinstance(x, DTensor):
            return x.clone()
        if held.name not in passing:
            return nn.Parameter(_gather(x), requires_grad=False)
        fetch = functools.partial(requests.get, passing[held.name])
        own: Tensor = on_demand.OnDemand(x, shards.types_of(x).computed, fetch)
        return own

    stance = torch.compiler.set_stance("force_eager") if passing else contextlib.nullcontext()
    with stance, state.replaced(model, make):
        try:
            peft.replace_parametrizations(model)
            yield sum(_gathered_bytes(x) for name, x in sharded.items() if name not in passing)
        except Exception:
            requests.serve_others()
            raise
        requests.serve_others()


def _bytes_on(device: torch.device, x: Any, seen: set[int]) -> int:
    """Of the tensors in a forward's result, its cache among them."""
    if id(x) in seen or isinstance(x, nn.Module | type):
        return 0
    seen.add(id(x))
    if isinstance(x, Tensor):
        return x.nbytes if x.device == device else 0
    inside = x if isinstance(x, dict | list | tuple) else getattr(x, "__dict__", ())
    parts = inside.values() if isinstance(inside, dict) else inside
    return sum(_bytes_on(device, part, seen) for part in parts)


@contextlib.contextmanager
def _cache_within(model: nn.Module, room: float, device: torch.device) -> Iterator[None]:
    """How long the samples get is known only as they grow."""

    def check(module: nn.Module, args: Any, result: Any) -> None:
        if not torch.compiler.is_compiling() and (size := _bytes_on(device, result, set())) > room:
            raise BadInputError(
                f"generate's cache and logits have grown to {size:,} bytes, and the plan's memory "
                f"limit leaves {int(room):,}; give each call fewer prompts, beams or "
                "max_new_tokens, or plan with more memory"
            )

    with contextlib.ExitStack() as hooks:
        for module in (each for each in model.modules() if hasattr(type(each), "generate")):
            hooks.enter_context(module.register_forward_hook(check))
        yield


def generate(model: nn.Module, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    root = shards.root_of(model)
    sharded = forward.of(root)
    plan, device, dtype = (
        sharded.factory.plan,
        sharded.factory.rank.device,
        sharded.factory.call.dtype,
    )
    if (assistant := kwargs.get("assistant_model")) and shards.has_shards(assistant):
        raise BadInputError("the assistant_model is sharded; give each rank a whole one")
    collective.meet("generate")
    if kwargs.get("synced_gpus"):
        kwargs["synced_gpus"] = False  # A rank that has finished waits anyway.

    def moved(x: Tensor) -> Tensor:
        return x.to(device, dtype if dtype and x.is_floating_point() else x.dtype)

    given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    prompts = [(tuple(x.shape), fingerprint.tensor_digest(x)) for x in given]
    args = tuple(moved(x) if isinstance(x, Tensor) else x for x in args)
    kwargs = {key: moved(x) if isinstance(x, Tensor) else x for key, x in kwargs.items()}
    own = prompts, plan.batch_rows()
    said = collective.from_all((own, _spare_bytes(plan, device), randomness.state_of(device)))
    # Ranks that must feed a step the same data must also sample the same.
    as_one = not sharded.feeds_rows and all(each[0][0] == prompts for each in said)
    generator = next(each[2] for each in said if as_one or each[0] == own)
    spare = min(each[1] for each in said)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        collective.failing_together(),
        randomness.following(generator, device),
        _whole_weights(model, _SHARE_FOR_WEIGHTS * spare, device) as held,
        _cache_within(model, spare - held if plan.fits else math.inf, device),
    ):
        if root in model.modules():
            forward.uninstall(root)
            if sharded.own_forward:
                vars(root)["forward"] = sharded.own_forward
        return usual(*args, **kwargs)
