"""The body of `POST /v1/chat/completions`, and the conversation that it describes."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from beamsplit.api.http.foreign import refuse_unread
from beamsplit.api.openai.chat.media_options import DecoderOptions, ProcessorOptions, apply_options
from beamsplit.api.openai.chat.messages import ChatMessage
from beamsplit.api.openai.choices import ChoicesRequest
from beamsplit.api.openai.fields.tools import AllowedTools, FunctionSpec, NamedChoice, offer_tools
from beamsplit.api.openai.wire import (
    MAX_TOP_LOGPROBS,
    Effort,
    Options,
    Unsupported,
    Wire,
    read_template_options,
    refuse,
)
from beamsplit.conversation import Conversation, Message, ToolChoice
from beamsplit.errors import InvalidRequest, quote
from beamsplit.prompts.grammar.constraints import MAX_DECLARED_TOOLS
from beamsplit.settings.sampling import Count, TokenId

TEXT_ONLY = "replies are text only"
NO_SEARCH = "this server runs no tools; offer your own search as a function"
ONLY_FUNCTIONS = "chat takes 'function' and 'code_interpreter', and /v1/responses 'custom' too"
ALWAYS_APART = "reasoning is always parsed out, into reasoning_content"


class ChatTool(Wire):
    type: str = Field(default="function", description="`function` or `code_interpreter`.")
    function: FunctionSpec | None = None


class AllowedChoice(Wire):
    allowed_tools: AllowedTools


class ReasoningSettings(Options):
    """OpenRouter's `reasoning` or DeepSeek's `thinking`, both of which SGLang takes."""

    effort: Effort | None = Field(
        default=None, validation_alias=AliasChoices("effort", "reasoning_effort")
    )
    enabled: bool | None = Field(default=None, validation_alias=AliasChoices("enabled", "enable"))
    type: Literal["enabled", "disabled", "adaptive"] | None = None
    exclude: bool = False
    max_tokens: Count | None = Field(
        default=None, validation_alias=AliasChoices("max_tokens", "budget_tokens")
    )

    def is_on(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


class ChatRequest(ChoicesRequest):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    max_new_tokens: Count | None = Field(default=None, description="As `max_tokens`.")
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[ChatTool] = Field(default=[], max_length=MAX_DECLARED_TOOLS)
    tool_choice: ToolChoice | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[FunctionSpec] = Field(default=[], description="The older form of `tools`.")
    function_call: ToolChoice | FunctionSpec = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    reasoning: ReasoningSettings | None = Field(
        default=None, validation_alias=AliasChoices("reasoning", "thinking")
    )
    include_reasoning: bool = True
    documents: tuple[dict[str, str], ...] = Field(default=(), max_length=1024)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    echo: bool = Field(default=False, description="Put a last assistant message before the reply.")
    input_ids: list[TokenId] | None = Field(default=None, min_length=1)
    return_prompt_token_ids: bool = False
    return_prompt_text: bool = False
    mm_processor_kwargs: ProcessorOptions | None = None
    media_io_kwargs: DecoderOptions | None = None
    separate_reasoning: Annotated[Unsupported, refuse(ALWAYS_APART, unless=(True,))] = None
    modalities: Annotated[Unsupported, refuse(TEXT_ONLY, unless=([], ["text"]))] = None
    web_search_options: Annotated[Unsupported, refuse(NO_SEARCH)] = None

    def token_limit(self) -> tuple[str, int | None]:
        for field in ("max_completion_tokens", "max_tokens", "max_new_tokens"):
            if limit := getattr(self, field):
                return field, limit
        return "max_tokens", None

    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def read_fields(self) -> dict[str, Any]:
        fields = super().read_fields()
        fields["input_ids"] = self.input_ids
        if self.reasoning and self.thinking_token_budget is None:
            fields["thinking_token_budget"] = self.reasoning.max_tokens
        return fields

    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not (self.reasoning and self.reasoning.exclude)

    def read_echoed_text(self) -> str:
        last = self.messages[-1]
        if not self.echo or last.role != "assistant":
            return ""
        return "".join(part for part in last.message("messages").parts if isinstance(part, str))

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        conversation = Conversation(
            self._read_messages(),
            code_interpreter=any(tool.type == "code_interpreter" for tool in self.tools),
            # The older shape holds only one call.
            parallel_calls=self.parallel_tool_calls and not self.functions,
            output=self.output(),
            template_kwargs=self._read_template_options(),
            continues_last_message=self._continues(),
            opens_reply=self.add_generation_prompt is not False or self.continue_final_message,
            documents=self.documents,
        )
        choice = self.tool_choice
        if self.function_call != "auto" and choice == "auto":
            return offer_tools(
                conversation, self._read_specs(), self.function_call, "function_call"
            )
        if isinstance(choice, AllowedChoice):
            return offer_tools(
                conversation, self._read_specs(), choice.allowed_tools, "tool_choice"
            )
        named = choice.function if isinstance(choice, NamedChoice) else choice
        return offer_tools(conversation, self._read_specs(), named, "tool_choice")

    def _read_messages(self) -> tuple[Message, ...]:
        messages = [m.message(f"messages[{i}]") for i, m in enumerate(self.messages)]
        refuse_unread(messages)
        if self.mm_processor_kwargs or self.media_io_kwargs:
            messages = apply_options(messages, self.mm_processor_kwargs, self.media_io_kwargs)
        return tuple(messages)

    def _read_template_options(self) -> dict[str, Any]:
        effort, is_on = self.reasoning_effort, self.enable_thinking
        if self.reasoning:
            effort = self.reasoning.effort or effort
            is_on = self.reasoning.is_on() if is_on is None else is_on
        return read_template_options(self.chat_template_kwargs, effort, is_on)

    def _continues(self) -> bool:
        if not self.continue_final_message:
            return False
        field = "continue_final_message"
        if self.add_generation_prompt:
            raise InvalidRequest(f"Set {field} or add_generation_prompt, not both.", field)
        if (role := self.messages[-1].role) != "assistant":
            message = f"{field} needs an assistant message last, but the last is a {role} message."
            raise InvalidRequest(message, field)
        return True

    def _read_specs(self) -> dict[str, FunctionSpec]:
        if self.tools and self.functions:
            raise InvalidRequest("Send tools or functions, not both.", "functions")
        specs = {f"functions[{i}]": function for i, function in enumerate(self.functions)}
        for i, tool in enumerate(self.tools):
            param = f"tools[{i}].function"
            if tool.type not in ("function", "code_interpreter"):
                # It takes effect only if the model is free to choose it.
                if self.tool_choice in ("auto", "required"):
                    field = f"tools[{i}].type"
                    raise InvalidRequest(f"{field} is {quote(tool.type)}: {ONLY_FUNCTIONS}.", field)
            elif tool.function:
                specs[param] = tool.function
            elif tool.type == "function":
                raise InvalidRequest(f"{param} is required.", param)
        return specs
