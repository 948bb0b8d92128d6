"""A real Kubernetes API server, with no kubelet, judges what the Helm chart renders."""

import json
import os
import secrets
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.cluster.chart import EXAMPLES, PAIRS, Release, combine
from tests.servers import free_port, started
from tests.support.programs import find_program

PROGRAMS = ("etcd", "kube-apiserver", "kubectl")
PACKAGES = ("etcd", "kubernetes-server", "kubernetes-client")


def etcd_command(program, folder, url):
    peer = f"http://127.0.0.1:{free_port()}"
    return [
        *(program, f"--data-dir={folder / 'etcd'}", "--unsafe-no-fsync"),
        *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        f"--initial-cluster=default={peer}",
    ]


def apiserver_command(program, folder, store, port, token):
    key, tokens = folder / "accounts.key", folder / "tokens.csv"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    tokens.write_text(f"{token},admin,admin,system:masters\n")
    return [
        *(program, f"--etcd-servers={store}", f"--cert-dir={folder}", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
        *(f"--token-auth-file={tokens}", "--disable-admission-plugins=ServiceAccount"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        "--service-account-issuer=beamsplit",
    ]


def make_crd(kind, api_version, spec):
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{kind.lower()}s.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, for a test"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def list_crds(path):
    """KubeRay's RayService, which holds a RayCluster's schema. The others take any spec."""
    service = yaml.load(path.read_bytes(), yaml.CSafeLoader)
    (version,) = (each for each in service["spec"]["versions"] if each["name"] == "v1")
    spec = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return [
        service,
        make_crd("RayCluster", "ray.io/v1", spec["properties"]["rayClusterConfig"]),
        make_crd("HTTPRoute", "gateway.networking.k8s.io/v1", anything),
        make_crd("PodMonitor", "monitoring.coreos.com/v1", anything),
        make_crd("PrometheusRule", "monitoring.coreos.com/v1", anything),
    ]


@pytest.fixture(scope="module")
def kubectl(public_data, tmp_path_factory):
    programs = {name: find_program(name, "kubernetes", *PACKAGES) for name in PROGRAMS}
    folder = tmp_path_factory.mktemp("kubernetes")
    store, port, token = f"http://127.0.0.1:{free_port()}", free_port(), secrets.token_hex(16)
    connection = [
        *(f"--server=https://127.0.0.1:{port}", f"--token={token}", f"--kubeconfig={os.devnull}"),
        *(f"--certificate-authority={folder / 'apiserver.crt'}", f"--cache-dir={folder}"),
    ]

    def kubectl(*words, text=None):
        command = [programs["kubectl"], *connection, *words]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    with (
        started(etcd_command(programs["etcd"], folder, store)),
        started(apiserver_command(programs["kube-apiserver"], folder, store, port, token)) as api,
    ):
        api.wait_until(lambda: kubectl("get", "namespace", "default").returncode == 0, 180)
        crds = list_crds(Path(public_data, "specs", "ray.io_rayservices.yaml"))
        kubectl(
            "create", "-f", "-", text=yaml.dump_all(crds, Dumper=yaml.CSafeDumper)
        ).check_returncode()
        kubectl("wait", "--for=condition=Established", "crd", "--all").check_returncode()
        yield kubectl


@pytest.fixture(scope="module")
def releases():
    return [*map(Release, EXAMPLES), *(Release(combine(*pair)) for pair in PAIRS)]


def complaints(kubectl, documents):
    """Most releases share most of their documents, and each is sent once."""
    text = "\n".join({json.dumps(document, sort_keys=True) for document in documents})
    return kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", text=text).stderr


def test_the_api_server_accepts_every_example_and_every_pair_of_options(kubectl, releases):
    assert complaints(kubectl, [d for release in releases for d in release.documents]) == ""
    for release in releases:
        assert list(release.config.find_traps()) == []


def test_each_group_makes_a_pod_that_baseline_security_admits(kubectl, releases):
    kubectl("create", "namespace", "baseline").check_returncode()
    policy = "pod-security.kubernetes.io/enforce=baseline"
    kubectl("label", "namespace", "baseline", policy).check_returncode()
    name = {"name": "ray", "namespace": "baseline"}
    pods = [
        {"apiVersion": "v1", "kind": "Pod", **pod, "metadata": pod["metadata"] | name}
        for release in releases
        for pod in release.pods
    ]
    assert complaints(kubectl, pods) == ""


@pytest.mark.parametrize("kind", ["RayService", "RayCluster"])
def test_a_misspelt_field_would_be_named(kubectl, kind):
    release = Release({"kind": kind})
    release.groups["cpu"]["maxReplica"] = 1
    assert "maxReplica" in complaints(kubectl, [release.find(kind)])
