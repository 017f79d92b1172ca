"""What a runtime changes, and the error that a plan states."""

import pytest

LLAMA = "examples/llama-3-8b.json --cluster 2x8xH100 --batch 32 --seq 4096"
GPT2 = "examples/gpt2.json --cluster 4xH100 --batch 4 --seq 64"
PARAMETERS = 8_030_261_248


def cost(cli, layout, job=LLAMA):
    return cli.json("evaluate", job, "--layout", layout)["cost"]


def with_runtime(write, **constants):
    runtimes = [{"name": "ideal", **constants}]
    levels = [{"size": 8}, {"size": 2}]
    cluster = write({"device": {"name": "H100"}, "levels": levels, "runtimes": runtimes}, "c.json")
    return LLAMA.replace("2x8xH100", str(cluster)) + " --runtime ideal"


@pytest.mark.parametrize(
    ("runtime", "dtype", "zero", "width"),
    [
        ("shardwright", "bf16", 0, 2),
        ("megatron", "bf16", 0, 4),
        ("megatron", "f16", 0, 2),
        ("megatron-deepspeed", "bf16", 0, 2),
        ("Megatron_DeepSpeed", "bf16", 1, 6),
    ],
)
def test_gradients_are_kept_as_the_framework_keeps_them(cli, runtime, dtype, zero, width):
    found = cost(cli, f"zero={zero},runtime={runtime}", f"{LLAMA} --dtype {dtype}")
    assert int(found["memory"]["gradient_bytes"]) == width * PARAMETERS


@pytest.mark.parametrize(
    ("runtime", "dtype", "width"),
    [("shardwright", "bf16", 4), ("shardwright", "f16", 4), ("shardwright", "f32", 4)]
    + [("fsdp", "bf16", 2), ("ideal", "bf16", 2)],
)
def test_only_our_runtime_widens_the_sum_over_micro_batches(cli, runtime, dtype, width):
    found = cost(cli, f"zero=1,micro=1,runtime={runtime}", f"{LLAMA} --dtype {dtype}")
    assert int(found["memory"]["gradient_bytes"]) == width * PARAMETERS


@pytest.mark.parametrize("node", [{}, {"gigabytes_per_second": 192}])
def test_four_devices_with_no_switch_have_three_links_each(cli, write, node):
    def seconds(**level):
        cluster = write({"device": {"name": "MI300X"}, "levels": [{"size": 4, **level}]}, "c.json")
        return cost(cli, "tp=4", GPT2.replace("4xH100", str(cluster)))["communication_seconds"]

    assert seconds(**node) == pytest.approx(seconds(gigabytes_per_second=192, peers=0))


def test_fused_kernels_keep_less(cli, write):
    def saved(**constants):
        memory = cost(cli, "zero=1", with_runtime(write, **constants))["memory"]
        return int(memory["activation_bytes"])

    tokens = 2 * 4096
    assert saved() - saved(fuses_gates=True) == 32 * tokens * 14336 * 2
    assert saved() - saved(fuses_loss=True) == tokens * 128256 * 2


