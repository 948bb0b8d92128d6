"""The Helm chart gives every model pods that fit it, and every option what it needs."""

import json
import math
import os
import subprocess

import pytest
import ray
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)

from beamsplit.settings.tiers import PASSWORD_VARIABLE
from tests.cluster.autoscaler import plan_nodes
from tests.cluster.chart import CHART, EXAMPLES, OPTIONS, Release, combine, run_helm
from tests.cluster.files import dockerfile, image_environment, shipped
from tests.servers import ROOT

USER = int(dockerfile("USER")[-1][1])
GIB = 2**30
AWKWARD_MODELS = [
    {"resources": {"gpus": 0.25, "cpus": 3}},
    {"resources": {"gpus": 0.5, "memory_bytes": 40 * GIB}},
    {"engine": "transformers", "resources": {"cpus": 20, "memory_bytes": 50 * GIB}},
    {"engine": "transformers", "resources": {"gpus": 2}},
    {"engine": "tgi", "resources": {"cpus": 0}},
    {"engine_args": {"tensor_parallel_size": 2, "data_parallel_size": 2}},
    {"resources": {"node_labels": {"pool": "spot"}}},
    {"resources": {"accelerator_type": "A100-80G", "cpus": 12}},
    {"resources": {"nodes": 3}, "engine_args": {"pipeline_parallel_size": 3}},
]


def with_models(*models, **values):
    named = [{"name": f"m{n}", "source": "a/b"} | model for n, model in enumerate(models)]
    return {"args": {"models": named}, **values}


def plan(release, replicas):
    resource = {"metadata": {"name": "b", "namespace": "default"}, "spec": release.cluster}
    cluster = _derive_autoscaling_config_from_ray_cr(resource)
    assert not cluster["available_node_types"][cluster["head_node_type"]]["resources"]["CPU"]
    return plan_nodes(cluster, release.config.settings, replicas)


def count_peak_replicas(config):
    """Each deployment at its largest, with the surge of an update."""
    most = {
        name: block["autoscaling_config"]["max_replicas"]
        for name, block in config.overrides.items()
    }
    return {name: count + math.ceil(count / 4) for name, count in most.items()}


@pytest.fixture(scope="module")
def default():
    return Release()


def test_with_no_values_it_runs_serve_config_yaml(default):
    config = shipped("serve_config.yaml")
    rendered = default.serve_config["applications"][0]["args"]
    config["applications"][0]["args"] |= {"spare_gpu_wait_s": 600, "store": rendered["store"]}
    assert default.serve_config == config
    assert Release(ROOT / "serve_config.yaml").documents == default.documents
    assert default.cluster["rayVersion"] == ray.__version__


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_rays_autoscaler_finds_pods_for_every_replica_of_an_example(example):
    release = Release(example)
    assert list(release.config.find_traps()) == []
    nodes, unplaced = plan(release, count_peak_replicas(release.config))
    assert (set(nodes), unplaced) == (set(release.groups), 0)


def test_no_model_is_left_with_no_group_that_fits():
    accelerators = {"accelerators": {"A100-80G": {"gpu": "a100"}}}
    release = Release(with_models(*AWKWARD_MODELS, gpu=accelerators))
    for name, count in count_peak_replicas(release.config).items():
        assert plan(release, {name: count})[1] == 0, name
    assert plan(release, count_peak_replicas(release.config))[1] == 0
    selectors = [pod["spec"]["nodeSelector"] for pod in release.pods]
    assert list(filter(None, selectors)) == [{"pool": "spot"}, {"gpu": "a100"}]


def test_a_model_on_two_nodes_gets_two_pods_with_the_fast_network():
    release = Release(CHART / "examples/two-nodes.yaml")
    assert plan(release, {"deepseek": 1}) == ({"gpu-8-h200-linked": 2}, 0)
    limits = release.pods[-1]["spec"]["containers"][0]["resources"]["limits"]
    assert (limits["nvidia.com/gpu"], limits["rdma/ib"]) == (8, 1)


@pytest.mark.parametrize("tier", ["ingress", "media"])
def test_cpu_tiers_get_cpu_pods_and_never_a_gpu_pod(default, tier):
    assert plan(default, {tier: 48}) == ({"cpu": 6}, 0)
    assert set(plan(default, {tier: 100})[0]) == {"cpu"}


