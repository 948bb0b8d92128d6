"""Sizes images for a vision model with no family record, by asking its own processor."""

import functools
import threading
from typing import NamedTuple

import numpy as np

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError, InvalidRequest
from beamsplit.media.plans import Bounds, Plan, Size
from beamsplit.processing import processor_kwargs

MAX_AREA = 2048 * 2048
MIN_AREA = 64 * 64
MAX_ASPECT = 100


class Measurement(NamedTuple):
    plan: Plan
    pixels_seen: int


class Probe:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._processor = checkpoint.processor
        if not hasattr(self._processor, "image_processor"):
            raise ConfigError("it has no image processor that transformers can load")
        self._options = processor_kwargs(checkpoint) | {"add_special_tokens": False}
        self._placeholder = checkpoint.placeholder_id("image") or self._processor.image_token_id
        self._lock = threading.Lock()  # A tokenizer cannot be called from two threads.
        self.read = functools.lru_cache(maxsize=1024)(self._read)

    def image(self, size: Size, bounds: Bounds) -> Plan:
        plan, pixels_seen = self.read(size.under(MAX_AREA))
        # Keep twice the pixels that the model sees: a processor may stretch the short side.
        plan = self.read(plan.size.under(2 * pixels_seen)).plan
        area = plan.size.area
        best = plan
        while best.tokens > bounds.tokens and area > MIN_AREA:
            area //= 2
            best = min(best, self.read(size.under(area)).plan, key=lambda plan: plan.tokens)
        return best

    def _read(self, size: Size) -> Measurement:
        canvas = size.padded(MAX_ASPECT)
        blank = np.zeros((*canvas, 3), np.uint8)
        text = self._processor.tokenizer.convert_ids_to_tokens(self._placeholder)
        try:
            with self._lock:
                inputs = self._processor(
                    text=[text], images=[[blank]], return_tensors="pt", **self._options
                )
        except ValueError as error:
            raise InvalidRequest(
                f"the model's processor refuses an image of {canvas.width}x{canvas.height}: {error}"
            ) from error
        ids = tuple(inputs["input_ids"][0].tolist())
        expansion = () if set(ids) == {self._placeholder} else ids
        values = inputs.get("pixel_values")
        pixels_seen = values.numel() // 3 if hasattr(values, "numel") else MAX_AREA
        return Measurement(Plan(size, canvas, len(ids), expansion), pixels_seen)
