"""Reads the JPEGs that Pillow refuses and viewers show: very large ones, and those with no end."""

import io
import re
from typing import IO

from PIL import Image, JpegImagePlugin

from beamsplit.errors import InvalidRequest
from beamsplit.media.plans import Size

START, END = b"\xff\xd8\xff", b"\xff\xd9"
FORMATS = ("JPEG", "MPO")
# A JPEG may have this many times the limit on pixels, since it can be decoded at half scale.
# It is no more because libjpeg keeps up to 8 bytes for each stored pixel of a progressive file.
OVERSIZE = 2
# Two runs of bytes that are not markers, and that decode to different pixels.
FILLERS = (b"\x00" * 256, b"\xaa\x6d" * 128)
SCAN_HEADER = re.compile(rb"\xff\xda\x00(?:\x08(.{6})|\x0a(.{8})|\x0c(.{10})|\x0e(.{12}))", re.S)


def open_jpeg(file: IO[bytes]) -> JpegImagePlugin.JpegImageFile:
    """Opens a JPEG. Unlike `Image.open`, this leaves the limit on pixels to the caller."""
    file.seek(0)
    return JpegImagePlugin.jpeg_factory(file)


def reduce(image: Image.Image, needed: Size, max_pixels: int) -> None:
    """Sets the decoder to the smallest scale that covers `needed`, but never over the limit."""
    if image.width * image.height > max_pixels:
        half = Size(max(1, image.height // 2), max(1, image.width // 2))
        needed = Size(*map(min, needed, half))
    image.draft(None, (needed.width, needed.height))


def open_without_end_marker(
    file: IO[bytes], needed: Size, max_pixels: int
) -> JpegImagePlugin.JpegImageFile:
    """Decodes a file that ran out, if all that it lacks is the marker.

    libjpeg makes up the pixels of any file that is given a marker, however short it is. So the
    file is decoded twice with different bytes after it. If it is whole, they change nothing.
    """
    file.seek(0)
    data = file.read().removesuffix(END[:1])
    expected = hash(_decode(data + FILLERS[0], needed, max_pixels).tobytes())
    image = _decode(data + FILLERS[1], needed, max_pixels)
    if hash(image.tobytes()) != expected:
        raise InvalidRequest("the image is damaged or cut short: its last pixels are missing")
    return image


def _decode(data: bytes, needed: Size, max_pixels: int) -> JpegImagePlugin.JpegImageFile:
    image = open_jpeg(io.BytesIO(data))
    # Only a progressive file needs the marker. Without one, Pillow reports missing rows.
    if image.info.get("progressive") and _has_every_scan(data, len(image.getbands())):
        image = open_jpeg(io.BytesIO(data + END))
    reduce(image, needed, max_pixels)
    image.load()
    return image


def _has_every_scan(data: bytes, components: int) -> bool:
    """Whether some scan sends the last bit of each of the 64 coefficients of each component."""
    finished: set[tuple[int, int]] = set()
    for match in SCAN_HEADER.finditer(data):
        *selectors, first, last, bits = match[match.lastindex or 0][1:]
        if not bits & 0x0F:
            finished |= {(c, k) for c in selectors[::2] for k in range(first, min(last, 63) + 1)}
    return len(finished) >= 64 * components
