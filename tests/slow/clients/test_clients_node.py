"""OpenAI's Node SDK, unmodified, against a real model."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.slow.clients.programs import output_of


@pytest.fixture
def sdk_folder():
    """The newest SDK that this Node can run, installed once into the user's cache."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("node and npm are not on PATH")
    folder = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "beamsplit" / "node"
    if not (folder / "node_modules" / "openai").exists():
        flags = ["--no-package-lock", "--no-audit", "--ignore-scripts", "--fetch-retries=0"]
        if subprocess.run(
            ["npm", "install", "--prefix", folder, *flags, "openai", "zod"]
        ).returncode:
            pytest.skip("npm could not install openai and zod")
    return folder


def test_the_node_sdk_and_its_helpers_work(sdk_folder, client_environment):
    program = Path(__file__).with_name("node_client.mjs").read_text()
    command = ["node", "--input-type=module"]
    seen = json.loads(output_of(command, client_environment, input=program, cwd=sdk_folder))
    assert "Paris" in seen["chat"]
    assert seen == {
        "chat": seen["chat"],
        "response": seen["chat"],
        "parsed": [{"city": "Paris"}] * 2,
        "call": {"city": "Rome"},
        "completion": " Paris",
        "refusal": [400, "background"],
    }
