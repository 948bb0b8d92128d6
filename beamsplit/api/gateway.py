"""The one path from a request to a reply. Every route that generates goes through it."""

import asyncio
import hashlib
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

from fastapi import Depends, Request

from beamsplit.api import sampling
from beamsplit.api.backend import Backend, ModelState
from beamsplit.api.catalogue import Catalogue, Model
from beamsplit.api.exchange import Exchange
from beamsplit.api.failover import Failover
from beamsplit.api.reply import Reply
from beamsplit.api.wire import GenerationRequest
from beamsplit.conversation import Conversation
from beamsplit.errors import InvalidRequest, ReplicaLost
from beamsplit.generation import Delta, Generation, Media, MediaPart
from beamsplit.media.routing import source_key
from beamsplit.metrics import Metrics
from beamsplit.prompts.prompter import Prompt
from beamsplit.settings import Settings

# A thread costs more than rendering a chat this short does.
INLINE_CHARACTERS = 4000
INLINE_MESSAGES = 16
# Images shrink to leave this much of the context for a reply of unstated length.
REPLY_SHARE = 1 / 8
# Raw prompts that share this many first tokens go to one replica.
RAW_OPENING_TOKENS = 256
FOLLOW_CONTEXTS_S = 3


@dataclass(frozen=True)
class Input:
    """A prompt with its images prepared."""

    prompt: Prompt
    media: tuple[Media, ...] = ()
    affinity: str = ""
    """Equal for inputs that probably share a prefix, so that they share a replica's cache."""

    @property
    def media_tokens(self) -> int:
        return sum(item.tokens for item in self.media)

    @property
    def tokens(self) -> int:
        return len(self.prompt.token_ids) - len(self.media) + self.media_tokens

    def expanded_ids(self, model: Model) -> list[int]:
        """The ids that the model reads, with each placeholder as long as its image."""
        placeholders = {model.checkpoint.placeholder_id(item.kind) for item in self.media}
        media, ids = iter(self.media), list[int]()
        for token_id in self.prompt.token_ids:
            item = next(media) if token_id in placeholders else None
            ids += (item.expansion or [token_id] * item.tokens) if item else [token_id]
        return ids


