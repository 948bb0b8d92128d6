"""Decodes a picture to upright sRGB at a planned size, touching as few pixels as it can."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from beamsplit.errors import ApiError, InvalidRequest, TooLarge, quote
from beamsplit.media.decode import colour, jpeg
from beamsplit.media.decode.colour import Pixels
from beamsplit.media.plans import Header, Plan, Size

pillow_heif.register_heif_opener()

# Pillow reads many more formats, but some of those run other programs. JPEG includes MPO.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF")
MAX_SIDE = 65_535
BAND_PIXELS = 4_000_000
# A TIFF flags a frame as a smaller copy of another, or as its mask, with these bits.
NOT_PAGE = 0b101
FRAMES_PER_PAGE = 4
# EXIF orientation: whether to mirror, then how many quarter turns anticlockwise.
ORIENTATIONS = {
    2: (True, 0),
    3: (False, 2),
    4: (True, 2),
    5: (True, 1),
    6: (False, 3),
    7: (True, 3),
    8: (False, 1),
}


class NotAnImage(InvalidRequest):
    """The bytes are in none of `FORMATS`."""


class OpenImage:
    """An image file whose header has been read and checked. No pixel has been decoded."""

    def __init__(self, file: IO[bytes], max_pixels: int) -> None:
        self._max_pixels = max_pixels
        # Pillow has a global limit of its own, which would refuse images that ours allows.
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
        with self.decoding():
            self.image = _open(file)
            oversize = jpeg.OVERSIZE if self.image.format in jpeg.FORMATS else 1
            check_size(Size(self.image.height, self.image.width), max_pixels, oversize)

    def check_size(self) -> None:
        check_size(Size(self.image.height, self.image.width), self._max_pixels)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Reports any exception in the block as a damaged file. Pillow's plug-ins raise nearly
        any."""
        try:
            yield
        except ApiError:
            raise
        except Image.DecompressionBombError as error:
            declared = int(re.findall(r"\d+", str(error))[0])
            problem = f"it has {declared:,} pixels; the limit is {self._max_pixels:,}"
            raise TooLarge(problem) from None
        except MemoryError:
            raise TooLarge("the image needs more memory than the server has") from None
        except Exception as error:
            problem = f"the image is damaged or cut short: {quote(str(error))}"
            raise InvalidRequest(problem) from error


class Picture(OpenImage):
    """An open image file with its upright size. `render` decodes it."""

    def __init__(self, file: IO[bytes], max_pixels: int) -> None:
        super().__init__(file, max_pixels)
        with self.decoding():
            if self.image.format == "PNG":
                colour.repair_png_key(self.image, str(self.image.tile[0].args))
            self._mirrored, self._rotations = _read_orientation(self.image)
        self._file = file
        size = self._needed = Size(self.image.height, self.image.width)
        self.header = Header(size.rotate() if self._rotations % 2 else size)

    def render(self, plan: Plan) -> Pixels:
        with self.decoding():
            if self.image.format == "TIFF" and len(find_pages(self.image, 2)) > 1:
                raise InvalidRequest(
                    "it is a TIFF of several pages, and an image is one; send it as a file or a "
                    "document, and every page is read"
                )
            if self.image.format in jpeg.FORMATS:
                self._needed = plan.size.rotate() if self._rotations % 2 else plan.size
                jpeg.reduce(self.image, self._needed, self._max_pixels)
            return self.render_frame(plan)

    def load(self) -> None:
        try:
            self.image.load()
            return
        except OSError as error:
            if self.image.format != "JPEG" or "truncated" not in str(error):
                raise
        del self.image  # Frees the pixels of the first try.
        self.image = jpeg.open_without_end_marker(self._file, self._needed, self._max_pixels)

    def render_frame(self, plan: Plan) -> Pixels:
        """Decodes the current frame of `image`."""
        self.load()
        width = plan.size.height if self._rotations % 2 else plan.size.width
        pixels = scale(_make_opaque(self.image, width), plan.size, self._mirrored, self._rotations)
        return centre(colour.to_srgb(pixels, self.image.info.get("icc_profile")), plan.canvas)


def find_pages(image: Image.Image, most: int) -> list[int]:
    """Finds the frames of a TIFF that are pages, up to `most`. Others are thumbnails or masks."""
    pages: list[int] = []
    with suppress(EOFError):
        for frame in range(FRAMES_PER_PAGE * most):
            image.seek(frame)
            if not (frame and image.getexif().get(ExifTags.Base.NewSubfileType, 0) & NOT_PAGE):
                pages.append(frame)
    image.seek(0)
    return pages[:most]


def check_size(size: Size, max_pixels: int, oversize: int = 1) -> None:
    shape = f"{size.width}x{size.height}"
    if size.area > (most := max_pixels * oversize):
        limit = f"{max_pixels:,}" + (f", or {most:,} for a JPEG" if oversize > 1 else "")
        raise TooLarge(f"it has {size.area:,} pixels ({shape}); the limit is {limit}")
    if max(size) > MAX_SIDE:
        raise TooLarge(f"it measures {shape}; the limit for one side is {MAX_SIDE:,}")
    if min(size) < 1:
        raise InvalidRequest(f"it measures {shape}, so it has no pixels")


def scale(pixels: Pixels, size: Size, mirrored: bool = False, rotations: int = 0) -> Pixels:
    """Resizes pixels with the antialiased bicubic kernel that the models' processors use."""
    import torch

    stored = size.rotate() if rotations % 2 else size
    if pixels.shape[:2] != stored:
        # Channels stay last in memory, which is the layout that torch has SIMD for.
        batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        batch = torch.nn.functional.interpolate(batch, stored, mode="bicubic", antialias=True)
        pixels = batch[0].permute(1, 2, 0).numpy()
    return np.rot90(pixels[:, ::-1] if mirrored else pixels, rotations)


def centre(pixels: Pixels, canvas: Size) -> Pixels:
    height, width, _ = pixels.shape
    top, left = (canvas.height - height) // 2, (canvas.width - width) // 2
    result = np.full((*canvas, 3), 255, np.uint8)
    result[top : top + height, left : left + width] = pixels
    return result


def _make_opaque(image: Image.Image, width: int) -> Pixels:
    """Flattens an image to RGB on white.

    A large picture goes band by band, so that it is never copied whole. Each band is narrowed to
    `width`. `scale` does that first anyway, so its result is the same."""
    rows = BAND_PIXELS // image.width
    # The white of modes I and F is guessed from the whole picture.
    if rows >= image.height or image.mode in ("I", "F"):
        return np.array(colour.flatten(image))
    pixels = np.empty((image.height, width, 3), np.uint8)
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        pixels[top : top + rows] = scale(np.array(colour.flatten(band)), Size(band.height, width))
    return pixels


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    file.seek(0)
    if file.read(len(jpeg.START)) == jpeg.START:
        return jpeg.open_jpeg(file)
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        if (start := file.read(16)).startswith(b"%PDF-"):
            raise NotAnImage("it is a PDF, not an image; send it as a file or a document") from None
        raise NotAnImage(
            f"it is not a readable image ({', '.join(FORMATS)}); it starts {quote(start)}"
        ) from None


def _read_orientation(image: Image.Image) -> tuple[bool, int]:
    if image.format == "TIFF":  # Pillow rotates these itself.
        return False, 0
    if image.format == "PNG":  # Reading its EXIF decodes it, which would hide errors below.
        image.load()
    try:
        return ORIENTATIONS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # It has no orientation, or its metadata is damaged, which viewers ignore.
        return False, 0
