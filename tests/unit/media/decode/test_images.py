"""Any real picture comes out upright, in sRGB, on white."""

import io
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from beamsplit.media.decode.images import Picture
from beamsplit.media.plans import Plan
from tests.unit.media.inputs import data_url, difference, encode, png, scene

# How each EXIF orientation stores an upright picture.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def unscaled(data):
    picture = Picture(io.BytesIO(data), max_pixels=10**8)
    return picture.render(Plan(picture.header.size, picture.header.size, tokens=1))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
async def test_every_exif_orientation_is_upright_before_sizing(prepare, format, orientation):
    upright = scene(112, 168)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = upright.transpose(STORED[orientation]) if orientation in STORED else upright
    media = await prepare(data_url(encode(stored, format, exif=exif.tobytes())), room=6)
    assert difference(media.pixels, scene(56, 84)) < 5


async def test_the_public_exif_photos_all_come_out_upright(prepare, public_data):
    paths = sorted((public_data / "exif").glob("*.jpg"))
    assert len(paths) == 8
    for path in paths:
        media = await prepare(data_url(path.read_bytes()), room=100)
        with Image.open(paths[0]) as upright:
            assert difference(media.pixels, upright.resize(media.pixels.shape[1::-1])) < 4, path


def test_all_of_pngsuite_decodes_as_ffmpeg_decodes_it(public_data):
    paths = sorted((public_data / "pngsuite").glob("*.png"))
    assert len(paths) > 100
    for path in paths:
        with av.open(path) as container:
            frame = next(container.decode(video=0))
        if frame.format.name.endswith("be"):
            rgba = frame.to_ndarray(format="rgba64le") / 65535
        elif frame.format.name == "pal8":
            indices, argb = frame.to_ndarray()
            rgba = np.roll(argb, -1, axis=1)[indices] / 255
        else:
            rgba = frame.to_ndarray(format="rgba") / 255
        on_white = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
        assert np.abs(unscaled(path.read_bytes()) - on_white).max() < 2.5, path


def transparent_grounds():
    ink = np.zeros((56, 84), np.uint8)
    ink[20:30] = 1
    yield "RGBA", encode(Image.fromarray(np.dstack([ink * 0] * 3 + [ink * 255])))
    yield "LA", encode(Image.fromarray(np.dstack([ink * 0, ink * 255])))
    palette = Image.fromarray(ink)
    palette.putpalette([0, 0, 0, 1, 1, 1])
    yield "palette", encode(palette, transparency=0)
    yield "GIF", encode(palette, "GIF", transparency=0)
    yield "grey tRNS", encode(Image.fromarray(ink), transparency=0)
    yield "RGB tRNS", encode(Image.fromarray(ink).convert("RGB"), transparency=(0, 0, 0))
    yield "16-bit tRNS", encode(Image.fromarray(ink.astype(np.uint16)), transparency=0)


@pytest.mark.parametrize("data", [pytest.param(d, id=name) for name, d in transparent_grounds()])
async def test_dark_text_on_a_transparent_ground_is_composited_on_white(prepare, data):
    pixels = (await prepare(data_url(data))).pixels
    assert pixels[:20].min() == 255
    assert pixels[20:30].max() <= 1


def test_the_transparent_grey_of_a_four_bit_png_is_white():
    row = zlib.compress(b"\0\x50")
    data = png(2, 1, depth=4, chunks=[(b"tRNS", struct.pack(">H", 5)), (b"IDAT", row)])
    assert unscaled(data)[0, :, 0].tolist() == [255, 0]


@pytest.mark.parametrize(
    ("format", "dtype", "white"),
    [
        ("PNG", np.uint16, 65535),
        ("TIFF", np.uint16, 65535),
        ("TIFF", np.int32, 65535),
        ("TIFF", np.float32, 1),
    ],
)
def test_deep_grey_is_scaled_not_clipped(format, dtype, white):
    ramp = np.tile(np.linspace(0, 1, 256), (8, 1))
    pixels = unscaled(encode(Image.fromarray((ramp * white).astype(dtype)), format))
    assert pixels[0, :, 1].tolist() == list(range(256))


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_is_converted(format):
    assert difference(unscaled(encode(scene().convert("CMYK"), format)), scene()) < 3


@pytest.mark.parametrize(("format", "mode"), [("JPEG", "RGB"), ("PNG", "RGBA"), ("WEBP", "RGB")])
def test_an_embedded_profile_is_converted_to_srgb(format, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    pixels = unscaled(encode(scene().convert(mode), format, icc_profile=swapped))
    assert difference(pixels, np.asarray(scene())[..., ::-1]) < 4


def test_damaged_metadata_is_ignored():
    data = encode(scene(), "JPEG", icc_profile=b"nonsense", exif=b"Exif\0\0nonsense")
    assert difference(unscaled(data), scene()) < 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF"])
async def test_each_format_is_decoded(prepare, format):
    media = await prepare(data_url(encode(scene(), format)))
    assert difference(media.pixels, scene()) < 5


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "AVIF", "HEIF", "TIFF", "MPO"])
async def test_several_frames_are_the_first_as_an_image_and_all_as_a_video(prepare, format):
    frames = [scene(), ImageOps.mirror(scene())]
    url = data_url(encode(frames[0], format, save_all=True, append_images=frames[1:], duration=250))
    if format != "TIFF":  # Its frames are the pages of a scan, so it must be sent as a file.
        assert difference((await prepare(url)).pixels, frames[0]) < 5
    assert difference((await prepare(url, kind="video")).pixels, np.stack(frames)) < 5


def test_pillows_own_limit_refuses_no_image_that_ours_allows(monkeypatch):
    """An Office file's pictures are opened in a worker, where nothing else has raised it."""
    data = encode(scene(112, 112))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert Picture(io.BytesIO(data), max_pixels=112 * 112).header.size == (112, 112)
