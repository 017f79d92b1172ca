"""Every strategy of every rule that ATen reaches, with real numbers on simulated ranks."""

import copy
import functools

import pytest
import simulation
import torch
from operator_cases import CASES, Case
from random_plans import list_strategies
from torch import fx
from torch.utils import _pytree as pytree

import shardwright as sw
from shardwright._capture.arguments import Call
from shardwright._capture.capture import capture_module
from shardwright._capture.lowerings import pointwise
from shardwright._capture.state import held_tensors
from shardwright._runtime.micro_batches import MicroBatch
from shardwright._runtime.op_context import Site, Writer
from shardwright._spmd.layout import Layout, Mesh

ONE = Mesh(("x",), (1,))
MESHES = [Mesh(("x",), (3,)), Mesh(("x", "y"), (2, 2))]


@functools.cache
def captured_case(name):
    model, batch = Case(name), torch.zeros(11)
    call = Call.of(model, (batch,), None, None, None, None, {}, False, False)
    return model, capture_module(model, call)


def run_kernel(op, rank, layouts, inputs):
    writer, count = Writer(rank), len(op.inputs)
    dtypes = [[value.dtype for value in values] for values in (op.inputs, op.outputs)]
    site = Site(writer, 0, layouts[:count], layouts[count:], *dtypes)
    writer.graph.output(op.kernel(site, *[writer.item(writer.given, i) for i in range(count)]))
    interpreter = fx.Interpreter(torch.nn.Module(), graph=writer.graph)
    return pytree.tree_leaves(
        interpreter.run(torch.tensor(0), None, writer.tensors, MicroBatch(), inputs)
    )


def run_whole(op, inputs):
    layouts = [Layout.whole(value.shape, ONE) for value in op.inputs + op.outputs]
    return run_kernel(op, simulation.World(ONE).ranks[0], layouts, inputs)


def evaluate_whole(model, captured):
    """Every value of the graph, on one rank."""
    values = {
        x: held_tensors(model)[x.name].get() if x.data is None else x.data
        for x in captured.parameters + captured.constants
    }
    for op in captured.ops:
        values |= zip(op.outputs, run_whole(op, [values[x] for x in op.inputs]), strict=True)
    return values


def cotangent(x):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(2)).to(x.dtype)


def gradients(results, cotangents, inputs):
    pairs = [(y, c) for y, c in zip(results, cotangents, strict=True) if y.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    found = iter(
        torch.autograd.grad(
            [y for y, _ in pairs], wanted, [c for _, c in pairs], materialize_grads=True
        )
    )
    return [next(found) if x.requires_grad else None for x in inputs]


@pytest.mark.parametrize("name", CASES)
def test_the_translation_computes_what_pytorch_does(name):
    model, captured = captured_case(name)
    warnings = sw.inspect(sw.Graph._of(captured.to_dict()))["warnings"]
    assert len(warnings) == name.startswith("experts")  # That their load is even.
    values, reference = evaluate_whole(model, captured), copy.deepcopy(model)
    found, wanted = [values[x] for x in captured.results], pytree.tree_leaves(reference(None))
    torch.testing.assert_close(found, wanted, rtol=1e-9, atol=1e-9)
    back = [cotangent(y) for y in wanted]
    torch.testing.assert_close(
        gradients(found, back, list(model.parameters())),
        gradients(wanted, back, list(reference.parameters())),
        rtol=1e-8,
        atol=1e-8,
    )
    for buffer, value in captured.new_buffers.items():
        if value in values:
            torch.testing.assert_close(values[value], reference.get_buffer(buffer))


def check_strategy(op, inputs, mesh, texts):
    operands = op.inputs + op.outputs
    layouts = [Layout.parse(text, x.shape, mesh) for text, x in zip(texts, operands, strict=True)]
    ins, outs = layouts[: len(inputs)], layouts[len(inputs) :]
    inputs = [x.detach().requires_grad_(v.trained) for x, v in zip(inputs, op.inputs, strict=True)]
    wanted = run_whole(op, inputs)
    # Only a batch norm's first result has a gradient; the others are its running statistics.
    back = [cotangent(y) * (op.type != "batch_norm" or i == 0) for i, y in enumerate(wanted)]
    wanted_gradients = gradients(wanted, back, inputs)
    shards = [
        simulation.distribute(x.detach(), own, "P") for x, own in zip(inputs, ins, strict=True)
    ]
    returned = [simulation.distribute(c, own, "R") for c, own in zip(back, outs, strict=True)]

    def on_rank(rank):
        own = [
            s[rank.at].clone().requires_grad_(x.requires_grad)
            for s, x in zip(shards, inputs, strict=True)
        ]
        results = run_kernel(op, rank, layouts, own)
        return results, gradients(results, [each[rank.at] for each in returned], own)

    world = simulation.World(mesh)
    found = dict(zip([rank.at for rank in world.ranks], world.run(on_rank), strict=True))
    tolerance = 1e-5 if any(x.dtype == torch.float32 for x in operands) else 1e-8
    for i, (y, layout) in enumerate(zip(wanted, outs, strict=True)):
        own = {at: results[i].detach() for at, (results, _) in found.items()}
        simulation.assert_is(own, y.detach(), layout, "P", tolerance)
    for i, (gradient, layout) in enumerate(zip(wanted_gradients, ins, strict=True)):
        if gradient is not None:
            own = {at: each[i] for at, (_, each) in found.items()}
            simulation.assert_is(own, gradient, layout, "R", tolerance)


@pytest.mark.parametrize("name", CASES)
def test_every_strategy_matches_in_value_and_gradient(name):
    model, captured = captured_case(name)
    values, graph = evaluate_whole(model, captured), sw.Graph._of(captured.to_dict())
    for mesh in MESHES:
        listed = list_strategies(graph, mesh.sizes, [op.name for op in captured.ops], "--no-fusion")
        for op in captured.ops:
            assert listed[op.name]
            for strategy in listed[op.name]:
                texts = [each["layout"] for each in strategy["inputs"] + strategy["outputs"]]
                try:
                    check_strategy(op, [values[x] for x in op.inputs], mesh, texts)
                except Exception as error:
                    raise AssertionError(f"{op.name} on {mesh.sizes}: {texts}") from error


def test_the_check_rejects_a_wrong_strategy():
    model, captured = captured_case("activations")
    relu = captured.ops[0]
    with pytest.raises(AssertionError):
        check_strategy(relu, [model.x0], MESHES[0], ["P", "P"])
    with pytest.raises(AssertionError):  # The value is right, and the gradient is not.
        check_strategy(relu, [model.x0], MESHES[0], ["I", "R"])


def test_the_cases_reach_every_type_that_a_lowering_gives(cli):
    reached = {op.type for name in CASES for op in captured_case(name)[1].ops}
    known = {op["name"] for op in cli.json("ops")["ops"]}
    named = {name for names in pointwise.NAMED.values() for name in names}
    assert reached | named <= known

    wanted = """
    causal_conv chunked_scan gated_delta_rule selective_scan
    add_n argmax argmin attention average_pool batch_norm cast clip concat conv conv_transpose
    cross_entropy cumsum dropout einsum elementwise embedding expand experts flip gather
    gather_elements group_norm grouped_linear hard_swish layer_norm linear log_softmax matmul
    max_pool pad reduce reduce_log_sum_exp reduce_max reduce_mean reduce_min reduce_sum reshape
    resize rms_norm roll rotary_embedding scale scatter_elements slice softmax split stop_gradient
    tile top_k transpose triangle complex_elementwise complex_mul fft search_sorted
    """
    assert sorted(reached - named) == sorted(wanted.split())
