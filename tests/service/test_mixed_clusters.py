"""Plans that leave devices idle, that span several kinds of node, or whose stages differ."""

import json
import random

import pytest

import shardwright as sw

MIXED = "4xH100+4xA100-40GB"
LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_hidden_layers": 12,
    "vocab_size": 8192,
}
SITES = {
    "parts": [
        {"device": {"name": "H100"}, "levels": [{"size": 4}]},
        {"device": {"name": "A100-80GB"}, "levels": [{"size": 4}]},
    ]
}


@pytest.fixture
def job(write):
    return [write(LLAMA), "--batch", 64, "--seq", 2048]


def step(plan):
    return plan["cost"]["step_seconds"]


def best_baseline(plan, without="?"):
    fitting = [each for each in plan["baselines"] if each["fits"] and without not in each["layout"]]
    return min((each["step_seconds"] for each in fitting), default=float("inf"))


def groups_of(plan):
    return plan.get("allocation", {}).get("groups", [])


def check_replay(cli, write, job, cluster, plan):
    path = write(plan, "plan.json")
    again = cli.json("evaluate", *job, "--cluster", cluster, "--plan", path)
    assert again["cost"] == plan["cost"]
    assert again["allocation"] == plan["allocation"]
    assert "<h1>" in cli.run("report", path).stdout
    difference = cli.json("diff", path, path)
    assert difference["before"] == plan["cost"]
    assert not difference["settings"]
    assert json.loads(cli.run("export", path, "--format=trace").stdout)["traceEvents"]
    return path


def test_an_awkward_count_leaves_devices_idle(cli, write, job):
    job = [job[0], "--batch", 4, "--seq", 1024, "--nic-gbps", 1]
    plan = cli.json("plan", *job, "--cluster", "3x2xH100")
    every = cli.json("plan", *job, "--cluster", "3x2xH100", "--fix", "devices=all")
    alone = cli.json("plan", *job, "--cluster", "2xH100")
    assert (plan["devices"], plan["allocation"]["idle_devices"]) == ("2", "4")
    assert every["devices"] == "6"
    assert "allocation" not in every
    assert step(plan) == pytest.approx(step(alone), rel=0.005)
    assert step(plan) < step(every)
    assert plan["search"]["lower_bound_seconds"] <= step(plan)
    for baseline in plan["baselines"]:
        if baseline["layout"].endswith("devices=2") and baseline["name"] == "megatron":
            own = cli.json(
                "evaluate", *job, "--cluster", "3x2xH100", "--layout", baseline["layout"]
            )
            assert step(own) == pytest.approx(baseline["step_seconds"])
            break
    else:
        pytest.fail("the baselines do not leave those devices idle")
    path = check_replay(cli, write, job, "3x2xH100", plan)
    assert "2 of 6; 4 stay idle" in cli.run("export", path, "--format=summary").stdout
    assert sw.Plan.load(path).world_size == 2
    cli.run("export", path, "--format=schedule")


@pytest.mark.parametrize("flags", [["--mesh", "6"], ["--fix", "dp=2"]])
def test_a_mesh_or_dp_speaks_of_every_device(cli, job, flags):
    job = [job[0], "--batch", 4, "--seq", 1024, "--nic-gbps", 1]
    assert cli.json("plan", *job, "--cluster", "3x2xH100", *flags)["devices"] == "6"


def test_a_layout_on_some_devices_costs_what_that_cluster_does(cli, job):
    some = cli.json(
        "evaluate", *job, "--cluster", "3x4xH100", "--layout", "zero=3,micro=1,devices=8"
    )
    same = cli.json("evaluate", *job, "--cluster", "2x4xH100", "--layout", "zero=3,micro=1")
    for key in ("tokens_per_second_per_device", "mfu"):  # These count the idle devices too.
        assert some["cost"].pop(key) == pytest.approx(same["cost"].pop(key) * 8 / 12)
    assert some["cost"] == same["cost"]
    assert some["layout"] == same["layout"] + ",devices=8"


