"""Brings the cluster files into line with serve_config.yaml. `make manifests` runs it."""

import math
import re
from pathlib import Path
from textwrap import indent

import yaml

from graphs.config import parse_config, read_yaml

ROOT = Path(__file__).parent.parent
RAY_CLUSTER = "kuberay/raycluster/raycluster.yaml"
RAY_SERVICE = "kuberay/rayservice/rayservice.yaml"
REDIS_PATCH = "kuberay/redis-store/serve-config.yaml"
REDIS_URL = "redis://beamsplit-store:6379"
# Ray needs a moment to stop after its drain, before Kubernetes kills the pod.
EXIT_S = 30
# The cluster autoscales, so a changed model waits for a new GPU pod, and perhaps a new node.
SPARE_GPU_WAIT_S = 600

SERVICE = """\
# Written by `make manifests`. Edit serve_config.yaml or ../raycluster/raycluster.yaml instead.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: beamsplit
spec:
  # After an upgrade, the old cluster stays until its last stream has ended.
  rayClusterDeletionDelaySeconds: {drain_s}
  excludeHeadPodFromServeSvc: true

  serveConfigV2: |
{serve_config}
  rayClusterConfig:
{cluster}"""
# Kustomize cannot edit inside a string, so the overlay replaces the whole config.
PATCH = """\
# Written by `make manifests`: serve_config.yaml, with args.store.url set.
- op: replace
  path: /spec/serveConfigV2
  value: |
{serve_config}"""


def generated(root: Path = ROOT) -> dict[str, str]:
    """What each file should hold, by its path from `root`."""
    source = root / "serve_config.yaml"
    drain_s = math.ceil(parse_config(read_yaml(source)).settings.longest_stream_s)
    files = {
        name: _with_drain((root / name).read_text("utf-8"), drain_s)
        for name in (source.name, "Dockerfile", "cluster.yaml", RAY_CLUSTER)
    }
    config = re.sub(r"(spare_gpu_wait_s): 20\b", rf"\1: {SPARE_GPU_WAIT_S}", files[source.name])
    files[RAY_SERVICE] = SERVICE.format(
        drain_s=drain_s,
        serve_config=indent(config, "    "),
        cluster=indent(files[RAY_CLUSTER].partition("\nspec:\n")[2], "  "),
    )
    files[REDIS_PATCH] = PATCH.format(serve_config=indent(_with_redis(config), "    "))
    return files


def _with_redis(serve_config: str) -> str:
    config = yaml.safe_load(serve_config)
    args = config["applications"][0]["args"]
    args["store"] = {**(args.get("store") or {}), "url": REDIS_URL}
    return yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=96)


def _with_drain(text: str, drain_s: int) -> str:
    text = re.sub(r'(HARD_STOP_AFTER_S|DRAIN_TIMEOUT_S)(=|: ["\']?)\d+', rf"\1\g<2>{drain_s}", text)
    return re.sub(r"(terminationGracePeriodSeconds): \d+", rf"\1: {drain_s + EXIT_S}", text)


if __name__ == "__main__":
    for path, content in generated().items():
        (ROOT / path).write_text(content, "utf-8")
