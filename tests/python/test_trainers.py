"""sw.parallelize under the real trainers, against the same script without it."""

import os
import warnings

import datasets
import numpy
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from trainer_cases import (
    arguments,
    assert_same_logs,
    launched,
    llama,
    logged,
    texts,
    tokenizer,
    tokens,
    trained,
)
from transformers import DataCollatorForSeq2Seq, Trainer

import shardwright as sw

SLOW = bool(os.environ.get("SHARDWRIGHT_SLOW_TESTS"))
slow = pytest.mark.skipif(not SLOW, reason="SHARDWRIGHT_SLOW_TESTS is not set")
LAYOUTS = ["dp=2", "zero=3", "tp=2,sp=1", "cp=2", "pp=2,micro=1", "micro=1,zero=2", "tp=2,micro=1"]
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "gradient_accumulation_steps": 2}


def accuracy(prediction):
    guessed, labels = prediction.predictions.argmax(-1), prediction.label_ids
    return {"accuracy": (guessed == labels)[labels != -100].mean(), "rows": len(labels)}


def plain(folder, kind=Trainer, extra=None, **changes):
    return kind(
        llama(),
        arguments(folder, **EVALUATED | changes, include_num_input_tokens_seen="non_padding"),
        DataCollatorForSeq2Seq(tokenizer()),
        tokens(16),
        tokens(11, seed=1),
        compute_metrics=accuracy,
        **extra or {},
    )


def sft(folder, model=None, stream=False, peft_config=None, **changes):
    data = datasets.Dataset.from_dict({"text": texts(64)})
    return trl.SFTTrainer(
        model or llama(),
        arguments(folder, trl.SFTConfig, **EVALUATED | changes),
        train_dataset=data.to_iterable_dataset() if stream else data,
        eval_dataset=data.select(range(10)),
        processing_class=tokenizer(),
        peft_config=peft_config,
    )


def dpo(folder, peft_config=None, **changes):
    columns = {"prompt": (2, 4), "chosen": (2, 6), "rejected": (2, 6)}
    data = datasets.Dataset.from_dict(
        {name: [f"{x} " for x in texts(16, name, sizes)] for name, sizes in columns.items()}
    )
    if changes.get("precompute_ref_log_probs"):  # TRL's ranks share those through its files.
        if dist.get_rank() == 0 and not (folder / "data").exists():
            data.save_to_disk(folder / "data")
        dist.barrier()
        data = datasets.load_from_disk(folder / "data")
    return trl.DPOTrainer(
        llama(),
        None if peft_config else llama(seed=1),
        arguments(folder, trl.DPOConfig, **EVALUATED | changes),
        train_dataset=data,
        eval_dataset=data.select(range(8)),
        processing_class=tokenizer(),
        peft_config=peft_config,
    )


def lora():
    return peft.LoraConfig(r=2, task_type="CAUSAL_LM")


