"""A bad file gets a 4xx that names its part, and the service lives on."""

import contextlib
import io
import resource
import struct
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beamsplit.errors import InvalidRequest, TooLarge
from beamsplit.media.decode.images import Picture
from beamsplit.media.decode.video import open_clip
from beamsplit.media.plans import Plan, Size
from beamsplit.settings import MIB, MediaSettings
from tests.unit.media.inputs import PARAM, data_url, encode, movie, numbered, png, scene

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF"]


@contextlib.contextmanager
def memory_cap(spare_bytes):
    before = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + spare_bytes
    resource.setrlimit(resource.RLIMIT_AS, (cap, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def patched(data, offset, new):
    return data[:offset] + new + data[offset + len(new) :]


def bombs():
    """Small files that declare a billion pixels."""
    side = 32_000
    jpeg = encode(scene(), "JPEG")
    return [
        png(side, side),
        patched(jpeg, jpeg.index(b"\xff\xc0") + 5, struct.pack(">HH", side, side)),
        patched(encode(scene(), "GIF"), 6, struct.pack("<HH", side, side)),
        patched(encode(scene(), "BMP"), 18, struct.pack("<ii", side, side)),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize("kind", ["image", "video"])
async def test_bad_files_are_refused_under_a_memory_cap(prepare, kind):
    await prepare(data_url(scene()), kind=kind)
    photo = encode(scene(560, 840), "JPEG")
    with memory_cap(400 * MIB):
        for bomb in bombs():
            with pytest.raises(TooLarge, match=r"1,024,000,000 pixels.*; the limit is 120,000,000"):
                await prepare(data_url(bomb), kind=kind)
        with pytest.raises(InvalidRequest, match="cut short"):
            await prepare(data_url(photo[: len(photo) // 2]), kind=kind)
        with pytest.raises(InvalidRequest, match="not a readable"):
            await prepare(data_url(b"<html>Sign in</html>"), kind=kind)
        assert (await prepare(data_url(photo), kind=kind)).tokens == 600


@pytest.mark.parametrize("format", FORMATS)
async def test_a_truncated_file_names_its_part(prepare, format):
    data = encode(scene(280, 280), format)
    with pytest.raises(InvalidRequest) as caught:
        await prepare(data_url(data[: len(data) * 2 // 3]))
    assert caught.value.param == PARAM
    assert caught.value.message.startswith(f"{PARAM}: ")


@pytest.mark.parametrize("format", ["EPS", "PPM", "ICO", "PDF"])
async def test_other_formats_never_reach_a_decoder(prepare, format):
    problem = "it is a PDF, not an image" if format == "PDF" else "not a readable image"
    with pytest.raises(InvalidRequest, match=problem):
        await prepare(data_url(encode(scene(), format)))


async def test_each_limit_is_named_with_what_passed_it(service):
    with pytest.raises(TooLarge, match=r"4,704 pixels \(84x56\); the limit is 4,000"):
        await service(max_pixels=4000)(data_url(scene()))
    with pytest.raises(TooLarge, match="200 bytes; the limit is 100"):
        await service(max_image_bytes=100)(data_url(bytes(200)))
    with pytest.raises(TooLarge, match="200 bytes; the limit is 150"):
        await service(max_video_bytes=150)(data_url(bytes(200)), kind="video")
    with pytest.raises(TooLarge, match="1x9000000; the limit for one side is 65,535"):
        await service()(data_url(png(1, 9_000_000)))


@pytest.fixture(scope="module")
def good_files():
    clips = [movie(map(numbered, range(12)), format=format) for format in ("mp4", "matroska")]
    return [*(encode(scene(), format) for format in FORMATS), *clips]


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=300)
@given(which=st.integers(0, 9), place=st.floats(0, 1), noise=st.binary(min_size=1, max_size=4))
def test_damage_anywhere_gives_pixels_or_a_4xx(good_files, which, place, noise):
    data = patched(good_files[which], int(place**3 * len(good_files[which])), noise)
    plan, limits = Plan(Size(28, 28), Size(28, 28), 1), MediaSettings(max_pixels=10**6)
    with contextlib.suppress(InvalidRequest):
        assert open_clip(io.BytesIO(data), limits).render(plan).shape == (1, 28, 28, 3)
    with contextlib.suppress(InvalidRequest):
        assert Picture(io.BytesIO(data), limits.max_pixels).render(plan).shape == (28, 28, 3)
