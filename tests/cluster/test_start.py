"""`serve run` on a Ray that is already running, as the README has it."""

import json
import re
import secrets
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.cluster.clients import request, scripted
from tests.cluster.files import shipped
from tests.cluster.hosts import Hub, host
from tests.cluster.nodes import SMALL_AND_QUICK, haproxy_on_loopback
from tests.servers import BIN, KEY, Endpoint, eventually, free_port, started
from tests.tiny import tiny_checkpoint

CPUS = 3


class Head:
    def __init__(self, folder, hub, hub_url):
        self.folder, self.hub, self.port = folder, hub, free_port()
        self.endpoint = Endpoint(f"http://127.0.0.1:{self.port}")
        ports = ("FALLBACK_PROXY_HTTP", "HAPROXY_STATS", "HAPROXY_METRICS")
        self.variables = {
            **SMALL_AND_QUICK,
            **haproxy_on_loopback(folder, {}),
            **{f"RAY_SERVE_{name}_PORT": str(free_port()) for name in ports},
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": str(folder),
            "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
            "HF_HOME": str(folder / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_ENDPOINT": hub_url,
        }

    def config(self, *models, **ingress):
        """serve_config.yaml, which listens on every interface, with other models."""
        config = shipped("serve_config.yaml")
        config["http_options"]["port"] = self.port
        application = config["applications"][0]
        application["deployments"] = []
        application["args"]["models"] = list(models)
        application["args"]["ingress"] |= ingress
        return config

    @contextmanager
    def serve_run(self, config, **variables):
        (path := self.folder / "config.yaml").write_text(yaml.safe_dump(config))
        with started([BIN / "serve", "run", path], **self.variables, **variables) as process:
            yield process
            process.interrupt(120)


@pytest.fixture(scope="module")
def head():
    hub = Hub(tiny_checkpoint("text"))
    hub.up = True
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, host(hub) as url:
        head = Head(Path(folder), hub, url)
        flags = f"--port={free_port()} --num-cpus={CPUS} --node-ip-address=127.0.0.1"
        flags += " --include-dashboard=false --object-store-memory=200000000 --head --block"
        with started([BIN / "ray", "start", *flags.split()], **head.variables) as ray:
            ray.wait_until(lambda: "Ray runtime started" in ray.output)
            yield head


def ready_lines(process):
    assert "Exception importing" not in process.output
    return re.findall(r"Beamsplit is (?:ready|up) at .*", process.output)


def test_a_key_that_never_reached_the_cluster_leaves_it_closed_and_says_why(head):
    with head.serve_run(head.config(scripted("model")), BEAMSPLIT_API_KEYS=KEY) as run:
        (line,) = run.wait_until(lambda: ready_lines(run), 300)
        assert line.startswith(
            f"Beamsplit is ready at http://127.0.0.1:{head.port}/v1 with: model."
        )
        assert "admits nobody" in line
        for key in (KEY, "", "anything"):
            answer = Endpoint(head.endpoint.url, key or "-").chat(**request("model"))
            assert answer.status == 401
        for way in ("api_keys_file", "ray up", "Kubernetes", "allow_anonymous"):
            assert way in answer.error["message"]
        assert head.endpoint.send("/health").status == 200


def test_a_replica_that_starts_later_reads_the_same_commit(head):
    config = head.config(scripted("model", "any/model"), allow_anonymous=True)
    model = config["applications"][0]["args"]["models"][0]
    model["resources"] = {"cpus": 0}

    def commits_read():
        snapshots = head.folder / "cache/hub/models--any--model/snapshots"
        logs = head.folder.glob("ray/session_latest/logs/serve/replica_beamsplit_model_*")
        read = re.findall(r"reads any/model at commit (\w+)", "".join(f.read_text() for f in logs))
        assert {*read} <= {snapshot.name for snapshot in snapshots.iterdir()}
        return sorted(read)

    def deploy(starts):
        (path := head.folder / "next.yaml").write_text(yaml.safe_dump(config))
        with started([BIN / "serve", "run", "--non-blocking", path], **head.variables) as again:
            assert again.popen.wait(120) == 0, again.output
        eventually(lambda: len(ready_lines(run)) == starts, 300, "the update", pause_s=1)

    with head.serve_run(config) as run:
        run.wait_until(lambda: ready_lines(run), 300)
        stranger = Endpoint(head.endpoint.url, "none")
        assert stranger.send("/v1/models", headers={"Host": "llm.example"}).status == 200
        first = head.hub.commit
        changed = json.loads(head.hub.files["config.json"]) | {"max_position_embeddings": 99}
        head.hub.push({"config.json": json.dumps(changed).encode()})

        model["resources"] = {"cpus": 0, "memory_bytes": 1}
        deploy(2)
        assert commits_read() == [first, first]
        assert stranger.states()["model"]["max_model_len"] != 99

        model["version"] = "2"
        deploy(3)
        assert commits_read() == [first, first, head.hub.commit]
        eventually(lambda: stranger.states()["model"]["max_model_len"] == 99)


def test_tls_that_haproxy_would_ignore_stops_the_ingress(head):
    key, certificate = head.folder / "tls.key", head.folder / "tls.crt"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout"
    subprocess.run([*command.split(), key, "-out", certificate], check=True, capture_output=True)
    config = head.config(scripted("model"), allow_anonymous=True)
    config["http_options"] |= {"ssl_keyfile": str(key), "ssl_certfile": str(certificate)}
    with head.serve_run(config) as run:
        run.wait_until(lambda: "HAProxy ignores it, and would serve plain HTTP" in run.output, 300)
        assert not head.endpoint.states()


def test_where_cpus_are_short_the_ingress_starts_and_says_so(head):
    models = [scripted(name) | {"resources": {"cpus": 1}} for name in "abcd"]
    (keys := head.folder / "keys").write_text(KEY)
    with head.serve_run(head.config(*models, api_keys_file=str(keys))) as run:

        def shortages():
            states = head.endpoint.states().values()
            return [s["detail"] for s in states if s["phase"] == "waiting_for_resources"]

        assert (
            f"Not enough CPUs: the graph needs 6, has {CPUS}." in run.wait_until(shortages, 300)[0]
        )
        assert not ready_lines(run)
        # Serve would wait minutes for the pending replicas as it shuts down, so this test is last.
        run.interrupt(1)
