"""A GPU of PyTorch's fake tensors, which have a device but no values. The CPU's stay real.

It shows tensors that meet on the wrong device, and where the host would wait for the device. It
changes the process for good, so use it in one of its own.
"""

import collections
import functools
import heapq
import itertools
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
DEVICE = torch.device("cuda", 0)
_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor)


class _Gpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.fake, self.may_wait = FakeTensorMode(allow_non_fake_inputs=True), True

    def _has(self, x):
        if isinstance(x, torch.device):
            return x.type == "cuda"
        return isinstance(x, FakeTensor) and x.fake_mode is self.fake

    def wait(self, *reason):
        if not self.may_wait:
            raise RuntimeError(f"the host waits for the device: {reason}")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind not in _PLAIN for kind in types):
            return NotImplemented
        if not any(map(self._has, pytree.tree_leaves((args, kwargs)))):
            return func(*args, **kwargs | ({"pin_memory": False} if "pin_memory" in kwargs else {}))
        if func.namespace == "aten" and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        if func in (aten._local_scalar_dense.default, aten.equal.default):
            self.wait(func)
            return torch.ones((), dtype=args[0].dtype).item()
        if func is aten.copy_.default and args[0].device != args[1].device:
            if not (len(args) > 2 and args[2]):
                self.wait(func)
            return args[0] if args[0].is_cuda else args[0].zero_()
        target = kwargs.get("device") if func is aten._to_copy.default else None
        moves = target and target.type not in (args[0].device.type, "meta")
        if moves and not kwargs.get("non_blocking"):
            self.wait(func)
        with self.fake:
            result = func(*args, **kwargs)
        return pytree.tree_map_only(FakeTensor, _real_unless_cuda, result)


def _real_unless_cuda(x):
    if x.is_cuda:
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).zero_()


def _call(node, gradients):
    """The gradients of those of its inputs that need one."""
    if isinstance(node, BackwardCFunction):
        if getattr(node, "materializes", True):
            gradients = [
                torch.zeros(form.shape, dtype=form.dtype, device=DEVICE) if x is None else x
                for x, form in zip(gradients, node._input_metadata, strict=True)
            ]
        found, needed = node.apply(*gradients), node.needs_input_grad
    else:
        found, needed = node(*gradients), [x is not None for x, _ in node.next_functions]
    return itertools.compress(found if isinstance(found, tuple | list) else [found], needed)


@torch.no_grad()
def _run_backward(roots, gradients, keeps, creates, inputs, *rest, accumulate_grad, **more):
    """Autograd's own engine asks the driver for streams. This takes the nodes in the same order."""
    edges = [x if isinstance(x, GradientEdge) else get_gradient_edge(x) for x in (*roots, *inputs)]
    waiting, open_nodes = collections.Counter(), list({x.node for x in edges[: len(roots)]})
    seen, arrived, ready, order = set(open_nodes), {}, [], itertools.count()
    while open_nodes:
        for node, _ in open_nodes.pop().next_functions:
            waiting[node] += 1
            if node is not None and node not in seen:
                seen.add(node)
                open_nodes.append(node)

    def deliver(node, index, x):
        own = arrived.setdefault(node, [None] * len(node._input_metadata))
        if x is not None:
            form = node._input_metadata[index]
            x = (x if x.shape == tuple(form.shape) else x.sum_to_size(form.shape)).to(form.dtype)
            own[index] = x if own[index] is None else own[index] + x

    for edge, x in zip(edges, gradients, strict=False):
        deliver(edge.node, edge.output_nr, x)
    ready = sorted((-x._sequence_nr(), next(order), x) for x in arrived if not waiting[x])
    wanted = {edge.node for edge in edges[len(roots) :]}
    while ready:
        node = heapq.heappop(ready)[2]
        if node in wanted or (not accumulate_grad and not node.next_functions):
            continue
        found = _call(node, arrived.pop(node))
        following = [edge for edge in node.next_functions if edge[0] is not None]
        for (after, index), x in zip(following, found, strict=True):
            deliver(after, index, x)
            waiting[after] -= 1
            if not waiting[after]:
                heapq.heappush(ready, (-after._sequence_nr(), next(order), after))
    return tuple(
        arrived[x.node][x.output_nr] if x.node in arrived else None for x in edges[len(roots) :]
    )


@functools.cache
def install():
    gpu = _Gpu()
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    nothing = ("_lazy_init", "set_device", "manual_seed", "set_rng_state", "get_rng_state")
    own = dict.fromkeys(nothing, lambda *args, **kwargs: None) | {
        "Stream": mock.Mock,
        "Event": mock.Mock,
        "stream": mock.MagicMock(),
        "current_stream": mock.Mock(),
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "is_initialized": lambda: True,
        "get_device_capability": lambda device=None: (9, 0),
        "synchronize": gpu.wait,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "may_wait", mode != "error"),
    }
    vars(torch.cuda).update(own)
    dist.get_default_backend_for_device = lambda device: "fake"
    torch.autograd._engine_run_backward = _run_backward
    FunctionCtx.set_materialize_grads = lambda ctx, value: setattr(ctx, "materializes", value)
    gpu.__enter__()
