"""Runs serve_config.yaml under the real `serve run`, with small models in place of its own."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.cluster.nodes import haproxy_on_loopback
from tests.servers import BIN, KEY, ROOT, Endpoint, free_port, started
from tests.tiny import tiny_checkpoint


def small_config(text_source):
    """The config, and its models' blocks by name, to edit."""
    config = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    models = {model["name"]: model for model in config["applications"][0]["args"]["models"]}
    models["text"]["source"] = str(text_source)
    models["qwen2-vl"]["source"] = str(tiny_checkpoint("qwen2-vl"))
    models["llava"]["source"] = str(tiny_checkpoint("llava-next"))
    return config, models


@contextmanager
def serve_run(config, **variables):
    """Yields an `Endpoint`, which needs its key, once every model is ready."""
    config["http_options"] = {"host": "127.0.0.1", "port": (port := free_port())}
    # pytest's own temporary folders are too deep for Unix sockets.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "serve_config.yaml"
        path.write_text(yaml.safe_dump(config))
        variables |= haproxy_on_loopback(Path(folder), {}) | {"BEAMSPLIT_API_KEYS": KEY}
        for name in ("STATS", "METRICS"):
            variables[f"RAY_SERVE_HAPROXY_{name}_PORT"] = str(free_port())
        with started([BIN / "serve", "run", "--address", "local", path], **variables) as process:
            server = Endpoint(f"http://127.0.0.1:{port}")
            server.process, server.config, server.config_path = process, config, path

            def is_ready():
                states = {model["state"] for model in server.states().values()}
                assert "failed" not in states, server.states()
                return states == {"ready"}

            process.wait_until(is_ready, 800)
            yield server


def redeploy(server):
    """Applies the edits to `server.config`, with the real `serve deploy`."""
    server.config_path.write_text(yaml.safe_dump(server.config))
    dashboard = re.search(r"dashboard at .*?(127\.0\.0\.1:\d+)", server.process.output)[1]
    command = [BIN / "serve", "deploy", server.config_path, "--address", f"http://{dashboard}"]
    subprocess.run(command, env=server.process.popen.environ(), check=True)
