"""What Ray's launcher runs on each node type of cluster.yaml, after its own merging of the file."""

import re
import subprocess

import pytest
from ray.autoscaler._private.command_runner import _with_environment_variables, _with_interactive
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

from tests.cluster.files import image_flags, ray_flags, shipped

CONFIG = AutoscalingConfig(shipped("cluster.yaml"), skip_content_hash=True)
NODE_TYPES = list(CONFIG.get_config("available_node_types"))


def setup_commands(node_type):
    if node_type == CONFIG.get_head_node_type():
        return CONFIG.get_head_setup_commands()
    return CONFIG.get_worker_setup_commands(node_type)


@pytest.fixture
def node(tmp_path):
    """Runs a command in the launcher's shell, in an empty home, with stand-ins for `programs`."""

    def run(command, **programs):
        (tmp_path / "bin").mkdir(exist_ok=True)
        for name, script in programs.items():
            (path := tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            path.chmod(0o755)
        # The limit on open files is the machine's to grant, and no concern of these tests.
        (tmp_path / ".bashrc").write_text("PATH=~/bin:$PATH; ulimit() { :; }\n")
        return subprocess.run(
            " ".join(_with_interactive(command)),
            shell=True,
            env={"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            start_new_session=True,
        )

    return run


@pytest.mark.parametrize("node_type", NODE_TYPES)
def test_every_node_type_installs_the_project_and_sets_the_images_flags(node_type):
    commands = " ".join(setup_commands(node_type))
    assert "'.[vllm]'" in commands
    assert ray_flags(commands) == image_flags()


@pytest.mark.parametrize("node_type", NODE_TYPES)
def test_a_node_that_starts_months_after_the_head_gets_the_same_python(node_type):
    assert re.search(r"uv venv .*--python \d+\.\d+\.\d+ ", " ".join(setup_commands(node_type)))


@pytest.mark.parametrize(
    ("nvidia_smi", "found"),
    [("echo 580.65.06", None), ("echo 570.172.08", "570.172.08"), ("exit 9", "none")],
)
def test_only_a_gpu_node_checks_its_driver(node, nvidia_smi, found):
    assert CONFIG.get_initialization_commands("cpu") == []
    [check] = CONFIG.get_initialization_commands("gpu")
    run = node(check, **{"nvidia-smi": nvidia_smi})
    assert run.returncode == (1 if found else 0)
    assert not found or f"driver 580 or later; found: {found}" in run.stdout


def test_replicas_do_not_inherit_the_launchers_single_thread(node):
    for commands in (CONFIG.get_head_start_ray_commands(), CONFIG.get_worker_start_ray_commands()):
        assert (
            "threads=unset"
            in node(commands[-1], ray="echo threads=${OMP_NUM_THREADS-unset}").stdout
        )


def test_the_head_sends_no_usage_reports_whatever_the_launcher_exports(node):
    start = CONFIG.get_head_start_ray_commands()[-1]
    run = node(_with_environment_variables(start, {"RAY_USAGE_STATS_ENABLED": 1}), ray='echo "$@"')
    assert "--disable-usage-stats" in run.stdout.split()
