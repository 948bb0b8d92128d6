"""How a model's replica leaves: never before the last ingress that depends on it, and having
handed over the replies that it had no time to finish."""

import asyncio
import logging
import os
import time
from contextlib import suppress

from ray import serve

from beamsplit.errors import HandedOver
from beamsplit.runtime.cutoff import Cutoff
from beamsplit.runtime.loops import start_loop
from deployments.cluster.handover import find_dependent_ingresses
from deployments.cluster.records import LastHandover, Records
from deployments.cluster.snapshot import NotBuilt, SnapshotReader
from deployments.internals.constants import INGRESS_LINGERS_S
from deployments.internals.replicas import (
    delay_draining,
    drain_this_replica,
    drain_until_idle_for,
    limit_this_replica,
)
from deployments.replica.notice import call_at_last_moment

logger = logging.getLogger(__name__)

POLL_S = 1
# For a request that has just arrived to be prepared, or for the routers to hear of a change.
MARGIN_S = 3
# Several times the longest that a router waits before it offers a queued call again.
IDLE_S = 0.5


class Departure:
    def __init__(self, interface: str) -> None:
        context = serve.get_replica_context()
        self._model, self._replica = context.deployment, context.replica_id.unique_id
        self._interface = interface
        self._reader = SnapshotReader(context.app_name)
        self._handovers = Records(context.app_name, LastHandover)
        self.is_leaving = False
        """Whether routers should stop using the replica, although Serve still lists it."""
        self.replies = Cutoff()
        """Each reply runs inside its guard, which raises `HandedOver` when time is up."""
        delay_draining(self._outlast_old_ingresses)
        drain_until_idle_for(IDLE_S)
        call_at_last_moment(self._hand_over)
        start_loop(self._leave_when_dismissed)

    def _hand_over(self) -> None:
        logger.info("This replica is out of time, so it hands over %d replies.", len(self.replies))
        self.is_leaving = True
        # A router that still lists this replica is refused, and waits for another.
        limit_this_replica(0)
        problem = "lost its replica, which was told to stop."
        self.replies.cut(HandedOver(problem, code="replica_lost").about(self._model))
        # If no other replica is left, this has the replies wait for the one that is coming.
        start_loop(
            asyncio.to_thread, self._handovers.write, self._model, LastHandover(since=time.time())
        )

    async def _outlast_old_ingresses(self) -> None:
        needed_until = None
        while not self.is_leaving:
            # There is no snapshot while Serve builds another config, or shuts down.
            with suppress(Exception):
                snapshot = await asyncio.to_thread(self._reader.read)
                if not (
                    ingresses := find_dependent_ingresses(snapshot, self._model, self._interface)
                ):
                    return
                if needed_until is None or not all(each.is_leaving for each in ingresses):
                    needed_until = time.monotonic() + INGRESS_LINGERS_S + MARGIN_S
            if needed_until is None or time.monotonic() > needed_until:
                return
            await asyncio.sleep(POLL_S)

    async def _leave_when_dismissed(self) -> None:
        """Drains and exits once dismissed, since Serve cannot stop one old replica early."""
        drain_s = None
        while drain_s is None:
            await asyncio.sleep(POLL_S)
            drain_s = await asyncio.to_thread(self._read_drain_time)
        logger.warning("This replica's replacement does not fit beside it, so it is making way.")
        await self._outlast_old_ingresses()
        self.is_leaving = True
        await asyncio.sleep(MARGIN_S)
        try:
            await asyncio.wait_for(drain_this_replica(), drain_s)
        finally:
            logging.shutdown()
            os._exit(0)

    def _read_drain_time(self) -> float | None:
        """Returns how long it may drain, or None until it has been dismissed."""
        with suppress(NotBuilt):
            if (report := self._reader.reports.get(self._replica)) and report.is_dismissed:
                return self._reader.read()[self._model].drain_s
        return None
