"""Chat messages as they arrive, and what they mean."""

from typing import Annotated, Literal

from pydantic import Field

from beamsplit.api.wire import Count, Wire
from beamsplit.conversation import Message, Role, ToolCall
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Detail, MediaKind, MediaPart

Fps = Annotated[float, Field(gt=0, le=1000)]
ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class MediaOptions(Wire):
    """Clients put these beside the URL or beside the part's type; either works."""

    detail: Literal["auto", "low", "high", "original"] | None = None
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    fps: Fps | None = None
    max_frames: Count | None = None


class MediaUrl(MediaOptions):
    url: str


class PartFields(MediaOptions):
    """What a part may hold, whichever API's name for its type it has."""

    text: str | None = None
    refusal: str | None = None
    image_url: MediaUrl | str | None = None
    image: str | None = None
    video_url: MediaUrl | str | None = None
    video: Annotated[list[str], Field(min_length=1)] | str | None = Field(
        default=None, description="A clip, or its frames."
    )

    def read(self, name: str, param: str) -> str | MediaPart:
        value = getattr(self, name)
        if value is None:
            field = f"{param}.{name}"
            raise InvalidRequest(f"{field} is required in a part of that type.", field)
        if name in ("text", "refusal"):
            return str(value)
        kind: MediaKind = "image" if name.startswith("image") else "video"
        inner = value if isinstance(value, MediaUrl) else self
        source = value.url if isinstance(value, MediaUrl) else value
        stated = inner.detail or self.detail or "auto"
        detail: Detail = "high" if stated == "original" else stated
        return MediaPart(
            kind,
            source if isinstance(source, str) else tuple(source),
            param,
            detail,
            min_pixels=inner.min_pixels or self.min_pixels,
            max_pixels=inner.max_pixels or self.max_pixels,
            fps=inner.fps or self.fps,
            max_frames=inner.max_frames or self.max_frames,
        )


class Part(PartFields):
    """Its content is in the field that `type` names."""

    type: Literal["text", "refusal", "image_url", "image", "video_url", "video"]

    def content(self, param: str) -> str | MediaPart:
        return self.read(self.type, param)


class FunctionCall(Wire):
    name: str
    arguments: str = "{}"


class MessageCall(Wire):
    id: str | None = None
    function: FunctionCall


class ChatMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[MessageCall] = []
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    reasoning_content: str | None = None

    def message(self, param: str) -> Message:
        if self.content is None and self.role in ("system", "developer", "user"):
            field = f"{param}.content"
            raise InvalidRequest(f"{field} is required in a {self.role} message.", field)
        if isinstance(self.content, list):
            parts = [p.content(f"{param}.content[{i}]") for i, p in enumerate(self.content)]
        else:
            parts = [self.content] if self.content else []
        calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        if legacy := self.function_call:
            calls.append(ToolCall(None, legacy.name, legacy.arguments))
        if calls and self.role != "assistant":
            field = f"{param}.tool_calls"
            raise InvalidRequest(f"{field}: a {self.role} message cannot hold calls.", field)
        return Message(
            ROLES[self.role],
            tuple(parts),
            tuple(calls),
            self.tool_call_id,
            self.name,
            self.reasoning_content,
            param,
        )
