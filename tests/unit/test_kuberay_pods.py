"""What a pod needs from the image and the manifests, beyond being valid."""

import os
import re
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

from kuberay.generate import RAY_CLUSTER
from tests.cluster.files import dockerfile, shipped

HEAD = shipped(RAY_CLUSTER)["spec"]["headGroupSpec"]["template"]
USER = int(dockerfile("USER")[-1][1])


def image_environment():
    variables = {"PATH": os.defpath}
    for _, settings in dockerfile("ENV"):
        for name, _, value in (setting.partition("=") for setting in settings.split()):
            variables[name] = Template(value).substitute(variables)
    return variables


@pytest.mark.skipif(sys.platform != "linux", reason="the image's loader is Linux's")
def test_the_image_finds_the_driver_where_gke_mounts_it(tmp_path):
    libraries, programs = tmp_path / "lib64", tmp_path / "bin"
    libraries.mkdir()
    programs.mkdir()
    # Any shared library can stand in for the driver, since only the search is under test.
    libm = re.search(r"/\S*/libm[.-]\S+", Path("/proc/self/maps").read_text())[0]
    (libraries / "libcuda.so.1").symlink_to(libm)
    (programs / "nvidia-smi").symlink_to("/bin/true")
    environment = {
        name: value.replace("/usr/local/nvidia", str(tmp_path))
        for name, value in image_environment().items()
    }
    load = "import ctypes; ctypes.CDLL('libcuda.so.1').cos"
    subprocess.run([sys.executable, "-c", load], env=environment, check=True)
    assert programs in map(Path, os.get_exec_path(environment))


def prepare_volume(folder, **options):
    """Runs the head's init container with `folder` as the models' volume."""
    [container] = HEAD["spec"]["initContainers"]
    [mount] = container["volumeMounts"]
    assert mount in HEAD["spec"]["containers"][0]["volumeMounts"]
    assert mount["mountPath"] == image_environment()["HF_HOME"]
    command = [word.replace(mount["mountPath"], ".") for word in container["command"]]
    options = {"user": container["securityContext"]["runAsUser"], **options}
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as the pods' users")
class TestAVolumeThatIgnoresFsGroup:
    def test_it_becomes_writable_to_the_images_user(self, tmp_path):
        def writable():
            options = {"cwd": tmp_path, "user": USER, "group": USER, "capture_output": True}
            return subprocess.run(["mkdir", "hub"], **options).returncode == 0

        tmp_path.chmod(0o755)
        assert not writable()
        assert prepare_volume(tmp_path).returncode == 0
        assert writable()

    def test_one_that_squashes_root_does_not_stop_the_head(self, tmp_path):
        tmp_path.chmod(0o777)
        run = prepare_volume(tmp_path, user=65534)
        assert run.returncode == 0
        assert f"user {USER}" in run.stdout


def test_node_autoscalers_leave_the_head_alone():
    annotations = HEAD["metadata"]["annotations"]
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert annotations["karpenter.sh/do-not-disrupt"] == "true"