class Gateway:
    def __init__(
        self, settings: Settings, backend: Backend, metrics: Metrics, serve_mode: str | None = None
    ) -> None:
        self.settings = settings
        self.catalogue = Catalogue(settings)
        self.backend = backend
        self.metrics = metrics
        self.serve_mode = serve_mode

    async def states(self) -> dict[str, ModelState]:
        """Each model's state at its replicas and at this ingress. It also learns their contexts."""
        states = dict(await self.backend.states())
        for name, state in states.items():
            if state.max_model_len:
                self.catalogue.fitted_lengths[name] = state.max_model_len
            model = await self.catalogue.peek(name)
            if isinstance(model, Model):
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

    async def pick(self, requested: str, parts: list[MediaPart], exchange: Exchange) -> Model:
        exchange.model = "" if requested == "auto" else self.catalogue.name_of(requested)
        model = await self.catalogue.pick(requested, parts)
        exchange.model = model.name
        return model

    async def prepare(
        self, model: Model, conversation: Conversation, request: GenerationRequest
    ) -> Input:
        """Render the prompt, then have its images sized to the room that it leaves."""
        if _is_short(conversation):
            prompt = model.prompter.build(conversation)
        else:
            prompt = await asyncio.to_thread(model.prompter.build, conversation)
        sampling.check_request(request, model, prompt)
        media = await self._media(model, prompt, request.token_limit()[1])
        return Input(prompt, media, _affinity(conversation))

    def prepare_raw(self, model: Model, raw: str | list[int], request: GenerationRequest) -> Input:
        """Take text or token ids as they are, with no template. This blocks."""
        if not isinstance(raw, str) and not model.engine.takes_token_ids:
            raise InvalidRequest(f"Model {model.name!r} takes a prompt only as text.", "prompt")
        prompt = model.prompter.raw(raw)
        sampling.check_token_ids(prompt.token_ids, model, "prompt")
        sampling.check_request(request, model, prompt)
        return Input(prompt, affinity=str(hash(prompt.token_ids[:RAW_OPENING_TOKENS])))

    def generate(
        self, model: Model, inputs: Sequence[Input], request: GenerationRequest, exchange: Exchange
    ) -> Reply:
        """Check that each input fits, and set up `request.n` choices for it."""
        choices = []
        for item in inputs:
            room = _room(model, self.catalogue.max_model_len(model), item, request)
            generation = _generation(model, item, request, exchange, room)
            for index in range(request.n):
                deltas = self._deltas(model, _reseeded(generation, index), item, request.stream)
                choices.append((self._measured(deltas, item, exchange), item.prompt.parser()))
        return Reply(choices, sum(item.tokens for item in inputs))

    async def _media(
        self, model: Model, prompt: Prompt, max_tokens: int | None
    ) -> tuple[Media, ...]:
        if not (parts := prompt.media_parts):
            return ()
        context = self.catalogue.max_model_len(model)
        free = context - len(prompt.token_ids) - (max_tokens or int(context * REPLY_SHARE))
        room = max(1, free // len(parts) + 1)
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

    def _deltas(
        self, model: Model, generation: Generation, item: Input, stream: bool
    ) -> AsyncGenerator[Delta]:
        attempt = partial(self.backend.generate, model.name, stream=stream, affinity=item.affinity)
        failover = self._failover(model)
        return (failover.stream if stream else failover.whole)(attempt, generation)

    def _failover(self, model: Model) -> Failover:
        count = partial(self.metrics.failovers.inc, 1, {"model": model.name})
        return Failover(self.settings.ingress.max_failovers, count)

    async def _measured(
        self, deltas: AsyncGenerator[Delta], item: Input, exchange: Exchange
    ) -> AsyncGenerator[Delta]:
        metrics, tags = self.metrics, {"model": exchange.model}
        last, tokens = exchange.arrived, 0
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    now = time.monotonic()
                    if tokens and delta.token_ids:
                        metrics.token_gap.observe((now - last) / len(delta.token_ids), tags)
                    elif not tokens and exchange.streamed:
                        metrics.first_token.observe(now - last, tags)
                    last, tokens = now, tokens + len(delta.token_ids)
                    yield delta
        finally:
            if tokens:
                metrics.prompt_tokens.inc(item.tokens, tags)
                metrics.completion_tokens.inc(tokens, tags)


async def _current(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


CurrentGateway = Annotated[Gateway, Depends(_current)]


def _generation(
    model: Model, item: Input, request: GenerationRequest, exchange: Exchange, room: int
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
        continues_prompt=prompt.raw,
    )


def _room(model: Model, context: int, item: Input, request: GenerationRequest) -> int:
    field, wanted = request.token_limit()
    if item.tokens + (wanted or 1) <= context:
        return context - item.tokens
    needs = f"The prompt needs {item.tokens:,} tokens"
    if item.media:
        needs += f", {item.media_tokens:,} of them for images and video"
    fits = item.tokens < context
    if fits:
        needs += f", and {field} asks for {wanted:,} more"
    raise InvalidRequest(
        f"{needs}; model {model.name!r} holds {context:,}, the reply included.",
        field if fits else "messages",
        "context_length_exceeded",
    )


def _reseeded(generation: Generation, choice: int) -> Generation:
    """Choices differ from one another, and are the same every time."""
    if (seed := generation.sampling.seed) is None:
        return generation
    return replace(generation, sampling=replace(generation.sampling, seed=(seed + choice) % 2**63))


def _is_short(conversation: Conversation) -> bool:
    messages = conversation.messages
    if conversation.tools or conversation.output or conversation.template_kwargs:
        return False
    if len(messages) > INLINE_MESSAGES or any(message.calls for message in messages):
        return False
    texts = (part for message in messages for part in message.parts if isinstance(part, str))
    return sum(len(text) + 1 for text in texts) <= INLINE_CHARACTERS


def _affinity(conversation: Conversation) -> str:
    """Every turn of a conversation opens the same way, up to its first user message."""
    opening = hashlib.blake2b(digest_size=8)
    for message in conversation.messages:
        for part in message.parts:
            text = part[-INLINE_CHARACTERS:] if isinstance(part, str) else source_key(part)
            opening.update(text.encode())
        if message.role == "user":
            break
    return opening.hexdigest()
