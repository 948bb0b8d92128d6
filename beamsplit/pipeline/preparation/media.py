"""Has the media tier read a request's files, and prepare its images, pages and clips."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from beamsplit.conversation import Conversation
from beamsplit.errors import InvalidRequest, TooLarge, Unsuitable
from beamsplit.generation import Document, Media, MediaPart
from beamsplit.metrics import Metrics
from beamsplit.offload import offload
from beamsplit.pipeline.backend import Backend
from beamsplit.pipeline.catalogue import Catalogue
from beamsplit.pipeline.failover import Failover
from beamsplit.pipeline.models import Model, ServedModel
from beamsplit.pipeline.preparation import documents, room
from beamsplit.pipeline.preparation.image_history import NO_EDITS, MediaEdits, history_for, thinned
from beamsplit.pipeline.request import Request
from beamsplit.settings import DocumentSettings, ImageHistory
from beamsplit.streams import together

# About how long it takes to put one page or image in its place.
FIT_PART_S = 2e-5


async def model_for(catalogue: Catalogue, requested: str, parts: list[MediaPart]) -> Model:
    """Too many images are no fault yet, because `MediaTier.fit` may replace the oldest."""
    if requested == "auto" and any(map(documents.may_be_pdf, parts)):
        with suppress(InvalidRequest):
            return await catalogue.pick(requested, [*parts, MediaPart("image", "")])
    try:
        return await catalogue.pick(requested, parts)
    except InvalidRequest:
        if not (images := [part for part in parts if part.kind == "image"]):
            raise
    return await catalogue.pick(requested, [images[0], *(p for p in parts if p.kind != "image")])


class MediaTier:
    """The media tier's work for one request to one model."""

    def __init__(
        self,
        model: ServedModel,
        backend: Backend,
        metrics: Metrics,
        failover: Callable[[], Failover],
    ) -> None:
        self._model = model
        self._backend = backend
        self._metrics = metrics
        self._failover = failover
        self._history: ImageHistory | None = None
        self.edits = NO_EDITS

    async def fit(
        self, conversation: Conversation, request: Request, limits: DocumentSettings
    ) -> Conversation:
        """The conversation as this model takes it: with its files read and its images thinned."""
        self._history = history_for(request.image_history, self._model.checkpoint.settings.media)
        parts = documents.documents_in(conversation)
        read = await self._read(parts, limits) if parts else []
        count = len(conversation.media_parts) + sum(len(document.pages) for document in read)
        return await offload(FIT_PART_S * count, self._fitted, conversation, parts, read)

    def _fitted(
        self, conversation: Conversation, parts: Sequence[MediaPart], read: Sequence[Document]
    ) -> Conversation:
        model = self._model
        if parts:
            sees = model.media_limits["image"] > 0
            conversation = documents.with_contents(conversation, read, sees)
            if not sees:
                self.edits = MediaEdits(
                    pages_unread=documents.count_unread(parts, read, model.name)
                )
        if self._history:
            conversation, shrunk, replaced = thinned(conversation, self._history)
            self.edits = replace(self.edits, images_shrunk=shrunk, images_replaced=replaced)
        if refusal := model.refusal(conversation.media_parts):
            raise _with_advice(refusal, conversation, self._history)
        return conversation

    async def prepare(self, parts: Sequence[MediaPart], total: int) -> list[Media]:
        """Sizes a prompt's parts to take up to `total` tokens together."""
        if self._history or any(part.page for part in parts):
            # Later turns must find the same sizes, or each would render and prefill them again.
            has_stepped = self.edits.images_shrunk or self.edits.images_replaced
            share = room.steady_share(total, parts, self._history if has_stepped else None)
            return await self.each(parts, share)
        share = total // len(parts)
        media = await self.each(parts, share)
        cramped, wider = room.second_share(total, share, media)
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
        results = await together(
            self._call([parts[index] for index in call], share, images) for call in calls.values()
        )
        media: dict[int, Media] = {}
        for call, result in zip(calls.values(), results, strict=True):
            media |= zip(call, result, strict=True)
        return [media[index] for index in range(len(parts))]

    async def _call(self, parts: list[MediaPart], share: int, images: int) -> Sequence[Media]:
        backend, name, started = self._backend, self._model.deployment, time.monotonic()
        rooms = [room.legible(share, part) for part in parts]
        retried = self._failover().retried
        if parts[0].page:
            media = await retried(lambda: backend.render(name, parts, rooms, images))
        else:
            media = [await retried(lambda: backend.prepare(name, parts[0], rooms[0], images))]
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
            document = await self._failover().retried(lambda: self._backend.read(part))
            if (characters := characters + document.characters) > limits.max_characters:
                raise TooLarge(
                    f"{part.param}: the request's files have {characters:,} characters or more; "
                    f"the limit is {limits.max_characters:,}.",
                    part.param,
                )
            return document

        return await together(map(read, parts))


def _with_advice(
    refusal: InvalidRequest, conversation: Conversation, history: ImageHistory | None
) -> InvalidRequest:
    parts = conversation.media_parts
    if not any(part.kind == "image" and part.param == refusal.param for part in parts):
        return refusal
    advice = ""
    if pages := sum(part.page is not None for part in parts):
        advice = f" {pages:,} of them are pages of PDFs; send fewer pages, or ask a text model."
    elif not history and any(message.role == "assistant" for message in conversation.messages):
        advice = " Set image_history to true to have the oldest replaced with a note."
    return Unsuitable(refusal.message + advice, refusal.param)
