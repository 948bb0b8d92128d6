"""The one path from a request to a reply: resolve, admit, prepare, run."""

import asyncio
from contextlib import AbstractContextManager
from functools import partial

from beamsplit.admission.queues import Admission
from beamsplit.admission.states import ModelState
from beamsplit.admission.teams.directory import Directory
from beamsplit.admission.usage import Caller, UsageRecord
from beamsplit.metrics import Metrics
from beamsplit.pipeline.backend import Backend, QueueOf
from beamsplit.pipeline.catalogue import Catalogue, Pin
from beamsplit.pipeline.defaults import apply_defaults
from beamsplit.pipeline.inputs import Input
from beamsplit.pipeline.lifetime import Lifetime, open_lifetime
from beamsplit.pipeline.models import Model, PoolingModel
from beamsplit.pipeline.preparation.preparer import Preparer
from beamsplit.pipeline.reply import Reply
from beamsplit.pipeline.request import Request
from beamsplit.pipeline.resolution.files import Uploads
from beamsplit.pipeline.resolution.resolver import Resolver
from beamsplit.pipeline.retrieval import vectors
from beamsplit.pipeline.retrieval.request import EmbedRequest, RerankRequest
from beamsplit.pipeline.runner import Runner
from beamsplit.runtime.memory import MemoryPool
from beamsplit.settings import Settings
from beamsplit.store.shared import Shared, SharedObjects
from beamsplit.store.store import Store, StoreIdentity
from beamsplit.telemetry.meter import Meter
from beamsplit.telemetry.observer import Observer
from beamsplit.telemetry.recorder import Recorder


class Gateway:
    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        metrics: Metrics,
        serve_mode: str | None = None,
        shared: Shared | None = None,
        queue_of: QueueOf = lambda model: None,
        pin_revisions: Pin | None = None,
        identity: StoreIdentity | None = None,
    ) -> None:
        self.settings, self.serve_mode, self._backend = settings, serve_mode, backend
        self.shared = shared = shared or SharedObjects()
        self.catalogue = Catalogue(settings, pin_revisions)
        self.store = Store(settings.store, shared, identity or StoreIdentity())
        self.memory = MemoryPool(settings.ingress.body_memory_bytes)
        """For the bodies of the requests in flight, and for what they read from the store."""
        self.uploads, self.metrics = Uploads(self.store, settings.ingress, self.memory), metrics
        self.teams = Directory(settings.ingress, shared, metrics)
        self.admission = Admission(settings, self.teams, shared, metrics, queue_of, self.states)
        self.resolver = Resolver(self.catalogue, self.teams, self.admission, self.states, metrics)
        self.preparer = Preparer(settings, self.catalogue, backend, metrics)
        self._runner = Runner(settings, self.catalogue, backend, metrics)
        recorder = Recorder(shared, self.states)
        self.meter = Meter(self.store.usage)
        self._observer = Observer(metrics, recorder, self.meter, bool(settings.ingress.teams_file))

    def open(
        self, caller: Caller, endpoint: str = "", is_counted: bool = True
    ) -> AbstractContextManager[Lifetime]:
        """Begins a request. Ask for its reply, and read all of it, inside this context."""
        return open_lifetime(UsageRecord(caller, endpoint, is_counted), self._observer)

    async def answer(self, request: Request, lifetime: Lifetime) -> Reply:
        """Makes every check, and gives a reply that asks the model when it is first read."""
        usage, request = lifetime.usage, await self.uploads.insert(request, lifetime)
        # Resolve: a model's name gives one candidate. A route, or `auto`, gives several.
        candidates = await self.resolver.resolve(request, lifetime)
        for name in candidates:
            # If an attempt fails, it gives back what it held, and the loop may go on.
            async with candidates.attempt(name) as held:
                model = await candidates.load(name, Model)
                settled = apply_defaults(request, model)
                # Admit: a full queue or a team's limit refuses it before any costly work.
                reservation = await self.admission.admit(
                    model.deployment,
                    settled.choices,
                    usage,
                    held,
                    request.tier,
                    model.engine.resumes,
                )
                # Prepare: read the files, render the prompt, and size the images.
                prepare = partial(self.preparer.prepare, model, settled, must_fit=True)
                inputs = await reservation.outwait(prepare)
                # Run: reserve the tokens, and set up one generation for each choice.
                reply = await self._runner.generate(model, inputs, settled, reservation, usage)
                held.callback(_record_cache_hit, reply, usage)
                if candidates.route:
                    # Only a first token shows that the route need not fall back.
                    held.callback(reply.close)
                    await reply.begin()
                return reply
        # No model took it. An old image that none can see may yet be replaced with a note.
        amended = await self.resolver.amend(request, candidates.fault, lifetime)
        return await self.answer(amended, lifetime)

    async def pool(
        self, request: EmbedRequest | RerankRequest, lifetime: Lifetime
    ) -> vectors.PoolingResult:
        """Embeds or reranks, by the same steps as `answer`."""
        usage, request = lifetime.usage, await self.uploads.insert(request, lifetime)
        candidates = await self.resolver.resolve(request, lifetime)
        for name in candidates:
            async with candidates.attempt(name) as held:
                model = await candidates.load(name, PoolingModel)
                reservation = await self.admission.admit(model.deployment, 1, usage, held)
                prepare = partial(vectors.prepare, model, request, self.preparer.media_tier(model))
                inputs = await reservation.outwait(prepare)
                raw = await self._runner.pool(model, inputs, reservation, usage)
                return vectors.finish(model, request, raw, usage.prompt_length)
        raise candidates.fault

    async def preview(self, request: Request, lifetime: Lifetime) -> tuple[Model, Input]:
        """Gives what the model would read, without waking it."""
        request = await self.uploads.insert(request, lifetime)
        candidates = await self.resolver.resolve(request, lifetime, needs_replica=False)
        for name in candidates:
            async with candidates.attempt(name) as held:
                model = await candidates.load(name, Model)
                if request.media_parts:
                    await self.admission.admit(model.deployment, 0, lifetime.usage, held)
                (prepared,) = await self.preparer.prepare(model, request, must_fit=False)
                return model, prepared
        amended = await self.resolver.amend(request, candidates.fault, lifetime)
        return await self.preview(amended, lifetime)

    async def warm(self) -> None:
        """Reads the keys and the models' small files, before the first request."""
        await asyncio.gather(self.teams.load(), self.catalogue.warm(self.catalogue.settings))
        await self.preparer.warm()

    async def states(self, wait_s: float = 0) -> dict[str, ModelState]:
        """Gives each model's state, from its replicas and from its files at this ingress.

        It waits up to `wait_s` for files that are still loading."""
        return await self.catalogue.add_file_states(await self._backend.states(), wait_s)

    async def states_for(self, caller: Caller) -> dict[str, ModelState]:
        return self.resolver.names_for(caller).screen_states(await self.states(wait_s=1))


def _record_cache_hit(reply: Reply, usage: UsageRecord) -> None:
    usage.cached_tokens = reply.cached_tokens
