"""`batch`, through the binary."""

import contextlib
import csv
import fcntl
import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from batches import ENDLESS, EXAMPLES, Batch, another_program, job, states, wait_for


@pytest.fixture
def batch(cli, tmp_path):
    return Batch(cli, tmp_path)


def proc(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def endless_search(parent):
    """The id of the child that runs ENDLESS."""

    def find():
        for pid in filter(str.isdigit, os.listdir("/proc")):
            if f"PPid:\t{parent.pid}\n" in proc(pid, "status") and "70b" in proc(pid, "cmdline"):
                return int(pid)

    return wait_for(find)


def test_a_result_is_what_plan_gives(cli, batch, write, example):
    write(example("gpt2.json") | {"n_layer": 1}, "config.json")
    cluster = write(example("cluster.json"), "cluster.json")
    pins = {"*.c_fc.weight": "S(1)", "*.wpe.weight": "replicated"}
    keys = {"batch": "4", "dim": {"seq": 64}, "Time-Limit": 99.5, "fix": {"zero": 0}, "mesh": [2]}
    batch.write(
        job("a", model=".", pin=pins, no_overlap=True, no_fusion=False, dtype=None, **keys),
        job("b", cluster="cluster.json", inference=True, note="$(anything)"),
    )
    a, b = batch.jobs()
    flags = "--cluster 2xH100 --batch 4 --dim seq=64 --fix zero=0 --mesh 2 --no-overlap"
    pinned = "--pin *.c_fc.weight=S(1) --pin *.wpe.weight=replicated"
    assert batch.plan("a") == cli.json("plan", batch.folder, flags, pinned)
    assert batch.plan("b") == cli.json("plan examples/mlp.json --inference --cluster", cluster)
    assert a["step_seconds"] == batch.plan("a")["cost"]["step_seconds"]
    assert (b["line"], b["plan_file"]) == (2, str(batch.out / "b.plan.json"))


def test_the_keys_are_the_flags_of_plan_but_for_outputs_and_servers(cli, batch):
    searching = cli.run("plan --help").stdout.split("\nOutput")[0]
    flags = set(re.findall(r"^ +--([a-z-]+)", searching, re.MULTILINE))
    others = ["o", "output", "request", "cost_graph", "server", "token_file"]
    batch.write(*(job(key, **{key: "elsewhere"}) for key in others))
    errors = [each["error"] for each in batch.jobs(code=1)]
    assert [error.split(";")[0] for error in errors] == [f"unknown key '{k}'" for k in others]
    flags |= {"name", "model", "note", "layout", "from", "export", "launcher", "job-name", "script"}
    flags |= {"data", "tokenizer", "checkpoints", "steps", "image"}
    assert set(errors[1].split("the keys are ")[1].split(", ")) == flags


def test_a_bad_line_costs_only_itself(batch):
    os.mkfifo(batch.folder / "pipe")
    bad = [
        ("not JSON", "invalid JSON"),
        ('{"name": "cut", "model"', "cut off"),
        ("[" * 200, "nested past the limit"),
        ('{"name": "twice", "seq": 1, "seq": 2}', "given twice"),
        (job("spelt twice", time_limit=1, **{"time-limit": 2}), "given twice"),
        (job("typo", bach=8), "did you mean 'batch'"),
        ({"name": "bare", "model": "mlp.json"}, "has no 'cluster'"),
        (job(" "), "has no 'name'"),
        (job("list", batch=[1]), "batch: needs text or a number"),
        (job("switch", inference="perhaps"), "needs true or false, but is 'perhaps'"),
        (job("thousand", batch="1.000"), "could be 1000 or 1"),
        (job("zero", dtype="f32\0"), "zero byte"),
        (job("half", batch=1.5), "--batch is '1.5'"),
        (job("absent", model="absent.json"), "absent.json: cannot read"),
        (job("pipe", model="pipe"), "not a pipe"),
        (job("device", cluster="2xZ80"), "Z80"),
        (job("tight", memory="1KiB"), "The least memory found"),
        (job("good"), "line 3 has this name already"),
        (job("GOOD"), "but for letter case"),
    ]
    batch.write("# A comment", "", job("good"), *(line for line, _ in bad), job(7))
    done = batch.run("--json", code=1)
    summary = json.loads(done.stdout)
    for number, (_, words) in enumerate(bad, 4):
        row = summary["jobs"][number - 3]
        assert row["line"] == number
        assert words in row["error"]
        assert re.search(f"^error: .*jobs.jsonl: line {number}\\b.*{words}", done.stderr, re.M)
    assert (summary["done"], summary["no_fit"], summary["failed"]) == (2, 1, len(bad) - 1)
    assert batch.files() == ["7.plan.json", "good.plan.json"]


def test_nothing_is_written_outside_the_folder(batch, write):
    victim = write("mine", "victim")
    batch.out.mkdir()
    (batch.out / "link.plan.json").symlink_to(victim)
    unsafe = ["../up", str(batch.folder / "root"), "a/b", "a\\b", "..", "a\nb\x1b[2J", "n" * 201]
    safe = ["link", "-o", "größe $HOME", "n" * 200]
    batch.write(*map(job, unsafe + safe))
    done = batch.run(code=1)
    assert "11 jobs: 4 done, 7 failed" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert batch.files() == sorted(f"{name}.plan.json" for name in safe)
    assert sorted(os.listdir(batch.folder)) == ["jobs.jsonl", "mlp.json", "out", "victim"]
    assert victim.read_text() == "mine"


def test_values_are_never_flags_and_inputs_never_outputs(batch):
    batch.out = batch.folder
    for name in "--help", "plan", "b.plan.json":
        shutil.copy(EXAMPLES / "mlp.json", batch.folder / name)
    batch.write(*(job(m[:3], model=m) for m in ["--help", "plan", "b.plan.json"]), job("b"))
    assert batch.states(code=1) == "done done done failed"
    assert (batch.folder / "b.plan.json").read_text() == (EXAMPLES / "mlp.json").read_text()
    for path in batch.file, batch.folder / "mlp.json", batch.folder / "pla.plan.json":
        assert "would overwrite" in batch.run("--summary", path, code=2).stderr


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("name,model,cluster,batch,gap,inference,pin\na,mlp.json,2xH100,32,0.5,1,w=I\n", "ascii"),
        (
            "My jobs;;\r\n;Name;Model;Cluster;Batch;Gap;Inference;Seq;Pins;Notes\r\n;;\r\n"
            '0; a ;mlp.json;2xH100;32.0;0,5;TRUE;;"[""w=I""]";"x; y"\r\n',
            "utf-8-sig",
        ),
        (
            "pin\tpin\tname\tmodel\tcluster\tbatch\tgap\tinference\r"
            "\tw=I\ta\tmlp.json\t2xH100\t3.2E+01\t.50\tyes",
            "utf-16",
        ),
        (
            json.dumps(job("a", GAP="0.5", batch="32", inference="true", pin="w=I")) + "\r\n",
            "utf-16",
        ),
    ],
)
def test_every_spelling_is_the_same_job(batch, text, encoding):
    batch.write(job("a", batch=32, gap=0.5, inference=True, pin=["w=I"]))
    assert batch.states() == "done"
    batch.file.write_bytes(text.encode(encoding))
    assert batch.states() == "kept"


