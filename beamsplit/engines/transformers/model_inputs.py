"""Builds a transformers model's input from token ids and pixels, through its own processor."""

import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import BatchFeature

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import InvalidRequest, quote
from beamsplit.generation import Generation, Media
from beamsplit.placeholders import expand_runs, find_marked_span
from beamsplit.processing import run_processor


def build_model_inputs(checkpoint: Checkpoint, generation: Generation) -> Any:
    """Builds the model's inputs for a prompt.

    The processor sees only the media. Its tokens are then put among the prompt's."""
    if not generation.media:
        return BatchFeature({"input_ids": torch.tensor([generation.context_ids])})
    if checkpoint.family.model_inputs:
        return pkgutil.resolve_name(checkpoint.family.model_inputs)(checkpoint, generation)

    try:
        inputs, spans = _process(checkpoint, generation.media)
    except ValueError as error:  # OneVision's clips, for example, must all be equally long.
        raise InvalidRequest(
            "The model's processor cannot take these images and clips together; give every clip "
            f"as many frames, or send fewer. It says: {quote(str(error), 200)}",
            "messages",
        ) from error
    processed = inputs["input_ids"][0].tolist()
    media = [
        replace(item, expansion=tuple(processed[span]))
        for item, span in zip(generation.media, spans, strict=True)
    ]
    runs = expand_runs(checkpoint, generation.token_ids, media)
    runs[-1] += generation.progress.token_ids

    # Masks and token types follow the ids. Text takes the value of the separator in its place.
    origins = [spans[0].start - 1] * len(runs[0])
    for item, span, text in zip(media, spans, runs[2::2], strict=True):
        origins += range(span.start, span.stop)[find_marked_span(checkpoint, item.expansion)]
        origins += [span.stop] * len(text)
    for key in list_token_keys(inputs):
        inputs[key] = inputs[key][:, origins]
    if "cross_attention_mask" in inputs:
        _attend_to_adjacent_images(inputs["cross_attention_mask"][0], runs[2:-1:2])
    inputs["input_ids"] = torch.tensor([[token_id for run in runs for token_id in run]])
    return inputs


def _process(checkpoint: Checkpoint, media: Sequence[Media]) -> tuple[Any, list[slice]]:
    if (axis := checkpoint.family.item_axis) is None:
        return run_processor(checkpoint, media)
    inputs, spans = run_processor(checkpoint, media[:1])
    for item in media[1:]:
        more, (span,) = run_processor(checkpoint, [item])
        offset, per_token = inputs["input_ids"].shape[1], list_token_keys(more)
        spans.append(slice(span.start + offset, span.stop + offset))
        for key, value in more.items():
            inputs[key] = torch.cat([inputs[key], value], dim=1 if key in per_token else axis)
    return inputs, spans


def _attend_to_adjacent_images(mask: torch.Tensor, texts_between: list[list[int]]) -> None:
    """Lets a token attend to the last image before it, and to those directly before that one."""
    for image in reversed(range(len(texts_between))):
        if not texts_between[image]:
            mask[mask[:, image + 1].any(-1).bool(), image] = mask[:, image].amax(0)


def list_token_keys(inputs: Any) -> list[str]:
    """Lists the inputs that have a value for each token."""
    shape = inputs["input_ids"].shape
    named = (key for key in inputs if key.endswith(("_ids", "_mask", "_indices")))
    return [key for key in named if getattr(inputs[key], "shape", ())[:2] == shape]
