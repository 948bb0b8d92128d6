"""A private Ray cluster on this machine, for as long as `beamsplit serve` runs."""

import json
import logging
import os
import signal
import site
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import serve
from ray.serve.config import HTTPOptions

from beamsplit.errors import ConfigError
from deployments.monitoring.placement import gpu_shortage
from deployments.monitoring.states import cause
from deployments.ray_internals import deploy_config
from deployments.sharing.policy import SHARING_POLICY
from graphs.config import Config
from graphs.plan import Tier, needs

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Only pixels on their way between replicas live there.
OBJECT_STORE_BYTES = 2 * 1024**3


@contextmanager
def cluster() -> Iterator[Path]:
    """Start Ray and yield its log folder. On the way out, end every process that it started."""
    with tempfile.TemporaryDirectory(prefix="beamsplit-") as home:
        try:
            with _home_without_metadata(home):
                context: Any = ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=min(OBJECT_STORE_BYTES, psutil.virtual_memory().total // 8),
                    logging_level=logging.ERROR,
                )
            for number in STOP_SIGNALS:
                signal.signal(number, signal.default_int_handler)
            yield Path(context["session_dir"]) / "logs" / "serve"
        finally:
            _stop()


def require_resources(tiers: list[Tier]) -> None:
    present = ray.cluster_resources()
    if shortage := gpu_shortage(needs(tiers, "gpus"), present.get("GPU", 0)):
        raise ConfigError(shortage)
    if (cpus := needs(tiers, "cpus")) > present["CPU"]:
        raise ConfigError(
            f"Not enough CPUs: the graph needs {cpus:g}, has {present['CPU']:g}. Lower "
            "resources.cpus (0 is allowed) for the ingress, media or the models."
        )


def deploy(config: Config, host: str, port: int, keys: list[str]) -> str:
    """Deploy as `serve run` does, wait until the models are ready, and return the URL."""
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    options = config.schema.http_options.model_dump(exclude_unset=True)
    serve.start(http_options=HTTPOptions(**options | {"host": host, "port": port}))
    application = config.application
    variables = {"HOME": str(Path.home()), **application.runtime_env.get("env_vars", {})}
    application.runtime_env = {**application.runtime_env, "env_vars": variables}
    if config.could_share_gpus and not application.autoscaling_policy:
        application.autoscaling_policy = {"policy_function": SHARING_POLICY}
    deploy_config(config.schema)
    while not _running(application.name):
        time.sleep(0.25)

    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"[{reachable}]:{port}" if ":" in reachable else f"{reachable}:{port}"
    scheme = "https" if options.get("ssl_certfile") else "http"
    url = f"{scheme}://{address}{application.route_prefix}".rstrip("/")
    # A team's key may be hashed, and would show only that team's models.
    if scheme == "http" and (keys or not config.settings.ingress.teams_file):
        _require_served(url, keys, {model.name for model in config.settings.models})
    return url


def wait() -> None:
    """Until interrupted, or until Ray itself has gone."""
    services = [p for p in psutil.Process().children() if p.name() in ("gcs_server", "raylet")]
    while all(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in services):
        time.sleep(1)
    raise ConfigError("Ray stopped unexpectedly; its logs have the cause")


def _running(name: str) -> bool:
    application = serve.status().applications[name]
    for deployment, overview in application.deployments.items():
        if overview.status == "DEPLOY_FAILED":
            raise ConfigError(f"{deployment!r} failed to start: {cause(overview.message)}")
    if application.status == "DEPLOY_FAILED":
        raise ConfigError(cause(application.message))
    return application.status == "RUNNING"


def _require_served(url: str, keys: list[str], names: set[str]) -> None:
    """The ingress knows of faults that Serve does not, such as a template that will not load."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", f"Bearer {key}") for key in keys[:1]]
    for attempts_left in reversed(range(60)):
        try:
            models = json.load(opener.open(f"{url}/status", timeout=30))["models"]
            break
        except OSError as error:
            if not attempts_left:
                raise ConfigError(f"the server does not answer at {url}: {error}") from None
            time.sleep(0.5)
    # Adapters are listed too, but one that does not fit leaves its base serving.
    for name, model in models.items():
        if name in names and model["state"] == "failed":
            raise ConfigError(model["detail"])


@contextmanager
def _home_without_metadata(home: str) -> Iterator[None]:
    """Ray asks cloud metadata addresses where it runs, unless its home holds this file."""
    (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    real_home = str(Path.home())
    os.environ |= {"PYTHONUSERBASE": site.getuserbase(), "HOME": home}
    try:
        yield
    finally:
        os.environ["HOME"] = real_home


def _stop() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Listed first: once Ray's services have gone, their children are no longer ours to find.
    started = psutil.Process().children(recursive=True)
    ray.shutdown()
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(started, timeout=5)
