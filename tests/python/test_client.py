"""Planning from Python, locally and through a server, and the files that it reads and writes."""

import functools
import json
import multiprocessing
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent import futures

import grpc
import pytest
from checkout import ROOT

import shardwright as sw

MLP = ROOT / "examples/mlp.json"
GPT2 = {"model": ROOT / "examples/gpt2.json", "cluster": "2x8xA100-80GB", "batch": 16, "seq": 512}


def comparable(plan):
    fields = plan.to_dict()
    fields.get("search", {}).pop("wall_seconds", None)
    return fields


def python(code, *launcher):
    command = [sys.executable, *launcher, "-c", code]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_planning_a_file_needs_neither_torch_nor_grpc(serve):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "grpc", "google", "numpy", "socket"]))
import shardwright as sw
print(sw.plan("examples/mlp.json", cluster="8xH100"))
print(sw.plan("examples/mlp.json", cluster="8xH100", server={serve()!r}))
"""
    assert python(code).count("Plan for mlp on 8xH100") == 2


def test_keywords_are_the_command_lines_flags(cli):
    options = {"mesh": (2, 8), "memory": 20e9, "nic_gbps": 100, "optimizer": "SGD", "gap": 0.01}
    plan = sw.plan(**GPT2, **options, pin={"*.c_fc.weight": "I,S(1)"}, dtype=None)
    assert comparable(plan) == cli.json(
        "plan examples/gpt2.json --cluster 2x8xA100-80GB --batch 16 --seq 512 --mesh 2x8",
        "--memory 20GB --nic-gbps 100 --optimizer sgd --gap 0.01 --pin *.c_fc.weight=I,S(1)",
    )
    assert (plan.mesh, plan.world_size) == ({"x": 2, "y": 8}, 16)
    with pytest.raises(TypeError, match="did you mean 'time_limit'"):
        sw.plan(**GPT2, timelimit=3)


def test_a_plan_survives_every_round_trip(cli, tmp_path, example):
    plan = sw.plan(MLP, cluster=example("cluster.json"))
    path = tmp_path / "-a plan.json"
    plan.save(path)
    assert str(plan).startswith(
        cli.run("plan", MLP, "--cluster examples/cluster.json").stdout[:150]
    )
    assert (
        cli.json("evaluate", MLP, "--cluster examples/cluster.json --plan", path)["cost"]
        == plan.to_dict()["cost"]
    )
    (tmp_path / "wide.json").write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-16")
    copies = [
        sw.Plan.load(path),
        sw.Plan.load(tmp_path / "wide.json"),
        sw.Plan.from_dict(plan.to_dict()),
    ]
    assert copies[0] == plan
    assert [each.to_dict() for each in (*copies, pickle.loads(pickle.dumps(plan)))] == [
        plan.to_dict()
    ] * 4
    with pytest.raises(OSError, match="missing"):
        plan.save(tmp_path / "missing/plan.json")
    for bad, text in [(MLP, "mlp.json"), (tmp_path / "absent.json", "absent.json")]:
        with pytest.raises(sw.BadInputError, match=text):
            sw.Plan.load(bad)
    with pytest.raises(sw.BadInputError, match="format_version is 2"):
        sw.Plan.from_dict(plan.to_dict() | {"format_version": 2})


def test_batch_rows_cover_the_batch_once_or_repeat_it_on_the_inner_axes():
    def rows(batch):
        plan = sw.plan(MLP, cluster="6xH100", mesh="2x3", batch=batch)
        return [list(plan.batch_rows(rank)) for rank in range(6)]

    assert rows(7) == [[0, 1], [2, 3], [], [4], [5], [6]]
    assert rows(2) == [[0]] * 3 + [[1]] * 3


@pytest.mark.parametrize("remote", [False, True])
def test_results_progress_and_errors_are_alike_locally_and_remotely(remote, serve, cli):
    where, seen = {"server": serve()} if remote else {}, []
    plan = sw.plan(**GPT2, **where, progress=seen.append)
    assert comparable(plan) == cli.json(
        "plan examples/gpt2.json --cluster 2x8xA100-80GB --batch 16 --seq 512"
    )
    assert [each.meshes_done for each in seen] == sorted(each.meshes_done for each in seen)
    assert (seen[0].meshes_done, seen[-1].meshes_done) == (0, seen[-1].mesh_count)
    assert seen[-1].best_step_seconds == plan.step_seconds
    assert sw.evaluate(**GPT2, **where, plan=plan).step_seconds == plan.step_seconds
    assert sw.evaluate(**GPT2, **where, layout={"tp": 2}).mesh == {"dp": 8, "tp": 2}
    with pytest.raises(sw.BadInputError, match="H1000"):
        sw.plan(MLP, cluster="8xH1000", **where)
    with pytest.raises(sw.NoFitError, match="least memory found") as caught:
        sw.plan(MLP, cluster="8xH100", memory="1KiB", **where)
    assert caught.value.plan.peak_memory_bytes > 1024
    with pytest.raises(ZeroDivisionError):
        sw.plan(**GPT2, **where, seed=1, progress=lambda _: 1 / 0)  # Not from the cache.


def test_every_kind_of_call_takes_a_token_and_equals_the_local_one(serve, write):
    where = {"server": serve("--token-file", write("s3cret", "tokens"))}
    job = {"model": MLP, "cluster": "2x2xH100"}
    topology = write("\tGPU0\tGPU1\nGPU0\t X \tNV18\nGPU1\tNV18\t X \n", "topo.txt")
    for call in [
        functools.partial(sw.evaluate, **job, layout="dp=4"),
        functools.partial(sw.frontier, **job, points=2),
        functools.partial(sw.scaling, **job),
        functools.partial(sw.calibrate, topology, cluster="2xH100"),
        functools.partial(sw.inspect, MLP),
        functools.partial(sw.describe_operator, "relu", [(4,)], cluster="2xH100"),
        functools.partial(sw.evaluate(**job, layout="dp=4").diff, {"tp": 2}),
    ]:
        assert call(**where, token="s3cret") == call()
        with pytest.raises(sw.ServerError, match="UNAUTHENTICATED"):
            call(**where)


@pytest.fixture
def mock_server():
    """Serves StreamPlan with a function of the request's bytes and its context."""
    servers = []

    def start(handler):
        server = grpc.server(futures.ThreadPoolExecutor(2))
        methods = {"StreamPlan": grpc.unary_stream_rpc_method_handler(handler)}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("shardwright.v1.PlannerService", methods)]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        servers.append(server)
        return f"127.0.0.1:{port}"

    yield start
    for server in servers:
        server.stop(0).wait()


