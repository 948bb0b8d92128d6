"""The Responses API's input items as they arrive, and the messages that they make."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from beamsplit.api.openai.parts import ROLES, PartFields
from beamsplit.api.openai.reasoning import (
    REASONING_TYPES,
    ReasoningInMessage,
    ReasoningInPart,
    ReasoningType,
)
from beamsplit.api.openai.wire import Unsupported, Wire, refuse
from beamsplit.conversation import Message, ToolCall
from beamsplit.generation import MediaPart

FIELD_OF_TYPE = {
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "input_image": "image_url",
    "input_video": "video_url",
}
ITEM_TYPES = (
    "an item is a message, function_call, function_call_output or reasoning; "
    "nothing is stored, so send the item itself rather than a reference"
)
InputType = Literal["input_text", "output_text", "refusal", "input_image", "input_video"]
FileId = Annotated[Unsupported, refuse("no files are stored; send image_url")]


class InputPart(PartFields):
    type: InputType
    file_id: FileId = None


class MessagePart(PartFields, ReasoningInPart):
    type: Literal[InputType, ReasoningType]
    file_id: FileId = None


class MessageItem(ReasoningInMessage):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[MessagePart]

    def message(self, param: str) -> Message:
        parts = _parts(self.content, f"{param}.content")
        reasoning = self.earlier_reasoning(self.role, self.content, param)
        return Message(ROLES[self.role], parts, reasoning=reasoning, param=param)


class FunctionCallItem(Wire):
    type: Literal["function_call"]
    call_id: str | None = None
    name: str
    arguments: str = "{}"

    def message(self, param: str) -> Message:
        call = ToolCall(self.call_id, self.name, self.arguments)
        return Message("assistant", (), (call,), param=param)


class FunctionCallOutputItem(Wire):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: str | list[InputPart]

    def message(self, param: str) -> Message:
        parts = _parts(self.output, f"{param}.output")
        return Message("tool", parts, call_id=self.call_id, param=param)


class ReasoningPart(Wire):
    text: str


class ReasoningItem(Wire):
    type: Literal["reasoning"]
    content: list[ReasoningPart] = []
    summary: list[ReasoningPart] = []

    def message(self, param: str) -> Message:
        text = "\n".join(part.text for part in self.content or self.summary)
        return Message("assistant", (), reasoning=text, param=param)


def _type_of(item: Any) -> str | None:
    return str(item.get("type") or "message") if isinstance(item, dict) else None


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionCallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(_type_of, custom_error_type="unsupported", custom_error_message=ITEM_TYPES),
]


def messages_of(items: str | Sequence[InputItem]) -> list[Message]:
    if isinstance(items, str):
        return [Message("user", _parts(items, "input"), param="input")]
    pieces = (item.message(f"input[{i}]") for i, item in enumerate(items))
    messages: list[Message] = []
    for role, run in groupby(pieces, lambda piece: piece.role):
        together = list(run)
        messages += [_turn(together)] if role == "assistant" else together
    return messages


def _turn(pieces: list[Message]) -> Message:
    """A turn's reasoning, text and calls arrive as items of their own."""
    return Message(
        "assistant",
        tuple(part for piece in pieces for part in piece.parts),
        tuple(call for piece in pieces for call in piece.calls),
        reasoning="\n".join(piece.reasoning for piece in pieces if piece.reasoning) or None,
        param=pieces[0].param,
    )


def _parts(
    content: str | Sequence[InputPart | MessagePart], param: str
) -> tuple[str | MediaPart, ...]:
    if isinstance(content, str):
        return (content,) if content else ()
    return tuple(
        p.read(FIELD_OF_TYPE[p.type], f"{param}[{i}]")
        for i, p in enumerate(content)
        if p.type not in REASONING_TYPES
    )
