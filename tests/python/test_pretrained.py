"""Saving a sharded model in transformers' format, and loading such files into shards."""

import copy
import json
import resource
import signal
import warnings

import models
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from checkout import slow
from ranks import as_fake_rank, close, on_ranks, whole
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import shardwright as sw
from shardwright._weights import checkpoints, collective, stored


def equal(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def content(folder):
    """The tensors, and the other files' JSON. An index must list just those tensors."""
    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    others = {x.name: json.loads(x.read_text()) for x in folder.iterdir() if x.name not in files}
    if index := others.get("model.safetensors.index.json"):
        assert index.pop("weight_map") == {name: file for file in files for name in files[file]}
        del index["metadata"]["total_size"]  # transformers counts all of a view's storage.
    else:
        assert files.keys() <= {"model.safetensors"}
    return {name: x for each in files.values() for name, x in each.items()}, others


def assert_same_files(found, wanted):
    found, wanted = content(found), content(wanted)
    equal(found[0], wanted[0])
    assert found[1] == wanted[1]


def on_meta(model, kind=None, **settings):
    config = copy.deepcopy(model.config)
    config.update(settings)
    with torch.device("meta"):
        return (kind or type(model))(config).to(model.dtype)


def state_of(model):
    return whole([*model.named_parameters(), *model.named_buffers()])


@pytest.mark.parametrize(
    ("name", "layout", "ranks"),
    [
        ("llama", "pp=2,micro=2", 2),
        pytest.param("llama", "pp=2,tp=2,micro=2", 4, marks=slow),
        pytest.param("mixtral", "dp=2,ep=2,zero=3", 2, marks=slow),
        pytest.param("bert", "zero=3", 3, marks=slow),
    ],
)
def test_the_files_are_transformers_own_and_load_into_shards(name, layout, ranks, tmp_path):
    model, inputs = models.build(name, torch.bfloat16)
    inputs = models.token_inputs(6)
    plan = sw.evaluate(model, inputs, cluster=f"{ranks}xH100", layout=layout)
    empty, wanted = on_meta(model), copy.deepcopy(model)
    if model.can_generate():
        model.generation_config.max_new_tokens = wanted.generation_config.max_new_tokens = 5
    wanted.save_pretrained(tmp_path / "wanted", max_shard_size="4KB")
    wanted.save_pretrained(tmp_path / "one")
    parameters = whole(wanted.float().named_parameters())

    def on_rank():
        with warnings.catch_warnings(action="error", category=UserWarning):
            plan.apply(empty, init=tmp_path / "wanted")
        equal(whole(empty.named_parameters()), parameters)
        close(dict(empty.named_buffers()), dict(model.named_buffers()), atol=1e-2)
        empty.save_pretrained(tmp_path / "found")  # The next replaces this.
        empty.save_pretrained(tmp_path / "found", max_shard_size="4KB")
        empty.save_pretrained(tmp_path / "found one", max_shard_size="4KB")
        for x in empty.parameters():
            x.data.zero_()
        sw.load_pretrained(empty, str(tmp_path / "found"))
        empty.save_pretrained(tmp_path / "found one", is_main_process=dist.get_rank() == 0)
        empty.save_pretrained(tmp_path / "wide", dtype=torch.float32)

    on_ranks(ranks, on_rank)
    assert "model.safetensors.index.json" in content(tmp_path / "wanted")[1]
    assert max(x.stat().st_size for x in (tmp_path / "found").glob("*.safetensors")) < 6000
    assert_same_files(tmp_path / "found", tmp_path / "wanted")
    assert_same_files(tmp_path / "found one", tmp_path / "one")
    equal(whole(type(model).from_pretrained(tmp_path / "wide").named_parameters()), parameters)


def peak_of(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in changes]).cumsum(0).max())


def test_saving_holds_one_tensor_and_loading_reads_one_shard(tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_local_experts": 4}
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**models.DECODER | sizes))
    plan = sw.evaluate(model, models.token_inputs(), cluster="2xH100", layout="dp=2,ep=2,zero=3")
    total, largest = (f(x.nbytes for x in model.parameters()) for f in (sum, max))
    empty, read, fill = on_meta(model), [], stored.Whole.fill
    monkeypatch.setattr(stored.Whole, "fill", lambda *x: (read.append(x[1].nbytes), fill(*x)))

    def on_rank():
        plan.apply(model)
        peak = peak_of(lambda: model.save_pretrained(tmp_path))
        read.clear()
        plan.apply(empty, init=tmp_path)
        equal(whole(empty.named_parameters()), whole(model.named_parameters()))
        return peak, sum(read)

    (first, read_by_first), (second, read_by_second) = on_ranks(2, on_rank)
    equal(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())
    # The experts are copied once more, as they are taken apart for the file.
    assert largest <= first < 2.1 * largest < total
    assert second <= largest / 2 + 10_000
    assert max(read_by_first, read_by_second) < 0.51 * total


def test_a_save_that_fails_says_so_on_every_rank_and_keeps_the_earlier_one(tmp_path, monkeypatch):
    model, inputs = models.build("gpt2")
    plan = sw.evaluate(model, inputs, cluster="2xH100", layout="pp=2,micro=1")
    for name in ("earlier", "wanted"):
        model.save_pretrained(tmp_path / name)
    monkeypatch.setattr(collective, "_SECONDS_FOR_FIRST_RANK", 0.3)
    monkeypatch.setattr(collective, "_SECONDS_TO_WARNING", 0.1)

    def on_rank():
        plan.apply(model)
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        state = get_model_state_dict(model, options=options)
        if dist.get_rank() == 0:
            model.save_pretrained(tmp_path / "by one", state_dict=state)
            with (
                pytest.warns(UserWarning, match="still waiting"),
                pytest.raises(sw.BadInputError, match="needs every rank"),
            ):
                model.save_pretrained(tmp_path / "earlier")
        collective._SECONDS_FOR_FIRST_RANK = 600
        dist.barrier()
        model.transformer.wte.weight.data.zero_()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, most))  # As if the disk filled up.
        for name in ("earlier", "new"):
            with pytest.raises(OSError, match="File too large"):
                model.save_pretrained(tmp_path / name)

    on_ranks(2, on_rank)
    assert_same_files(tmp_path / "earlier", tmp_path / "wanted")
    assert_same_files(tmp_path / "by one", tmp_path / "wanted")
    assert content(tmp_path / "new") == ({}, {})


