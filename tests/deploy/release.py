"""The chart in a namespace of its own, and a stand-in for the kubelet.

The stand-in takes a pod as the controllers made it, writes its Secrets at their mount paths, and
runs the binary with its arguments as a process of this machine.
"""

import base64
import json
import re
import subprocess
import tempfile
from pathlib import Path

import grpc
from control_plane import HOST, eventually, free_ports
from helm import helm

SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


class Release:
    def __init__(self, plane, folder):
        self.plane, self.folder, self._processes = plane, folder, []
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"generateName": "test-", "labels": labels}
        made = plane.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        self.namespace = made["metadata"]["name"]
        self.ports = dict(zip(("grpc", "health", "metrics"), free_ports(3), strict=True))
        self.address = f"{HOST}:{self.ports['grpc']}"
        eventually("the namespace's account", lambda: self.list("serviceaccounts"))

    def path(self, resource, group=None):
        return f"/{f'apis/{group}' if group else 'api/v1'}/namespaces/{self.namespace}/{resource}"

    def list(self, resource, group=None):
        return self.plane.call("GET", self.path(resource, group))["items"]

    def add_secret(self, name, files):
        secret = {"metadata": {"name": name}, "stringData": files}
        self.plane.call("POST", self.path("secrets"), secret)

    def install(self, name="test", **values):
        """Installs or upgrades. The defaults put on this machine what a pod has to itself."""
        local = {
            "secretsPath": str(self.folder / "secrets"),
            "server__host": HOST,
            "server__ports": self.ports,
            "batch__mountPath": str(self.folder / "data"),
        }
        cluster = ["--kubeconfig", self.plane.kubeconfig, "--namespace", self.namespace]
        return helm("upgrade", "--install", *cluster, name, **(local | values))

    def pods(self, component, count):
        """Waits for the controllers to make them, which they can only if admission lets them."""

        def made():
            pods = self.list(f"pods?labelSelector=app.kubernetes.io/component={component}")
            return pods if len(pods) == count else None

        return eventually(f"{count} {component} pods", made)

    def mount(self, pod):
        """Writes the Secrets, or replaces them, by switching one link as the kubelet does."""
        volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
        for mount in pod["spec"]["containers"][0].get("volumeMounts", []):
            folder, volume = Path(mount["mountPath"]), volumes[mount["name"]]
            assert folder.is_relative_to(self.folder)
            assert "subPath" not in mount, "the kubelet would never update it"
            if "secret" not in volume:
                continue
            secret = self.plane.call("GET", self.path(f"secrets/{volume['secret']['secretName']}"))
            folder.mkdir(parents=True, exist_ok=True)
            version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
            for name, content in secret["data"].items():
                (version / name).write_bytes(base64.b64decode(content))
                if not (folder / name).is_symlink():
                    (folder / name).symlink_to(f"..data/{name}")
            (folder / "..next").symlink_to(version.name)
            (folder / "..next").replace(folder / "..data")

    def start(self, pod):
        self.mount(pod)
        (container,) = pod["spec"]["containers"]
        variables = {}
        for variable in container.get("env", []):
            field = variable["valueFrom"]["fieldRef"]["fieldPath"]
            table, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field).groups()
            variables[variable["name"]] = pod["metadata"][table][key]

        def expand(match):
            return variables.get(match[1], match[0]) if match[1] else "$"

        arguments = [re.sub(r"\$\$|\$\((\w+)\)", expand, text) for text in container["args"]]
        process = subprocess.Popen(["shardwright", *arguments], stdout=subprocess.PIPE, text=True)
        self._processes.append(process)
        return process

    def serve(self):
        pod = self.pods("server", 2)[0]
        process = self.start(pod)
        assert [process.stdout.readline() for _ in range(3)] == [
            f"{what} on {HOST}:{port}\n"
            for what, port in zip(
                ("listening", "health", "metrics"), self.ports.values(), strict=True
            )
        ]
        return pod, process

    def finish(self, pod):
        """Runs the pod to its end, tells the API server, and returns the exit code."""
        # Its mounts are its own, and must not replace those of a server beside it.
        shared = str(self.folder / "secrets")
        process = self.start(json.loads(json.dumps(pod).replace(shared, f"{shared}-of-a-job")))
        process.communicate(timeout=120)
        state = {"terminated": {"exitCode": process.returncode}}
        status = {
            "phase": "Failed" if process.returncode else "Succeeded",
            "containerStatuses": [{"name": pod["spec"]["containers"][0]["name"], "state": state}],
        }
        path = self.path(f"pods/{pod['metadata']['name']}/status")
        self.plane.call("PATCH", path, {"status": status})
        return process.returncode

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()


def probe(pod, kind):
    """The answer to one of the pod's probes, asked as the kubelet asks: with no TLS or token."""
    target = pod["spec"]["containers"][0][f"{kind}Probe"]["grpc"]
    service = target["service"].encode()
    with grpc.insecure_channel(f"{HOST}:{target['port']}") as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        return check(bytes([0x0A, len(service)]) + service, timeout=60)
