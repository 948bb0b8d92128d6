"""The one path from a request to a reply. `Gateway.answer` tells the whole story."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar

from beamsplit.conversation import Conversation
from beamsplit.errors import Unsuitable
from beamsplit.generation import Media, MediaPart
from beamsplit.metrics import Metrics
from beamsplit.offload import INLINE_S, offload
from beamsplit.pipeline import sampling
from beamsplit.pipeline.backend import Backend, ModelState, QueueOf
from beamsplit.pipeline.catalogue import Catalogue
from beamsplit.pipeline.failover import Failover
from beamsplit.pipeline.inputs import (
    Input,
    affinity_of,
    generation_for,
    room_for_reply,
    with_media_ids,
)
from beamsplit.pipeline.limits import limited
from beamsplit.pipeline.models import Model, ServedModel
from beamsplit.pipeline.preparation.builder import PromptBuilder
from beamsplit.pipeline.preparation.length import TOKENISE_CHARACTER_S, LengthLimit, Overflow
from beamsplit.pipeline.preparation.media import MediaTier, model_for
from beamsplit.pipeline.preparation.prompt_fields import adjusted, changes_tokens
from beamsplit.pipeline.preparation.room import room_for_media
from beamsplit.pipeline.queueing.places import Places
from beamsplit.pipeline.queueing.tickets import Ticket
from beamsplit.pipeline.reply import Reply
from beamsplit.pipeline.request import Exchange, RawPrompt, Request
from beamsplit.pipeline.routes.routing import Router, candidates, first_able
from beamsplit.pipeline.routes.token_ids import check_read_alike, token_ids_in
from beamsplit.pipeline.usage import measured
from beamsplit.settings import Settings
from beamsplit.store.memory import MemoryBackend
from beamsplit.store.responses import ResponseStore
from beamsplit.store.shared import Shared, SharedObjects, proxy
from beamsplit.teams.directory import Directory

# Raw prompts that share this many first tokens go to one replica, for its prefix cache.
RAW_OPENING_TOKENS = 256
FOLLOW_CONTEXTS_S = 3

T = TypeVar("T")


class Gateway:
    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        metrics: Metrics,
        serve_mode: str | None = None,
        shared: Shared | None = None,
        queue_of: QueueOf | None = None,
    ) -> None:
        self.settings = settings
        self.catalogue = Catalogue(settings)
        self.backend = backend
        self.metrics = metrics
        self.serve_mode = serve_mode
        self.shared = shared or SharedObjects()
        self.store = ResponseStore(settings.store, proxy(self.shared, MemoryBackend))
        self.teams = Directory(settings.ingress.teams_file, self.shared)
        self.places = Places(
            settings,
            self.catalogue,
            self.teams,
            self.shared,
            metrics,
            queue_of or (lambda model: None),
            self._state_of,
        )
        self._router = Router(self.states, self.places.full_among, metrics)
        self._builder = PromptBuilder(settings.ingress.grammar)

    async def warm(self) -> None:
        """Read the teams file and the models' small files, before the first request."""
        await asyncio.gather(self.teams.load(), self.catalogue.warm())

    async def answer(self, request: Request, exchange: Exchange) -> tuple[Model, Reply]:
        """Every check is made here. The model is asked only when the reply is first read.

        A route is the exception: its model is known only once that has begun to reply."""
        is_routed = self.is_route(request.model, exchange)
        conversation = request.prompt if isinstance(request.prompt, Conversation) else None
        if is_routed:
            catalogue = self.catalogue_for(exchange)
            await check_read_alike(catalogue, request.model, token_ids_in(request))

        async def attempt(name: str, held: ExitStack) -> tuple[Model, Reply]:
            model, reply = await self._answer(name, request, exchange, held)
            if is_routed:
                await reply.begin()
            return model, reply

        return await self.send(request.model, attempt, exchange, conversation)

    async def _answer(
        self, name: str, request: Request, exchange: Exchange, held: ExitStack
    ) -> tuple[Model, Reply]:
        if isinstance(prompt := request.prompt, Conversation):
            model = await self.pick(name, prompt.media_parts, exchange)
            ticket = await self.places.take(model.deployment, request.n, exchange, held)
            inputs = [await self.prepare(model, prompt, request, must_fit=True)]
        else:
            model = await self.pick(name, [], exchange)
            count = request.n * len(prompt)
            ticket = await self.places.take(model.deployment, count, exchange, held)
            inputs = [await self.read_raw(model, raw, request, must_fit=True) for raw in prompt]
        reply = self.generate(model, inputs, request, exchange, ticket)
        if ticket:
            await ticket.reserve()
        return model, reply

    async def preview(
        self, conversation: Conversation, request: Request, exchange: Exchange
    ) -> tuple[Model, Input]:
        """What the model would read. Only the media tier is asked, and only if there is media."""
        if parts := conversation.media_parts:
            likely = await self.pick(request.model, parts, exchange, conversation)
            await self.places.count_as_open(likely.deployment, exchange)

        async def attempt(name: str) -> tuple[Model, Input]:
            model = await self.pick(name, parts, exchange)
            return model, await self.prepare(model, conversation, request)

        names = self.catalogue_for(exchange).names
        return await first_able(candidates(request.model, names, exchange, conversation), attempt)

    def catalogue_for(self, exchange: Exchange) -> Catalogue:
        """With only the models that the caller may see."""
        if not exchange.team:
            return self.catalogue
        return self.catalogue.limited_to(self.teams.get(exchange.team).models)

    def is_route(self, requested: str, exchange: Exchange) -> bool:
        return self.catalogue_for(exchange).names.route_of(requested) is not None

    async def send(
        self,
        requested: str,
        attempt: Callable[[str, ExitStack], Awaitable[T]],
        exchange: Exchange,
        conversation: Conversation | None = None,
    ) -> T:
        """Makes the attempt on the model or, for a route, on its models in turn."""
        names = self.catalogue_for(exchange).names
        if route := names.route_of(requested):
            models = candidates(requested, names, exchange, conversation)
            return await self._router.send(route, models, attempt, exchange)
        return await attempt(requested, exchange.held)

    async def pick(
        self,
        requested: str,
        parts: list[MediaPart],
        exchange: Exchange,
        conversation: Conversation | None = None,
    ) -> Model:
        """Of a route, it is the first that can take the parts, whether or not that is up."""
        catalogue = self.catalogue_for(exchange)
        exchange.model = "" if requested == "auto" else catalogue.name_of(requested)
        names = candidates(requested, catalogue.names, exchange, conversation)
        model = await first_able(names, lambda name: model_for(catalogue, name, parts))
        exchange.model = model.name
        return model

    async def prepare(
        self, model: Model, conversation: Conversation, request: Request, must_fit: bool = False
    ) -> Input:
        """Read the files, render the prompt, then size its images to the room that it leaves.

        Without `must_fit`, a prompt that is longer than the context can still be counted."""
        limit = self._length_limit(model, request, must_fit)
        affinity = affinity_of(conversation)
        tier = self.media_tier(model)
        if conversation.media_parts:
            conversation = await tier.fit(conversation, request, self.settings.media.documents)
        prompt = await self._builder.chat(model, conversation, limit)
        sampling.check_request(request, model, prompt)
        expected_s = INLINE_S if changes_tokens(request) else 0
        prompt = await offload(expected_s, adjusted, prompt, request, model, limit.context)
        media: tuple[Media, ...] = ()
        if prompt.media_parts:
            if must_fit and len(prompt.token_ids) >= limit.context:
                room_for_reply(model, limit.context, Input(prompt), request)  # It refuses.
            room = room_for_media(limit.context, prompt, request.token_limit()[1])
            media = tuple(await tier.prepare(prompt.media_parts, room))
        return Input(
            prompt, media, affinity, await with_media_ids(model, prompt, media), edits=tier.edits
        )

    async def read_raw(
        self, model: Model, raw: RawPrompt, request: Request, must_fit: bool = False
    ) -> Input:
        """`prepare_raw` off the event loop, after a check of the length, and with its format."""
        expected_s = INLINE_S + TOKENISE_CHARACTER_S * len(raw)
        limit = self._length_limit(model, request, must_fit)
        if isinstance(raw, str):
            limit.check_characters(len(raw))
            if limit.looks_too_long(raw):
                await offload(INLINE_S, limit.check_text, raw, model.prompter.count)
        item = await offload(expected_s, self.prepare_raw, model, raw, request)
        if output := request.raw_output:
            prompt = await self._builder.with_format(model, item.prompt, output, limit)
            return replace(item, prompt=prompt)
        return item

    def prepare_raw(self, model: Model, raw: RawPrompt, request: Request) -> Input:
        """Take text or token ids as they are, with no template. This blocks."""
        if not isinstance(raw, str) and not model.engine.takes_token_ids:
            raise Unsuitable(f"Model {model.name!r} takes a prompt only as text.", "prompt")
        prompt = model.prompter.raw(raw, request.add_special_tokens is not False)
        sampling.check_token_ids(prompt.token_ids, model, "prompt")
        sampling.check_request(request, model, prompt)
        prompt = adjusted(prompt, request, model, self.catalogue.max_model_len(model))
        return Input(prompt, affinity=str(hash(prompt.token_ids[:RAW_OPENING_TOKENS])))

    def generate(
        self,
        model: Model,
        inputs: Sequence[Input],
        request: Request,
        exchange: Exchange,
        ticket: Ticket | None = None,
    ) -> Reply:
        """Check that each input fits, and set up `request.n` choices for it."""
        choices, prompt_tokens = [], sum(item.tokens for item in inputs)
        sampling.check_prompt_logprobs(request, prompt_tokens)
        exchange.prompt_tokens = prompt_tokens
        context, count = self.catalogue.max_model_len(model), request.n * len(inputs)
        rooms = [room_for_reply(model, context, item, request) for item in inputs]
        allowed = ticket.room(prompt_tokens, count, request.token_limit()) if ticket else context
        most = 0
        for item, room in zip(inputs, rooms, strict=True):
            generation = generation_for(model, item, request, exchange, int(min(room, allowed)))
            most += request.n * generation.sampling.max_tokens
            ask = partial(
                self.backend.generate,
                model.deployment,
                stream=request.stream,
                affinity=item.affinity,
            )
            attempt = limited(ask, request, model.prompter)
            for index in range(request.n):
                failover = self.failover(model, model.engine.resumes)
                run = failover.stream if request.stream else failover.whole
                deltas = run(attempt, sampling.for_choice(generation, index))
                deltas = measured(deltas, item.tokens, exchange, self.metrics, ticket)
                choices.append((deltas, item.prompt.parser()))
        if ticket:
            ticket.expect(prompt_tokens, most, request)
        return Reply(choices, prompt_tokens, inputs)

    def media_tier(self, model: ServedModel) -> MediaTier:
        return MediaTier(model, self.backend, self.metrics, partial(self.failover, model))

    def failover(self, model: ServedModel, resumes: bool = True) -> Failover:
        count = partial(self.metrics.failovers.inc, 1, {"model": model.name})
        return Failover(self.settings.ingress.max_failovers, count, resumes)

    async def states(self) -> dict[str, ModelState]:
        """Each model's state at its replicas and at this ingress. It also learns their contexts."""
        return await self.catalogue.completed(await self.backend.states())

    async def states_for(self, exchange: Exchange) -> dict[str, ModelState]:
        """The states that the caller may see."""
        states = await self.states()
        if not exchange.team:
            return states
        names = self.catalogue_for(exchange).names
        return {
            name: names.state_as_seen(name, states[name])
            for name in (*names.models, *names.adapters)
        }

    async def follow_contexts(self) -> None:
        """Keep up with the engines that fit their context to their memory as they start."""
        while any(m.spec.fits_context and not m.max_model_len for m in self.settings.models):
            await self.states()
            await asyncio.sleep(FOLLOW_CONTEXTS_S)

    async def _state_of(self, model: str) -> ModelState:
        return (await self.backend.states())[model]

    def _length_limit(self, model: Model, request: Request, must_fit: bool) -> LengthLimit:
        context = self.catalogue.max_model_len(model)
        is_cut = request.truncate_prompt_tokens or request.input_ids
        overflow: Overflow = "cut" if is_cut else "refused" if must_fit else "counted"
        return LengthLimit(context, self.settings.ingress.max_prompt_characters, overflow)
