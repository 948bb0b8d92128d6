"""Starts servers as their users do, in processes of their own, with all traffic on loopback."""

import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
import yaml

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
KEY = "test-key"

VLLM_ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}

_ports = itertools.cycle(random.SystemRandom().sample(range(24000, 30000), 6000))


def quiet_environment(home, **extra):
    """Ray asks cloud metadata addresses where it runs, unless its home holds this file."""
    (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    return {
        "HF_HOME": str(cache / "huggingface"),
        "XDG_CACHE_HOME": str(cache),
        **os.environ,
        "HOME": str(home),
        "BEAMSPLIT_STORE_FOLDER": str(Path(home) / "store"),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        **extra,
    }


def free_port():
    """Below the range that the kernel hands out, so no connection takes it before it is used."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_ports))):
            return port


def eventually(condition, timeout_s=60, what="the condition", pause_s=0.1):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause_s)
    return result


def write_config(folder, args, **application):
    path = Path(folder) / "config.yaml"
    application = {"name": "beamsplit", "import_path": "graphs.app:build", **application}
    path.write_text(yaml.safe_dump({"applications": [{**application, "args": args}]}))
    return path


@dataclass
class Answer:
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        return self.json["error"]

    @property
    def events(self):
        data = [line[6:] for line in self.text.split("\n") if line.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]


class Endpoint:
    """A server seen from outside: the official client, and raw HTTP for what that hides."""

    def __init__(self, url, key=KEY):
        self.url, self.key = url, key
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=300)

    def open(self, path, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        usual = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        request = urllib.request.Request(self.url + path, data, usual | (headers or {}))
        try:
            return urllib.request.urlopen(request, timeout=300)
        except urllib.error.HTTPError as refusal:
            return refusal

    def send(self, path, body=None, headers=None):
        with self.open(path, body, headers) as response:
            return Answer(response.status, response.headers, response.read().decode())

    def chat(self, **body):
        return self.send("/v1/chat/completions", body)

    def states(self):
        """Each model's state, or nothing while the server does not answer."""
        with suppress(OSError):
            if (answer := self.send("/status")).status == 200:
                return answer.json["models"]
        return {}


class Process:
    def __init__(self, command, environment, log, cwd=None):
        self.log = Path(log)
        with self.log.open("wb") as output:
            self.popen = psutil.Popen(
                [str(word) for word in command],
                env=environment,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A shell's background jobs inherit an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition, timeout_s=600):
        def met():
            assert self.popen.poll() is None, "it exited"
            return condition()

        try:
            return eventually(met, timeout_s)
        except AssertionError as failure:
            raise AssertionError(f"{failure}; its output ends:\n{self.output[-6000:]}") from None

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return self.popen.children(recursive=True)
        return []

    def interrupt(self, timeout_s=30):
        """Ctrl-C, as a terminal sends it. Ends, and returns, any process that outlives it."""
        family = self.family()
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGINT)
        with suppress(psutil.TimeoutExpired):
            self.popen.wait(timeout_s)
        survivors = []
        for process in [self.popen, *family]:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    survivors.append(process.name())
                    process.kill()
        return survivors


@contextmanager
def started(command, cwd=None, **variables):
    with tempfile.TemporaryDirectory() as home:
        process = Process(command, quiet_environment(home, **variables), Path(home) / "log", cwd)
        try:
            yield process
        finally:
            process.interrupt()


@contextmanager
def beamsplit_serve(*flags, command=BIN / "beamsplit", cwd=None, **variables):
    port = free_port()
    with started([command, "serve", "--port", port, *flags], cwd, **variables) as process:
        process.wait_until(lambda: "Ready at" in process.output)
        endpoint = Endpoint(f"http://127.0.0.1:{port}")
        endpoint.process = process
        yield endpoint
