"""Prepares one image or clip for one model: identify, look up, load, plan, decode."""

import asyncio
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import IO, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import InvalidRequest, TooLarge, Unavailable
from beamsplit.generation import Document, Media, MediaPart
from beamsplit.media.cache import Cache, SingleFlight
from beamsplit.media.decode.colour import Pixels
from beamsplit.media.decode.images import Picture
from beamsplit.media.decode.memory import estimate_clip_bytes, estimate_picture_bytes
from beamsplit.media.decode.video import Deadline, check_length, open_clip, spread
from beamsplit.media.documents.service import DocumentService
from beamsplit.media.plans import Header, Plan
from beamsplit.media.results import finish, name_in_errors
from beamsplit.media.sizing.sizer import Sizer
from beamsplit.media.sources.fetch import Download, Fetcher
from beamsplit.media.sources.kinds import Source, identify
from beamsplit.runtime.memory import MemoryPool
from beamsplit.runtime.streams import run_together
from beamsplit.settings import MediaSettings

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    part: MediaPart
    sources: tuple[Source, ...]
    sizer: Sizer
    room: int
    image_count: int

    @property
    def is_list(self) -> bool:
        return isinstance(self.part.source, tuple)

    @property
    def key(self) -> tuple[object, ...]:
        """The job's cache key. Two jobs with the same key have the same header."""
        rate = self.sizer.listed_fps(self.part) if self.is_list else None
        return self.part.kind, rate, *(source.key for source in self.sources)

    def plan(self, header: Header) -> Plan:
        return self.sizer.plan(self.part, header, self.room, self.image_count)


