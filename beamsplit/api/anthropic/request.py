"""The bodies of `POST /v1/messages` and of its `count_tokens`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from beamsplit.api.anthropic.blocks import TextBlock
from beamsplit.api.anthropic.messages import Effort, EffortConfig, Turn, history, instructions
from beamsplit.api.anthropic.tools import MessagesTool, MessagesToolChoice, Toolbox
from beamsplit.api.anthropic.unsupported import refuse_unsupported
from beamsplit.conversation import Conversation, Message, OutputFormat
from beamsplit.pipeline.request import Request
from beamsplit.prompts.grammar.constraints import MAX_DECLARED_TOOLS
from beamsplit.settings import ImageHistory

StopSequence = Annotated[str, StringConstraints(max_length=1000)]


class ThinkingConfig(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None

    def effort(self) -> Effort | None:
        """A model that has levels should aim for its budget, and not only be cut off at it."""
        if (budget := self.budget_tokens) is None:
            return None
        return "low" if budget < 4096 else "medium" if budget < 16_384 else "high"


class JsonFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: JsonFormat | None = None


class ThinkingTurns(BaseModel):
    type: Literal["thinking_turns", "all"]
    value: int = Field(default=1, ge=1)


class ClearThinking(BaseModel):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | ThinkingTurns = ThinkingTurns(type="thinking_turns")

    def applied(self, messages: list[Message]) -> list[Message]:
        """A turn runs from one user's message to the next, so it may be a whole tool loop."""
        if self.keep == "all" or self.keep.type == "all":
            return messages
        starts: list[int] = []
        start = 0
        for at, message in enumerate(messages):
            start = at if message.role == "user" else start
            if message.reasoning and starts[-1:] != [start]:
                starts.append(start)
        end = min(starts[-self.keep.value :], default=0)
        cleared = [replace(m, reasoning=None) if m.reasoning else m for m in messages[:end]]
        return cleared + messages[end:]


class ContextManagement(BaseModel):
    # Each edit goes through the whole history.
    edits: list[ClearThinking] = Field(default=[], max_length=8)


class CountTokensRequest(BaseModel):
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

    def conversation(self) -> Conversation:
        refuse_unsupported(self.model_extra or {})
        toolbox = Toolbox(self.tools or ())
        messages = [*instructions(self.system or ""), *history(self.messages, toolbox)]
        for edit in self.context_management.edits if self.context_management else ():
            messages = edit.applied(messages)
        conversation = Conversation(
            tuple(messages),
            output=self._output(),
            template_kwargs=self._thinking_options() | (self.chat_template_kwargs or {}),
            continues_last_message=self.messages[-1].role == "assistant",
        )
        return toolbox.offer(conversation, self.tool_choice or MessagesToolChoice(type="auto"))

    def _output(self) -> OutputFormat | None:
        formats = {
            "output_config.format": self.output_config and self.output_config.format,
            "output_format": self.output_format,
        }
        # Anthropic promises that a reply fits its format, so no keyword may be relaxed.
        stated = (OutputFormat(f.schema_, strict=True, param=at) for at, f in formats.items() if f)
        return next(stated, None)

    def _thinking_options(self) -> dict[str, Any]:
        """Reasoning is off unless it is asked for, since clients expect text in the first block."""
        later = [turn.output_config for turn in self.messages if turn.role == "system"]
        efforts = [each.effort for each in (self.output_config, *later) if each and each.effort]
        thinking = self.thinking
        if thinking and thinking.type == "disabled":
            return {"enable_thinking": False, "reasoning_effort": "none"}
        effort = efforts[-1] if efforts else thinking and thinking.effort()
        switch = {"enable_thinking": bool(thinking or effort)}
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

    @property
    def hides_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def neutral(self) -> Request:
        return Request(
            self.conversation(),
            self.model,
            stream=bool(self.stream),
            # A limit of 0 asks only to fill the prefix cache, which takes one step of the model.
            token_ceiling=max(self.max_tokens, 1),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=self.stop_sequences or (),
            seed=self.seed,
            min_tokens=self.min_tokens or 0,
            cache_salt=self.cache_salt or "",
            thinking_token_budget=self._thinking_budget(),
            image_history=self.image_history,
        )

    def _thinking_budget(self) -> int | None:
        if self.thinking is None or self.thinking.type == "disabled":
            return None
        return self.thinking.budget_tokens
