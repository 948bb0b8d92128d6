"""Keeps a running replica's LoRA adapters in step with the config."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from ray import serve

from beamsplit.settings import AdapterSettings, ModelSettings
from deployments.cluster.records import Records, ReplicaReport
from deployments.cluster.revisions import pin_adapters

logger = logging.getLogger(__name__)

FIRST_RETRY_S, LAST_RETRY_S = 30, 1800


async def keep_adapters(
    engine: Any, model: ModelSettings, wanted: Sequence[AdapterSettings]
) -> None:
    """Loads the wanted adapters and drops the rest. It goes on trying those that fail."""
    pause_s = FIRST_RETRY_S
    while True:
        pinned = await asyncio.to_thread(pin_adapters, model, wanted)
        faults = await engine.adapters.keep(pinned)
        await asyncio.to_thread(_report, faults)
        if not faults:
            return
        for fault in faults.values():
            logger.error("%s", fault)
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, LAST_RETRY_S)


def _report(faults: dict[str, str]) -> None:
    context = serve.get_replica_context()
    reports, replica = Records(context.app_name, ReplicaReport), context.replica_id.unique_id
    if (report := reports.get(replica)) and report.failed_adapters != faults:
        reports.write(replica, report.model_copy(update={"failed_adapters": faults}))
