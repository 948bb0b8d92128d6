"""The ingress's calls to the other deployments, with Serve's failures put in the API's terms."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import ray
from grpc.aio import AioRpcError
from ray.exceptions import ObjectLostError, RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from beamsplit.errors import ApiError, Overloaded, ReplicaLost, Unavailable
from beamsplit.generation import (
    Delta,
    Document,
    Generation,
    Media,
    MediaPart,
    PoolingInput,
    Vectors,
)
from beamsplit.media.cache import SingleFlight
from beamsplit.media.routing import source_key
from beamsplit.metrics import Metrics
from beamsplit.pipeline.backend import ModelState
from beamsplit.settings import Settings
from beamsplit.telemetry.request_log import record_replica
from deployments.ray_internals import BY_REFERENCE, count_held_calls
from deployments.status import ClusterStatus
from deployments.transport import matching
from deployments.transport.batching import Batcher, Pooled
from deployments.transport.inbox import Inbox, Mailbox
from deployments.transport.liveness import Destination
from deployments.transport.pixels import PixelsNotHeld, is_named
from deployments.updates.versions import for_replica

Handle = DeploymentHandle[Any]

LOST = (RayActorError, ObjectLostError, AioRpcError, ConnectionError)
NOT_SERVED = (*LOST, BackPressureError, DeploymentUnavailableError, TimeoutError)
# Serve's fast transport refuses messages over 4 MiB; larger ones go through the object store.
SMALL_MESSAGE = 500_000
SMALL_PIXELS = 3_000_000
LAST_FRAME_S = 10
QUEUE_RETRY_S = 0.25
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
        self._inbox = Inbox(ray.util.get_node_ip_address())
        self._calls: set[asyncio.Task[None]] = set()
        self._hold_pixels = {model.name for model in settings.models if model.media.cache_bytes}
        self._pixel_sources: WeakKeyDictionary[Media, Callable[[], Awaitable[Media]]] = (
            WeakKeyDictionary()
        )
        # Each call to the media tier carries these, so that it need not restart when they change.
        self._settings = {model.name: for_replica(model) for model in settings.models}
        self._batchers = {
            name: Batcher(
                partial(self._pool, name),
                partial(matching.callable_replicas, name),
                partial(count_held_calls, handle),
            )
            for name, handle in models.items()
        }
        self.status = ClusterStatus(settings)
        matching.interfaces.update(self.status.interfaces)
        # This starts each handle's router, so replicas are watched before their first request.
        for handle in (media, *models.values()):
            handle.options()

    async def states(self) -> dict[str, ModelState]:
        states = await self.status.states()
        return {name: states[name] for name in self._models}

    async def prepare(self, model: str, part: MediaPart, room: int, image_count: int) -> Media:
        settings = self._settings[model]
        ask = partial(self._ask_media, "prepare", part, settings, part, room, image_count)
        media: Media = await ask(model in self._hold_pixels)
        if is_named(media):
            self._pixel_sources[media] = partial(ask, False)
        return media

    async def read(self, part: MediaPart) -> Document:
        document: Document = await self._ask_media("read", part, part)
        return document

    async def render(
        self, model: str, pages: Sequence[MediaPart], rooms: Sequence[int], image_count: int
    ) -> Sequence[Media]:
        # The pages share one string for their source, which is pickled once.
        settings = self._settings[model]
        ask = partial(self._ask_media, "render", pages[0], settings, pages, rooms, image_count)
        again: SingleFlight[list[Media]] = SingleFlight()

        async def with_pixels(index: int) -> Media:
            return (await again.join(None, partial(ask, False)))[index]

        drawn: list[Media] = await ask(model in self._hold_pixels)
        for index, media in enumerate(drawn):
            if is_named(media):
                self._pixel_sources[media] = partial(with_pixels, index)
        return drawn

    async def _ask_media(self, method: str, about: MediaPart, *arguments: object) -> Any:
        handle = self._media.options(
            method_name=method, session_id=source_key(about), **BY_REFERENCE
        )
        async with self._calling("media", handle, *arguments) as (call, _):
            result = await call
        if isinstance(result, ApiError):
            raise result
        return result

    async def generate(
        self, model: str, generation: Generation, *, stream: bool, affinity: str
    ) -> AsyncGenerator[Delta]:
        with self.status.calls.to(model):
            try:
                mailbox = await self._place(model, generation, stream, affinity)
            except PixelsNotHeld:
                media = await asyncio.gather(*map(self._with_pixels, generation.media))
                generation = replace(generation, media=tuple(media))
                mailbox = await self._place(model, generation, stream, affinity)
            try:
                while not mailbox.is_finished:
                    yield await mailbox.take()
            except NOT_SERVED as error:
                raise await self._fault(error, model, taken=True) from None
            finally:
                self._inbox.close(mailbox)

    async def _place(
        self, model: str, generation: Generation, stream: bool, affinity: str
    ) -> Mailbox:
        """A reply that has begun cannot be told to come back later, so it waits for the queue."""
        deadline = time.monotonic() + self._wait_s
        while True:
            try:
                return await self._call(model, generation, stream, affinity)
            except Overloaded:
                if not generation.progress.token_ids or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(QUEUE_RETRY_S)

    async def _call(
        self, model: str, generation: Generation, stream: bool, affinity: str
    ) -> Mailbox:
        """Returns once a replica has taken the reply. The call stays open until the reply ends."""
        transport = BY_REFERENCE if _is_bulky(generation) else PICKLED
        handle = self._models[model].options(
            method_name="reply", stream=True, session_id=affinity, **transport
        )
        # These limits are for an engine that hangs in a replica that still answers.
        mailbox = await self._inbox.open(self._longest_s, max(self._wait_s, 60))
        asked = time.monotonic()
        try:
            async with self.status.waiting_for(model, self._wait_s) as mailbox.destination:
                response = handle.remote(generation, stream, mailbox.address)
                mailbox.cancel_call = response.cancel
                self._calls.add(call := asyncio.create_task(_report_outcome(response, mailbox)))
                call.add_done_callback(self._calls.discard)
                await mailbox.taken()
        except BaseException as error:
            self._inbox.close(mailbox)
            if isinstance(error, NOT_SERVED):
                raise await self._fault(error, model) from None
            raise
        queue_s = time.monotonic() - asked
        self._metrics.queue.observe(queue_s, {"model": model})
        record_replica(mailbox.destination.replica, queue_s)
        return mailbox

    async def pool(self, model: str, inputs: Sequence[PoolingInput], request_id: str) -> Vectors:
        batch = [
            replace(item, image=await self._with_pixels(item.image)) if item.image else item
            for item in inputs
        ]
        vectors, replica = await self._batchers[model].pool(batch, request_id)
        record_replica(replica)
        return vectors

    async def _pool(self, model: str, batch: Sequence[PoolingInput], request_id: str) -> Pooled:
        is_bulky = any(item.image or item.tokens > SMALL_MESSAGE for item in batch)
        transport = BY_REFERENCE if is_bulky else PICKLED
        handle = self._models[model].options(method_name="pool", stream=True, **transport)
        with self.status.calls.to(model):
            async with self._calling(model, handle, batch, request_id) as (call, destination):
                results: list[Vectors | ApiError] = [result async for result in call]
        if isinstance(results[0], ApiError):
            raise results[0]
        return Pooled(results[0], destination.replica)

    @asynccontextmanager
    async def _calling(
        self, name: str, handle: Handle, *arguments: object
    ) -> AsyncIterator[tuple[Any, Destination]]:
        """A Serve call to await inside. It is cancelled if it fails or is given up."""
        response: Any = None
        try:
            async with self.status.waiting_for(name, self._wait_s) as destination:
                yield (response := handle.remote(*arguments)), destination
        except BaseException as error:
            if response is not None:
                response.cancel()
            if isinstance(error, NOT_SERVED):
                raise await self._fault(error, name) from None
            raise

    async def _with_pixels(self, media: Media) -> Media:
        if not is_named(media):
            return media
        again = await self._pixel_sources[media]()
        if (again.tokens, again.expansion) != (media.tokens, media.expansion):
            raise Unavailable("An image changed size at its URL while it was read; ask again.")
        return again

    async def _fault(self, error: BaseException, name: str, taken: bool = False) -> ApiError:
        who = "The media tier" if name == "media" else f"Model {name!r}"
        if taken or isinstance(error, LOST):
            return ReplicaLost(f"{who} lost its replica.", code="replica_lost")
        if isinstance(error, BackPressureError):
            return Overloaded(f"{who} is at capacity and its queue is full.", code="overloaded")
        state = (await self.status.states())[name]
        if name in self.status.stranded:
            return Unavailable(
                f"{who} was changed or removed as this request came; send it again.",
                code="model_changed",
            )
        if isinstance(error, DeploymentUnavailableError) or state.state == "failed":
            return Unavailable(f"{who} failed to start: {state.detail}", code="model_failed")
        return state.no_free_replica(who, self._wait_s)


async def _report_outcome(response: Any, mailbox: Mailbox) -> None:
    try:
        (error,) = [outcome async for outcome in response]
    except Exception as raised:
        error = raised
    if error:
        mailbox.fail(error)
    else:
        # The replica has sent everything. If that does not arrive, the connection has broken.
        mailbox.deadline = min(mailbox.deadline, time.monotonic() + LAST_FRAME_S)


def _is_bulky(generation: Generation) -> bool:
    grammar = generation.grammar.llguidance if generation.grammar else ""
    size = len(generation.context_ids) + len(generation.prompt) + len(grammar)
    pixels = sum(item.pixels.nbytes for item in generation.media)
    return size / SMALL_MESSAGE + pixels / SMALL_PIXELS > 1
