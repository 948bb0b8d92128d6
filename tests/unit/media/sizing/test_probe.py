"""Families that are sized by measuring their processor keep to their budgets."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beamsplit.generation import Media, MediaPart
from beamsplit.media.plans import Header, Size
from beamsplit.processing import run_processor
from tests.unit.media.inputs import counting_movie, model, numbers
from tests.unit.media.sizing.test_geometry import plan_image, sizer, sizes

PHOTO = Size(3000, 4000)


@pytest.mark.parametrize("kind", ["mistral3", "llama4", "internvl"])
@pytest.mark.parametrize("room", [300, 1500])
def test_a_photo_shrinks_to_its_room_and_uses_much_of_it(kind, room):
    plan = plan_image(model(kind), PHOTO, room)
    assert room / 3 < plan.tokens <= room < plan_image(model(kind), PHOTO).tokens
    assert plan.size.aspect == pytest.approx(PHOTO.aspect, rel=0.01)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4"])
def test_detail_is_kept_where_a_smaller_image_would_cost_as_much(kind):
    assert plan_image(model(kind), PHOTO, detail="low") == plan_image(model(kind), PHOTO)


@pytest.mark.parametrize("kind", ["qwen3-vl", "gemma4", "internvl", "smolvlm2"])
@settings(max_examples=5)
@given(size=sizes, frames=st.integers(1, 50_000), room=st.integers(300, 1000))
def test_a_clip_and_its_timestamps_fit_the_room(kind, size, frames, room):
    plan = sizer(model(kind)).plan(
        MediaPart("video", ""), Header(size, frames, frames / 30), room, 0
    )
    pixels = np.zeros((plan.frames + plan.repeats, *plan.canvas, 3), np.uint8)
    inputs, (span,) = run_processor(model(kind), [Media("video", pixels, "", 0, fps=plan.fps)])
    assert tuple(inputs["input_ids"][0, span].tolist()) == plan.expansion
    assert len(plan.expansion) == plan.tokens <= room
    assert plan.frames <= frames


async def test_each_frame_is_stamped_with_its_own_time_in_the_clip(prepare):
    checkpoint = model("gemma4")
    media = await prepare(counting_movie(91, fps=1), checkpoint, "video", max_frames=4)
    text = checkpoint.tokenizer.decode(media.expansion, skip_special_tokens=True)
    assert numbers(media) == [0, 30, 60, 90]
    assert text.split() == ["00:00", "00:30", "01:00", "01:30"]
