"""Converts any of Pillow's modes and colour profiles to 8-bit sRGB on a white background."""

import functools
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

Pixels = NDArray[np.uint8]
DEEP_GREY = ("I;16", "I;16B", "I;16L", "I;16N", "I", "F")
MAX_PROFILE_BYTES = 4 * 1024 * 1024
# Pillow scales a PNG's samples to 8 bits, but not the colour that stands for "transparent".
PNG_KEY_SCALES = {"L;2": 85, "L;4": 17}


def repair_png_key(image: Image.Image, raw_mode: str) -> None:
    key = image.info.get("transparency")
    if isinstance(key, int) and raw_mode in PNG_KEY_SCALES:
        image.info["transparency"] = min(255, key * PNG_KEY_SCALES[raw_mode])
    elif isinstance(key, tuple) and raw_mode == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in key)


def flatten(image: Image.Image) -> Image.Image:
    """Makes an opaque RGB image. `to_srgb` applies an RGB profile later, on fewer pixels."""
    profile = image.info.get("icc_profile")
    if image.mode in DEEP_GREY:
        image = _to_eight_bit_grey(image)
    if image.has_transparency_data:
        layer = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
        image = Image.new(layer.mode.removesuffix("A"), layer.size, "white")
        image.paste(layer, mask=layer)
    if image.mode == "RGB":
        return image
    transform = _transform(profile, image.mode) if image.mode in ("L", "CMYK") else None
    return transform.apply(image) if transform else image.convert("RGB")


def to_srgb(pixels: Pixels, profile: object) -> Pixels:
    transform = _transform(profile, "RGB")
    return np.asarray(transform.apply(Image.fromarray(pixels))) if transform else pixels


def _to_eight_bit_grey(image: Image.Image) -> Image.Image:
    samples = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    white = 65535.0
    if image.mode in ("I", "F"):  # These modes have no fixed range, so guess it from the peak.
        peak = float(samples.max())
        white = next(top for top in (1, 255, 65535, peak) if peak <= top)
    if (key := image.info.get("transparency")) is not None:
        samples[samples == key] = white
    samples *= 255 / white
    return Image.fromarray(samples.round(out=samples).clip(0, 255, out=samples).astype(np.uint8))


def _transform(profile: object, mode: str) -> ImageCms.ImageCmsTransform | None:
    usable = isinstance(profile, bytes) and 0 < len(profile) <= MAX_PROFILE_BYTES
    return _build_transform(profile, mode) if usable else None


@functools.lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Builds the transform from a colour profile to sRGB.

    Returns None for a profile that is sRGB already, is damaged, or describes another mode."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    swatch = Image.frombytes(mode, (16, 16), np.random.default_rng(0).bytes(256 * len(mode)))
    change = np.asarray(transform.apply(swatch), int) - np.asarray(swatch.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
