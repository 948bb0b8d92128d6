"""Cuts a prompt into text and media spans, so that each can be computed or reused by itself."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.transformers.model import LoadedModel
from beamsplit.engines.transformers.model_inputs import build_model_inputs, list_token_keys
from beamsplit.engines.transformers.sequence import MediaSpan, Sequence
from beamsplit.generation import Generation, Progress

# Masks look these up by a token's index in the whole prompt, not in the pass.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def split_prompt(checkpoint: Checkpoint, model: LoadedModel, generation: Generation) -> Sequence:
    whole = build_model_inputs(checkpoint, generation)
    ids = _read_ids(whole)
    sequence = Sequence(ids)
    if not generation.media:
        return sequence

    parts = [(generation, whole)]
    if len(generation.media) > 1:
        apart = [
            (part, build_model_inputs(checkpoint, part))
            for part in _split_parts(checkpoint, generation)
        ]
        # Some processors treat an image differently when it has company. Those get one span.
        if [token_id for _, inputs in apart for token_id in _read_ids(inputs)] == ids:
            parts = apart
    offset = 0
    for part, inputs in parts:
        start, end = _find_media_range(checkpoint, part, _read_ids(inputs))
        digests = tuple(item.digest for item in part.media)
        span = MediaSpan(offset + end, digests, _narrow(inputs, start, end, offset))
        sequence.spans[offset + start] = span
        offset += inputs["input_ids"].shape[1]

    if rope_index := getattr(model.module.base_model, "get_rope_index", None):
        # M-RoPE gives a token three positions, which for text are equal.
        positions, _ = rope_index(**whole)
        sequence.positions = positions[:, 0].amax(0).tolist()
        for start, span in sequence.spans.items():
            span.inputs["position_ids"] = positions[..., start : span.end]
    return sequence


def _read_ids(inputs: Any) -> list[int]:
    ids: list[int] = inputs["input_ids"][0].tolist()
    return ids


def _find_placeholders(checkpoint: Checkpoint, generation: Generation) -> list[int]:
    placeholders = {checkpoint.placeholder_id(item.kind) for item in generation.media}
    return [at for at, token_id in enumerate(generation.token_ids) if token_id in placeholders]


def _split_parts(checkpoint: Checkpoint, generation: Generation) -> list[Generation]:
    """Splits the prompt into one part for each media item.

    Cutting midway between items leaves each with the markers on both its sides."""
    cuts = [
        (left + right + 1) // 2
        for left, right in pairwise(_find_placeholders(checkpoint, generation))
    ]
    bounds = pairwise([0, *cuts, len(generation.token_ids)])
    parts = [
        replace(generation, token_ids=generation.token_ids[a:b], media=(item,), progress=Progress())
        for item, (a, b) in zip(generation.media, bounds, strict=True)
    ]
    return [*parts[:-1], replace(parts[-1], progress=generation.progress)]


def _find_media_range(
    checkpoint: Checkpoint, part: Generation, expanded: list[int]
) -> tuple[int, int]:
    """Finds the media in `expanded`: all but the text at its ends, which expanding left alone."""
    placeholders_at, ids = _find_placeholders(checkpoint, part), part.context_ids
    before = _measure_shared_length(ids[: placeholders_at[0]], expanded)
    after = _measure_shared_length(ids[: placeholders_at[-1] : -1], expanded[::-1])
    return before, len(expanded) - after


def _measure_shared_length(first: list[int], second: list[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, len(first))


def _narrow(inputs: Any, start: int, end: int, offset: int) -> dict[str, Any]:
    """Returns the inputs for tokens `start` to `end` of a part that begins at `offset` in the
    prompt."""
    narrowed = dict(inputs)
    for key in list_token_keys(inputs):
        if key in TOKEN_TYPES:
            narrowed[key] = torch.nn.functional.pad(inputs[key][:, :end], (offset, 0))
        else:
            narrowed[key] = inputs[key][:, start:end]
    narrowed.pop("attention_mask", None)
    return narrowed
