"""How a model's replica leaves: never before the last ingress that depends on it."""

import asyncio
import logging
import os
import time
from contextlib import suppress

from ray import serve

from deployments.monitoring.survey import Surveyor
from deployments.ray_internals import INGRESS_LINGERS_S, before_draining, drain_this_replica
from deployments.updates.handover import ingresses_that_need

logger = logging.getLogger(__name__)

POLL_S = 1
# For a request that has just arrived to be prepared, or for the routers to hear of a change.
MARGIN_S = 3


class Departure:
    def __init__(self, interface: str) -> None:
        context = serve.get_replica_context()
        self._model, self._replica = context.deployment, context.replica_id.unique_id
        self._interface = interface
        self._surveyor = Surveyor(context.app_name)
        self.is_leaving = False
        """Whether routers should stop using the replica, although Serve still lists it."""
        before_draining(self._outlast_old_ingresses)
        self._watching = asyncio.create_task(self._leave_when_dismissed())

    async def _outlast_old_ingresses(self) -> None:
        needed_until = None
        while not self.is_leaving:
            # There is no survey while Serve builds another config, or shuts down.
            with suppress(Exception):
                survey = await asyncio.to_thread(self._surveyor.read)
                if not (ingresses := ingresses_that_need(survey, self._model, self._interface)):
                    return
                if needed_until is None or not all(each.is_leaving for each in ingresses):
                    needed_until = time.monotonic() + INGRESS_LINGERS_S + MARGIN_S
            if needed_until is None or time.monotonic() > needed_until:
                return
            await asyncio.sleep(POLL_S)

    async def _leave_when_dismissed(self) -> None:
        """Serve has no way to stop one old replica early, so the replica drains and exits."""
        drain_s = None
        while drain_s is None:
            await asyncio.sleep(POLL_S)
            drain_s = await asyncio.to_thread(self._time_to_leave)
        logger.warning("There is no room for this replica's replacement, so it is making way.")
        await self._outlast_old_ingresses()
        self.is_leaving = True
        await asyncio.sleep(MARGIN_S)
        try:
            await asyncio.wait_for(drain_this_replica(), drain_s)
        finally:
            logging.shutdown()
            os._exit(0)

    def _time_to_leave(self) -> float | None:
        """How long it may drain, once it has been dismissed."""
        with suppress(Exception):  # The head node may be restarting.
            if (report := self._surveyor.reports.get(self._replica)) and report.is_dismissed:
                return self._surveyor.read()[self._model].drain_s
        return None
