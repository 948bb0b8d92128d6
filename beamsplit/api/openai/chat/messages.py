"""Chat messages as they arrive, and what they mean."""

from typing import Annotated, Any, Literal

from pydantic import ValidationInfo, field_validator

from beamsplit.api.http.foreign import OR_FOREIGN, Foreign, as_text, mark_unreadable
from beamsplit.api.openai.fields.parts import ROLES, PartFields
from beamsplit.api.openai.fields.reasoning import (
    REASONING_TYPES,
    ReasoningInMessage,
    ReasoningInPart,
    ReasoningType,
)
from beamsplit.api.openai.wire import JsonText, Unsupported, Wire, refuse
from beamsplit.conversation import CUSTOM_INPUT, Message, ToolCall
from beamsplit.errors import InvalidRequest
from beamsplit.generation import MediaPart


class Part(PartFields, ReasoningInPart):
    """Its content is in the field that `type` names."""

    type: Literal[
        "text", "refusal", "image_url", "image", "video_url", "video", "file", ReasoningType
    ]

    def as_part(self, param: str) -> str | MediaPart:
        return self.read(self.type, param)


class FunctionCall(Wire):
    name: str
    arguments: JsonText = "{}"


class CustomCall(Wire):
    name: str
    input: str = ""


class MessageCall(Wire):
    id: str | None = None
    function: FunctionCall

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments)


class MessageCustomCall(Wire):
    id: str | None = None
    custom: CustomCall

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.custom.name, as_text({CUSTOM_INPUT: self.custom.input}))


class SpokenReply(Wire):
    transcript: str = "[You answered with a recording.]"


class ChatMessage(ReasoningInMessage):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Annotated[Part | Foreign, OR_FOREIGN]] | dict[str, Any] | None = None
    name: str | None = None
    refusal: str | None = None
    audio: SpokenReply | None = None
    tool_calls: list[MessageCall | MessageCustomCall] = []
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    tools: Annotated[Unsupported, refuse("send them in the request's tools", unless=([],))] = None

    @field_validator("content", mode="before")
    @classmethod
    def _write_data(cls, content: Any, info: ValidationInfo) -> Any:
        """Turns a tool's result into JSON if it is a number, or a list of data and not of parts."""
        if info.data.get("role") not in ("tool", "function"):
            return content
        if isinstance(content, list):
            is_data = any(not (isinstance(item, dict) and "type" in item) for item in content)
        else:
            is_data = isinstance(content, int | float)
        return as_text(content) if is_data else content

    def message(self, param: str) -> Message:
        calls = [each.call() for each in self.tool_calls]
        if legacy := self.function_call:
            calls.append(ToolCall(None, legacy.name, legacy.arguments))
        if calls and self.role != "assistant":
            field = f"{param}.tool_calls"
            raise InvalidRequest(f"{field}: a {self.role} message cannot hold calls.", field)
        return Message(
            ROLES[self.role],
            self._read_parts(f"{param}.content"),
            tuple(calls),
            self.tool_call_id,
            self.name,
            self.read_earlier_reasoning(self.role, self.content, param),
            param,
        )

    def _read_parts(self, param: str) -> tuple[str | MediaPart, ...]:
        content = self.content
        if content and isinstance(content, list):
            said = ((i, p) for i, p in enumerate(content) if p.type not in REASONING_TYPES)
            return tuple(part.as_part(f"{param}[{i}]") for i, part in said)
        if isinstance(content, dict) and self.role not in ("tool", "function"):
            raise InvalidRequest(f"{param} must be a string or a list of parts.", param)
        if content is None and self.role in ("system", "developer", "user"):
            return (mark_unreadable("", f"{param} is required in a {self.role} message.", param),)
        text = (
            as_text(content) if content else self.refusal or (self.audio and self.audio.transcript)
        )
        return (text,) if text else ()
