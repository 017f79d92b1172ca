"""Who may call the real server: tokens, TLS and client certificates, and their rotation."""

import select
import socket
import subprocess
from types import SimpleNamespace

import grpc
import pytest
from bare_client import SERVING, BareClient, message
from callers import FITS, SMALL, RefusedError, by_command, each_client, plan_request, replace
from served import wait_for

import shardwright as sw

TOKEN, OTHER = "first-s3cret", "second-s3cret"
OK, UNAUTHENTICATED = grpc.StatusCode.OK, grpc.StatusCode.UNAUTHENTICATED


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """Two authorities, each with a certificate for a server and one for a client."""
    folder = tmp_path_factory.mktemp("pki")

    def issue(name, issuer=None, names="IP:127.0.0.1,DNS:planner.test"):
        own = SimpleNamespace(cert=folder / f"{name}.pem", key=folder / f"{name}.key")
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2"
        flags = ["-subj", f"/CN={name}", "-keyout", own.key, "-out", own.cert]
        if issuer:
            flags += ["-CA", issuer.cert, "-CAkey", issuer.key]
            flags += ["-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName={names}"]
        subprocess.run([*command.split(), *flags], check=True, capture_output=True)
        return own

    def authority(name):
        root = issue(name)
        return SimpleNamespace(
            ca=root.cert,
            server=issue(f"{name}-server", root),
            named=issue(f"{name}-named", root, "DNS:planner.test"),
            client=issue(f"{name}-client", root, "DNS:client.test"),
        )

    return SimpleNamespace(ours=authority("ours"), foreign=authority("foreign"))


def serving(pair):
    return "--tls-cert", pair.cert, "--tls-key", pair.key


def showing(pair):
    return {"tls_cert": pair.cert, "tls_key": pair.key}


def code_with(client, header):
    return client.start("ListOps", b"", metadata=[("authorization", header)]).code()


@each_client
def test_only_a_listed_token_is_served(plan, start_server, write):
    server = start_server("--token-file", write(f"# Ours\n\n{TOKEN}\n{OTHER}\n", "tokens"))
    job = {**SMALL, "server": server.address}
    assert plan(**job, token_file=write(f"# Mine\n\n{OTHER}\nunused\n", "mine"))["status"] in FITS
    for given in [{}, {"token_file": write("wrong-s3cret", "wrong")}]:
        with pytest.raises(RefusedError, match="token") as refusal:
            plan(**job, **given)  # Although the answer is in the cache.
        assert "s3cret" not in str(refusal.value)
    server.wait_for_metric("calls_total", 2, code="UNAUTHENTICATED")  # Neither was tried again.
    assert "s3cret" not in server.log.read_text() + server.metrics_text()


def test_every_method_needs_the_whole_token_and_health_needs_none(start_server, connect, write):
    server = start_server("--token-file", write(f"# comment\n\n{TOKEN}\n", "tokens"))
    client = connect(server.address)
    service = message("PlanRequest").DESCRIPTOR.file.services_by_name["PlannerService"]
    assert {client.start(each.name, b"").code() for each in service.methods} == {UNAUTHENTICATED}
    for token in ["", TOKEN[:-1], TOKEN + "x", TOKEN.upper(), "# comment"]:
        assert code_with(client, f"Bearer {token}".strip()) == UNAUTHENTICATED
    assert code_with(client, TOKEN) == code_with(client, f"Basic {TOKEN}") == UNAUTHENTICATED
    assert server.metric("workers_total") == 0
    assert code_with(client, f"Bearer {TOKEN}") == code_with(client, f"bearer {TOKEN}") == OK
    assert client.health() == SERVING


@each_client
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_token_file_from_windows_works_on_both_sides(plan, encoding, serve, write):
    path = write(f"{TOKEN} \r\n\r\n".encode(encoding), "tokens")
    server = serve("--token-file", path)
    assert plan(**SMALL, server=server, token_file=path)["status"] in FITS
    assert sw.plan(**SMALL, server=server, token=TOKEN).world_size == 8


