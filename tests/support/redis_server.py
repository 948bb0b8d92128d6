"""A real redis-server on loopback, with the arguments that the Helm chart gives it."""

import os
import tempfile
from contextlib import ExitStack, contextmanager
from unittest import mock

import redis

from tests.cluster.files import shipped
from tests.servers import free_port, started
from tests.support.programs import find_program

PASSWORD = "test-password"


class RedisServer:
    def __init__(self, folder):
        self._folder, self._port, self._running = folder, free_port(), ExitStack()
        self.url = f"redis://127.0.0.1:{self._port}"
        self.client = redis.Redis.from_url(self.url, password=PASSWORD)

    def start(self):
        arguments = ["--requirepass", PASSWORD, *shipped("kuberay/values.yaml")["redis"]["args"]]
        command = [
            find_program("redis-server", "redis"),
            *arguments,
            "--bind",
            "127.0.0.1",
            "--port",
            self._port,
        ]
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
