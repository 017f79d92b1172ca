"""Tables of step times, as people type them."""

import shutil

import pytest
from checkout import ROOT

HEADER = "model,batch,seq,layout,step_seconds\n"
ROWS = "gpt2.json,1024,1024,dp=8,{}\ngpt2.json,2048,1024,dp=8,{}\n"
SECONDS = ROWS.format(0.6, 1.25)
MILLISECONDS = ROWS.format(600, 1250)


@pytest.fixture
def table(write, tmp_path):
    shutil.copy(ROOT / "examples/gpt2.json", tmp_path)
    return lambda text: write(text, "steps.csv")


def named(column):
    return HEADER.replace("step_seconds", column)


@pytest.mark.parametrize(
    "text",
    [
        *(
            named(each) + MILLISECONDS
            for each in ("step_ms", "Step time (ms)", "step_seconds [ms]")
        ),
        named("step_time_s") + SECONDS,
        named("step_seconds,step_ms") + ROWS.format("0.6,1", "1.25,1"),
        HEADER + ",samples,tokens,,ms\n" + MILLISECONDS,
        HEADER.replace("seq", "seq (tokens)") + "-,-,-,-,(s)\n" + SECONDS,
        named("step_ms") + "-,-,tokens,-,-\n" + MILLISECONDS,
        HEADER + ROWS.format("600 ms", "1.25s/it"),
        named("step_ms") + ROWS.format(600, '"1,250"'),
        HEADER + SECONDS.replace("1024", '"1,024"'),
        HEADER + SECONDS.replace("1024", "1\u00a0024").replace("2048", "2048.0"),
        (HEADER + ROWS).replace(",", ";").replace("1024", "1.024").format("0,600", "1,250"),
        HEADER + SECONDS.replace("1024,1024", "1k,1K tokens").replace("2048", "2M tokens"),
        HEADER.replace("batch", "batch_tokens")
        + SECONDS.replace(",1024,1", ",1M,1").replace("2048", "2097152"),
        HEADER + SECONDS + "Total,3072,,,1.85\nAverage:,,,,0.925\n\nMeasured in May\n",
        HEADER + SECONDS + ",3072,2048,,1.85\n",
        HEADER + SECONDS.splitlines(True)[0] + named("step_ms") + MILLISECONDS.splitlines()[1],
    ],
)
def test_a_table_reads_alike_however_it_was_typed(cli, table, text):
    def times(content):
        steps = cli.json("calibrate --cluster 8xH100", table(content))["calibration"]["steps"]
        return [step[key] for step in steps for key in ("measured_seconds", "before_seconds")]

    clean = times(HEADER + SECONDS)
    assert clean[::2] == [0.6, 1.25]
    assert times(text) == pytest.approx(clean)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + MILLISECONDS, "If its time is in milliseconds, say so, as in '600 ms'"),
        (HEADER + ROWS.format(0.6, 1250), "line 3: the step took 1250 seconds"),
        (HEADER + ROWS.format(0.01, 0.02), "times less than"),
        (named("step_ms") + SECONDS, "times less than"),
        (named("step time") + SECONDS, "the time '0.6' has no unit"),
        (HEADER + ROWS.format("1.6 it/s", 1), "has the unit 'it/s'"),
        (HEADER.replace("batch", "batch (tokens)") + SECONDS, "batch is in 'tokens'"),
        (named("step_seconds,nic_gbps") + ROWS.format("0.6,50 GB/s", 1), "nic_gbps is in 'GB/s'"),
        (named("step_seconds,recomput") + SECONDS, "did you mean 'recompute'?"),
        (HEADER + SECONDS.replace("2048", "20.5"), "give a positive whole number"),
        (HEADER.replace(",", ";") + "gpt2.json;1,000;512;dp=8;1\n", "may be 1000 or 1;"),
        (HEADER + SECONDS + ",8,64,dp=8,1.85\n", "line 4: model is empty"),
    ],
)
def test_a_table_that_may_be_misread_is_refused(cli, table, text, cause):
    assert cause in cli.error("calibrate --cluster 8xH100", table(text))


@pytest.mark.parametrize(
    ("columns", "cells", "flags"),
    [
        ("lora,mtp,overlap,grad_dtype", "0,0,-,-", "--layout dp=8"),
        (
            "lora,lora_targets",
            '8,"c_attn, c_fc"',
            "--lora 8 --lora-targets c_attn,c_fc --layout dp=8",
        ),
        ("dtype,grad_dtype", "fp8,fp32", "--dtype fp8 --grad-dtype fp32 --layout dp=8"),
        ("Optimizer state,zero", "bf16,1.0", "--optimizer-state bf16 --layout zero=1"),
        ("compile,overlap", 'TRUE,"tp, pp"', "--layout compile=1,overlap=tp+pp"),
        ("offload,fused_loss", "optimizer,yes", "--layout offload=optimizer,fused_loss=1"),
    ],
)
def test_a_column_means_what_its_flag_or_key_does(cli, table, columns, cells, flags):
    path = table(named("step_seconds," + columns) + f"gpt2.json,1024,1024,dp=8,0.6,{cells}\n")
    (step,) = cli.json("calibrate --cluster 8xH100", path)["calibration"]["steps"]
    plan = cli.json("evaluate examples/gpt2.json --cluster 8xH100 --batch 1024 --seq 1024", flags)
    assert step["before_seconds"] == pytest.approx(plan["cost"]["step_seconds"])
