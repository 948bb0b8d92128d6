"""`make install TORCH_BACKEND=cpu`, read from make's dry run, since it needs PyTorch's index."""

import shlex
import subprocess

from tests.servers import ROOT


def test_the_cpu_install_keeps_the_pinned_versions_and_asks_for_no_cuda_library():
    make = ["make", "--dry-run", "--always-make", "install", "TORCH_BACKEND=cpu"]
    steps = subprocess.check_output(make, cwd=ROOT, text=True).splitlines()
    [install] = [shlex.split(step) for step in steps if step.endswith(" -e .")]
    assert install[install.index("--torch-backend") + 1] == "cpu"
    # As requirements, the pins would bring CUDA's libraries whichever torch was chosen.
    assert install[install.index("requirements/dev.txt") - 1] == "-c"
