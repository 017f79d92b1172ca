"""Fine-tunes a pretrained language model under transformers' Trainer, on Python's own manual.

    torchrun --standalone --nproc-per-node 4 examples/fine_tune.py tuned --lora 8

Run it again to resume from the last checkpoint, on any number of ranks and under any plan.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from accelerate import PartialState
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

import shardwright as sw

PROMPT = "An assignment statement evaluates"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints and the tuned model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", type=int, default=0, help="the adapters' rank; 0 tunes in full")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=16, help="samples a step, on all ranks")
    parser.add_argument("--length", type=int, default=256, help="the most tokens in a sample")
    parser.add_argument("--layout", help="such as tp=2,zero=1; by default a plan is searched for")
    parser.add_argument("--unsharded", action="store_true", help="train without Shardwright")
    return parser.parse_args()


def generate(model: Any, tokenizer: Any) -> str:
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    ids = model.eval().generate(**prompt, max_new_tokens=12, do_sample=False)[0]
    return str(tokenizer.decode(ids))


def main() -> None:
    options = parse_options()
    on_cpu = not torch.accelerator.is_available()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.lora:
        adapters = LoraConfig(r=options.lora, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, adapters)

    paragraphs = [" ".join(x.split()) for text in topics.values() for x in text.split("\n\n")]
    encoded = tokenizer(paragraphs, truncation=True, max_length=options.length).input_ids
    data = [{"input_ids": ids, "labels": ids} for ids in encoded if len(ids) > 3]

    args = TrainingArguments(
        options.folder,
        per_device_train_batch_size=options.batch // PartialState(cpu=on_cpu).num_processes,
        learning_rate=1e-3 if options.lora else 5e-5,
        max_steps=options.steps,
        save_steps=options.save_steps,
        logging_steps=1,
        dataloader_drop_last=True,
        bf16=not on_cpu,
        use_cpu=on_cpu,
    )
    trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), data, None, tokenizer)
    if not options.unsharded:
        plan = sw.parallelize(trainer, layout=options.layout)
        trainer.accelerator.print(f"{plan!r}: {plan.step_seconds:.3g} s a step, predicted")
    options.folder.mkdir(parents=True, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.folder))
    trainer.save_model()
    trainer.save_state()
    text = generate(model, tokenizer)
    if trainer.is_world_process_zero():
        print(text)
        (options.folder / "generated.json").write_text(json.dumps(text))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
