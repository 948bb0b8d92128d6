"""The body of `POST /v1/responses`, and the conversation that it describes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import to_json

from beamsplit.api.http.foreign import refuse_unread
from beamsplit.api.openai.fields.tools import JsonSchemaSpec
from beamsplit.api.openai.responses.input.items import ConfigurationItem, InputItem
from beamsplit.api.openai.responses.input.turns import list_tool_changes, messages_of
from beamsplit.api.openai.responses.options import (
    CacheOptions,
    CompactionOptions,
    ImageOptions,
    ReasoningOptions,
    TextOptions,
)
from beamsplit.api.openai.responses.toolbox import Toolbox
from beamsplit.api.openai.responses.tools import (
    AnyTool,
    Selection,
    echo_choice,
    echo_tools,
)
from beamsplit.api.openai.wire import (
    MAX_TOP_LOGPROBS,
    GenerationRequest,
    Unsupported,
    read_template_options,
    refuse,
)
from beamsplit.conversation import Conversation, Message, OutputFormat, ToolChoice
from beamsplit.errors import InvalidRequest
from beamsplit.pipeline.preparation.clearing import Compaction
from beamsplit.prompts.grammar.constraints import MAX_DECLARED_TOOLS
from beamsplit.settings.sampling import Count

NOT_STORED = "no conversations are stored; send previous_response_id, or the items again in input"
NO_PROMPTS = "no prompts are stored; send instructions and input"
NO_SUMMARIES = "this server writes no summaries; shorten the history in your client"
NO_COMPRESSION = "images are not compressed; send detail or max_pixels with each"
ONE_REPLY = "a response has one reply; use /v1/chat/completions for more"
LOGPROBS = "message.output_text.logprobs"
ECHOED = (
    *("instructions", "previous_response_id", "parallel_tool_calls", "max_tool_calls"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "top_logprobs"),
    *("metadata", "safety_identifier", "prompt_cache_key", "truncation"),
)
"""The fields that a response repeats just as they came."""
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
CHAT_DEFAULTS = {"function_call": "auto", "verbosity": "medium"}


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
    enable_thinking: bool | None = None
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
    background: bool = Field(default=False, description="Go on whatever becomes of the client.")
    prompt: Annotated[Unsupported, refuse(NO_PROMPTS)] = None
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: SkipJsonSchema[list[CompactionOptions]] = []
    mm_processor_kwargs: Unsupported = None
    media_io_kwargs: Unsupported = None

    earlier: ClassVar[Sequence[InputItem]] = ()
    """The items that `previous_response_id` stands for. `History` makes a copy that has them."""

    @model_validator(mode="before")
    @classmethod
    def _without_other_apis_fields(cls, values: Any) -> Any:
        for name in sorted(SENT_ELSEWHERE.keys() & values) if isinstance(values, dict) else ():
            if values[name] and values[name] != CHAT_DEFAULTS.get(name):
                advice = f"send {SENT_ELSEWHERE[name]}"
                raise InvalidRequest(f"{name} is not a field of /v1/responses; {advice}.", name)
        return values

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, list(list_tool_changes(self.input, self.earlier)))

    @property
    def prewarms(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def apply_configuration(self) -> Self:
        """Returns the request with the effort and the format that its `configuration_update` items
        set."""
        reasoning, text = self.reasoning, self.text
        for item in chain(self.earlier, self.input if isinstance(self.input, list) else ()):
            if isinstance(item, ConfigurationItem):
                reasoning = reasoning.model_copy(
                    update=item.reasoning.model_dump(exclude_unset=True)
                )
                if item.text:
                    text = text.model_copy(update={"format": item.text.format})
        if reasoning is self.reasoning:
            return self
        return self.model_copy(update={"reasoning": reasoning, "text": text})

    def read_fields(self) -> dict[str, Any]:
        fields = super().read_fields() | {"truncation": self.truncation}
        if self.prewarms:
            fields["max_tokens"] = 0
        if limits := [c.compact_threshold for c in self.context_management if c.compact_threshold]:
            fields["compaction"] = Compaction(min(limits), "context_management")
        return fields

    def token_limit(self) -> tuple[str, int | None]:
        if self.max_tokens and not self.max_output_tokens:
            return super().token_limit()
        return "max_output_tokens", self.max_output_tokens

    def alternatives(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None

    def conversation(self) -> Conversation:
        if self.input == [] and not self.earlier:
            raise InvalidRequest("input is required, as a string or at least one item.", "input")
        if (
            isinstance(self.input, list)
            and self.input
            and self.input[-1].type == "compaction_trigger"
        ):
            field = f"input[{len(self.input) - 1}]"
            raise InvalidRequest(f"{field} is a compaction_trigger, but {NO_SUMMARIES}.", field)
        messages = messages_of(self.input, self.earlier)
        refuse_unread(messages)
        if self.reasoning.context == "current_turn":
            start = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
            messages[:start] = [replace(message, reasoning=None) for message in messages[:start]]
        if system := "\n\n".join(filter(None, [self.instructions, *self.text.advice()])):
            messages.insert(0, Message("system", (system,), param="instructions"))
        conversation = Conversation(
            tuple(messages),
            parallel_calls=self.parallel_tool_calls,
            output=self._read_output(),
            template_kwargs=read_template_options(
                self.chat_template_kwargs, self.reasoning.effort, self.enable_thinking
            ),
            continues_last_message=self._continues(messages),
        )
        if self.image and self.image.context_compression == "enabled" and conversation.media_parts:
            field = "image.context_compression"
            raise InvalidRequest(f"{field}: {NO_COMPRESSION}.", field)
        return self.toolbox.offer(conversation, self.tool_choice)

    def echo(self) -> dict[str, orjson.Fragment]:
        """Returns the fields that a response repeats, serialised once for all the events that
        do."""
        values = {field: getattr(self, field) for field in ECHOED} | {
            "max_output_tokens": self.token_limit()[1],
            "tools": echo_tools(self.tools),
            "tool_choice": echo_choice(self.tool_choice),
            "text": self.text.echo(),
            "reasoning": {
                "effort": self.reasoning.effort,
                "summary": self.reasoning.wanted_summary,
            },
        }
        return {k: orjson.Fragment(to_json(v, inf_nan_mode="null")) for k, v in values.items()}

    def _continues(self, messages: list[Message]) -> bool:
        """Whether the reply continues an unfinished last message or reasoning, as in vLLM."""
        if isinstance(self.input, str) or not messages or messages[-1].role != "assistant":
            return False
        last = (self.input or self.earlier)[-1]
        return last.is_unfinished and last.type in ("message", "reasoning")

    def _read_output(self) -> OutputFormat | None:
        wanted = self.text.format
        if wanted.type == "json_schema":
            return wanted.output("text.format")
        return JsonSchemaSpec().output("text.format") if wanted.type == "json_object" else None
