"""The chart on a real API server, in namespaces that enforce Pod Security `restricted`."""

import pytest
from control_plane import ApiError, eventually

OPEN = {"server__auth__allowUnauthenticated": True}
BATCH = {"batch__enabled": True, "batch__claim": "jobs"}
MONITORING = "monitoring.coreos.com"


def selected(selector, objects):
    return [o for o in objects if selector.items() <= o["metadata"]["labels"].items()]


def define_service_monitors(plane):
    """A definition that takes any fields; the real one comes with the Prometheus Operator."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": MONITORING,
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    definition = {"metadata": {"name": f"servicemonitors.{MONITORING}"}, "spec": spec}
    plane.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    eventually("the definition", lambda: MONITORING in str(plane.call("GET", "/apis")))


def test_every_part_installs_and_selects_the_right_pods(release):
    define_service_monitors(release.plane)
    notes = release.install(
        **BATCH,
        image__pullSecrets=["pull"],
        server__tls__secret="tls",
        server__auth={"tokenSecret": "tokens", "clientCaSecret": "ca"},
        server__autoscaling__enabled=True,
        server__serviceMonitor={"enabled": True, "labels": {"release": "prometheus"}},
        server__pod={
            "labels": {"team": "ml", "app.kubernetes.io/component": "other"},
            "nodeSelector": {"pool": "cpu"},
            "tolerations": [{"key": "spot", "operator": "Exists"}],
        },
        networkPolicy__scrapers=[{"namespaceSelector": {"matchLabels": {"name": "monitoring"}}}],
    )
    servers, batches = release.pods("server", 1), release.pods("batch", 4)
    pods = servers + batches
    assert servers[0]["metadata"]["labels"]["team"] == "ml"
    assert servers[0]["spec"]["nodeSelector"] == {"pool": "cpu"}
    for pod in pods:
        (container,) = pod["spec"]["containers"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert container["resources"]["requests"]["cpu"] == "4"  # The autoscaler needs it.
        assert not any("projected" in volume for volume in pod["spec"]["volumes"])  # No API token.

    ordinary, headless = services = release.list("services")
    assert [s["spec"]["clusterIP"] == "None" for s in services] == [False, True]
    assert f"{headless['metadata']['name']}.{release.namespace}.svc:" in notes
    named = {p["name"]: p["containerPort"] for p in servers[0]["spec"]["containers"][0]["ports"]}
    assert named == release.ports
    for service in services:
        assert selected(service["spec"]["selector"], pods) == servers
        assert all(named[port["targetPort"]] == port["port"] for port in service["spec"]["ports"])
    assert [port["name"] for port in ordinary["spec"]["ports"]] == ["grpc"]

    (monitor,) = release.list("servicemonitors", f"{MONITORING}/v1")
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert headless in selected(monitor["spec"]["selector"]["matchLabels"], services)
    assert monitor["spec"]["endpoints"][0]["port"] == headless["spec"]["ports"][1]["name"]

    (budget,) = release.list("poddisruptionbudgets", "policy/v1")
    assert selected(budget["spec"]["selector"]["matchLabels"], pods) == servers
    policies = release.list("networkpolicies", "networking.k8s.io/v1")
    guarded = [selected(p["spec"]["podSelector"]["matchLabels"], pods) for p in policies]
    assert guarded == [servers, batches]
    (autoscaler,) = release.list("horizontalpodautoscalers", "autoscaling/v2")
    (deployment,) = release.list("deployments", "apps/v1")
    assert autoscaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]


def test_the_namespace_refuses_the_same_pods_without_their_restrictions(release):
    release.install(**OPEN, **BATCH)
    for workload in release.list("deployments", "apps/v1") + release.list("jobs", "batch/v1"):
        pod = {"metadata": {"name": "trial"}, "spec": workload["spec"]["template"]["spec"]}
        path = release.path("pods?dryRun=All")
        assert release.plane.call("POST", path, pod)["status"]["phase"] == "Pending"
        del pod["spec"]["containers"][0]["securityContext"]["capabilities"]
        with pytest.raises(ApiError, match="violates PodSecurity.*restricted.*capabilities"):
            release.plane.call("POST", path, pod)


def test_a_release_may_start_with_a_digit(release):
    notes = release.install("70b", **OPEN, **BATCH)
    names = [service["metadata"]["name"] for service in release.list("services")]
    assert names == ["shardwright-70b", "shardwright-70b-headless"]
    assert f"{names[1]}.{release.namespace}.svc:" in notes


def test_an_upgrade_replaces_the_job(release):
    release.install(**OPEN, **BATCH)
    release.install(**OPEN, **BATCH, batch__shards=6, batch__parallelPods=2)
    (job,) = release.list("jobs", "batch/v1")
    assert (job["spec"]["completions"], job["spec"]["parallelism"]) == (6, 2)
