"""Sizes images and clips by measuring what the model's own processor makes of blank ones."""

import functools
import threading
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError, InvalidRequest
from beamsplit.generation import Media
from beamsplit.media.plans import Bounds, Header, Plan, Size
from beamsplit.processing import run_processor

MAX_AREA = 2048 * 2048
MIN_AREA = 64 * 64
MAX_ASPECT = 100
# A smaller image is enlarged. It could be a single token, on which transformers' Mistral 3 fails.
MIN_LONG_SIDE = 40
# The areas to try for an image that is over its budget, largest first.
AREAS = tuple(round(MAX_AREA / 2 ** (step / 2)) for step in range(21))
# Giving up detail is worth it only if the image then costs at most this share of its tokens.
WORTHWHILE_COST = 0.75
# These steps change no count, and they are most of the cost of measuring a clip.
UNSCALED = {"do_rescale": False, "do_normalize": False}


class Measurement(NamedTuple):
    plan: Plan
    pixels_seen: int
    """How many pixels the processor hands to the model, for the image or for each frame."""


class ProcessorProbe:
    def __init__(self, checkpoint: Checkpoint) -> None:
        if not hasattr(checkpoint.processor, "image_processor"):
            raise ConfigError("it has no image processor that transformers can load")
        self._checkpoint = checkpoint
        self._lock = threading.Lock()  # A tokenizer cannot be called from two threads.
        self._measure = functools.lru_cache(maxsize=256)(self._run)

    def read(self, size: Size) -> Measurement:
        return self._measure(Plan(size, size.pad(MAX_ASPECT), 0))

    def image(self, size: Size, bounds: Bounds) -> Plan:
        size = size.scale(max(1, MIN_LONG_SIDE / max(size)))
        plan, pixels_seen = self.read(size.under(MAX_AREA))
        # Keep twice the pixels that the model sees: a processor may stretch the short side.
        best = self.read(plan.size.under(2 * pixels_seen)).plan
        size = best.size

        def smaller(area: int) -> Plan:
            return self.read(size.under(area)).plan

        def on_square(area: int) -> Plan:
            """Tries a square canvas.

            InternVL picks its tiles by shape, so only a square can have just one."""
            square = Size(max(size), max(size)).under(area)
            return self._measure(Plan(size.within(square), square, 0)).plan

        for shrink in (smaller, on_square):
            best = _fit_within(bounds.tokens, best, shrink)
        return best

    def video(self, clip: Header, bounds: Bounds) -> Plan:
        """Frames go at a size that the processor scales, and the budget decides how many."""

        def two_frames(size: Size) -> Measurement:
            return self._measure(Plan(size, size.pad(MAX_ASPECT), 0, frames=2, fps=1))

        pair, pixels_seen = two_frames(clip.size.under(MAX_AREA))
        pair = two_frames(pair.size.under(2 * pixels_seen)).plan
        frames = max(1, min(bounds.frames, 2 * bounds.tokens // pair.tokens))
        group = getattr(self._checkpoint.processor.video_processor, "temporal_patch_size", 1)
        tokens = frames * pair.tokens // 2
        return replace(pair, tokens=tokens, frames=frames, repeats=-frames % group)

    def count_clip(self, clip: Header, bounds: Bounds, plan_for: Callable[[Bounds], Plan]) -> Plan:
        """Returns a clip's plan with its exact tokens, which may include a timestamp for each
        frame."""
        allowance, previous = bounds.tokens, None
        while (rough := plan_for(replace(bounds, tokens=allowance))) != previous:
            plan = self._measure(_set_timing(rough, clip)).plan
            if plan.tokens <= bounds.tokens:
                break
            # Leave room for what the rough count missed.
            allowance, previous = rough.tokens - (plan.tokens - bounds.tokens), rough
        return plan

    def _run(self, plan: Plan) -> Measurement:
        """Runs the processor on a plan. A plan with an `fps` is a clip's."""
        frames = (plan.frames + plan.repeats,) if plan.fps else ()
        blank = np.zeros((*frames, *plan.canvas, 3), np.uint8)
        item = Media("video" if frames else "image", blank, "", 0, fps=plan.fps)
        try:
            with self._lock:
                inputs, (span,) = run_processor(
                    self._checkpoint, [item], UNSCALED if frames else {}
                )
        except ValueError as error:
            shape = f"{plan.canvas.width}x{plan.canvas.height}"
            raise InvalidRequest(
                f"the model's processor refuses this {item.kind} at {shape}: {error}"
            ) from error
        ids = tuple(inputs["input_ids"][0, span].tolist())
        measured = replace(plan, tokens=len(ids), expansion=ids)
        values: Any = inputs.get("pixel_values_videos", inputs.get("pixel_values"))
        if not hasattr(values, "numel"):
            return Measurement(measured, MAX_AREA)
        return Measurement(measured, values.numel() // 3 // plan.frames)


def _fit_within(tokens: int, plan: Plan, shrink: Callable[[int], Plan]) -> Plan:
    """Finds the largest shrunken plan that fits in `tokens`, or else the largest of the
    cheapest."""
    if plan.tokens <= tokens or (least := shrink(MIN_AREA).tokens) > WORTHWHILE_COST * plan.tokens:
        return plan
    fits = bisect_left(AREAS, True, key=lambda area: shrink(area).tokens <= max(tokens, least))
    return shrink(AREAS[fits])


def _set_timing(plan: Plan, clip: Header) -> Plan:
    """Sets the rate at which the last frame gets its true timestamp."""
    last_s = clip.seconds * (clip.frames - 1) / clip.frames
    if plan.frames == 1 or not last_s:
        return replace(plan, fps=plan.frames / clip.seconds)
    # The processor repeats the last frame itself, and then gives the copy no time of its own.
    return replace(plan, fps=round((plan.frames - 1) / last_s, 9), repeats=0)
