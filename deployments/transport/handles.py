"""The ingress's calls to the other deployments, with Serve's failures put in the API's terms."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from grpc.aio import AioRpcError
from ray.exceptions import ObjectLostError, RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from beamsplit.errors import ApiError, Overloaded, ReplicaLost, Unavailable
from beamsplit.generation import Delta, Generation, Media, MediaPart
from beamsplit.media.routing import source_key
from beamsplit.metrics import Metrics
from beamsplit.pipeline.backend import ModelState
from beamsplit.settings import Settings
from deployments.ray_internals import BY_REFERENCE
from deployments.status import ClusterStatus

Handle = DeploymentHandle[Any]

LOST = (RayActorError, ObjectLostError, AioRpcError)
NOT_SERVED = (*LOST, BackPressureError, DeploymentUnavailableError, TimeoutError)
# Serve's fast transport refuses messages over 4 MiB; larger ones go through the object store.
SMALL_MESSAGE = 500_000
SMALL_PIXELS = 3_000_000
# Serve's default, cloudpickle, builds a pickler for every message.
PICKLED: dict[str, Any] = {"request_serialization": "pickle", "response_serialization": "pickle"}


class RemoteBackend:
    def __init__(
        self, settings: Settings, media: Handle, models: dict[str, Handle], metrics: Metrics
    ) -> None:
        self._wait_s = settings.ingress.replica_wait_s
        self._longest_s = settings.longest_stream_s
        self._media = media
        self._models = models
        self._metrics = metrics
        self.status = ClusterStatus(settings)

    async def states(self) -> dict[str, ModelState]:
        states = await self.status.states()
        return {name: states[name] for name in self._models}

    async def prepare(self, model: str, part: MediaPart, room: int, image_count: int) -> Media:
        handle = self._media.options(
            method_name="prepare", session_id=source_key(part), **BY_REFERENCE
        )
        response: Any = handle.remote(model, part, room, image_count)
        try:
            async with self.status.waiting_for("media", self._wait_s):
                result: Media | ApiError = await response
        except NOT_SERVED as error:
            raise await self._fault(error, "media") from None
        except asyncio.CancelledError:
            response.cancel()
            raise
        if isinstance(result, ApiError):
            raise result
        return result

    async def generate(
        self, model: str, generation: Generation, *, stream: bool, affinity: str
    ) -> AsyncGenerator[Delta]:
        transport = BY_REFERENCE if _is_bulky(generation) else PICKLED
        handle = self._models[model].options(
            method_name="generate", stream=True, session_id=affinity, **transport
        )
        asked, taken, finished = time.monotonic(), False, False
        messages: Any = handle.remote(generation, stream)
        try:
            async with self.status.waiting_for(model, self._wait_s):
                await anext(messages)
            taken = True
            self._metrics.queue.observe(time.monotonic() - asked, {"model": model})
            # A node that vanishes closes no connection, so silence has to count as loss.
            patience_s = self._longest_s
            while not finished:
                async with asyncio.timeout(patience_s):
                    message: Delta | ApiError = await anext(messages)
                if isinstance(message, ApiError):
                    raise message
                finished, patience_s = message.finish_reason is not None, max(self._wait_s, 60)
                if finished and generation.media:
                    await _read_to_the_end(messages)
                yield message
        except (*NOT_SERVED, StopAsyncIteration) as error:
            raise await self._fault(error, model, taken) from None
        finally:
            if not finished:
                messages.cancel()

    async def _fault(self, error: BaseException, name: str, taken: bool = False) -> ApiError:
        who = "The media tier" if name == "media" else f"Model {name!r}"
        if taken or isinstance(error, LOST):
            return ReplicaLost(f"{who} lost its replica.", code="replica_lost")
        if isinstance(error, BackPressureError):
            return Overloaded(f"{who} is at capacity and its queue is full.", code="overloaded")
        state = (await self.status.states())[name]
        if isinstance(error, DeploymentUnavailableError) or state.state == "failed":
            return Unavailable(f"{who} failed to start: {state.detail}", code="model_failed")
        why = state.detail or f"It is {'busy' if state.replicas else state.phase or 'starting'}."
        if state.last_failure:
            why += f" Its last start failed: {state.last_failure}"
        return Unavailable(f"{who} had no free replica for {self._wait_s:g} s. {why}")


async def _read_to_the_end(messages: Any) -> None:
    """An unfinished gRPC call is a reference cycle, which keeps its pixels until a collection."""
    with suppress(*NOT_SERVED):
        async with asyncio.timeout(1):
            await anext(messages, None)


def _is_bulky(generation: Generation) -> bool:
    grammar = generation.grammar.llguidance if generation.grammar else ""
    size = len(generation.context_ids) + len(generation.prompt) + len(grammar)
    pixels = sum(item.pixels.nbytes for item in generation.media)
    return bool(generation.sampling.logprobs) or size / SMALL_MESSAGE + pixels / SMALL_PIXELS > 1