def test_tokens_rotate_without_a_restart(start_server, connect, write):
    path = write(TOKEN, "tokens")
    client = connect(start_server("--token-file", path).address)
    old, new = f"Bearer {TOKEN}", f"Bearer {OTHER}"
    assert (code_with(client, old), code_with(client, new)) == (OK, UNAUTHENTICATED)
    replace(path, f"{TOKEN}\n{OTHER}\n")
    wait_for(lambda: code_with(client, new) == OK, "the new token to be taken")
    assert code_with(client, old) == OK
    replace(path, OTHER)
    wait_for(lambda: code_with(client, old) == UNAUTHENTICATED, "the old token to be refused")
    assert code_with(client, new) == OK
    replace(path, "# All are revoked.\n")
    wait_for(lambda: code_with(client, new) == UNAUTHENTICATED, "the last token to be refused")
    replace(path, f"{TOKEN}  # A trainer's\n")
    wait_for(lambda: code_with(client, old) == OK, "a token before a comment to be taken")


def test_a_token_is_revoked_during_the_drain_delay_too(start_server, connect, write):
    path = write(TOKEN, "tokens")
    server = start_server("--drain-delay 600 --token-file", path)
    client = connect(server.address)
    server.process.terminate()
    wait_for(lambda: "draining in" in server.log.read_text(), "the delay to start")
    replace(path, OTHER)
    wait_for(lambda: code_with(client, f"Bearer {TOKEN}") == UNAUTHENTICATED, "it to be refused")
    server.process.kill()
    server.process.wait()


@each_client
def test_a_call_to_loopback_goes_past_a_proxy(plan, serve, write, monkeypatch):
    path = write(f"{TOKEN} # A trainer's", "tokens")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert plan(**SMALL, server=serve("--token-file", path), token_file=path, timeout=60)
        assert not select.select([proxy], [], [], 0)[0]


def test_a_server_does_not_start_with_unusable_secrets(cli, pki, write, tmp_path):
    server, serve = pki.ours.server, "serve --listen 127.0.0.1:0"
    assert "empty-file" in cli.error(serve, "--token-file", write("# None\n", "empty-file"))
    assert "absent" in cli.error(serve, "--token-file", tmp_path / "absent")
    assert "--tls-key" in cli.error(serve, "--tls-cert", server.cert)
    assert "--tls-cert" in cli.error(serve, "--tls-client-ca", pki.ours.ca)
    assert "key" in cli.error(serve, "--tls-cert", server.cert, "--tls-key", pki.ours.client.key)
    assert "junk" in cli.error(serve, *serving(server), "--tls-client-ca", write("x", "junk"))


@each_client
def test_tls_checks_the_servers_authority_and_name(plan, serve, pki):
    job = {**SMALL, "server": serve(*serving(pki.ours.named)), "retries": 0}
    good = {"tls_ca": pki.ours.ca, "tls_server_name": "planner.test"}
    assert plan(**job, **good)["status"] in FITS
    for bad in [
        {},
        {"tls_ca": pki.ours.ca},
        {"tls_server_name": "planner.test"},
        good | {"tls_ca": pki.foreign.ca},
        good | {"tls_server_name": "other.test"},
    ]:
        with pytest.raises(RefusedError):
            plan(**job, **bad)


def test_python_trusts_what_its_ssl_module_does(serve, pki, monkeypatch):
    job = {**SMALL, "server": serve(*serving(pki.ours.server)), "retries": 0, "tls": True}
    with pytest.raises(sw.ServerUnavailableError):
        sw.plan(**job)
    monkeypatch.setenv("SSL_CERT_FILE", str(pki.ours.ca))
    assert sw.plan(**job).fits


@each_client
def test_a_missing_or_foreign_client_certificate_is_refused(plan, start_server, connect, pki):
    server = start_server(*serving(pki.ours.server), "--tls-client-ca", pki.ours.ca)
    job = {**SMALL, "server": server.address, "retries": 0, "tls_ca": pki.ours.ca}
    for bad in [{}, showing(pki.foreign.client)]:
        with pytest.raises(RefusedError):
            plan(**job, **bad)
    assert server.metric("workers_total") == 0
    assert plan(**job, **showing(pki.ours.client))["status"] in FITS
    assert connect(server.health_address).health() == SERVING  # Without TLS, as a probe is.


@each_client
def test_a_client_names_its_own_unusable_files(plan, serve, pki, write):
    job = {**SMALL, "server": serve(*serving(pki.ours.server)), "retries": 0}
    for bad, words in [
        ({"tls_ca": write("no certificate", "junk")}, "junk"),
        ({"tls_cert": pki.ours.client.cert}, "tls.key"),
        ({"tls_cert": pki.ours.client.cert, "tls_key": pki.foreign.client.key}, "key"),
        ({"token_file": write("\n# None\n", "empty-file")}, "empty-file"),
    ]:
        with pytest.raises(sw.BadInputError, match=words):
            plan(**job, **bad)


