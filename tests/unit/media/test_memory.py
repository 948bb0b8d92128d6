"""Decoding keeps to a memory budget, and a large picture is never copied whole."""

import asyncio
import io
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image

from beamsplit.errors import TooLarge
from beamsplit.media.decode import colour, images
from beamsplit.media.decode.images import Picture
from beamsplit.media.decode.memory import MOVIE_BYTES, estimate_clip_bytes, estimate_picture_bytes
from beamsplit.media.plans import Plan, Size
from tests.unit.media.inputs import data_url, encode, movie, numbered, png, scene

# It has room to decode one picture of 280 x 280, but not two.
BUDGET = 800_000


def large(degrees):
    return data_url(scene(280, 280).rotate(degrees))


@pytest.fixture
def decoder(monkeypatch):
    """Holds each decode of a large picture until the test lets one go."""
    state = SimpleNamespace(count=0, started=threading.Semaphore(0), go=threading.Semaphore(0))
    render = Picture.render

    def held(picture, plan):
        if picture.header.size == (280, 280):
            state.count += 1
            state.started.release()
            assert state.go.acquire(timeout=60)
        return render(picture, plan)

    monkeypatch.setattr(Picture, "render", held)
    yield state
    state.go.release(10)


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_large_pictures_take_turns_while_small_and_bad_ones_pass(service, decoder, hangs_up):
    prepare = service(decode_memory_bytes=BUDGET)
    first = asyncio.create_task(prepare(large(0)))
    await asyncio.to_thread(decoder.started.acquire)
    second = asyncio.create_task(prepare(large(90)))
    frames = asyncio.create_task(prepare((data_url(scene()), large(180)), kind="video"))
    if hangs_up:
        first.cancel()
    for width in range(84, 90):
        assert (await prepare(data_url(scene(56, width)))).tokens == 6
    with pytest.raises(TooLarge):
        await prepare(data_url(png(32_000, 32_000)))
    assert decoder.count == 1
    decoder.go.release(3)
    assert (await second).tokens == 100
    assert len((await frames).pixels) == 2


async def test_a_picture_larger_than_the_whole_budget_is_still_decoded(service):
    assert (await service(decode_memory_bytes=1000)(large(0))).tokens == 100


def test_the_estimate_needs_only_a_header():
    assert estimate_picture_bytes(io.BytesIO(png(10_000, 10_000)), 10**8) == 400_000_000
    clip = io.BytesIO(movie(map(numbered, range(3))))
    assert estimate_clip_bytes(clip, 10**8) == 56 * 168 * MOVIE_BYTES
    assert estimate_clip_bytes(io.BytesIO(b"text"), 10**8) == 0


@pytest.mark.parametrize("size", [Size(28, 56), Size(150, 200), Size(300, 90)])
@pytest.mark.parametrize("orientation", [1, 5])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P", "1", "I;16"])
def test_bands_give_the_very_pixels_of_the_whole_picture(monkeypatch, mode, orientation, size):
    noise = np.random.default_rng(0).integers(0, 256, (150, 200, 4), np.uint8)
    deep = Image.fromarray(noise.view(np.uint16)[..., 0])
    image = deep if mode == "I;16" else Image.fromarray(noise).convert(mode)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data, plan = encode(image, exif=exif.tobytes()), Plan(size, size, 1)
    whole = Picture(io.BytesIO(data), 10**8).render(plan)

    heights, flatten = [], colour.flatten
    monkeypatch.setattr(images, "BAND_PIXELS", 200 * 37)
    monkeypatch.setattr(colour, "flatten", lambda b: heights.append(b.height) or flatten(b))
    assert np.array_equal(Picture(io.BytesIO(data), 10**8).render(plan), whole)
    assert heights == [37, 37, 37, 37, 2]
