"""One plan serves every smaller batch and length, and arguments that come and go."""

import contextlib
import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import DECODER, Net, build
from ranks import LiveBytes, as_fake_rank, close, on_ranks, whole_gradients
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree

import shardwright as sw
from shardwright._client import binary


def tokens(batch, seq, seed=1):
    ids = torch.randint(53, (batch, seq), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.where(ids > 9, -100)}


def step(model, inputs):
    model.zero_grad()
    loss = model(**inputs)["loss"]
    loss.backward()
    return loss.detach(), whole_gradients(model)


@contextlib.contextmanager
def counting():
    """Gives a function that tells how often a model was traced, and the planner was called."""
    with (
        mock.patch.object(torch.export, "export", wraps=torch.export.export) as export,
        mock.patch.object(binary, "run", wraps=binary.run) as run,
    ):
        yield lambda: (export.call_count, run.call_count)


@contextlib.contextmanager
def alone(model, example, **options):
    """Applies a plan on one rank. Gives a copy of the model as it was, and `counting`."""
    plan = sw.evaluate(model, example, cluster="1xH100", layout="dp=1", **options)
    plain = copy.deepcopy(model)
    with as_fake_rank(0, 1):
        plan.apply(model)
        with counting() as counts:
            yield plain, counts


class Decoder(nn.Module):
    """As people write one by hand. It divides by its sizes, and also returns its scores."""

    def __init__(self, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(53, 8), nn.Linear(8, 53)
        self.places = nn.Parameter(torch.randn(8, 8))
        self.layers = nn.ModuleList(nn.Linear(8, 24) for _ in range(layers))
        self.double()

    def forward(self, input_ids, labels):
        batch, length = input_ids.shape
        x = self.embed(input_ids) + self.places[:length]
        for layer in self.layers:
            q, k, v = layer(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + y.transpose(1, 2).reshape(batch, length, 8)
        scores = self.head(x)
        loss = functional.cross_entropy(scores[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss + self.extra(x, batch, length), "scores": scores}

    def extra(self, x, batch, length):
        return x.square().mean() + x.sum() / (batch * length)


class Plain(Decoder):
    def extra(self, x, batch, length):
        return 0


LAYOUTS = ["dp=2,tp=2,sp=1,zero=3", "dp=2,cp=2,micro=2,recompute=full", "pp=2,dp=2,micro=1"]


def test_smaller_batches_are_served_with_no_capture_and_no_search():
    options = {"cluster": "4xH100", "keep_outputs": True, "batch": 8, "seq": 8}
    plain, models = Decoder(), [Decoder() for _ in LAYOUTS]
    plans = [
        sw.evaluate(model, tokens(1, 3), layout=layout, **options)
        for model, layout in zip(models, LAYOUTS, strict=True)
    ]

    def run(model, inputs):
        model.zero_grad()
        result = model(**inputs)
        result["loss"].backward()
        return result["loss"], model.embed.weight.grad, model.places.grad, result["scores"]

    def on_rank():
        for plan, model in zip(plans, models, strict=True):
            whole, rows = plan.apply(model), copy.deepcopy(model)
            with counting() as counts:
                # With the whole batch, and then with rows that the first ranks lack.
                for model, (batch, seq) in [(whole, (7, 5)), (rows, (7, 8)), (rows, (2, 3))]:
                    inputs, own = tokens(batch, seq), plan.batch_rows()
                    own = slice(*(max(n - 8 + batch, 0) for n in (own.start, own.stop)))
                    own = own if model is rows else slice(None)
                    *wanted, scores = run(plain, inputs)
                    loss, *gradients, found = run(model, {n: x[own] for n, x in inputs.items()})
                    close([loss, *(x.full_tensor() for x in gradients)], wanted)
                    close(found, scores[own])
            assert counts() == (0, 0)

    on_ranks(4, on_rank)


def test_arguments_come_and_go():
    model, inputs = build("llama")
    plan = sw.evaluate(model, inputs, cluster="1xH100", layout="micro=2")

    def calls(batch, seq):
        short, places = tokens(batch, seq), torch.arange(seq)
        mask = (places < torch.tensor([[seq], [2], [3]])[:batch]).long()
        packed = {"position_ids": places[None] % 3, "use_cache": False}
        padded = {"attention_mask": mask, "use_cache": True, "num_items_in_batch": seq}
        return [short | padded, short | packed, short]

    wanted = [[step(model, each) for each in calls(*own)] for own in [(3, 5), (2, 6)]]
    with as_fake_rank(0, 1):
        plan.apply(model)
        close([step(model, each) for each in calls(3, 5)], wanted[0])
        with counting() as counts:
            close([step(model, each) for each in calls(2, 6)], wanted[1])
    assert counts() == (0, 0)


def padded_together(parts):
    longest, fills = max(each["labels"].shape[1] for each in parts), {"labels": -100}
    return {
        name: torch.cat(
            [
                functional.pad(x[name], (0, longest - x[name].shape[1]), value=fills.get(name, 0))
                for x in parts
            ]
        )
        for name in parts[0]
    }


def test_ranks_may_feed_different_lengths():
    llama, options = build("llama")[0], {"cluster": "2xH100", "keep_outputs": True}
    cases = [(Plain(), "zero=3,micro=1", "scores"), (llama, "tp=2", "logits")]
    plans = [sw.evaluate(x, tokens(4, 8), layout=own, **options) for x, own, _ in cases]
    other = Decoder()
    mixing = sw.evaluate(other, tokens(4, 8), layout="tp=2", **options)

    def on_rank():
        for (plain, _, key), plan in zip(cases, plans, strict=True):
            plain, model = copy.deepcopy(plain), plan.apply(plain, feed="rows")
            for shapes in [[(2, 8), (2, 4)], [(1, 3), (2, 6)], [(2, 5), (0, 1)]]:
                parts = [tokens(*shape, seed) for seed, shape in enumerate(shapes)]
                own = parts[dist.get_rank()]
                close(step(model, own), step(plain, padded_together(parts)))
                found = model(**own)[key]
                if len(found):
                    close(found, plain(**own)[key])
        model = mixing.apply(other, feed="rows")
        with pytest.raises(sw.PlanMismatchError, match="pad it to one length on all ranks"):
            model(**tokens(2, 4 + dist.get_rank()))

    on_ranks(2, on_rank)


def test_a_batch_of_one_runs_through_an_interleaved_pipeline():
    model, plain = Decoder(4), Decoder(4)
    plan = sw.evaluate(model, tokens(4, 8), cluster="2xH100", layout="pp=2,vpp=2,micro=1")

    def on_rank():
        applied = plan.apply(model)
        close(step(applied, tokens(1, 5)), step(plain, tokens(1, 5)))
        with counting() as counts:
            close(step(applied, tokens(1, 7)), step(plain, tokens(1, 7)))
        assert counts() == (0, 0)

    on_ranks(2, on_rank)


def test_an_encoder_and_a_decoder_have_lengths_of_their_own():
    model, inputs = build("t5")
    with alone(model.eval(), inputs) as (plain, counts):
        for source, target in [(7, 4), (3, 6)]:
            own = tokens(3, source) | {"labels": tokens(3, target)["labels"]}
            close(step(plain, own), step(model, own))
        assert counts() == (0, 0)
        for target in (3, 6):
            own = tokens(3, 5) | {"labels": tokens(3, target)["labels"]}
            own["decoder_input_ids"] = tokens(3, target)["input_ids"]
            close(step(model, own), step(plain, own))
        assert counts()[0] == 1


def test_a_masked_encoder_is_not_captured_for_each_length():
    model, _ = build("t5")

    def masked(source):
        mask = torch.arange(source).expand(3, -1) < torch.tensor([[source], [3], [2]])
        return tokens(3, source) | {"attention_mask": mask.long(), "labels": tokens(3, 5)["labels"]}

    with alone(model.eval(), masked(9)) as (plain, counts):
        for source in (7, 4):
            close(step(plain, masked(source)), step(model, masked(source)))
        assert counts() == (0, 0)


def positions(x):
    return torch.arange(x.shape[1])


def attend(x, mask):
    return functional.scaled_dot_product_attention(*[x[:, None]] * 3, attn_mask=mask)


# With the captures that lengths from 8 down to 2 take, after the one at 9.
SIZED = {
    "branch": (lambda x: x * 2 if x.shape[1] < 6 else x + 1, 1),
    "is an int": (lambda x: x * x.shape[1] if isinstance(x.shape[1], int) else x, 0),
    "table from the end": (lambda x: x * positions(x).flip(0)[:, None], 0),
    "even only at first": (lambda x: x * (positions(x) < 2 * x.shape[1] - 5)[:, None], 1),
    "read of positions": (lambda x: x * 3 if positions(x).max() > 3 else x, 1),
    "filled": (lambda x: x + torch.full((1,), x.shape[1]) / x.shape[1] ** 0.5, 0),
    "causal only at first": (
        lambda x: attend(x, positions(x) <= positions(x)[:, None] + (x.shape[1] < 9)),
        1,
    ),
    "len": (lambda x: x.reshape(len(x), -1) / len(x[0]), 0),
    "last": (lambda x: x[:, -1] + x.narrow(1, 0, 1).sum(1), 0),
}


@pytest.mark.parametrize("name", SIZED)
def test_code_that_depends_on_the_length_is_followed(name):
    function, captures = SIZED[name]
    model = Net(lambda self, x: function(self.linear(x)))
    with alone(model, torch.zeros(3, 9, 6)) as (plain, counts):
        for length in (5, 2, 8, 3, 7, 4, 6, 9):
            x = torch.randn(2, length, 6)
            close(plain(x), model(x))
        assert counts()[0] == captures


def test_a_loop_over_the_length_is_captured_for_each_with_a_warning():
    model = Net(lambda self, x: sum(self.linear(x[:, i]) * i for i in range(x.shape[1])))
    with alone(model, torch.zeros(2, 6, 6)) as (plain, _):
        inputs = [torch.randn(2, length, 6) for length in (2, 3, 4)]
        with pytest.warns(UserWarning, match=r"counts on x.shape\[1\] == 6"):
            close([plain(x) for x in inputs], [model(x) for x in inputs])


def test_images_may_be_smaller():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1))
    with alone(model, torch.zeros(4, 3, 12, 12)) as (plain, counts):
        for shape in [(3, 3, 12, 12), (2, 3, 9, 11), (4, 3, 7, 6)]:
            x = torch.randn(shape)
            close((plain(x), plain[1].running_var), (model(x), model[1].running_var))
        assert counts()[0] == 1


def test_a_larger_input_is_refused_with_the_remedy():
    model = Plain()
    with alone(model, tokens(2, 3), batch=4, seq=6):
        with pytest.raises(sw.PlanMismatchError, match=r"at most \[4, 6\].*a larger seq="):
            model(**tokens(2, 7))
        with pytest.raises(sw.PlanMismatchError, match="at most 4; plan with a larger batch="):
            model(**tokens(5, 6))


class DeviceBytes(LiveBytes):
    def add(self, tree):
        super().add([x for x in pytree.tree_leaves(tree) if getattr(x, "is_meta", False)])


@pytest.mark.parametrize("layout", ["dp=2,tp=2,sp=1,zero=3", "dp=2,cp=2,micro=2"])
def test_a_smaller_batch_takes_no_more_memory_than_the_planned_one(layout):
    model, _ = build("gemma2", torch.float32)
    plan = sw.evaluate(model, tokens(8, 64), cluster="4xH100", layout=layout)
    peaks = []
    with as_fake_rank(0, 4), DeviceBytes() as memory:
        plan.apply(model, device="meta", feed="batch")
        for shape in [(8, 64), (8, 63), (7, 64), (5, 61), (8, 62), (2, 9), (8, 64)]:
            memory.peak = 0
            model(**tokens(*shape)).loss.backward()
            model.zero_grad()
            peaks.append(memory.peak)
    assert 0 < max(peaks[1:]) <= 1.01 * peaks[0] <= plan.peak_memory_bytes


def test_apply_takes_the_capture_of_the_plan_unless_the_model_has_changed():
    for changes, captures in [(False, 1), (True, 2)]:
        model, x = Net(lambda self, x: self.linear(x) * self.gain, gain=2), torch.randn(4, 6)
        with as_fake_rank(0, 1), counting() as counts:
            plan = sw.plan(model, x, cluster="1xH100")
            model.gain += changes
            wanted = model(x[:3])
            close(plan.apply(model)(x[:3]), wanted)
            assert counts()[0] == captures


def test_a_plan_does_not_keep_its_model_alive():
    model = Plain()
    plan = sw.evaluate(model, tokens(2, 3), cluster="1xH100", layout="dp=1")
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert weight() is None
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_one_compilation_serves_every_other_length():
    model, graphs = Plain(1), []
    plan = sw.evaluate(model, tokens(4, 8), cluster="2xH100", layout="zero=3")

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def on_rank():
        plain = copy.deepcopy(model)
        compiled = torch.compile(plan.apply(model, feed="rows"), backend=backend)
        for length in (7, 4, 6, 5):
            parts = [tokens(2, length - rank, rank) for rank in range(2)]
            loss, _ = step(compiled, parts[dist.get_rank()])
            close((loss, whole_gradients(model)), step(plain, padded_together(parts)))
        return sum("run_program" in graph.code for graph in graphs)

    assert on_ranks(2, on_rank) == [1, 1]


def test_the_number_of_logits_to_keep_may_change_at_every_call():
    with mock.patch.dict(DECODER, num_hidden_layers=1):
        model, _ = build("llama")
    with alone(model, {"input_ids": tokens(2, 8)["input_ids"], "logits_to_keep": 3}) as (
        plain,
        counts,
    ):
        for count in (3, 2, 5, 4, 9):
            inputs = {"input_ids": tokens(2, 7)["input_ids"], "logits_to_keep": count}
            close(model(**inputs).logits, plain(**inputs).logits)
        assert counts()[0] == 1


def test_a_saved_plan_whose_graph_has_no_symbols_serves_other_lengths():
    model, plain = Plain(1), Plain(1)
    graph = sw.capture(model, tokens(4, 8))  # At this length, it reads all of `places`.
    plan = sw.Plan.from_dict(sw.evaluate(graph, cluster="1xH100", layout="dp=1").to_dict())
    with as_fake_rank(0, 1):
        plan.apply(model)
        close(step(model, tokens(3, 5)), step(plain, tokens(3, 5)))
        with counting() as counts:
            close(step(model, tokens(4, 7)), step(plain, tokens(4, 7)))
    assert counts() == (0, 0)
