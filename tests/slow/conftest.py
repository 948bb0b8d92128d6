import sys
from pathlib import Path

import pytest


@pytest.fixture
def harness():
    """The environment for a program that needs one of the clients that are installed apart."""
    folder = Path(sys.prefix) / "harness"
    assert folder.is_dir(), "`make test-slow` installs these clients"
    return {"PYTHONPATH": str(folder)}
