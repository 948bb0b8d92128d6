"""Takes a model replica from nothing to a loaded engine, and reports each phase to the ingress."""

import logging
import time
from typing import Any

import ray
from ray import serve

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import Engine, load_engine, require_installed
from beamsplit.errors import ConfigError
from beamsplit.hub import HubOutage
from beamsplit.settings import ModelSettings
from deployments.logs import serve_log_kept
from deployments.monitoring.reports import LastFailure, Records, Report
from deployments.updates.versions import interface_of

logger = logging.getLogger(__name__)

# Serve gives up on a deployment after three failed starts, so an outage is sat out here.
HUB_PATIENCE_S = 900
HUB_RETRY_S = 5


def start_engine(model: ModelSettings, capacity: int) -> Engine:
    """This blocks. `capacity` is how many replies Serve will give the replica at once."""
    context = serve.get_replica_context()
    reports, failure = Records(context.app_name, Report), LastFailure(context.app_name, model)
    share = min(ray.get_runtime_context().get_assigned_resources().get("GPU", 0), 1)
    gpus = {str(gpu): share for gpu in ray.get_gpu_ids() if share}

    def report(**facts: Any) -> None:
        record = Report(interface=interface_of(model), gpus=gpus, **facts)
        reports.write(context.replica_id.unique_id, record)

    model = model.model_copy(update={"engine_args": model.engine_args | {"max_num_seqs": capacity}})
    try:
        require_installed(model.engine)
        report(phase="downloading")
        checkpoint = _download(model, failure)
        report(phase="loading")
        with serve_log_kept():
            engine = load_engine(checkpoint)
    except Exception as error:
        cause = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
        logger.error("Model %r failed to start: %s", model.name, cause)
        failure.write(cause)
        raise
    length, failed = getattr(engine, "max_model_len", None), getattr(engine, "failed_adapters", {})
    for fault in failed.values():
        logger.error("%s", fault)
    report(max_model_len=length, failed_adapters=failed, ready_at=time.time())
    failure.write("")
    return engine


def _download(model: ModelSettings, failure: LastFailure) -> Checkpoint:
    deadline = time.monotonic() + HUB_PATIENCE_S
    while True:
        try:
            checkpoint = Checkpoint(model)
            checkpoint.download()
            return checkpoint
        except HubOutage as outage:
            if time.monotonic() > deadline:
                raise
            logger.warning("Model %r is waiting for the hub: %s", model.name, outage)
            failure.write(str(outage))
            time.sleep(HUB_RETRY_S)
