"""Repeats are nearly free, and one slow image holds up nothing else."""

import asyncio
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from PIL import ImageOps

from beamsplit.errors import InvalidRequest, Unavailable
from beamsplit.media.decode.images import Picture
from tests.unit.media.inputs import data_url, encode, model, scene

SLOW = data_url(scene(140, 140))


@pytest.fixture
def decoder(monkeypatch):
    """Counts decodes, and holds those of `SLOW` until the test lets them go."""
    state = SimpleNamespace(count=0, started=threading.Event(), release=threading.Event())
    render = Picture.render

    def watched(picture, plan):
        state.count += 1
        if picture.header.size == (140, 140):
            state.started.set()
            assert state.release.wait(60)
        return render(picture, plan)

    monkeypatch.setattr(Picture, "render", watched)
    yield state
    state.release.set()


async def test_a_repeat_is_not_decoded_even_as_the_room_shrinks(prepare, decoder):
    first = await prepare(data_url(scene()), room=4000)
    again = await prepare(data_url(scene()), room=3000, image_count=2, param="messages[4]")
    assert (first.cached, again.cached, decoder.count) == (False, True, 1)
    assert again.digest == first.digest


async def test_the_digest_follows_content_and_geometry_not_spelling(prepare):
    async def digest(*arguments, **options):
        return (await prepare(*arguments, **options)).digest

    url = data_url(scene(112, 112))
    assert await digest(url) == await digest(data_url(encode(scene(112, 112), "BMP")))
    digests = {
        await digest(url),
        await digest(data_url(ImageOps.mirror(scene(112, 112)))),
        await digest(url, room=4),
        await digest(url, model("llava-onevision"), image_count=1),
        await digest(url, model("llava-onevision"), image_count=2),
        await digest((url, url), kind="video", fps=1),
        await digest((url, url), kind="video", fps=2),
    }
    assert len(digests) == 7


async def test_the_cache_is_bounded_in_bytes_and_drops_the_stalest(service):
    prepare = service(cache_bytes=int(2.5 * 280 * 280 * 3))
    a, b, c = (data_url(scene(280, 280).rotate(degrees)) for degrees in (0, 90, 180))
    hits = [(await prepare(url)).cached for url in (a, b, a, c, a, b)]
    assert hits == [False, False, True, False, True, False]


async def test_the_cache_can_be_turned_off(service):
    prepare = service(cache_bytes=0)
    assert [(await prepare(data_url(scene()))).cached for _ in range(2)] == [False, False]


async def test_a_slow_image_does_not_stall_others(prepare, decoder):
    slow = asyncio.create_task(prepare(SLOW))
    await asyncio.to_thread(decoder.started.wait)
    assert (await prepare(data_url(scene()))).tokens == 6
    assert not slow.done()
    decoder.release.set()
    assert (await slow).tokens == 25


async def test_a_repeat_is_answered_while_every_decoder_is_busy(service, decoder):
    prepare = service(decode_threads=1)
    await prepare(data_url(scene()))
    slow = asyncio.create_task(prepare(SLOW))
    await asyncio.to_thread(decoder.started.wait)
    assert (await prepare(data_url(scene()))).cached
    decoder.release.set()
    await slow


async def test_simultaneous_repeats_share_a_decode_that_outlives_its_first_caller(prepare, decoder):
    first = asyncio.create_task(prepare(SLOW))
    await asyncio.to_thread(decoder.started.wait)
    second = asyncio.create_task(prepare(SLOW))
    for _ in range(3):  # Enough turns of the loop and its threads for the second to join.
        await prepare(data_url(scene()))
    first.cancel()
    decoder.release.set()
    assert (await second).cached
    assert decoder.count == 2


async def test_simultaneous_faults_each_name_their_own_part(prepare):
    calls = [prepare(data_url(b"text"), param=param) for param in ("first", "second")]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(error, InvalidRequest) for error in errors)
    assert [error.param for error in errors] == ["first", "second"]


async def test_a_model_whose_processor_is_missing_leaves_the_others_alone(prepare):
    with pytest.raises(Unavailable, match="'tiny' cannot take images: it has no image processor"):
        await prepare(data_url(scene()), model("text"))
    assert (await prepare(data_url(scene()))).tokens == 6


def test_what_the_ingress_and_the_builder_import_is_light():
    script = (
        "import sys, beamsplit.families, beamsplit.media.routing, beamsplit.processing;"
        "print({'torch', 'transformers', 'PIL', 'av'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
