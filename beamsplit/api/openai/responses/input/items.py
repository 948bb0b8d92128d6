"""The Responses API's input items as they arrive, and the message that each stands for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Tag
from pydantic.json_schema import SkipJsonSchema

from beamsplit.api.http.foreign import OR_FOREIGN, Foreign, as_text, mark_unreadable
from beamsplit.api.openai.fields.parts import ROLES
from beamsplit.api.openai.fields.reasoning import ReasoningInMessage
from beamsplit.api.openai.responses.input.foreign import read_foreign_message
from beamsplit.api.openai.responses.input.parts import (
    InputParts,
    MessagePart,
    read_parts,
    write_stored_parts,
)
from beamsplit.api.openai.responses.options import EffortUpdate, TextOptions, ToolUpdate
from beamsplit.api.openai.responses.toolbox import flatten
from beamsplit.api.openai.responses.tools import ReplayedTool, qualify
from beamsplit.api.openai.wire import JsonText, Wire
from beamsplit.conversation import CUSTOM_INPUT, Message, ToolCall
from beamsplit.prompts.replay import decode_reasoning

READ_AS = {
    "custom_tool_call_output": "function_call_output",
    "tool_search_output": "additional_tools",
}
OWN_TYPES = frozenset(
    {
        *("message", "agent_message", "reasoning", "item_reference", "configuration_update"),
        *("function_call", "custom_tool_call", "function_call_output", "tool_search_call"),
        "additional_tools",
    }
)
STORED_ELSEWHERE = "[Another server holds an earlier message here, which you cannot read.]"


class ItemFields(Wire):
    id_prefix: ClassVar[str]
    id: str | None = None
    status: str = "completed"

    @property
    def is_unfinished(self) -> bool:
        return self.status in ("in_progress", "incomplete")

    def message(self, param: str) -> Message:
        raise NotImplementedError

    def to_record(self) -> dict[str, Any]:
        """Returns the item as the store keeps and lists it. Read again, it makes the same
        message."""
        return self.model_dump(exclude_unset=True) | {"type": vars(self)["type"]} | self._fill_in()

    def _fill_in(self) -> dict[str, Any]:
        """Returns what a listed item must have, though a request may leave it out."""
        return {"status": "completed"}


class MessageItem(ItemFields, ReasoningInMessage):
    id_prefix = "msg_"
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Annotated[MessagePart | Foreign, OR_FOREIGN]] = ""

    def message(self, param: str) -> Message:
        parts = read_parts(self.content, field := f"{param}.content")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            parts = (mark_unreadable("", f"{field} is required.", field),)
        reasoning = self.read_earlier_reasoning(self.role, self.content, param)
        return Message(ROLES[self.role], parts, reasoning=reasoning, param=param)

    def _fill_in(self) -> dict[str, Any]:
        text_type = "output_text" if self.role == "assistant" else "input_text"
        status = self.status if self.is_unfinished else "completed"
        return {"status": status, "content": write_stored_parts(self.content, text_type)}


class AgentMessageItem(ItemFields):
    """A task or a report that one agent sends another."""

    id_prefix = "amsg_"
    type: Literal["agent_message"]
    author: str = "another agent"
    recipient: str = ""
    content: str | InputParts = ""

    def message(self, param: str) -> Message:
        parts = read_parts(self.content, f"{param}.content")
        # No user can send this again in another form, so a note is never refused.
        texts = (str(part) if isinstance(part, str) else part for part in parts)
        return Message("user", (f"[A message from {self.author}]", *texts), param=param)


class NamedCallItem(ItemFields):
    """A call to one of the client's tools, by name."""

    call_id: str | None = None
    namespace: str | None = None
    name: str

    def _build_message(self, arguments: str, param: str) -> Message:
        call = ToolCall(self.call_id, qualify(self.namespace, self.name), arguments)
        return Message("assistant", (), (call,), param=param)


class FunctionCallItem(NamedCallItem):
    id_prefix = "fc_"
    type: Literal["function_call"]
    arguments: JsonText = "{}"

    def message(self, param: str) -> Message:
        return self._build_message(self.arguments, param)

    def _fill_in(self) -> dict[str, Any]:
        return super()._fill_in() | {"call_id": self.call_id or "", "arguments": self.arguments}


class CustomCallItem(NamedCallItem):
    id_prefix = "ctc_"
    type: Literal["custom_tool_call"]
    input: JsonText = ""

    def message(self, param: str) -> Message:
        arguments = as_text({CUSTOM_INPUT: self.input})
        # A call that was cut short needs no result, and is known by its unfinished arguments.
        if self.status == "incomplete":
            arguments = arguments.removesuffix('"}')
        return self._build_message(arguments, param)

    def _fill_in(self) -> dict[str, Any]:
        return {"status": self.status, "call_id": self.call_id or "", "input": self.input}


