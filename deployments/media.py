"""The CPU deployment that prepares images and video, so that a GPU never waits for one."""

import asyncio
from contextlib import suppress
from typing import Any

from cachetools import LRUCache

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ApiError, Unavailable
from beamsplit.generation import Document, Media, MediaPart
from beamsplit.settings import ModelSettings, Settings
from deployments.cluster.revisions import pin_revisions
from deployments.cluster.versions import hash_code, hash_interface, strip_ingress_settings
from deployments.internals.links import offer_links
from deployments.replica.options import MEDIA_ROUTER, build_worker_options
from deployments.replica.process import reuse_large_buffers, set_up_process
from deployments.transport.pixels import to_reference

# Most of a fetch is waiting, so a replica takes more than its cores could decode.
CAPACITY = 16
QUEUE = 512
WARM_WAIT_S = 120
# The checkpoints of earlier configs stay cached, so their number is limited.
MOST_CHECKPOINTS = 256


class MediaReplica:
    """Prepares any model's media. A call carries the settings, as two ingresses' may differ."""

    @staticmethod
    def options(settings: Settings) -> dict[str, Any]:
        options = build_worker_options(
            settings, settings.media.resources, CAPACITY, QUEUE, MEDIA_ROUTER
        )
        models = [
            strip_ingress_settings(model).model_dump(mode="json") for model in settings.models
        ]
        return options | {
            "name": "media",
            "autoscaling_config": {"target_ongoing_requests": 2},
            "max_surge_percent": 100,
            # `beamsplit check --against` reads the code's version here.
            "user_config": {"models": models, "code": hash_code()},
        }

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        # Imported here, so that building the graph loads no codecs.
        from beamsplit.media.service import MediaService

        set_up_process()
        reuse_large_buffers()
        self._service = MediaService(settings.media)
        self._checkpoints: LRUCache[str, Checkpoint] = LRUCache(MOST_CHECKPOINTS)
        self._warming = [asyncio.create_task(self._warm(model)) for model in settings.models]
        await asyncio.wait(self._warming, timeout=WARM_WAIT_S)

    async def reconfigure(self, config: dict[str, Any]) -> None:
        """Starts to warm the new models. It does not wait, since Serve holds calls meanwhile."""
        models = [ModelSettings.model_validate(model) for model in config.get("models", ())]
        self._warming = [task for task in self._warming if not task.done()]
        self._warming += [asyncio.create_task(self._warm(model)) for model in models]

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {"link": await offer_links()}

    async def prepare(
        self,
        model: ModelSettings,
        part: MediaPart,
        room: int,
        image_count: int,
        allow_reference: bool,
    ) -> Media | ApiError:
        """Prepares one part. With `allow_reference`, a cached one comes back without pixels."""
        try:
            media = await self._service.prepare(
                part, await self._load_checkpoint(model), room, image_count
            )
        except ApiError as fault:
            # Return it instead of raising it: Serve logs exceptions, which may quote user text.
            return fault
        return to_reference(media) if allow_reference and media.cached else media

    async def read(self, part: MediaPart) -> Document | ApiError:
        try:
            return await self._service.read(part)
        except ApiError as fault:
            return fault

    async def render(
        self,
        model: ModelSettings,
        pages: list[MediaPart],
        rooms: list[int],
        image_count: int,
        allow_reference: bool,
    ) -> list[Media] | ApiError:
        try:
            checkpoint = await self._load_checkpoint(model)
            drawn = await self._service.render(pages, checkpoint, rooms, image_count)
        except ApiError as fault:
            return fault
        return [
            to_reference(media) if allow_reference and media.cached else media for media in drawn
        ]

    async def _warm(self, model: ModelSettings) -> None:
        """Loads a model's processor, which takes seconds. A request tries again if this fails."""
        with suppress(ApiError):
            if (checkpoint := await self._load_checkpoint(model)).family.images:
                await self._service.load(checkpoint)

    async def _load_checkpoint(self, model: ModelSettings) -> Checkpoint:
        if (key := hash_interface(model)) not in self._checkpoints:
            try:
                # During an upgrade, an old ingress's settings lack the fields that are new.
                model = ModelSettings.model_validate(model.model_dump(mode="json", warnings=False))
                checkpoint = await asyncio.to_thread(lambda: Checkpoint(pin_revisions(model)))
            except Exception as error:
                fault = Unavailable("cannot be loaded:", "model")
                raise fault.about(model.name, str(error)) from None
            self._checkpoints.setdefault(key, checkpoint)
        return self._checkpoints[key]

    async def __del__(self) -> None:
        if hasattr(self, "_service"):
            await self._service.close()
