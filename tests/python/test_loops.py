"""What training loops and modules do besides a plain step, against the unsharded model."""

import copy

import pytest
import torch
from models import Net
from ranks import as_fake_rank, close, on_ranks, whole, whole_gradients
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torch.utils.checkpoint import checkpoint

import shardwright as sw

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


def alike(model, loop, layout="zero=3", ranks=2):
    """`loop(model, rows)` gives the same sharded as unsharded, where `rows` are all."""
    job = {"cluster": f"{ranks}xH100"}
    if len(X) % ranks:  # Only a search takes a batch that does not divide.
        plan = sw.plan(model, X, **job, fix=f"{layout},dp={ranks},micro_batches=1")
    else:
        plan = sw.evaluate(model, X, **job, layout=layout)
    found = on_ranks(ranks, lambda: loop(plan.apply(model), list(plan.batch_rows())))
    close(found, [loop(model, list(range(len(X))))] * ranks, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("ranks", [2, 3])
def test_results_without_a_batch_get_every_ranks_gradient(ranks):
    def forward(net, x):
        y = net.linear(x)
        return y, net.temperature.exp(), net.prototypes * 2, y.mean(0).expand(4, 5), y.T.cumprod(0)

    def loop(model, rows):
        y, temperature, prototypes, means, columns = model(X[rows])
        assert (prototypes.shape, means.shape, columns.shape) == ((4, 5), (4, 5), (5, len(rows)))
        ((y @ (prototypes + means).T * temperature).square().mean() + columns.mean()).backward()
        return whole_gradients(model)

    parameters = {"temperature": torch.zeros(()), "prototypes": torch.randn(4, 5)}
    alike(Net(forward, **{k: nn.Parameter(x) for k, x in parameters.items()}), loop, ranks=ranks)


def test_a_head_that_the_loss_leaves_out_gets_no_gradient():
    def loop(model, rows):
        model(X)[0].sum().backward()
        assert model.head.weight.grad is None
        return whole_gradients(model)

    alike(Net(lambda net, x: (net.linear(x), net.head(x)), head=nn.Linear(6, 2)), loop)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fresh_gradient_lies_as_its_unevenly_split_parameter(compiled):
    model = Net(
        lambda net, x: (x[:, :, None] * net.block).sum(), block=nn.Parameter(torch.ones(2, 1, 6, 5))
    )
    plan = sw.plan(model, X, cluster="2xH100", pin={"block": "S(3)"})

    def on_rank():
        plan.apply(model)
        loss = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(X)
        model.zero_grad()
        loss.backward()
        assert model.block.grad.placements == model.block.placements
        return model.block.grad.full_tensor()

    close(on_ranks(2, on_rank)[0], X.sum(0)[:, None].expand(2, 1, 6, 5))


def test_a_copy_has_weights_of_its_own():
    def loop(model, rows):
        average = torch.optim.swa_utils.AveragedModel(model)
        frozen = copy.deepcopy(model).eval()
        model(X).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return [each(X).detach() for each in (model, frozen, average)]

    alike(Net(lambda net, x: net.linear(x)), loop)


def test_checkpointing_a_sharded_model_repeats_its_dropout():
    model = Net(lambda net, x: F.dropout(F.linear(x, net.linear.weight), 0.5))
    plan = sw.evaluate(model, X, cluster="2xH100", layout="dp=2")

    def on_rank():
        total = checkpoint(plan.apply(model), X, use_reentrant=False).sum()
        total.backward()
        weight = model.linear.weight
        close((weight * weight.grad).sum().full_tensor(), total)  # It is linear in the weight.

    on_ranks(2, on_rank)


def test_a_compiled_model_switches_to_eval():
    model = Net(lambda net, x: F.dropout(net.linear(x), 0.5, net.training))
    plan = sw.evaluate(model, X, cluster="2xH100", layout="zero=3")

    def on_rank():
        compiled = torch.compile(plan.apply(model), backend="aot_eager", fullgraph=True)
        compiled(X).sum().backward()
        return compiled.eval()(X).detach()

    close(on_ranks(2, on_rank), [model.eval()(X).detach()] * 2)


def test_synchronized_and_spectral_norms_train():
    def loop(model, rows):
        model(X).square().sum().backward()
        return whole_gradients(model), whole(model.named_buffers())

    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 5))
    members = {"norm": nn.SyncBatchNorm(5), "spectral": spectral}
    alike(Net(lambda net, x: net.norm(net.linear(x)) * net.spectral(x), **members), loop)


def test_a_transformer_with_a_target_mask_verifies():
    torch.manual_seed(0)
    model, mask = nn.Transformer(6, 2, 1, 1, 8, batch_first=True), torch.ones(3, 3).triu(1).bool()
    inputs = {"src": torch.randn(4, 2, 6), "tgt": torch.randn(4, 3, 6), "tgt_mask": mask}
    result = sw.verify(model, inputs, sw.evaluate(model, inputs, cluster="2xH100", layout="tp=2"))
    assert result.ok, result.reason


def test_a_named_device_is_the_ranks_own():
    model = Net(lambda net, x: net.linear(x.cuda()).to("cuda:1") + torch.arange(5, device="cuda"))
    plan = sw.plan(model, X, cluster="1xH100")
    close(on_ranks(1, lambda: plan.apply(model)(X).detach()), [model.linear(X) + torch.arange(5)])


def test_an_index_out_of_range_is_an_error():
    model = Net(lambda net, x: net.linear.weight[x[:, 0].long(), x[:, 1].long()])
    plan = sw.plan(model, X, cluster="1xH100")
    with as_fake_rank(0, 1):
        plan.apply(model)(X.clamp(-1, 1))
        with pytest.raises((IndexError, RuntimeError), match="out of range"):
            model(torch.tensor([0.0, 7, 0, 0, 0, 0]).expand(4, 6))


def test_a_meta_buffer_that_no_checkpoint_holds_must_be_initialized():
    with torch.device("meta"):
        model = Net(lambda net, x: net.linear(x) * net.mask, mask=torch.ones(5, dtype=torch.bool))
    plan = sw.plan(model, X, cluster="1xH100")
    with as_fake_rank(0, 1):
        with pytest.raises(sw.BadInputError, match="nothing initializes 'mask'"):
            plan.apply(model)
        assert plan.apply(model, init=lambda net: net.mask.fill_(True)).mask.all()


def test_a_graph_remembers_that_it_is_for_inference():
    model = Net(lambda net, x: net.linear(x))
    assert sw.verify(model, X, sw.plan(sw.capture(model, X, inference=True), cluster="2xH100")).ok
    with pytest.raises(sw.BadInputError, match="captured for training"):
        sw.plan(sw.capture(model, X), cluster="2xH100", inference=True)


@pytest.mark.parametrize(
    ("function", "options", "text"),
    [
        (lambda net, x: x, {"batch_dim": "1"}, "batch_dim is '1'"),
        (lambda net, x: x, {"rules": ["a->a"]}, "rules is a list"),
        (lambda net, x: x.to(torch.uint16).float(), {}, "computes in torch.uint16"),
        (lambda net, x: x + net.state[0].add_(x.sum()), {}, "use register_buffer"),
    ],
)
def test_bad_modules_and_keywords_are_refused(function, options, text):
    with pytest.raises(sw.BadInputError, match=text):
        sw.capture(Net(function, state=[torch.zeros(6)]), X, **options)