class FunctionCallOutputItem(ItemFields):
    id_prefix = "fco_"
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: str | InputParts | dict[str, Any] = ""

    def message(self, param: str) -> Message:
        parts = read_parts(self._content, f"{param}.output")
        return Message("tool", parts, call_id=self.call_id, name=self.name, param=param)

    @property
    def _content(self) -> str | InputParts:
        return self.output if isinstance(self.output, list) else as_text(self.output)

    def _fill_in(self) -> dict[str, Any]:
        output = self._content
        parts = output if isinstance(output, str) else write_stored_parts(output, "input_text")
        return super()._fill_in() | {"call_id": self.call_id or "", "output": parts}


class SearchCallItem(ItemFields):
    id_prefix = "tsc_"
    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: Any = {}

    def message(self, param: str) -> Message:
        call = ToolCall(self.call_id, "tool_search", as_text(self.arguments))
        return Message("assistant", (), (call,), param=param)

    def _fill_in(self) -> dict[str, Any]:
        return super()._fill_in() | {"execution": "client", "arguments": self.arguments}


class ToolsItem(ItemFields):
    """Its tools join the request's own. `additional_tools` says nothing else to the model."""

    id_prefix = "at_"
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str | None = None
    tools: list[ReplayedTool]

    def message(self, param: str) -> Message:
        names = ", ".join(each.name for each in flatten(self.tools, param))
        text = f"You can now call: {names}" if names else "No tool was found."
        return Message("tool", (text,), call_id=self.call_id, param=param)

    def _fill_in(self) -> dict[str, Any]:
        if self.type == "additional_tools":
            return {"role": "developer"}
        return super()._fill_in() | {"execution": "client"}


class ReasoningPart(Wire):
    text: str = ""


class ReasoningItem(ItemFields):
    id_prefix = "rs_"
    type: Literal["reasoning"]
    content: list[ReasoningPart] = []
    summary: list[ReasoningPart] = []
    encrypted_content: str = ""

    def message(self, param: str) -> Message:
        text = (
            "\n".join(part.text for part in self.content)
            or decode_reasoning(self.encrypted_content)
            or "\n".join(part.text for part in self.summary)
        )
        return Message("assistant", (), reasoning=text, param=param)

    def _fill_in(self) -> dict[str, Any]:
        return {
            "content": [{"type": "reasoning_text", "text": part.text} for part in self.content],
            "summary": [{"type": "summary_text", "text": part.text} for part in self.summary],
        }


class ItemReference(ItemFields):
    """`History` puts the stored item in its place, unless another provider stored it."""

    id_prefix = "item_"
    type: Literal["item_reference"] = "item_reference"
    id: str

    def message(self, param: str) -> Message:
        if self.id.startswith(ReasoningItem.id_prefix):
            return Message("assistant", (), reasoning="", param=param)
        return Message("user", (STORED_ELSEWHERE,), param=param)


class ConfigurationItem(ItemFields):
    """Its settings replace the request's own."""

    id_prefix = "cfg_"
    type: Literal["configuration_update"]
    reasoning: EffortUpdate = EffortUpdate()
    text: TextOptions | None = None
    tools: ToolUpdate | None = None

    def to_record(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, by_alias=True)


class ForeignItem(ItemFields, Foreign):
    id_prefix = "item_"
    status: Any = "completed"

    @property
    def is_unfinished(self) -> bool:
        return False

    def message(self, param: str) -> Message:
        fields = self.fields | {"id": self.id, "status": self.status}
        return read_foreign_message(self.type, fields, param)

    def _fill_in(self) -> dict[str, Any]:
        return {}


def _type_of(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    is_reference = "id" in item and item.keys() <= {"id", "type"}
    stated = str(item.get("type") or ("item_reference" if is_reference else "message"))
    kind = READ_AS.get(stated, stated)
    return kind if kind in OWN_TYPES else "(foreign)"


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[FunctionCallOutputItem, Tag("function_call_output")]
    | Annotated[SearchCallItem, Tag("tool_search_call")]
    | Annotated[ToolsItem, Tag("additional_tools")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[ItemReference, Tag("item_reference")]
    | Annotated[AgentMessageItem, Tag("agent_message")]
    | Annotated[ConfigurationItem, Tag("configuration_update")]
    | Annotated[ForeignItem, SkipJsonSchema(), Tag("(foreign)")],
    Discriminator(_type_of, custom_error_type="untyped", custom_error_message="must be an object"),
]
