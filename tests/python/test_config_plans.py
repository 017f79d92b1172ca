"""A plan from a config.json, applied to the module that transformers builds from it."""

import copy
import json
import os

import pytest
import torch
import transformers as hf
from family_configs import SMALL, module_of, small
from ranks import Collectives, as_fake_rank, close, on_ranks, planned_collectives, whole

import shardwright as sw

# A tiny model waits for its host, so that any operator more makes it slower than planned.
pytestmark = pytest.mark.filterwarnings("ignore:.*a step is predicted to take")

BATCH, SEQ, VOCABULARY = 4, 6, 50
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CONFIGS = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 8}
    | {"bos_token_id": 0, "eos_token_id": 0},
    "mixtral": DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def config_of(kind, **changes):
    return {"model_type": kind, **CONFIGS.get(kind, DECODER), **changes}


def build(config, dtype=torch.float32):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**config), dtype=dtype)


def tokens(batch=BATCH):
    ids = torch.randint(VOCABULARY, (batch, SEQ), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "labels": ids}


@pytest.fixture
def planned(write):
    def planned(config, layout=None, **options):
        options = {"cluster": "2xH100", "batch": BATCH, "seq": SEQ} | options
        path = write(config, "config.json")
        return sw.evaluate(path, layout=layout, **options) if layout else sw.plan(path, **options)

    return planned


def decisions(plan):
    fields = plan.to_dict()
    keys = ("layout", "optimizer_layout", "gradient_with_optimizer", "stages")
    return (
        plan.mesh,
        plan.micro_batches,
        [(each["layer"], each["stage"], each["recompute"]) for each in fields["blocks"]],
        {each["name"]: [each.get(key) for key in keys] for each in fields["parameters"]},
    )


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", "pp=2,micro_batches=2,recompute=full"),
        ("gpt2", "tp=2,sp=1"),
        ("mixtral", "dp=2,ep=2,zero=3"),
        ("mixtral", "tp=2,sp=1,ep=2,etp=1"),
        ("llama", "pp=2,vpp=2,micro_batches=2"),
        ("mixtral", "tp=2,micro_batches=2"),
    ],
)
def test_a_configs_plan_computes_what_the_module_does(planned, kind, layout):
    config = config_of(kind)
    result = sw.verify(build(config, torch.float64), tokens(), planned(config, layout))
    assert result.ok, result.reason
    assert result.tolerance == 1e-6


LAYOUTS = ("tp=2,sp=1", "dp=2,zero=3", "pp=2,micro_batches=2")
QUICK = {"nemotron_h": LAYOUTS[2], "bert": LAYOUTS[0]}
EVERY = {kind: LAYOUTS[i % len(LAYOUTS)] for i, kind in enumerate(SMALL)} | QUICK


@pytest.mark.parametrize("kind", EVERY if os.environ.get("SHARDWRIGHT_SLOW_TESTS") else QUICK)
def test_each_family_verifies(planned, kind):
    torch.manual_seed(0)
    model, inputs, sizes = module_of(small(kind), "cpu").double(), tokens(), {}
    if kind == "vit":
        inputs = {"pixel_values": torch.randn(BATCH, 3, 16, 16), "labels": torch.arange(BATCH) % 2}
        sizes = {"seq": None}
    result = sw.verify(model, inputs, planned(small(kind), EVERY[kind], **sizes))
    assert result.ok, result.reason


def test_a_plan_with_adapters_applies_to_the_peft_model(planned):
    peft = pytest.importorskip("peft")
    config, targets = config_of("llama"), ["q_proj", "down_proj"]
    plan = planned(config, "tp=2", lora=2, lora_targets=targets)
    with pytest.raises(sw.PlanMismatchError, match=r"LoraConfig\(r=2, target_modules=\['q_proj'"):
        plan.for_module(build(config))
    adapters = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(build(config, torch.bfloat16), adapters)
    with pytest.raises(sw.PlanMismatchError, match="plan with --lora"):
        planned(config, "tp=2").for_module(model)
    carried = plan.for_module(model)
    assert carried.peak_memory_bytes == pytest.approx(plan.peak_memory_bytes, rel=0.01)
    assert {each["dtype"] for each in carried.to_dict()["parameters"]} == {"f32"}
    result = sw.verify(model.double(), tokens(), plan)
    assert result.ok, result.reason


def test_a_carried_plan_keeps_its_decisions_its_time_and_its_memory(planned, example):
    config = example("llama-3-8b.json") | {"num_hidden_layers": 4}
    with torch.device("meta"):
        model = build(config)
    job = {"cluster": "2x8xH100", "batch": 32}
    graph = sw.capture(model, tokens(), batch=32, seq=4096, dtype="bf16")
    plans = [
        planned(config, layout, seq=4096, **job)
        for layout in (
            "tp=4,sp=1,zero=1,micro_batches=4",
            "tp=2,pp=2,vpp=2,zero=2,micro_batches=8,recompute=selective",
            "tp=2,cp=2,cp_mode=ulysses,zero=3,recompute=full",
        )
    ]
    plans.append(planned(config, seq=4096, memory="8GiB", mesh="4x4", **job))
    for plan in plans:
        carried = sw.evaluate(graph, plan=plan, **job)
        assert decisions(carried) == decisions(plan)
        assert carried.step_seconds == pytest.approx(plan.step_seconds, rel=0.005)
        assert carried.peak_memory_bytes == pytest.approx(plan.peak_memory_bytes, rel=0.001)

    carried = plans[2].for_module(model)
    with as_fake_rank(0, 16):
        plans[2].apply(model, device="meta")
        ids = torch.zeros(32, 4096, dtype=torch.long, device="meta")
        with Collectives() as seen:
            model(input_ids=ids, labels=ids).loss.backward()
    assert seen.counts == planned_collectives(carried)


