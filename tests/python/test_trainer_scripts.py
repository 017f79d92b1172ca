"""What scripts do around a trainer, beyond its usual loop."""

from unittest import mock

import datasets
import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from ranks import close, whole
from torch import nn
from trainer_cases import arguments, assert_same_logs, launched, llama, tokenizer, tokens, trained
from transformers import DataCollatorWithPadding, Trainer

import shardwright as sw
from shardwright._runtime import variant_factory
from shardwright._runtime.resizing import Resizing
from shardwright._trainers import largest_call
from shardwright._weights import collective


class Scorer(nn.Module):
    """As reward models do, it reads the last position of rows that are padded on the left."""

    def __init__(self):
        super().__init__()
        self.body, self.head = llama(transformers.LlamaModel, use_cache=False), nn.Linear(16, 1)

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.body(input_ids, attention_mask).last_hidden_state
        return {"loss": (self.head(hidden[:, -1])[:, 0] - labels).square().mean(), "each": hidden}


def scoring(folder, **changes):
    words = tokenizer()
    words.padding_side = "left"
    data = [{"input_ids": x["input_ids"], "label": len(x["labels"]) / 8} for x in tokens(8)]
    return Trainer(Scorer(), arguments(folder, **changes), DataCollatorWithPadding(words), data)


def test_a_model_that_reads_the_last_position_gets_its_own(tmp_path):
    def run():
        trainers = scoring(tmp_path), scoring(tmp_path)
        assert_same_logs(trained(trainers[0], layout="tp=2"), trained(trainers[1]))
        ids = torch.arange(2, 6 + 2 * dist.get_rank())[None]
        batch = ids, torch.ones_like(ids), torch.zeros(1)
        with torch.no_grad():
            close(*(x.model(*batch)["each"] for x in trainers), rtol=1e-3, atol=1e-3)

        model, example = Scorer(), [x[:, :4].repeat(2, 1) for x in batch[:2]] + [torch.zeros(2)]
        plan = sw.evaluate(model, example, cluster="2xH100", layout="dp=2", seq=8)
        with (
            mock.patch.object(Resizing, "lets_differ", return_value=False),
            pytest.raises(sw.PlanMismatchError, match="pad it to one length"),
        ):
            plan.apply(model, feed="rows")(*batch)

    launched(2, run)


class Chooser(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(48, 4)

    def forward(self, input_ids, attention_mask, labels):
        scores = (self.embedding(input_ids).sum(-1) * attention_mask).sum(-1)
        return {"loss": nn.functional.cross_entropy(scores, labels)}


def questions():
    rows = [x["input_ids"] for x in tokens(16)]
    return [{"input_ids": rows[i : i + 2], "labels": i % 3 % 2} for i in range(0, 16, 2)]


def choosing(folder, **changes):
    collator = transformers.DataCollatorForMultipleChoice(tokenizer())
    return Trainer(Chooser(), arguments(folder, **changes), collator, questions())


def test_questions_with_several_choices_vary_in_length(tmp_path):
    longest = [2 * max(map(len, x["input_ids"])) for x in questions()]
    assert [largest_call._sizes(x)[0] for x in questions()] == longest
    table = datasets.Dataset.from_list(questions())
    assert largest_call._sizes_in_table(table)[:, 1].tolist() == longest

    def run():
        assert_same_logs(trained(choosing(tmp_path), layout="zero=3"), trained(choosing(tmp_path)))

    launched(2, run)


def test_the_longest_chat_is_found_if_the_collator_tokenizes():
    chats = [{"messages": [{"role": "user", "content": "w1 " * n}]} for n in (1, 2, 9, 3)]
    assert any(chats[2] in batch for batch in largest_call._largest_batches(chats, 1))


def test_neftunes_noise_is_planned_and_serves_every_length(tmp_path):
    class Echo(Chooser):
        def get_input_embeddings(self):
            return self.embedding

        def forward(self, input_ids, attention_mask):
            noise = self.embedding(input_ids) - self.embedding.weight[input_ids]
            return {"loss": noise.square().mean() * noise[0].numel()}

    def run():
        data = [{"input_ids": [2] * length} for length in (100, 200, 300, 400)]
        given = arguments(tmp_path, rows=1, max_steps=4, neftune_noise_alpha=3.0)
        trainer = Trainer(Echo(), given, DataCollatorWithPadding(tokenizer()), data)
        sw.parallelize(trainer, cluster="1xH100", layout="dp=1")
        capture = variant_factory.capture_module
        with mock.patch.object(variant_factory, "capture_module", wraps=capture) as captures:
            losses = [each["loss"] for each in trained(trainer)[:-1]]
        assert losses == pytest.approx([3.0**2 / 3] * 4, 0.2)
        assert captures.call_count <= 1
        assert not trainer.model.embedding._forward_hooks

    launched(1, run)


def test_saving_writes_whole_tensors_or_is_refused(tmp_path):
    def run():
        rate = numpy.float64(0.01)
        trainer = choosing(tmp_path, save_strategy="steps", save_steps=2, learning_rate=rate)
        trained(trainer, layout="zero=3")
        model, accelerator = trainer.model, trainer.accelerator
        accelerator.save({"model": accelerator.get_state_dict(model), "step": 2}, tmp_path / "a.pt")
        accelerator.save(model.state_dict(), tmp_path / "b", safe_serialization=True)
        for save in (trainer.save_model, lambda to: accelerator.save_model(model, to)):
            if trainer.is_world_process_zero():
                with (
                    mock.patch.object(collective, "_SECONDS_FOR_FIRST_RANK", 0.05),
                    pytest.raises(sw.BadInputError, match="needs every rank"),
                ):
                    save(tmp_path / "alone")
            dist.barrier()
        return whole(model.state_dict())

    expected, _ = launched(2, run)
    close(torch.load(tmp_path / "a.pt"), {"model": expected, "step": 2})
    close(safetensors.torch.load_file(tmp_path / "b"), expected)
    assert (tmp_path / "checkpoint-2/optimizer.pt").is_file()


def test_batches_that_are_rebalanced_between_calls_are_refused(tmp_path):
    def run():
        changes = {"train_sampling_strategy": "batch_rebalance", "gradient_accumulation_steps": 2}
        with pytest.raises(sw.BadInputError, match="group_by_length"):
            sw.parallelize(choosing(tmp_path, **changes), cluster="1xH100")

    launched(1, run)