def test_ranks_that_hold_the_same_tensor_share_its_send(cli, write):
    def sent(**constants):
        plan = cli.json("evaluate", with_runtime(write, **constants), "--layout tp=8,pp=2,micro=1")
        return {int(each["bytes"]) for each in plan["collectives"] if "SEND" in each["kind"]}

    assert sent() == {4096 * 4096 * 2}
    assert sent(scatters_sends=True) == {4096 * 4096 * 2 // 8}


def test_a_slow_host_sets_the_pace_only_of_short_kernels(cli):
    small = cost(cli, "tp=4", GPT2)
    assert small["host_seconds"] > 0.7 * small["step_seconds"]
    assert cost(cli, "tp=4,runtime=ideal", GPT2)["host_seconds"] == 0
    assert cost(cli, "zero=1")["host_seconds"] < 1e-3
    assert "waiting for the host" in cli.run("evaluate", GPT2, "--layout tp=4").stdout


def test_under_a_slow_host_the_search_makes_fewer_launches(cli, tmp_path):
    job = "examples/gpt2.json --cluster 8xH100 --batch 8 --seq 1024"
    ideal = tmp_path / "ideal.json"
    cli.run("plan", job, "--runtime ideal -o", ideal)
    reevaluated = cli.json("evaluate", job, "--runtime shardwright --plan", ideal)
    plan = cli.json("plan", job)
    step = plan["cost"]["step_seconds"]
    assert 0.4 * step < plan["search"]["objective_seconds"] <= step
    assert step < reevaluated["cost"]["step_seconds"]
    assert any("waits for its host" in each for each in plan["warnings"])


@pytest.mark.parametrize(
    ("runtime", "pads"),
    [("megatron", True), ("megatron-deepspeed", True), ("nemo", True)]
    + [("shardwright", False), ("torchtitan", False)],
)
@pytest.mark.parametrize("layout", ["dp=4", "tp=4,micro=16"])
def test_an_odd_vocabulary_slows_the_head_unless_it_is_padded(cli, write, runtime, pads, layout):
    def head(vocabulary):
        config = write({"model_type": "gpt2", "n_layer": 1, "vocab_size": vocabulary}, "c.json")
        job = f"--cluster 4xH100 --batch 32 --seq 1024 --runtime {runtime} --layout {layout}"
        operators = cli.json("evaluate", config, job)["operators"]
        return next(each["compute_seconds"] for each in operators if each["name"] == "lm_head")

    assert head(50257) / head(50304) == pytest.approx(1 if pads else 1 / 0.3, rel=0.05)


def test_gpt2_on_one_node_gains_nothing_over_data_parallelism(cli):
    plan = cli.json("plan", "examples/gpt2.json --cluster 8xH100 --batch 64 --seq 1024")
    baseline = next(each for each in plan["baselines"] if each["name"] == "data_parallel")
    assert baseline["step_seconds"] < 1.05 * plan["cost"]["step_seconds"]
    assert not [each for each in plan["warnings"] if "idle" in each]


def test_a_plan_keeps_its_runtime(cli, tmp_path):
    saved = tmp_path / "plan.json"
    plan = cli.json("plan", GPT2, "--fix runtime=megatron -o", saved)
    assert plan["runtime"]["name"] == "megatron"
    assert cli.json("evaluate", GPT2, "--plan", saved)["cost"] == plan["cost"]
    assert plan["cost"]["step_seconds"] <= min(b["step_seconds"] for b in plan["baselines"])
    flags = cli.run("export --format megatron", saved).stdout
    assert "--grad-reduce-in-bf16" not in flags
    assert "evaluated under the runtime" not in flags


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layout runtime=jax", "use shardwright or nemo or megatron or"),
        ("--layout dp=4 --runtime jax", "unknown runtime 'jax'"),
        ("--layout runtime=fsdp --runtime megatron", "names one runtime, and --runtime names"),
    ],
)
def test_a_runtime_that_cannot_be(cli, flags, message):
    assert message in cli.error("evaluate", GPT2, flags)


def test_the_summary_states_the_error_to_expect(cli):
    def plan(device, runtime):
        job = f"examples/llama-3-8b.json --cluster 8x{device} --batch 8 --seq 4096"
        return "evaluate", job, f"--layout zero=1,runtime={runtime}"

    known = cli.json(*plan("B200", "megatron"))["accuracy"]
    assert known["measured"]
    assert 0 < known["expected_error"] < 0.15
    assert known["basis"] in cli.run(*plan("B200", "megatron")).stdout
    assert not cli.json(*plan("B200", "shardwright"))["accuracy"]["measured"]
    for device in ("MI300X", "tpu-v4", "TPU-v5p", "Ascend-910B"):
        result = cli.json(*plan(device, "megatron"))
        assert result["accuracy"]["expected_error"] > known["expected_error"]
        assert any("data sheet but no kernel timings" in each for each in result["warnings"])


def test_fused_kernels_keep_no_more_for_adapters_than_their_layers_keep(cli):
    def saved(flags):
        job = "examples/llama-3-8b.json --cluster 1xH100 --batch 1 --seq 4096 --layout runtime=nemo"
        return int(cli.json("evaluate", job, flags)["cost"]["memory"]["activation_bytes"])

    assert saved("--lora 16") == pytest.approx(saved("--dtype bf16"), rel=0.03)
