"""The one path from a request to a reply. `Gateway.answer` tells the whole story."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from beamsplit.conversation import Conversation
from beamsplit.errors import InvalidRequest, ReplicaLost, Unavailable
from beamsplit.generation import Generation, Media, MediaPart
from beamsplit.metrics import Metrics
from beamsplit.pipeline import sampling
from beamsplit.pipeline.backend import Backend, ModelState
from beamsplit.pipeline.catalogue import Catalogue, Model
from beamsplit.pipeline.failover import Failover
from beamsplit.pipeline.inputs import (
    Input,
    affinity_of,
    build_prompt,
    room_for_each_image,
    room_for_reply,
)
from beamsplit.pipeline.reply import Reply
from beamsplit.pipeline.request import Exchange, RawPrompt, Request
from beamsplit.pipeline.usage import measured
from beamsplit.placeholders import expanded_ids
from beamsplit.settings import Settings
from beamsplit.store.backend import StoreBackend
from beamsplit.store.responses import ResponseStore

# Raw prompts that share this many first tokens go to one replica, for its prefix cache.
RAW_OPENING_TOKENS = 256
FOLLOW_CONTEXTS_S = 3


class Gateway:
    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        metrics: Metrics,
        serve_mode: str | None = None,
        memory: StoreBackend | None = None,
    ) -> None:
        self.settings = settings
        self.catalogue = Catalogue(settings)
        self.backend = backend
        self.metrics = metrics
        self.serve_mode = serve_mode
        self.store = ResponseStore(settings.store, memory)

    async def answer(self, request: Request, exchange: Exchange) -> tuple[Model, Reply]:
        """Every check is made here. The model is asked only when the reply is first read."""
        if isinstance(prompt := request.prompt, Conversation):
            model = await self.pick(request.model, prompt.media_parts, exchange)
            inputs = [await self.prepare(model, prompt, request)]
        else:
            model = await self.pick(request.model, [], exchange)
            inputs = [await asyncio.to_thread(self.prepare_raw, model, p, request) for p in prompt]
        return model, self.generate(model, inputs, request, exchange)

    async def pick(self, requested: str, parts: list[MediaPart], exchange: Exchange) -> Model:
        exchange.model = "" if requested == "auto" else self.catalogue.name_of(requested)
        model = await self.catalogue.pick(requested, parts)
        exchange.model = model.name
        return model

    async def prepare(self, model: Model, conversation: Conversation, request: Request) -> Input:
        """Render the prompt, then have its images sized to the room that it leaves."""
        prompt = await build_prompt(model, conversation)
        sampling.check_request(request, model, prompt)
        media: tuple[Media, ...] = ()
        if prompt.media_parts:
            context = self.catalogue.max_model_len(model)
            room = room_for_each_image(context, prompt, request.token_limit()[1])
            media = await self._media(model, prompt.media_parts, room)
        expanded = expanded_ids(model.checkpoint, prompt.token_ids, media) if media else ()
        return Input(prompt, media, affinity_of(conversation), expanded)

    def prepare_raw(self, model: Model, raw: RawPrompt, request: Request) -> Input:
        """Take text or token ids as they are, with no template. This blocks."""
        if not isinstance(raw, str) and not model.engine.takes_token_ids:
            raise InvalidRequest(f"Model {model.name!r} takes a prompt only as text.", "prompt")
        prompt = model.prompter.raw(raw)
        sampling.check_token_ids(prompt.token_ids, model, "prompt")
        sampling.check_request(request, model, prompt)
        return Input(prompt, affinity=str(hash(prompt.token_ids[:RAW_OPENING_TOKENS])))

    def generate(
        self, model: Model, inputs: Sequence[Input], request: Request, exchange: Exchange
    ) -> Reply:
        """Check that each input fits, and set up `request.n` choices for it."""
        choices = []
        for item in inputs:
            room = room_for_reply(model, self.catalogue.max_model_len(model), item, request)
            generation = _generation(model, item, request, exchange, room)
            ask = partial(
                self.backend.generate, model.name, stream=request.stream, affinity=item.affinity
            )
            for index in range(request.n):
                failover = self._failover(model)
                run = failover.stream if request.stream else failover.whole
                deltas = run(ask, sampling.for_choice(generation, index))
                choices.append(
                    (measured(deltas, item.tokens, exchange, self.metrics), item.prompt.parser())
                )
        return Reply(choices, sum(item.tokens for item in inputs), inputs)

    async def states(self) -> dict[str, ModelState]:
        """Each model's state at its replicas and at this ingress. It also learns their contexts."""
        states = dict(await self.backend.states())
        for name, state in states.items():
            if state.max_model_len:
                self.catalogue.fitted_lengths[name] = state.max_model_len
            model = await self.catalogue.peek(name)
            if isinstance(model, Model):
                length, dialect = self.catalogue.max_model_len(model), model.prompter.summary
                states[name] = replace(state, max_model_len=length, dialect=dialect)
            elif not isinstance(model, Unavailable):
                states[name] = replace(state, max_model_len=self.catalogue.max_model_len(model))
            elif model.code == "model_failed":
                states[name] = replace(state, state="failed", detail=model.message)
            else:
                phase = state.phase or "loading"
                states[name] = replace(state, state="starting", phase=phase, detail=model.message)
        return states

    async def follow_contexts(self) -> None:
        """Keep up with the engines that fit their context to their memory as they start."""
        while any(m.spec.fits_context and not m.max_model_len for m in self.settings.models):
            await self.states()
            await asyncio.sleep(FOLLOW_CONTEXTS_S)

    async def _media(
        self, model: Model, parts: Sequence[MediaPart], room: int
    ) -> tuple[Media, ...]:
        images = sum(part.kind == "image" for part in parts)
        jobs = [asyncio.create_task(self._medium(model, part, room, images)) for part in parts]
        try:
            return tuple(await asyncio.gather(*jobs))
        finally:
            for job in jobs:
                job.cancel()

    async def _medium(self, model: Model, part: MediaPart, room: int, images: int) -> Media:
        started, failover, tags = time.monotonic(), self._failover(model), {"model": model.name}
        while True:
            try:
                media = await self.backend.prepare(model.name, part, room, images)
                break
            except ReplicaLost as loss:
                failover.spend(loss)
        self.metrics.media.observe(time.monotonic() - started, tags)
        self.metrics.media_parts.inc(1, {**tags, "cache": "hit" if media.cached else "miss"})
        return media

    def _failover(self, model: Model) -> Failover:
        count = partial(self.metrics.failovers.inc, 1, {"model": model.name})
        return Failover(self.settings.ingress.max_failovers, count, model.engine.resumes)


def _generation(
    model: Model, item: Input, request: Request, exchange: Exchange, room: int
) -> Generation:
    prompt = item.prompt
    return Generation(
        request_id=exchange.request_id,
        token_ids=prompt.token_ids,
        sampling=sampling.settle(request, model, prompt, room),
        prompt="" if model.engine.takes_token_ids else prompt.text,
        media=item.media,
        grammar=prompt.grammar,
        visible_token_ids=prompt.visible_token_ids,
        continues_prompt=prompt.is_continued,
        preamble=prompt.preamble,
        placeholder_ids={m.kind: model.checkpoint.placeholder_id(m.kind) for m in item.media},
    )
