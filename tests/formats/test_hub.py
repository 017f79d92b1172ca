"""Models by their names on the hub."""

import json
import os
import signal
import ssl
import subprocess
import threading

import pytest
from checkout import ROOT
from mock_hub import MockHub, etag_of, put_in_cache
from served import wait_for

import shardwright as sw

NAME, TOKEN = "acme/tiny", "hf_notARealToken"
CONFIG = {"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 4, "vocab_size": 128}
DEEPER = CONFIG | {"n_layer": 2}
JOB = "--cluster 2xH100 --batch 4 --seq 32"


@pytest.fixture
def layers(cli):
    def layers(model=NAME):
        names = [each["name"] for each in cli.json("inspect", model)["parameters"]]
        return sum(name.endswith("ln_1.weight") for name in names)

    return layers


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home/hub"


@pytest.fixture
def published(hub):
    return hub.publish(NAME, CONFIG)


@pytest.fixture
def stall(hub):
    """Makes the hub answer nothing, until the test ends."""
    over = threading.Event()
    yield lambda: setattr(hub, "answer", lambda *_: over.wait())
    over.set()


def test_a_name_is_its_config_in_every_verb(cli, hub, published, write, serve, tmp_path):
    file, saved = write(CONFIG), tmp_path / "plan.json"
    cli.run("plan", NAME, JOB, "-o", saved)
    for before, after in [
        ("plan", [JOB, "--server", serve()]),
        ("evaluate", ["--cluster 2xH100 --plan", saved]),
        ("frontier", [JOB, "--points 2"]),
        ("scaling", [JOB, "--nodes 1"]),
        ("inspect", []),
    ]:
        named, given = cli.json(before, NAME, *after), cli.json(before, file, *after)
        if "source" in named:  # Only there, and in its graph, does a plan keep the name.
            assert named["source"]["config"] == given["source"]["config"]
            named |= {key: given[key] for key in ("source", "graph_gzip")}
        assert named == given, before
    exports = [cli.run("export", saved, "--format schedule --model", x) for x in (NAME, file)]
    assert exports[0].stdout == exports[1].stdout
    plan = sw.plan(NAME, cluster="2xH100", batch=4, seq=32)
    assert plan.step_seconds == sw.Plan.load(saved).step_seconds
    assert {path for _, path, _ in hub.requests} == {f"/{NAME}/resolve/main/config.json"}


def test_a_table_of_steps_may_name_a_model(cli, hub, write):
    hub.publish("sumitomo/tiny", CONFIG)  # It starts as a row of totals does.
    write(CONFIG)
    fitted = []
    for model in ("sumitomo/tiny", "model.json"):
        rows = [f"{model},{4 * n},32,2,0.00{n}" for n in (1, 2, 4)]
        table = write("\n".join(["model,batch,seq,dp,step_seconds", *rows]), "steps.csv")
        fitted.append(cli.json("calibrate", table, "--cluster 2xH100"))
    assert fitted[0] == fitted[1]
    assert hub.methods() == "HEAD GET"


def test_the_cache_spares_what_has_not_changed(hub, published, layers):
    assert (layers(), hub.methods()) == (1, "HEAD GET")
    assert (layers(), hub.methods()) == (1, "HEAD")
    hub.publish(NAME, DEEPER)
    assert (layers(), hub.methods()) == (2, "HEAD GET")
    assert (layers(f"{NAME}@{published}"), hub.methods()) == (1, "")


@pytest.mark.parametrize("revision", ["main", "v1.0", "refs/pr/7", "a#b&c"])
def test_huggingface_hub_shares_the_cache(hub, cache, layers, monkeypatch, revision):
    library = pytest.importorskip("huggingface_hub")
    commit = hub.publish(NAME, DEEPER, revision)
    assert layers(f"{NAME}@{revision}") == 2
    found = library.try_to_load_from_cache(NAME, "config.json", cache, revision)
    assert os.readlink(found) == "../../blobs/" + etag_of(json.dumps(DEEPER).encode())
    (repository,) = library.scan_cache_dir(cache).repos
    assert repository.refs[revision].commit_hash == commit

    hub.publish("acme/other", CONFIG, revision)
    monkeypatch.setattr(library.constants, "HF_HUB_OFFLINE", False)
    library.hf_hub_download(
        "acme/other", "config.json", revision=revision, cache_dir=cache, endpoint=hub.url
    )
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert layers(f"acme/other@{revision}") == 1


@pytest.mark.parametrize(
    ("variable", "value", "folder"),
    [
        ("HOME", "{}", ".cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "{}/x", "x/huggingface/hub"),
        ("HF_HOME", "~/x", "x/hub"),
        ("HF_HUB_CACHE", "$HOME/x", "x"),
        ("HUGGINGFACE_HUB_CACHE", "${{HOME}}/x", "x"),
    ],
)
def test_where_the_cache_is(hub, layers, monkeypatch, tmp_path, variable, value, folder):
    monkeypatch.delenv("HF_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, value.format(tmp_path))
    put_in_cache(tmp_path / folder, NAME, DEEPER)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert layers() == 2


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_offline_there_is_only_the_cache(cli, hub, published, cache, layers, monkeypatch, variable):
    monkeypatch.setenv(variable, "Yes")
    assert f"{variable} asks for offline mode" in cli.error("inspect", NAME)
    put_in_cache(cache, NAME, DEEPER)
    assert (layers(), hub.methods()) == (2, "")


def test_the_cache_serves_when_the_hub_does_not(cli, hub, published, layers, stall, monkeypatch):
    layers()
    for answer in [(503, {}, b""), (401, {"X-Error-Code": "GatedRepo"}, b""), (200, {}, b"<p>")]:
        hub.answer = lambda *_, answer=answer: answer
        assert layers() == 1
    stall()
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
    assert layers() == 1
    assert "could not be reached" in cli.error("inspect acme/other")


def test_a_cache_that_is_damaged_or_cannot_be_written(hub, published, cache, layers, monkeypatch):
    layers()
    (blob,) = cache.glob("*/blobs/*")
    blob.unlink()
    assert layers() == 1
    assert blob.exists()
    monkeypatch.setenv("HF_HUB_CACHE", str(blob / "beneath/a/file"))
    assert layers() == 1


def test_timeouts_may_be_huge(published, layers, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", str(10**30))
    assert layers() == 1


def test_a_mirror_that_names_the_commit_only_to_head(hub, published, layers):
    usual = hub.answer
    hub.answer = lambda how, path: (
        usual(how, path) if how == "HEAD" else (200, {}, usual(how, path)[2])
    )
    layers()
    assert (layers(f"{NAME}@{published}"), hub.methods()) == (1, "HEAD GET")


@pytest.mark.parametrize("to_head", [200, 404, 405, 501])
@pytest.mark.parametrize("headers", [{}, {"X-Repo-Commit": "a" * 40}])
def test_a_mirror_without_head_or_commits(hub, layers, monkeypatch, to_head, headers):
    def answer(method, path):
        body = json.dumps(DEEPER if "/v2/" in path else CONFIG).encode()
        own = {key: "b" * 40 if "/v2/" in path else each for key, each in headers.items()}
        return (to_head, {}, b"") if method == "HEAD" else (200, own, body)

    hub.answer = answer
    assert (layers(), layers(f"{NAME}@v2")) == (1, 2)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (layers(), layers(f"{NAME}@v2")) == (1, 2)


def test_a_file_server_leaves_a_real_commit_in_the_cache(hub, cache, layers):
    put_in_cache(cache, NAME, CONFIG)
    (ref,) = cache.glob("*/refs/main")
    commit = ref.read_text()
    hub.answer = lambda *_: (200, {}, json.dumps(DEEPER).encode())
    assert (layers(), ref.read_text()) == (2, commit)
    hub.answer = lambda *_: (200, {}, b'{"error": "log in to this network"}')
    assert layers() == 1


def test_a_snapshot_without_a_ref(hub, cache, layers, monkeypatch):
    snapshot = cache / "models--acme--tiny/snapshots/abc123"
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(DEEPER))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert layers(f"{NAME}@abc123") == 2


def test_a_busy_hub_is_asked_again(hub, published, layers):
    usual, answers = hub.answer, [(429, {}, b"")]
    hub.answer = lambda *request: answers.pop() if answers else usual(*request)
    assert (layers(), hub.methods()) == (1, "HEAD HEAD GET")


def test_which_token_is_sent(cli, hub, published, layers, monkeypatch, tmp_path, write):
    def sent():
        layers()
        return hub.requests[-1][2]

    assert sent() is None
    (tmp_path / "home/token").write_text("stored\n")
    assert sent() == "Bearer stored"
    monkeypatch.setenv("HF_TOKEN_PATH", str(write("\ufeffnamed\r\n", "token")))
    assert sent() == "Bearer named"
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert sent() == f"Bearer {TOKEN}"
    done = cli.run("plan", NAME, JOB, "--json -v")
    cli.run("plan", NAME, JOB, "--request", tmp_path / "request")
    assert TOKEN.encode() not in (done.stdout + done.stderr).encode()
    assert TOKEN.encode() not in (tmp_path / "request").read_bytes()
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\r\nX-More: 1")
    message = cli.error("inspect", NAME)
    assert "the token in HF_TOKEN has a space" in message
    assert TOKEN not in message
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    assert sent() is None


def test_the_token_follows_a_redirect_only_within_the_hub(hub, layers, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with MockHub() as store:
        commit = store.publish("acme/renamed", CONFIG)

        def answer(method, path):
            if path.startswith(f"/{NAME}/"):
                return 307, {"Location": path.replace(NAME, "acme/renamed")}, b""
            return 302, {"Location": store.url + path, "X-Repo-Commit": commit}, b""

        hub.answer = answer
        assert layers() == 1
        assert [token for _, _, token in hub.requests] == [f"Bearer {TOKEN}"] * 4
        assert [token for _, _, token in store.requests] == [None] * 2


def test_a_proxy_is_used(hub, layers, monkeypatch):
    with MockHub() as proxy:
        proxy.publish(NAME, DEEPER)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert (layers(), hub.methods()) == (2, "")


def test_the_hubs_certificate_is_checked(cli, hub, published, layers, monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = ["-subj", "/CN=hub", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", *subject, *files]
    subprocess.run(make, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    plain = hub.get_request

    def get_request():
        connection, address = plain()
        return context.wrap_socket(connection, server_side=True), address

    hub.get_request = get_request
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("http://", "https://me:s3cret@") + "/")
    message = cli.error("inspect", NAME)
    assert "SSL_CERT_FILE" in message
    assert "s3cret" not in message
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert layers() == 1


@pytest.mark.parametrize(
    ("token", "status", "code", "said", "words"),
    [
        ("", 401, "GatedRepo", "", "is gated: ask for access"),
        (TOKEN, 403, "GatedRepo", "", "check that the token in HF_TOKEN may read it"),
        ("", 401, None, "Invalid username or password.", "the model was not found"),
        (TOKEN, 404, "RepoNotFound", "", "the model was not found"),
        (TOKEN, 401, None, "Invalid credentials in Authorization header", "rejects the token"),
        ("", 404, "RevisionNotFound", "", "has no revision 'main'"),
        ("", 404, "EntryNotFound", "", "has no config.json"),
        (TOKEN, 401, None, "Invalid username or password.", "the model was not found"),
        ("", 404, None, "", "the model was not found"),
        ("", 401, None, "Access to model acme/tiny is restricted.", "is gated: ask for access"),
        ("", 401, None, "", "not found; if the model is gated or private, ask for access"),
        (TOKEN, 403, None, "", "403; if the model is gated or private, ask for access"),
        (TOKEN, 400, None, f"{TOKEN} is barred\x1b[2J", r"400: '*** is barred\x1b[2J'"),
        ("", 200, None, "", "does not answer as a hub does"),
    ],
)
def test_a_refusal_says_which(cli, hub, monkeypatch, token, status, code, said, words):
    monkeypatch.setenv("HF_TOKEN", token)
    headers = {"X-Error-Message": said} | ({"X-Error-Code": code} if code else {})
    hub.answer = lambda *_: (status, headers, b"")
    message = cli.error("inspect", NAME)
    assert message.startswith(f"error: {NAME}: ")
    assert words in message
    assert ("gated" in message) == (code == "GatedRepo" or "gated" in words)


def test_a_refusal_may_be_worded_only_in_its_body(cli, hub):
    hub.answer = lambda *_: (403, {}, b'{"error": "Cannot access gated repo"}')
    assert "the model is gated: " in cli.error("inspect", NAME)


def test_nothing_that_the_hub_says_becomes_a_path(cli, hub, layers, cache, tmp_path):
    body = json.dumps(CONFIG).encode()
    hub.answer = lambda *_: (200, {"X-Repo-Commit": "../../../out", "ETag": "a"}, body)
    assert layers() == 1
    hub.answer = lambda *_: (200, {"X-Repo-Commit": "a" * 40, "ETag": "../../../out"}, body)
    assert layers() == 1
    assert not list(tmp_path.rglob("out*"))


@pytest.mark.parametrize(("size", "words"), [(1, "is not JSON"), (11 << 20, "limit of 32 MiB")])
def test_what_is_no_config_is_not_kept(cli, hub, cache, size, words):
    hub.answer = lambda *_: (200, {"X-Repo-Commit": "a" * 40}, b"<p>" * size)
    assert words in cli.error("inspect", NAME)
    assert not cache.exists()


@pytest.mark.parametrize(
    "path",
    [
        "examples/lama.json",
        "absent/model.ONNX",
        "./acme/tiny",
        "/acme/tiny",
        "acme/tiny/",
        "a/b/c",
        "tiny",
        "acme/tiny@",
        "acme/tiny@../../x",
        "acme/tiny@/x",
        "acme/a--b",
        "tests/formats",
    ],
)
def test_a_path_is_not_sent_to_the_hub(cli, hub, path):
    assert "cannot read: No such file" in cli.error("inspect", path)
    assert not hub.requests


def test_a_batch_notices_a_changed_config(cli, hub, published, tmp_path, monkeypatch):
    def states(code=0):
        command = ["shardwright", "batch", "jobs/jobs.csv", "--out", "out", "--json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return [each["state"].removeprefix("STATE_") for each in json.loads(done.stdout)["jobs"]]

    monkeypatch.setenv("HF_HOME", "relative")
    (tmp_path / "jobs/acme/local").mkdir(parents=True)
    (tmp_path / "jobs/acme/local/config.json").write_text(json.dumps(CONFIG))
    rows = [f"{i},{model},2xH100,4,32" for i, model in enumerate([NAME, NAME, "acme/local"])]
    (tmp_path / "jobs/jobs.csv").write_text("\n".join(["name,model,cluster,batch,seq", *rows]))
    assert (states(), hub.methods()) == (["DONE"] * 3, "HEAD GET")
    assert states() == ["KEPT"] * 3
    hub.publish(NAME, DEEPER)
    assert states() == ["DONE", "DONE", "KEPT"]
    assert "transformer.h.1." in (tmp_path / "out/0.plan.json").read_text()
    hub.answer = lambda *_: (503, {}, b"")
    assert states() == ["KEPT"] * 3


@pytest.mark.parametrize("verb", ["inspect", "batch"])
def test_an_interrupt_ends_the_wait(cli, hub, published, stall, write, tmp_path, monkeypatch, verb):
    jobs = write(f"name,model,cluster,batch,seq\nonly,{NAME},2xH100,4,32", "jobs.csv")
    words = [NAME] if verb == "inspect" else [jobs, "--out", tmp_path / "out"]
    cli.run(verb, *words)
    hub.requests.clear()
    stall()
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "600")
    with subprocess.Popen(["shardwright", verb, *words], cwd=ROOT) as process:
        wait_for(lambda: hub.requests, "the request")
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) != 0
    assert not list(tmp_path.rglob("*.stale"))


def test_a_public_model(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "20")
    command = ["shardwright", "inspect", "distilbert/distilgpt2", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if "there is no such file, and" in done.stderr:
        pytest.skip(done.stderr)
    assert int(json.loads(done.stdout)["parameter_count"]) == 81_912_576
