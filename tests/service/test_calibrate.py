"""From logs, topologies and measured steps to a cluster file."""

import itertools
import json
import shutil

import pytest
from checkout import ROOT

GPT2 = "examples/gpt2.json --batch 16 --seq 1024"
HEADER = """#
#       size         count      type   redop    root     time   algbw   busbw #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)
"""


def log(
    nodes=2,
    rate=10e9,
    test="all_reduce",
    ranks=True,
    device="NVIDIA H100 80GB HBM3",
    width=8,
    powers=range(10, 17),
    groups=1,
):
    """Of `width` devices a node in each group, which each carry `rate` bytes a second."""
    count = width * nodes
    factor = {"all_reduce": 2}.get(test, 1) * (count - 1) / count
    factor = 1 if test in ("sendrecv", "broadcast") else factor
    text = "# nThread 1 nGpus 1\n# Using devices\n"
    for group, r in itertools.product(range(groups), range(count if ranks else 0)):
        text += f"#  Rank {r} Group {group} Pid 7{r} on n{r // width} device 0 [0x10] {device}\n"
    text += HEADER
    operation = "sum" if "reduce" in test or test == "sendrecv" else "none"
    root = 0 if test == "broadcast" else -1
    in_place = "N/A" if test in ("alltoall", "sendrecv") else 0
    for size in (4**power for power in powers):
        seconds = 1e-4 + size * factor / (width * rate)
        speed = size / seconds / 1e9
        half = f"{1e6 * seconds:.1f} {speed:.2f} {speed * factor:.2f}"
        text += f"{size} {size // 4} float {operation} {root} {half} 0 {half} {in_place}\n"
    return text + "# Avg bus bandwidth : 1\n"


def warned(cluster, text):
    return any(text in each for each in cluster["calibration"]["warnings"])


def network_rate(cluster):
    return cluster["levels"][1]["gigabytes_per_second"]


def fitted(cluster):
    return {key: cluster.get(key) for key in ("device", "levels", "runtimes")}


def test_a_slow_node_with_no_switch_keeps_the_links_that_it_was_fitted_for(cli, write):
    slow = log(nodes=1, rate=10e9, device="MI300X", width=4)
    cluster = cli.json("calibrate --cluster 4xMI300X", write(slow, "a.log"))
    plan = cli.json("evaluate", GPT2, "--layout dp=4 --cluster", write(cluster, "c.json"))
    node = plan["cluster"]["levels"][0]
    among_four = node["gigabytes_per_second"] * 3 / node["peers"] * node["efficiency"]
    assert among_four * node["all_reduce_factor"] == pytest.approx(40, rel=0.15)


def test_a_log_gives_the_device_the_shape_and_the_network(cli, write, tmp_path):
    saved = tmp_path / "cluster.json"
    summary = cli.run("calibrate", write(log(), "a.log"), "-o", saved).stdout
    cluster = json.loads(saved.read_text())
    assert cluster["name"] == "2x8xH100"
    (fit,) = (each for each in cluster["calibration"]["fits"] if "over" in each["subject"])
    assert fit["error"] < 0.05 < 0.3 < fit["error_before"]
    assert f"{100 * fit['error']:.1f}%" in summary
    plan = cli.json("evaluate", GPT2, "--layout dp=16,bucket=0 --cluster", saved)
    largest = max(plan["collectives"], key=lambda each: int(each["bytes"]))
    real = 1e-4 + int(largest["bytes"]) * 2 * 15 / 16 / 80e9
    assert largest["seconds"] == pytest.approx(real, rel=0.06)
    assert not any("assumed a network" in each for each in plan["warnings"])


