"""Has the media tier read a request's files, and prepare its images, pages and clips."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from beamsplit.conversation import Conversation
from beamsplit.errors import InvalidRequest, TooLarge, Unsuitable
from beamsplit.generation import Document, Media, MediaPart
from beamsplit.metrics import Metrics
from beamsplit.pipeline.backend import Backend
from beamsplit.pipeline.failover import Failover
from beamsplit.pipeline.models import ServedModel
from beamsplit.pipeline.preparation import documents, room
from beamsplit.pipeline.preparation.image_history import (
    NO_EDITS,
    MediaEdits,
    history_for,
    thin_images,
)
from beamsplit.pipeline.request import Request
from beamsplit.runtime.offload import offload
from beamsplit.runtime.streams import run_together
from beamsplit.settings import DocumentSettings, ImageHistory

# About how long it takes to put one page or image in its place.
FIT_PART_S = 2e-5


class MediaTier:
    """The media tier's work for one request to one model."""

    def __init__(
        self,
        model: ServedModel,
        backend: Backend,
        metrics: Metrics,
        max_failovers: int,
    ) -> None:
        self._model = model
        self._backend = backend
        self._metrics = metrics
        self._failover = partial(Failover, max_failovers, metrics, model.name)
        self._history: ImageHistory | None = None
        self.edits = NO_EDITS

    async def fit(
        self, conversation: Conversation, request: Request, limits: DocumentSettings
    ) -> Conversation:
        """Fits the conversation to this model: reads its files and thins its images."""
        self._history = history_for(request.image_history, self._model.checkpoint.settings.media)
        parts = documents.list_documents(conversation)
        read = await self._read(parts, limits) if parts else []
        count = len(conversation.media_parts) + sum(len(document.images) for document in read)
        return await offload(FIT_PART_S * count, self._fit, conversation, read, request)

    def _fit(
        self, conversation: Conversation, read: Sequence[Document], request: Request
    ) -> Conversation:
        if not read:
            return self._thin(conversation)
        if not self._model.media_limits["image"]:
            if not request.allow_unread_pages:
                documents.refuse_unread(conversation, read, self._model.name)
            self.edits = MediaEdits(pages_unread=sum(len(documents.find_unread(d)) for d in read))
            return self._thin(documents.insert_contents(conversation, read, "none"))
        try:
            return self._thin(documents.insert_contents(conversation, read, "all"))
        except Unsuitable:
            # It has too many pages, but a text model would refuse its scans. Those may fit.
            if request.model != "auto" or not any(p.is_scan for d in read for p in d.images):
                raise
            return self._thin(documents.insert_contents(conversation, read, "scans"))

    def _thin(self, conversation: Conversation) -> Conversation:
        if self._history:
            conversation, shrunk, replaced = thin_images(conversation, self._history)
            self.edits = replace(self.edits, images_shrunk=shrunk, images_replaced=replaced)
        if refusal := self._model.refusal(conversation.media_parts):
            raise _add_advice(refusal, conversation, self._history)
        return conversation

    async def prepare(self, parts: Sequence[MediaPart], total: int) -> list[Media]:
        """Sizes a prompt's parts to take up to `total` tokens together."""
        if self._history or any(part.page for part in parts):
            # Later turns must find the same sizes, or each would render and prefill them again.
            has_stepped = self.edits.images_shrunk or self.edits.images_replaced
            share = room.find_steady_share(total, parts, self._history if has_stepped else None)
            return await self.each(parts, share)
        share = total // len(parts)
        media = await self.each(parts, share)
        cramped, wider = room.find_second_share(total, share, media)
        again = await self.each([parts[index] for index in cramped], wider, among=parts)
        for index, item in zip(cramped, again, strict=True):
            media[index] = item
        return media

    async def each(
        self, parts: Sequence[MediaPart], share: int, among: Sequence[MediaPart] = ()
    ) -> list[Media]:
        """Sizes each part to `share` tokens. `among` is all the prompt's parts, if it has more."""
        images = sum(part.kind == "image" for part in among or parts)
        # The pages of one file go in one call, so that the file is sent once.
        calls: dict[object, list[int]] = defaultdict(list)
        for index, part in enumerate(parts):
            calls[(part.param, part.page.digest) if part.page else index].append(index)
        results = await run_together(
            self._call([parts[index] for index in call], share, images) for call in calls.values()
        )
        media: dict[int, Media] = {}
        for call, result in zip(calls.values(), results, strict=True):
            media |= zip(call, result, strict=True)
        return [media[index] for index in range(len(parts))]

    async def _call(self, parts: list[MediaPart], share: int, images: int) -> Sequence[Media]:
        backend, name, started = self._backend, self._model.deployment, time.monotonic()
        rooms = [room.count_legible_tokens(share, part) for part in parts]
        retry = self._failover().retry
        if parts[0].page:
            media = await retry(lambda: backend.render(name, parts, rooms, images))
        else:
            media = [await retry(lambda: backend.prepare(name, parts[0], rooms[0], images))]
        tags = {"model": self._model.name}
        self._metrics.media.observe(time.monotonic() - started, tags)
        for item in media:
            self._metrics.media_parts.inc(1, {**tags, "cache": "hit" if item.cached else "miss"})
        return media

    async def _read(self, parts: Sequence[MediaPart], limits: DocumentSettings) -> list[Document]:
        if len(parts) > limits.max_files:
            param = parts[limits.max_files].param
            problem = f"the request has {len(parts):,} files; the limit is {limits.max_files:,}"
            raise TooLarge(f"{param}: {problem}.", param)
        characters = 0

        async def read(part: MediaPart) -> Document:
            nonlocal characters
            document = await self._failover().retry(lambda: self._backend.read(part))
            if (characters := characters + document.characters) > limits.max_characters:
                raise TooLarge(
                    f"{part.param}: the request's files have {characters:,} characters or more; "
                    f"the limit is {limits.max_characters:,}.",
                    part.param,
                )
            return document

        return await run_together(map(read, parts))


def _add_advice(
    refusal: InvalidRequest, conversation: Conversation, history: ImageHistory | None
) -> InvalidRequest:
    parts = conversation.media_parts
    if not any(part.kind == "image" and part.param == refusal.param for part in parts):
        return refusal
    advice = ""
    if pages := sum(part.page is not None for part in parts):
        advice = (
            f" {pages:,} of them are pages or pictures of files; send fewer, or ask a text model."
        )
    elif not history and any(message.role == "assistant" for message in conversation.messages):
        advice = " Set image_history to true to have the oldest replaced with a note."
    return Unsuitable(refusal.message + advice, refusal.param)
