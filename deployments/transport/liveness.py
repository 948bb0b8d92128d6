"""Notices a replica that is frozen or cut off, and so closes no connection.

Each ingress replica pings every replica that it can call. A ping is answered by the replica's event
loop, which a long prefill does not hold up, and does not pass through Serve's controller.
"""

import asyncio
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from ray.exceptions import ActorDiedError, RayError
from ray.serve.request_router import ReplicaID, RunningReplica

from beamsplit.runtime.loops import start_loop

logger = logging.getLogger(__name__)

PING_GAP_S = 2
# Silence is counted in ticks, so that a stall of the ingress itself counts as only one.
TICK_S = 1
SILENT_TICKS = 9


class Watch:
    """Pings one replica until it dies. That includes its drain, when it still has streams."""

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
        self.is_silent = True
        self._on_death(replica_id)

    async def _answers(self) -> bool:
        ping, ticks = asyncio.create_task(self._ping()), 0
        while not (await asyncio.wait([ping], timeout=TICK_S))[0]:
            if (ticks := ticks + 1) == SILENT_TICKS:
                self.is_silent = True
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


@dataclass(eq=False)
class Destination:
    """Where a Serve call went. The router fills it in, since Serve does not tell the caller."""

    watch: Watch | None = None
    replica: str = ""

    @property
    def is_silent(self) -> bool:
        return self.watch is not None and self.watch.is_silent


current_destination: ContextVar[Destination | None] = ContextVar("destination", default=None)


def record_destination(replica: RunningReplica | None) -> None:
    """Tells the current call which replica the router chose, or None while it waits."""
    if destination := current_destination.get():
        destination.replica = replica.replica_id.unique_id if replica else ""
        destination.watch = get_watch(destination.replica)
