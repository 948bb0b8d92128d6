"""Runs the real `beamsplit verify` against a graph."""

import json
import os
import subprocess

from tests.servers import BIN, ROOT

TEXT_CHECKS = ["chat", "stream", "tool_call", "json_schema"]


def passed_checks(endpoint, *flags):
    """Each model's passed checks, from a run that must succeed."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "BEAMSPLIT_API_KEY": endpoint.key}
    command = [BIN / "beamsplit", "verify", endpoint.url, "--json", *flags]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    passed = {}
    for result in json.loads(run.stdout)["results"]:
        if result["outcome"] == "passed":
            passed.setdefault(result["model"], []).append(result["check"])
    return passed
