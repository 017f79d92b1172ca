"""Layout lists, fixed choices, the planning questions, and the frameworks' settings."""

import re
import subprocess

import pytest

GPT2 = "examples/gpt2.json --cluster 2x4xH100 --batch 24 --seq 256"
MIXTRAL = "examples/mixtral-8x7b.json --cluster 8x8xH100 --batch 256 --seq 4096"
LLAMA = "examples/llama-3-8b.json --cluster 4x8xH100 --batch 96 --seq 8192"


def peak(result):
    return int(result["cost"]["peak_memory_bytes"])


@pytest.mark.parametrize(
    ("job", "layout", "message"),
    [
        (GPT2, "micro=2", "micro=1 or micro=3 would work, or --batch 16 or --batch 32"),
        (GPT2.replace("24", "20"), "dp=8", "--batch 16 or --batch 24 would work, or dp=4,tp=2"),
        (GPT2, "tp=3", "tp=2 or tp=4 would work"),
        (GPT2, "tp=2,pp=3", "pp=2 or pp=4 would work"),
        (GPT2, "dp=4,tp=2,pp=2", "is 16, but the cluster has 8 devices; dp=2 would work"),
        (GPT2, "pp=4,vpp=4", "12 layers, with what lies before and after them; vpp=3 would work"),
        (MIXTRAL, "pp=64", "32 layers, with what lies before and after them; pp=32 would work"),
        (GPT2, "vpp=2", "needs a pipeline"),
        (GPT2, "ep=2", "needs a model with experts; ep=1 would work"),
        (MIXTRAL, "ep=16", "does not divide the 8 experts; ep=8 would work"),
        (MIXTRAL, "tp=8,pp=4,ep=4", "the 2 devices of a stage that etp=8 leaves; ep=2 would"),
        (GPT2, "micro=1,micro_batches=1", "micro_batches=3 would work"),
        (GPT2, "recompute=some", "use none or selective or full"),
        (GPT2, "pp=2,PP=4", "given twice, as 2 and as 4"),
    ],
)
def test_a_layout_that_cannot_run_names_the_nearest_that_can(cli, job, layout, message):
    assert message in cli.error("evaluate", job, "--layout", layout)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fix pp=3", "pp=2 or pp=4 would work"),
        ("--fix micro_batches=5", "micro_batches=4 or micro_batches=6 would work"),
        ("--settings tp=2", "give the others in --fix or --layout"),
        ("--fix vpp=8", "vpp=7 would work"),
        ("--fix vpp=2 --mesh 8", "needs a pipeline"),
        ("--fix pp=2 --mesh 3", "but the cluster has 8"),
        ("--reserve 90GiB", "less than the device's"),
        ("--reserve 1GiB --memory 1GiB", "not both"),
    ],
)
def test_choices_that_cannot_hold(cli, flags, message):
    assert message in cli.error("plan", GPT2, flags)


def test_a_layout_is_read_as_people_write_it(cli):
    clean = cli.json("evaluate", MIXTRAL, "--layout dp=16,ep=4,pp=4,micro=2,recompute=full")
    assert clean == cli.json(
        "evaluate", MIXTRAL, "--layout", "DP=4,EP='4',pp=4,,Micro=2,recompute=FULL"
    )
    assert clean["layout"] == "dp=16,tp=1,pp=4,ep=4,micro=2,sp=0,zero=0,recompute=full"
    assert [(a["name"], a["size"]) for a in clean["mesh"]["axes"]] == [
        ("pp", "4"),
        ("dp", "4"),
        ("ep", "4"),
    ]
    assert [stage["in_flight"] for stage in clean["pipeline"]["stages"]] == [4, 3, 2, 1]
    sends = [c for c in clean["collectives"] if c["kind"] == "KIND_SEND_RECV"]
    assert {(c["axes"][0], int(c["bytes"]), c["count"]) for c in sends} == {("pp", 2**26, 8)}


def test_each_baseline_is_what_its_layout_evaluates_to_and_none_beats_the_plan(cli):
    plan = cli.json("plan", LLAMA, "--reserve 50GiB")
    assert int(plan["cost"]["memory_limit_bytes"]) == 30 * 2**30 >= peak(plan)
    for baseline in plan["baselines"]:
        again = cli.json("evaluate", LLAMA, "--reserve 50GiB --layout", baseline["layout"])
        assert again["baselines"] == []
        assert again["cost"]["step_seconds"] == baseline["step_seconds"]
        assert not baseline["fits"] or plan["cost"]["step_seconds"] <= baseline["step_seconds"]
    asked = cli.json("evaluate", LLAMA, "--reserve 50GiB --layout zero=3 --baselines")
    assert asked["baselines"] == plan["baselines"]


