"""Chat messages as they arrive, and what they mean."""

from typing import Annotated, Literal

from beamsplit.api.openai.parts import ROLES, PartFields
from beamsplit.api.openai.reasoning import (
    REASONING_TYPES,
    ReasoningInMessage,
    ReasoningInPart,
    ReasoningType,
)
from beamsplit.api.openai.wire import Unsupported, Wire, refuse
from beamsplit.conversation import Message, ToolCall
from beamsplit.errors import InvalidRequest
from beamsplit.generation import MediaPart


class Part(PartFields, ReasoningInPart):
    """Its content is in the field that `type` names."""

    type: Literal[
        "text", "refusal", "image_url", "image", "video_url", "video", "file", ReasoningType
    ]

    def content(self, param: str) -> str | MediaPart:
        return self.read(self.type, param)


class FunctionCall(Wire):
    name: str
    arguments: str = "{}"


class MessageCall(Wire):
    id: str | None = None
    function: FunctionCall


class ChatMessage(ReasoningInMessage):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[MessageCall] = []
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    tools: Annotated[Unsupported, refuse("send them in the request's tools", unless=([],))] = None

    def message(self, param: str) -> Message:
        if self.content is None and self.role in ("system", "developer", "user"):
            field = f"{param}.content"
            raise InvalidRequest(f"{field} is required in a {self.role} message.", field)
        if isinstance(self.content, list):
            parts = [
                p.content(f"{param}.content[{i}]")
                for i, p in enumerate(self.content)
                if p.type not in REASONING_TYPES
            ]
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
            self.earlier_reasoning(self.role, self.content, param),
            param,
        )
