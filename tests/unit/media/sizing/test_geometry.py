"""Sizes and token counts, against each family's real processor."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from beamsplit import processing
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Media, MediaPart
from beamsplit.media.plans import Header, Size
from beamsplit.media.sizing.sizer import Sizer
from tests.support.downloads import SMOLVLM
from tests.unit.media.inputs import data_url, encode, model, process, scene

FAMILIES = ["qwen2-vl", "qwen2.5-vl", "llava", "llava-next", "llava-onevision"]
ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False, "size": {"longest_edge": 512}}}

sides = st.integers(1, 40) | st.integers(41, 1500) | st.integers(1501, 20_000)
sizes = st.builds(Size, sides, sides)
rooms = st.integers(-5, 3000) | st.just(16384)
sizer = functools.cache(Sizer)


def plan_image(checkpoint, size, room=16384, image_count=1, **options):
    return sizer(checkpoint).plan(
        MediaPart("image", "", **options), Header(size), room, image_count
    )


def blank(plan, kind="image"):
    frames = (plan.frames + plan.repeats,) if kind == "video" else ()
    return Media(kind, np.zeros((*frames, *plan.canvas, 3), np.uint8), "", plan.tokens, fps=2)


@pytest.mark.parametrize("kind", FAMILIES)
@settings(max_examples=25)
@given(size=sizes, room=rooms, detail=st.sampled_from(["auto", "low"]))
@example(size=Size(1, 1), room=16384, detail="auto")
@example(size=Size(3, 500), room=16384, detail="auto")
@example(size=Size(4, 4), room=16384, detail="auto")
def test_an_image_takes_the_tokens_that_the_processor_makes(kind, size, room, detail):
    plan = plan_image(model(kind), size, room, detail=detail)
    inputs = process(model(kind), blank(plan))
    assert inputs["input_ids"].shape[1] == plan.tokens
    assert plan.size.height <= plan.canvas.height and plan.size.width <= plan.canvas.width
    if "image_grid_thw" in inputs:
        assert (inputs["image_grid_thw"][0, 1:] * 14).tolist() == list(plan.canvas)
    if "image_sizes" in inputs:
        assert inputs["image_sizes"][0].tolist() == list(plan.canvas)


@pytest.mark.parametrize("kind", ["qwen2-vl", "llava-next", "llava-onevision"])
@settings(max_examples=300)
@given(size=sizes, room=rooms)
def test_an_image_fits_its_room_unless_no_size_does(kind, size, room):
    smallest = 4 if kind == "qwen2-vl" else plan_image(model(kind), size, room=0).tokens
    allowed = min(room, processing.image_budget(model(kind)))
    assert plan_image(model(kind), size, room).tokens <= max(allowed, smallest)


@pytest.mark.parametrize("kind", ["qwen2-vl", "llava-next", "llava-onevision"])
@settings(max_examples=300)
@given(size=st.builds(Size, st.integers(200, 8000), st.integers(200, 8000)))
def test_with_no_budget_an_image_costs_what_the_original_would(kind, size):
    checkpoint = model(kind, media={"max_image_tokens": 16384})
    counts = checkpoint.processor._get_num_multimodal_tokens(image_sizes=[list(size)])
    assert plan_image(checkpoint, size).tokens == counts.num_image_tokens[0]


@pytest.mark.parametrize("kind", ["qwen2-vl", "qwen2.5-vl", "llava-onevision"])
@settings(max_examples=15)
@given(size=sizes, frames=st.integers(1, 5000), room=st.integers(200, 2000), listed=st.booleans())
def test_a_clip_fits_its_room_and_takes_the_tokens_that_the_processor_makes(
    kind, size, frames, room, listed
):
    part = MediaPart("video", ("",) if listed else "")
    plan = sizer(model(kind)).plan(part, Header(size, frames, frames / 30), room, 0)
    assert process(model(kind), blank(plan, "video"))["input_ids"].shape[1] == plan.tokens <= room
    assert plan.frames <= frames


@pytest.mark.parametrize("kind", FAMILIES)
async def test_the_model_sees_the_very_values_that_its_processor_would_make(prepare, kind):
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    media = await prepare(data_url(Image.fromarray(noise)), model(kind))
    own = model(kind).processor.image_processor([noise], return_tensors="pt")
    assert torch.equal(process(model(kind), media)["pixel_values"], own["pixel_values"])


@pytest.mark.parametrize("kind", [*FAMILIES[1:], SMOLVLM])
@pytest.mark.parametrize("size", [(1, 1), (26, 28), (18, 4096), (15420, 690), (1, 9000)])
async def test_tiny_and_thin_images_are_padded_or_scaled(prepare, kind, size):
    checkpoint = model(kind, engine_args=ONE_TILE) if kind == SMOLVLM else model(kind)
    media = await prepare(data_url(Image.new("1", size[::-1])), checkpoint)
    assert process(checkpoint, media)["input_ids"].shape[1] == media.tokens
    assert media.pixels.min() == 0


async def test_a_48_megapixel_photo_is_scaled_to_the_budget_the_room_and_the_detail(prepare):
    photo = data_url(encode(Image.new("L", (8000, 6000)), "JPEG"))
    assert (await prepare(photo)).pixels.shape == (840, 1148, 3)
    assert (await prepare(photo, detail="high")).tokens == 1230
    assert (await prepare(photo, detail="low")).tokens == 234
    assert (await prepare(photo, model(media={"max_image_tokens": 300}))).tokens == 300
    assert (await prepare(photo, room=200)).tokens == 192
    assert (await prepare(photo, room=200, detail="low")).tokens == 88


@pytest.mark.parametrize("kind", ["llava-next", "llava-onevision"])
def test_low_detail_takes_fewer_tiles(kind):
    full, low = (plan_image(model(kind), Size(3000, 4000), detail=d) for d in ("auto", "low"))
    assert low.tokens < 0.6 * full.tokens


def test_qwen_honours_a_parts_pixel_bounds_inside_the_budget():
    assert plan_image(model(), Size(560, 560), max_pixels=100 * 784).tokens == 100
    assert plan_image(model(), Size(56, 56), min_pixels=256 * 784).tokens == 256
    assert plan_image(model(), Size(6000, 8000), max_pixels=10**9).tokens == 1230


@pytest.mark.parametrize(
    ("kind", "bounds", "message"),
    [
        ("qwen2-vl", {"min_pixels": 9000, "max_pixels": 4000}, "9000, above max_pixels of 4000"),
        ("qwen2-vl", {"min_pixels": 10**9}, "above the model's budget of 1003520"),
        ("llava", {"max_pixels": 4000}, "takes no min_pixels or max_pixels"),
    ],
)
def test_pixel_bounds_that_cannot_be_honoured_are_refused(kind, bounds, message):
    with pytest.raises(InvalidRequest, match=message):
        plan_image(model(kind), Size(100, 100), **bounds)


@pytest.mark.parametrize(
    "options",
    [
        {"min_pixels": 16 * 784, "max_pixels": 1600 * 784},
        {"images_kwargs": {"size": {"shortest_edge": 16 * 784, "longest_edge": 1600 * 784}}},
    ],
)
def test_the_operators_processor_bounds_become_the_budget(options):
    checkpoint = model(engine_args={"mm_processor_kwargs": options})
    for side, tokens in [(28, 16), (2240, 1600)]:
        plan = plan_image(checkpoint, Size(side, side))
        assert process(checkpoint, blank(plan))["input_ids"].shape[1] == plan.tokens == tokens


def test_onevision_gives_several_images_one_tile_each_except_on_vllm():
    checkpoint, size = model("llava-onevision"), Size(480, 640)
    plan = plan_image(checkpoint, size, image_count=2)
    assert plan.tokens == 730
    assert process(checkpoint, blank(plan), blank(plan))["input_ids"].shape[1] == 2 * 730
    assert plan_image(model("llava-onevision", engine="vllm"), size, image_count=2).tokens == 2929


@pytest.mark.parametrize(("engine_args", "tiles"), [(ONE_TILE, 1), ({}, 13)])
async def test_a_model_with_no_record_is_sized_by_its_own_processor(prepare, engine_args, tiles):
    checkpoint = model(SMOLVLM, engine_args=engine_args)
    media = await prepare(data_url(encode(scene(3000, 4000), "JPEG")), checkpoint)
    assert tuple(process(checkpoint, media)["input_ids"][0].tolist()) == media.expansion
    assert media.tokens == len(media.expansion)
    assert media.expansion.count(checkpoint.placeholder_id("image")) == 64 * tiles
    assert media.pixels[..., 0].size < 2.01 * tiles * 512 * 512


def test_a_model_with_no_record_keeps_to_the_budget_if_smaller_images_cost_less(monkeypatch):
    checkpoint = model(media={"max_image_tokens": 500})
    monkeypatch.setattr(checkpoint, "family", model(SMOLVLM).family)
    assert 200 < plan_image(checkpoint, Size(1000, 1500)).tokens <= 500
    assert plan_image(checkpoint, Size(1000, 1500), detail="low").tokens <= 250


def test_vllm_is_told_how_many_parts_and_how_large_a_clip_to_expect():
    assert processing.limit_mm_per_prompt(model()) == {"image": 64, "video": 4}
    assert processing.limit_mm_per_prompt(model("llava")) == {"image": 64, "video": 0}
    assert (
        processing.limit_mm_per_prompt(model("text"))
        == processing.build_processor_kwargs(model("text"))
        == {}
    )
    assert processing.count_encoder_tokens(model()) == 8192
    assert processing.count_encoder_tokens(model(engine_args={"max_model_len": 2048})) == 2048
    assert processing.count_encoder_tokens(model("llava")) == 0
