"""Ray reads its flags as it is imported, so each case is a process."""

import os
import subprocess
import sys

import pytest

from tests.servers import ROOT

PROGRAM = """
import os
from deployments.cluster.serve_mode import log_serve_mode, find_serve_mode
os.nice(15)
log_serve_mode()
print(find_serve_mode())
"""
FLAGS = ["RAY_SERVE_THROUGHPUT_OPTIMIZED", "RAY_SERVE_ENABLE_HA_PROXY", "RAY_worker_niceness"]


@pytest.mark.parametrize(
    ("variables", "mode", "advised"),
    [({}, "default", FLAGS), ({FLAGS[0]: "1", FLAGS[1]: "0"}, "partial", FLAGS[2:])],
)
def test_the_log_names_exactly_the_flags_that_are_left_to_set(variables, mode, advised):
    environment = {k: v for k, v in os.environ.items() if k not in FLAGS} | variables
    command = [sys.executable, "-c", PROGRAM]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.stdout.split() == [mode]
    assert [flag for flag in FLAGS if f"{flag}=" in run.stderr] == advised
