"""The ingress's calls to the other deployments, with Serve's failures put in the API's terms."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import ray
from grpc.aio import AioRpcError
from ray.exceptions import ObjectLostError, RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from beamsplit.admission.states import ModelState
from beamsplit.errors import ApiError, Overloaded, ReplicaLost, Unavailable
from beamsplit.generation import (
    Document,
    Generation,
    Media,
    MediaPart,
    PoolingInput,
    Retry,
    Sink,
    Vectors,
)
from beamsplit.media.cache import SingleFlight
from beamsplit.media.routing import make_source_key
from beamsplit.metrics import Metrics
from beamsplit.pipeline.backend import OnTaken
from beamsplit.settings import Settings
from deployments.cluster.versions import strip_ingress_settings
from deployments.cluster.view import ClusterView
from deployments.internals.routers import call_replica, count_held_calls
from deployments.transport import matching
from deployments.transport.batching import Batcher, PoolResult
from deployments.transport.calls import OpenCalls
from deployments.transport.inbox import Inbox, Mailbox
from deployments.transport.liveness import Destination, NotTaken
from deployments.transport.pixels import PixelsNotHeld, is_reference
from deployments.transport.poison.quarantine import Quarantine
from deployments.transport.poison.verdicts import Verdicts

Handle = DeploymentHandle[Any]

LOST = (RayActorError, ObjectLostError, AioRpcError, ConnectionError)
NOT_SERVED = (*LOST, BackPressureError, DeploymentUnavailableError, TimeoutError)
# Serve's fast transport refuses messages over 4 MiB; larger ones go through the object store.
SMALL_MESSAGE = 500_000
SMALL_PIXELS = 3_000_000
# Characters of base64. A longer image would hold up the other calls on its link.
SMALL_IMAGE = 12_000_000
LAST_FRAME_S = 10
QUEUE_RETRY_S = 0.25
# At most this many flex calls wait in a model's queue, so they neither fill it nor delay others.
QUEUED_FLEX = 16


class RemoteBackend:
    def __init__(
        self,
        settings: Settings,
        media: Handle,
        models: dict[str, Handle],
        metrics: Metrics,
        cluster: ClusterView,
    ) -> None:
        self._wait_s = settings.ingress.replica_wait_s
        self._longest_s = settings.longest_stream_s
        self._media = media
        self._models = models
        self._queued_flex = {name: asyncio.Semaphore(QUEUED_FLEX) for name in models}
        self._metrics = metrics
        self._inbox = Inbox(ray.util.get_node_ip_address())
        self._outcomes: set[asyncio.Task[None]] = set()
        self._hold_pixels = {model.name for model in settings.models if model.media.cache_bytes}
        self._pixel_sources: WeakKeyDictionary[Media, Callable[[], Awaitable[Media]]] = (
            WeakKeyDictionary()
        )
        # Each call to the media tier carries these, so that it need not restart when they change.
        self._settings = {model.name: strip_ingress_settings(model) for model in settings.models}
        self._batchers = {
            name: Batcher(
                partial(self._pool, name),
                partial(matching.count_callable_replicas, name),
                partial(count_held_calls, handle),
            )
            for name, handle in models.items()
        }
        self._calls = OpenCalls(settings, cluster)
        self._quarantine = Quarantine(Verdicts(cluster.application))
        self._cluster = matching.cluster = cluster
        # This starts each handle's router, so replicas are watched before their first request.
        for handle in (media, *models.values()):
            handle.options()

    async def states(self) -> dict[str, ModelState]:
        return {name: self._cluster.get_state(name) for name in self._models}

    async def prepare(self, model: str, part: MediaPart, room: int, image_count: int) -> Media:
        settings = self._settings[model]
        ask = partial(self._ask_media, "prepare", part, settings, part, room, image_count)
        media: Media = await ask(model in self._hold_pixels)
        if is_reference(media):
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
            if is_reference(media):
                self._pixel_sources[media] = partial(with_pixels, index)
        return drawn

    async def _ask_media(self, method: str, about: MediaPart, *arguments: object) -> Any:
        # A clip's pixels, or a document's pages, may be hundreds of megabytes.
        is_bulky = about.kind != "image" or method != "prepare" or len(about.source) > SMALL_IMAGE
        ask = partial(call_replica, self._media, method, is_bulky=is_bulky, yields=False)
        async with self._wait_for_call("media"):
            result = await ask(*arguments, session_id=make_source_key(about))
        if isinstance(result, ApiError):
            raise result
        return result

    async def write_reply(
        self,
        model: str,
        generation: Generation,
        sink: Sink,
        *,
        stream: bool,
        affinity: str,
        on_taken: OnTaken,
    ) -> None:
        call = partial(self._call_when_queue_allows, model, stream=stream, affinity=affinity)
        screen = self._quarantine.screen(model, generation, generation.request_id, stream)
        async with screen as retry:
            generation = replace(generation, retry=retry) if retry else generation
            with self._calls.count(model):
                asked = time.monotonic()
                try:
                    mailbox = await call(generation)
                except PixelsNotHeld:
                    media = await asyncio.gather(*map(self._fetch_pixels, generation.media))
                    mailbox = await call(replace(generation, media=tuple(media)))
                destination, queue_s = mailbox.destination, time.monotonic() - asked
                if generation.tier != "flex":
                    self._metrics.queue.observe(queue_s, {"model": model})
                on_taken(destination.replica, queue_s)
                try:
                    await mailbox.forward(sink)
                except NOT_SERVED as error:
                    raise self._translate_error(error, model, destination, taken=True) from None
                finally:
                    self._inbox.close(mailbox)

    async def _call_when_queue_allows(
        self, model: str, generation: Generation, stream: bool, affinity: str
    ) -> Mailbox:
        """Makes the call. A resumed reply retries on a full queue: it is too late to send a 429."""
        deadline = time.monotonic() + self._wait_s
        while True:
            try:
                async with self._queued_flex[model] if generation.tier == "flex" else nullcontext():
                    return await self._call(model, generation, stream, affinity)
            except Overloaded:
                has_begun = generation.progress.token_ids or generation.held_s or generation.retry
                is_late = not has_begun or time.monotonic() > deadline
                if is_late and generation.tier != "flex":
                    raise
            await asyncio.sleep(QUEUE_RETRY_S)

    async def _call(
        self, model: str, generation: Generation, stream: bool, affinity: str
    ) -> Mailbox:
        """Returns once a replica has taken the reply. The call stays open until the reply ends."""
        handle, is_bulky = self._models[model], _is_bulky(generation)
        ask = partial(call_replica, handle, "reply", session_id=affinity, is_bulky=is_bulky)
        # These limits are for one reply that is stuck, in an engine that goes on with others.
        mailbox = await self._inbox.open(self._longest_s, max(self._wait_s, 60))
        try:
            async with self._wait_for_call(model) as mailbox.destination:
                send = partial(ask, generation, stream, mailbox.address)
                self._outcomes.add(call := asyncio.create_task(_report_outcome(send, mailbox)))
                call.add_done_callback(self._outcomes.discard)
                mailbox.cancel_call = call.cancel
                await mailbox.wait_until_taken()
        except BaseException:
            self._inbox.close(mailbox)
            raise
        return mailbox

    async def pool(
        self, model: str, inputs: Sequence[PoolingInput], request_id: str, on_taken: OnTaken
    ) -> Vectors:
        batch = [
            replace(item, image=await self._fetch_pixels(item.image)) if item.image else item
            for item in inputs
        ]
        async with self._quarantine.screen(model, batch, request_id) as retry:
            # A suspect is not batched, or it could not be told from its neighbours.
            pool = partial(self._pool, model, retry=retry) if retry else self._batchers[model].pool
            vectors, replica = await pool(batch, request_id)
        on_taken(replica, None)
        return vectors

    async def _pool(
        self, model: str, batch: Sequence[PoolingInput], request_id: str, retry: Retry | None = None
    ) -> PoolResult:
        is_bulky = any(item.image or item.tokens > SMALL_MESSAGE for item in batch)
        # A replica of an earlier release takes no third argument.
        arguments = (batch, request_id, retry) if retry else (batch, request_id)
        handle = self._models[model]
        with self._calls.count(model):
            async with self._wait_for_call(model) as destination:
                result = await call_replica(handle, "pool", *arguments, is_bulky=is_bulky)
        if isinstance(result, ApiError):
            raise result
        return PoolResult(result, destination.replica)

    @asynccontextmanager
    async def _wait_for_call(self, name: str) -> AsyncIterator[Destination]:
        """Limits the Serve call that is made inside it, and translates its failure."""
        try:
            async with self._calls.wait_for(name) as destination:
                yield destination
        except NOT_SERVED as error:
            raise self._translate_error(error, name, destination) from None

    async def _fetch_pixels(self, media: Media) -> Media:
        if not is_reference(media):
            return media
        again = await self._pixel_sources[media]()
        if (again.tokens, again.expansion) != (media.tokens, media.expansion):
            raise Unavailable("An image changed size at its URL while it was read; ask again.")
        return again

    def _translate_error(
        self, error: BaseException, name: str, destination: Destination, taken: bool = False
    ) -> ApiError:
        if taken or isinstance(error, LOST):
            loss = ReplicaLost("lost its replica.", code="replica_lost").about(name)
            loss.replica, loss.was_taken = destination.replica, not isinstance(error, NotTaken)
            return loss
        if isinstance(error, BackPressureError):
            full = Overloaded("is at capacity and its queue is full.", code="overloaded")
            return full.about(name)
        state = self._cluster.get_state(name)
        if isinstance(error, DeploymentUnavailableError):
            state = replace(state, state="failed")
        return state.explain_wait(name, self._wait_s)


async def _report_outcome(call: Callable[[], Awaitable[Any]], mailbox: Mailbox) -> None:
    try:
        error = await call()
    except Exception as raised:
        error = raised
    if isinstance(error, ReplicaLost):
        error.replica = mailbox.destination.replica
    if error:
        mailbox.fail(error)
    else:
        # The replica has sent everything. If that does not arrive, the connection has broken.
        mailbox.deadline = min(mailbox.deadline, time.monotonic() + LAST_FRAME_S)


def _is_bulky(generation: Generation) -> bool:
    grammar = generation.grammar.llguidance if generation.grammar else ""
    size = len(generation.token_ids) + len(generation.progress.token_ids)
    size += len(generation.prompt) + len(grammar)
    pixels = sum(item.pixels.nbytes for item in generation.media)
    return size / SMALL_MESSAGE + pixels / SMALL_PIXELS > 1
