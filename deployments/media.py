"""The CPU deployment that prepares images and video, so that a GPU never waits for one."""

import asyncio
from contextlib import suppress
from typing import Any

from cachetools import LRUCache

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ApiError, Unavailable
from beamsplit.generation import Document, Media, MediaPart
from beamsplit.settings import ModelSettings, Settings
from deployments.logs import log_through_serve
from deployments.options import worker_options
from deployments.process import reuse_large_buffers
from deployments.transport.pixels import named
from deployments.updates.versions import code_version, for_replica, interface_of

# Most of a fetch is waiting, so a replica takes more than its cores could decode.
CAPACITY = 16
QUEUE = 512
WARM_WAIT_S = 120
# Earlier configs leave theirs behind.
MOST_CHECKPOINTS = 256

Named = ModelSettings | str
"""An ingress sends a model's settings, since an old and a new ingress may differ on them."""


class MediaReplica:
    @staticmethod
    def options(settings: Settings) -> dict[str, Any]:
        options = worker_options(settings, settings.media.resources, CAPACITY, QUEUE)
        models = [for_replica(model).model_dump(mode="json") for model in settings.models]
        return options | {
            "name": "media",
            "autoscaling_config": {"target_ongoing_requests": 2},
            "max_surge_percent": 100,
            # `beamsplit check --against` reads the code's version here.
            "user_config": {"models": models, "code": code_version()},
        }

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        # Imported here, so that building the graph loads no codecs.
        from beamsplit.media.service import MediaService

        log_through_serve()
        reuse_large_buffers()
        self._service = MediaService(settings.media)
        self._models = {model.name: model for model in settings.models}
        self._checkpoints: LRUCache[str, Checkpoint] = LRUCache(MOST_CHECKPOINTS)
        self._warming = [asyncio.create_task(self._warm(model)) for model in settings.models]
        await asyncio.wait(self._warming, timeout=WARM_WAIT_S)

    async def reconfigure(self, config: dict[str, Any]) -> None:
        """The models have changed. Serve sends no calls until this returns, so it does not wait."""
        models = [ModelSettings.model_validate(model) for model in config.get("models", ())]
        self._models |= {model.name: model for model in models}
        self._warming = [task for task in self._warming if not task.done()]
        self._warming += [asyncio.create_task(self._warm(model)) for model in models]

    async def prepare(
        self, model: Named, part: MediaPart, room: int, image_count: int, may_name: bool = False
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
        self,
        model: Named,
        pages: list[MediaPart],
        rooms: list[int],
        image_count: int,
        may_name: bool,
    ) -> list[Media] | ApiError:
        try:
            checkpoint = await self._checkpoint(model)
            drawn = await self._service.render(pages, checkpoint, rooms, image_count)
        except ApiError as fault:
            return fault
        return [named(media) if may_name and media.cached else media for media in drawn]

    async def _warm(self, model: ModelSettings) -> None:
        """A processor takes seconds to load. One that fails is tried again when it is needed."""
        with suppress(ApiError):
            if (checkpoint := await self._checkpoint(model)).family.images:
                await self._service.load(checkpoint)

    async def _checkpoint(self, model: Named) -> Checkpoint:
        model = self._models[model] if isinstance(model, str) else model
        if (key := interface_of(model)) not in self._checkpoints:
            try:
                checkpoint = await asyncio.to_thread(Checkpoint, model)
            except Exception as error:
                problem = f"Model {model.name!r} cannot be loaded: {error}"
                raise Unavailable(problem, "model") from None
            self._checkpoints.setdefault(key, checkpoint)
        return self._checkpoints[key]

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            await self._service.close()
