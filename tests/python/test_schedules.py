"""The order of each rank's passes: in the trace, in PyTorch's schedules, and as it runs."""

import json

import pytest
import torch
from ranks import close, on_ranks, whole_gradients
from torch import nn
from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops
from torch.utils.flop_counter import FlopCounterMode

import shardwright as sw
from shardwright._runtime import deferral, offload, pipeline, staged, weight_gradients
from shardwright._runtime.micro_batches import MicroBatch

KINDS = {
    "forward": "FORWARD",
    "backward": "FULL_BACKWARD",
    "input gradient": "BACKWARD_INPUT",
    "weight gradient": "BACKWARD_WEIGHT",
}
CONFIG = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 12, "vocab_size": 64}


def order_of(actions):
    parts = [part for each in actions if each for part in each.sub_actions or [each]]
    passes = [(x.stage_index, x.computation_type.name, x.microbatch_index) for x in parts]
    return [each for each in passes if each[1] in KINDS.values()]


def traced(plan):
    events = json.loads(plan.export("trace"))["traceEvents"]
    found = [[] for _ in range(plan.world_size)]
    for each in sorted((x for x in events if x["name"] in KINDS), key=lambda x: x["ts"]):
        if "args" in each:
            place = each["args"]
            found[each["pid"]].append((place["stage"], KINDS[each["name"]], place["micro_batch"]))
    return found


@pytest.mark.parametrize(("ranks", "count"), [(2, 4), (3, 9), (4, 8), (4, 10)])
@pytest.mark.parametrize(
    ("schedule", "chunks", "name"),
    [
        ("1f1b", 2, "Interleaved1F1B"),
        ("1f1b", 3, "Interleaved1F1B"),
        ("zero-bubble", 2, "InterleavedZeroBubble"),
        ("zbv", 2, "ZBVZeroBubble"),
        ("dualpipev", 2, "DualPipeV"),
    ],
)
def test_each_rank_runs_its_passes_in_pytorchs_order(write, schedule, chunks, name, ranks, count):
    layout = {"pp": ranks, "vpp": chunks, "micro": 1, "schedule": schedule}
    plan = sw.evaluate(write(CONFIG), cluster=f"{ranks}xH100", batch=count, seq=8, layout=layout)
    assert traced(plan) == [order_of(own) for own in get_schedule_ops(name, ranks, count, chunks)]


@pytest.mark.parametrize(
    ("schedule", "chunks"),
    [
        ("1f1b", 1),
        ("1f1b", 2),
        ("zero-bubble", 1),
        ("zero-bubble", 2),
        ("zbv", 2),
        ("dualpipev", 2),
    ],
)
@pytest.mark.parametrize(("ranks", "count"), [(2, 4), (3, 9), (5, 10)])
def test_no_rank_waits_for_ever_where_a_send_blocks(write, schedule, chunks, ranks, count):
    layout = {"pp": ranks, "vpp": chunks, "micro": 1, "schedule": schedule}
    plan = sw.evaluate(write(CONFIG), cluster=f"{ranks}xH100", batch=count, seq=8, layout=layout)
    exported = json.loads(plan.export("schedule"))
    places = [stage["rank"] for stage in exported["stages"]]
    passes = pipeline.passes_of(exported)
    for own in (passes, [x for x in passes if x.kind is pipeline.Kind.FORWARD]):
        posted = [
            [x if isinstance(x, pipeline.Message) else x.gives(len(places)) for x in actions]
            for actions in pipeline.actions(own, places)
        ]
        left = [[x for x in each if x and places[x.stage] != places[x.sender]] for each in posted]
        while any(left):
            firsts = [each[0] for each in left if each]
            met = {x for x in firsts if firsts.count(x) == 2}
            assert met
            left = [each[1:] if each and each[0] in met else each for each in left]


