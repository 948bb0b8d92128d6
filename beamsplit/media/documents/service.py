"""Serves a file in two calls. Its text comes first, because that decides the room for its pages.

Each call carries the file once, however many pages it has, and any replica can answer either.
"""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from blake3 import blake3

from beamsplit.errors import TooLarge, Unavailable
from beamsplit.generation import Document, Media, MediaPart, Page
from beamsplit.media.cache import Cache, SingleFlight
from beamsplit.media.documents.formats import decode_text, kind_of
from beamsplit.media.documents.messages import Drawing, Kind, PageDrawn
from beamsplit.media.documents.processes import Workers
from beamsplit.media.plans import Header, Plan, Size
from beamsplit.media.results import finish, name_in_errors
from beamsplit.media.sizing.sizer import Sizer
from beamsplit.media.sources.fetch import Download, Fetcher
from beamsplit.media.sources.kinds import Remote, Source, identify
from beamsplit.runtime.memory import MemoryPool
from beamsplit.settings import MediaSettings

# A page is sized as if it were an image at 200 dots an inch, with its long side in this range.
PIXELS_PER_POINT = 200 / 72
LONG_SIDES = (1024, 8192)
PAGE_ENTRY_BYTES = 300


class DocumentService:
    def __init__(
        self, settings: MediaSettings, fetcher: Fetcher, cache: Cache, memory: MemoryPool
    ) -> None:
        self._settings, self._limits = settings, settings.documents
        self._fetcher, self._cache = fetcher, cache
        self._workers = Workers(settings, memory)
        self._reading: SingleFlight[Document] = SingleFlight()
        self._drawing: SingleFlight[list[Media]] = SingleFlight()

    async def read(self, part: MediaPart) -> Document:
        with name_in_errors(part.param, part.param):
            source = await self._identify(part)
            key = ("document", source.key, part.name)
            document: Document | None = self._cache.get(key)
            return document or await self._reading.join(key, lambda: self._read(part, source, key))

    async def render(
        self, parts: Sequence[MediaPart], sizer: Sizer, rooms: Sequence[int], image_count: int
    ) -> list[Media]:
        """Renders pages of one file. Each may take up to its number of `rooms` tokens."""
        pages = [part.page for part in parts if part.page]

        def plan(part: MediaPart, page: Page, room: int) -> tuple[Page, Plan]:
            return page, sizer.plan(part, Header(_size_of(page)), room, image_count)

        with name_in_errors(parts[0].param, parts[0].param):
            wanted = await asyncio.to_thread(list, map(plan, parts, pages, rooms))
            found = {key: replace(m, cached=True) for key in wanted if (m := self._cache.get(key))}
            if missing := tuple(key for key in wanted if key not in found):
                drawn = await self._drawing.join(missing, lambda: self._draw(parts[0], missing))
                found |= zip(missing, drawn, strict=True)
        return [found[key] for key in wanted]

    def close(self) -> None:
        self._workers.close()

    async def _read(self, part: MediaPart, source: Source, key: tuple[object, ...]) -> Document:
        file, charset, expires = await self._load(source)
        if kind := kind_of(file):
            digest = await asyncio.to_thread(_digest, file)
            document = self._cache.get(digest) or await self._convert(file, kind, digest)
            if isinstance(source, Remote):  # Rendering its pages then needs no second download.
                self._cache.put(("file", digest), file, len(file))
        else:
            document = Document(text=await asyncio.to_thread(decode_text, file, part, charset))
        if document.characters > (limit := self._limits.max_characters):
            raise TooLarge(f"it has {document.characters:,} characters; the limit is {limit:,}")
        self._cache.put(key, document, _bytes_of(document), expires)
        return document

    async def _convert(self, file: bytes, kind: Kind, digest: str) -> Document:
        answers = await self._workers.run(file, kind, (), lambda _, answer: answer)
        text = answers.pop(0).text if kind == "office" else ""
        pages = tuple(
            Page(digest, p.number or ordinal, p.width, p.height, p.text, p.is_scan, kind != "pdf")
            for ordinal, p in enumerate(answers, 1)
        )
        document = Document(text=text, pictures=pages) if kind == "office" else Document(pages)
        self._cache.put(digest, document, _bytes_of(document))
        return document

    async def _draw(self, part: MediaPart, wanted: Sequence[tuple[Page, Plan]]) -> list[Media]:
        digest = wanted[0][0].digest
        if (file := self._cache.get(("file", digest))) is None:
            file, _, _ = await self._load(await self._identify(part))
            if await asyncio.to_thread(_digest, file) != digest:
                problem = f"{part.param}: the file changed while it was read; ask again."
                raise Unavailable(problem, part.param)

        def take(index: int, page: PageDrawn) -> Media:
            _, plan = wanted[index]
            return finish(np.frombuffer(page.rgb, np.uint8).reshape(*plan.canvas, 3), plan)

        drawings = [Drawing(page.number, plan.size, plan.canvas) for page, plan in wanted]
        drawn = await self._workers.run(file, kind_of(file) or "pdf", drawings, take)
        for key, media in zip(wanted, drawn, strict=True):
            self._cache.put(key, media, media.pixels.nbytes)
        return drawn

    async def _identify(self, part: MediaPart) -> Source:
        return await asyncio.to_thread(identify, str(part.source), self._settings.allowed_folders)

    async def _load(self, source: Source) -> tuple[bytes, str | None, float]:
        """Returns the file's bytes, the charset that it was served with, and when it expires."""
        fetcher = self._fetcher
        with await fetcher.open(source, self._limits.max_bytes, fetcher.deadline()) as file:
            data = await asyncio.to_thread(file.read)
        if isinstance(file, Download):
            return data, file.charset, file.expires
        return data, None, math.inf


def _size_of(page: Page) -> Size:
    if page.in_pixels:
        return Size(round(page.height), round(page.width))
    longest, (least, most) = max(page.width, page.height), LONG_SIDES
    scale = min(max(longest * PIXELS_PER_POINT, least), most) / longest
    return Size(max(1, round(page.height * scale)), max(1, round(page.width * scale)))


def _digest(file: bytes) -> str:
    return blake3(file).hexdigest()


def _bytes_of(document: Document) -> int:
    """Estimates the memory that text takes. Python keeps up to four bytes for a character."""
    return 4 * document.characters + PAGE_ENTRY_BYTES * len(document.images)