def test_a_bad_row_costs_only_itself(batch):
    batch.write(
        "name,model,cluster,fix",
        'a,"mlp.json,2xH100',
        'b,mlp.json,2xH100,"pp=1,zero=0"',
        "c,mlp.json,2xH100,pp=1,zero=0",
    )
    a, b, c = batch.jobs(code=1)
    assert (a["line"], b["state"], c["line"]) == (2, "STATE_DONE", 4)
    assert "not closed" in a["error"]
    assert "needs quotation marks" in c["error"]


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("name,model,cluster", "", "has no jobs"),
        ("a,b\n1,2", "", "CSV with the columns"),
        (json.dumps([job("a")]), "", "one object on a line"),
        (json.dumps(job("a"), indent=1), "", "one object on a line"),
        ("{\n" * 100_001, "", "limit of 100,000 jobs"),
        *((job("a"), f"--shard {shard}", "I from 0") for shard in ["2/2", "1", "0/0", "a/b"]),
        (job("a"), "--parallel 257", "at most 256"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_batch_does_nothing(batch, text, flags, words):
    batch.write(text)
    done = batch.run(flags, code=2)
    assert words in done.stderr
    assert done.stdout == ""
    assert not batch.out.exists()


def test_a_summary_that_cannot_be_written_is_bad_input_only_before_the_jobs(batch):
    batch.write(job("a"))
    for path in batch.folder / "no/s.csv", batch.folder:
        assert "cannot write" in batch.run("--summary", path, code=2).stderr
    assert batch.files() == []
    assert "\nerror: /dev/full: " in "\n" + batch.run("--summary", "/dev/full", code=1).stderr
    assert batch.files() == ["a.plan.json"]


def test_a_large_seed_is_not_rounded(batch):
    batch.write(job("a") | {"seed": 2**53 + 1})
    batch.run()
    assert json.loads((batch.out / "a.plan.json").read_text())["search"]["seed"] == str(2**53 + 1)


def test_the_summary_is_safe_in_a_spreadsheet(batch):
    names = ["=1+1", "+1", "-1", "@A1", 'a,"b"', "a; =1", "größe"]
    batch.write(job("good"), *(job(name, typo=1) for name in names))
    batch.run("--summary", batch.folder / "summary.csv", code=1)
    with open(batch.folder / "summary.csv", encoding="utf-8-sig", newline="") as file:
        good, *rest = csv.DictReader(file)
    shown = ["'=1+1", "'+1", "'-1", "'@A1", 'a,"b"', "a; '=1", "größe"]
    assert [row["name"] for row in rest] == shown
    assert all(row["state"] == "failed" and "'typo'" in row["error"] for row in rest)
    cost = batch.plan("good")["cost"]
    assert float(good["step_seconds"]) == pytest.approx(cost["step_seconds"])
    assert (good["state"], good["peak_memory_bytes"]) == ("done", cost["peak_memory_bytes"])


def test_the_bar_shows_only_on_a_terminal(batch):
    batch.write(job("a"), job("b"))
    ours, theirs = pty.openpty()
    batch.run(capture_output=False, stdout=subprocess.DEVNULL, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while block := terminal.read(4096):
            shown += block
    assert b"[############------------] 1/2" in shown
    assert shown.endswith(b"\r\x1b[K")
    batch.write(job("c"))
    assert batch.run().stderr.endswith("[1/1] 'c' is done\n")


def test_a_rerun_does_what_is_missing_damaged_or_changed(batch, write, example):
    write(example("mlp.json"), "own.json")
    write(example("cluster.json"), "cluster.json")
    jobs = [job("same"), job("gone"), job("cut"), job("edited")]
    jobs += [job("model", model="own.json"), job("cluster", cluster="cluster.json")]
    batch.write(*jobs, job("flag"))
    batch.run()
    before = (batch.out / "same.plan.json").stat()
    (batch.out / "gone.plan.json").unlink()
    os.truncate(batch.out / "cut.plan.json", 100)
    write(batch.plan("edited"), "out/edited.plan.json")
    write(example("mlp.json") | {"name": "new"}, "own.json")
    write(example("cluster.json") | {"name": "new"}, "cluster.json")
    os.utime(batch.folder / "mlp.json", (0, 0))
    batch.write(job("flag", batch=32), *jobs)
    assert batch.states() == "done kept done done done done done"
    assert (batch.out / "same.plan.json").stat().st_ino == before.st_ino
    assert (batch.plan("model")["model_name"], batch.plan("flag")["batch"]) == ("new", "32")
    assert batch.states("--threads 1") == " ".join(["kept"] * 7)
    assert len(batch.files()) == 7


def test_another_program_searches_again(batch):
    batch.write(job("a"))
    batch.run()
    other = another_program(batch.folder)
    assert batch.states(executable=other) == "done"


@pytest.mark.parametrize("change", [{"memory": 1}, {"typo": 1}, {"model": "absent"}])
def test_a_stale_result_does_not_pass_for_current_and_is_not_lost(batch, change):
    batch.write(job("a"))
    batch.run()
    batch.write(job("a", **change))
    for _ in range(2):
        batch.run(code=1)
        assert batch.files() == ["a.plan.json.stale"]
    batch.write(job("a"))
    assert batch.states() == "kept"
    assert batch.files() == ["a.plan.json"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_stopped_batch_leaves_no_search_and_resumes(batch, number):
    batch.write(job("a"), ENDLESS, job("b"))
    with batch.start("--parallel", "1") as process:
        child = endless_search(process)
        process.send_signal(number)
        output, _ = process.communicate(timeout=120)
    wait_for(lambda: proc(child, "cmdline") == "")
    if number != signal.SIGKILL:
        assert process.returncode == 1
        assert states(json.loads(output)["jobs"]) == "done not_run not_run"
    assert batch.files() == ["a.plan.json"]
    batch.write(job("a"), job("b"))
    assert batch.states() == "kept done"


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "ended by signal 9"), (signal.SIGTERM, "cut short")]
)
def test_a_search_that_dies_or_is_cut_short_fails_alone(batch, number, words):
    def catches(pid):  # As `plan` does once it has a plan to return.
        return int(re.search(r"SigCgt:\t(\w+)", proc(pid, "status"))[1], 16) >> (number - 1) & 1

    batch.write(ENDLESS, job("a"))
    with batch.start("--parallel", "1") as process:
        child = endless_search(process)
        wait_for(lambda: number == signal.SIGKILL or catches(child))
        os.kill(child, number)
        jobs = json.loads(process.communicate(timeout=120)[0])["jobs"]
    assert states(jobs) == "failed done"
    assert words in jobs[0]["error"]
    assert batch.files() == ["a.plan.json"]


