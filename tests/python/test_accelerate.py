"""Accelerate's own loop on an applied model, against one process."""

import itertools

import accelerate
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from ranks import close, whole
from trainer_cases import launched, llama, tokenizer, tokens
from transformers import DataCollatorForSeq2Seq

import shardwright as sw
from shardwright._trainers.exchange import Exchange

IDS = torch.zeros(4, 12, dtype=torch.int64)
EXAMPLE = {"input_ids": IDS, "attention_mask": IDS, "labels": IDS}


def loop(folder, layout, resumes):
    """Two steps of two batches each, with the state saved between them; then an evaluation."""
    ranks, model = dist.get_world_size(), llama()
    accelerator = accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=2, step_scheduler_with_optimizer=False
    )
    if layout:
        plan = sw.evaluate(
            model, EXAMPLE, cluster=f"{ranks}xH100", layout=layout, keep_outputs=True
        )
        plan.apply(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    collate = DataCollatorForSeq2Seq(tokenizer())
    loaders = [
        torch.utils.data.DataLoader(data, rows // ranks, collate_fn=collate)
        for data, rows in ((tokens(16), 4), (tokens(11, seed=1), 8))
    ]
    model, optimizer, scheduler, training, evaluation = accelerator.prepare(
        model, optimizer, scheduler, *loaders
    )
    if resumes:
        accelerator.load_state(folder)
        training = accelerator.skip_first_batches(training, 2)
    logs = []
    for batch in training:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            logs.append(accelerator.reduce(loss.detach(), "mean"))
            if accelerator.sync_gradients:
                logs.append(accelerator.clip_grad_norm_(model.parameters(), 1.0))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
            if len(logs) == 3 and not resumes:
                accelerator.save_state(folder)
    with torch.no_grad():
        firsts = [accelerator.gather_for_metrics(model(**x).logits[:, :4]) for x in evaluation]
    accelerator.save_model(model, folder / "final")
    return logs, torch.cat(firsts), whole(accelerator.unwrap_model(model).named_parameters())


def test_its_loop_matches_one_process_and_resumes_under_another_plan(tmp_path):
    ((logs, *expected),) = launched(1, lambda: loop(tmp_path / "alone", None, False))

    def run():
        return loop(tmp_path, "pp=2,micro=1", False), loop(tmp_path, "zero=3", True)

    for first, resumed in launched(2, run):
        close(first, (logs, *expected), rtol=1e-3, atol=1e-3)
        close(resumed, (logs[3:], *expected), rtol=1e-3, atol=1e-3)
    close(safetensors.torch.load_file(tmp_path / "final/model.safetensors"), resumed[2])


def test_mixed_precision_needs_a_plan_in_that_type():
    def run():
        model = llama()
        sw.evaluate(model, EXAMPLE, cluster="1xH100", layout="dp=1").apply(model)
        with pytest.raises(sw.PlanMismatchError, match="plan with dtype=torch.bfloat16"):
            accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)

    launched(1, run)


@pytest.mark.parametrize("counts", [(2, 2, 2, 2), (3, 0, 1, 2), (0, 0, 0, 1)])
@pytest.mark.parametrize(
    "ends", [[(0, 4), (4, 8)] * 2, [(0, 8)] * 4, [(0, 3), (3, 6), (6, 8), (0, 0)]]
)
def test_rows_reach_the_ranks_that_want_them_and_return(counts, ends):
    planned = [range(*each) for each in ends]
    moves = [Exchange(counts, planned, rank) for rank in range(4)]

    def send(routes, rows):
        arrived = [
            sorted(
                (own.received[source].start, [rows[source][i] for i in other.sent[target]])
                for source, other in enumerate(routes)
            )
            for target, own in enumerate(routes)
        ]
        return [[row for _, part in parts for row in part] for parts in arrived]

    loaded = [[(rank, i) for i in range(count)] for rank, count in enumerate(counts)]
    fed = send([each.there for each in moves], loaded)
    for a, b in itertools.product(range(4), repeat=2):
        assert len(fed[a]) <= len(planned[a])
        assert fed[a] == fed[b] if planned[a] == planned[b] else not set(fed[a]) & set(fed[b])
    assert send([each.back for each in moves], fed) == loaded
