"""Tools and output schemas as they arrive, and the checks that need no model."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field, model_validator

from beamsplit.api.openai.wire import Options, Wire
from beamsplit.conversation import Conversation, OutputFormat, Tool, ToolChoice
from beamsplit.errors import InvalidRequest, quote

CODE_INTERPRETER = "python"
SCHEMA_LABELS = frozenset({"name", "description", "strict"})
# A schema that constrains anything has one of these at its root.
SCHEMA_KEYWORDS = frozenset(
    {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
)


class FunctionSpec(Options):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    # Tools that were written for Anthropic or MCP come with their schemas under other names.
    parameters: dict[str, Any] | None = Field(
        default=None, validation_alias=AliasChoices("parameters", "input_schema", "inputSchema")
    )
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

    @model_validator(mode="before")
    @classmethod
    def _with_schema_in_place(cls, values: Any) -> Any:
        """Clients often leave out the `schema` key, and put the schema's own keys here."""
        if not isinstance(values, dict) or values.get("schema") is not None:
            return values
        # Responses has the format's `type` in the same object.
        if "type" in cls.model_fields and values.get("type") != "json_schema":
            return values
        labels = SCHEMA_LABELS | cls.model_fields.keys()
        rest = {key: value for key, value in values.items() if key not in labels}
        if rest and SCHEMA_KEYWORDS.isdisjoint(rest):
            raise ValueError(f"the schema belongs under 'schema', not {quote(next(iter(rest)))}")
        return {**values, "schema": rest} if rest else values

    def output(self, param: str) -> OutputFormat:
        return OutputFormat(schema=self.schema_, strict=self.strict, param=param)


def offer_tools(
    conversation: Conversation,
    specs: dict[str, FunctionSpec],
    choice: ToolChoice | FunctionSpec | AllowedTools,
    choice_param: str,
) -> Conversation:
    """Adds the tools that `choice` leaves open. `specs` are keyed by their `param`."""
    tools: dict[str, Tool] = {}
    for param, spec in specs.items():
        if spec.name in tools or (conversation.code_interpreter and spec.name == CODE_INTERPRETER):
            raise InvalidRequest(f"{param}: two tools are named {quote(spec.name)}.", param)
        tools[spec.name] = spec.tool(param)

    if isinstance(choice, AllowedTools):
        tools = {name: _find_named(tools, name, choice_param) for name in choice.names}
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
    tool = choice.tool(choice_param) if defined else _find_named(tools, choice.name, choice_param)
    return replace(
        conversation,
        tools=(tool,),
        code_interpreter=False,
        tool_choice="required",
        parallel_calls=False,
    )


def _find_named(tools: dict[str, Tool], name: str, param: str) -> Tool:
    if name not in tools:
        known = quote(list(tools), 400)
        raise InvalidRequest(f"{param} names {quote(name)}; the tools are {known}.", param)
    return tools[name]