def data_limit(pid):
    return int(re.search(r"Max data size +(\d+)", proc(pid, "limits"))[1])


unsanitized = pytest.mark.skipif(
    re.search(rb"__[at]san_init", Path(shutil.which("shardwright")).read_bytes()) is not None,
    reason="a sanitizer maps terabytes, so nothing is capped",
)


@unsanitized
def test_jobs_are_held_to_their_shares_of_memory(batch):
    batch.write(ENDLESS, ENDLESS | {"name": "other"})
    with batch.start("--parallel=2", "--threads=2", "--max-memory=4GiB") as process:
        assert 1.5 * 2**30 < data_limit(endless_search(process)) < 2 * 2**30


@unsanitized
def test_a_job_over_its_share_gets_more_and_one_over_all_fails_alone(batch, write, example):
    write(example("mlp.json") | {"name": "n" * (20 << 20)}, "large.json")
    batch.write(job("large", model="large.json"), *(job(n) for n in range(7)))
    large, *rest = batch.jobs("--parallel 8 --max-memory 150MiB", code=1)
    assert "out of memory, even with all the 67" in large["error"]
    assert states(rest) == " ".join(["done"] * 7)
    batch.write(job("large", model="large.json"), *(job(n, batch=8) for n in range(7)))
    assert batch.states("--parallel 8 --max-memory 700MiB") == " ".join(["done"] * 8)
    assert "--max-memory" in batch.run("--max-memory 100MiB", code=2).stderr


