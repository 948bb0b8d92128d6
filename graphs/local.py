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

from beamsplit.errors import ConfigError
from deployments.cluster.listening import NO_READY_LINE, format_url
from deployments.cluster.placement import explain_cpu_shortage, explain_gpu_shortage
from deployments.internals.controller import deploy_config
from deployments.internals.messages import find_cause
from deployments.sharing.policy import SHARING_POLICY
from graphs.config import Config
from graphs.plan import Tier, sum_needs

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Only pixels on their way between replicas live there.
OBJECT_STORE_BYTES = 2 * 1024**3


@contextmanager
def cluster() -> Iterator[Path]:
    """Starts Ray and yields its log folder. On exit, ends every process that it started."""
    with tempfile.TemporaryDirectory(prefix="beamsplit-") as home:
        try:
            with _make_home_without_metadata(home):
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
    if shortage := explain_gpu_shortage(sum_needs(tiers, "gpus"), present.get("GPU", 0)):
        raise ConfigError(shortage)
    if shortage := explain_cpu_shortage(sum_needs(tiers, "cpus"), present["CPU"]):
        raise ConfigError(shortage)


def deploy(config: Config, host: str, port: int, keys: list[str]) -> str:
    """Deploys as `serve run` does, waits until the models are ready, and returns the URL."""
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    options = config.http_options.model_copy(update={"host": host, "port": port})
    serve.start(http_options=options)
    application = config.application
    variables = {"HOME": str(Path.home()), NO_READY_LINE: "1"}
    variables |= application.runtime_env.get("env_vars", {})
    application.runtime_env = {**application.runtime_env, "env_vars": variables}
    if config.could_share_gpus and not application.autoscaling_policy:
        application.autoscaling_policy = {"policy_function": SHARING_POLICY}
    deploy_config(config.schema)
    while not _running(application.name):
        time.sleep(0.25)

    url = format_url(options, application.route_prefix or "", "::1" if ":" in host else "127.0.0.1")
    # A team's key may be hashed, and would show only that team's models.
    if not options.ssl_certfile and (keys or not config.settings.ingress.teams_file):
        _require_served(url, keys, {model.name for model in config.settings.models})
    return url


def wait() -> None:
    """Waits until interrupted, or until Ray itself has gone."""
    services = [p for p in psutil.Process().children() if p.name() in ("gcs_server", "raylet")]
    while all(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in services):
        time.sleep(1)
    raise ConfigError("Ray stopped unexpectedly; its logs have the cause")


def _running(name: str) -> bool:
    application = serve.status().applications[name]
    for deployment, overview in application.deployments.items():
        if overview.status == "DEPLOY_FAILED":
            raise ConfigError(f"{deployment!r} failed to start: {find_cause(overview.message)}")
    if application.status == "DEPLOY_FAILED":
        raise ConfigError(find_cause(application.message))
    return application.status == "RUNNING"


def _require_served(url: str, keys: list[str], names: set[str]) -> None:
    """Asks the ingress whether the models are served.

    The ingress knows of faults that Serve does not, such as a template that will not load."""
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
def _make_home_without_metadata(home: str) -> Iterator[None]:
    """Gives Ray a home folder with the file that stops it from asking cloud metadata addresses."""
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