def test_what_was_not_measured_is_still_called_assumed(cli, write, tmp_path):
    saved = tmp_path / "cluster.json"
    cli.run("calibrate", write(log(nodes=1), "a.log"), "--cluster 2x8xH100 -o", saved)
    assert (
        "assumed a network" in cli.run("evaluate", GPT2, "--layout dp=16 --cluster", saved).stderr
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-16"),
        lambda text: "\ufeff" + text.upper(),
        lambda text: "".join(f"[1,0]<stdout>:{line}\n" for line in text.splitlines()),
        lambda text: "".join(f"2026-01-01T10:00:00Z 0: {line}\n" for line in text.splitlines()),
        lambda text: text.replace(" -1 ", " ").replace(" 0\n", " 2e-07\n"),
        lambda text: text.replace("\n", "\nn0:7:7 [0] NCCL INFO Ring 00 : 3 -> 0\n"),
        lambda text: text.replace("\n", "\x1b[0m\n"),
    ],
)
def test_a_log_reads_alike_however_it_was_saved(cli, write, change):
    clean = cli.json("calibrate", write(log(), "a.log"))
    assert fitted(cli.json("calibrate", write(change(log()), "b.log"))) == fitted(clean)


def test_garbled_rows_and_other_tests_are_skipped_and_counted(cli, write):
    garbled = "1024 256 float sum -1 99.0 55.00 103.12 0\n4096 1024 float sum -1 n0:7 NCCL INFO\n"
    text = log().replace(HEADER, HEADER + garbled) + "$ ./build/broadcast_perf -g 8\n" + log()
    done = cli.json("calibrate", write(text + log(test="reduce_scatter"), "a.log"))["calibration"]
    assert (done["sources"][0]["timings"], done["sources"][0]["skipped_lines"]) == ("14", "10")
    assert "a test was skipped" in done["warnings"][0]


def test_a_log_without_ranks_shows_them_in_its_bus_bandwidth(cli, write):
    bare = write(log(ranks=False), "a.log")
    assert "give --cluster" in cli.error("calibrate", bare)
    cluster = cli.json("calibrate --cluster 2x8xH100", bare)
    assert "there were 16" in cluster["calibration"]["warnings"][0]
    assert fitted(cluster) == fitted(cli.json("calibrate", write(log(), "b.log")))


def test_a_log_of_another_device_is_a_warning(cli, write):
    done = cli.run("calibrate --cluster 2x8xA100-80GB", write(log(), "a.log"))
    assert "measured on 'NVIDIA H100 80GB HBM3', and the cluster has A100-80GB" in done.stderr


@pytest.mark.parametrize("product", ["NVIDIA GH200 480GB", "NVIDIA L40"])
def test_a_name_that_only_holds_a_known_one_is_unknown(cli, write, product):
    error = cli.error("calibrate", write(log(device=product), "a.log"))
    assert f"'{product}', which is not a known device" in error


def test_small_sizes_give_no_bandwidth(cli, write):
    cluster = cli.json("calibrate", write(log(powers=range(2, 9)), "a.log"))
    assert set(cluster["levels"][1]) == {
        "name",
        "size",
        "latency_microseconds",
        "start_microseconds",
    }
    assert warned(cluster, "large enough to show the bandwidth")
    assert warned(cluster, "assumed a network")


def test_large_sizes_give_no_latency(cli, write):
    cluster = cli.json("calibrate", write(log(powers=range(12, 17)), "a.log"))
    assert not {"latency_microseconds", "start_microseconds"} & set(cluster["levels"][1])
    assert network_rate(cluster) == pytest.approx(10, rel=0.1)
    assert warned(cluster, "small enough to show the latency")


def test_one_middling_size_gives_nothing(cli, write):
    cluster = cli.json("calibrate", write(log(powers=[11]), "a.log"))
    assert cluster["calibration"]["figures"] == []


def test_a_fitted_bandwidth_is_fitted_again_unless_it_was_edited(cli, write):
    slow, fast = write(log(rate=5e9), "slow.log"), write(log(rate=25e9), "fast.log")
    first = cli.json("calibrate", slow)
    second = cli.json("calibrate", write(log(1, 45e9), "a.log"), "--cluster", write(first))
    third = cli.json("calibrate", fast, "--cluster", write(second))
    assert network_rate(third) == pytest.approx(25, rel=0.1)
    second["levels"][1]["gigabytes_per_second"] = 50
    assert network_rate(cli.json("calibrate", fast, "--cluster", write(second))) == 50


@pytest.mark.parametrize(("gbps", "beaten"), [(20, True), (100, False)])
def test_timings_that_beat_a_stated_bandwidth_are_a_warning(cli, write, gbps, beaten):
    cluster = cli.json(f"calibrate --nic-gbps {gbps}", write(log(), "a.log"))
    assert warned(cluster, "(80 Gbit/s) a device, but the stated bandwidth is") == beaten
    assert cluster["levels"][1].get("all_reduce_factor", 1) <= 2


