"""--lora, --freeze, --frozen-dtype and the optimizers, through the binary."""

import json
import math

import pytest

HIDDEN, INNER, LAYERS, VOCABULARY = 256, 512, 6, 1024
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
}
MATRICES = LAYERS * (4 * HIDDEN * HIDDEN + 3 * HIDDEN * INNER)
SIDES = LAYERS * (8 * HIDDEN + 3 * (HIDDEN + INNER))  # Their rows and columns.
TABLES, NORMS = 2 * VOCABULARY * HIDDEN, (2 * LAYERS + 1) * HIDDEN
ALL = MATRICES + TABLES + NORMS
JOB = "--cluster 4xH100 --batch 8 --seq 64"
LAYER = "base_model.model.model.layers.2."
ALONE = ",bucket=0"  # So that each tensor has its own collectives.


@pytest.fixture
def model(write):
    return write(CONFIG)


@pytest.fixture
def evaluate(cli, model):
    return lambda layout, *flags: cli.json(
        "evaluate", model, JOB, "--layout", layout + ALONE, *flags
    )


def memory(plan, kind):
    return int(plan["cost"]["memory"][kind + "_bytes"])


def moved(plan, **wanted):
    """The tensors of the collectives that have these fields."""
    return {c["tensor"] for c in plan["collectives"] if wanted.items() <= c.items()}


def weights(plan):
    return {each["name"]: each for each in plan["parameters"] + plan["buffers"]}


@pytest.mark.parametrize(
    ("flags", "adapters", "trained"),
    [
        ("", 0, ALL),
        ("--lora 8", 8 * SIDES, 8 * SIDES),
        ("--lora 8 --lora-targets all-linear", 8 * SIDES, 8 * SIDES),
        ("--lora 2 --lora-targets q_proj,self_attn.v_proj", *[LAYERS * 8 * HIDDEN] * 2),
        ("--lora 2 --lora-targets lm_head", *[2 * (HIDDEN + VOCABULARY)] * 2),
        ("--lora 8 --freeze model.layers.[0-2].*", 8 * SIDES, 4 * SIDES),
        ("--freeze *_proj.weight --freeze lm_head.weight", 0, TABLES // 2 + NORMS),
    ],
)
def test_inspect_counts_all_weights_and_the_trained_ones(cli, model, flags, adapters, trained):
    found = cli.json("inspect", model, flags)
    assert int(found["parameter_count"]) == ALL + adapters
    assert int(found["trained_parameter_count"]) == trained


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lora-targets q_proj", "--lora-targets needs --lora"),
        ("--lora 4 --lora-targets q_proj,proj", "'proj' matches no linear layer"),
        ("--lora 4 --lora-targets embed_tokens", "'embed_tokens' matches no linear layer"),
        ("--lora 99999999999999999", "overflows"),
        ("--freeze model.layer.*", "--freeze 'model.layer.*' matches no parameter"),
        ("--freeze *", "nothing is left to train"),
        ("--lora 4 --freeze *lora*", "nothing is left to train"),
        ("--frozen-dtype nf4", "nothing is frozen"),
        ("--frozen-dtype nf4 --freeze *embed*", "none of those is frozen"),
    ],
)
def test_bad_options_name_their_cause(cli, model, flags, words):
    assert words in cli.error("inspect", model, flags)


def graph_of(parameters, ops, **more):
    return {
        "inputs": [{"name": "x", "shape": [4, 2, 3], "dtype": "f32"}],
        "parameters": [{"name": n, "shape": s, "dtype": "f32"} for n, s in parameters.items()],
        "ops": [
            {"name": name, "type": kind, "inputs": inputs, "outputs": [name], "attrs": attrs}
            for name, kind, inputs, attrs in ops
        ],
        "outputs": [ops[-1][0]],
        **more,
    }


