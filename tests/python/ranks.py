"""Real ranks, and what runs on them."""

import collections
import contextlib
import functools
import inspect
import re
import weakref

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import shardwright as sw
import shardwright._runtime.apply  # noqa: F401  Or each rank would import it.
from shardwright._capture import reuse
from shardwright._runtime import matching, processes

close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6)


def whole(tensors):
    pairs = tensors.items() if isinstance(tensors, dict) else tensors
    return {
        n: (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone() for n, x in pairs
    }


def whole_gradients(model):
    return whole((n, p.grad) for n, p in model.named_parameters() if p.grad is not None)


_last_capture = collections.deque(maxlen=1)


def capture_before_forking(function):
    """If it applies one plan to one module, its ranks then share a capture, as after sw.plan."""
    if not inspect.isfunction(function):
        return
    with contextlib.suppress(ValueError, sw.Error):  # The ranks meet any error for themselves.
        held = inspect.getclosurevars(function).nonlocals.values()
        (plan,) = (x for x in held if isinstance(x, sw.Plan))
        (model,) = (x for x in held if isinstance(x, torch.nn.Module))
        if "capture" in plan._fields and plan._kept is None:
            _last_capture.append(reuse.capture(model, matching.call_of(plan).varied()))


def on_ranks(size, function):
    """Each rank's result, from gloo processes on loopback."""
    capture_before_forking(function)
    return processes.run(function, size, timeout=600)


@contextlib.contextmanager
def as_fake_rank(rank, size):
    """One rank of a group whose collectives do nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


class Collectives(TorchDispatchMode):
    """Counts what reaches the dispatcher, by kind, group size and the bytes of the full buffer."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if func.namespace == "c10d":  # Not functional, as a pipeline's sends are.
            self.counts[func._opname, 2, sum(x.nbytes for x in pytree.tree_leaves(args[0]))] += 1
        elif "c10d" in func.namespace and func._opname not in (
            "wait_tensor",
            "_wrap_tensor_autograd",
        ):
            kind = re.sub("(_into)?(_tensor|_single)?(_coalesced)?_?$", "", func._opname)
            size = dist.distributed_c10d._resolve_process_group(args[-1]).size()
            sizes = (sum(x.nbytes for x in pytree.tree_leaves(own)) for own in (args[0], result))
            self.counts[kind, size, max(sizes)] += 1
        return result


def planned_collectives(plan, rank=0):
    """Those of that rank of the pipeline."""
    counts, fields = collections.Counter(), plan.to_dict()
    stages = fields.get("pipeline", {"stages": [{"rank": 0}]})["stages"]
    for each in (x for x in fields["collectives"] if stages[x["stage"]]["rank"] == rank):
        size = torch.Size(plan.mesh[axis] for axis in each["axes"]).numel()
        kind = each["kind"].removeprefix("KIND_").lower()
        if kind == "send_recv":  # A step of a ring is an all-to-all with one peer for each rank.
            kind, size = ("send", 2) if "pp" in each["axes"] else ("all_to_all", size)
        counts[kind, size, int(each["bytes"])] += each["count"]
    return counts


class LiveBytes(TorchDispatchMode):
    """The most bytes that tensors' storages hold at once, from when they are made until freed."""

    def __init__(self, *existing):
        super().__init__()
        self.live, self.peak, self.seen = 0, 0, set()
        self.on_meta = all(x.is_meta for x in pytree.tree_leaves(existing))
        self.add(existing)

    def add(self, tree):
        for tensor in pytree.tree_leaves(tree):
            # What other stages own is on the meta device.
            if not isinstance(tensor, torch.Tensor) or (tensor.is_meta and not self.on_meta):
                continue
            local = getattr(tensor, "_local_tensor", tensor)
            on_host = getattr(getattr(local, "shard", local), "on_host", False)
            storage = local.untyped_storage()
            if storage._cdata not in self.seen:
                self.seen.add(storage._cdata)
                size = 0 if on_host else storage.nbytes()
                self.live += size
                weakref.finalize(storage, self._free, storage._cdata, size)
        self.peak = max(self.peak, self.live)

    def uncounted(self, allocate):
        """For what would be in the host's memory, if this were an accelerator."""

        def elsewhere(*args, **kwargs):
            with _disable_current_modes():
                storage = (made := allocate(*args, **kwargs)).untyped_storage()
            self.seen.add(storage._cdata)
            weakref.finalize(storage, self._free, storage._cdata, 0)
            return made

        return elsewhere

    def _free(self, key, size):
        self.seen.remove(key)
        self.live -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if not any(type(x).__name__ == "FakeTensor" for x in pytree.tree_leaves(result)):
            self.add(result)
        return result
