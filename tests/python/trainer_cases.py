"""Tiny models and data for real trainers, and ranks that Accelerate recognises."""

import os
import random

import datasets
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from ranks import on_ranks

import shardwright as sw

WORDS = ["<pad>", "<end>", *(f"w{i}" for i in range(46))]
TIMES = ("runtime", "per_second", "preparation_time")


def launched(size, function):
    def run():
        rank = str(dist.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
        os.environ.update(LOCAL_WORLD_SIZE=str(size), HF_HUB_DISABLE_TELEMETRY="1")
        datasets.disable_progress_bars()
        return function()

    return on_ranks(size, run)


def tokenizer(vocabulary=WORDS):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(vocabulary)}, WORDS[2])
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )


def llama(kind=transformers.LlamaForCausalLM, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
        **changes,
    )
    return kind(config)


def texts(count, seed=0, lengths=(4, 12)):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS[2:], k=draw.randint(*lengths))) for _ in range(count)]


def tokens(count, seed=0, lengths=(4, 12)):
    return [
        {"input_ids": x, "labels": x} for x in tokenizer()(texts(count, seed, lengths)).input_ids
    ]


def arguments(folder, kind=transformers.TrainingArguments, rows=4, eval_rows=8, **changes):
    """`rows` are those of all ranks together."""
    usual = {
        "per_device_train_batch_size": rows // dist.get_world_size(),
        "per_device_eval_batch_size": eval_rows // dist.get_world_size(),
        "max_steps": 2,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    return kind(str(folder), **usual | changes)


def logged(trainer):
    history = trainer.state.log_history
    return [{k: x for k, x in each.items() if not k.endswith(TIMES)} for each in history]


def trained(trainer, **options):
    """What it logs. Without options it runs as it is."""
    if options:
        sw.parallelize(trainer, cluster=f"{dist.get_world_size()}xH100", **options)
    trainer.train()
    return logged(trainer)


def assert_same_logs(found, expected, tolerance=1e-4, without=()):
    assert len(found) == len(expected)
    for own, other in zip(found, expected, strict=True):
        assert own.keys() == other.keys()
        for key in other.keys() - set(without):
            assert own[key] == pytest.approx(other[key], tolerance, tolerance), (key, own, other)
