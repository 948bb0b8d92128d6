"""The Responses API's kinds of tool. A model knows only functions, so each becomes one."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag
from pydantic.json_schema import SkipJsonSchema

from beamsplit.api.http.foreign import Foreign
from beamsplit.api.openai.fields.tools import FunctionSpec
from beamsplit.api.openai.wire import Wire, refuse
from beamsplit.conversation import CUSTOM_INPUT, ToolChoice
from beamsplit.prompts.grammar.constraints import MAX_DECLARED_TOOLS, MAX_TOOLS
from beamsplit.prompts.grammar.rules import pattern

NOT_HOSTED = "this server runs no tools; send tools of type 'function', and run their calls"
TOOL_TYPES = "a tool's type is function, custom, namespace or one of OpenAI's built-in tools"
BUILT_IN = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "computer"),
    *("shell", "local_shell", "apply_patch", "tool_search", "programmatic_tool_calling"),
    *("clock", "video_read"),
)
"""How the types of OpenAI's built-in tools start. Some go on with `_preview` or a date."""

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
NamespaceName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,126}$")]


def qualify(namespace: str | None, name: str) -> str:
    """Returns the name that the model knows a tool by."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class ToolType(Wire):
    """A base class is validated first, so a hosted tool's error names `type`, not `name`."""

    type: Annotated[Literal["function"], refuse(NOT_HOSTED, unless=("function",))] = "function"


class FunctionTool(FunctionSpec, ToolType):
    allowed_callers: list[str] = ["direct"]

    def function(self) -> FunctionSpec:
        return self

    def echo(self) -> dict[str, Any]:
        return {"type": self.type} | {key: getattr(self, key) for key in FunctionSpec.model_fields}


class FreeText(Wire):
    type: Literal["text"]


class GrammarFormat(Wire):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Wire):
    """Its input is one text, which the model writes as the only argument of a function."""

    type: Literal["custom"]
    name: Name
    description: str = ""
    format: FreeText | GrammarFormat = Field(FreeText(type="text"), discriminator="type")
    allowed_callers: list[str] = ["direct"]

    @property
    def grammar(self) -> str | None:
        if isinstance(stated := self.format, FreeText):
            return None
        is_lark = stated.syntax == "lark"
        return stated.definition if is_lark else f"start: {pattern(stated.definition or '()')}"

    def function(self) -> FunctionSpec:
        # Some templates leave out the descriptions of arguments, so this goes in the tool's.
        advice = f"Give the tool's whole input, as plain text, in the argument `{CUSTOM_INPUT}`."
        if isinstance(stated := self.format, GrammarFormat):
            kind = "Lark grammar" if stated.syntax == "lark" else "regular expression"
            advice += f" The text must match this {kind}:\n{stated.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's input."}},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
        description = join_paragraphs(self.description, advice)
        return FunctionSpec(
            name=self.name, description=description, parameters=parameters, strict=True
        )

    def echo(self) -> dict[str, Any]:
        return self.model_dump(exclude={"allowed_callers"})


class SearchTool(Wire):
    """The client searches its own tools, and its result makes those that it found callable."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str = ""
    parameters: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return self.type

    def function(self) -> FunctionSpec:
        return FunctionSpec(
            name=self.name, description=self.description, parameters=self.parameters
        )

    def echo(self) -> dict[str, Any]:
        return self.model_dump()


def _type_of(tool: Any) -> str | None:
    """Returns a tool's type.

    pydantic also asks this of a validated tool, when it serialises one."""
    tool = vars(tool) if isinstance(tool, Wire) else tool
    if not isinstance(tool, dict):
        return None
    stated = str(tool.get("type") or "function")
    if (stated, tool.get("execution")) == ("tool_search", "client"):
        return stated
    return "built-in" if stated.startswith(BUILT_IN) else stated


Member = Annotated[
    Annotated[FunctionTool, Tag("function")] | Annotated[CustomTool, Tag("custom")],
    Discriminator(
        _type_of,
        custom_error_type="unsupported",
        custom_error_message="a namespace holds tools of type function or custom",
    ),
]


class NamespaceTool(Wire):
    type: Literal["namespace"]
    name: NamespaceName
    description: str = ""
    tools: list[Member] = Field(max_length=MAX_DECLARED_TOOLS)

    def echo(self) -> dict[str, Any]:
        return self.model_dump(exclude={"tools"}) | {"tools": [t.echo() for t in self.tools]}


class BuiltInTool(Wire):
    """It is left out of the prompt, and of the tools that the response repeats."""

    type: str = Field(pattern=f"^({'|'.join(BUILT_IN)})")


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[NamespaceTool, Tag("namespace")]
    | Annotated[SearchTool, Tag("tool_search")]
    | Annotated[BuiltInTool, Tag("built-in")],
    Discriminator(_type_of, custom_error_type="unsupported", custom_error_message=TOOL_TYPES),
]
ReplayedTool = Annotated[AnyTool | SkipJsonSchema[Foreign], Field(union_mode="left_to_right")]
"""A tool in a history, where one of an unknown type is left out and not refused."""


class ChosenFunction(FunctionTool):
    """As in chat, it may define the function as well as name it."""

    namespace: NamespaceName | None = None


class ChosenCustom(Wire):
    type: Literal["custom"]
    name: Name
    namespace: NamespaceName | None = None


class AllowedTool(Wire):
    type: str = "function"
    name: Name | None = None
    namespace: NamespaceName | None = None
    function: FunctionSpec | None = None

    def echo(self) -> dict[str, Any]:
        named = {"name": self.function.name} if self.function else {}
        return self.model_dump(exclude={"function"}, exclude_none=True) | named


class AllowedFunctions(Wire):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[AllowedTool] = Field(max_length=MAX_TOOLS)


def _kind_of(choice: Any) -> str | None:
    if not isinstance(choice, dict):
        return None
    return choice["type"] if choice.get("type") in ("allowed_tools", "custom") else "function"


Selection = Annotated[
    Annotated[ChosenFunction, Tag("function")]
    | Annotated[ChosenCustom, Tag("custom")]
    | Annotated[AllowedFunctions, Tag("allowed_tools")],
    Discriminator(_kind_of),
]


def echo_choice(choice: ToolChoice | Selection) -> str | dict[str, Any]:
    if isinstance(choice, str):
        return choice
    if isinstance(choice, AllowedFunctions):
        tools = [tool.echo() for tool in choice.tools if not tool.type.startswith(BUILT_IN)]
        return {"type": choice.type, "mode": choice.mode, "tools": tools}
    return choice.model_dump(include={"type", "name", "namespace"}, exclude_none=True)


def echo_tools(tools: Sequence[AnyTool]) -> list[dict[str, Any]]:
    return [tool.echo() for tool in tools if not isinstance(tool, BuiltInTool)]


def join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