def test_a_module_that_needs_more_memory_recomputes_or_is_refused(planned):
    config = config_of("llama")
    model, mask = build(config), {"attention_mask": torch.ones(BATCH, SEQ, dtype=torch.long)}
    full = planned(config, "dp=2").peak_memory_bytes
    carried = planned(config, "dp=2", memory=f"{full}B").for_module(model, tokens() | mask)
    assert carried.peak_memory_bytes <= full
    assert {"RECOMPUTE_NONE"} < {each["recompute"] for each in carried.to_dict()["blocks"]}

    layout = "zero=3,recompute=full"
    least = planned(config, layout).peak_memory_bytes
    large = {"inputs_embeds": torch.zeros(BATCH, 64 * SEQ, 16)}
    with pytest.raises(sw.PlanMismatchError, match=f"the limit is {least:,}; plan from the module"):
        planned(config, layout, memory=f"{least}B").for_module(model, large)


def test_a_module_that_cannot_fit_the_plans_layouts_gets_others(planned):
    config = config_of("llama", hidden_size=64, intermediate_size=512)
    layout, model = "dp=2,recompute=full", build(config)
    least = planned(config, layout).peak_memory_bytes
    plan = planned(config, layout, memory=f"{least}B")
    large = {"inputs_embeds": torch.zeros(BATCH, 4 * SEQ, 64)}
    with pytest.warns(UserWarning, match="gets other layouts on the same mesh"):
        found = plan.for_module(model, large)
    assert found.peak_memory_bytes <= least
    assert [found.batch_rows(i) for i in (0, 1)] == [plan.batch_rows(i) for i in (0, 1)]
    assert sw.verify(model, {"inputs_embeds": torch.randn(BATCH, 4 * SEQ, 64)}, found)


def with_images(count):
    ids = torch.randint(100, (BATCH, 16), generator=torch.Generator().manual_seed(1))
    for row in range(BATCH):
        ids[row, row : row + 4 * count] = 103
    return {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(BATCH * count, 3, 16, 16)}


@pytest.mark.parametrize(
    ("kind", "count", "layout"), [("gemma3", 1, "zero=3"), ("llama4", 2, "tp=2")]
)
def test_a_plan_with_images_applies(planned, kind, count, layout):
    torch.manual_seed(0)
    model = module_of(small(kind), "cpu").double()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    plan = planned(small(kind), layout, seq=16, dim={"images": count})
    result = sw.verify(model, with_images(count), plan)
    assert result.ok, result.reason


def test_images_that_a_configs_plan_cannot_take_are_refused(planned):
    config, images = small("gemma3"), {"seq": 16, "dim": {"images": 1}}
    with pytest.raises(sw.PlanMismatchError, match="plan with --fix micro_batches=1"):
        planned(config, "dp=2,micro_batches=2", **images).for_module(module_of(config))
    config, images["dim"]["image_tokens"] = small("qwen2_5_vl"), 4
    with pytest.raises(sw.PlanMismatchError, match=r"its images' sizes.*plan from the module"):
        planned(config, "dp=2", **images).for_module(module_of(config))
    grid = tokens() | {
        "pixel_values": torch.randn(64, 24),
        "image_grid_thw": torch.ones(4, 3).int(),
    }
    with pytest.raises(sw.PlanMismatchError, match=r"'image_grid_thw' are sizes.*plan from the"):
        planned(config, "dp=2").for_module(module_of(config), grid)


def test_a_tower_that_is_not_run_takes_the_memory_that_the_plan_says(planned):
    config = small("gemma3")
    config["vision_config"]["intermediate_size"] = 40_000
    plan, model = planned(config, "dp=2"), module_of(config)
    with as_fake_rank(0, 2):
        plan.apply(model, device="meta")
    stored = sum(p.to_local().nbytes for p in model.parameters())
    assert stored < plan.peak_memory_bytes < 1.1 * stored


def test_a_plan_for_a_type_that_is_not_built_in_applies(planned):
    config = config_of("olmo", eos_token_id=1)
    inputs = tokens() | {"attention_mask": (torch.arange(SEQ) < 4).long().expand(BATCH, SEQ)}
    result = sw.verify(build(config, torch.float64), inputs, planned(config, "tp=2"))
    assert result.ok, result.reason