def test_every_drain_time_follows_the_longest_stream():
    release = Release({"args": {"longest_stream_s": 1233.5}})
    flags = release.serve_config["controller_options"]["runtime_env"]["env_vars"]
    assert flags["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"] == "4834"
    assert release.service["rayClusterDeletionDelaySeconds"] == 1234
    for pod in release.pods[1:]:
        assert pod["spec"]["terminationGracePeriodSeconds"] > 1234
        drain = {"name": "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "value": "1234"}
        assert drain in pod["spec"]["containers"][0]["env"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"redis": {"enable": True}}, "enable"),
        ({"reddis": {}}, "reddis"),
        ({"redis": {"enabled": "yes"}}, "redis/enabled"),
        ({"kind": "RayJob"}, "RayCluster"),
        (with_models({"resources": {"gpu": 1}}), "args/models/0/resources"),
        ({"applications": [{"import_path": "graphs.app:build", "args": {"model": []}}]}, "model"),
        ({"scaling": {"text": {"max_replica": 2}}}, "max_replica"),
        ({"scaling": {"txt": {"max_replicas": 2}}}, 'nothing is named "txt"'),
        ({"scaling": {"text": {"min_replicas": 9}}}, "above max_replicas"),
        (with_models({"resources": {"accelerator_type": "L4"}}), "set gpu.accelerators.L4"),
        (with_models({"resources": {"nodes": 2}}), "do not divide"),
        (with_models({"resources": {"node_labels": {"beamsplit/node": "!gpu"}}}), "a gpu pod"),
        ({"httpRoute": {"enabled": True}}, "parentRefs"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, message):
    run = run_helm(values)
    assert run.returncode
    assert message in run.stderr.partition("Error")[2]


def test_the_options_combine_and_point_the_config_at_what_they_start():
    release = Release(combine(*(name for name in OPTIONS if not name.startswith(("no ", "own ")))))
    settings, container = release.config.settings, release.pods[1]["spec"]["containers"][0]
    mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
    assert str(settings.ingress.teams_file.parent) in mounts
    assert str(settings.ingress.api_keys_file.parent) in mounts

    port = release.find("Service", "beamsplit-store")["spec"]["ports"][0]["port"]
    assert settings.store.url == f"redis://beamsplit-store:{port}"
    assert release.cluster["gcsFaultToleranceOptions"]["redisAddress"] == f"beamsplit-store:{port}"
    (redis,) = release.find("StatefulSet", "beamsplit-store")["spec"]["template"]["spec"][
        "containers"
    ]
    (password,) = (each for each in container["env"] if each["name"] == PASSWORD_VARIABLE)
    secret = redis["env"][0]["valueFrom"]["secretKeyRef"]
    assert password["valueFrom"]["secretKeyRef"] == secret | {"optional": False}

    assert release.find("PrometheusRule")["spec"] == shipped("prometheus/alerts.yml")
    dashboards = release.find("ConfigMap", "beamsplit-dashboards")["data"]
    assert {name: json.loads(text) for name, text in dashboards.items()} == {
        path.name: json.loads(path.read_text()) for path in (ROOT / "grafana").glob("*.json")
    }


def test_by_default_strangers_reach_only_the_api(default):
    policy = default.find("NetworkPolicy")["spec"]
    for pod in default.pods:
        assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert [rule["ports"] for rule in policy["ingress"] if not rule["from"]] == [[{"port": 8000}]]
    rules = Release({"networkPolicy": {"operators": []}}).find("NetworkPolicy")["spec"]["ingress"]
    assert "8265" not in str(rules)


def test_only_a_rayservices_gpu_pods_are_kept_from_being_ready(default):
    assert ["readinessGates" in pod["spec"] for pod in default.pods] == [False, False, True]
    assert "readinessGates" not in str(Release({"kind": "RayCluster"}).cluster)


def test_the_store_lies_on_the_heads_volume(default):
    store = default.config.settings.store
    assert (store.url, store.files_url) == ("sqlite:///store/store.db", "/store/files")
    mounts = default.head["spec"]["containers"][0]["volumeMounts"]
    assert {"name": "store", "mountPath": "/store"} in mounts
    claim = {"name": "store", "persistentVolumeClaim": {"claimName": "beamsplit-data"}}
    assert claim in default.head["spec"]["volumes"]
    assert default.find("PersistentVolumeClaim", "beamsplit-data")


def test_node_autoscalers_leave_the_head_alone(default):
    annotations = default.head["metadata"]["annotations"]
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert annotations["karpenter.sh/do-not-disrupt"] == "true"


def prepare_volume(release, folder, **options):
    """Runs the head's first init container with `folder` as the models' volume."""
    container = release.head["spec"]["initContainers"][0]
    [mount] = container["volumeMounts"]
    assert mount in release.head["spec"]["containers"][0]["volumeMounts"]
    assert mount["mountPath"] == image_environment()["HF_HOME"]
    command = [word.replace(mount["mountPath"], ".") for word in container["command"]]
    options = {"user": container["securityContext"]["runAsUser"], **options}
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as the pods' users")
class TestAVolumeThatIgnoresFsGroup:
    def test_it_becomes_writable_to_the_images_user(self, default, tmp_path):
        def writable():
            options = {"cwd": tmp_path, "user": USER, "group": USER, "capture_output": True}
            return subprocess.run(["mkdir", "hub"], **options).returncode == 0

        tmp_path.chmod(0o755)
        assert not writable()
        assert prepare_volume(default, tmp_path).returncode == 0
        assert writable()

    def test_one_that_squashes_root_does_not_stop_the_head(self, default, tmp_path):
        tmp_path.chmod(0o777)
        run = prepare_volume(default, tmp_path, user=65534)
        assert run.returncode == 0
        assert f"user {USER}" in run.stdout
