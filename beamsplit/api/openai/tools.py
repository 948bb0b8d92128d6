"""Tools and output schemas as they arrive, and the checks that need no model."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from beamsplit.api.openai.wire import Wire
from beamsplit.conversation import Conversation, OutputFormat, Tool, ToolChoice
from beamsplit.errors import InvalidRequest, quoted

CODE_INTERPRETER = "python"


class FunctionSpec(Wire):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def tool(self, param: str) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict, param)


class NamedChoice(Wire):
    function: FunctionSpec


class AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice | FunctionSpec]

    @property
    def names(self) -> list[str]:
        return [t.function.name if isinstance(t, NamedChoice) else t.name for t in self.tools]


class JsonSchemaSpec(Wire):
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    strict: bool = False

    def output(self, param: str) -> OutputFormat:
        return OutputFormat(schema=self.schema_, strict=self.strict, param=param)


def offer_tools(
    conversation: Conversation,
    specs: dict[str, FunctionSpec],
    choice: ToolChoice | FunctionSpec | AllowedTools,
    choice_param: str,
) -> Conversation:
    """Add the tools that `choice` leaves open. `specs` are keyed by their place in the request."""
    tools: dict[str, Tool] = {}
    for param, spec in specs.items():
        if spec.name in tools or (conversation.code_interpreter and spec.name == CODE_INTERPRETER):
            raise InvalidRequest(f"{param}: two tools are named {quoted(spec.name)}.", param)
        tools[spec.name] = spec.tool(param)

    if isinstance(choice, AllowedTools):
        tools = {name: _named(tools, name, choice_param) for name in choice.names}
        conversation, choice = replace(conversation, code_interpreter=False), choice.mode
    if isinstance(choice, str):
        if choice == "required" and not (tools or conversation.code_interpreter):
            raise InvalidRequest(
                f"{choice_param} is 'required', but no tool was sent.", choice_param
            )
        return replace(conversation, tools=tuple(tools.values()), tool_choice=choice)
    if conversation.code_interpreter and choice.name == CODE_INTERPRETER:
        return replace(conversation, tool_choice="required")
    # Functionary's clients may define the tool in the choice itself.
    defined = choice.description or choice.parameters is not None
    tool = choice.tool(choice_param) if defined else _named(tools, choice.name, choice_param)
    return replace(
        conversation,
        tools=(tool,),
        code_interpreter=False,
        tool_choice="required",
        parallel_calls=False,
    )


def _named(tools: dict[str, Tool], name: str, param: str) -> Tool:
    if name not in tools:
        known = quoted(list(tools), 400)
        raise InvalidRequest(f"{param} names {quoted(name)}; the tools are {known}.", param)
    return tools[name]
