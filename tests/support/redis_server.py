"""A real redis-server on loopback, with the arguments that the KubeRay overlay gives it."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import redis
import yaml

from tests.servers import ROOT, free_port, started

PASSWORD = "test-password"
PREFIX = ROOT / ".venv-redis"


def _program():
    def find():
        return shutil.which("redis-server", path=f"{os.environ['PATH']}{os.pathsep}{PREFIX}/bin")

    if not find() and shutil.which("micromamba"):
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", PREFIX, "-c", "conda-forge", "redis-server"]
        )
    return find() or pytest.skip("needs redis-server, or a micromamba that can install it")


class RedisServer:
    def __init__(self, folder):
        self._folder, self._port, self._running = folder, free_port(), ExitStack()
        self.url = f"redis://127.0.0.1:{self._port}"
        self.client = redis.Redis.from_url(self.url, password=PASSWORD)

    def start(self):
        _, manifest = yaml.safe_load_all((ROOT / "kuberay/redis-store/redis.yaml").read_text())
        (container,) = manifest["spec"]["template"]["spec"]["containers"]
        arguments = [word.replace("$(PASSWORD)", PASSWORD) for word in container["args"]]
        command = [_program(), *arguments, "--bind", "127.0.0.1", "--port", self._port]
        self.process = self._running.enter_context(started(command, cwd=self._folder))
        self.process.wait_until(lambda: "Ready to accept" in self.process.output, 60)

    def stop(self):
        self._running.close()


@contextmanager
def redis_server():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, BEAMSPLIT_STORE_PASSWORD=PASSWORD),
    ):
        server = RedisServer(folder)
        try:
            server.start()
            yield server
        finally:
            server.stop()
