"""The last release's own code, for tests of what must survive an upgrade."""

import subprocess

from tests.servers import ROOT

RELEASE = "7f6a518"
FOLDERS = ("beamsplit", "deployments", "graphs", "tests")


def extract_release(folder):
    folder.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASE, *FOLDERS], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder
