"""Runs a client that is a program of its own."""

import os
import subprocess


def output_of(command, variables, **options):
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=240, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