@pytest.mark.parametrize("groups", ["stages", "replicas"])
def test_work_is_sized_to_the_devices(cli, write, job, groups):
    job = [*job, "--nic-gbps", 400]
    plan = cli.json("plan", *job, "--cluster", MIXED, "--fix", f"groups={groups}")
    fast, slow = sorted(groups_of(plan), key=lambda group: group["part"])
    if groups == "stages":
        assert fast["layers"] + slow["layers"] == 12
        assert fast["layers"] > slow["layers"]
    else:
        shares = [int(g["micro_batches"]) * int(g["micro_batch_size"]) for g in (fast, slow)]
        assert sum(shares) == 64
        assert shares[0] >= 2 * shares[1]
    assert int(slow["memory_limit_bytes"]) < 40 * 2**30 < int(fast["memory_limit_bytes"])
    assert step(plan) < 0.9 * step(cli.json("plan", *job, "--cluster", "4xH100"))
    path = check_replay(cli, write, job, MIXED, plan)
    assert cli.json("explain", path)["remedies"]
    assert "groups=none" in cli.error("export", path, "--format=torch")
    assert "groups=none" in cli.error("explain", path, "--op", "lm_head")


def test_a_slow_uplink_carries_activations_and_not_gradients(cli, write, job):
    def plan(gigabytes, *flags):
        sites = write(SITES | {"uplink": {"shared_gigabytes_per_second": gigabytes}}, "sites.json")
        return cli.json("plan", job[0], "--batch", 32, "--seq", 512, "--cluster", sites, *flags)

    # Each way, 0.8 billion gradients are 1.6 GB or more, and a step's activations 0.067 GB.
    assert step(plan(1, "--fix", "groups=replicas")) > 1.6
    assert 0.067 < step(plan(1, "--fix", "groups=stages")) < 0.8
    assert plan(0.01)["allocation"]["devices"] == ["4", "0"]


def test_memory_caps_each_kind(cli, job):
    plan = cli.json("plan", *job, "--cluster", MIXED, "--memory", "50GiB", "--fix", "groups=stages")
    limits = {group["part"]: int(group["memory_limit_bytes"]) for group in groups_of(plan)}
    assert limits[0] == 50 * 2**30
    assert limits[1] < 40 * 2**30


@pytest.mark.parametrize("seed", range(8))
def test_never_slower_than_a_part_alone_or_than_all_as_the_weakest(cli, write, seed):
    draw = random.Random(seed)
    size = draw.choice([1, 2])
    counts = [draw.randint(1, 2), draw.randint(1, 2)]
    weak = draw.choice(["A100-40GB", "V100-32GB"])
    config = LLAMA | {"num_hidden_layers": draw.randint(2, 5), "tie_word_embeddings": seed % 2 == 0}
    job = [write(config), "--batch", draw.choice([1, 6, 16]), "--seq", draw.choice([256, 2048])]
    job += ["--nic-gbps", draw.choice([5, 200]), "--memory", draw.choice(["8GiB", "24GiB"])]
    parts = [f"{counts[0]}x{size}xH100", f"{counts[1]}x{size}x{weak}"]
    plan = cli.json("plan", *job, "--cluster", "+".join(draw.sample(parts, 2)))
    assert plan["search"]["lower_bound_seconds"] <= step(plan)
    for cluster in [*parts, f"{sum(counts)}x{size}x{weak}"]:
        alone = cli.json("plan", *job, "--cluster", cluster)
        assert step(plan) <= step(alone) * 1.005, cluster
        assert best_baseline(plan) <= best_baseline(alone, "devices=") * 1.005, cluster


def test_stages_of_a_uniform_cluster_may_have_their_own_meshes(cli, write, job):
    layout = "devices=2+6,tp=2+1,pp=1+3,zero=1"
    given = cli.json("evaluate", *job, "--cluster", "8xH100", "--layout", layout)
    assert [group["layout"] for group in groups_of(given)] == [
        "dp=1,tp=2,sp=0,zero=1",
        "dp=2,tp=1,pp=3,sp=0,zero=1",
    ]
    assert len(given["pipeline"]["stages"]) == 4
    path = check_replay(cli, write, job, "8xH100", given)
    assert sw.Plan.load(path).world_size == 8
    searched = cli.json("plan", *job, "--cluster", "8xH100", "--fix", "devices=2+6")
    assert searched["search"]["lower_bound_seconds"] <= step(searched) <= step(given)

    given["allocation"]["groups"][1]["layout"] = "dp=4,pp=3"
    assert "is not for 6 devices" in cli.error("report", write(given, "plan.json"))


