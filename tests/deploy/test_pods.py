"""The real binary, with the arguments and the Secrets of the pods that the chart leads to."""

import csv
import json
import shutil
import urllib.request

import pytest
from control_plane import HOST, eventually
from helm import CHART
from release import NOT_SERVING, SERVING, probe

MODEL = CHART.parents[1] / "examples" / "mlp.json"
PLAN = ("plan", MODEL, "--cluster 2xH100")


@pytest.fixture
def release(release, keys):
    """With the Secrets that the tests name."""
    for name in ("server", "client"):
        pair = {f"tls.{end}": (keys / f"{name}.{end}").read_text() for end in ("crt", "key")}
        release.add_secret(name, pair)
        release.add_secret(f"{name}-ca", {"ca.crt": (keys / f"{name}-ca.crt").read_text()})
    release.add_secret("tokens", {"tokens": "the-first-token-of-this-test\n"})
    return release


def assert_healthy(pod):
    assert [probe(pod, kind) for kind in ("startup", "liveness", "readiness")] == [SERVING] * 3


def test_a_plain_server_plans_reports_and_drains(release, cli):
    capacity = {
        "threads": 1,
        "maxMemory": "4GiB",
        "maxCalls": 1,
        "maxQueue": 4,
        "maxCache": 0,
        "maxMessage": 64 << 20,
    }
    release.install(server__auth__allowUnauthenticated=True, server__capacity=capacity)
    pod, process = release.serve()
    assert_healthy(pod)
    assert cli.json(*PLAN, "--server", release.address) == cli.json(*PLAN)
    with urllib.request.urlopen(f"http://{HOST}:{release.ports['metrics']}/metrics") as page:
        assert "shardwright_calls_total{" in page.read().decode()

    process.terminate()
    eventually("readiness to end", lambda: probe(pod, "readiness") == NOT_SERVING)
    assert probe(pod, "liveness") == SERVING
    assert process.wait(timeout=pod["spec"]["terminationGracePeriodSeconds"]) == 0


@pytest.mark.parametrize("tls", [False, True])
def test_a_server_with_tokens_follows_its_secret(release, cli, keys, write, tls):
    release.install(
        server__tls__secret="server" if tls else "",
        server__auth={"tokenSecret": "tokens", "allowPlaintextTokens": not tls},
    )
    pod, _ = release.serve()
    assert_healthy(pod)
    call = (*PLAN, "--server", release.address, *(("--tls-ca", keys / "server-ca.crt") * tls))
    first, second = (
        write(f"the-{which}-token-of-this-test\n", which) for which in ("first", "second")
    )
    assert cli.json(*call, "--token-file", first) == cli.json(*PLAN)
    assert "token" in cli.error(*call, code=4)
    assert "token" in cli.error(*call, "--token-file", second, code=4)

    change = {"stringData": {"tokens": second.read_text()}}
    release.plane.call("PATCH", release.path("secrets/tokens"), change)
    release.mount(pod)

    def accepted():
        try:
            return cli.run(*call, "--token-file", second)
        except AssertionError:
            return None

    eventually("the new token", accepted)
    assert "token" in cli.error(*call, "--token-file", first, code=4)


def test_a_server_with_mutual_tls_is_probed_without_it(release, cli, keys):
    release.install(server__tls__secret="server", server__auth__clientCaSecret="client-ca")
    pod, _ = release.serve()
    assert_healthy(pod)
    call = (*PLAN, "--server", release.address, "--retries 0 --tls-ca", keys / "server-ca.crt")

    def identity(name):
        return "--tls-cert", keys / f"{name}.crt", "--tls-key", keys / f"{name}.key"

    assert cli.json(*call, *identity("client")) == cli.json(*PLAN)
    assert release.address in cli.error(*call, code=4)
    assert release.address in cli.error(*call, *identity("server"), code=4)


def job_status(release, condition):
    def status():
        (job,) = release.list("jobs", "batch/v1")
        reached = [c["type"] for c in job["status"].get("conditions", [])]
        return job["status"] if condition in reached else None

    return eventually(f"the Job to be {condition}", status)


@pytest.mark.parametrize("remote", [False, True])
def test_the_pods_of_the_job_share_the_batch(release, remote):
    data = release.folder / "data"
    data.mkdir()
    shutil.copy(MODEL, data)
    names = [f"job{n}" for n in range(7)]
    jobs = [{"name": name, "model": MODEL.name, "cluster": "2xH100"} for name in names]
    (data / "jobs.jsonl").write_text("".join(json.dumps(job) + "\n" for job in jobs))
    # Neither YAML nor Kubernetes may read anything into this name.
    out = 'my "plans": #$(JOB_COMPLETION_INDEX) $$ é'
    batch = {"enabled": True, "claim": "jobs", "shards": 3, "parallelJobs": 2, "out": out}
    values = {f"batch__{key}": value for key, value in batch.items()}
    if remote:
        release.install(
            **values,
            server__tls__secret="server",
            server__auth={"tokenSecret": "tokens", "clientCaSecret": "client-ca"},
            batch__server={
                "address": release.address,
                "caSecret": "server-ca",
                "certificateSecret": "client",
                "serverName": "planner.test",
                "tokenSecret": "tokens",
            },
        )
        release.serve()
    else:
        release.install(**values, server__enabled=False)

    assert [release.finish(pod) for pod in release.pods("batch", 3)] == [0, 0, 0]
    assert job_status(release, "Complete")["completedIndexes"] == "0-2"
    for name in names:
        assert (
            json.loads((data / out / f"{name}.plan.json").read_text())["cost"]["step_seconds"] > 0
        )
    summaries = [(data / out / f"summary-{n}.csv").read_text("utf-8-sig") for n in range(3)]
    shares = [[row["name"] for row in csv.DictReader(text.splitlines())] for text in summaries]
    assert sorted(sum(shares, [])) == names
    if remote:
        with urllib.request.urlopen(f"http://{HOST}:{release.ports['metrics']}/metrics") as page:
            assert 'source="worker"' in page.read().decode()


def test_a_missing_job_file_fails_the_job_with_no_retry(release):
    release.install(server__enabled=False, batch__enabled=True, batch__claim="x", batch__shards=1)
    (pod,) = release.pods("batch", 1)
    assert release.finish(pod) == 2
    assert job_status(release, "Failed")["failed"] == 1