@pytest.mark.parametrize(("cluster", "batch"), [("7xH100", 13), ("3x2xH100", 1), ("1xH100", 9)])
def test_plan_takes_any_batch_on_any_number_of_devices(cli, cluster, batch):
    job = f"examples/gpt2.json --cluster {cluster} --batch {batch} --seq 1024 --memory 3GiB"
    assert peak(cli.json("plan", job)) <= 3 * 2**30


def test_a_pipeline_goes_with_a_mesh_and_pins(cli):
    flags = "--fix pp=2 --pin *.c_fc.weight=S(0),S(1) --mesh"
    plan = cli.json("plan", GPT2, flags, "2x2")
    assert plan == cli.json("plan", GPT2, flags, "2x2x2")
    assert {p["layout"] for p in plan["parameters"] if "c_fc.weight" in p["name"]} == {"S(0),S(1)"}
    assert plan["parameters"][0]["stages"] == [0, len(plan["pipeline"]["stages"]) - 1]
    assert {mesh["pp"] for mesh in plan["search"]["meshes"]} == {2}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda p: p["blocks"][3].update(stage=1), "must count up from 0"),
        (lambda p: p["blocks"][-1].update(stage=2), "a multiple of the pipeline's 2 ranks"),
        (lambda p: p["blocks"].reverse(), "in order from the first"),
        (lambda p: p.update(micro_batches=5), "do not divide the batch of 24"),
        (lambda p: p["pipeline"].update(axis="dp"), "must be the mesh's first"),
    ],
)
def test_an_edited_plan_is_checked(cli, write, edit, message):
    plan = cli.json("evaluate", GPT2, "--layout pp=2,micro=1")
    edit(plan)
    assert message in cli.error("evaluate", GPT2, "--plan", write(plan, "plan.json"))


def test_the_front_trades_time_for_memory(cli):
    points = cli.json("frontier", GPT2, "--points 4")["points"]
    assert 3 <= len(points) <= 4
    assert points[0]["cost"] == cli.json("plan", GPT2)["cost"]
    for larger, smaller in zip(points, points[1:], strict=False):
        assert peak(smaller) < peak(larger)
        assert smaller["cost"]["step_seconds"] > larger["cost"]["step_seconds"]
    assert peak(cli.json("plan", GPT2, f"--memory {peak(points[-1])}")) <= peak(points[-1])
    assert "does not fit" in cli.run("frontier", GPT2, "--memory 1MiB", code=3).stdout


def test_scaling_finds_the_fewest_nodes(cli):
    job = "examples/gpt2.json --batch 12 --seq 128 --memory 450MiB --fix offload=none --cluster"
    result = cli.json("scaling", job, "8x2xH100")
    assert result["fewest_nodes"] == "3"
    cli.run("plan", job, "3x2xH100")
    cli.run("plan", job, "2x2xH100", code=3)
    assert [p["nodes"] for p in result["points"] if p["fits"]] == ["3", "4", "8"]
    given = cli.json("scaling", job, "2xH100 --nodes 5,1")["points"]
    assert [(p["devices"], p["fits"]) for p in given] == [("2", False), ("10", True)]
    assert "fits on none" in cli.run("scaling", job, "2x2xH100", code=3).stdout


def megatron(cli, path):
    text = cli.run("export", path, "--format megatron").stdout
    script = text + 'printf "%s\\n" "${MEGATRON_ARGS[@]}"'
    return text, " ".join(subprocess.check_output(["bash", "-c", script], text=True).splitlines())


def test_megatron_gets_its_own_arguments(cli, tmp_path):
    path = tmp_path / "plan.json"
    layout = "tp=2,sp=1,pp=2,vpp=3,cp=2,ep=4,micro=2,zero=1,recompute=full"
    cli.run("evaluate", MIXTRAL, "--layout", layout, "-o", path)
    assert megatron(cli, path)[1].endswith(
        "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 "
        "--pipeline-model-parallel-layout Et*5|t*6|t*6|t*5|t*5|t*5L --context-parallel-size 2 "
        "--cp-comm-type p2p --expert-model-parallel-size 4 "
        "--moe-grouped-gemm "
        "--moe-token-dispatcher-type alltoall --micro-batch-size 2 --global-batch-size 256 "
        "--seq-length 4096 --use-distributed-optimizer --overlap-grad-reduce "
        "--overlap-param-gather --recompute-granularity full --recompute-method uniform "
        "--recompute-num-layers 1 --bf16 --grad-reduce-in-bf16 --optimizer adam"
    )
    assert "torchtitan cannot run layout" in cli.error("export", path, "--format torchtitan")


