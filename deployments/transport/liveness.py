"""Notices a replica that is frozen or cut off, and so closes no connection.

Each ingress replica pings every replica that it can call. A ping is answered by the replica's event
loop, which a long prefill does not hold up, and does not pass through Serve's controller.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from ray.exceptions import ActorDiedError, RayError
from ray.serve.request_router import ReplicaID, RunningReplica

from beamsplit.runtime.loops import start_loop
from deployments.internals.leftovers import end_leftover_process

logger = logging.getLogger(__name__)

PING_GAP_S = 2
# Silence is counted in ticks, so that a stall of the ingress itself counts as only one.
TICK_S = 1
SILENT_TICKS = 9


class Watch:
    """Pings one replica until it dies. That includes its drain, when it still has streams."""

    last_loss_at = -math.inf
    """When any replica last died or fell silent."""

    def __init__(self, replica: RunningReplica, on_death: Callable[[ReplicaID], object]) -> None:
        self.is_silent = False
        self._replica, self._on_death = replica, on_death
        start_loop(self._ping_until_dead)

    async def _ping_until_dead(self) -> None:
        replica_id = self._replica.replica_id
        try:
            while await self._answers():
                if self.is_silent:
                    logger.warning("%s answers again.", replica_id)
                self.is_silent = False
                await asyncio.sleep(PING_GAP_S)
        except asyncio.CancelledError:
            _watches.pop(replica_id.unique_id, None)
            raise
        _watches.pop(replica_id.unique_id, None)
        if self.is_silent:
            start_loop(self._end_frozen_process)
        self._mark_lost()
        self._on_death(replica_id)

    def _mark_lost(self) -> None:
        self.is_silent, Watch.last_loss_at = True, time.monotonic()

    async def _end_frozen_process(self) -> None:
        if await end_leftover_process(self._replica):
            logger.warning("%s was dead to Ray but still there.", self._replica.replica_id)

    async def _answers(self) -> bool:
        ping, ticks = asyncio.create_task(self._ping()), 0
        while not (await asyncio.wait([ping], timeout=TICK_S))[0]:
            if (ticks := ticks + 1) == SILENT_TICKS:
                self._mark_lost()
                logger.warning("%s is silent, so its work is moving.", self._replica.replica_id)
        return ping.result()

    async def _ping(self) -> bool:
        while True:
            try:
                await self._replica.get_queue_len(deadline_s=SILENT_TICKS * TICK_S)
                return True
            except ActorDiedError:
                return False
            except RayError:
                await asyncio.sleep(TICK_S)


# Serve makes the routers, so they and the rest of the ingress meet here.
_watches: dict[str, Watch] = {}


def start_watching(replica: RunningReplica, on_death: Callable[[ReplicaID], object]) -> None:
    if (key := replica.replica_id.unique_id) not in _watches:
        _watches[key] = Watch(replica, on_death)


def get_watch(replica_id: str) -> Watch | None:
    return _watches.get(replica_id)


def is_silent(replica_id: str) -> bool:
    return (watch := get_watch(replica_id)) is not None and watch.is_silent


def is_lost(replica_id: str) -> bool:
    """Whether the replica has died or is silent."""
    return (watch := get_watch(replica_id)) is None or watch.is_silent


class NotTaken(ConnectionError):
    """The replica failed before it said that it had taken the call. It may have been dead."""


@dataclass(eq=False)
class Destination:
    """Where a Serve call went. The router fills it in, since Serve does not tell the caller."""

    watch: Watch | None = None
    replica: str = ""
    is_broken: bool = False
    """Whether the call failed on its way to that replica, or there."""

    @property
    def is_silent(self) -> bool:
        return self.watch is not None and self.watch.is_silent


current_destination: ContextVar[Destination | None] = ContextVar("destination", default=None)


def record_destination(replica: RunningReplica | None) -> None:
    """Tells the current call which replica the router chose, or None while it waits.

    Serve sends a call again if its replica dies before saying that it took it. That could let one
    request crash every replica, so such a call fails instead, and becomes a suspect."""
    if destination := current_destination.get():
        if destination.is_broken:
            raise NotTaken
        destination.replica = replica.replica_id.unique_id if replica else ""
        destination.watch = get_watch(destination.replica)


def record_failure(replica_id: ReplicaID) -> None:
    """Tells the current call that a replica has failed, in case it is the one that has the call."""
    if (destination := current_destination.get()) and destination.replica == replica_id.unique_id:
        destination.is_broken = True
