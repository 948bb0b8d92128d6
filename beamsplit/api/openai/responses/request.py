"""The body of `POST /v1/responses`, and the conversation that it describes."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import Discriminator, Field, Tag
from pydantic_core import to_json

from beamsplit.api.openai.responses.input import InputItem, messages_of
from beamsplit.api.openai.tools import AllowedTools, FunctionSpec, JsonSchemaSpec, offer_tools
from beamsplit.api.openai.wire import (
    MAX_TOP_LOGPROBS,
    Count,
    Effort,
    GenerationRequest,
    Unsupported,
    Wire,
    refuse,
    template_options,
)
from beamsplit.conversation import Conversation, Message, OutputFormat, ToolChoice

NOT_STORED = "nothing is stored; send the earlier input and output items again in input"
NO_BACKGROUND = "nothing is stored to fetch later; send stream: true to follow a long reply"
NO_PROMPTS = "no prompts are stored; send instructions and input"
NO_DROPPING = "input is never shortened for you; leave out the oldest items yourself"
NOT_HOSTED = "this server runs no tools; send tools of type 'function', and run their calls"
ONE_REPLY = "a response has one reply; use /v1/chat/completions for more"
LOGPROBS = "message.output_text.logprobs"
ECHOED = (
    *("instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning"),
    *("temperature", "top_p", "top_logprobs", "max_output_tokens", "metadata"),
)


class ToolType(Wire):
    """A base class is validated first, so a hosted tool's error names `type`, not `name`."""

    type: Annotated[Literal["function"], refuse(NOT_HOSTED, unless=("function",))] = "function"


class FunctionTool(FunctionSpec, ToolType):
    pass


class AllowedFunctions(AllowedTools):
    type: Literal["allowed_tools"]


def _kind_of(choice: Any) -> str | None:
    if not isinstance(choice, dict):
        return None
    return "several" if choice.get("type") == "allowed_tools" else "one"


Selection = Annotated[
    Annotated[FunctionTool, Tag("one")] | Annotated[AllowedFunctions, Tag("several")],
    Discriminator(_kind_of),
]


class TextFormat(JsonSchemaSpec):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"


class TextOptions(Wire):
    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(Wire):
    effort: Effort | None = None


class ResponsesRequest(GenerationRequest):
    input: str | Annotated[list[InputItem], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[FunctionTool] = []
    tool_choice: ToolChoice | Selection = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field(default=[], description=f"`{LOGPROBS}` asks for logprobs.")
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[str, str] = Field(default={}, max_length=16)
    chat_template_kwargs: dict[str, Any] = {}
    n: Annotated[Unsupported, refuse(ONE_REPLY, unless=(1,))] = 1
    previous_response_id: Annotated[Unsupported, refuse(NOT_STORED)] = None
    conversation_: Annotated[Unsupported, refuse(NOT_STORED), Field(alias="conversation")] = None
    background: Annotated[Unsupported, refuse(NO_BACKGROUND, unless=(False,))] = None
    prompt: Annotated[Unsupported, refuse(NO_PROMPTS)] = None
    truncation: Annotated[Unsupported, refuse(NO_DROPPING, unless=("disabled",))] = None
    context_management: Annotated[Unsupported, refuse(NO_DROPPING, unless=([],))] = None

    def token_limit(self) -> tuple[str, int | None]:
        if self.max_tokens and not self.max_output_tokens:
            return super().token_limit()
        return "max_output_tokens", self.max_output_tokens

    def alternatives(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None

    def conversation(self) -> Conversation:
        messages = messages_of(self.input)
        if self.instructions:
            messages.insert(0, Message("system", (self.instructions,), param="instructions"))
        conversation = Conversation(
            tuple(messages),
            parallel_calls=self.parallel_tool_calls,
            output=self._output(),
            template_kwargs=template_options(self.chat_template_kwargs, self.reasoning.effort),
        )
        specs: dict[str, FunctionSpec] = {f"tools[{i}]": t for i, t in enumerate(self.tools)}
        return offer_tools(conversation, specs, self.tool_choice, "tool_choice")

    def echo(self) -> dict[str, orjson.Fragment]:
        """The fields that a response repeats, serialised once for all the events that do."""
        values = {field: _plain(getattr(self, field)) for field in ECHOED}
        return {k: orjson.Fragment(to_json(v, inf_nan_mode="null")) for k, v in values.items()}

    def _output(self) -> OutputFormat | None:
        wanted = self.text.format
        if wanted.type == "json_schema":
            return wanted.output("text.format")
        return JsonSchemaSpec().output("text.format") if wanted.type == "json_object" else None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, TextFormat) and value.type != "json_schema":
        return {"type": value.type}
    if isinstance(value, Wire):
        return {key.removesuffix("_"): _plain(item) for key, item in vars(value).items()}
    return value
