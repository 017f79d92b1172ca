"""The real server, on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

GPT2 = "examples/gpt2.json --batch 8 --seq 256"


@pytest.mark.parametrize(
    "command",
    [
        f"plan {GPT2} --cluster 2x4xH100 --pin *.c_fc.weight=*,S(1)",
        f"evaluate {GPT2} --cluster examples/cluster.json --layout tp=4,zero=1",
        f"strategies {GPT2} --cluster 8xH100 --op loss",
        f"frontier {GPT2} --cluster 2xH100 --points 3",
        f"scaling {GPT2} --cluster 2x2xH100",
        f"inspect {GPT2}",
        "ops",
    ],
)
def test_remote_equals_local(cli, serve, command):
    assert cli.json(command, "--server", serve()) == cli.json(command)


def test_errors_keep_their_codes_and_words(cli, serve):
    address = serve()
    unbound = "plan examples/gpt2.json --cluster 8xH100"
    assert cli.error(unbound, "--server", address) == cli.error(unbound)
    tight = f"plan {GPT2} --cluster 2xH100 --memory 1MiB"
    assert cli.error(tight, "--server", address, code=3) == cli.error(tight, code=3)


def test_calls_at_once_get_the_same_plan(cli, serve):
    command = f"plan {GPT2} --cluster 4xH100 --server {serve()}"
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cli.json, [command] * 4)) == [cli.json(command)] * 4


def test_messages_may_pass_grpcs_default_limit_but_not_ours(cli, serve, write, example):
    model = write({**example("mlp.json"), "name": "n" * 5_000_000})
    assert len(cli.json("inspect", model, "--server", serve())["model_name"]) == 5_000_000
    small = serve("--max-message", "1MiB")
    assert "refused the call" in cli.error("inspect", model, "--server", small, code=4)


def test_a_port_is_not_shared(cli, serve):
    assert "cannot listen" in cli.error("serve --listen", serve())


def test_no_server(cli):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unserved.getsockname()[1]}"
        assert f"{address} could not be reached" in cli.error("ops --server", address, code=4)
