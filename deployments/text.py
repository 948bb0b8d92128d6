"""The deployment for a model that generates text."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from beamsplit.errors import ApiError, ReplicaLost
from beamsplit.generation import Delta, Generation, merge_deltas
from beamsplit.settings import ModelSettings
from deployments.replica.model import ModelReplica, report_or_exit
from deployments.transport.channel import ReplyAddress
from deployments.transport.outbox import ChannelClosed, Outboxes
from deployments.transport.prefixes import RecentPrompts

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

    async def reply(
        self, generation: Generation, stream: bool, address: ReplyAddress
    ) -> AsyncGenerator[ApiError | None]:
        """Sends a reply's deltas on the token channel, then yields its error, if it had one.

        It is a stream because Serve's router learns that a replica took a plain gRPC call only when
        the call ends. It would miscount the load, and never forget a call that was cancelled."""
        yield await self._send(generation, stream, address)

    async def record_routing_stats(self) -> dict[str, Any]:
        return await super().record_routing_stats() | self._prompts.get_routing_stats()

    def _generate(self, generation: Generation) -> AsyncGenerator[Delta]:
        return self._engine.generate(generation)

    async def _send(
        self, generation: Generation, stream: bool, address: ReplyAddress
    ) -> ApiError | None:
        outbox = self._outboxes.open(address)
        try:
            deltas = self._generate(generation)
            self._prompts.add(generation)
            outbox.put(address.reply, None)
            with self._departure.replies.guard():
                async with aclosing(deltas if stream else _merge_in_bulk(deltas)) as pieces:
                    async for delta in pieces:
                        outbox.put(address.reply, delta)
        except ChannelClosed:
            return ReplicaLost("The model's replica cannot reach the ingress.", code="replica_lost")
        except Exception as error:
            return report_or_exit(error, generation.request_id)
        return None


async def _merge_in_bulk(deltas: AsyncGenerator[Delta]) -> AsyncGenerator[Delta]:
    held: list[Delta] = []
    due = time.monotonic() + WHOLE_REPLY_GAP_S
    async with aclosing(deltas):
        async for delta in deltas:
            held.append(delta)
            if delta.finish_reason or time.monotonic() > due:
                yield merge_deltas(held)
                held, due = [], time.monotonic() + WHOLE_REPLY_GAP_S
