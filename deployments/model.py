"""The replica that holds one model's engine. Every family's deployment is one of these."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar, NoReturn

from beamsplit.errors import ApiError, ReplicaLost, reportable
from beamsplit.generation import Delta, Generation
from beamsplit.settings import ModelSettings, Settings
from beamsplit.streams import interleaved
from deployments.load_average import LoadAverage
from deployments.logs import log_through_serve
from deployments.options import MODEL_ROUTER, worker_options
from deployments.process import collect_garbage_seldom
from deployments.ray_internals import USES_GRPC
from deployments.startup import start_engine
from deployments.transport.coalescing import Coalescer
from deployments.transport.grpc_internals import keep_grpc_flowing
from deployments.transport.prefixes import RecentPrompts

logger = logging.getLogger(__name__)

QUEUED_PER_SLOT = 4
SHORTEST_QUEUE = 64
# In Serve's default mode a message is a Ray object on each of two hops, at several times the cost.
ACTOR_MESSAGES_PER_S = 300

ReplicaMessage = Delta | ApiError | None
"""What the ingress is sent: None once the request is taken, then deltas or an error."""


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
        options["ray_actor_options"]["num_gpus"] = model.gpus
        if accelerator := model.resources.accelerator_type:
            options["ray_actor_options"]["accelerator_type"] = accelerator
        return options | {"name": model.name, "health_check_period_s": 5}

    async def __init__(self, model: ModelSettings) -> None:  # type: ignore[misc]
        log_through_serve()
        keep_grpc_flowing()
        self._engine = await asyncio.to_thread(start_engine, model, self.capacity_for(model))
        self._coalescer = Coalescer() if USES_GRPC else Coalescer(per_s=ACTOR_MESSAGES_PER_S)
        self._load = LoadAverage(self._engine)
        self._prompts = RecentPrompts()
        collect_garbage_seldom()

    async def generate(
        self, generation: Generation, stream: bool
    ) -> AsyncGenerator[ReplicaMessage]:
        self._prompts.add(generation)
        yield None
        try:
            paced = self._coalescer.pace(self._engine.generate(generation), stream=stream)
            # In a task of its own, so that a token that is held back wakes none of Serve's layers.
            deltas = interleaved([paced])
            async with aclosing(deltas):
                async for delta in deltas:
                    yield delta
        except ReplicaLost as loss:
            _exit(loss)
        except Exception as error:
            # Yield it instead of raising it: Serve logs exceptions, which may quote user text.
            yield reportable(error, generation.request_id)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._load.take()

    async def record_routing_stats(self) -> dict[str, list[int]]:
        return self._prompts.routing_stats()

    async def check_health(self) -> None:
        try:
            await self._engine.check_health()
        except ReplicaLost as loss:
            _exit(loss)


def _exit(loss: ReplicaLost) -> NoReturn:
    """An unhealthy replica is sent requests for three more checks; a dead one is not."""
    logger.critical("%s This replica is exiting so that Serve replaces it.", loss)
    logging.shutdown()
    os._exit(1)
