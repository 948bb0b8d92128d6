"""vLLM's options for all of a request's images and video. A part's own options win."""

from dataclasses import replace
from typing import Literal

from pydantic import ConfigDict

from beamsplit.api.openai.fields.parts import Fps
from beamsplit.api.openai.wire import Wire
from beamsplit.conversation import Message
from beamsplit.errors import InvalidRequest, quote
from beamsplit.generation import MediaPart
from beamsplit.settings.sampling import Count

# vLLM leaves a number unset with -1.
NoLimit = Literal[-1]


class KnownOptions(Wire):
    """To ignore an option would give the model other pixels than the client asked for."""

    model_config = ConfigDict(extra="allow")

    def refuse_unknown(self, param: str) -> None:
        for key in self.model_extra or ():
            known = ", ".join(type(self).model_fields)
            message = f"{param}: {quote(key)} is not supported; the options are {known}."
            raise InvalidRequest(message, param)


class FrameOptions(KnownOptions):
    fps: Fps | NoLimit = -1
    num_frames: Count | NoLimit = -1
    max_frames: Count | NoLimit = -1

    def apply_to(self, part: MediaPart) -> MediaPart:
        if part.kind != "video":
            return part
        frames = min((n for n in (self.num_frames, self.max_frames) if n > 0), default=None)
        fps = self.fps if self.fps > 0 else None
        return replace(part, fps=part.fps or fps, max_frames=part.max_frames or frames)


class ProcessorOptions(FrameOptions):
    min_pixels: Count | None = None
    max_pixels: Count | None = None

    def apply_to(self, part: MediaPart) -> MediaPart:
        return replace(
            super().apply_to(part),
            min_pixels=part.min_pixels or self.min_pixels,
            max_pixels=part.max_pixels or self.max_pixels,
        )


class DecoderOptions(KnownOptions):
    video: FrameOptions | None = None


def apply_options(
    messages: list[Message], processor: ProcessorOptions | None, decoder: DecoderOptions | None
) -> list[Message]:
    """Options that have no part to act on are not checked."""
    kinds = {p.kind for m in messages for p in m.parts if isinstance(p, MediaPart)}
    if processor and kinds:
        processor.refuse_unknown("mm_processor_kwargs")
        messages = [_apply(processor, message) for message in messages]
    if decoder and kinds:
        decoder.refuse_unknown("media_io_kwargs")
    if decoder and decoder.video and "video" in kinds:
        decoder.video.refuse_unknown("media_io_kwargs.video")
        messages = [_apply(decoder.video, message) for message in messages]
    return messages


def _apply(options: FrameOptions, message: Message) -> Message:
    parts = (options.apply_to(p) if isinstance(p, MediaPart) else p for p in message.parts)
    return replace(message, parts=tuple(parts))
