"""The body of `POST /v1/chat/completions`, and the conversation that it describes."""

from typing import Annotated, Any, Literal

from pydantic import Field

from beamsplit.api.openai.chat.messages import ChatMessage
from beamsplit.api.openai.tools import (
    AllowedTools,
    FunctionSpec,
    JsonSchemaSpec,
    NamedChoice,
    offer_tools,
)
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
from beamsplit.conversation import Conversation, OutputFormat, ToolChoice
from beamsplit.errors import InvalidRequest

TEXT_ONLY = "replies are text only"
NO_SEARCH = "this server runs no tools; offer your own search as a function"


class ChatTool(Wire):
    type: Literal["function", "code_interpreter"] = "function"
    function: FunctionSpec | None = None


class AllowedChoice(Wire):
    allowed_tools: AllowedTools


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaSpec | None = None


class ChatRequest(GenerationRequest):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    max_new_tokens: Count | None = Field(default=None, description="As `max_tokens`.")
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[ChatTool] = []
    tool_choice: ToolChoice | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[FunctionSpec] = Field(default=[], description="The older form of `tools`.")
    function_call: ToolChoice | FunctionSpec = "auto"
    response_format: ResponseFormat = ResponseFormat(type="text")
    regex: str | None = Field(default=None, description="A pattern for the whole reply.")
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    modalities: Annotated[Unsupported, refuse(TEXT_ONLY, unless=([], ["text"]))] = None
    audio: Annotated[Unsupported, refuse(TEXT_ONLY)] = None
    web_search_options: Annotated[Unsupported, refuse(NO_SEARCH)] = None

    def token_limit(self) -> tuple[str, int | None]:
        for field in ("max_completion_tokens", "max_tokens", "max_new_tokens"):
            if limit := getattr(self, field):
                return field, limit
        return "max_tokens", None

    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        conversation = Conversation(
            tuple(m.message(f"messages[{i}]") for i, m in enumerate(self.messages)),
            code_interpreter=any(tool.type == "code_interpreter" for tool in self.tools),
            # The older shape has room for one call.
            parallel_calls=self.parallel_tool_calls and not self.functions,
            output=self._output(),
            template_kwargs=template_options(self.chat_template_kwargs, self.reasoning_effort),
        )
        choice = self.tool_choice
        if self.function_call != "auto" and choice == "auto":
            return offer_tools(conversation, self._specs(), self.function_call, "function_call")
        if isinstance(choice, AllowedChoice):
            return offer_tools(conversation, self._specs(), choice.allowed_tools, "tool_choice")
        named = choice.function if isinstance(choice, NamedChoice) else choice
        return offer_tools(conversation, self._specs(), named, "tool_choice")

    def _specs(self) -> dict[str, FunctionSpec]:
        if self.tools and self.functions:
            raise InvalidRequest("Send tools or functions, not both.", "functions")
        specs = {f"functions[{i}]": function for i, function in enumerate(self.functions)}
        for i, tool in enumerate(self.tools):
            param = f"tools[{i}].function"
            if tool.function:
                specs[param] = tool.function
            elif tool.type == "function":
                raise InvalidRequest(f"{param} is required.", param)
        return specs

    def _output(self) -> OutputFormat | None:
        kind, spec = self.response_format.type, self.response_format.json_schema
        if self.regex is not None:
            if kind != "text":
                raise InvalidRequest("Send regex or response_format, not both.", "regex")
            return OutputFormat(regex=self.regex, param="regex")
        if kind == "json_schema":
            param = "response_format.json_schema"
            if spec is None:
                raise InvalidRequest(f"{param} is required with that type.", param)
            return spec.output(param)
        return JsonSchemaSpec().output("response_format") if kind == "json_object" else None
