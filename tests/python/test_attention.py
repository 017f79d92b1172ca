"""Attention in tiles and round a ring, against the softmax of every score."""

import contextlib
import math
import random
from unittest import mock

import pytest
import simulation
import torch
from checkout import THOROUGH
from test_strategies import run_kernel
from torch._subclasses.fake_tensor import FakeTensorMode

from shardwright._capture.ir import Op, Value
from shardwright._runtime.kernels import attention, ring, tile_kernels, tiles
from shardwright._runtime.kernels.tiles import Attention
from shardwright._spmd.layout import Layout, Mesh

CASES = 1500 if THOROUGH else 80
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def by_definition(spec, q, k, v, marks=None, sinks=None, kept=1):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    rows, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    rows = rows[:, None]
    seen = (keys <= rows) | (not spec.causal)
    seen = seen & (rows - keys < (spec.window or math.inf))
    seen = seen & (rows // spec.chunk == keys // spec.chunk) if spec.chunk else seen
    if marks is not None and marks.dtype == torch.int64:
        seen = seen & (marks.mT // 2 == marks // 2) & (marks % 2 == 0)
    elif marks is not None:
        seen = seen & marks
    scores = q @ k.mT * spec.scale
    weights = ((scores / spec.softcap).tanh() * spec.softcap if spec.softcap else scores).exp()
    weights = weights * seen
    total = weights.sum(3, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return weights / torch.where(total == 0, 1, total) * kept @ v


def drawn(seed, lengths=(1, 23), sizes=(3, 4)):
    """An Attention, and its inputs."""
    draw, length = random.Random(seed), random.Random(seed).randint(*lengths)
    torch.manual_seed(seed)
    causal = draw.random() < 0.8
    reach = {draw.choice(["window", "chunk"]): draw.randint(1, length)} if seed % 2 else {}
    spec = Attention(causal, 0, 0.0, 0.3, 0, draw.choice([0, 0, 1.5]), draw.random() < 0.3)
    spec = spec._replace(**reach) if causal else spec
    heads = draw.choice([1, 2])
    shapes = [(2, 2, length, sizes[0]), (2, heads, length, sizes[0])]
    shapes.append((2, heads, length, draw.choice(sizes)))
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    flips = (torch.rand(2, 2, 1, 1, length) < draw.choice([0, 3, 9]) / length).cumsum(4)
    valid = (flips[0] + draw.randint(0, 1) * (torch.arange(2).view(2, 1, 1, 1))) % 2 == 0
    inputs += draw.choice([[], [valid], [flips[1] * 2], [flips[1] % 3 * 2 + ~valid]])
    return spec, inputs + [torch.randn(2, dtype=torch.float64, requires_grad=True)] * spec.sinks


def wanted_of(spec, inputs):
    """The result, a gradient for it, and those of the trained inputs."""
    marks = next((x for x in inputs if not x.is_floating_point()), None)
    y = by_definition(spec, *inputs[:3], marks, inputs[-1] if spec.sinks else None)
    back = torch.randn_like(y)
    return y.detach(), back, torch.autograd.grad(y, [x for x in inputs if x.requires_grad], back)


def check(seed, mesh, rings):
    spec, inputs = drawn(seed)
    y, back, gradients = wanted_of(spec, inputs)
    values = [Value(tuple(x.shape), x.dtype, "input") for x in (*inputs, y)]
    op = Op("attention", values[:-1], values[-1:], {}, attention.attention(spec), "")
    states = ["S(2)", *["S(2)" if rings else "R"] * 2, *["R"] * (len(inputs) - 3), "S(2)"]
    layouts = [
        Layout.parse(",".join([state] * len(mesh.sizes)), x.shape, mesh)
        for state, x in zip(states, values, strict=True)
    ]

    def on_rank(rank):
        own = [
            simulation.shard(x.detach(), layout, rank.at).clone().requires_grad_(x.requires_grad)
            for x, layout in zip(inputs, layouts, strict=False)
        ]
        (found,) = run_kernel(op, rank, layouts, own)
        returned = simulation.shard(back, layouts[-1], rank.at)
        return found.detach(), *torch.autograd.grad(
            found, [x for x in own if x.requires_grad], returned
        )

    world = simulation.World(mesh)
    found = dict(zip([rank.at for rank in world.ranks], world.run(on_rank), strict=True))
    trained = [layout for x, layout in zip(inputs, layouts, strict=False) if x.requires_grad]
    for i, (x, layout) in enumerate(zip([y, *gradients], [layouts[-1], *trained], strict=True)):
        simulation.assert_is({at: own[i] for at, own in found.items()}, x, layout, "R")


@contextlib.contextmanager
def small_tiles(launch_scores):
    with (
        mock.patch.multiple(tiles, _FEWEST_ROWS=2, _MOST_ROWS=3),
        mock.patch.dict(tiles._LAUNCH_SCORES, cpu=launch_scores),
    ):
        yield


@pytest.mark.parametrize("launch_scores", [1e-3, 1e9], ids=["by document", "by bias"])
def test_any_mask_on_any_split_of_any_length(launch_scores):
    meshes = [Mesh(("x",), (n,)) for n in (1, 2, 3)] + [Mesh(("x", "y"), (2, 2))]
    with small_tiles(launch_scores):
        for seed in range(CASES // 2):
            check(seed, meshes[seed // 2 % 4], rings=seed % 5 < 3)


def test_every_step_of_a_causal_ring_is_equal_work_for_all_ranks():
    runs = ring.traded([[range(n, n + 8)] for n in range(0, 40, 8)])
    for step in range(5):
        scores = {
            sum(k <= q for rows in own for q in rows for keys in runs[i - step] for k in keys)
            for i, own in enumerate(runs)
        }
        assert scores == {36 if step == 0 else 32}


def attended(spec, inputs, seed=0):
    q, k, v, *rest = inputs
    sinks = rest.pop() if spec.sinks else None
    masks = [*rest, *(x.cpu() for x in rest if not x.is_floating_point())]
    return ring.attend(torch.tensor(seed), q, k, v, sinks, *masks, spec=spec, shards=None, stream=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_dropout_drops_the_same_weights_going_backward(device):
    spec = Attention(True, 5, 0.4, 0.3)
    q, k = (torch.randn(2, 2, 16, 16, device=device, requires_grad=True) for _ in "qk")
    v, marks = torch.randn_like(q, requires_grad=True), torch.arange(16, device=device) // 7 * 2
    marks, eye = marks.expand(2, 1, 1, 16), torch.eye(16, device=device).repeat(2, 2, 1, 1)
    with small_tiles(1e9):
        kept = (attended(spec, [q, k, eye, marks]) != 0) / 0.6
        found = attended(spec, [q, k, v, marks])
        gradients = torch.autograd.grad(found.square().sum(), [q, k, v])
    assert 0.5 < (kept != 0).sum() / (by_definition(spec, q, k, eye, marks) != 0).sum() < 0.7
    wanted = by_definition(spec, q, k, v, marks, kept=kept)
    expected = torch.autograd.grad(wanted.square().sum(), [q, k, v])
    torch.testing.assert_close((found, *gradients), (wanted, *expected), rtol=1e-3, atol=1e-3)


def test_a_trained_bias_has_the_gradient_of_its_own_dropout():
    inputs = [torch.randn(1, 2, 3, 3, dtype=torch.float64, requires_grad=True) for _ in "qkvb"]

    def attend(q, k, v, bias, dropout=0.4):
        spec = Attention(False, 0, dropout, 0.5)
        return ring.attend(torch.tensor(5), q, k, v, None, bias, spec=spec, shards=None, stream=1)

    assert not torch.allclose(attend(*inputs), attend(*inputs, dropout=0.0))
    assert torch.autograd.gradcheck(attend, inputs)


def test_a_finite_bias_that_hides_every_key_weighs_them_alike():
    inputs = [torch.randn(1, 2, 5, 4, requires_grad=True) for _ in "qkv"]
    bias = torch.zeros(1, 1, 5, 5).index_fill_(2, torch.tensor(1), torch.finfo().min)
    found = attended(Attention(False, 0, 0.0, 0.5, softcap=2.0), [*inputs, bias])
    wanted = attention.modified_attention(*inputs, bias, None, 0.5, 2.0)
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y.square().sum(), inputs)) for y in (found, wanted))
    )


@pytest.mark.parametrize("kernel", [tile_kernels.Flash(), tile_kernels.Efficient()], ids=type)
def test_a_gpus_kernels_take_what_they_are_given(kernel):
    flashes = isinstance(kernel, tile_kernels.Flash)
    with FakeTensorMode():
        q, k, v, bias = (
            torch.empty(shape, dtype=torch.bfloat16, device="cuda")
            for shape in [(2, 4, 37, 16), *[(2, 2, 37, 16)] * 2, (2, 1, 1, 37)]
        )
        x = tile_kernels.Operands(q, k, v, None if flashes else bias, True, 5 * flashes, 0.5, 0.1)
        y, sums, *_ = kernel.forward(x)
        found = kernel.backward(x, y, y, sums)
    assert (y.shape, sums.shape, sums.dtype) == (q.shape, q.shape[:3], torch.float32)
    assert [each.shape for each in found] == [q.shape, k.shape, v.shape]


@NEEDS_GPU
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("launch_scores", [1, 10**12], ids=["by document", "by bias"])
def test_a_gpus_kernels_give_the_softmax(dtype, launch_scores):
    for seed in range(40):
        spec, inputs = drawn(seed, (50, 700), (32, 32, 32, 64))
        y, back, gradients = wanted_of(spec, inputs)
        own = [
            x.detach().to("cuda", dtype).requires_grad_() if x.requires_grad else x.cuda()
            for x in inputs
        ]
        with mock.patch.dict(tiles._LAUNCH_SCORES, cuda=launch_scores):
            found = attended(spec, own)
            returned = torch.autograd.grad(
                found, [x for x in own if x.requires_grad], back.to(found)
            )
        for x, wanted in zip((found, *returned), (y, *gradients), strict=True):
            error = (x.detach().to(wanted) - wanted).norm()
            assert error <= (0.05 if dtype.itemsize == 2 else 1e-3) * (wanted.norm() + 1), seed
