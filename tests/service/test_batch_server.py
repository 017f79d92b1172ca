"""`batch --server`, with a server that refuses, is away or is upgraded."""

import json
import os
import socket

import pytest
from batches import ENDLESS, Batch, another_program, job, states, wait_for


@pytest.fixture
def batch(cli, tmp_path):
    return Batch(cli, tmp_path)


def test_a_server_that_refuses_one_job_does_the_others(cli, batch, serve, write, example):
    write(example("mlp.json") | {"name": "n" * 2_000_000}, "large.json")
    batch.write(job("large", model="large.json"), job("a"))
    address = serve("--max-message", "1MiB")
    assert batch.states("--parallel 1 --server", address, code=1) == "failed done"
    assert batch.plan("a") == cli.json("plan examples/mlp.json --cluster 2xH100")


def test_no_server_stops_the_batch(batch):
    batch.write(job("a"), job("b"))
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        done = batch.run(f"--retries 0 --server 127.0.0.1:{unserved.getsockname()[1]}", code=4)
        for address in "nowhere", f"http://127.0.0.1:{unserved.getsockname()[1]}":
            assert "HOST:PORT" in batch.run("--server", address, code=2).stderr
    assert "2 jobs: 2 not run" in done.stdout
    assert "could not be reached" in done.stderr


def read_until(stream, words):
    assert any(words in line for line in stream)


def test_a_batch_waits_for_its_server_to_start_and_outlasts_a_restart(batch, start_server):
    # On an address of its own, no outgoing connection can take the port meanwhile.
    server = start_server(listen="127.0.0.2:0")
    assert server.stop() == 0
    batch.write(job("a"), ENDLESS | {"time_limit": 3}, job("b"))
    with batch.start("--parallel", "1", "--server", server.address) as process:
        read_until(process.stderr, "waiting for it for up to 300 s")
        server = start_server(listen=server.address)
        read_until(process.stderr, "'a' is done")
        wait_for(server.workers)
        server.process.kill()
        server.process.wait()
        read_until(process.stderr, "waiting for it")
        start_server(listen=server.address)
        output, _ = process.communicate(timeout=120)
    assert states(json.loads(output)["jobs"]) == "done done done"


def test_the_wait_for_a_server_ends_with_the_timeout_or_a_signal(batch):
    batch.write(job("a"))
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        server = f"--server=127.0.0.1:{unserved.getsockname()[1]}"
        assert batch.states("--timeout 0.5", server, code=4) == "not_run"
        with batch.start(server) as process:
            read_until(process.stderr, "waiting for it")
            process.terminate()
            assert process.wait(120) == 1


def test_a_wrong_token_is_not_waited_out(batch, serve, write):
    batch.write(job("a"))
    done = batch.run("--server", serve("--token-file", write("s3cret", "tokens")), code=4)
    assert "token" in done.stderr
    assert "waiting" not in done.stderr


def test_an_upgraded_server_searches_again(batch, start_server, monkeypatch, tmp_path_factory):
    batch.write(job("a"))
    same = start_server()
    assert batch.states("--server", same.address) == "done"
    assert batch.states() == "kept"
    with monkeypatch.context() as patch:
        folder = another_program(tmp_path_factory.mktemp("bin")).parent
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        other = start_server()
    assert [batch.states("--server", other.address) for _ in range(2)] == ["done", "kept"]
    assert other.stop() == 0
    assert batch.states("--timeout 0.5 --server", other.address) == "kept"
    assert batch.states() == "done"
