"""The content parts of a message or of a call's output."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from beamsplit.api.http.foreign import OR_FOREIGN, Foreign
from beamsplit.api.openai.fields.parts import PartFields
from beamsplit.api.openai.fields.reasoning import (
    REASONING_TYPES,
    ReasoningInPart,
    ReasoningType,
)
from beamsplit.generation import MediaPart

FIELD_OF_TYPE = {
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "input_image": "image_url",
    "input_video": "video_url",
    "input_file": "file_data",
}
LISTED_DEFAULTS: dict[str, dict[str, Any]] = {
    "output_text": {"annotations": [], "logprobs": []},
    "input_image": {"detail": "auto"},
}
InputType = Literal[
    "input_text", "output_text", "refusal", "input_image", "input_video", "input_file"
]


class InputPart(PartFields):
    type: InputType

    def as_part(self, param: str) -> str | MediaPart:
        return self.read(FIELD_OF_TYPE[self.type], param)


class MessagePart(InputPart, ReasoningInPart):
    type: Literal[InputType, ReasoningType]  # type: ignore[assignment]


InputParts = list[Annotated[InputPart | Foreign, OR_FOREIGN]]


def read_parts(
    content: str | Sequence[InputPart | Foreign], param: str
) -> tuple[str | MediaPart, ...]:
    if isinstance(content, str):
        return (content,) if content else ()
    return tuple(
        p.as_part(f"{param}[{i}]") for i, p in enumerate(content) if p.type not in REASONING_TYPES
    )


def write_stored_parts(
    content: str | Sequence[InputPart | Foreign], text_type: str
) -> list[dict[str, Any]]:
    if isinstance(content, str):
        parts = [{"type": "input_text", "text": content}] if content else []
    else:
        parts = [part.model_dump(exclude_unset=True) for part in content]
    for part in parts:
        if part["type"] in ("input_text", "output_text"):
            part["type"] = text_type
    return [LISTED_DEFAULTS.get(part["type"], {}) | part for part in parts]
