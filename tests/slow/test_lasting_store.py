"""The store and the usage of a real `beamsplit serve`, with nothing set up, through `kill -9`."""

import json
import re
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from tests.cluster.clients import request, scripted
from tests.servers import BIN, Endpoint, eventually, free_port, started, write_config
from tests.tiny import tiny_checkpoint

GPUS = 0.5


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, 30)


def test_responses_and_usage_outlive_the_stores_actor_and_the_whole_server(tmp_path):
    # An instant reply's GPU-seconds would round to nothing.
    model = scripted("m", tiny_checkpoint("qwen2-vl"), delay_s=0.05)
    model |= {"resources": {"gpus": GPUS, "cpus": 0}}
    config, port = write_config(tmp_path, {"models": [model]}), free_port()
    server = Endpoint(f"http://127.0.0.1:{port}")
    variables = {"BEAMSPLIT_STORE_FOLDER": str(tmp_path), "RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}

    @contextmanager
    def serve():
        command = [BIN / "beamsplit", "serve", "--config", config, "--port", port]
        with started(command, **variables) as process:
            process.wait_until(lambda: "Ready at" in process.output)
            yield process

    def find(process, title):
        return [each for each in process.family() if re.search(title, " ".join(each.cmdline()))]

    def respond(**fields):
        body = {"model": "m", "input": "Hi.", "max_output_tokens": 16, "store": True}
        return server.send("/v1/responses", body | fields).json

    def read_usage():
        command = [BIN / "beamsplit", "usage", "--url", server.url, "--start", "2020-01-01"]
        report = json.loads(subprocess.check_output([*command, "--by=tier", "--format=json"]))
        return {row["tier"]: row for row in report["data"]} | {"all": report["total"]}

    with serve() as process:
        (replica,) = find(process, r"ServeReplica:beamsplit:m\b")[:1]
        first = respond()
        kill(find(process, "HeadDisk"))
        assert server.send(f"/v1/responses/{first['id']}").json == first
        began = time.time()
        chat = server.chat(**request("m")).json
        busy_s, held_s = time.time() - began, time.time() - replica.create_time()
        eventually(lambda: read_usage()["all"]["gpu_seconds"] > GPUS * held_s, 60, pause_s=2)
        before = read_usage()
        # The replica's process may have been started ahead of its need, or a little after.
        assert before["all"]["gpu_seconds"] < GPUS * (time.time() - replica.create_time() + 5)
        assert 0 < before["default"]["gpu_seconds"] < GPUS * (busy_s + 5)
        used = first["usage"]["output_tokens"] + chat["usage"]["completion_tokens"]
        assert (before["all"]["requests"], before["all"]["completion_tokens"]) == (2, used)
        second = respond(previous_response_id=first["id"])
        kill([process.popen, *process.family()])

    with serve() as process:
        assert server.send(f"/v1/responses/{second['id']}").json == second
        third = respond(previous_response_id=second["id"])
        assert len(server.send(f"/v1/responses/{third['id']}/input_items").json["data"]) == 5
        after = read_usage()["all"]
        assert after["requests"] >= 3 and after["gpu_seconds"] >= before["all"]["gpu_seconds"]
    assert (tmp_path / f"beamsplit-{port}" / "store.db").is_file()
