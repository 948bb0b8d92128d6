"""The Responses API's input items as they arrive, and the messages that they make."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Tag

from beamsplit.api.openai.parts import ROLES, PartFields
from beamsplit.api.openai.reasoning import (
    REASONING_TYPES,
    ReasoningInMessage,
    ReasoningInPart,
    ReasoningType,
)
from beamsplit.api.openai.responses.tools import AnyTool, OfferedTool, flattened, qualified
from beamsplit.api.openai.responses.turns import whole_turn
from beamsplit.api.openai.wire import Unsupported, Wire, refuse
from beamsplit.conversation import CUSTOM_INPUT, Message, ToolCall
from beamsplit.errors import InvalidRequest
from beamsplit.generation import MediaPart
from beamsplit.prompts.replay import decoded_reasoning

FIELD_OF_TYPE = {
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "input_image": "image_url",
    "input_video": "video_url",
    "input_file": "file_data",
}
READ_AS = {
    "custom_tool_call_output": "function_call_output",
    "tool_search_output": "additional_tools",
}
LISTED_DEFAULTS: dict[str, dict[str, Any]] = {
    "output_text": {"annotations": [], "logprobs": []},
    "input_image": {"detail": "auto"},
}
ITEM_TYPES = (
    "an item is a message, reasoning, item_reference, additional_tools, or a function_call, "
    "custom_tool_call, tool_search_call or the output of one; this server runs no built-in tools"
)
InputType = Literal[
    "input_text", "output_text", "refusal", "input_image", "input_video", "input_file"
]
FileId = Annotated[Unsupported, refuse("no files are stored; send image_url or file_data")]


class InputPart(PartFields):
    type: InputType
    file_id: FileId = None


class MessagePart(PartFields, ReasoningInPart):
    type: Literal[InputType, ReasoningType]
    file_id: FileId = None


class ItemFields(Wire):
    id_prefix: ClassVar[str]
    id: str | None = None
    status: str = "completed"

    @property
    def is_unfinished(self) -> bool:
        return self.status in ("in_progress", "incomplete")

    def stored(self) -> dict[str, Any]:
        """The item as the store keeps and lists it. Read again, it makes the same message."""
        return self.model_dump(exclude_unset=True) | {"type": vars(self)["type"]} | self._filled()

    def _filled(self) -> dict[str, Any]:
        """What a listed item must have, though a request may leave it out."""
        return {"status": "completed"}


class MessageItem(ItemFields, ReasoningInMessage):
    id_prefix = "msg_"
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[MessagePart]

    def message(self, param: str) -> Message:
        parts = _parts(self.content, f"{param}.content")
        reasoning = self.earlier_reasoning(self.role, self.content, param)
        return Message(ROLES[self.role], parts, reasoning=reasoning, param=param)

    def _filled(self) -> dict[str, Any]:
        text_type = "output_text" if self.role == "assistant" else "input_text"
        status = self.status if self.is_unfinished else "completed"
        return {"status": status, "content": _stored_parts(self.content, text_type)}


class FunctionCallItem(ItemFields):
    id_prefix = "fc_"
    type: Literal["function_call"]
    call_id: str | None = None
    namespace: str | None = None
    name: str
    arguments: str = "{}"

    def message(self, param: str) -> Message:
        call = ToolCall(self.call_id, qualified(self.namespace, self.name), self.arguments)
        return Message("assistant", (), (call,), param=param)

    def _filled(self) -> dict[str, Any]:
        return super()._filled() | {"call_id": self.call_id or "", "arguments": self.arguments}


class CustomCallItem(ItemFields):
    id_prefix = "ctc_"
    type: Literal["custom_tool_call"]
    call_id: str | None = None
    namespace: str | None = None
    name: str
    input: str = ""

    def message(self, param: str) -> Message:
        arguments = json.dumps({CUSTOM_INPUT: self.input}, ensure_ascii=False)
        # A call that was cut short needs no result, and is known by its unfinished arguments.
        if self.status == "incomplete":
            arguments = arguments.removesuffix('"}')
        call = ToolCall(self.call_id, qualified(self.namespace, self.name), arguments)
        return Message("assistant", (), (call,), param=param)

    def _filled(self) -> dict[str, Any]:
        return {"status": self.status, "call_id": self.call_id or "", "input": self.input}


class FunctionCallOutputItem(ItemFields):
    id_prefix = "fco_"
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: str | list[InputPart]

    def message(self, param: str) -> Message:
        parts = _parts(self.output, f"{param}.output")
        return Message("tool", parts, call_id=self.call_id, param=param)

    def _filled(self) -> dict[str, Any]:
        output = self.output
        parts = output if isinstance(output, str) else _stored_parts(output, "input_text")
        return super()._filled() | {"call_id": self.call_id or "", "output": parts}


class SearchCallItem(ItemFields):
    id_prefix = "tsc_"
    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: Any = {}

    def message(self, param: str) -> Message:
        stated = self.arguments
        arguments = stated if isinstance(stated, str) else json.dumps(stated, ensure_ascii=False)
        call = ToolCall(self.call_id, "tool_search", arguments)
        return Message("assistant", (), (call,), param=param)

    def _filled(self) -> dict[str, Any]:
        return super()._filled() | {"execution": "client", "arguments": self.arguments}


class ToolsItem(ItemFields):
    """Its tools join the request's own. `additional_tools` says nothing else to the model."""

    id_prefix = "at_"
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: list[AnyTool]

    def message(self, param: str) -> Message:
        names = ", ".join(each.name for each in flattened(self.tools, param))
        text = f"You can now call: {names}" if names else "No tool was found."
        return Message("tool", (text,), call_id=self.call_id, param=param)

    def _filled(self) -> dict[str, Any]:
        if self.type == "additional_tools":
            return {"role": "developer"}
        return super()._filled() | {"execution": "client"}