def test_no_send_beats_its_wire(cli, write):
    send = {"kind": "KIND_SEND_RECV", "devices": 2, "bytes": 10**10, "seconds": 0.5}
    node = {"size": 2, "gigabytes_per_second": 10, "efficiency": 0.8, "send_factor": 5}
    cluster = write({"device": {"name": "H100"}, "levels": [node]}, "cluster.json")
    (fit,) = cli.json("calibrate", write({"collectives": [send]}), "--cluster", cluster)[
        "calibration"
    ]["fits"]
    assert (fit["error_before"], fit["error"]) == pytest.approx((1, 1), abs=0.02)


def titled(test, text):
    return f"# Collective test starting: {test}_perf\n{text}"


@pytest.mark.parametrize("name", ["a.log", "all_gather.log", "alltoall.log"])
def test_tests_without_names_are_told_apart_by_their_tables(cli, write, name):
    tests = ("all_reduce", "all_gather", "broadcast", "reduce_scatter", "alltoall", "sendrecv")
    logs = {test: log(10, (5 + i) * 1e9, test) for i, test in enumerate(tests)}
    named = cli.json("calibrate", write("".join(itertools.starmap(titled, logs.items())), "b.log"))
    cluster = cli.json("calibrate", write("".join(logs.values()), name))
    assert fitted(cluster) == fitted(named)
    assert cluster["calibration"]["sources"][0]["timings"] == "35"
    assert not warned(cluster, "has no name")


@pytest.mark.parametrize(
    ("line", "kind", "guessed"),
    [
        ("+ mpirun -np 16 build/alltoall_perf_mpi -b 8", "alltoall", False),
        ("=== alltoall_perf ===", "alltoall", True),
        ("Linking build/alltoall.o > build/alltoall_perf", "all_gather", True),
        ("all_gather_perf alltoall_perf", "all_gather", True),
        ("./all_reduce_perf -b 8\nout of memory", "all_gather", True),
    ],
)
def test_only_a_command_that_fits_its_table_names_a_test(cli, write, line, kind, guessed):
    table = log(test="all_gather")
    cluster = cli.json("calibrate", write(f"{line}\n{table}", "a.log"))
    assert fitted(cluster) == fitted(cli.json("calibrate", write(titled(kind, table), "b.log")))
    assert warned(cluster, "has no name") == guessed


def test_real_logs(cli, data):
    for path in (data / "nccl_logs").iterdir():
        flags = "--cluster 2x8xA100-80GB" if path.name.startswith("a100") else ""
        fits = cli.json("calibrate", path, flags)["calibration"]["fits"]
        errors = [each["error"] for each in fits if "over" in each["subject"]]
        assert max(errors) < 0.2, path


def topology(entry, count=8):
    names = [f"GPU{i}" for i in range(count)]
    rows = ["\t\x1b[4m" + "\t".join([*names, "NIC0", "CPU Affinity\x1b[0m"])]
    for i, name in enumerate(names):
        paths = (entry(i, j) if i != j else " X " for j in range(count))
        rows.append("\t".join([name, *paths, "PIX", "0-47"]))
    return "\n".join([*rows, "NIC0\t" + "PIX\t" * count + " X ", "", "Legend:", "  X    = Self\n"])