def test_python_and_the_server_take_a_mixed_cluster(cli, serve, job):
    local = cli.json("plan", *job, "--cluster", MIXED, "--fix", "groups=replicas")
    remote = sw.plan(
        job[0], cluster=MIXED, batch=64, seq=2048, fix="groups=replicas", server=serve()
    )
    assert remote.step_seconds == step(local)
    assert [row for rank in range(remote.world_size) for row in remote.batch_rows(rank)] == [
        *range(64)
    ]


@pytest.mark.parametrize(
    ("cluster", "fixed", "message"),
    [
        ("2x4xH100", "devices=6", "not whole nodes of 4; 4 would work"),
        ("2x4xH100", "devices=12", "the cluster has 8"),
        ("2x4xH100", "devices=0", "no device"),
        ("2x4xH100", "devices=most", "use all, a whole number"),
        ("2x4xH100", "tp=2+4", "as in devices=8+24"),
        ("2x4xH100", "devices=4+4,tp=3+4", "no groups have these degrees"),
        (MIXED, "devices=4", "a count for each"),
        (MIXED, "tp=1+2+4", "2 groups of devices, and values for 3"),
        (MIXED, "tp=1+2,pp=1+1+1", "one for each group"),
        (MIXED, "tp=1+2,tp=2", "given twice"),
        (MIXED, "tp=1+2,groups=none", "one value for each key"),
        ("4xH100+", "zero=1", "not a short form"),
        ("4xH100+4xH99", "zero=1", "parts[1]"),
    ],
)
def test_bad_devices_are_named(cli, job, cluster, fixed, message):
    assert message in cli.error("plan", *job, "--cluster", cluster, f"--fix={fixed}")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"device": {"name": "H100"}}, "no 'device' or 'levels' of its own"),
        ({"parts": SITES["parts"][:1]}, "from 2 to 8 'parts'"),
        ({"parts": [SITES, SITES]}, "not for a part"),
        ({"uplink": {"gigabytes_per_second": -1}}, "uplink: gigabytes_per_second"),
    ],
)
def test_a_bad_cluster_file_is_named(cli, write, job, fields, message):
    assert message in cli.error("plan", *job, "--cluster", write(SITES | fields, "sites.json"))


@pytest.mark.parametrize("verb", ["frontier", "scaling"])
def test_a_series_takes_one_kind_of_node(cli, job, verb):
    assert "one kind of node" in cli.error(verb, *job, "--cluster", MIXED)


def test_explain_doubles_the_memory_of_each_kind(cli, write):
    job = [write(LLAMA | {"num_hidden_layers": 6}), "--batch 2 --seq 32768 --nic-gbps 400"]
    plan = cli.json("plan", *job, "--fix offload=none --cluster 1xV100-16GB+1xV100-16GB")
    remedies = cli.json("explain", write(plan, "plan.json"))["remedies"]
    assert "LIMIT_MEMORY" in [each["limit"] for each in remedies]


def test_scaling_and_trainers_are_told_of_idle_devices(cli, write, job):
    job = [job[0], "--batch 4 --seq 1024 --nic-gbps 1 --cluster 3x2xH100"]
    assert "leave devices idle" in cli.run("scaling", *job, "--nodes 3").stderr
    path = write(cli.json("evaluate", *job, "--layout zero=1,devices=2"), "plan.json")
    assert "launch 2 ranks" in cli.run("export", path, "--format=megatron").stderr


def test_a_batch_lists_the_mesh_of_each_group(cli, job, tmp_path):
    jobs = tmp_path / "jobs.csv"
    jobs.write_text(f"name,model,cluster,batch,seq,fix\na,{job[0]},{MIXED},64,2048,tp=1+2\n")
    assert " | " in cli.run("batch", jobs, "--out", tmp_path / "plans").stdout
