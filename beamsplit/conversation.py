"""A request as the prompt builder sees it, whichever endpoint it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from beamsplit.generation import MediaPart

Role = Literal["system", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "none", "required"]
NO_PARAMETERS: Mapping[str, Any] = {"type": "object", "properties": {}}
CUSTOM_INPUT = "input"
"""The one argument of the function that stands for a custom tool."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str | None
    name: str
    arguments: str
    """As the client sent it, so not always valid JSON."""


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    parts: tuple[str | MediaPart, ...]
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    name: str | None = None
    reasoning: str | None = None
    param: str = "messages"
    """Where the request holds it, for errors."""
    reasoning_tags: tuple[str, str] | None = None
    """For reasoning that was found in the text, the model's own markup before it and after it."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] | None = None
    strict: bool = False
    param: str = "tools"
    is_listed: bool = True
    """False for a tool that a message describes, so that adding it leaves the prefix alone."""
    grammar: str | None = None
    """For a custom tool, the Lark grammar that its input must match."""

    @property
    def definition(self) -> dict[str, Any]:
        """OpenAI's `function` object, with every key that a template may look for."""
        parameters = self.parameters or NO_PARAMETERS
        return {"name": self.name, "description": self.description, "parameters": parameters}

    @property
    def listing(self) -> dict[str, Any]:
        """The tool as an item of the `tools` that a template is given."""
        return {"type": "function", "function": self.definition}


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """A JSON schema, a regular expression or a grammar that the reply's text must match."""

    schema: Mapping[str, Any] | None = None
    regex: str | None = None
    strict: bool = False
    param: str = "response_format"
    grammar: str | None = None
    """In GBNF or Lark."""


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    """A named choice arrives as that one tool and `required`."""
    code_interpreter: bool = False
    tool_choice: ToolChoice = "auto"
    parallel_calls: bool = True
    output: OutputFormat | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    template_fallbacks: Mapping[str, Any] = field(default_factory=dict)
    """The protocol's own defaults for those, which the model's defaults override."""
    continues_last_message: bool = False
    """The last message is the assistant's, and the reply is the rest of it."""
    opens_reply: bool = True
    """Whether the prompt ends with the header of the assistant's turn."""
    documents: tuple[Mapping[str, str], ...] = ()
    """Sources for a chat template that can show them."""

    @property
    def media_parts(self) -> list[MediaPart]:
        return [p for m in self.messages for p in m.parts if isinstance(p, MediaPart)]


def find_first_unanswered(roles: Sequence[str]) -> int:
    """Finds where the messages start that the model is about to answer."""
    # A last assistant message may be the start of that answer.
    replies = (at for at in reversed(range(len(roles) - 1)) if roles[at] == "assistant")
    return next(replies, -1) + 1
