"""The bodies of `POST /v1/messages` and of its `count_tokens`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, StringConstraints

from beamsplit.api.anthropic.blocks import TextBlock
from beamsplit.api.anthropic.context import ContextManagement
from beamsplit.api.anthropic.messages import (
    Effort,
    EffortConfig,
    Turn,
    read_history,
    read_instructions,
)
from beamsplit.api.anthropic.tools import MessagesTool, MessagesToolChoice, ToolTracker
from beamsplit.api.anthropic.unsupported import refuse_unsupported
from beamsplit.api.http.foreign import refuse_unread
from beamsplit.api.http.spelling import SpellChecked
from beamsplit.conversation import Conversation, OutputFormat
from beamsplit.pipeline.request import Request
from beamsplit.prompts.grammar.constraints import MAX_DECLARED_TOOLS
from beamsplit.settings import ImageHistory

StopSequence = Annotated[str, StringConstraints(max_length=1000)]


class ThinkingConfig(SpellChecked):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None

    def effort(self) -> Effort | None:
        """Chooses the reasoning effort.

        A model that has levels should aim for its budget, and not only be cut off at it."""
        if (budget := self.budget_tokens) is None:
            return None
        return "low" if budget < 4096 else "medium" if budget < 16_384 else "high"


class JsonFormat(SpellChecked):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: JsonFormat | None = None


class CountTokensRequest(SpellChecked):
    """Unknown fields, such as `cache_control` and `metadata`, are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    model: str = Field(default="auto", description="A name, an alias, a source, or `auto`.")
    messages: list[Turn] = Field(min_length=1)
    system: str | list[TextBlock] | None = None
    tools: Annotated[list[MessagesTool], Field(max_length=MAX_DECLARED_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: JsonFormat | None = Field(
        default=None, description="The older form of `output_config.format`."
    )
    context_management: ContextManagement | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    image_history: ImageHistory | bool | None = None
    allow_unread_pages: bool = False

    def to_request(self) -> Request:
        choice = self.tool_choice or MessagesToolChoice(type="auto")
        refuse_unsupported(self.model_extra or {}, choice.type in ("auto", "any"))
        toolbox = ToolTracker(self.tools or ())
        messages = (*read_instructions(self.system or ""), *read_history(self.messages, toolbox))
        refuse_unread(messages)
        conversation = Conversation(
            messages,
            output=self._read_output(),
            template_kwargs=self._read_thinking_options() | (self.chat_template_kwargs or {}),
            # Clients expect text in the first block, unless they or the operator ask for reasoning.
            template_fallbacks={"enable_thinking": False},
            # A last message that holds only a summary has become the user's.
            continues_last_message=self.messages[-1].role == "assistant" == messages[-1].role,
        )
        management = self.context_management
        return Request(
            toolbox.offer(conversation, choice),
            self.model,
            image_history=self.image_history,
            allow_unread_pages=self.allow_unread_pages,
            edits=management.clearing(frozenset(toolbox.loading_calls)) if management else (),
            compaction=management.compaction() if management else None,
            **self._read_reply_fields(),
        )

    def _read_reply_fields(self) -> dict[str, Any]:
        return {}

    def _read_output(self) -> OutputFormat | None:
        formats = {
            "output_config.format": self.output_config and self.output_config.format,
            "output_format": self.output_format,
        }
        # Anthropic promises that a reply fits its format, so no keyword may be relaxed.
        stated = (OutputFormat(f.schema_, strict=True, param=at) for at, f in formats.items() if f)
        return next(stated, None)

    def _read_thinking_options(self) -> dict[str, Any]:
        later = [turn.output_config for turn in self.messages if turn.role == "system"]
        efforts = [each.effort for each in (self.output_config, *later) if each and each.effort]
        thinking = self.thinking
        if thinking and thinking.type == "disabled":
            return {"enable_thinking": False, "reasoning_effort": "none"}
        effort = efforts[-1] if efforts else thinking and thinking.effort()
        switch = {"enable_thinking": True} if thinking or effort else {}
        return switch | {"reasoning_effort": effort} if effort else switch


class MessagesRequest(CountTokensRequest):
    max_tokens: int = Field(ge=0, lt=2**31, description="The context may end the reply sooner.")
    stream: bool | None = None
    stop_sequences: Annotated[list[StopSequence], Field(max_length=32)] | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    min_tokens: int | None = Field(default=None, ge=0)
    cache_salt: str | None = Field(default=None, max_length=1024)
    service_tier: str | None = Field(default=None, description="`flex` uses only idle capacity.")

    @property
    def hides_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def _read_reply_fields(self) -> dict[str, Any]:
        overrides = {"stop": self.stop_sequences, "min_tokens": self.min_tokens}
        return {
            "stated": [name for name, value in overrides.items() if value is not None],
            "stream": bool(self.stream),
            # A limit of 0 asks only to fill the prefix cache, which takes one step of the model.
            "token_ceiling": max(self.max_tokens, 1),
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "stop": self.stop_sequences or (),
            "seed": self.seed,
            "min_tokens": self.min_tokens or 0,
            "cache_salt": self.cache_salt or "",
            "tier": "flex" if self.service_tier == "flex" else "default",
            "thinking_token_budget": self._read_thinking_budget(),
        }

    def _read_thinking_budget(self) -> int | None:
        if self.thinking is None or self.thinking.type == "disabled":
            return None
        return self.thinking.budget_tokens