def test_only_an_unavailable_server_is_tried_again(mock_server, serve):
    real, codes = serve(), []

    def flaky(request, context):
        if codes:
            context.abort(codes.pop(), "not now")
        with grpc.insecure_channel(real) as channel:
            yield from channel.unary_stream("/shardwright.v1.PlannerService/StreamPlan")(request)

    job = {"model": MLP, "cluster": "8xH100", "server": mock_server(flaky)}
    codes[:] = [grpc.StatusCode.UNAVAILABLE] * 2
    assert sw.plan(**job).world_size == 8
    codes[:] = [grpc.StatusCode.UNAVAILABLE] * 3
    with pytest.raises(sw.ServerUnavailableError, match="attempts: 2"):
        sw.plan(**job, retries=1)
    codes[:] = [grpc.StatusCode.PERMISSION_DENIED] * 2
    with pytest.raises(sw.ServerError, match="PERMISSION_DENIED.*not now"):
        sw.plan(**job)
    assert len(codes) == 1


def refuse(context, code, pushback_ms=None):
    if pushback_ms is not None:
        context.set_trailing_metadata([("grpc-retry-pushback-ms", str(pushback_ms))])
    context.abort(grpc.StatusCode[code], "not now")


def test_an_attempt_goes_round_the_replicas_from_a_random_one(mock_server):
    def replica(index):
        return mock_server(lambda _, context: asked.append(index) or refuse(context, "UNAVAILABLE"))

    asked, starts = [], set()
    servers = [replica(index) for index in range(3)]
    with pytest.raises(sw.ServerUnavailableError, match="attempts: 2") as caught:
        sw.plan(MLP, cluster="8xH100", server=", ".join(servers), retries=1)
    assert asked == [(asked[0] + step) % 3 for step in range(6)]
    assert all(server in str(caught.value) for server in servers)
    for _ in range(30):  # All start alike once in 10^14 runs.
        asked.clear()
        with pytest.raises(sw.ServerUnavailableError, match="attempts: 1"):
            sw.plan(MLP, cluster="8xH100", server=servers, retries=0)
        starts.add(asked[0])
        if len(starts) > 1:
            break
    assert len(starts) > 1


def test_a_busy_server_is_asked_again_after_its_pushback_until_the_timeout(mock_server):
    def busy(_, context):
        times.append(time.monotonic())
        refuse(context, "RESOURCE_EXHAUSTED", pushbacks.pop(0))

    job = {"model": MLP, "cluster": "8xH100", "server": mock_server(busy), "timeout": 100}
    times, pushbacks = [], [300, *[20] * 6, 101_000]
    with pytest.raises(sw.ServerBusyError, match="is busy: not now"):
        sw.plan(**job, retries=1)
    assert len(times) == 8
    assert times[1] - times[0] >= 0.3
    for pushback, retries, kind in [
        (50, 0, sw.ServerBusyError),
        (None, 4, sw.ServerError),
        (-1, 4, sw.ServerError),
    ]:
        times, pushbacks = [], [pushback] * 2
        with pytest.raises(sw.ServerError) as caught:
            sw.plan(**job, retries=retries)
        assert (caught.type, len(times)) == (kind, 1)