@pytest.mark.parametrize(
    ("entry", "rate"),
    [
        (lambda i, j: "NV8", 200),
        (lambda i, j: "NV2" if (i - j) % 8 in (1, 7) else "SYS", 100),
        (lambda i, j: "NV12" if i // 2 == j // 2 else "SYS", 32),
        (lambda i, j: "PHB", 32),
    ],
)
def test_a_topology_gives_the_speed_within_a_node(cli, write, entry, rate):
    cluster = cli.json("calibrate --cluster 2x8xA100-80GB", write(topology(entry), "topo.txt"))
    assert cluster["levels"][0]["gigabytes_per_second"] == rate
    assert any("1 network cards for 8" in each for each in cluster["calibration"]["warnings"])


@pytest.mark.parametrize("prefixes", [["0: "], ["[1,0]<stdout>:"], ["gpu0: ", "gpu1: "]])
@pytest.mark.parametrize("after", ["", log()])
def test_a_topology_reads_alike_under_a_launcher(cli, write, prefixes, after):
    text = topology(lambda i, j: "NV8")
    mixed = "".join(f"{each}{line}\n" for line in text.splitlines() for each in prefixes)
    clean, other = (
        cli.json("calibrate --cluster 2x8xH100", write(each + after, "a.txt"))
        for each in (text, mixed)
    )
    assert fitted(other) == fitted(clean)
    assert other["levels"][0]["gigabytes_per_second"] == 200


@pytest.mark.parametrize(("device", "rate"), [("V100-32GB", 150), ("H100", 450)])
def test_a_device_has_no_more_nvlinks_than_its_own(cli, write, device, rate):
    cluster = cli.json(
        f"calibrate --cluster 4x{device}", write(topology(lambda i, j: "NV6", 4), "a.txt")
    )
    assert cluster["levels"][0]["gigabytes_per_second"] == rate
    assert warned(cluster, "shows 18 NVLinks") == (rate == 150)


def test_plans_call_pcie_assumed_until_it_is_timed(cli, write):
    matrix = write(topology(lambda i, j: "PHB"), "a.txt")
    assumed = write(cli.json("calibrate --cluster 8xH100", matrix), "assumed.json")
    timed = write(cli.json("calibrate --cluster", assumed, write(log(nodes=1), "a.log")), "t.json")
    for cluster in (assumed, timed):
        warnings = cli.run("evaluate examples/mlp.json --layout dp=8 --cluster", cluster).stderr
        assert ("on PCIe" in warnings) == (cluster == assumed)


def test_pcie_is_called_assumed(cli, write):
    matrix = write(topology(lambda i, j: "PHB"), "a.txt")
    assert warned(
        cli.json("calibrate --cluster 8xH100", matrix), "from 450 to an assumed peak of 64"
    )
    device = {
        "name": "L40",
        "memory_gib": 48,
        "memory_gigabytes_per_second": 864,
        "f16_teraflops": 362,
    }
    own = write({"device": device, "levels": [{"size": 8}]})
    assert "give the node's gigabytes_per_second" in cli.error(
        "calibrate", matrix, "--cluster", own
    )
    cli.run("calibrate", matrix, write(log(nodes=1, device="L40"), "a.log"), "--cluster", own)


@pytest.mark.parametrize(
    ("width", "groups", "counted", "rate", "assumed"),
    [
        (1, 1, True, 1, False),
        (2, 1, True, 2, False),
        (1, 1, False, 8, True),
        (1, 8, True, 8, False),
        (1, 8, False, 8, False),
    ],
)
def test_the_devices_of_a_node_share_its_cards(cli, write, width, groups, counted, rate, assumed):
    files = [write(log(rate=8e9, width=width, groups=groups, device="V100-32GB"), "a.log")]
    files += [write(topology(lambda i, j: "NV6"), "a.txt")] * counted
    cluster = cli.json("calibrate --cluster 4x8xV100-32GB", *files)
    assert network_rate(cluster) == pytest.approx(rate, rel=0.12)
    assert warned(cluster, "assumed a network card for each device") == assumed


def test_a_real_topology(cli, data):
    cluster = cli.json(
        "calibrate --cluster 8xV100-16GB", data / "clusters/nvidia_smi_topo_v100.txt"
    )
    assert cluster["levels"][0]["gigabytes_per_second"] == 150


@pytest.fixture
def steps(cli, write, tmp_path):
    """Steps of a cluster whose host and kernels are slower than the profiles say."""
    shutil.copy(ROOT / "examples/gpt2.json", tmp_path)
    device = {"name": "H100", "sustained_factor": 0.7}
    runtimes = [{"name": "shardwright", "host_microseconds": 120}]
    real = write({"device": device, "levels": [{"size": 8}], "runtimes": runtimes}, "real.json")
    text = "model,batch,seq,layout,step_seconds\n"
    for batch, layout in [
        (8, "dp=8"),
        (512, "dp=8"),
        (64, "tp=2,micro=2"),
        (256, "pp=2,micro=32"),
        (1024, "zero=3"),
    ]:
        job = f"examples/gpt2.json --batch {batch} --seq 1024 --layout {layout} --cluster"
        seconds = cli.json("evaluate", job, real)["cost"]["step_seconds"]
        text += f'gpt2.json,{batch},1024,"{layout}",{seconds}\n'
    return text, real


def test_a_few_steps_predict_another(cli, write, steps, tmp_path, serve):
    table, saved = write(steps[0], "steps.csv"), tmp_path / "cluster.json"
    cluster = cli.json("calibrate --cluster 8xH100", table, "-o", saved)
    assert cluster == cli.json("calibrate --cluster 8xH100", table, "--server", serve())
    job = "evaluate examples/gpt2.json --batch 128 --seq 512 --layout tp=2,pp=2,micro=8 --cluster"
    real, before, after = (cli.json(job, each) for each in (steps[1], "8xH100", saved))
    seconds = real["cost"]["step_seconds"]
    assert after["cost"]["step_seconds"] == pytest.approx(seconds, rel=0.03)
    assert before["cost"]["step_seconds"] < 0.9 * seconds
    assert "the 5 steps that the cluster was calibrated on" in after["accuracy"]["basis"]


def stated(cli, write, cluster):
    return cli.json("evaluate", GPT2, "--layout tp=1 --cluster", write(cluster, "c.json"))[
        "accuracy"
    ]


def test_repeats_of_a_job_count_once(cli, write, steps):
    header, first, *_ = steps[0].splitlines(keepends=True)
    once, often = (
        cli.json("calibrate --cluster 8xH100", write(header + rows, "a.csv"))
        for rows in (first, first * 3 + first.replace("dp=8", "tp=1"))
    )
    (alone,), (together,) = once["calibration"]["fits"], often["calibration"]["fits"]
    assert together["timings"] == "1"
    assert together["expected_error"] == pytest.approx(alone["expected_error"], rel=0.25)
    assert not stated(cli, write, often)["measured"]


def on_cluster(table, cluster):
    header, *rows = table.splitlines()
    return "\n".join([header + ",cluster", *(f"{row},{cluster}" for row in rows)])


def test_steps_measure_only_the_device_that_they_ran_on(cli, write, steps):
    table = write(on_cluster(steps[0], "8xH100"), "a.csv")
    own = cli.json("calibrate", table)
    assert own["name"] == "1x8xH100"
    assert stated(cli, write, own)["measured"]
    other = stated(cli, write, cli.json("calibrate --cluster 8xB200", table))
    assert not other["measured"]
    assert other["expected_error"] > 0.2
    assert "sustained_factor" not in cli.run("calibrate --cluster 8xB200", table).stdout


def test_a_later_log_keeps_the_error_of_steps(cli, write, steps):
    first = cli.json("calibrate --cluster 8xH100", write(steps[0], "a.csv"))
    second = cli.json("calibrate", write(log(nodes=1), "a.log"), "--cluster", write(first))
    assert stated(cli, write, second) == stated(cli, write, first)
    assert warned(second, "kept from the earlier calibration")


def test_a_plan_is_evaluated_at_the_size_that_it_ran(cli, write, example):
    plan = cli.json("evaluate examples/mlp.json --layout dp=4 --cluster 2x2xH100")
    steps = [{"plan": plan, "seconds": 1}]
    probe = {"topology": {"devices": 2}, "graphs": [example("mlp.json")], "steps": steps}
    cluster = cli.json("calibrate --cluster 32x8xH100", write(probe))
    (step,) = cluster["calibration"]["steps"]
    assert step["before_seconds"] == pytest.approx(plan["cost"]["step_seconds"])
    assert cluster["name"] == "32x8xH100"


@pytest.mark.parametrize(
    ("above", "separator"), [("Step seconds,,,\nMay; 8 GPUs\n\n", ","), ("sep=|\r\n", "|")]
)
def test_a_table_may_have_lines_above_it(cli, write, above, separator):
    rows = f"model,batch,seq,dp,step_seconds\n{ROOT / 'examples/gpt2.json'},8,64,8,1"
    text = above + rows.replace(",", separator)
    (step,) = cli.json("calibrate --cluster 8xH100", write(text, "a.csv"))["calibration"]["steps"]
    assert step["name"] == f"line {len(text.splitlines())}"


def test_a_quoted_cell_may_hold_quotation_marks_and_lines(cli, write):
    job = f"{ROOT / 'examples/gpt2.json'},8,64,8,1"
    rows = [' "a ""b"",\r\nc"', '# A 5" note\n5" wide', ""]
    text = "name,model,batch,seq,dp,step_seconds\n" + "\n".join(f"{row},{job}" for row in rows)
    steps = cli.json("calibrate --cluster 8xH100", write(text, "a.csv"))["calibration"]["steps"]
    assert [step["name"] for step in steps] == ['a "b",\\x0ac', '5" wide', "line 6"]


def test_a_table_reads_alike_however_it_was_saved(cli, write, steps):
    clean = cli.json("calibrate --cluster 8xH100", write(steps[0], "a.csv"))
    rows = ["Model;Batch;SEQ;Layout;Step Seconds;notes"]
    for line in steps[0].splitlines()[1:]:
        start, layout, seconds = line.split('"')
        rows.append(f"{start.replace(',', '; ')}{layout};{seconds[1:].replace('.', ',')};")
    other = cli.json(
        "calibrate --cluster 8xH100", write("\r\n".join(rows).encode("utf-16"), "b.csv")
    )
    assert fitted(other) == fitted(clean)
    assert "ignored: 'notes'" in other["calibration"]["warnings"][0]


TABLE = "model,batch,seq,layout,step_seconds\n{model},"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "NCCL WARN Cuda failure\n" + HEADER,
            "no usable rows, and 1 lines skipped. Expected the table",
        ),
        (log().replace(" on n1 ", " "), "not that of its kind and its ranks"),
        (topology(lambda i, j: "NV8").split("GPU7\tNV8")[0], "8 GPUs, but rows for only 7"),
        (topology(lambda i, j: "NV8") + log(test="broadcast"), "no usable rows"),
        (topology(lambda i, j: "NV8") + HEADER, "no usable rows"),
        (TABLE + "8,64,dp=8,fast", "line 2: step_seconds is 'fast'"),
        (TABLE + "8,64,dp=4,tp=2,1", "a layout with commas needs quotation marks"),
        (TABLE + '8,64,"dp=8,1', "line 2: a quotation mark is never closed"),
        (TABLE + "8,64,tp=3,1", "line 2: layout 'tp=3'"),
        (TABLE + "8,64,,1", "give either a layout or a plan"),
        ("step_seconds\n1", "there is no column 'model'"),
        ('{"kernels": [{"op": {"type": "relu"}, "seconds": 0}]}', "kernels[0]: the time is 0"),
        ('{"collectives": [{"bytes": 8, "seconds": 1}]}', "collectives[0]: it needs a kind"),
        ('{"format_version": 2}', "format_version"),
        ("{}", "it has no kernels"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(cli, write, text, message):
    given = write(text.replace("{model}", str(ROOT / "examples/gpt2.json")), "given.txt")
    old = write("an earlier cluster", "cluster.json")
    error = cli.error("calibrate --cluster 8xH100", given, "-o", old)
    assert message in error
    assert "given.txt" in error
    assert old.read_text() == "an earlier cluster"


def test_the_output_is_never_an_input(cli, write):
    given = write(log(), "a.log")
    assert "would overwrite an input" in cli.error("calibrate", given, "-o", given)


def test_a_stated_network_speed_holds_at_every_level_above_the_node(cli, write):
    flags = "--cluster examples/cluster.json --nic-gbps 80"
    levels = cli.json("calibrate", write(log(), "a.log"), flags)["levels"]
    assert [each["gigabytes_per_second"] for each in levels[1:]] == [10, 10]


def test_a_network_speed_that_could_be_read_two_ways_is_refused(cli, write):
    table = f'model,layout,nic_gbps,step_seconds\n{ROOT}/examples/mlp.json,dp=8,"1,600",1\n'
    assert "without a comma" in cli.error("calibrate --cluster 8xH100", write(table, "steps.csv"))