@slow
def test_other_classes_and_formats_load_as_in_transformers(tmp_path):
    model, inputs = models.build("bert")
    model.bert.save_pretrained(tmp_path / "base")
    (old := tmp_path / "old").mkdir()
    state = {k.replace("Norm.weight", "Norm.gamma"): x for k, x in model.state_dict().items()}
    torch.save(state, old / "pytorch_model.bin")
    kind, inputs = hf.BertForSequenceClassification, inputs | {"labels": torch.tensor([0, 1, 1, 0])}
    plan = sw.evaluate(on_meta(model, kind), inputs, cluster="1xH100", layout="dp=1")
    with as_fake_rank(0, 1):
        for source in (tmp_path / "base", old):
            with pytest.warns(UserWarning, match="pooler.* must be trained|no use for 'cls"):
                found = plan.apply(on_meta(model, kind), init=source)
            own = state_of(found.bert)
            equal({name: own[name] for name in state_of(model.bert)}, state_of(model.bert))
            assert 0.01 < found.classifier.weight.full_tensor().std() < 0.03


def test_a_checkpoint_that_does_not_suit_the_model_is_refused(tmp_path):
    model, inputs = models.build("llama")
    model.save_pretrained(tmp_path)
    path, empty = tmp_path / "model.safetensors", on_meta(model)
    good, norm = whole(load_file(path)), "model.norm.weight"
    plan = sw.evaluate(model, inputs, cluster="1xH100", layout="dp=1")
    with as_fake_rank(0, 1):
        plan.apply(model)
        for tensors, words in [
            ({k: x for k, x in good.items() if k != norm}, "lacks 'model.norm.weight'"),
            (good | {norm: torch.ones(3)}, r"'model.norm.weight' is \[3\] in .*but \[24\]"),
            (good | {"lm_head.weight": torch.ones(53, 24)}, "tie_word_embeddings=False"),
        ]:
            save_file(tensors, path)
            with pytest.raises(sw.BadInputError, match=words):
                sw.load_pretrained(model, tmp_path)
        path.write_bytes(path.read_bytes()[:-9])
        for source, words in [(tmp_path, "cannot read"), (tmp_path / "absent", "is no folder")]:
            with pytest.raises(sw.BadInputError, match=words):
                plan.apply(empty, init=source)
        assert all(x.is_meta for x in empty.parameters())
        equal(model.model.norm.weight.full_tensor(), good[norm])


def test_only_the_tensors_that_differ_between_ranks_are_broadcast(monkeypatch):
    model = nn.Sequential(*[nn.Linear(64, 64, bias=False) for _ in range(4)]).double()
    plan = sw.evaluate(model, torch.zeros(4, 64).double(), cluster="2xH100", layout="zero=3")
    sent, broadcast = [], dist.broadcast
    monkeypatch.setattr(dist, "broadcast", lambda x, *a: (sent.append(x), broadcast(x, *a)))

    def on_rank():
        if dist.get_rank():
            model[1].weight.data.view(-1)[:4084].neg_()
            model[2].weight.data[[0, 1]] = model[2].weight.data[[1, 0]]
        plan.apply(model)
        return len(sent), state_of(model)

    equal(on_ranks(2, on_rank), [(2, state_of(model))] * 2)


@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, pytest.param(torch.optim.Adafactor, marks=slow)]
)
def test_a_checkpoint_resumes_under_another_plan_and_under_none(kind, tmp_path):
    model, inputs = models.Stack().bfloat16(), models.stack_inputs(batch=6)
    first = sw.evaluate(model, inputs, cluster="2xH100", layout="pp=2")
    second = sw.evaluate(model, inputs, cluster="3xH100", layout="zero=3")

    def update(model, optimizer, seed):
        torch.manual_seed(seed)
        for x in model.parameters():
            x.grad = torch.empty_like(x).copy_(torch.randn(x.shape))
        optimizer.step()
        return whole(model.named_parameters())

    def save():
        optimizer = kind(first.apply(model).parameters(), lr=0.003)
        saved = update(model, optimizer, 1)
        checkpoints.save_model(model, tmp_path)
        checkpoints.save_optimizer(model, optimizer, tmp_path)
        return saved, update(model, optimizer, 2)

    def resume():
        own = list(second.apply(model).parameters())
        checkpoints.load_model(model, tmp_path)
        with pytest.raises(sw.BadInputError, match="is for other parameters"):
            checkpoints.load_optimizer(model, kind(own[1:]), tmp_path)
        checkpoints.load_optimizer(model, optimizer := kind(own[::-1]), tmp_path)
        return update(model, optimizer, 2)

    saved, wanted = on_ranks(2, save)[0]
    close(on_ranks(3, resume), [wanted] * 3)
    equal(load_file(tmp_path / "model.safetensors"), {k: x.bfloat16() for k, x in saved.items()})
    model.float().load_state_dict(saved | {"head.weight": saved["embed.weight"]})
    (optimizer := kind(model.parameters())).load_state_dict(torch.load(tmp_path / "optimizer.pt"))
    close(update(model, optimizer, 2), wanted)