def test_every_form_of_a_linear_layer_gets_an_adapter_and_a_buffer_is_no_weight(cli, write):
    shapes = {"fc.w_0": [6, 5], "onnx::MatMul_7": [5, 7], "t": [8, 7], "left": [4, 4], "e": [8, 9]}
    ops = [
        ("flat", "flat_matmul", ["x", "fc.w_0"], {}),
        ("/body/mlp.0/MatMul", "matmul", ["flat", "onnx::MatMul_7"], {}),
        ("turned", "transpose", ["t"], {"perm": [1, 0]}),
        ("a", "matmul", ["/body/mlp.0/MatMul", "turned"], {}),
        ("b", "matmul", ["left", "a"], {}),
        ("c", "einsum", ["b", "e"], {"equation": "bi,io->bo"}),
        ("d", "batch_norm", ["c", "gain", "gain", "mean", "mean"], {}),
        ("y", "linear", ["d", "last"], {}),
    ]
    path = write(graph_of(shapes | {"gain": [9], "mean": [9], "last": [2, 9]}, ops))
    before, found = cli.json("inspect", path), cli.json("inspect", path, "--lora 3")
    own = {x["name"]: [int(n) for n in x["shape"]] for x in found["parameters"]}
    features = {"fc": (6, 5), "body.mlp.0": (5, 7), "t": (7, 8), "left": (4, 4), "e": (8, 9)}
    for module, (inner, outer) in features.items():
        assert own.pop(f"base_model.model.{module}.lora_A.default.weight") == [3, inner]
        assert own.pop(f"base_model.model.{module}.lora_B.default.weight") == [outer, 3]
    assert not any("lora" in name or "mean" in name for name in own)
    added = 3 * sum(map(sum, features.values()))
    assert int(found["trained_parameter_count"]) == added
    assert int(found["parameter_count"]) == int(before["parameter_count"]) + added
    plan = cli.json("plan", path, "--cluster 2xH100 --lora 3 --frozen-dtype int8")
    assert {x["name"] for x in plan["buffers"] if x["dtype"] == "qi8"} == {
        "base_model.model." + name.replace("fc.", "fc.base_layer.") for name in shapes
    }


def test_an_onnx_layer_is_found_by_its_path_though_its_weight_has_no_name(cli, data):
    path = data / "onnx/bert_base_torchscript.onnx"
    found = cli.json("inspect", path, "--batch 2 --seq 8 --lora 4 --lora-targets query")
    assert int(found["trained_parameter_count"]) == 12 * 4 * (768 + 768)


@pytest.mark.parametrize(
    ("file", "layers", "count", "hidden", "keys"),
    [
        ("vit_base_dynamo.onnx", "m.vit.layers", 12, 768, 768),
        ("llama_small_torchscript.onnx", "m.model.layers", 4, 512, 256),
    ],
)
def test_either_onnx_exporters_weights_answer_to_their_modules(
    cli, data, file, layers, count, hidden, keys
):
    def inspect(flags):
        return cli.json("inspect", data / "onnx" / file, "--batch 2 --seq 8", flags)

    adapted = inspect("--lora 4 --lora-targets k_proj")
    assert int(adapted["trained_parameter_count"]) == count * 4 * (hidden + keys)
    assert not [warning for warning in adapted["warnings"] if "module" in warning]
    frozen = inspect(f"--freeze {layers}.[01].*.k_proj.weight")
    assert int(frozen["parameter_count"]) - int(frozen["trained_parameter_count"]) == (
        2 * hidden * keys
    )


def test_a_glob_freezes_a_weight_by_the_module_that_its_product_states(cli, write):
    ops = [
        ("a", "matmul", ["x", "val_1"], {"module": "body.up"}),
        ("y", "matmul", ["a", "val_2"], {"module": "head"}),
    ]
    found = cli.json(
        "inspect", write(graph_of({"val_1": [3, 5], "val_2": [5, 7]}, ops)), "--freeze body.*"
    )
    assert (int(found["trained_parameter_count"]), found["warnings"]) == (5 * 7, [])


