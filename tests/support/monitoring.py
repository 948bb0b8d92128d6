"""Reads the alert rules and the dashboards."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.servers import ROOT

ALERTS = ROOT / "prometheus" / "alerts.yml"


def alert_rules():
    groups = yaml.safe_load(ALERTS.read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def panel_queries(dashboard):
    panels = json.loads((ROOT / "grafana" / f"{dashboard}.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def series_in(queries):
    """Each metric's name, paired with "" and with every label that it is filtered or grouped by."""
    selector = r"(?:by \(([^)]*)\)[\s(a-z]*)?\b(ray_\w+)(?:\{([^}]*)\})?"
    return {
        (name, label)
        for query in queries
        for grouped, name, filtered in re.findall(selector, query)
        for label in ("", *re.findall(r"\w+", grouped), *re.findall(r"(\w+)[=!]", filtered))
    }


def promtool(*arguments):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not on PATH")
    run = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
