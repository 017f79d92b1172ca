"""What the chart renders, and what it refuses to."""

import re

import pytest
import yaml
from helm import CHART, HelmError, helm, render

import shardwright

OPEN = {"server__auth__allowUnauthenticated": True}
BATCH = {"server__enabled": False, "batch__enabled": True, "batch__claim": "jobs"}


def container(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def test_the_chart_passes_helms_linter_and_has_the_products_version():
    assert "0 chart(s) failed" in helm("lint", "--strict", **OPEN)
    (deployment,) = render(**OPEN)["Deployment"]
    assert container(deployment)["image"].endswith(f"/shardwright:{shardwright.__version__}")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "would let anyone in"),
        ({"server__tls__secret": "tls"}, "would let anyone in"),
        ({"server__auth__allowUnauthenticated": "false"}, "allowUnauthenticated"),
        ({"server__auth__tokenSecret": "t"}, "in the clear"),
        ({"server__auth__clientCaSecret": "ca"}, "needs server.tls.secret"),
        (OPEN | {"server__auth__tokenSecret": "t"}, "contradicts"),
        (OPEN | {"image__repository": ""}, "set image.repository"),
        (OPEN | {"image__tag": 1.10}, "image/tag"),
        (OPEN | {"user__runAsUser": 0}, "runAsUser"),
        (OPEN | {"server__ports__grpc": 443}, "grpc"),
        (OPEN | {"server__ports__health": "50051"}, "must differ"),
        (OPEN | {"server__autoscaling": {"enabled": True, "minReplicas": 11}}, "over maxReplicas"),
        (OPEN | {"server__serviceMonitor__enabled": True}, "networkPolicy.scrapers"),
        (OPEN | {"networkPolicy__clients": [{"podSelector": {"matchLabel": {}}}]}, "matchLabel"),
        ({"server__enabled": False}, "nothing to install"),
        (BATCH | {"batch__claim": ""}, "set batch.claim"),
        (BATCH | {"batch__shards": 0}, "shards"),
        (BATCH | {"batch__jobs": "/data/jobs.jsonl"}, "batch/jobs"),
        (BATCH | {"batch__server__tls": True}, "needs batch.server.address"),
        (BATCH | {"batch__server__address": "planner"}, "address"),
        (BATCH | {"batch__server": {"address": "a.test:1", "tokenSecret": "t"}}, "in the clear"),
    ],
)
def test_unsafe_or_contradictory_values_are_refused(values, message):
    with pytest.raises(HelmError, match=message):
        render(**values)


def test_a_typo_is_refused_in_every_section():
    def sections(tree, path):
        yield path
        for key, value in tree.items():
            if isinstance(value, dict):
                yield from sections(value, [*path, key])

    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    # Labels and annotations take any key, but not a number as its value.
    typos = {"__".join([*path, f"typo{n}x"]): 1 for n, path in enumerate(sections(defaults, []))}
    with pytest.raises(HelmError) as refusal:
        render(**OPEN, **typos)
    assert len(set(re.findall(r"typo\d+x", str(refusal.value)))) == len(typos) > 20


def test_numbers_may_be_quoted_large_or_zero():
    values = {
        "server__replicas": 3,
        "server__drainDelaySeconds": 10,
        "server__ports__grpc": 8443,
        "server__capacity__maxQueue": 0,
        "server__capacity__maxMemory": 8 << 30,
        "server__disruptionBudget__maxUnavailable": 2,
        "user__runAsUser": 1000660000,
    }
    plain = render(**OPEN, **values)
    assert render(**OPEN, **{key: str(value) for key, value in values.items()}) == plain
    (deployment,) = plain["Deployment"]
    assert container(deployment)["args"][-2:] == ["--max-memory=8589934592", "--max-queue=0"]
    pod = deployment["spec"]["template"]["spec"]
    assert pod["securityContext"]["runAsUser"] == 1000660000
    assert pod["terminationGracePeriodSeconds"] == 40


