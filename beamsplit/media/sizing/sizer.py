"""Plans a part's size from its own options, the model's budget and the room in the context."""

import pkgutil
from functools import partial
from typing import Protocol, cast

from beamsplit import processing
from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import InvalidRequest
from beamsplit.families import Geometry
from beamsplit.generation import MediaPart
from beamsplit.media.plans import LOW_DETAIL_TOKENS, Bounds, Header, Plan, Size
from beamsplit.media.sizing.geometry import Patches, Square, Tiles
from beamsplit.media.sizing.probe import ProcessorProbe

MIN_FRAMES = 4


class ImageLayout(Protocol):
    def image(self, size: Size, bounds: Bounds) -> Plan: ...


class Sizer:
    """Plans the size of one model's images and clips.

    Construction loads the processor and `plan` may run it, so both of them block."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._budget = checkpoint.settings.media
        self._image_tokens = processing.image_budget(checkpoint)
        self._probe = ProcessorProbe(checkpoint)
        self._layout = _choose_layout(checkpoint, self._probe)
        self._takes_video = checkpoint.family.video and hasattr(
            checkpoint.processor, "video_processor"
        )
        timestamps = (checkpoint.family.geometry or Geometry).timestamps
        self._measures_clips = timestamps or self._layout is self._probe

    def plan(self, part: MediaPart, header: Header, room: int, image_count: int) -> Plan:
        self._check_pixel_bounds(part)
        if part.kind == "image":
            tokens = min(room, self._image_tokens)
            if part.detail == "low":
                tokens = min(tokens // 2, LOW_DETAIL_TOKENS)
            bounds = Bounds(tokens, part.min_pixels, part.max_pixels, alone=image_count <= 1)
            return self._layout.image(header.size, bounds)
        if not (self._takes_video and isinstance(self._layout, Patches | Tiles | ProcessorProbe)):
            raise InvalidRequest("this model takes no video")
        tokens = min(room, self._budget.max_video_tokens)
        if part.detail == "low":
            tokens //= 4
        bounds = Bounds(
            tokens,
            part.min_pixels,
            self._limit_frame_pixels(part),
            self._count_frames(part, header),
        )
        plan_for = partial(self._layout.video, header)
        if self._measures_clips:
            return self._probe.count_clip(header, bounds, plan_for)
        return plan_for(bounds)

    def listed_fps(self, part: MediaPart) -> float:
        """Returns the rate at which a list of frames was taken."""
        return part.fps or self._budget.fps

    def _count_frames(self, part: MediaPart, clip: Header) -> int:
        step = self._layout.frames_per_cell if isinstance(self._layout, Patches) else 1
        most = min(self._budget.max_frames, part.max_frames or self._budget.max_frames)
        if isinstance(part.source, tuple) and clip.frames <= most:
            return clip.frames
        most = min(most, clip.frames)
        wanted = max(min(clip.seconds * self.listed_fps(part), most), MIN_FRAMES)
        return min(round(wanted / step), most // step) * step or most

    def _limit_frame_pixels(self, part: MediaPart) -> int | None:
        """Limits a frame's pixels.

        The processor has one ceiling for images and frames, and would scale a larger frame."""
        if not isinstance(self._layout, Patches):
            return None
        ceiling = self._image_tokens * self._layout.cell**2
        return min(ceiling, part.max_pixels or ceiling)

    def _check_pixel_bounds(self, part: MediaPart) -> None:
        if part.min_pixels is None and part.max_pixels is None:
            return
        if not isinstance(self._layout, Patches):
            raise InvalidRequest("this model takes no min_pixels or max_pixels; use detail instead")
        ceiling = self._limit_frame_pixels(part)
        if part.min_pixels and ceiling and part.min_pixels > ceiling:
            limit = "max_pixels" if ceiling == part.max_pixels else "the model's budget"
            raise InvalidRequest(f"min_pixels is {part.min_pixels}, above {limit} of {ceiling}")


def _choose_layout(checkpoint: Checkpoint, probe: ProcessorProbe) -> ImageLayout:
    geometry, processor = checkpoint.family.geometry, checkpoint.processor
    if geometry is None or type(processor).__name__ not in geometry.processors:
        return probe
    if ":" in geometry.layout:
        return cast(ImageLayout, pkgutil.resolve_name(geometry.layout)(checkpoint))
    config, vision = checkpoint.model_config, checkpoint.model_config.vision_config
    if geometry.layout == "patches":
        cell, least = processing.cell_side(checkpoint), processing.min_image_tokens(checkpoint)
        return Patches(cell, least, vision.temporal_patch_size)
    side = vision.image_size
    if geometry.layout == "square":
        return Square(side, probe.read(Size(side, side)).plan.tokens)
    pooling = getattr(config, "vision_aspect_ratio", "").removeprefix("anyres_max_")
    return Tiles(
        side,
        features=side // vision.patch_size,
        grids=tuple(Size(*grid) for grid in config.image_grid_pinpoints),
        max_tiles=int(pooling) if pooling else None,
        # vLLM tiles every image.
        lone_image_tiles=geometry.lone_image_tiles and checkpoint.settings.spec.batches_images,
    )
