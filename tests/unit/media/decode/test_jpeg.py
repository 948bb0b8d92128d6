"""JPEGs that viewers show although Pillow refuses them."""

import io

import numpy as np
import pytest
from PIL import Image

from beamsplit.errors import InvalidRequest, TooLarge
from beamsplit.media.decode.images import Picture
from beamsplit.media.plans import Plan, Size
from tests.unit.media.inputs import data_url, difference, encode, scene

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8))
KINDS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 1},
    "optimised": {"optimize": True, "subsampling": 0},
}


def decoded(data, size):
    return Picture(io.BytesIO(data), 10**6).render(Plan(size, size, 1))


@pytest.mark.parametrize("size", [Size(40, 56), Size(10, 14)])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_without_its_end_marker_gives_the_same_pixels(kind, mode, size):
    for picture in (NOISE, scene(40, 56), Image.new("RGB", (56, 40), "white")):
        data = encode(picture.convert(mode), "JPEG", **KINDS[kind])
        for missing in (1, 2):
            assert np.array_equal(decoded(data[:-missing], size), decoded(data, size))


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_lacks_more_is_refused_wherever_it_is_cut(kind):
    data = encode(NOISE.resize((24, 24)), "JPEG", **KINDS[kind])
    for length in range(3, len(data) - 3):
        with pytest.raises(InvalidRequest):
            decoded(data[:length], Size(24, 24))


@pytest.mark.parametrize("kind", ["image", "video"])
@pytest.mark.parametrize(("format", "ending"), [("JPEG", 2), ("PNG", 12), ("GIF", 1)])
async def test_no_format_needs_its_last_marker(prepare, format, ending, kind):
    data = encode(scene(), format, progressive=True)
    whole = await prepare(data_url(data), kind=kind)
    assert (await prepare(data_url(data[:-ending]), kind=kind)).digest == whole.digest


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
async def test_a_jpeg_over_the_limit_is_read_at_a_scale_within_it(service, monkeypatch):
    sizes, render = [], Picture.render_frame
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr(
        Picture, "render_frame", lambda p, plan: sizes.append(p.image.size) or render(p, plan)
    )
    prepare, photo = service(max_pixels=120_000), scene(392, 588)
    assert difference((await prepare(data_url(encode(photo, "JPEG")))).pixels, photo) < 2
    assert sizes == [(294, 196)]
    with pytest.raises(TooLarge, match="230,496 pixels"):
        await prepare(data_url(photo))
    with pytest.raises(TooLarge, match=r"250,000 pixels.*limit is 120,000.*240,000 for a JPEG"):
        await prepare(data_url(encode(scene(500, 500), "JPEG")))