def test_only_abandoned_temporary_files_are_removed(batch, write):
    batch.out.mkdir()
    names = [".shardwright." + digit * 16 for digit in "abc"]
    _, in_use, _ = (write(text, f"out/{n}") for text, n in zip(["{", "{", ""], names, strict=True))
    write("mine", "out/.shardwright.notes")
    batch.write(job("a"))
    with in_use.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        batch.run()
    assert batch.files() == [*names[1:], ".shardwright.notes", "a.plan.json"]


def test_a_failed_write_leaves_no_part_of_a_result(batch):
    batch.write(job("a"))
    [row] = batch.jobs(
        code=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    )
    assert row["error"].endswith("a.plan.json: cannot write: File too large")
    assert batch.files() == []


def test_a_full_disk_stops_the_batch(batch):
    batch.out.mkdir()
    script = 'mount -t tmpfs -o size=40k none "$0" && exec "$@"'
    small = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, batch.out]
    if not shutil.which("unshare") or subprocess.run([*small, "true"]).returncode != 0:
        pytest.skip("there are no user namespaces in which to mount a small disk")
    batch.write(*(job(n) for n in range(10)))
    command = [*small, *batch.command("--parallel", "1")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch("(done )+failed( not_run)+", states(json.loads(done.stdout)["jobs"]))
    assert "No space left on device" in done.stderr
    assert "the disk of --out is full" in done.stderr


def test_shards_share_a_folder_even_if_one_runs_twice(batch):
    batch.write(*(job(n, batch=2 * n + 2) for n in range(7)))
    with contextlib.ExitStack() as stack:
        shards = [stack.enter_context(batch.start("--shard", f"{i}/3")) for i in (0, 0, 1, 2)]
        lines = [[j["line"] for j in json.loads(s.communicate()[0])["jobs"]] for s in shards]
    assert lines == [[1, 4, 7], [1, 4, 7], [2, 5], [3, 6]]
    assert [shard.returncode for shard in shards] == [0] * 4
    assert batch.states() == " ".join(["kept"] * 7)
    assert [batch.plan(n)["batch"] for n in range(7)] == [str(2 * n + 2) for n in range(7)]
    assert batch.run("--shard 8/9").stdout == "This shard has no jobs.\n"
