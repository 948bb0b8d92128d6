"""What a pod needs from the image."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.files import dockerfile, image_environment
from tests.servers import ROOT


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


def test_the_images_toolkit_is_the_cuda_that_the_wheels_were_built_for():
    (toolkit,) = (words.split() for _, words in dockerfile("COPY") if "nvidia/cuda" in words)
    pins = (ROOT / "requirements/simgpu.txt").read_text()
    release = re.search(r"cuda-toolkit==(\d+\.\d+)", pins)[1]
    assert toolkit[0].startswith(f"--from=nvidia/cuda:{release}.")
    assert toolkit[1:] == [f"/usr/local/cuda-{release}", image_environment()["CUDA_HOME"]]
