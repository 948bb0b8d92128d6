"""The Dockerfile's install steps, run without Docker in an empty Python environment."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cluster.files import dockerfile, image_flags
from tests.servers import ROOT

NODE_IMPORTS = """
import torch, graphs.app, beamsplit.api.app, beamsplit.media.service
import beamsplit.engines.vllm.engine
print(graphs.app.__file__, torch.version.cuda)
"""


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copy(source, target)


def build_context(folder):
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            copy(ROOT / line[1:], folder / line[1:])
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="vLLM's wheels are for Linux")
def test_the_install_steps_give_a_node_all_that_it_imports():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        context, work, venv = build_context(folder / "context"), folder / "work", folder / "venv"
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | image_flags()
        environment |= {"VIRTUAL_ENV": str(venv), "PATH": f"{venv}/bin:{os.environ['PATH']}"}

        def run(command, cwd, text=None):
            options = {"cwd": cwd, "env": environment, "input": text, "text": True}
            return subprocess.check_output(command, shell=True, **options)

        for instruction, arguments in dockerfile("COPY", "RUN"):
            if "download-kernels" in arguments:
                plan = run(f"{arguments} --dry-run", work)
                assert "flashinfer" in plan
                assert "+cu13" in plan
            elif instruction == "COPY" and "--from" not in arguments:
                for source in arguments.split()[:-1]:
                    copy(context / source, work / Path(source).name)
            elif "pip install" in arguments:
                run(arguments, work)

        assert "HAProxy version" in run("deployments/haproxy.py -v", work)
        module, cuda = run("python -", folder, NODE_IMPORTS).split()[-2:]
        assert Path(module).is_relative_to(venv)
        assert cuda.startswith("13."), "cluster.yaml and the docs name the driver for CUDA 13"
        assert "Qwen/Qwen2.5-7B-Instruct" in run(
            f"HF_HUB_OFFLINE=1 beamsplit check --config {work}/serve_config.yaml", folder
        )
