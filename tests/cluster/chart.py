"""Renders the Helm chart with the real helm."""

import itertools
import subprocess

import yaml

from graphs.config import parse_config
from tests.servers import ROOT
from tests.support.programs import find_program

CHART = ROOT / "kuberay"
EXAMPLES = [*sorted(CHART.glob("examples/*.yaml")), ROOT / "serve_config.yaml"]
OPTIONS = {
    "cluster": {"kind": "RayCluster"},
    "key file": {"keys": {"asFile": True}},
    "teams": {"teams": {"secretName": "teams"}},
    "no model cache": {"modelCache": {"enabled": False}},
    "no store volume": {"store": {"enabled": False}},
    "own claims": {"modelCache": {"existingClaim": "a"}, "store": {"existingClaim": "b"}},
    "redis": {"redis": {"enabled": True, "storageClassName": "fast"}},
    "fault tolerance": {"faultTolerance": {"enabled": True}},
    "own redis": {"faultTolerance": {"enabled": True, "redisAddress": "mine:6379"}},
    "ingress": {"ingress": {"enabled": True, "host": "llm.example", "tlsSecretName": "tls"}},
    "route": {"httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}]}},
    "no policy": {"networkPolicy": {"enabled": False}},
    "monitor": {"podMonitor": {"enabled": True, "labels": {"release": "prometheus"}}},
    "alerts": {"alerts": {"enabled": True}},
    "dashboards": {"dashboards": {"enabled": True}},
    "site": {
        "image": {"repository": "registry.example/llm", "tag": 7, "pullSecrets": ["pull"]},
        "serviceAccountName": "llm",
        "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
        "envFrom": [{"secretRef": {"name": "aws"}}],
    },
}
PAIRS = list(itertools.combinations(OPTIONS, 2))


def run_helm(*values):
    """Each of `values` is a file or a mapping. Only the last may be a mapping."""
    helm = find_program("helm", "kubernetes", "kubernetes-helm")
    files = [f"--values={'-' if isinstance(each, dict) else each}" for each in values]
    text = yaml.safe_dump(values[-1]) if values and isinstance(values[-1], dict) else ""
    command = [helm, "template", "beamsplit", CHART, *files]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def combine(*names):
    values = {}
    for name in names:
        for key, value in OPTIONS[name].items():
            values[key] = values.get(key, {}) | value if isinstance(value, dict) else value
    return values


class Release:
    def __init__(self, *values):
        run = run_helm(*values)
        assert run.returncode == 0, run.stderr
        self.documents = list(filter(None, yaml.load_all(run.stdout, yaml.CSafeLoader)))
        if self.find("RayService"):
            self.service = self.find("RayService")["spec"]
            self.cluster, text = self.service["rayClusterConfig"], self.service["serveConfigV2"]
        else:
            self.cluster = self.find("RayCluster")["spec"]
            text = self.find("ConfigMap", "beamsplit-serve-config")["data"]["serve_config.yaml"]
        self.serve_config = yaml.safe_load(text)
        self.groups = {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}
        self.head = self.cluster["headGroupSpec"]["template"]
        self.pods = [self.head, *(group["template"] for group in self.groups.values())]

    @property
    def config(self):
        return parse_config(self.serve_config)

    def find(self, kind, name="beamsplit"):
        found = (d for d in self.documents if (d["kind"], d["metadata"]["name"]) == (kind, name))
        return next(found, None)
