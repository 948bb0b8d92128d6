"""Turns a request's conversation or raw prompts into the inputs that a model reads."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from beamsplit.conversation import Conversation
from beamsplit.errors import InvalidRequest, Unsuitable
from beamsplit.generation import Media
from beamsplit.metrics import Metrics
from beamsplit.pipeline import sampling
from beamsplit.pipeline.backend import Backend
from beamsplit.pipeline.catalogue import Catalogue
from beamsplit.pipeline.inputs import (
    Input,
    affinity_of,
    expand_media_ids,
    room_for_reply,
)
from beamsplit.pipeline.models import Model, ServedModel
from beamsplit.pipeline.preparation.builder import PromptBuilder
from beamsplit.pipeline.preparation.compiler import start_idle_worker
from beamsplit.pipeline.preparation.length import TOKENISE_CHARACTER_S, LengthLimit, Overflow
from beamsplit.pipeline.preparation.media import MediaTier
from beamsplit.pipeline.preparation.prompt_fields import apply_prompt_fields, changes_tokens
from beamsplit.pipeline.preparation.room import room_for_media
from beamsplit.pipeline.preparation.shortening import Shortener
from beamsplit.pipeline.preparation.unseen import MOST_ROUNDS, replace_broken
from beamsplit.pipeline.request import RawPrompt, Request
from beamsplit.runtime.offload import INLINE_S, offload
from beamsplit.settings import Settings

# Raw prompts that share this many first tokens go to one replica, for its prefix cache.
RAW_OPENING_TOKENS = 256


class Preparer:
    def __init__(
        self, settings: Settings, catalogue: Catalogue, backend: Backend, metrics: Metrics
    ) -> None:
        self._settings, self._catalogue = settings, catalogue
        self._backend, self._metrics = backend, metrics
        self._builder = PromptBuilder(settings.ingress.grammar)

    async def prepare(self, model: Model, request: Request, must_fit: bool) -> list[Input]:
        """Gives an input for each prompt. Without `must_fit`, one may exceed the context."""
        if isinstance(prompt := request.prompt, Conversation):
            return [await self._prepare_chat(model, prompt, request, must_fit)]
        return [await self._prepare_raw(model, raw, request, must_fit) for raw in prompt]

    async def warm(self) -> None:
        """Does now what the first request with tools, a format or logprobs would wait for."""
        loaded = [await self._catalogue.peek(name, 0) for name in self._catalogue.settings]
        if models := [model for model in loaded if isinstance(model, Model)]:
            start_idle_worker()
        for model in models:
            await asyncio.to_thread(_read_vocabulary, model)

    def media_tier(self, model: ServedModel) -> MediaTier:
        return MediaTier(model, self._backend, self._metrics, self._settings.ingress.max_failovers)

    async def _prepare_chat(
        self, model: Model, conversation: Conversation, request: Request, must_fit: bool
    ) -> Input:
        """Prepares a conversation, with notes in place of any old media that cannot be read."""
        for _ in range(MOST_ROUNDS):
            try:
                return await self._shorten(model, request, conversation, must_fit)
            except InvalidRequest as fault:
                tier = self.media_tier(model)
                conversation, count = await replace_broken(conversation, fault, tier, self._backend)
                request = replace(request, media_replaced=request.media_replaced + count)
        return await self._shorten(model, request, conversation, must_fit)

    async def _shorten(
        self, model: Model, request: Request, conversation: Conversation, must_fit: bool
    ) -> Input:
        if not request.edits_history:
            return await self._render(model, request, conversation, must_fit)
        context = self._catalogue.max_model_len(model)
        shortener = Shortener(model, context, request, partial(self._render, model, request))
        return await shortener.prepare(conversation, must_fit)

    async def _render(
        self,
        model: Model,
        request: Request,
        conversation: Conversation,
        must_fit: bool,
        least_media_room: int = 0,
    ) -> Input:
        """Reads the files, renders the prompt, then sizes its images to the room that it leaves."""
        limit = self._find_length_limit(model, request, must_fit)
        affinity = affinity_of(conversation)
        tier = self.media_tier(model)
        if conversation.media_parts:
            conversation = await tier.fit(conversation, request, self._settings.media.documents)
        prompt = await self._builder.chat(model, conversation, limit)
        sampling.check_request(request, model, prompt)
        expected_s = INLINE_S if changes_tokens(request) else 0
        prompt = await offload(
            expected_s, apply_prompt_fields, prompt, request, model, limit.context
        )
        media: tuple[Media, ...] = ()
        if prompt.media_parts:
            if must_fit and len(prompt.token_ids) >= limit.context:
                room_for_reply(model, limit.context, Input(prompt), request)  # It refuses.
            room = room_for_media(limit.context, prompt, request.max_tokens)
            media = tuple(await tier.prepare(prompt.media_parts, max(room, least_media_room)))
        return Input(
            prompt, media, affinity, await expand_media_ids(model, prompt, media), edits=tier.edits
        )

    async def _prepare_raw(
        self, model: Model, raw: RawPrompt, request: Request, must_fit: bool
    ) -> Input:
        """Checks a raw prompt's length, tokenises it, and adds its format."""
        expected_s = TOKENISE_CHARACTER_S * len(raw)
        # Many short prompts would add up, with no turn of the event loop between them.
        if request.choices > request.n or changes_tokens(request):
            expected_s += INLINE_S
        limit = self._find_length_limit(model, request, must_fit)
        if isinstance(raw, str):
            limit.check_characters(len(raw))
            if limit.looks_too_long(raw):
                await offload(INLINE_S, limit.check_text, raw, model.prompter.count)
        item = await offload(expected_s, self._tokenise_raw, model, raw, request)
        if output := request.raw_output:
            prompt = await self._builder.add_format(model, item.prompt, output, limit)
            return replace(item, prompt=prompt)
        return item

    def _tokenise_raw(self, model: Model, raw: RawPrompt, request: Request) -> Input:
        """Takes text or token ids as they are, with no template. This blocks."""
        if not isinstance(raw, str) and not model.engine.takes_token_ids:
            raise Unsuitable(f"Model {model.name!r} takes a prompt only as text.", "prompt")
        prompt = model.prompter.raw(raw, request.add_special_tokens is not False)
        sampling.check_token_ids(prompt.token_ids, model, "prompt")
        sampling.check_request(request, model, prompt)
        prompt = apply_prompt_fields(prompt, request, model, self._catalogue.max_model_len(model))
        return Input(prompt, affinity=str(hash(prompt.token_ids[:RAW_OPENING_TOKENS])))

    def _find_length_limit(self, model: Model, request: Request, must_fit: bool) -> LengthLimit:
        context = self._catalogue.max_model_len(model)
        is_cut = request.truncate_prompt_tokens or request.input_ids
        overflow: Overflow = "cut" if is_cut else "refused" if must_fit else "counted"
        return LengthLimit(context, self._settings.ingress.max_prompt_characters, overflow)


def _read_vocabulary(model: Model) -> None:
    """Building it holds the GIL for most of a second, which would stall every stream."""
    # A model whose tokenizer llguidance refuses can still serve everything but logprobs.
    with suppress(Exception):
        _ = model.checkpoint.vocabulary