@each_client
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_clients_pem_files_may_come_from_windows(plan, encoding, serve, pki, write):
    server = serve(*serving(pki.ours.server), "--tls-client-ca", pki.ours.ca)
    files = {
        name: write(path.read_text().replace("\n", "\r\n").encode(encoding), name)
        for name, path in {"tls_ca": pki.ours.ca, **showing(pki.ours.client)}.items()
    }
    assert plan(**SMALL, server=server, retries=0, **files)["status"] in FITS


def test_certificates_rotate_without_a_restart(start_server, pki, tmp_path):
    """The files change as Kubernetes changes a Secret's: by one link to their folder."""
    secret = tmp_path / "secret"

    def mount(name, authority):
        folder = tmp_path / name
        folder.mkdir()
        files = {"cert": authority.server.cert, "key": authority.server.key, "ca": authority.ca}
        for own, source in files.items():
            (folder / own).write_bytes(source.read_bytes())
        (tmp_path / "link").symlink_to(folder)
        (tmp_path / "link").replace(secret)

    def connect(trusted, own):
        files = (trusted.ca, own.client.key, own.client.cert)
        credentials = grpc.ssl_channel_credentials(*(each.read_bytes() for each in files))
        return BareClient(server.address, credentials)

    def works(trusted, own):
        with connect(trusted, own) as client:
            return client.start("ListOps", b"").code() == OK

    old, new = pki.ours, pki.foreign
    mount("old", old)
    files = SimpleNamespace(cert=secret / "cert", key=secret / "key")
    server = start_server(*serving(files), "--tls-client-ca", secret / "ca")
    with connect(old, old) as earlier:
        assert earlier.start("ListOps", b"").code() == OK
        assert not works(new, new)
        mount("new", new)
        wait_for(lambda: works(new, new), "the new certificate", period=0.2)
        assert not works(old, new)
        assert not works(new, old)
        assert earlier.start("ListOps", b"").code() == OK
    plan = by_command(**SMALL, server=server.address, tls_ca=new.ca, **showing(new.client))
    assert plan["status"] in FITS


@pytest.fixture
def taken():
    """A listener on loopback, whose port therefore no one can bind on all interfaces."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
def test_listening_beyond_loopback_takes_authentication_or_a_flag(cli, host, taken, pki, write):
    serve = f"serve --listen {host}:{taken.getsockname()[1]}"
    for flags in [(), serving(pki.ours.server)]:
        error = cli.error(serve, *flags)
        assert "--allow-unauthenticated" in error
        assert "cannot listen" not in error  # So it never tried.
    for flags in [
        ["--allow-unauthenticated"],
        [*serving(pki.ours.server), "--token-file", write(TOKEN, "tokens")],
        [*serving(pki.ours.server), "--tls-client-ca", pki.ours.ca],
    ]:
        assert "cannot listen" in cli.error(serve, *flags)


@each_client
def test_a_token_leaves_loopback_only_with_tls_or_leave(plan, taken, serve, write, monkeypatch):
    """0.0.0.0 is no loopback address, but Linux takes it to one, where only we listen."""
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    job = {**SMALL, "token_file": write(TOKEN, "token"), "retries": 0, "timeout": 60}
    port = taken.getsockname()[1]
    for server in (f"0.0.0.0:{port}", f"127.0.0.1:{port},0.0.0.0:{port}"):
        with pytest.raises(sw.BadInputError, match="allow.plaintext.token"):
            plan(**job, server=server)
    assert select.select([taken], [], [], 0)[0] == []
    server = serve("--token-file", job["token_file"]).replace("127.0.0.1", "0.0.0.0")
    assert plan(**job, server=server, allow_plaintext_token=True)["status"] in FITS


def test_a_path_in_a_request_is_not_opened(start_server, connect, write, example):
    client = connect(start_server().address)
    problem = str(write(example("problem.json"), "problem.json")).encode()
    planned = plan_request()
    planned.cluster.device.name = str(write(example("cluster.json"), "cluster.json"))
    for method, request in [("Solve", message("SolveRequest")(problem=problem)), ("Plan", planned)]:
        assert client.start(method, request).code() == grpc.StatusCode.INVALID_ARGUMENT
