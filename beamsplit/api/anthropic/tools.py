"""A request's tools: which are listed in the prompt, which load later, and which may be called."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from beamsplit.api.http.foreign import as_text
from beamsplit.api.http.spelling import SpellChecked
from beamsplit.conversation import Conversation, Tool
from beamsplit.errors import InvalidRequest, quote
from beamsplit.prompts.grammar.constraints import MAX_TOOLS_CHARACTERS

TOOL_SEARCH = "tool_search_tool"
HOSTED = (
    "web_search",
    "web_fetch",
    "code_execution",
    "advisor",
    "mcp_toolset",
    "wait",
    TOOL_SEARCH,
)
"""How the types start of the tools that Anthropic's servers run, and of its `wait`."""
# A short block can load a long tool, withdraw it and load it again.
MAX_LOADED_CHARACTERS = 4 * MAX_TOOLS_CHARACTERS


class MessagesTool(SpellChecked):
    type: str | None = None
    name: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_hosted(self) -> bool:
        return (self.type or "").startswith(HOSTED)

    @property
    def is_custom(self) -> bool:
        return self.type in (None, "custom")

    def refusal(self, param: str) -> InvalidRequest:
        return InvalidRequest(
            f"{param}.type: only Claude knows the tool {quote(self.type)}; "
            "describe it as a custom tool, with an input_schema.",
            f"{param}.type",
        )

    def tool(self, param: str) -> Tool:
        if self.name is None or self.input_schema is None:
            field = f"{param}.{'input_schema' if self.name else 'name'}"
            raise InvalidRequest(f"{field} is required.", field)
        examples = [f"Example input: {as_text(each)}" for each in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(self.name, description, self.input_schema, bool(self.strict), param)


class MessagesToolChoice(SpellChecked):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ToolTracker:
    """Follows the tools through a conversation, whose messages may load or withdraw some."""

    def __init__(self, specs: Sequence[MessagesTool]) -> None:
        self._declared: dict[str, Tool] = {}
        self._available: dict[str, Tool] = {}
        self._loaded_characters = 0
        self._hosted = {spec.name for spec in specs if spec.is_hosted}
        self._refusals: dict[str | None, InvalidRequest] = {}
        """By name, for the tools whose schemas only Claude knows."""
        self.loading_calls: set[str] = set()
        """The calls whose results describe tools, and so must never be cleared."""
        # Nothing here runs Anthropic's tool search, so the tools that it would find are listed.
        lists_all = any((spec.type or "").startswith(TOOL_SEARCH) for spec in specs)
        for index, spec in enumerate(specs):
            param = f"tools[{index}]"
            if not spec.is_custom:
                if not spec.is_hosted:
                    self._refusals[spec.name] = spec.refusal(param)
                continue
            tool = spec.tool(param)
            if tool.name in self._declared:
                raise InvalidRequest(f"{param}: two tools are named {quote(tool.name)}.", param)
            self._declared[tool.name] = tool
            if lists_all or not spec.defer_loading:
                self._available[tool.name] = tool

    def load(self, name: str, param: str) -> str:
        """Makes a tool available, and returns the text that tells the model so.

        That text goes where the tool was loaded. The list at the top of the prompt stays as it is.
        """
        # A history may name a tool that its client has since stopped offering.
        if (tool := self._declared.get(name)) is None:
            return f"The tool {name} is not available."
        if name in self._available:
            return f"The tool {name} is available."
        self._available[name] = replace(tool, is_listed=False)
        definition = as_text(tool.definition)
        self._loaded_characters += len(definition)
        if self._loaded_characters > MAX_LOADED_CHARACTERS:
            raise InvalidRequest(
                f"{param}: the tools that the messages load have {self._loaded_characters:,} "
                f"characters or more; the limit is {MAX_LOADED_CHARACTERS:,}.",
                param,
            )
        return f"You can now also call this tool: {definition}"

    def define(self, spec: MessagesTool, param: str) -> str:
        if not spec.is_custom:
            return f"The tool {spec.name or spec.type} is not available."
        tool = self._declared[spec.name or ""] = spec.tool(param)
        self._available.pop(tool.name, None)
        return self.load(tool.name, param)

    def withdraw(self, name: str) -> str:
        self._available.pop(name, None)
        self._refusals.pop(name, None)
        return f"The tool {name} is no longer available."

    def offer(self, conversation: Conversation, choice: MessagesToolChoice) -> Conversation:
        for name, refusal in self._refusals.items():
            if choice.type in ("auto", "any") or (choice.type, choice.name) == ("tool", name):
                raise refusal
        tools = tuple(self._available.values())
        if choice.type == "tool":
            tools = (self._find_named(choice.name, "tool_choice.name"),)
        elif choice.type == "any" and not tools:
            message = "tool_choice is 'any', but there is no custom tool to call."
            raise InvalidRequest(message, "tool_choice")
        if not any(tool.is_listed for tool in tools):
            # A template tells the model how to write a call only when it lists a tool.
            tools = tuple(replace(tool, is_listed=True) for tool in tools)
        is_forced = choice.type in ("any", "tool")
        return replace(
            conversation,
            tools=tools,
            tool_choice="required" if is_forced else "none" if choice.type == "none" else "auto",
            parallel_calls=not (choice.disable_parallel_tool_use or choice.type == "tool"),
        )

    def _find_named(self, name: str | None, param: str) -> Tool:
        if name is None:
            raise InvalidRequest(f"{param} is required.", param)
        if name in self._declared:
            return self._declared[name]
        known = f"the tools are {quote(list(self._declared), 400)}"
        why = "this server runs no tools" if name in self._hosted else known
        raise InvalidRequest(f"{param} names {quote(name)}; {why}.", param)
