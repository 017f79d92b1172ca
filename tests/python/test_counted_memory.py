"""What a training loop does around a step stays within the plan's memory."""

import copy

import models
import pytest
import torch
import transformers as hf
from checkout import slow
from ranks import LiveBytes, as_fake_rank, close, on_ranks, whole_gradients
from torch import nn

import shardwright as sw
from shardwright._runtime import offload

SHARDED = ("zero=3,micro=1", "zero=1,micro=1", "zero=3")


class Wide(nn.Module):
    """Its state is nearly all of its memory."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(24))
        )

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}


@pytest.mark.parametrize(
    "layout", ["pp=2,micro=2", *(pytest.param(x, marks=slow) for x in SHARDED)]
)
def test_accumulating_and_any_adamw_take_the_plans_memory(layout):
    model, x = Wide(), torch.randn(4, 128)
    plan = sw.evaluate(model, x, cluster="2xH100", layout=layout)

    def on_rank():
        optimizer = torch.optim.AdamW(plan.apply(model).parameters(), foreach=True)
        with LiveBytes(list(model.parameters())) as live:
            sw.step(model, x, optimizer)
            for _ in range(2):
                (model(x)["loss"] / 4).backward()
            for _ in range(2):
                sw.step(model, x, loss_fn=lambda result: result["loss"] / 4)
            optimizer.step()
        return live.peak

    assert 0.85 < max(on_ranks(2, on_rank)) / plan.peak_memory_bytes < 1.05


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "dp=2,micro=1"),
        (2, "pp=2,micro=2"),
        pytest.param(2, "dp=2,micro=1,zero=2", marks=slow),
        pytest.param(4, "pp=2,micro=1,zero=1,schedule=zbv", marks=slow),
    ],
)
def test_gradients_add_up_in_place_whatever_the_loop_does(ranks, layout):
    model, batches = models.Stack().double(), [models.stack_inputs(i) for i in range(3)]
    plan = sw.evaluate(model, batches[0], cluster=f"{ranks}xH100", layout=layout)

    def loop(model, step):
        found = []
        for inputs, scale in zip(batches * 2, (0.5, 0.5, 0.5, 0.5, 2, 2), strict=True):
            step(model, inputs, loss_fn=lambda result, scale=scale: scale * result["loss"])
        found.append(whole_gradients(model))
        model(**batches[0])  # No backward pass follows.
        found.append(whole_gradients(model))
        (gain,) = torch.autograd.grad(model(**batches[1])["loss"], [model.gain])
        model(**batches[1])["loss"].backward(inputs=[model.embed.weight])
        hook = model.gain.register_hook(lambda gradient: 2 * gradient)
        model(**batches[2])["loss"].backward()
        hook.remove()
        for _ in range(2):  # The second call of the model is not the loss.
            step(model, batches[0], loss_fn=lambda result: 2 * result["loss"])
        step(model, batches[0], loss_fn=lambda _: 2 * model(**batches[1])["loss"])
        found.append(whole_gradients(model))
        for inputs in batches:
            loss = model(**inputs)["loss"]
            model.zero_grad()
            loss.backward()
        return *found, whole_gradients(model), gain.item()

    wanted = loop(copy.deepcopy(model), lambda m, x, loss_fn: loss_fn(m(**x)).backward())
    close(on_ranks(ranks, lambda: loop(plan.apply(model), sw.step)), [wanted] * ranks)


@pytest.mark.parametrize("layout", [pytest.param("dp=2", marks=slow), "dp=2,micro=16"])
def test_a_plan_for_the_whole_batch_counts_its_gathered_results(layout):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 512)), torch.randn(256, 8)
    options = {"cluster": "2xH100", "layout": layout, "optimizer": "sgd"}
    plan, by_rows = (sw.evaluate(model, x, feed=feed, **options) for feed in ("batch", None))
    tight = sw.evaluate(model, x, memory=f"{by_rows.peak_memory_bytes + 8}B", **options)

    def on_rank():
        refusing = tight.apply(copy.deepcopy(model))
        assert refusing(x[:8]).shape == (8, 512)
        with pytest.raises(sw.PlanMismatchError, match="plan with feed='batch'"):
            refusing(x)
        plan.apply(model)
        with LiveBytes(list(model.parameters())) as live:
            y = model(x)
            y.backward(torch.ones_like(y))
        return live.peak

    assert by_rows.peak_memory_bytes < (peak := max(on_ranks(2, on_rank))) * 0.8
    assert 0.7 < peak / plan.peak_memory_bytes < 1.03
    assert plan.step_seconds > by_rows.step_seconds


def test_a_plan_for_rows_makes_room_for_the_results_of_the_whole_batch():
    layers = (nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(6))
    model, x = nn.Sequential(*layers, nn.Linear(16, 32)), torch.randn(1024, 16)
    job = {"cluster": "2xH100", "layout": "dp=2", "optimizer": "sgd"}
    limit = sw.evaluate(model, x, **job).peak_memory_bytes
    plan = sw.evaluate(model, x, memory=f"{limit}B", **job)

    def step(model):
        with LiveBytes(list(model.parameters())) as live:
            y = model(x)
            y.backward(torch.ones_like(y))
        return (y.detach(), whole_gradients(model)), live.peak

    def on_rank():
        step(plan.apply(model))  # It captures the model again.
        model.zero_grad()
        return step(model)

    for found, peak in on_ranks(2, on_rank):
        close(found, step(copy.deepcopy(model))[0], rtol=1e-4, atol=1e-4)
        assert peak < 1.03 * limit < limit + 2 * 1024 * 32 * 4  # The results, and their gradient.


def test_the_host_has_room_for_sums_of_gradients_and_for_pinned_weights():
    model, x, count = nn.Linear(48, 32, bias=False), torch.randn(8, 48), 48 * 32
    graph = sw.capture(model, x, dtype="bf16")

    def host_bytes(layout):
        return sw.evaluate(graph, cluster="2xH100", layout=layout).host_memory_bytes

    assert host_bytes("dp=2,offload=optimizer") == (12 + 4) * count
    assert host_bytes("dp=2,offload=parameters") == 4 * count + 4096
    assert host_bytes("zero=1,offload=parameters") == 4 * count // 2 + 4096 + 2048
    for size in (1, 3 << 20, (5 << 30) - 1, 123456789):
        pieces = offload._pinned_sizes(size)
        assert sum(pieces) == size
        assert sum(1 << (x - 1).bit_length() for x in pieces) < 1.02 * size


def test_offloaded_activations_come_back_whole_from_their_pieces(monkeypatch):
    monkeypatch.setattr(offload, "_SMALL_BYTES", 0)
    x, block = torch.randn(37, 11), offload.Block(share=1, device=torch.device("cpu"))
    packed = block.pack(x.clone()[1:])
    block.send()
    block.release()
    assert len(packed.storage._host) > 2
    assert torch.equal(packed.unpack(), x[1:])


class Head(nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.head, self.reduction = nn.Linear(1024, 32768, bias=False, device="meta"), reduction

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.head(x), labels, reduction=self.reduction).sum()


def test_a_fused_loss_that_multiplies_again_is_estimated_so():
    inputs = torch.zeros(8192, 1024), torch.zeros(8192, dtype=torch.long)

    def seconds(reduction, dtype):
        job = {"cluster": "1xH100", "layout": "fused_loss=1", "dtype": dtype, "optimizer": "sgd"}
        return sw.evaluate(Head(reduction), inputs, **job).step_seconds

    once = seconds("sum", "bf16")  # The input has no gradient, so that is two products.
    assert all(1.2 < seconds(*x) / once < 1.5 for x in [("none", "bf16"), ("sum", "f16")])


@pytest.mark.parametrize("layout", ["devices=2+1,zero=3+0", "groups=replicas,zero=1+0"])
def test_each_group_of_devices_holds_what_its_plan_says(layout):
    model, x = Wide(), torch.randn(192, 128)
    options = {"cluster": "2xH100+1xA100-80GB", "optimizer": "sgd", "feed": "batch"}
    plan = sw.evaluate(model, x, layout=f"{layout},micro_batches=6", **options)
    for rank, group in zip((0, 2), plan.to_dict()["allocation"]["groups"], strict=True):
        with as_fake_rank(rank, 3):
            own = plan.apply(copy.deepcopy(model))
            with LiveBytes(list(own.parameters())) as live:
                sw.step(own, x)
        assert 0.8 < live.peak / int(group["peak_memory_bytes"]) < 1.06


@pytest.mark.filterwarnings("ignore:on the module's own graph")
def test_a_configs_plan_counts_the_copies_of_frozen_fused_weights(tmp_path):
    sizes = {"n_embd": 256, "n_layer": 3, "n_head": 4, "n_positions": 4, "vocab_size": 16}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **models.TOKENS))
    model.config.save_pretrained(tmp_path)
    job = {"cluster": "2xH100", "batch": 1, "seq": 4, "dtype": "f32", "inference": True}
    plan = sw.evaluate(tmp_path / "config.json", layout="tp=2", **job)
    with as_fake_rank(0, 2):
        plan.apply(model)
        with LiveBytes(list(model.parameters())) as live:
            weights = live.live
            model(input_ids=torch.zeros(1, 4, dtype=torch.long))
    copy_bytes = 4 * 256 * 3 * 256 // 2
    assert weights + copy_bytes < live.peak < 1.05 * plan.peak_memory_bytes