def test_a_layer_without_a_path_is_found_by_its_bias(cli, write):
    ops = [("a", "matmul", ["x", "val_1"], {}), ("y", "add", ["a", "mlp.up.bias"], {})]
    path = write(graph_of({"val_1": [3, 5], "mlp.up.bias": [5]}, ops))
    found = cli.json("inspect", path, "--lora 2 --lora-targets up")
    assert int(found["trained_parameter_count"]) == 2 * (3 + 5)


def test_a_graph_must_suit_the_options(cli, write):
    ops = [("y", "matmul", ["x", "w"], {})]
    path = write(graph_of({"w": [3, 3]}, ops, mtp=1))
    assert cli.json("inspect", path, "--mtp 1") == cli.json("inspect", path)
    assert "--mtp is 2, but " in cli.error("inspect", path, "--mtp 2")
    assert "name some with --lora-targets" in cli.error("inspect", path, "--lora 2")
    path = write(graph_of({"w": [3, 3]}, ops, holds_backward=True))
    assert "its own backward pass" in cli.error("inspect", path, "--freeze w")


def test_frozen_weights_have_no_gradient_or_state_and_zero_3_shards_them(evaluate):
    plan = evaluate("dp=4,zero=3", "--lora 8")
    adapters = 8 * SIDES // 4
    assert memory(plan, "parameter") == 2 * ALL // 4 + 4 * adapters
    assert (memory(plan, "gradient"), memory(plan, "optimizer_state")) == (
        4 * adapters,
        8 * adapters,
    )
    frozen = {each["name"] for each in plan["buffers"]}
    assert frozen <= moved(plan, kind="KIND_ALL_GATHER")
    assert moved(plan, kind="KIND_REDUCE_SCATTER") == {x["name"] for x in plan["parameters"]}


def test_layers_below_the_first_trained_one_have_no_backward_pass(evaluate):
    frozen = ["--freeze *embed*", "--freeze model.layers.[0-2].*"]
    full, plan = evaluate("dp=4,zero=3"), evaluate("dp=4,zero=3", *frozen)
    inference = evaluate("dp=4,zero=3", "--inference")
    for own, whole, forward in zip(
        *(x["operators"] for x in (plan, full, inference)), strict=False
    ):
        if own["name"].endswith("layers.1.mlp.up_proj"):
            assert own["compute_seconds"] == pytest.approx(forward["compute_seconds"], rel=0.1)
            assert own["compute_seconds"] < whole["compute_seconds"] / 2
    assert not [name for name in moved(plan, phase="PHASE_BACKWARD") if "layers.1." in name]
    assert memory(plan, "activation") < 0.65 * memory(full, "activation")


@pytest.mark.parametrize("sp", [0, 1])
def test_tensor_parallelism_splits_an_adapter_as_its_layer(evaluate, sp):
    plan, full = evaluate(f"tp=4,sp={sp}", "--lora 8"), evaluate(f"tp=4,sp={sp}")
    own = weights(plan)
    layouts = [
        own[f"{LAYER}mlp.{layer}.lora_{side}.default.weight"]["layout"]
        for layer in ("up_proj", "down_proj")
        for side in "AB"
    ]
    assert layouts == ["I", "S(0)", "S(1)", "I"]

    def volume(of):
        return sum(int(c["bytes"]) * c["count"] for c in of["collectives"])

    assert volume(plan) < 1.3 * volume(full)


def test_expert_parallelism_splits_the_weights_that_adapters_merge_into(cli, write):
    path = write(CONFIG | {"model_type": "mixtral", "num_key_value_heads": 4})
    plan = cli.json("evaluate", path, JOB, "--lora 4 --layout dp=4,ep=4")
    name = LAYER + "mlp.experts.base_layer.base_layer.down_proj"
    assert weights(plan)[name]["layout"] == "S(0)"
    assert not [x for x in moved(plan, kind="KIND_ALL_GATHER") if "lora_merge" in x or x == name]
    assert "name both" in cli.error("inspect", path, "--lora 4 --lora-targets w1")


