"""Starts the worker processes in which a client's grammar or file cannot harm a replica."""

import os
import subprocess
import sys
from typing import Any


def start_worker(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Runs `module`, which sets its own limits, in a new Python. `options` are `Popen`'s."""
    environment = os.environ | {
        # Ray adds a job's own folders to `sys.path`, and the worker must import the same code.
        "PYTHONPATH": os.pathsep.join(sys.path),
        # numpy would start a thread for each core, and their stacks count towards a memory limit.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    # multiprocessing's own processes would import the main module, which is Ray's.
    return subprocess.Popen([sys.executable, "-m", module, *arguments], env=environment, **options)
