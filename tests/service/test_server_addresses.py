"""How our clients use a name that has several addresses, as a headless Service's does."""

import collections
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent import futures

import grpc
import pytest
from bare_client import SERVICE
from callers import each_client

NAME, NEAR, FAR = "replicas.test", "127.0.0.2", "127.0.0.3"
FARTHER_SECONDS = 0.02
CALLER = """
import sys, callers, shardwright as sw
for _ in range(int(sys.argv[3])):
    try:
        getattr(callers, sys.argv[1])(**callers.SMALL, server=sys.argv[2])
    except sw.BadInputError:
        pass
"""


def copy(source, target):
    with contextlib.suppress(OSError):
        while block := source.recv(1 << 16):
            target.sendall(block)
        target.shutdown(socket.SHUT_WR)


def relay(client, port):
    time.sleep(FARTHER_SECONDS)
    with client, socket.create_connection((FAR, port)) as server:
        back = threading.Thread(target=copy, args=(server, client), daemon=True)
        back.start()
        copy(client, server)
        back.join()


class Replicas:
    """Two mocks on one port, of which one takes longer to connect to."""

    def __init__(self, stack, launcher):
        self.launcher, self.asked = launcher, collections.Counter()
        # This ends a call as an answer does, and needs no plan.
        self.codes = dict.fromkeys((NEAR, FAR), grpc.StatusCode.INVALID_ARGUMENT)
        self.port, hidden = (self._start(stack, host) for host in (NEAR, FAR))
        listener = stack.enter_context(socket.create_server((FAR, self.port)))
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=(listener, hidden), daemon=True).start()

    def _start(self, stack, host):
        def answer(_, context):
            self.asked[host] += 1
            context.set_trailing_metadata([("grpc-retry-pushback-ms", "100")])
            context.abort(self.codes[host], host)

        server = grpc.server(futures.ThreadPoolExecutor(2))
        methods = {"StreamPlan": grpc.unary_stream_rpc_method_handler(answer)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
        port = server.add_insecure_port(f"{host}:0")
        server.start()
        stack.callback(lambda: server.stop(0).wait())
        return port

    @staticmethod
    def _accept(listener, port):
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                threading.Thread(target=relay, args=(client, port), daemon=True).start()

    def call(self, plan, times):
        words = [sys.executable, "-c", CALLER, plan.__name__, f"{NAME}:{self.port}", str(times)]
        direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        environment = direct | {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([*self.launcher, *words], env=environment, check=True, timeout=600)


@pytest.fixture
def replicas(write):
    # The name is looked up in the hosts file alone.
    folder = write(f"{NEAR} {NAME}\n{FAR} {NAME}\n", "hosts").parent
    write("hosts: files\n", "nsswitch.conf")
    write(f"nameserver {NEAR}\n", "resolv.conf")
    script = """
for name in hosts nsswitch.conf resolv.conf; do mount --bind "$0/$name" /etc/$name || exit; done
exec "$@"
"""
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode != 0:
        pytest.skip("there are no user namespaces in which to give a name two addresses")
    with contextlib.ExitStack() as stack:
        yield Replicas(stack, launcher)


@each_client
def test_calls_reach_the_farther_address_too(plan, replicas):
    for _ in range(5):  # By chance, fewer than three of 50 go to one address once in 10^6 runs.
        replicas.call(plan, 10)
        if min(replicas.asked[NEAR], replicas.asked[FAR]) >= 3:
            return
    pytest.fail(f"the calls went to {replicas.asked}")


@each_client
@pytest.mark.parametrize("code", ["UNAVAILABLE", "RESOURCE_EXHAUSTED"])
def test_retries_leave_an_address_that_refuses_them(plan, code, replicas):
    replicas.codes[NEAR] = grpc.StatusCode[code]
    replicas.call(plan, 4)
    assert replicas.asked[FAR] == 4
    assert replicas.asked[NEAR] <= 4 * 4