@pytest.mark.parametrize("schedule", ["zero-bubble", "zbv", "dualpipev"])
def test_the_passes_that_run_are_the_traces_with_the_weights_products_apart(schedule):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))).double()
    model[2][0].weight.requires_grad_(False)
    x = torch.randn(12, 8).double()
    layout = {"pp": 2, "vpp": 2, "micro": 2, "schedule": schedule}
    plan = sw.evaluate(model, x, cluster="2xH100", layout=layout)

    def on_rank():
        ran = []

        def note(name):
            method = getattr(staged.Run, name)

            def noting(run, stage, index, *more):
                with FlopCounterMode(display=False) as counter:
                    result = method(run, stage, index, *more)
                ran.append((stage, name, index, counter.get_total_flops() // (2 * 2 * 8 * 8)))
                return result

            setattr(staged.Run, name, noting)

        loss = plan.apply(model)(x).square().mean()
        for name in ("forward", "backward", "finish_backward"):
            note(name)
        loss.backward()
        return ran, whole_gradients(model)

    def expected(stage, kind, index):
        """Each stage is one layer. The first has no input's gradient, and the third no weight's."""
        inputs, weights = int(stage != 0), int(stage != 2)
        name, products = {
            "FORWARD": ("forward", 1),
            "FULL_BACKWARD": ("backward", inputs + weights),
            "BACKWARD_INPUT": ("backward", inputs),
            "BACKWARD_WEIGHT": ("finish_backward", weights),
        }[kind]
        return stage, name, index, products

    found = on_ranks(2, on_rank)
    model(x).square().mean().backward()
    for (ran, gradients), wanted in zip(found, traced(plan), strict=True):
        assert ran == [expected(*each) for each in wanted]
        close(gradients, whole_gradients(model))


aten = torch.ops.aten


@pytest.mark.parametrize(
    ("target", "shape", "arguments", "waits"),
    [
        (aten.linear.default, (4, 3), lambda w, new: (new(2, 5, 3), w, new(4)), True),
        (aten.linear.default, (4,), lambda w, new: (new(2, 3), new(4, 3), w), False),
        (aten.matmul.default, (3, 4), lambda w, new: (new(3), w), True),
        (aten.matmul.default, (1, 3, 4), lambda w, new: (new(2, 6, 5, 3), w), True),
        (aten.matmul.default, (4, 3), lambda w, new: (w, new(2, 3, 5)), True),
        (aten.matmul.default, (3,), lambda w, new: (new(2, 3), w), False),
        (aten.addmm.default, (3, 4), lambda w, new: (new(4), new(2, 3), w), True),
        (
            aten.einsum.default,
            (2, 3, 4),
            lambda w, new: ("...hi,hio->...ho", [new(5, 2, 3), w]),
            True,
        ),
        (aten.einsum.default, (1, 4), lambda w, new: ("io,bi->bo", [w, new(5, 3)]), True),
        (aten.einsum.default, (3, 4), lambda w, new: ("io,bi->bo", [w, new(5, 1)]), True),
        (aten.einsum.default, (3, 4), lambda w, new: ("io,bi->b", [w, new(5, 3)]), False),
        (
            aten.convolution.default,
            (4, 2, 3),
            lambda w, new: (new(2, 4, 9), w, new(4), [2], [1], [1], False, [0], 2),
            True,
        ),
        (
            aten.convolution.default,
            (4, 2, 3),
            lambda w, new: (new(2, 4, 9), w, None, [2], [1], [1], True, [1], 1),
            True,
        ),
    ],
)
def test_a_weights_gradient_is_the_same_if_it_waits(target, shape, arguments, waits):
    weight, micro_batch = torch.randn(shape).requires_grad_(), MicroBatch(cuts=[])

    def given(own):
        torch.manual_seed(0)
        return arguments(own, torch.randn)

    (wanted,) = torch.autograd.grad(target(*given(weight)).sin().sum(), weight)
    cut = deferral.cut(weight, micro_batch)
    assert bool(weight_gradients.of(target, cut, given(cut))) == waits
    deferral.call(target, *given(cut)).sin().sum().backward()
    assert weight.grad is None
    deferral.resume(micro_batch.cuts)
    close(weight.grad, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("share", "moved"), [(0.01, 8), (0.17, 40), (0.5, 128), (0.56, 136), (1, 232)]
)
def test_a_block_offloads_its_share_in_whole_tensors(monkeypatch, share, moved):
    buffers, make = [], offload.host_buffer
    monkeypatch.setattr(offload, "host_buffer", lambda x: buffers.append(make(x)) or buffers[-1])
    block = offload.Block(share=share, device=torch.device("cpu"))
    tensors = [torch.randn(n) for n in (16, 2, 32, 8)]
    tensors.append(tensors[2].view(4, 8).T[1:])
    packed = [block.pack(x) for x in tensors]
    block.send()
    block.release()
    assert sum(x.nbytes for x in buffers) == moved
    close([x.unpack() for x in packed], tensors, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(("schedule", "rows"), [("schedule=dualpipev", 1), ("vpp=2", 5)])
def test_a_batch_that_is_captured_anew_need_not_suit_the_schedule(schedule, rows):
    class Network(nn.Sequential):
        def forward(self, x):
            return super().forward(x * 2 if int(x.shape[1]) < 3 else x)

    torch.manual_seed(0)
    model = Network(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))).double()
    x = torch.randn(8, 5, 8).double()
    plan = sw.evaluate(model, x, cluster="2xH100", layout=f"pp=2,micro=1,{schedule}")

    def gradients(model):
        model(x[:rows, :2]).sum().backward()
        return whole_gradients(model)

    found = on_ranks(2, lambda: gradients(plan.apply(model, feed="batch")))
    close(found, [gradients(model)] * 2)
