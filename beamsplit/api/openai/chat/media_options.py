"""vLLM's options for all of a request's images and video. A part's own options win."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import model_validator

from beamsplit.api.openai.parts import Fps
from beamsplit.api.openai.wire import Count, Wire
from beamsplit.conversation import Message
from beamsplit.errors import quoted
from beamsplit.generation import MediaPart

# vLLM leaves a number unset with -1.
NoLimit = Literal[-1]


class KnownOptions(Wire):
    """To ignore an option would give the model other pixels than the client asked for."""

    @model_validator(mode="before")
    @classmethod
    def _only_known(cls, values: Any) -> Any:
        for key, value in values.items() if isinstance(values, dict) else ():
            if key not in cls.model_fields and value is not None:
                known = ", ".join(cls.model_fields)
                raise ValueError(f"{quoted(key)} is not supported; the options are {known}")
        return values


class FrameOptions(KnownOptions):
    fps: Fps | NoLimit = -1
    num_frames: Count | NoLimit = -1
    max_frames: Count | NoLimit = -1

    def applied_to(self, part: MediaPart) -> MediaPart:
        if part.kind != "video":
            return part
        frames = min((n for n in (self.num_frames, self.max_frames) if n > 0), default=None)
        fps = self.fps if self.fps > 0 else None
        return replace(part, fps=part.fps or fps, max_frames=part.max_frames or frames)


class ProcessorOptions(FrameOptions):
    min_pixels: Count | None = None
    max_pixels: Count | None = None

    def applied_to(self, part: MediaPart) -> MediaPart:
        return replace(
            super().applied_to(part),
            min_pixels=part.min_pixels or self.min_pixels,
            max_pixels=part.max_pixels or self.max_pixels,
        )


class DecoderOptions(KnownOptions):
    video: FrameOptions | None = None


def with_options(message: Message, options: FrameOptions) -> Message:
    parts = (options.applied_to(p) if isinstance(p, MediaPart) else p for p in message.parts)
    return replace(message, parts=tuple(parts))
