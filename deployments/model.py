"""The replica that holds one model's engine. Every family's deployment is one of these."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar, NoReturn, cast

from beamsplit.engines.protocol import PoolingEngine
from beamsplit.errors import ApiError, ReplicaLost, reportable
from beamsplit.generation import Delta, Generation, PoolingInput, Vectors, merge_deltas
from beamsplit.settings import ModelSettings, Settings
from deployments.logs import log_through_serve
from deployments.monitoring.load_average import LoadAverage
from deployments.options import MODEL_ROUTER, worker_options
from deployments.process import collect_garbage_seldom
from deployments.startup import start_engine
from deployments.transport.channel import ReplyAddress
from deployments.transport.grpc_internals import keep_grpc_flowing
from deployments.transport.outbox import ChannelClosed, Outboxes
from deployments.transport.pixels import HeldPixels
from deployments.transport.prefixes import RecentPrompts
from deployments.updates.departure import Departure
from deployments.updates.versions import interface_of

logger = logging.getLogger(__name__)

QUEUED_PER_SLOT = 4
SHORTEST_QUEUE = 64
SURGE_PERCENT = 25
# Nobody reads a whole reply until it ends. This only shows the ingress that the replica lives.
WHOLE_REPLY_GAP_S = 10.0

ReplicaMessage = Delta | ApiError | None
"""What `generate` yields: None once the request is taken, then deltas or an error."""


class ModelReplica:
    capacity: ClassVar[int] = 32
    """Replies at once, unless `engine_args.max_num_seqs` or the engine says otherwise."""

    @classmethod
    def capacity_for(cls, model: ModelSettings) -> int:
        stated: int | None = model.engine_args.get("max_num_seqs")
        return stated or model.spec.capacity or cls.capacity

    @classmethod
    def options(cls, settings: Settings, model: ModelSettings) -> dict[str, Any]:
        capacity = cls.capacity_for(model)
        queue = max(SHORTEST_QUEUE, QUEUED_PER_SLOT * capacity)
        options = worker_options(settings, model.resources, capacity, queue)
        options["request_router_config"] |= MODEL_ROUTER
        # This is where the replicas and ingresses of an earlier config learn of the new one.
        options["request_router_config"]["request_router_kwargs"] = {
            "interface": interface_of(model)
        }
        # Ray cannot tell whether there is memory for a second copy of a model that has no GPU.
        options["max_surge_percent"] = SURGE_PERCENT if model.gpus else 0
        options["ray_actor_options"]["num_gpus"] = model.gpus
        if accelerator := model.resources.accelerator_type:
            options["ray_actor_options"]["accelerator_type"] = accelerator
        return options | {"name": model.name}

    async def __init__(self, model: ModelSettings) -> None:  # type: ignore[misc]
        log_through_serve()
        keep_grpc_flowing()
        self._engine = await asyncio.to_thread(start_engine, model, self.capacity_for(model))
        self._load = LoadAverage(self._engine)
        self._prompts = RecentPrompts()
        self._outboxes = Outboxes()
        self._pixels = HeldPixels(model.media.cache_bytes)
        self._interface = interface_of(model)
        self._departure = Departure(self._interface)
        collect_garbage_seldom()

    async def reply(
        self, generation: Generation, stream: bool, address: ReplyAddress
    ) -> AsyncGenerator[ApiError | None]:
        """Send a reply's deltas on the token channel, then yield its error, if it had one.

        It is a stream because Serve's router learns that a replica took a plain gRPC call only when
        the call ends. It would miscount the load, and never forget a call that was cancelled."""
        yield await self._send(generation, stream, address)

    async def _send(
        self, generation: Generation, stream: bool, address: ReplyAddress
    ) -> ApiError | None:
        outbox = self._outboxes.to(address)
        try:
            deltas = self._engine.generate(self._pixels.complete(generation))
            self._prompts.add(generation)
            outbox.put(address.reply, None)
            async with aclosing(deltas if stream else _in_bulk(deltas)) as pieces:
                async for delta in pieces:
                    outbox.put(address.reply, delta)
        except ChannelClosed:
            return ReplicaLost("The model's replica cannot reach the ingress.", code="replica_lost")
        except Exception as error:
            return _reportable(error, generation.request_id)
        return None

    async def generate(
        self, generation: Generation, stream: bool
    ) -> AsyncGenerator[ReplicaMessage]:
        """The same through a Serve stream, for a caller that has only a handle."""
        yield None
        try:
            async with aclosing(self._engine.generate(generation)) as deltas:
                async for delta in deltas:
                    yield delta
        except Exception as error:
            yield _reportable(error, generation.request_id)

    async def pool(
        self, inputs: list[PoolingInput], request_id: str
    ) -> AsyncGenerator[Vectors | ApiError]:
        """For a model that embeds or reranks. It is a stream for the reason that `reply` is."""
        try:
            yield await cast(PoolingEngine, self._engine).pool(inputs)
        except Exception as error:
            yield _reportable(error, request_id)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._load.take()

    async def record_routing_stats(self) -> dict[str, Any]:
        return {**self._prompts.routing_stats(), "is_leaving": self._departure.is_leaving}

    async def record_replica_metadata(self) -> dict[str, str]:
        return {"interface": self._interface}

    async def check_health(self) -> None:
        try:
            await self._engine.check_health()
        except ReplicaLost as loss:
            _exit(loss)


async def _in_bulk(deltas: AsyncGenerator[Delta]) -> AsyncGenerator[Delta]:
    held: list[Delta] = []
    due = time.monotonic() + WHOLE_REPLY_GAP_S
    async with aclosing(deltas):
        async for delta in deltas:
            held.append(delta)
            if delta.finish_reason or time.monotonic() > due:
                yield merge_deltas(held)
                held, due = [], time.monotonic() + WHOLE_REPLY_GAP_S


def _reportable(error: Exception, request_id: str) -> ApiError:
    """The error is returned, not raised: Serve logs exceptions, which may quote user text."""
    if isinstance(error, ReplicaLost):
        _exit(error)
    return reportable(error, request_id)


def _exit(loss: ReplicaLost) -> NoReturn:
    """An unhealthy replica is sent requests for three more checks; a dead one is not."""
    logger.critical("%s This replica is exiting so that Serve replaces it.", loss)
    logging.shutdown()
    os._exit(1)
