"""A private Ray cluster on this machine, for as long as `beamsplit serve` runs."""

import json
import logging
import os
import signal
import site
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import serve

from beamsplit.errors import ConfigError
from beamsplit.settings import Settings
from deployments.cluster.listening import NO_READY_LINE, format_url
from deployments.cluster.placement import explain_deficit
from deployments.cluster.snapshot import Deployment, NotBuilt, Snapshot, SnapshotReader
from deployments.cluster.states import explain_failure
from deployments.internals.constants import BOOTSTRAP_FILE
from deployments.internals.controller import deploy_config
from deployments.internals.messages import find_cause
from deployments.sharing.policy import SHARING_POLICY
from graphs.config import Config
from graphs.plan import Tier, sum_needs
from graphs.stopping import STOP_SIGNALS, is_ray_running

# Only pixels on their way between replicas live there.
OBJECT_STORE_BYTES = 2 * 1024**3


@contextmanager
def run_cluster() -> Iterator[Path]:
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
    for resource, column in (("GPU", "gpus"), ("CPU", "cpus")):
        if deficit := explain_deficit(resource, sum_needs(tiers, column), present.get(resource, 0)):
            raise ConfigError(deficit)


def deploy(
    config: Config, host: str, port: int, keys: list[str], warn: Callable[[str], None]
) -> str:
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
    _wait_until_running(application.name, config.settings, warn)

    url = format_url(options, application.route_prefix or "", "::1" if ":" in host else "127.0.0.1")
    # A team's key may be hashed, and would show only that team's models.
    if not options.ssl_certfile and (keys or not config.settings.ingress.teams_file):
        _require_served(url, keys, {model.name for model in config.settings.models}, warn)
    return url


def wait() -> None:
    """Waits until interrupted, or until Ray itself has gone."""
    while is_ray_running():
        time.sleep(1)
    raise ConfigError("Ray stopped unexpectedly; its logs have the cause")


def _wait_until_running(application: str, settings: Settings, warn: Callable[[str], None]) -> None:
    """Returns when some model can serve, and each other has started or keeps failing."""
    reader = SnapshotReader(application, settings.models)
    told: dict[str, int] = {}
    while True:
        time.sleep(0.25)
        try:
            snapshot = reader.read()
        except NotBuilt:
            if (overview := serve.status().applications[application]).status == "DEPLOY_FAILED":
                raise ConfigError(find_cause(overview.message)) from None
            continue
        if fault := _find_hopeless_fault(snapshot):
            raise ConfigError(fault)
        for model in snapshot.models:
            if model.failure and told.get(model.name) != model.failure.count:
                told[model.name] = model.failure.count
                warn(f"{_name_fault(snapshot, model)}; trying again in {model.next_try_s:.0f} s")
        if snapshot.status == "RUNNING":
            return


def _find_hopeless_fault(snapshot: Snapshot) -> str:
    """Says why nothing can be served until the operator acts, if that is so."""
    for tier in (snapshot["ingress"], snapshot["media"]):
        if tier.status == "DEPLOY_FAILED":
            return _name_fault(snapshot, tier)
    if all(
        m.failure.is_mistake if m.failure else m.status == "DEPLOY_FAILED" and not m.starting
        for m in snapshot.models
    ):
        return "\n".join(_name_fault(snapshot, model) for model in snapshot.models)
    return ""


def _name_fault(snapshot: Snapshot, deployment: Deployment) -> str:
    cause = explain_failure(snapshot, deployment) or find_cause(deployment.message)
    return f"{deployment.name!r} failed to start: {cause.rstrip('.')}"


def _require_served(
    url: str, keys: list[str], names: set[str], warn: Callable[[str], None]
) -> None:
    """Asks the ingress whether any model is served, and warns of those that are not.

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
    faults = {n: m["detail"] for n, m in models.items() if n in names and m["state"] == "failed"}
    if faults.keys() == names:
        raise ConfigError("\n".join(faults.values()))
    for name, fault in faults.items():
        warn(f"{name!r} is not being served: {fault}")


@contextmanager
def _make_home_without_metadata(home: str) -> Iterator[None]:
    """Gives Ray a home folder with the file that stops it from asking cloud metadata addresses."""
    (Path(home) / BOOTSTRAP_FILE).write_text("provider: {type: local}\n")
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
