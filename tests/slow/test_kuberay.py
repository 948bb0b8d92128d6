"""The KubeRay manifests, put to a real kube-apiserver that holds the real RayService CRD."""

import os
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from beamsplit.settings.tiers import PASSWORD_VARIABLE
from graphs.config import parse_config
from tests.servers import ROOT, free_port, started

PROGRAMS = ("etcd", "kube-apiserver", "kubectl")
PACKAGES = ("etcd", "kubernetes-server", "kubernetes-client")
PREFIX = ROOT / ".venv-kubernetes"


@pytest.fixture(scope="module")
def programs():
    def find():
        path = f"{PREFIX / 'bin'}{os.pathsep}{os.environ['PATH']}"
        return {name: shutil.which(name, path=path) for name in PROGRAMS}

    if not all(find().values()) and shutil.which("micromamba"):
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", PREFIX, "-c", "conda-forge", *PACKAGES]
        )
    if not all(find().values()):
        pytest.skip(f"needs {', '.join(PROGRAMS)}, or a micromamba that can install them")
    return find()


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


@pytest.fixture(scope="module")
def kubectl(public_data, programs, tmp_path_factory):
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
        crd = Path(public_data, "specs", "ray.io_rayservices.yaml")
        kubectl("create", "-f", crd).check_returncode()
        api.wait_until(lambda: kubectl("get", "rayservices").returncode == 0, 60)
        yield kubectl


def rendered(kubectl, folder):
    built = kubectl("kustomize", ROOT / "kuberay" / folder)
    assert built.returncode == 0, built.stderr
    return {document["kind"]: document for document in yaml.safe_load_all(built.stdout)}


def complaints(kubectl, *documents):
    text = yaml.safe_dump_all(documents)
    return kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", text=text).stderr


@pytest.mark.parametrize("folder", ["rayservice", "fault-tolerant"])
def test_the_api_server_accepts_the_rayservice(kubectl, folder):
    documents = rendered(kubectl, folder)
    assert set(documents) == {"PersistentVolumeClaim", "RayService"}
    assert complaints(kubectl, *documents.values()) == ""
    cluster = documents["RayService"]["spec"]["rayClusterConfig"]
    assert ("gcsFaultToleranceOptions" in cluster) == (folder == "fault-tolerant")


def test_the_api_server_accepts_the_overlay_with_a_store(kubectl):
    documents = rendered(kubectl, "redis-store")
    assert complaints(kubectl, *documents.values()) == ""
    spec, service = documents["RayService"]["spec"], documents["Service"]
    address = f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert parse_config(yaml.safe_load(spec["serveConfigV2"])).settings.store.url == (
        f"redis://{address}"
    )
    ingress = spec["rayClusterConfig"]["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]
    (redis,) = documents["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    assert {"name": PASSWORD_VARIABLE, "valueFrom": redis["env"][0]["valueFrom"]} in ingress["env"]


def test_the_raycluster_is_the_one_that_the_rayservice_embeds(kubectl):
    embedded = rendered(kubectl, "rayservice")["RayService"]["spec"]["rayClusterConfig"]
    assert rendered(kubectl, "raycluster")["RayCluster"]["spec"] == embedded


def test_each_group_makes_a_pod_from_the_sites_image_that_baseline_security_admits(kubectl):
    kubectl("create", "namespace", "baseline").check_returncode()
    policy = "pod-security.kubernetes.io/enforce=baseline"
    kubectl("label", "namespace", "baseline", policy).check_returncode()
    cluster = rendered(kubectl, "raycluster")["RayCluster"]["spec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", **group["template"]}
        pod["metadata"] = {"name": "ray", "namespace": "baseline", **pod.get("metadata", {})}
        assert complaints(kubectl, pod) == ""
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
            assert container["image"] != "beamsplit"


def test_a_misspelt_field_would_be_named(kubectl):
    service = rendered(kubectl, "rayservice")["RayService"]
    service["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["maxReplica"] = 1
    assert "maxReplica" in complaints(kubectl, service)
