"""Takes a model replica from nothing to a loaded engine, and reports each phase to the ingress."""

import logging
import os
import time
from functools import partial
from pathlib import Path
from typing import Any

import ray
from huggingface_hub import constants
from ray import serve
from safetensors import SafetensorError

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import Engine, load_engine, require_installed
from beamsplit.errors import ConfigError
from beamsplit.hub import DiskFullError, HubOutage, LikelyMistake
from beamsplit.settings import ModelSettings
from deployments.cluster.records import (
    LastFailure,
    LastHandover,
    Records,
    ReplicaReport,
)
from deployments.cluster.revisions import pin_revisions
from deployments.cluster.versions import hash_interface
from deployments.replica.followers import Followers
from deployments.replica.process import keep_serve_log
from deployments.replica.retrying import forget_failed_starts, retry_if_start_fails

logger = logging.getLogger(__name__)

# A replica waits this long for the hub, from the first failure since a file last arrived.
HUB_PATIENCE_S = 900
HUB_RETRY_S = 5
CAUSE_LENGTH = 2000


class FailedStartError(RuntimeError):
    """A start failed for a cause that may pass."""


def start_engine(model: ModelSettings, capacity: int) -> Engine:
    """Downloads and loads the model, which blocks. `capacity` is the replica's number of slots."""
    context = serve.get_replica_context()
    reports, failure = (
        Records(context.app_name, ReplicaReport),
        LastFailure(context.app_name, model),
    )
    share = min(ray.get_runtime_context().get_assigned_resources().get("GPU", 0), 1)
    gpus = {str(gpu): share for gpu in ray.get_gpu_ids() if share}

    def report(**facts: Any) -> None:
        record = ReplicaReport(interface=hash_interface(model), gpus=gpus, **facts)
        reports.write(context.replica_id.unique_id, record)

    if not model.spec.picks_capacity:
        args = {"max_num_seqs": capacity} | model.engine_args
        model = model.model_copy(update={"engine_args": args})
    failure.write("")
    retry_if_start_fails()
    try:
        require_installed(model.engine)
        followers = Followers(model, download := partial(_download, model, failure))
        report = partial(report, follower_gpus=followers.gpus)
        report(phase="downloading")
        checkpoint = followers.lead(download(), partial(_exit_for_follower, model, failure))
        report(phase="loading")
        with keep_serve_log():
            engine = load_engine(checkpoint)
    except Exception as error:
        is_plain = isinstance(error, ConfigError | DiskFullError)
        cause = str(error) if is_plain else f"{type(error).__name__}: {error}"
        logger.error("Model %r failed to start: %s", model.name, cause, exc_info=not is_plain)
        failure.write(cause)
        # Only the text of the exception reaches the controller.
        raise _classify(error)(" ".join(cause.split())[:CAUSE_LENGTH]) from None
    length, failed = getattr(engine, "max_model_len", None), getattr(engine, "failed_adapters", {})
    for fault in failed.values():
        logger.error("%s", fault)
    report(max_model_len=length, failed_adapters=failed, ready_at=time.time())
    failure.write("")
    forget_failed_starts()
    Records(context.app_name, LastHandover).delete(model.name)
    return engine


def _exit_for_follower(model: ModelSettings, failure: LastFailure, cause: str) -> None:
    """Ends the replica, whose own ranks would wait for the lost ones for ever."""
    logger.critical("Model %r: %s This replica is exiting.", model.name, cause)
    failure.write(cause)
    os._exit(1)


def _classify(error: Exception) -> type[Exception]:
    if isinstance(error, ConfigError) and not isinstance(error, LikelyMistake):
        return ConfigError
    # Engines refuse a bad argument with the first two, and damaged weights with the third.
    is_suspect = isinstance(error, ValueError | TypeError | SafetensorError)
    return LikelyMistake if is_suspect else FailedStartError


def _download(model: ModelSettings, failure: LastFailure) -> Checkpoint:
    fetched, deadline = None, 0.0
    while True:
        try:
            checkpoint = Checkpoint(pin_revisions(model))
            checkpoint.download()
            return checkpoint
        except HubOutage as outage:
            if fetched != (fetched := _count_fetched_files(model)):
                deadline = time.monotonic() + HUB_PATIENCE_S
            if time.monotonic() > deadline:
                raise
            logger.warning("Model %r is waiting for the hub: %s", model.name, outage)
            failure.write(str(outage))
            time.sleep(HUB_RETRY_S)


def _count_fetched_files(model: ModelSettings) -> int:
    """Measures a download's progress in files, since the hub's client keeps only whole ones."""
    folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *model.source.split("/")]))
    return sum(path.is_file() for path in folder.glob("snapshots/**/*"))