def test_a_search_is_started_again_if_its_server_is_lost_halfway(mock_server, serve):
    def lost_once(request, context):
        attempts.append(None)
        with grpc.insecure_channel(real) as channel:
            for update in channel.unary_stream("/shardwright.v1.PlannerService/StreamPlan")(
                request
            ):
                if len(attempts) == 1:
                    yield b"\x0a\x00"  # Progress.
                    refuse(context, "UNAVAILABLE")
                yield update

    real, attempts = serve(), []
    assert sw.plan(MLP, cluster="8xH100", server=mock_server(lost_once)).world_size == 8
    assert len(attempts) == 2


def test_a_stream_that_ends_without_a_plan_is_the_servers_error(mock_server):
    with pytest.raises(sw.ServerError, match="without a plan"):
        sw.plan(MLP, cluster="8xH100", server=mock_server(lambda *_: iter(())))


def test_a_token_is_in_no_command_line_and_no_error(mock_server, monkeypatch):
    def echo(_, context):
        headers.append(dict(context.invocation_metadata())["authorization"])
        context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{headers[0]} is wrong")

    def spy(command, **options):
        started.append(repr([command, options, os.environ]))
        return popen(command, **options)

    headers, started, popen, server = [], [], subprocess.Popen, mock_server(echo)
    monkeypatch.setattr(subprocess, "Popen", spy)
    with socket.socket() as proxy:  # Refuses, and should not be asked.
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(sw.ServerError, match=r"Bearer \[token\] is wrong"):
            sw.plan(MLP, cluster="8xH100", server=server, token="s3cret\n")
    assert headers == ["Bearer s3cret"]
    assert "--server" in started[-1]
    assert "s3cret" not in "".join(started)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"server": "127.0.0.1:PORT,"}, "HOST:PORT"),
        ({"server": []}, "HOST:PORT"),
        ({"server": None, "token": "s3cret"}, "token is for a call to a server"),
        ({"server": None, "timeout": 5}, "time_limit"),
        ({"timeout": float("nan")}, "timeout is 'nan'"),
        ({"retries": -1}, "retries is '-1'"),
        ({"token": ""}, "holds no token"),
        ({"token": "s3cret\nx: y"}, "printable ASCII"),
        ({"token": b"s3cret"}, "give text"),
        ({"token": "s3cret", "token_file": MLP}, "not both"),
        ({"token_file": "s3cret"}, "token_file: cannot read"),
        ({"tls": False, "tls_server_name": "a"}, "tls is off"),
        ({"tls_key": MLP}, "together"),
        ({"server": "0.0.0.0:PORT", "token": "s3cret"}, "allow-plaintext-token"),
    ],
)
def test_bad_settings_are_refused_before_any_connection(options, message):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = {"server": "127.0.0.1:PORT", **options}
        if server := options["server"]:
            options["server"] = server.replace("PORT", str(listener.getsockname()[1]))
        with pytest.raises(sw.BadInputError, match=message) as caught:
            sw.plan(MLP, cluster="8xH100", **options)
        assert not select.select([listener], [], [], 0)[0]
    assert "s3cret" not in str(caught.value)


def test_a_deadline_reaches_the_server_and_ends_the_wait(mock_server):
    left = []

    def silent(request, context):
        left.append(context.time_remaining())
        ended = threading.Event()
        context.add_callback(ended.set)
        ended.wait(60)
        yield from ()

    with pytest.raises(sw.DeadlineExceededError, match="no answer in 2 s"):
        sw.plan(MLP, cluster="8xH100", server=mock_server(silent), timeout=2)
    assert len(left) == 1
    assert left[0] < 2.1


def test_a_port_with_no_server():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(sw.ServerUnavailableError):
            sw.plan(
                MLP, cluster="8xH100", server=f"127.0.0.1:{reserved.getsockname()[1]}", retries=0
            )


def test_calls_work_before_and_after_a_fork_on_both_sides(serve):
    def call():
        assert sw.plan(MLP, cluster="8xH100", server=address, timeout=60).world_size == 8

    address = serve()
    call()
    child = multiprocessing.get_context("fork").Process(target=call)
    child.start()
    call()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_under_torchrun_one_rank_searches_and_all_get_its_plan(tmp_path):
    code = f"""
import os, pathlib, shardwright as sw
folder, rank = pathlib.Path({str(tmp_path)!r}), os.environ["RANK"]
searched = lambda _: (folder / f"searched{{rank}}").touch()
plan = sw.plan("examples/mlp.json", cluster="3xH100", progress=searched)
plan.save(folder / f"plan{{rank}}")
if rank == "1":
    sw.plan("examples/mlp.json", cluster="4xH100")  # The others need not take part.
try:
    sw.plan("examples/mlp.json", cluster="3xH1000")
except sw.BadInputError:
    (folder / f"refused{{rank}}").touch()
"""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    python(code, *launcher, "--nproc-per-node=3", "--no-python", sys.executable)
    assert len(list(tmp_path.glob("searched*"))) == 1
    assert len(list(tmp_path.glob("refused*"))) == 3
    texts = [(tmp_path / f"plan{rank}").read_text() for rank in range(3)]
    assert texts == [texts[0]] * 3  # Its wall_seconds too.
    assert json.loads(texts[0])["search"]["wall_seconds"] > 0
