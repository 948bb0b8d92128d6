"""Prepares the prompt of a request whose history the server may shorten."""

from collections.abc import Awaitable
from dataclasses import replace
from functools import partial
from typing import Protocol

from beamsplit.conversation import Conversation
from beamsplit.errors import InvalidRequest, TooLarge, Unsuitable
from beamsplit.pipeline.inputs import Input, affinity_of
from beamsplit.pipeline.models import Model
from beamsplit.pipeline.preparation.clearing import apply_edits
from beamsplit.pipeline.preparation.length import estimate_tokens
from beamsplit.pipeline.preparation.room import REPLY_SHARE
from beamsplit.pipeline.preparation.truncation import truncate
from beamsplit.pipeline.request import Request

# Once turns are being dropped, images shrink only to this share of the context. More turns go
# instead, or a long history would leave the newest image too small to read.
MEDIA_SHARE = 1 / 2


class Prepare(Protocol):
    def __call__(
        self, conversation: Conversation, *, must_fit: bool, least_media_room: int = 0
    ) -> Awaitable[Input]: ...


class Shortener:
    def __init__(self, model: Model, context: int, request: Request, prepare: Prepare) -> None:
        self._model, self._context, self._request = model, context, request
        self._prepare = prepare

    async def prepare(self, conversation: Conversation, must_fit: bool) -> Input:
        request, context = self._request, self._context
        counted: list[tuple[Conversation, Input]] = []

        async def count(each: Conversation) -> int:
            if not (item := await self._prepare_within_limits(each, must_fit=False)):
                return max(context, estimate_tokens(each))
            counted.append((each, item))
            return item.tokens

        affinity = affinity_of(conversation)
        conversation, applied = await apply_edits(conversation, request.edits, context, count)
        fitting = (item for each, item in counted if each is conversation and item.tokens < context)
        outcome = next(fitting, conversation)
        if request.truncation == "auto":
            try_cut = partial(
                self._prepare_with_room_to_reply, media_room=int(MEDIA_SHARE * context)
            )
            outcome = await truncate(
                conversation, context, self._prepare_with_room_to_reply, try_cut
            )
        if isinstance(outcome, Conversation):
            outcome = await self._prepare(outcome, must_fit=must_fit)
        if request.compaction and must_fit:
            request.compaction.check(outcome.tokens)
        edits = outcome.edits
        edits = replace(edits, images_replaced=edits.images_replaced + request.media_replaced)
        return replace(outcome, affinity=affinity, applied_edits=applied, edits=edits)

    async def _prepare_with_room_to_reply(
        self, conversation: Conversation, media_room: int = 0
    ) -> Input | None:
        item = await self._prepare_within_limits(conversation, must_fit=True, media_room=media_room)
        reply = self._request.max_tokens or int(REPLY_SHARE * self._context)
        return item if item and item.tokens + reply <= self._context else None

    async def _prepare_within_limits(
        self, conversation: Conversation, must_fit: bool, media_room: int = 0
    ) -> Input | None:
        """Prepares the conversation, or returns None if it is over a limit.

        The limits are on tokens, characters, files and images."""
        try:
            return await self._prepare(conversation, must_fit=must_fit, least_media_room=media_room)
        except InvalidRequest as error:
            is_too_long = isinstance(error, TooLarge) or error.code == "context_length_exceeded"
            # A model that takes images finds them, or a file's pages, unsuitable only by number.
            is_crowded = (
                isinstance(error, Unsuitable)
                and self._model.media_limits["image"]
                and any(part.param == error.param for part in conversation.media_parts)
            )
            if is_too_long or is_crowded:
                return None
            raise