class ReasoningPart(Wire):
    text: str


class ReasoningItem(ItemFields):
    id_prefix = "rs_"
    type: Literal["reasoning"]
    content: list[ReasoningPart] = []
    summary: list[ReasoningPart] = []
    encrypted_content: str = ""

    def message(self, param: str) -> Message:
        text = (
            "\n".join(part.text for part in self.content)
            or decoded_reasoning(self.encrypted_content, f"{param}.encrypted_content")
            or "\n".join(part.text for part in self.summary)
        )
        return Message("assistant", (), reasoning=text, param=param)

    def _filled(self) -> dict[str, Any]:
        return {
            "content": [{"type": "reasoning_text", "text": part.text} for part in self.content],
            "summary": [{"type": "summary_text", "text": part.text} for part in self.summary],
        }


class ItemReference(ItemFields):
    """`History` puts the stored item in its place."""

    id_prefix = "item_"
    type: Literal["item_reference"] = "item_reference"
    id: str

    def message(self, param: str) -> Message:
        raise InvalidRequest(f"{param} refers to a stored item; send the item itself.", param)


def _type_of(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    is_reference = "id" in item and item.keys() <= {"id", "type"}
    stated = str(item.get("type") or ("item_reference" if is_reference else "message"))
    return READ_AS.get(stated, stated)


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[FunctionCallOutputItem, Tag("function_call_output")]
    | Annotated[SearchCallItem, Tag("tool_search_call")]
    | Annotated[ToolsItem, Tag("additional_tools")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ItemReference, Tag("item_reference")],
    Discriminator(_type_of, custom_error_type="unsupported", custom_error_message=ITEM_TYPES),
]


def messages_of(
    items: str | Sequence[InputItem], earlier: Sequence[InputItem] = ()
) -> list[Message]:
    """`earlier` are the items that `previous_response_id` stands for."""
    placed = list(_placed(items, earlier))
    unfinished = {param for param, item in placed if item.is_unfinished}
    pieces = [item.message(param) for param, item in placed if item.type != "additional_tools"]
    if isinstance(items, str):
        pieces.append(Message("user", _parts(items, "input"), param="input"))
    # Another provider's reasoning holds nothing to read, and must not make an empty turn.
    readable = (piece for piece in pieces if piece.reasoning != "")
    messages: list[Message] = []
    for role, run in groupby(readable, lambda piece: piece.role):
        together = list(run)
        messages += [whole_turn(together, unfinished)] if role == "assistant" else together
    return messages


def added_tools(
    items: str | Sequence[InputItem], earlier: Sequence[InputItem]
) -> list[OfferedTool]:
    return [
        tool
        for param, item in _placed(items, earlier)
        if isinstance(item, ToolsItem)
        for tool in flattened(item.tools, f"{param}.tools")
    ]


def _placed(
    items: str | Sequence[InputItem], earlier: Sequence[InputItem]
) -> Iterator[tuple[str, InputItem]]:
    yield from ((f"previous_response_id[{i}]", item) for i, item in enumerate(earlier))
    if not isinstance(items, str):
        yield from ((f"input[{i}]", item) for i, item in enumerate(items))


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


def _stored_parts(
    content: str | Sequence[InputPart | MessagePart], text_type: str
) -> list[dict[str, Any]]:
    if isinstance(content, str):
        parts = [{"type": "input_text", "text": content}] if content else []
    else:
        parts = [part.model_dump(exclude_unset=True) for part in content]
    for part in parts:
        if part["type"] in ("input_text", "output_text"):
            part["type"] = text_type
    return [LISTED_DEFAULTS.get(part["type"], {}) | part for part in parts]
