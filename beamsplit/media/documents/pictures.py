"""Measures and draws the pages of a TIFF scan and the pictures of an Office file, in the worker."""

import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from beamsplit.media.decode import colour
from beamsplit.media.decode.images import OpenImage, centre, find_pages
from beamsplit.media.documents import ink
from beamsplit.media.documents.messages import Drawing, PageDrawn, PageRead, Task
from beamsplit.media.plans import Size


def read(task: Task) -> Iterator[PageRead]:
    scan = OpenImage(io.BytesIO(task.file), task.max_pixels)
    with scan.decoding():
        frames = find_pages(scan.image, task.max_pages + 1)
        task.check_pages(len(frames), "pages or more")
        for frame in frames:
            scan.image.seek(frame)
            scan.check_size()
            # A fax has twice as many dots to the inch across as down.
            across, down = (float(dots) for dots in scan.image.info.get("dpi", (1, 1)))
            stretch = across / down if 0 < down / 4 < across < 4 * down else 1
            yield PageRead(scan.image.width, scan.image.height * stretch, "", is_scan=True)


def draw(task: Task) -> Iterator[PageDrawn]:
    scan = OpenImage(io.BytesIO(task.file), task.max_pixels)
    with scan.decoding():
        frames = find_pages(scan.image, task.max_pages)
        for drawing in task.drawings:
            scan.image.seek(frames[drawing.number - 1])
            yield draw_picture(scan, drawing)


def is_sheet(data: bytes, task: Task) -> bool:
    """Whether a picture shows paper or writing, and so is not just a photograph."""
    size = (ink.SIZE, ink.SIZE)
    drawn = draw_picture(OpenImage(io.BytesIO(data), task.max_pixels), Drawing(1, size, size))
    pixels = Image.frombytes("RGB", size, bytes(drawn.rgb)).convert("L").tobytes()
    return ink.is_on_paper(pixels, 0) or ink.has_writing(pixels, 0)


def draw_picture(picture: OpenImage, drawing: Drawing) -> PageDrawn:
    with picture.decoding():
        image, longest = picture.image, max(drawing.size)
        image.draft(None, (longest, longest))
        upright = colour.flatten(ImageOps.exif_transpose(image))
        scaled = upright.resize(drawing.size[::-1], Image.Resampling.BICUBIC)
        pixels = colour.to_srgb(np.asarray(scaled), image.info.get("icc_profile"))
    return PageDrawn(bytearray(centre(pixels, Size(*drawing.canvas)).data))