def test_the_platform_may_assign_the_user():
    unset = dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"))
    (deployment,) = render(**OPEN, user=unset)["Deployment"]
    context = deployment["spec"]["template"]["spec"]["securityContext"]
    assert context["runAsNonRoot"]
    assert not context.keys() & unset.keys()


def test_network_policies_admit_only_who_is_named():
    def rules(**values):
        return [policy["spec"] for policy in render(**values)["NetworkPolicy"]]

    (default,) = rules(**OPEN)
    assert default["ingress"] == [{"from": [{"podSelector": {}}], "ports": [{"port": 50051}]}]
    (closed,) = rules(**OPEN, networkPolicy__clients=[])
    (local,) = rules(**BATCH)
    for policy in closed, local:
        assert policy["policyTypes"] == ["Ingress", "Egress"]
        assert not policy.get("ingress")
        assert not policy.get("egress")

    both = OPEN | BATCH | {"server__enabled": True, "networkPolicy__clients": []}
    server, batch = rules(**both, batch__server__address="a.test:50051,[::1]:443")
    assert server["ingress"][0]["from"] == [{"podSelector": batch["podSelector"]}]
    dns = {(port, protocol) for port in (53, 5353) for protocol in ("UDP", "TCP")}
    opened = {(port["port"], port["protocol"]) for port in batch["egress"][0]["ports"]}
    assert opened == dns | {(50051, "TCP"), (443, "TCP")}


def test_the_manuals_policy_admits_the_manuals_batch():
    manual = (CHART.parents[1] / "docs/kubernetes.md").read_text()
    examples = [yaml.safe_load(text) for text in re.findall(r"```yaml\n(.*?)```", manual, re.S)]
    (server,) = (each for each in examples if "networkPolicy" in each)
    (batch,) = (each for each in examples if "server" in each.get("batch", {}))
    (policy,) = render("shardwright", **server, **OPEN)["NetworkPolicy"]
    (job,) = render("sweep", **batch, **BATCH)["Job"]
    labels = job["spec"]["template"]["metadata"]["labels"]
    neighbours = [
        peer for peer in policy["spec"]["ingress"][0]["from"] if [*peer] == ["podSelector"]
    ]
    assert any(
        p["podSelector"].get("matchLabels", {}).items() <= labels.items() for p in neighbours
    )


def test_a_volume_changes_its_group_only_if_that_is_asked_for():
    def context(**user):
        return render(**BATCH, user=user)["Job"][0]["spec"]["template"]["spec"]["securityContext"]

    assert "fsGroup" not in context()
    shared = context(supplementalGroups=[0, "2000", 1000660000])
    assert (shared["supplementalGroups"], shared.get("fsGroup")) == ([0, 2000, 1000660000], None)
    assert context(fsGroup=65532)["fsGroup"] == 65532


@pytest.mark.parametrize(
    "release", ["70b", "8", "1e3", "3.1-70b", "7-shardwright", "7" * 53, "true", "llama-3.1"]
)
def test_every_release_name_gives_names_that_kubernetes_takes(release):
    objects = render(release, **OPEN | BATCH | {"server__enabled": True})
    for item in sum(objects.values(), []):
        assert re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", item["metadata"]["name"])
        assert item["metadata"]["labels"]["app.kubernetes.io/instance"] == release


def test_long_release_names_stay_short_and_distinct():
    names = [render("n" * 52 + end, **BATCH)["Job"][0]["metadata"]["name"] for end in "ab"]
    assert names[0] != names[1]
    assert len(names[0] + "-99999") <= 63  # A pod's host name, with its index.


def test_a_digest_takes_the_place_of_the_tag():
    digest = "sha256:" + "0" * 64
    (job,) = render(**BATCH, image__digest=digest)["Job"]
    assert container(job)["image"] == f"registry.example/shardwright@{digest}"
