"""Runs a client that is a program of its own."""

import os
import subprocess

import pytest

from tests.servers import ROOT


def node_folder():
    """Where the Makefile installs the packages of package.json."""
    folder = ROOT / ".venv" / "node"
    if not (folder / "node_modules").exists():
        pytest.skip("the clients from npm are not installed; `make test-slow` installs them")
    return folder


def output_of(command, variables, **options):
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=240, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
