"""The CPU deployment that prepares images and video, so that a GPU never waits for one."""

import asyncio
from contextlib import suppress
from typing import Any

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ApiError, Unavailable
from beamsplit.generation import Document, Media, MediaPart
from beamsplit.settings import Settings
from deployments.logs import log_through_serve
from deployments.options import worker_options
from deployments.process import reuse_large_buffers
from deployments.transport.pixels import named

# Most of a fetch is waiting, so a replica takes more than its cores could decode.
CAPACITY = 16
QUEUE = 512
WARM_WAIT_S = 120


class MediaReplica:
    @staticmethod
    def options(settings: Settings) -> dict[str, Any]:
        options = worker_options(settings, settings.media.resources, CAPACITY, QUEUE)
        return options | {
            "name": "media",
            "autoscaling_config": {"target_ongoing_requests": 2},
            "max_surge_percent": 100,
        }

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        # Imported here, so that building the graph loads no codecs.
        from beamsplit.media.service import MediaService

        log_through_serve()
        reuse_large_buffers()
        self._service = MediaService(settings.media)
        self._models = {model.name: model for model in settings.models}
        self._checkpoints: dict[str, Checkpoint] = {}
        self._warming = [asyncio.create_task(self._warm(name)) for name in self._models]
        await asyncio.wait(self._warming, timeout=WARM_WAIT_S)

    async def prepare(
        self, model: str, part: MediaPart, room: int, image_count: int, may_name: bool = False
    ) -> Media | ApiError:
        """With `may_name`, a picture that was prepared before comes back without its pixels."""
        try:
            media = await self._service.prepare(
                part, await self._checkpoint(model), room, image_count
            )
        except ApiError as fault:
            # Return it instead of raising it: Serve logs exceptions, which may quote user text.
            return fault
        return named(media) if may_name and media.cached else media

    async def read(self, part: MediaPart) -> Document | ApiError:
        try:
            return await self._service.read(part)
        except ApiError as fault:
            return fault

    async def render(
        self, model: str, pages: list[MediaPart], rooms: list[int], image_count: int, may_name: bool
    ) -> list[Media] | ApiError:
        try:
            checkpoint = await self._checkpoint(model)
            drawn = await self._service.render(pages, checkpoint, rooms, image_count)
        except ApiError as fault:
            return fault
        return [named(media) if may_name and media.cached else media for media in drawn]

    async def _warm(self, model: str) -> None:
        """A processor takes seconds to load. One that fails is tried again when it is needed."""
        with suppress(ApiError):
            if (checkpoint := await self._checkpoint(model)).family.images:
                await self._service.load(checkpoint)

    async def _checkpoint(self, model: str) -> Checkpoint:
        if model not in self._checkpoints:
            try:
                checkpoint = await asyncio.to_thread(Checkpoint, self._models[model])
            except Exception as error:
                raise Unavailable(f"Model {model!r} cannot be loaded: {error}", "model") from None
            self._checkpoints.setdefault(model, checkpoint)
        return self._checkpoints[model]

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            await self._service.close()
