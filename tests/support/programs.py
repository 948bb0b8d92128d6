"""Finds a program that a test runs, and installs conda-forge's build if the machine has none."""

import os
import shutil
import subprocess

import pytest

from tests.servers import ROOT


def find_program(name, environment, *packages):
    """`packages`, or else `name`, go in the folder `.venv-ENVIRONMENT`."""
    prefix = ROOT / f".venv-{environment}"

    def find():
        return shutil.which(name, path=f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}")

    if not find() and shutil.which("micromamba"):
        verb = "install" if prefix.exists() else "create"
        command = ["micromamba", verb, "-qy", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*command, *(packages or [name])])
    return find() or pytest.skip(f"needs {name}, or a micromamba that can install it")
