"""What a user's own pip makes of the `vllm` extra. It downloads several gigabytes of wheels."""

import json
import subprocess
import venv

from tests.servers import ROOT


def test_the_pip_of_a_fresh_environment_picks_the_vllm_that_is_tested(tmp_path):
    venv.create(tmp_path, with_pip=True)
    report = tmp_path / "report.json"
    install = [tmp_path / "bin" / "pip", "install", "--dry-run", "--report", report, ".[vllm]"]
    subprocess.run(install, cwd=ROOT, check=True)
    packages = (each["metadata"] for each in json.loads(report.read_text())["install"])
    (version,) = (package["version"] for package in packages if package["name"] == "vllm")
    assert f"vllm=={version}" in (ROOT / "requirements" / "simgpu.txt").read_text().split()
