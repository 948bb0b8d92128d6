"""How to call a model's processor. Engines and the media tier share this, so that sizes agree."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from beamsplit.checkpoint import Checkpoint
from beamsplit.families import Geometry
from beamsplit.generation import Media

PIXEL_BOUNDS = ("size", "min_pixels", "max_pixels")
SCOPES = ("images_kwargs", "videos_kwargs")


def build_processor_kwargs(checkpoint: Checkpoint) -> dict[str, Any]:
    """Builds the options for transformers' processor, and for vLLM's `mm_processor_kwargs`."""
    options = dict(checkpoint.settings.engine_args.get("mm_processor_kwargs") or {})
    if _counts_patches(checkpoint):
        # The operator's bounds are part of the budget, which the media tier has applied.
        options = _drop_bounds(options)
        cell_area = cell_side(checkpoint) ** 2
        largest = image_budget(checkpoint) * cell_area
        size = {"shortest_edge": cell_area, "longest_edge": largest}
        if (checkpoint.family.geometry or Geometry).timestamps:
            # Qwen3-VL's bound on a clip is for all its frames together.
            frames = checkpoint.model_config.vision_config.temporal_patch_size
            whole_clip = checkpoint.settings.media.max_video_tokens * cell_area * frames
            sizes = {"images_kwargs": size, "videos_kwargs": size | {"longest_edge": whole_clip}}
            options |= {key: options.get(key, {}) | {"size": sizes[key]} for key in SCOPES}
        else:
            options["size"] = size
    if checkpoint.family.video:
        options["do_sample_frames"] = False
    return options


def run_processor(
    checkpoint: Checkpoint, media: Sequence[Media], options: Mapping[str, Any] = {}
) -> tuple[Any, list[slice]]:
    """Processes media with a separator around each item, and finds each item's `input_ids`."""
    processor, family = checkpoint.processor, checkpoint.family
    tokenizer, arguments = processor.tokenizer, build_processor_kwargs(checkpoint) | dict(options)
    if family.frames_are_tiles and "size" not in arguments:
        tile = {"size": dict(processor.image_processor.size)}
        arguments["videos_kwargs"] = tile | arguments.get("videos_kwargs", {})
    text = tokenizer.eos_token
    for item in media:
        token = checkpoint.placeholder_tokens.get(item.kind)
        token = token or tokenizer.convert_ids_to_tokens(checkpoint.placeholder_id(item.kind))
        wrapper = checkpoint.video_wrapper if item.kind == "video" else []
        wrapped = token.join(tokenizer.convert_ids_to_tokens(wrapper))
        text += (wrapped or token) + tokenizer.eos_token
    arguments |= build_processor_inputs(media)
    inputs = processor(text=[text], add_special_tokens=False, return_tensors="pt", **arguments)
    separators = (inputs["input_ids"][0] == tokenizer.eos_token_id).nonzero().flatten().tolist()
    return inputs, [slice(start + 1, end) for start, end in pairwise(separators)]


def build_processor_inputs(media: Sequence[Media]) -> dict[str, Any]:
    """Turns one prompt's media into keyword arguments for a transformers processor."""
    # The lists are nested, or some processors take each item for a separate prompt's.
    inputs: dict[str, Any] = {}
    if images := [item.pixels for item in media if item.kind == "image"]:
        inputs["images"] = [images]
    if clips := [item for item in media if item.kind == "video"]:
        inputs["videos"] = [[clip.pixels for clip in clips]]
        inputs["video_metadata"] = [build_video_metadata(clip) for clip in clips]
    return inputs


def build_video_metadata(media: Media) -> dict[str, Any]:
    """Describes the sampled frames as a whole clip. vLLM takes `(media.pixels, this)`."""
    frames = len(media.pixels)
    return {"total_num_frames": frames, "fps": media.fps, "frames_indices": list(range(frames))}


def limit_mm_per_prompt(checkpoint: Checkpoint) -> dict[str, int]:
    budget, family = checkpoint.settings.media, checkpoint.family
    if not family.images:
        return {}
    if family.frames_as_images:
        return {"image": budget.max_images + budget.max_videos * budget.max_frames, "video": 0}
    return {"image": budget.max_images, "video": budget.max_videos if family.video else 0}


def count_encoder_tokens(checkpoint: Checkpoint) -> int:
    """Counts the encoder tokens that a clip needs.

    vLLM's default covers any image, but not any clip."""
    if not limit_mm_per_prompt(checkpoint).get("video"):
        return 0
    return min(checkpoint.settings.media.max_video_tokens, checkpoint.max_model_len)


def image_budget(checkpoint: Checkpoint) -> int:
    """Returns the most tokens that one image may take, where the model has a choice."""
    budget = checkpoint.settings.media.max_image_tokens
    default = (checkpoint.family.geometry or Geometry).image_tokens
    if not _counts_patches(checkpoint):
        return budget or default
    cell_area = cell_side(checkpoint) ** 2
    if stated := _read_stated_bound(checkpoint, "max_pixels", "longest_edge"):
        return max(1, min(stated // cell_area, budget or stated))
    own: int = checkpoint.processor.image_processor.size["longest_edge"] // cell_area
    return budget or min(default, own)


def min_image_tokens(checkpoint: Checkpoint) -> int:
    """Returns how many cells a Qwen model enlarges a small image to."""
    own: int = checkpoint.processor.image_processor.size["shortest_edge"]
    pixels = _read_stated_bound(checkpoint, "min_pixels", "shortest_edge") or own
    return max(1, min(pixels // cell_side(checkpoint) ** 2, image_budget(checkpoint)))


def cell_side(checkpoint: Checkpoint) -> int:
    vision = checkpoint.model_config.vision_config
    return int(vision.patch_size * vision.spatial_merge_size)


def _counts_patches(checkpoint: Checkpoint) -> bool:
    return getattr(checkpoint.family.geometry, "layout", None) == "patches"


def _read_stated_bound(checkpoint: Checkpoint, key: str, size_key: str) -> int | None:
    options = checkpoint.settings.engine_args.get("mm_processor_kwargs") or {}
    options = options | options.get("images_kwargs", {})
    bound: int | None = options.get(key) or options.get("size", {}).get(size_key)
    return bound


def _drop_bounds(options: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _drop_bounds(value) if key in SCOPES else value
        for key, value in options.items()
        if key not in PIXEL_BOUNDS
    }
