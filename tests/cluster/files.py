"""Reads the files that describe a cluster."""

import json
import os
import re
from string import Template

import yaml

from tests.servers import ROOT

DASHBOARD = ROOT / "grafana" / "beamsplit.json"


def shipped(name):
    return yaml.safe_load((ROOT / name).read_text())


def dockerfile(*instructions):
    """The (instruction, arguments) of those kinds, in order."""
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    steps = [line.partition(" ")[::2] for line in lines]
    return [step for step in steps if step[0] in instructions]


def image_environment():
    variables = {"PATH": os.defpath}
    for _, settings in dockerfile("ENV"):
        for name, _, value in (setting.partition("=") for setting in settings.split()):
            variables[name] = Template(value).substitute(variables)
    return variables


def ray_flags(text):
    """With the paths that a node has turned into this checkout's."""
    flags = re.findall(r"\b((?:RAY|VLLM)_\w+)=(?:\S*/beamsplit(/))?([\w/.]+)", text)
    return {name: str(ROOT / value) if is_path else value for name, is_path, value in flags}


def image_flags():
    return ray_flags(" ".join(arguments for _, arguments in dockerfile("ENV")))


def dashboard_series():
    """Each metric that the dashboard queries, with the labels that it filters or groups by."""
    series = {}
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        for query in (target["expr"] for target in panel.get("targets", [])):
            labels = re.findall(r"(\w+)[=!]~?\"", query)
            labels += re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
            for name in re.findall(r"\bray_\w+", query):
                series.setdefault(name, set()).update(labels)
    return series