@pytest.mark.parametrize(("dtype", "bits"), [("nf4", 4.5), ("int8", 8.03125), ("fp8", 8.03125)])
def test_quantised_matrices_are_stored_and_gathered_narrow_and_widened_to_use(
    evaluate, dtype, bits
):
    wide = evaluate("dp=4,zero=3", "--lora 8")
    plan = evaluate("dp=4,zero=3", "--lora 8 --frozen-dtype", dtype)
    assert memory(wide, "parameter") - memory(plan, "parameter") == MATRICES * (2 - bits / 8) / 4
    name = LAYER + "mlp.up_proj.base_layer.weight"
    sizes = {int(c["bytes"]) for c in plan["collectives"] if c["tensor"] == name}
    assert sizes == {HIDDEN * INNER * bits / 8}
    slower = {
        own["name"].rpartition(".")[2]
        for own, before in zip(plan["operators"], wide["operators"], strict=True)
        if own["compute_seconds"] > before["compute_seconds"]
    }
    assert slower == {f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")}


def test_a_dequantised_weight_counts_while_its_product_runs(cli, write):
    graph = graph_of(
        {"a": [3, 3], "w": [3, 4096], "b": [4096, 1]},
        [(n, "matmul", [x, w], {}) for n, x, w in ("hxa", "ihw", "yib")],
    )
    flags = "--cluster 1xH100 --op i --freeze w"
    scratch = [
        int(cli.json("strategies", write(graph), flags, more)["strategies"][0]["scratch_bytes"])
        for more in ("", "--frozen-dtype nf4")
    ]
    assert scratch == [0, 3 * 4096 * 4]


@pytest.mark.parametrize(
    ("optimizer", "moments"),
    [
        ("muon", 4 * MATRICES + 8 * (TABLES + NORMS)),
        ("adafactor", 4 * (SIDES + 2 * (VOCABULARY + HIDDEN) + NORMS)),
        ("adamw-8bit", 2 * (1 + 4 / 256) * (MATRICES + TABLES) + 8 * NORMS),
    ],
)
def test_an_optimizer_keeps_its_own_state(evaluate, optimizer, moments):
    plan = evaluate("dp=4", "--optimizer", optimizer)
    assert memory(plan, "optimizer_state") == 4 * ALL + moments
    assert not moved(plan, phase="PHASE_UPDATE")


def test_muon_trades_shards_for_whole_matrices_and_shares_their_work(cli):
    def cost(layout, optimizer):
        job = "examples/llama-3-8b.json --cluster 8xH100 --batch 8 --seq 512 --layout"
        return cli.json("evaluate", job, layout, "--optimizer", optimizer)

    def extra(layout):
        pair = (cost(layout, name)["cost"]["compute_seconds"] for name in ("muon", "adamw"))
        return next(pair) - next(pair)

    shapes = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(4096, 14336)] * 3
    at_peak = 32 * 5 * sum(4 * m * m * n + 2 * m**3 for m, n in shapes) / 989e12
    assert at_peak < extra("dp=8") < 2.5 * at_peak
    assert 8 * extra("dp=8,zero=3") == pytest.approx(extra("dp=8"), rel=0.5)
    plan = cost("dp=8,zero=3", "muon")
    traded = moved(plan, kind="KIND_ALL_TO_ALL", phase="PHASE_UPDATE")
    assert traded == {name for name in weights(plan) if "_proj" in name}


def test_the_update_can_be_the_peak(cli):
    job = "examples/llama-3-8b.json --cluster 8xH100 --batch 8 --seq 8 --layout dp=8"
    plan = cli.json("evaluate", job, "--optimizer adafactor")
    assert plan["cost"]["peak_phase"] == "PHASE_UPDATE"
    assert memory(plan, "temporary") == 2 * 4 * 128256 * 4096