def test_the_calls_may_have_any_arguments(planned):
    config, inputs = config_of("llama"), tokens()
    model, plan = build(config), planned(config, "zero=3", dtype="f32")
    mask = torch.ones(BATCH, SEQ, dtype=torch.long)
    mask[1::2, :2] = 0
    shifted = {"shift_labels": inputs["labels"].roll(1, 1), "num_items_in_batch": torch.tensor(9)}
    calls = [inputs | {"attention_mask": mask}, inputs | shifted, inputs]

    def on_rank():
        wanted = [model(**each).loss for each in calls]
        logits = model(inputs["input_ids"]).logits
        plan.apply(model, feed="rows")
        rows = slice(plan.batch_rows().start, plan.batch_rows().stop)
        for each, loss in zip(calls * 2, wanted * 2, strict=True):
            close(model(**{name: x[rows] if x.dim() else x for name, x in each.items()}).loss, loss)
        close(model(inputs["input_ids"][rows]).logits, logits[rows])

    on_ranks(2, on_rank)


def test_plans_from_the_batch_runner_and_a_server_train(cli, write, serve, tmp_path):
    config = config_of("llama")
    path, saved = write(config, "config.json"), tmp_path / "served.json"
    job = {"cluster": "2xH100", "batch": BATCH, "seq": SEQ, "dtype": "f32"}
    line = {"name": "job", "model": path.name, "fix": "pp=2", **job}
    cli.run("batch", write(json.dumps(line), "jobs.jsonl"), "--out", tmp_path)
    flags = [f"--{key}={value}" for key, value in job.items()]
    cli.run("plan", path, *flags, "--fix=zero=3,dp=2", "--server", serve(), "--output", saved)
    plans = [sw.Plan.load(tmp_path / "job.plan.json"), sw.Plan.load(saved)]

    def train(model, step):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        return [step(model, tokens(), optimizer) for _ in range(2)], whole(model.state_dict())

    def plain_step(model, inputs, optimizer):
        (loss := model(**inputs).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def on_rank():
        model = build(config)
        with torch.device("meta"):
            empty = build(config)
        sharded = (
            plans[0].apply(copy.deepcopy(model)),
            plans[1].apply(empty, init=model.state_dict()),
        )
        wanted = train(model, plain_step)
        for each in sharded:
            close(train(each, sw.step), wanted)

    on_ranks(2, on_rank)


def test_a_plan_in_bf16_keeps_a_module_in_fp32_as_master_weights(planned):
    config = config_of("gpt2")
    plan, model = planned(config, cluster="1xH100"), build(config)
    ids = tokens()["input_ids"]
    with as_fake_rank(0, 1):
        plan.apply(model.eval())  # As from_pretrained leaves it.
        logits = model(ids).logits
        assert logits.dtype == torch.bfloat16
        assert torch.equal(model(ids).logits, logits)
        assert not torch.equal(model.train()(ids).logits, logits)
    assert {p.dtype for p in model.parameters()} == {torch.float32}


def test_an_inference_plan_gives_the_logits(planned):
    config = config_of("llama")
    plan = planned(config, "tp=2", inference=True, dtype="f32")
    result = sw.verify(build(config), {"input_ids": tokens()["input_ids"]}, plan)
    assert result.ok, result.reason


def test_a_module_that_is_not_the_configs_is_refused_by_name(planned):
    config = config_of("llama")
    plan = planned(config, "tp=2")
    for model, text in [
        (build(config | {"num_hidden_layers": 1}), "this one lacks 'model.layers.1."),
        (build(config | {"num_hidden_layers": 3}), "lacks this one's parameter 'model.layers.2."),
        (build(config | {"intermediate_size": 8}), r"\[40, 16\] in the plan, but \[8, 16\]"),
        (build(config | {"tie_word_embeddings": False}), "parameter 'lm_head.weight'"),
        (
            build(config | {"num_attention_heads": 2, "num_key_value_heads": 1}),
            "it has 4 attention heads, but this one has 2",
        ),
        (
            build(config | {"model_type": "mistral"}),
            "'llama', but this one is a MistralForCausalLM",
        ),
        (build(config).model, "lacks 'model.embed_tokens.weight'"),
        (build(config).requires_grad_(False), "frozen in the model; call .* or plan with --freeze"),
    ]:
        with as_fake_rank(0, 2), pytest.raises(sw.PlanMismatchError, match=text):
            plan.apply(model)
        assert all(type(p) is torch.nn.Parameter for p in model.parameters())


def test_a_plan_that_freezes_or_predicts_more_tokens_says_what_to_do(planned):
    config = config_of("llama")
    model, plan = build(config), planned(config, "dp=2", freeze="*.mlp.*")
    with pytest.raises(sw.PlanMismatchError, match=r"trained in the model; call requires_grad_"):
        plan.for_module(model)
    for layer in model.model.layers:
        layer.mlp.requires_grad_(False)
    assert decisions(plan.for_module(model)) == decisions(plan)
    config = small("deepseek_v3")
    with pytest.raises(sw.PlanMismatchError, match="plan without --mtp"):
        planned(config, "dp=2", mtp=1).for_module(module_of(config))
