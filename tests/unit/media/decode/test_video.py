"""Clips: which frames are taken, how they look, and what they cost."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText

from beamsplit.errors import InvalidRequest, TooLarge
from tests.unit.media.inputs import (
    counting_movie,
    data_url,
    difference,
    encode,
    model,
    movie,
    numbered,
    numbers,
    process,
    scene,
)


def frame_list(count):
    return tuple(data_url(Image.fromarray(numbered(index))) for index in range(count))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"g": "12", "bf": "3", "x264-params": "open-gop=1:scenecut=0:b-adapt=0"},
        {"container": {"movflags": "frag_keyframe+empty_moov"}},
        {"format": "mov", "codec": "libx265", "x265-params": "keyint=12:log-level=none"},
        {"format": "webm", "codec": "libvpx-vp9", "container": {"live": "1"}},
        {"format": "mpegts", "g": "12"},
        {"format": "avi", "codec": "mpeg4"},
    ],
    ids=["mp4", "open GOP", "fragments", "hevc", "webm with no length", "ts", "avi"],
)
async def test_frames_are_evenly_spaced_from_first_to_last(prepare, options):
    media = await prepare(counting_movie(50, **options), kind="video")
    assert numbers(media) == [0, 5, 11, 16, 22, 27, 33, 38, 44, 49]
    assert media.fps == pytest.approx(2)
    assert media.tokens == 5 * 2 * 6


async def test_fps_and_the_frame_caps_set_the_count(prepare):
    clip = counting_movie(100)

    async def count(checkpoint=None, **options):
        return len((await prepare(clip, checkpoint, "video", **options)).pixels)

    assert await count() == 20
    assert await count(fps=1) == 10
    assert await count(fps=0.01) == 4
    assert await count(fps=1e300) == 64
    assert await count(max_frames=7) == 6
    assert await count(model(media={"max_frames": 8}), max_frames=50) == 8


async def test_a_nine_frame_clip_asked_for_sixteen_is_clamped(prepare):
    clip, ask = counting_movie(9, fps=9), {"kind": "video", "fps": 16, "max_frames": 16}
    assert numbers(await prepare(clip, **ask)) == [0, 1, 2, 3, 5, 6, 7, 8]
    assert len((await prepare(clip, model("llava-onevision"), **ask)).pixels) == 9


async def test_a_single_frame_is_a_clip(prepare):
    for source in (counting_movie(1), data_url(scene()), frame_list(1)):
        assert len((await prepare(source, kind="video")).pixels) == 2


async def test_a_frame_that_is_held_is_sampled_for_as_long(prepare):
    clip = counting_movie(12, times=[0, 1, 2, 3, 4, 5, 55, 56, 57, 58, 59, 60], bf="0")
    assert numbers(await prepare(clip, kind="video", max_frames=4)) == [0, 5, 5, 11]


async def test_an_animation_keeps_its_own_time(prepare):
    first, *rest = (Image.fromarray(numbered(index)) for index in range(31))
    for format in ("GIF", "WEBP"):
        data = encode(first, format, save_all=True, append_images=rest, duration=[100] * 31)
        media = await prepare(data_url(data), kind="video")
        assert numbers(media) == [0, 6, 12, 18, 24, 30]
        assert media.fps == pytest.approx(6 / 3.1)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
async def test_rotation_and_mirroring_are_honoured(prepare, degrees, mirrored):
    stored = (ImageOps.mirror(scene()) if mirrored else scene()).rotate(-degrees, expand=True)
    clip = movie([stored] * 4, prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    assert difference((await prepare(data_url(clip), kind="video")).pixels[0], scene()) < 5


async def test_an_odd_angle_tilts_the_frame_within_its_size(prepare):
    clip = movie([scene()] * 4, prepare=lambda stream: stream.set_display_rotation(30))
    shown = (await prepare(data_url(clip), kind="video")).pixels[0]
    assert difference(shown, scene().rotate(30)) < 5


async def test_pixels_that_are_not_square_are_stretched(prepare):
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    clip = movie([scene(56, 42)] * 4, prepare=anamorphic)
    assert difference((await prepare(data_url(clip), kind="video")).pixels[0], scene()) < 5


async def test_an_hour_long_clip_is_sampled_whole_and_never_held(prepare):
    clip = counting_movie(3600, fps=1, g="30", preset="ultrafast")
    await prepare(data_url(scene()))
    tracemalloc.start()
    media = await prepare(clip, kind="video")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.abs(numbers(media) - np.linspace(0, 3599, 64)).max() <= 30
    assert len(set(numbers(media))) == 64
    assert peak < 3600 * numbered(0).nbytes / 10


async def test_a_clip_gives_up_size_and_then_frames_to_fit(prepare):
    clip = data_url(movie([scene(448, 448)] * 16, fps=2, preset="ultrafast"))
    shapes = [(await prepare(clip, kind="video", room=r)).pixels.shape for r in (9000, 800, 128)]
    assert shapes == [(16, 448, 448, 3), (16, 280, 280, 3), (4, 224, 224, 3)]


async def test_a_list_of_frames_keeps_its_order_and_repeats_an_odd_last_one(prepare):
    media = await prepare(frame_list(5), kind="video", fps=4)
    assert numbers(media) == [0, 1, 2, 3, 4, 4]
    assert media.fps == 4


async def test_a_list_longer_than_the_cap_is_sampled(prepare):
    media = await prepare(frame_list(10), kind="video", max_frames=4)
    assert numbers(media) == [0, 3, 6, 9]
    assert media.fps == pytest.approx(0.8)


@pytest.mark.parametrize("bad", ["ftp://frame", "data:;base64,!", data_url(b"text")])
async def test_a_bad_frame_is_named(prepare, bad):
    with pytest.raises(InvalidRequest, match=r"content\[1\]: frame 2: "):
        await prepare((*frame_list(2), bad), kind="video")


async def test_each_limit_on_a_clip_is_named(service):
    with pytest.raises(InvalidRequest, match="list of frames is empty"):
        await service()((), kind="video")
    with pytest.raises(TooLarge, match="lists 3 frames; the limit is 2"):
        await service(max_listed_frames=2)(frame_list(3), kind="video")
    with pytest.raises(TooLarge, match=r"lasts 2e\+09 s; the limit is 10800 s"):
        await service()(frame_list(2), kind="video", fps=1e-9)
    with pytest.raises(TooLarge, match="lasts 2 s; the limit is 1 s"):
        await service(max_video_s=1)(counting_movie(20), kind="video")
    with pytest.raises(TooLarge, match="longer to decode than the limit"):
        await service(video_timeout_s=1e-9)(counting_movie(20), kind="video")
    with pytest.raises(InvalidRequest, match="5,000"):
        await service(max_pixels=5000)(counting_movie(20), kind="video")


async def test_a_truncated_clip_is_refused(prepare):
    noise = np.random.default_rng(0).integers(0, 256, (20, 56, 56, 3), np.uint8)
    for container in ({}, {"movflags": "frag_keyframe+empty_moov"}):
        data = movie(noise, container=container)
        with pytest.raises(InvalidRequest, match=r"not a readable clip|cut short"):
            await prepare(data_url(data[: len(data) // 2]), kind="video")


async def test_a_playlist_is_not_followed(prepare, tmp_path, monkeypatch):
    (tmp_path / "own.ts").write_bytes(movie(map(numbered, range(10)), format="mpegts"))
    monkeypatch.chdir(tmp_path)
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/own.ts\n#EXT-X-ENDLIST\n"
    for playlist in (hls, "ffconcat version 1.0\nfile own.ts\n"):
        with pytest.raises(InvalidRequest, match="not a readable clip"):
            await prepare(data_url(playlist.encode()), kind="video")


async def test_another_model_says_that_it_takes_no_video(prepare):
    with pytest.raises(InvalidRequest, match="this model takes no video"):
        await prepare(counting_movie(4), model("llava-next"), "video")


async def test_qwen2_5_is_told_the_sampled_rate(prepare):
    media = await prepare(counting_movie(80), model("qwen2.5-vl"), "video", fps=0.5)
    assert process(model("qwen2.5-vl"), media)["second_per_grid_ts"].tolist() == [4]


async def test_greedy_tokens_are_those_of_transformers_on_the_same_frames(prepare):
    checkpoint = model()
    weights = AutoModelForImageTextToText.from_pretrained(checkpoint.folder)
    frames = np.random.default_rng(0).integers(0, 256, (10, 100, 150, 3), np.uint8)

    def lossless(stream):
        stream.pix_fmt = "bgr0"

    def greedy(inputs):
        return weights.generate(**inputs, do_sample=False, max_new_tokens=8)

    def own(chosen):
        videos = [frames[chosen]]
        return checkpoint.processor(text="<|video_pad|>", videos=videos, return_tensors="pt")

    clip = data_url(movie(frames, format="matroska", codec="ffv1", prepare=lossless))
    ours = greedy(process(checkpoint, await prepare(clip, kind="video")))
    assert torch.equal(ours, greedy(own([0, 3, 6, 9])))
    assert not torch.equal(ours, greedy(own([1, 3, 6, 8])))
