"""Decodes a picture to upright sRGB at a planned size, touching as few pixels as it can."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from beamsplit.errors import ApiError, InvalidRequest, TooLarge, quoted
from beamsplit.media.decode import colour, jpeg
from beamsplit.media.decode.colour import Pixels
from beamsplit.media.plans import Header, Plan, Size

pillow_heif.register_heif_opener()

# Pillow reads many more formats, but some of those run other programs. JPEG includes MPO.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "BMP", "TIFF")
MAX_SIDE = 65_535
BAND_PIXELS = 4_000_000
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
        with self.decoding():
            self.image = _open(file)
            oversize = jpeg.OVERSIZE if self.image.format in jpeg.FORMATS else 1
            check_size(Size(self.image.height, self.image.width), max_pixels, oversize)

    def check_size(self) -> None:
        check_size(Size(self.image.height, self.image.width), self._max_pixels)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Pillow's plug-ins raise nearly any exception for a damaged file."""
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
            problem = f"the image is damaged or cut short: {quoted(str(error))}"
            raise InvalidRequest(problem) from error


class Picture(OpenImage):
    """An open image file with its upright size. `render` decodes it."""

    def __init__(self, file: IO[bytes], max_pixels: int) -> None:
        super().__init__(file, max_pixels)
        with self.decoding():
            if self.image.format == "PNG":
                colour.repair_png_key(self.image, str(self.image.tile[0].args))
            self._mirrored, self._turns = _orientation(self.image)
        self._file = file
        size = self._needed = Size(self.image.height, self.image.width)
        self.header = Header(size.turned() if self._turns % 2 else size)

    def render(self, plan: Plan) -> Pixels:
        with self.decoding():
            if self.image.format in jpeg.FORMATS:
                self._needed = plan.size.turned() if self._turns % 2 else plan.size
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
        self.image = jpeg.without_end_marker(self._file, self._needed, self._max_pixels)

    def render_frame(self, plan: Plan) -> Pixels:
        """Decodes the current frame of `image`."""
        self.load()
        width = plan.size.height if self._turns % 2 else plan.size.width
        pixels = scale(_opaque(self.image, width), plan.size, self._mirrored, self._turns)
        return centre(colour.to_srgb(pixels, self.image.info.get("icc_profile")), plan.canvas)


def raise_pillow_limit(max_pixels: int) -> None:
    """Pillow has a global limit on pixels, which would refuse images that ours allows."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)


def check_size(size: Size, max_pixels: int, oversize: int = 1) -> None:
    shape = f"{size.width}x{size.height}"
    if size.area > (most := max_pixels * oversize):
        limit = f"{max_pixels:,}" + (f", or {most:,} for a JPEG" if oversize > 1 else "")
        raise TooLarge(f"it has {size.area:,} pixels ({shape}); the limit is {limit}")
    if max(size) > MAX_SIDE:
        raise TooLarge(f"it measures {shape}; the limit for one side is {MAX_SIDE:,}")
    if min(size) < 1:
        raise InvalidRequest(f"it measures {shape}, so it has no pixels")


def scale(pixels: Pixels, size: Size, mirrored: bool = False, turns: int = 0) -> Pixels:
    """Bicubic and antialiased, with the very kernel that the models' processors use."""
    import torch

    stored = size.turned() if turns % 2 else size
    if pixels.shape[:2] != stored:
        # Channels stay last in memory, which is the layout that torch has SIMD for.
        batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        batch = torch.nn.functional.interpolate(batch, stored, mode="bicubic", antialias=True)
        pixels = batch[0].permute(1, 2, 0).numpy()
    return np.rot90(pixels[:, ::-1] if mirrored else pixels, turns)


def centre(pixels: Pixels, canvas: Size) -> Pixels:
    height, width, _ = pixels.shape
    top, left = (canvas.height - height) // 2, (canvas.width - width) // 2
    result = np.full((*canvas, 3), 255, np.uint8)
    result[top : top + height, left : left + width] = pixels
    return result


def _opaque(image: Image.Image, width: int) -> Pixels:
    """RGB on white. A large picture goes band by band, so that it is never copied whole.

    Each band is narrowed to `width`. `scale` does that first anyway, so its result is the same.
    """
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
            f"it is not a readable image ({', '.join(FORMATS)}); it starts {quoted(start)}"
        ) from None


def _orientation(image: Image.Image) -> tuple[bool, int]:
    if image.format == "TIFF":  # Pillow turns these itself.
        return False, 0
    if image.format == "PNG":  # Reading its EXIF decodes it, which would hide errors below.
        image.load()
    try:
        return ORIENTATIONS[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # It has no orientation, or its metadata is damaged, which viewers ignore.
        return False, 0
