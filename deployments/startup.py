"""Takes a model replica from nothing to a loaded engine, and reports each phase to the ingress."""

import logging
import time

from ray import serve

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import Engine, load_engine, require_installed
from beamsplit.errors import ConfigError
from beamsplit.hub import HubOutage
from beamsplit.settings import ModelSettings
from deployments.logs import serve_log_kept
from deployments.monitoring.reports import Report, Reports

logger = logging.getLogger(__name__)

# Serve gives up on a deployment after three failed starts, so an outage is sat out here.
HUB_PATIENCE_S = 900
HUB_RETRY_S = 5


def start_engine(model: ModelSettings, capacity: int) -> Engine:
    """This blocks. `capacity` is how many replies Serve will give the replica at once."""
    context = serve.get_replica_context()
    reports, replica = Reports(context.app_name, model), context.replica_id.unique_id
    model = model.model_copy(update={"engine_args": model.engine_args | {"max_num_seqs": capacity}})
    try:
        require_installed(model.engine)
        reports.write(replica, Report(phase="downloading"))
        checkpoint = _download(model, reports)
        reports.write(replica, Report(phase="loading"))
        with serve_log_kept():
            engine = load_engine(checkpoint)
    except Exception as error:
        cause = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
        logger.error("Model %r failed to start: %s", model.name, cause)
        reports.write_failure(cause)
        raise
    length, failed = getattr(engine, "max_model_len", None), getattr(engine, "failed_adapters", {})
    for fault in failed.values():
        logger.error("%s", fault)
    reports.write(replica, Report(max_model_len=length, failed_adapters=failed))
    reports.write_failure("")
    return engine


def _download(model: ModelSettings, reports: Reports) -> Checkpoint:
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
            reports.write_failure(str(outage))
            time.sleep(HUB_RETRY_S)