def test_settings_need_no_more_memory_than_was_predicted(cli, tmp_path):
    path = tmp_path / "plan.json"
    cli.run("evaluate", LLAMA, "--layout zero=3,micro=1,recompute=selective -o", path)
    assert "--recompute-modules core_attn layernorm mlp --" in megatron(cli, path)[1]
    for flag, cure in ("--optimizer sgd", "--optimizer adamw"), ("--dtype f16", "--dtype bf16"):
        cli.run("evaluate", LLAMA, flag, "--layout zero=3,micro=1 -o", path)
        assert cure in cli.error("export", path, "--format torchtitan")


def test_an_export_says_what_it_costs_in_place_of_the_plan(cli, write, tmp_path):
    path, ran = tmp_path / "plan.json", tmp_path / "ran"
    plan = cli.json("plan", LLAMA)
    write(plan | {"model_name": f"x\ntouch {ran}"}, "plan.json")
    for name in ("megatron", "torchtitan"):
        baseline = next(each for each in plan["trainers"] if each["name"] == name)
        settings = cli.json("export", path, "--format", name)
        assert (settings["layout"], settings["fits"]) == (baseline["layout"], True)
        more = 100 * (baseline["step_seconds"] / plan["cost"]["step_seconds"] - 1)
        assert float(re.search(r"([-+.\d]+)% against", settings["text"])[1]) == round(more, 1)
    megatron(cli, path)
    assert not ran.exists()
    cli.run("plan", GPT2.replace("24", "7"), "--fix dp=8 -o", path)
    assert "no baseline that megatron can run" in cli.error("export", path, "--format megatron")


SMALL = {"hidden_size": 256, "num_attention_heads": 8, "vocab_size": 1000}


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2, "num_experts": 16}, 6),
        ({"model_type": "deepseek_v3", "first_k_dense_replace": 1, "num_key_value_heads": 8}, 2),
        ({"model_type": "gpt2"}, 1),
    ],
)
def test_layers_are_the_configs_even_where_they_differ(cli, write, config, layers):
    model = write(SMALL | config | {"num_hidden_layers": layers})
    job = f"--cluster {layers}xH100 --batch 6 --seq 64 --layout pp={layers},micro=1"
    blocks = cli.json("evaluate", model, job)["blocks"]
    assert [each["layer"] for each in blocks] == [False, *[True] * layers, False]


@pytest.mark.parametrize(
    ("layout", "message"),
    [("tp=8", "12 heads among 8 ranks"), ("tp=4,sp=1", "a sequence of 250 into 4 parts")],
)
def test_no_settings_are_written_that_a_framework_would_refuse(cli, tmp_path, layout, message):
    saved = tmp_path / "plan.json"
    cli.run("evaluate", GPT2.replace("256", "250"), "--layout", layout, "-o", saved)
    assert message in cli.error("export --format megatron", saved)


@pytest.mark.parametrize("name", ["gpt2_dynamo", "gpt2_torchscript", "bert_base_torchscript"])
def test_an_exporters_mask_does_not_prevent_micro_batches(cli, data, name):
    def operators(batch, layout):
        job = f"--cluster 2xH100 --batch {batch} --seq 128 --layout {layout}"
        listed = cli.json("evaluate", data / f"onnx/{name}.onnx", job)["operators"]
        return [(each["name"], each["outputs"][0]["local_shape"]) for each in listed]

    assert operators(12, "micro=2") == operators(4, "dp=2")


def test_a_fixed_vpp_takes_a_pipeline_that_the_other_degrees_leave_room_for(cli):
    job = "examples/gpt2.json --cluster 3x4xH100 --batch 12 --seq 64 --fix tp=4,vpp=2"
    assert cli.json("plan", job)["mesh"]["axes"][0]["size"] == "3"
    assert peak(cli.json("plan", job, "--memory 1MiB", code=3)) > 1 << 20


def test_an_axis_of_one_device_takes_no_baseline_from_a_framework(cli):
    job = "plan examples/mlp.json --cluster 8xH100 --framework paddle --mesh"
    plain, padded = (cli.json(job, mesh) for mesh in ("8", "1x8"))
    assert padded["cost"]["step_seconds"] == pytest.approx(plain["cost"]["step_seconds"])
    assert [each["name"] for each in padded["baselines"]] == [
        each["name"] for each in plain["baselines"]
    ]


def test_the_search_is_no_slower_than_with_its_mesh_and_micro_batches_given(cli):
    job = "examples/llama-3-70b.json --cluster 128x8xH100 --batch 1024 --seq 8192"
    job += " --settings offload=none"
    searched = cli.json("plan", job)["cost"]["step_seconds"]
    two = cli.json("plan", job, "--fix micro_batches=2 --mesh 4x128x2")["cost"]["step_seconds"]
    assert searched <= 1.005 * two