class WeighsPositions(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        losses = torch.nn.functional.cross_entropy(
            outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none"
        )
        loss = (losses * torch.arange(losses.shape[1]).add(1).rsqrt()).sum() / 10
        return (loss, outputs) if return_outputs else loss


def summed(outputs, labels, num_items_in_batch):
    pairs = outputs.logits[:, :-1].mT, labels[:, 1:]
    return torch.nn.functional.cross_entropy(*pairs, reduction="sum") / num_items_in_batch


def mixture():
    torch.manual_seed(0)
    sizes = llama().config.to_diff_dict() | {"num_local_experts": 2, "num_experts_per_tok": 1}
    del sizes["model_type"]
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(tokens(11, lengths=(6, 6)))


def streamed(folder):
    given = arguments(folder, gradient_accumulation_steps=2)
    return Trainer(llama(), given, DataCollatorForSeq2Seq(tokenizer()), Stream())


# Each is compared with DDP.
CASES = {
    "sft": sft,
    "packed": lambda folder: sft(folder, packing=True, max_length=24, max_steps=3),
    "padding-free": lambda folder: sft(folder, padding_free=True, max_length=None),
    "sft-stream": lambda folder: sft(folder, stream=True),
    "sft-lora": lambda folder: sft(folder, peft_config=lora()),
    "dft": lambda folder: sft(folder, loss_type="dft"),
    "dpo": dpo,
    "dpo-unevaluated": lambda folder: dpo(folder, eval_strategy="no"),
    "dpo-lora": lambda folder: dpo(folder, lora()),
    "dpo-precomputed": lambda folder: dpo(folder, precompute_ref_log_probs=True),
    "dpo-synced": lambda folder: dpo(folder, sync_ref_model=True, ref_model_sync_steps=1),
    "stream": streamed,
    "own-loss": lambda folder: plain(folder, WeighsPositions),
    "loss-function": lambda folder: plain(folder, extra={"compute_loss_func": summed}),
    "smoothed": lambda folder: plain(folder, label_smoothing_factor=0.1),
}
QUICK = [("packed", "pp=2,micro=1"), ("dpo-unevaluated", "tp=2,micro=1")]
OTHERS = [  # Each case under three of the layouts.
    (name, LAYOUTS[(i + j) % len(LAYOUTS)]) for i, name in enumerate(CASES) for j in (0, 2, 4)
]


@pytest.mark.parametrize(
    ("case", "layout"), [*QUICK, *(pytest.param(*x, marks=slow) for x in OTHERS if x not in QUICK)]
)
def test_it_logs_what_ddp_logs(case, layout, tmp_path):
    def run():
        return trained(CASES[case](tmp_path), layout=layout), trained(CASES[case](tmp_path))

    for found, expected in launched(2, run):
        assert_same_logs(found, expected)


def classifier(folder):
    """Its model takes the count of labels, and ignores it."""
    model = llama(transformers.LlamaForSequenceClassification, num_labels=3)
    data = [{"input_ids": x["input_ids"], "label": len(x["labels"]) % 3} for x in tokens(16)]
    given = arguments(folder, **EVALUATED)
    return Trainer(model, given, None, data, data[:11], tokenizer(), compute_metrics=accuracy)


def translator(folder):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=48, **sizes, dropout_rate=0, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    pairs = zip(tokens(16), tokens(16, 1, (2, 6)), strict=True)
    data = [x | {"labels": y["labels"]} for x, y in pairs]
    given = arguments(folder, transformers.Seq2SeqTrainingArguments, **EVALUATED)
    collator = DataCollatorForSeq2Seq(tokenizer(), model)
    return transformers.Seq2SeqTrainer(model, given, collator, data, data[:11], tokenizer())


@slow
@pytest.mark.parametrize(
    ("make", "layout"),
    [
        *((plain, layout) for layout in LAYOUTS),
        (classifier, "pp=2,micro=1"),
        (classifier, "zero=3"),
        (translator, "tp=2"),
    ],
)
def test_it_logs_what_one_process_logs(make, layout, tmp_path):
    (expected,) = launched(1, lambda: trained(make(tmp_path)))
    for found in launched(2, lambda: trained(make(tmp_path), layout=layout)):
        assert_same_logs(found, expected, without=["total_flos"])


def test_a_searched_plan_evaluates_predicts_and_loads_the_best(tmp_path):
    def run(sharded):
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
        saving = {"save_strategy": "steps", "save_steps": 1, "eval_steps": 1}
        trainer = plain(tmp_path / str(sharded), **best, **saving, greater_is_better=True)
        plan = sw.parallelize(trainer, cluster="2xH100", fix="pp=2") if sharded else None
        trainer.train()
        assert trainer.state.best_global_step == 1
        return logged(trainer), trainer.predict(tokens(5, seed=2, lengths=(8, 16))), plan

    ((expected, predicted, _),) = launched(1, lambda: run(False))
    for found, own, plan in launched(2, lambda: run(True)):
        assert_same_logs(found, expected, without=["total_flos"])
        assert plan.to_dict()["batch"] == "8"
        real = predicted.label_ids != -100
        assert (own.label_ids == predicted.label_ids).all()
        numpy.testing.assert_allclose(own.predictions[real], predicted.predictions[real], atol=1e-3)
        assert own.metrics["test_loss"] == pytest.approx(predicted.metrics["test_loss"], 1e-4)


@slow
@pytest.mark.parametrize("make", [sft, dpo])
def test_trls_defaults_train_in_bf16(make, tmp_path):
    def run():
        trainer = make(tmp_path, bf16=None)
        plan = sw.parallelize(trainer, cluster="2xH100")
        assert plan.to_dict()["capture"]["dtype"] == "bf16"
        assert {x.dtype for x in trainer.model.parameters()} == {torch.float32}
        return trained(trainer), trained(make(tmp_path, bf16=None))

    for found, expected in launched(2, run):
        exact = ("loss", "eval_loss", "num_tokens", "grad_norm")
        assert_same_logs(found, expected, 0.05, [k for x in found for k in x if k not in exact])


@slow
def test_a_mixtures_balancing_loss_is_that_of_one_process(tmp_path):
    def make():
        return sft(tmp_path, mixture(), router_aux_loss_coef=0.5, eval_strategy="no")

    (expected,) = launched(1, lambda: trained(make()))
    for found in launched(2, lambda: trained(make(), layout="zero=3")):
        assert_same_logs(found, expected, without=["total_flos"])


def test_the_plan_is_of_the_whole_step(tmp_path):
    def plan_of(steps, **options):
        trainer = plain(tmp_path, gradient_accumulation_steps=steps)
        return sw.parallelize(trainer, **options)

    def run():
        once = plan_of(1, cluster="1xH100", layout="micro=2")
        thrice = plan_of(3, cluster="1xH100", layout="micro_batches=6", tokens="1B", price=2)
        thrice.save(tmp_path / "plan.json")
        return once, thrice, plan_of(3, plan=tmp_path / "plan.json")

    ((once, thrice, again),) = launched(1, run)
    assert (once.micro_batches, thrice.micro_batches, again.micro_batches) == (2, 6, 6)
    assert thrice.batch_rows(0) == range(12)
    assert 2.5 * once.step_seconds < thrice.step_seconds < 3 * once.step_seconds
    assert again.step_seconds == pytest.approx(thrice.step_seconds)
    assert thrice.samples_per_second == pytest.approx(12 / thrice.step_seconds)
    assert thrice.mfu * thrice.step_seconds == pytest.approx(3 * once.mfu * once.step_seconds)
    hours = 1e9 / thrice.tokens_per_second_per_device / 3600
    assert (24 * thrice.training_days, thrice.training_dollars) == pytest.approx((hours, 2 * hours))
    assert "batch 12" in str(thrice)
    assert thrice.explain()["remedies"] == once.explain()["remedies"]
    assert "<html" in sw.Plan.load(tmp_path / "plan.json").report()


class CallsSubmodule(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model.model(inputs["input_ids"]).last_hidden_state.square().mean()


def test_what_cannot_work_is_refused_and_changes_nothing(tmp_path):
    def refuses(trainer, message, **options):
        with pytest.raises(sw.BadInputError, match=message):
            sw.parallelize(trainer, cluster="1xH100", **options)

    def run():
        warnings.simplefilter("ignore")
        refuses(llama(), "give transformers' Trainer")
        refuses(plain(tmp_path, CallsSubmodule), "does not call the model itself")
        refuses(plain(tmp_path, optim="galore_adamw"), "galore_adamw.* does not work")
        refuses(Trainer(None, arguments(tmp_path), model_init=lambda: llama()), "model_init")
        refuses(Trainer(llama(), arguments(tmp_path)), "no samples")
        trainer = plain(tmp_path)
        refuses(trainer, "global batch has 8 rows", batch=4)
        trainer.args.deepspeed = "zero3.json"
        refuses(trainer, "remove deepspeed")
        trainer.args.deepspeed = None
        refuses(trainer, "tp", layout="tp=2")
        assert type(trainer) is Trainer
        assert_same_logs(trained(trainer), trained(plain(tmp_path)))

    launched(1, run)


def test_ranks_that_accelerate_does_not_see_are_refused(tmp_path):
    def run():
        given = arguments(tmp_path, use_cpu=False)
        if given.world_size != dist.get_world_size():
            with pytest.raises(sw.BadInputError, match="use_cpu=True"):
                sw.parallelize(Trainer(llama(), given, train_dataset=tokens(4)))
        return given.world_size

    assert launched(2, run) == [1, 1] or torch.accelerator.is_available()