class MediaService:
    """One service prepares media for every model. Blocking work runs in threads."""

    def __init__(self, settings: MediaSettings) -> None:
        self._settings = settings
        self._fetcher = Fetcher(settings)
        self._cache = Cache(settings.cache_bytes)
        self._in_flight: SingleFlight[Media] = SingleFlight()
        self._sizers: WeakKeyDictionary[Checkpoint, Sizer] = WeakKeyDictionary()
        self._loading = asyncio.Lock()  # transformers' lazy imports race between threads.
        # Separate pools keep images from queueing behind clips. Cache hits use neither pool.
        self._decoders = {
            kind: ThreadPoolExecutor(settings.decode_threads, f"decode-{kind}")
            for kind in ("image", "video")
        }
        self._memory = MemoryPool(settings.decode_memory_bytes)
        self._documents = DocumentService(settings, self._fetcher, self._cache, self._memory)

    async def prepare(
        self, part: MediaPart, checkpoint: Checkpoint, room: int, image_count: int
    ) -> Media:
        """Decodes and sizes one image or clip.

        The part may take up to `room` tokens, in a prompt that has `image_count` images."""
        with name_in_errors(part.param, part.param):
            sources = await asyncio.to_thread(self._identify, part)
            sizer = self._sizers.get(checkpoint) or await asyncio.shield(self.load(checkpoint))
            job = Job(part, sources, sizer, room, image_count)
            key = (job.key, replace(part, source="", param=""), sizer, room, image_count)
            shared = key in self._in_flight
            media = await self._in_flight.join(key, lambda: self._get_or_decode(job))
            return replace(media, cached=True) if shared else media

    async def read(self, part: MediaPart) -> Document:
        return await self._documents.read(part)

    async def render(
        self,
        pages: Sequence[MediaPart],
        checkpoint: Checkpoint,
        rooms: Sequence[int],
        image_count: int,
    ) -> list[Media]:
        """Prepares some pages or pictures of one file that has been read."""
        sizer = self._sizers.get(checkpoint) or await asyncio.shield(self.load(checkpoint))
        return await self._documents.render(pages, sizer, rooms, image_count)

    async def load(self, checkpoint: Checkpoint) -> Sizer:
        async with self._loading:
            if checkpoint not in self._sizers:
                try:
                    self._sizers[checkpoint] = await asyncio.to_thread(Sizer, checkpoint)
                except Exception as error:
                    fault = Unavailable("cannot take images:", "model")
                    raise fault.about(checkpoint.settings.name, str(error)) from error
            return self._sizers[checkpoint]

    async def close(self) -> None:
        await self._fetcher.close()
        self._documents.close()
        for pool in self._decoders.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def _identify(self, part: MediaPart) -> tuple[Source, ...]:
        folders, limit = self._settings.allowed_folders, self._settings.max_listed_frames
        if isinstance(part.source, str):
            return (identify(part.source, folders),)
        if not part.source:
            raise InvalidRequest("the list of frames is empty")
        if len(part.source) > limit:
            raise TooLarge(f"it lists {len(part.source):,} frames; the limit is {limit:,}")
        sources = []
        for index, text in enumerate(part.source):
            with name_in_errors(f"frame {index}"):
                sources.append(identify(text, folders))
        return tuple(sources)

    async def _get_or_decode(self, job: Job) -> Media:
        # What a URL gave is kept by its content, and the URL leads to that only while it is fresh.
        if hit := await self._look_up(job, self._cache.get(("url", job.key)) or job.key):
            return hit
        key, expires = job.key, math.inf
        with ExitStack() as files:
            if job.is_list:
                header, plan, pixels, expires = await self._read_list(job, files)
            else:
                is_video, settings = job.part.kind == "video", self._settings
                max_bytes = settings.max_video_bytes if is_video else settings.max_image_bytes
                file = await self._fetcher.open(job.sources[0], max_bytes, self._fetcher.deadline())
                files.enter_context(file)
                if isinstance(file, Download):
                    key = (job.part.kind, "download", file.digest)
                    self._cache.put(("url", job.key), key, 0, file.expires)
                    if hit := await self._look_up(job, key):
                        return hit
                header, plan, pixels = await self._read_file(job, file)
        fps = (plan.fps or plan.frames / header.seconds) if job.part.kind == "video" else None
        media = await asyncio.to_thread(finish, pixels, plan, fps)
        self._cache.put((key, plan), media, media.pixels.nbytes, expires)
        self._cache.put(key, header, sum(len(source.key) for source in job.sources), expires)
        return media

    async def _look_up(self, job: Job, key: tuple[object, ...]) -> Media | None:
        # The header is cached too, so that the plan can be made without opening the source.
        header = self._cache.get(key)
        plan = header and await asyncio.to_thread(job.plan, header)
        hit: Media | None = plan and self._cache.get((key, plan))
        return hit and replace(hit, cached=True)

    async def _read_file(self, job: Job, file: IO[bytes]) -> tuple[Header, Plan, Pixels]:
        settings, is_video = self._settings, job.part.kind == "video"

        def read() -> tuple[Header, Plan, Pixels]:
            reader = open_clip(file, settings) if is_video else Picture(file, settings.max_pixels)
            check_length(reader.header, settings)
            plan = job.plan(reader.header)
            return reader.header, plan, reader.render(plan)

        estimate = estimate_clip_bytes if is_video else estimate_picture_bytes
        size = await asyncio.to_thread(estimate, file, settings.max_pixels)
        return await self._decode(job, read, size)

    async def _read_list(self, job: Job, files: ExitStack) -> tuple[Header, Plan, Pixels, float]:
        """Reads a list of frames. Also returns the time until which the frames used stay fresh."""
        settings, count, deadline = self._settings, len(job.sources), self._fetcher.deadline()
        max_bytes = settings.max_image_bytes

        async def load(index: int) -> IO[bytes]:
            with name_in_errors(f"frame {index}"):
                file = await self._fetcher.open(job.sources[index], max_bytes, deadline)
            return files.enter_context(file)

        async def decode(work: Callable[[], T], *frames: IO[bytes]) -> T:
            # The frames are decoded one at a time, so the largest decides.
            sizes = (estimate_picture_bytes(frame, settings.max_pixels) for frame in frames)
            return await self._decode(job, work, await asyncio.to_thread(max, sizes))

        first = await load(0)
        with name_in_errors("frame 0"):
            size = await decode(lambda: Picture(first, settings.max_pixels).header.size, first)
        header = Header(size, count, count / job.sizer.listed_fps(job.part))
        check_length(header, settings)
        plan = await asyncio.to_thread(job.plan, header)
        chosen = spread(count, plan.frames)
        frames = dict(zip(chosen, [first, *await run_together(map(load, chosen[1:]))], strict=True))
        pixels = await decode(lambda: _render_list(frames, plan, settings), *frames.values())
        expiries = (file.expires for file in frames.values() if isinstance(file, Download))
        return header, plan, pixels, min(expiries, default=math.inf)

    async def _decode(self, job: Job, work: Callable[[], T], size: int) -> T:
        """Runs `work` in a decoder's thread, once `size` bytes of the memory pool are free."""
        loop = asyncio.get_running_loop()

        def release(_: object) -> None:
            with suppress(RuntimeError):  # The loop may have closed.
                loop.call_soon_threadsafe(self._memory.release, size)

        await self._memory.claim(size)
        running = self._decoders[job.part.kind].submit(work)
        # A thread outlives a caller that hangs up, and so does its memory.
        running.add_done_callback(release)
        return await asyncio.wrap_future(running)


def _render_list(files: dict[int, IO[bytes]], plan: Plan, settings: MediaSettings) -> Pixels:
    deadline = Deadline(settings.video_timeout_s)
    frames = []
    for index, file in files.items():
        deadline.check()
        with name_in_errors(f"frame {index}"):
            frames.append(Picture(file, settings.max_pixels).render(plan))
    return np.stack(frames)
