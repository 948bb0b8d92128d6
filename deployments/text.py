"""The deployment for a model that generates text."""

import time
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from beamsplit.engines.protocol import CacheSize
from beamsplit.errors import ApiError, HandedOver, ReplicaLost
from beamsplit.generation import Delta, Generation, Sink, merge_deltas
from beamsplit.scheduling.prefixes import RecentPrompts
from beamsplit.scheduling.scheduler import ReplicaScheduler
from beamsplit.settings import ModelSettings
from deployments.internals.replicas import discount_calls
from deployments.replica.model import ModelReplica, report_or_exit
from deployments.replica.scheduling_metrics import SchedulingMetrics
from deployments.transport.channel import ReplyAddress
from deployments.transport.outbox import ChannelClosed, Outboxes
from deployments.transport.slots import choose_queue_length

# A reply that is not streamed is sent in pieces this far apart. They show the ingress that it is
# alive, and what to charge if its client gives up.
WHOLE_REPLY_GAP_S = 1.0


class TextModel(ModelReplica):
    # Chat turns are short, so a GPU's cache holds many.
    capacity = 128

    @classmethod
    def get_default_capacity(cls, model: ModelSettings) -> int:
        return model.spec.capacity or cls.capacity

    async def __init__(self, model: ModelSettings) -> None:  # type: ignore[misc]
        self._prompts = RecentPrompts()
        self._outboxes = Outboxes()
        await super().__init__(model)
        cache, slots = getattr(self._engine, "cache_size", CacheSize()), self._slots
        self._scheduler = scheduler = ReplicaScheduler(
            model, slots, cache, choose_queue_length(slots)
        )
        self._scheduling_metrics = SchedulingMetrics(scheduler, model.name)
        self._load.read_cache_demand = lambda: scheduler.cache_demand
        discount_calls(scheduler.count_slotless)

    async def reply(
        self, generation: Generation, stream: bool, address: ReplyAddress
    ) -> AsyncGenerator[ApiError | None]:
        """Sends a reply's deltas on the token channel, then yields its error, if it had one.

        It is a stream because Serve's router learns that a replica took a plain gRPC call only when
        the call ends. It would miscount the load, and never forget a call that was cancelled."""
        yield await self._send(generation, stream, address)

    async def record_routing_stats(self) -> dict[str, Any]:
        self._scheduling_metrics.export()
        vacancy = {"vacancy": tuple(self._scheduler.measure_vacancy())}
        return await super().record_routing_stats() | self._prompts.get_routing_stats() | vacancy

    def _complete(self, generation: Generation) -> Generation:
        """Adds what the ingress left out because this replica holds it."""
        return generation

    async def _send(
        self, generation: Generation, stream: bool, address: ReplyAddress
    ) -> ApiError | None:
        outbox = self._outboxes.open(address)
        try:
            generation = self._complete(generation)
            self._prompts.add(generation)
            send = partial(outbox.put, address.reply)
            send(None)
            sink = send if stream else _merge_in_bulk(send)
            with self._departure.replies.guard():
                await self._scheduler.write_reply(self._guard.write_reply, generation, sink)
        except HandedOver as handover:
            return handover
        except ChannelClosed:
            return ReplicaLost("The model's replica cannot reach the ingress.", code="replica_lost")
        except Exception as error:
            return report_or_exit(error, generation.request_id)
        return None


def _merge_in_bulk(sink: Sink) -> Sink:
    held: list[Delta] = []
    due = time.monotonic() + WHOLE_REPLY_GAP_S

    def take(delta: Delta) -> None:
        nonlocal held, due
        if delta.is_held is not None:
            sink(delta)
            return
        held.append(delta)
        if delta.finish_reason or time.monotonic() > due:
            sink(merge_deltas(held))
            held, due = [], time.monotonic() + WHOLE_REPLY_GAP_S

    return take
