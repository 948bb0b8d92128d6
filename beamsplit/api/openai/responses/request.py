"""The body of `POST /v1/responses`, and the conversation that it describes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import AliasChoices, Field, model_validator
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import to_json

from beamsplit.api.openai.responses.input import InputItem, added_tools, messages_of
from beamsplit.api.openai.responses.tools import (
    AnyTool,
    Selection,
    Toolbox,
    echo_of_choice,
    echo_of_tools,
)
from beamsplit.api.openai.tools import JsonSchemaSpec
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
from beamsplit.errors import InvalidRequest
from beamsplit.prompts.grammar.constraints import MAX_DECLARED_TOOLS

NOT_STORED = "no conversations are stored; send previous_response_id, or the items again in input"
NO_BACKGROUND = "a reply ends with its request; send stream: true to follow a long one"
NO_PROMPTS = "no prompts are stored; send instructions and input"
NO_DROPPING = "input is never shortened for you; leave out the oldest items yourself"
NO_MODES = "a model has one way to reason; send reasoning.effort"
NO_PREWARMING = "every request fills the prefix cache; send max_output_tokens: 1"
NO_COMPRESSION = "images are not compressed; send detail or max_pixels with each"
ONE_REPLY = "a response has one reply; use /v1/chat/completions for more"
LOGPROBS = "message.output_text.logprobs"
ECHOED = (
    *("instructions", "previous_response_id", "parallel_tool_calls", "max_tool_calls"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "top_logprobs"),
    *("metadata", "safety_identifier", "prompt_cache_key"),
)
"""The fields that a response repeats just as they came."""
VERBOSITY = {"low": "Keep your answers short.", "high": "Give thorough, detailed answers."}
TO_CHAT = "it to /v1/chat/completions"
SENT_ELSEWHERE = {
    **dict.fromkeys(("messages", "previous_input_messages", "input_ids", "documents"), "input"),
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens"), "max_output_tokens"),
    **dict.fromkeys(("functions", "web_search_options"), "tools"),
    **dict.fromkeys(("continue_final_message", "echo", "return_prompt_text"), TO_CHAT),
    **dict.fromkeys(("return_prompt_token_ids", "return_tokens_as_token_ids"), TO_CHAT),
    "enable_response_messages": "a chat request to /tokenize",
    "function_call": "tool_choice",
    "logprobs": "top_logprobs",
    **dict.fromkeys(("reasoning_effort", "thinking"), "reasoning.effort"),
    "stop_sequences": "stop",
    "system": "instructions",
    "verbosity": "text.verbosity",
}
"""Chat's and vLLM's fields that would change the reply, each with what to send instead."""


class TextFormat(JsonSchemaSpec):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str = ""


class TextOptions(Wire):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] = "medium"

    def advice(self) -> list[str]:
        """An open model has no setting for these, so it is told."""
        about = self.format.description and f"About your reply's format: {self.format.description}"
        return [VERBOSITY.get(self.verbosity, ""), about]

    def echo(self) -> dict[str, Any]:
        is_schema = self.format.type == "json_schema"
        fields = vars(self.format) if is_schema else {"type": self.format.type}
        stated = {key.removesuffix("_"): value for key, value in fields.items()}
        return {"format": stated, "verbosity": self.verbosity}


class ReasoningOptions(Wire):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = Field(
        default=None, validation_alias=AliasChoices("summary", "generate_summary")
    )
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Annotated[Unsupported, refuse(NO_MODES, unless=("standard",))] = None
    experimental: Annotated[Unsupported, refuse(NO_MODES, unless=({},))] = None

    @property
    def wanted_summary(self) -> str | None:
        return None if self.summary == "none" else self.summary


class CacheOptions(Wire):
    prewarm: Annotated[Unsupported, refuse(NO_PREWARMING, unless=(False,))] = None


class ImageOptions(Wire):
    context_compression: Annotated[
        Unsupported, refuse(NO_COMPRESSION, unless=("auto", "disabled"))
    ] = None


class ResponsesRequest(GenerationRequest):
    input: str | list[InputItem] = Field(
        default=[], description="Required, unless there is a `previous_response_id`."
    )
    instructions: str | None = None
    previous_response_id: str | None = Field(default=None, max_length=256)
    store: bool | None = Field(default=None, description="Unset, it is stored if it can be.")
    max_output_tokens: Count | None = None
    tools: list[AnyTool] = Field(default=[], max_length=MAX_DECLARED_TOOLS)
    tool_choice: ToolChoice | Selection = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(default=None, description="Counts only built-in tools.")
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include_reasoning: bool = True
    include: list[str] = Field(default=[], description=f"`{LOGPROBS}` asks for logprobs.")
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[str, str] = Field(default={}, max_length=16)
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    client_metadata: SkipJsonSchema[Any] = None
    prompt_cache_options: SkipJsonSchema[CacheOptions | None] = None
    image: SkipJsonSchema[ImageOptions | None] = None
    n: Annotated[SkipJsonSchema[int], refuse(ONE_REPLY, unless=(1,))] = 1
    conversation_: Annotated[Unsupported, refuse(NOT_STORED), Field(alias="conversation")] = None
    background: Annotated[Unsupported, refuse(NO_BACKGROUND, unless=(False,))] = None
    prompt: Annotated[Unsupported, refuse(NO_PROMPTS)] = None
    truncation: Annotated[Unsupported, refuse(NO_DROPPING, unless=("disabled",))] = None
    context_management: Annotated[Unsupported, refuse(NO_DROPPING, unless=([],))] = None

    earlier: ClassVar[Sequence[InputItem]] = ()
    """The items that `previous_response_id` stands for. `History` makes a copy that has them."""

    @model_validator(mode="before")
    @classmethod
    def _without_other_apis_fields(cls, values: Any) -> Any:
        for name in sorted(SENT_ELSEWHERE.keys() & values) if isinstance(values, dict) else ():
            if values[name]:
                advice = f"send {SENT_ELSEWHERE[name]}"
                raise InvalidRequest(f"{name} is not a field of /v1/responses; {advice}.", name)
        return values

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, added_tools(self.input, self.earlier))

    def token_limit(self) -> tuple[str, int | None]:
        if self.max_tokens and not self.max_output_tokens:
            return super().token_limit()
        return "max_output_tokens", self.max_output_tokens

    def alternatives(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None

    def conversation(self) -> Conversation:
        if self.input == [] and not self.earlier:
            raise InvalidRequest("input is required, as a string or at least one item.", "input")
        messages = messages_of(self.input, self.earlier)
        if self.reasoning.context == "current_turn":
            start = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
            messages[:start] = [replace(message, reasoning=None) for message in messages[:start]]
        if system := "\n\n".join(filter(None, [self.instructions, *self.text.advice()])):
            messages.insert(0, Message("system", (system,), param="instructions"))
        conversation = Conversation(
            tuple(messages),
            parallel_calls=self.parallel_tool_calls,
            output=self._output(),
            template_kwargs=template_options(self.chat_template_kwargs, self.reasoning.effort),
            continues_last_message=self._continues(messages),
        )
        return self.toolbox.offer(conversation, self.tool_choice)

    def echo(self) -> dict[str, orjson.Fragment]:
        """The fields that a response repeats, serialised once for all the events that do."""
        values = {field: getattr(self, field) for field in ECHOED} | {
            "max_output_tokens": self.token_limit()[1],
            "tools": echo_of_tools(self.tools),
            "tool_choice": echo_of_choice(self.tool_choice),
            "text": self.text.echo(),
            "reasoning": {
                "effort": self.reasoning.effort,
                "summary": self.reasoning.wanted_summary,
            },
        }
        return {k: orjson.Fragment(to_json(v, inf_nan_mode="null")) for k, v in values.items()}

    def _continues(self, messages: list[Message]) -> bool:
        """As in vLLM, the reply is the rest of a last message or reasoning that is unfinished."""
        if isinstance(self.input, str) or not messages or messages[-1].role != "assistant":
            return False
        last = (self.input or self.earlier)[-1]
        return last.is_unfinished and last.type in ("message", "reasoning")

    def _output(self) -> OutputFormat | None:
        wanted = self.text.format
        if wanted.type == "json_schema":
            return wanted.output("text.format")
        return JsonSchemaSpec().output("text.format") if wanted.type == "json_object" else None