@pytest.mark.parametrize(
    "flags",
    [
        "--lora 4 --freeze model.layers.0.* --frozen-dtype nf4 --fix zero=3,dp=4",
        "--freeze *embed* --freeze model.layers.[0-3].* --optimizer muon --fix pp=2",
        "--optimizer adafactor",
    ],
)
def test_a_saved_plan_is_the_same_job_wherever_it_is_opened(cli, model, tmp_path, flags):
    path = tmp_path / "plan.json"
    plan = cli.json("plan", model, JOB, flags)
    path.write_text(json.dumps(plan))
    step = plan["cost"]["step_seconds"]
    assert plan["search"]["lower_bound_seconds"] <= step
    assert all(step <= x["step_seconds"] * (1 + 1e-9) for x in plan["baselines"])
    for again in ("", flags.partition(" --fix")[0]):
        own = cli.json("evaluate", model, "--cluster 4xH100 --plan", path, again)
        assert (own["cost"], own["options"]) == (plan["cost"], plan["options"])
    if "zero=3" in flags:
        matrices = [x for x in plan["buffers"] if len(x["shape"]) > 1]
        assert all(
            4 * math.prod(map(int, x["local_shape"])) == math.prod(map(int, x["shape"]))
            for x in matrices
        )
        summary = cli.run("export", path, "--format summary").stdout
        assert "LoRA of rank 4; model.layers.0.* frozen; frozen matrices in nf4" in summary
        assert "frozen, nf4" in summary
        assert "adapters" in cli.error("export", path, "--format paddle")
    assert "edited" not in cli.run("report", path, "-o", tmp_path / "report.html").stderr
    cli.run("explain", path)


@pytest.mark.parametrize("flags", ["--lora 4", "--freeze *embed*", "--optimizer adamw-8bit"])
@pytest.mark.parametrize("trainer", ["megatron", "torchtitan"])
def test_a_trainers_settings_do_not_describe_another_job(cli, evaluate, write, flags, trainer):
    error = cli.error("export", write(evaluate("dp=4", flags), "plan.json"), "--format", trainer)
    assert "would train another job" in error
    assert "dp=4,tp=1" in error


def test_diff_names_the_fine_tuning_and_the_optimizer(cli, evaluate, write):
    before = write(evaluate("dp=4"), "before.json")
    after = write(evaluate("dp=4", "--lora 4 --optimizer adamw-8bit"), "after.json")
    changes = {x["name"]: x["after"] for x in cli.json("diff", before, after)["settings"]}
    assert changes == {"mode": "training with 8-bit AdamW", "fine-tuning": "LoRA of rank 4"}


def test_pins_take_the_base_models_names(cli, model):
    pin = "--mesh 4 --pin model.layers.*.mlp.up_proj.weight=S(1)"
    own = weights(cli.json("plan", model, JOB, "--lora 4 --lora-targets up_proj", pin))
    assert own[LAYER + "mlp.up_proj.base_layer.weight"]["layout"] == "S(1)"


def test_the_error_to_expect_is_more_than_that_of_the_measured_jobs(cli):
    job = "examples/llama-3-8b.json --cluster 8xH100 --batch 8 --seq 8192 --runtime torchtitan"
    plain, *others = (
        cli.json("evaluate", job, "--layout dp=8,zero=3", flags)["accuracy"]
        for flags in ("", "--lora 8", "--optimizer muon")
    )
    for own in others:
        assert own["expected_error"] > plain["expected_error"]
        assert not own["measured"]


def test_a_server_and_a_batch_tell_the_options_apart(cli, model, serve, write, tmp_path):
    server = serve()
    counts = [
        int(cli.json("inspect", model, "--server", server, flags)["trained_parameter_count"])
        for flags in ("--lora 1", "--lora 2", "--lora 2 --lora-targets q_proj")
    ]
    assert counts == [SIDES, 2 * SIDES, LAYERS * 4 * HIDDEN]
    job = {"name": "a", "model": str(model), "cluster": "1xH100", "batch": 1, "seq": 8, "lora": 2}
    for targets in (["q_proj", "v_proj"], ["q_proj"]):
        jobs = write(json.dumps(job | {"lora_targets": targets}), "jobs.jsonl")
        cli.run("batch", jobs, "--out", tmp_path / "out")
        plan = json.loads((tmp_path / "out/a.plan.json").read_text())
        assert len(plan["parameters"]) == 2 * LAYERS * len(targets)
