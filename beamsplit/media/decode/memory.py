"""Estimates from a file's header how much memory decoding it will take."""

from contextlib import suppress
from typing import IO

import av

from beamsplit.errors import InvalidRequest
from beamsplit.media.decode.images import OpenImage
from beamsplit.media.decode.video import open_container

# Bytes for each pixel. Pillow keeps four, and these formats' libraries keep copies of their own.
PILLOW_BYTES = 4
FORMAT_BYTES = {"WEBP": 16, "AVIF": 12, "HEIF": 12}
PROGRESSIVE_JPEG_BYTES = 10
# A picture with no fixed range is converted whole, through floats.
UNRANGED_BYTES = 20
# An animation keeps earlier frames to draw on, and a codec keeps them to refer to.
ANIMATION_BYTES = 20
MOVIE_BYTES = 32


def estimate_picture_bytes(file: IO[bytes], max_pixels: int) -> int:
    """Estimates the memory that decoding a picture takes.

    It is 0 for a file that will be refused, so that the refusal does not wait for memory."""
    try:
        image = OpenImage(file, max_pixels).image
    except InvalidRequest:
        return 0
    each = FORMAT_BYTES.get(image.format or "", PILLOW_BYTES)
    if image.info.get("progressive"):
        each = PROGRESSIVE_JPEG_BYTES
    return image.width * image.height * (UNRANGED_BYTES if image.mode in ("I", "F") else each)


def estimate_clip_bytes(file: IO[bytes], max_pixels: int) -> int:
    with suppress(InvalidRequest):
        image = OpenImage(file, max_pixels).image
        return image.width * image.height * ANIMATION_BYTES
    try:
        with open_container(file, max_pixels) as container:
            decoders = (stream.codec_context for stream in container.streams.video)
            area = max((each.width * each.height for each in decoders if each), default=0)
    except (av.FFmpegError, OSError, ValueError):
        return 0
    return area * MOVIE_BYTES if area <= max_pixels else 0
