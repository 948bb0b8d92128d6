"""A generation's token ids and pixels, in the form that vLLM takes. It needs no vLLM."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from PIL import Image

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Generation, Media
from beamsplit.placeholders import expand_ids
from beamsplit.processing import build_processor_kwargs, build_video_metadata


def build_tokens_prompt(checkpoint: Checkpoint, generation: Generation) -> Any:
    """Builds a `TokensPrompt`, whose placeholders vLLM expands itself."""
    prompt: dict[str, Any] = {}
    if salt := generation.sampling.cache_salt:
        prompt["cache_salt"] = salt
    if checkpoint.family.frames_as_images and any(m.kind == "video" for m in generation.media):
        prompt["mm_processor_kwargs"] = _make_frame_options(checkpoint, generation)
        generation = _convert_frames_to_images(checkpoint, generation)
    for item in generation.media:
        value = _convert_pixels(checkpoint, item)
        prompt.setdefault("multi_modal_data", {}).setdefault(item.kind, []).append(value)
        prompt.setdefault("multi_modal_uuids", {}).setdefault(item.kind, []).append(item.digest)
    return prompt | {"prompt_token_ids": generation.context_ids}


def _convert_pixels(checkpoint: Checkpoint, item: Media) -> object:
    if item.kind == "video":
        return item.pixels, build_video_metadata(item)
    return Image.fromarray(item.pixels) if checkpoint.family.pil_images else item.pixels


def _make_frame_options(checkpoint: Checkpoint, generation: Generation) -> dict[str, Any]:
    """Makes the image processor treat frames as the video processor does."""
    splits = checkpoint.processor.image_processor.do_image_splitting
    if not build_processor_kwargs(checkpoint).get("do_image_splitting", splits):
        return {}
    # vLLM takes one set of options for all the images of a prompt.
    if any(item.kind == "image" for item in generation.media):
        raise InvalidRequest(
            "This model takes images or clips, but not both in one chat, "
            "unless the operator sets do_image_splitting to false in its mm_processor_kwargs.",
            "messages",
        )
    return {"do_image_splitting": False, "size": dict(checkpoint.processor.video_processor.size)}


def _convert_frames_to_images(checkpoint: Checkpoint, generation: Generation) -> Generation:
    """Writes out the text of each clip, with an image's placeholder for each frame."""
    placeholder = checkpoint.placeholder_id("image")
    assert placeholder is not None

    def text_and_placeholders(clip: Media) -> Iterator[int]:
        for is_frame, run in groupby(clip.expansion, checkpoint.marker_ids.__contains__):
            yield from [placeholder] if is_frame else run

    written, images = [], []
    for item in generation.media:
        if item.kind == "image":
            written.append(replace(item, expansion=(placeholder,)))
            images.append(item)
        else:
            written.append(replace(item, expansion=tuple(text_and_placeholders(item))))
            frames = enumerate(item.pixels)
            images += (Media("image", frame, f"{item.digest}-{n}", 0) for n, frame in frames)
    token_ids = expand_ids(checkpoint, generation.token_ids, written)
    return replace(generation, token_ids=tuple(token_ids), media=tuple(images))
