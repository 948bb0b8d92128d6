"""What request bodies share: how null is read, and the fields that steer sampling."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from beamsplit.api.openai.unsupported import NO_BEAMS, refuse_unsupported
from beamsplit.conversation import Conversation
from beamsplit.pipeline.request import RawPrompt, Request
from beamsplit.pipeline.sampling import UNSET
from beamsplit.settings import ImageHistory

MAX_CHOICES = 32
MAX_TOP_LOGPROBS = 20

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
StopString = Annotated[str, StringConstraints(max_length=1000)]
BadWord = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Salt = Annotated[str, StringConstraints(max_length=1024)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
# A field of OpenAI's that is declared only to be refused, because ignoring it would mislead.
Unsupported = SkipJsonSchema[Any]


def refuse(advice: str, *, unless: tuple[Any, ...] = ()) -> BeforeValidator:
    """Answers any value but those in `unless` with `advice` on what to send instead."""

    def check(value: Any) -> Any:
        if value not in unless:
            raise PydanticCustomError("unsupported", advice)
        return value

    return BeforeValidator(check)


class Wire(BaseModel):
    """Part of a request. Unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        if isinstance(values, dict) and None in values.values():
            return {key: value for key, value in values.items() if value is not None}
        return values


class StreamOptions(Wire):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Wire):
    """The fields of every route that generates."""

    model: str = Field(default="auto", description="A name, an alias, a source, or `auto`.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: Count | None = Field(default=None, description="Default: all the room left.")
    min_tokens: int = Field(default=0, ge=0)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, description="0 and -1 keep every token.")
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=10)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=1024
    )
    stop: StopString | Annotated[list[StopString], Field(max_length=32)] = []
    # With the model's own, more than 128 would kill a vLLM worker.
    stop_token_ids: list[TokenId] = Field(default=[], max_length=64)
    ignore_eos: bool = False
    image_history: ImageHistory | bool | None = Field(
        default=None, description="Shrinks, then replaces, a conversation's oldest images."
    )
    best_of: Count = Field(default=1, description="Only on the TGI engine.")
    min_p: float = Field(default=0, ge=0, le=1)
    # On a GPU, vLLM has room for 1,024 allowed tokens, and for 64 words in two spellings each.
    allowed_token_ids: list[TokenId] | None = Field(default=None, min_length=1, max_length=1024)
    bad_words: tuple[BadWord, ...] = Field(default=(), max_length=64)
    thinking_token_budget: int | None = Field(default=None, ge=-1, lt=2**31)
    include_stop_str_in_output: bool = Field(
        default=False, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Count | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: Salt = ""
    extra_key: Salt = Field(default="", description="As `cache_salt`.")
    length_penalty: Annotated[Unsupported, refuse(NO_BEAMS, unless=(1,))] = None
    include_reasoning: Annotated[Unsupported, refuse("only chat takes it", unless=(True,))] = True
    moderation: Annotated[Unsupported, refuse("this server has no moderation model")] = None

    @model_validator(mode="before")
    @classmethod
    def _without_unsupported(cls, values: Any) -> Any:
        if isinstance(values, dict):
            refuse_unsupported(values, cls.model_fields)
        return values

    def token_limit(self) -> tuple[str, int | None]:
        """The most tokens that the client wants, and the field that says so."""
        return "max_tokens", self.max_tokens

    def alternatives(self) -> int | None:
        """How many alternatives to report beside each token, or None for no logprobs."""
        return None

    def neutral(self, prompt: Conversation | tuple[RawPrompt, ...]) -> Request:
        return Request(prompt, **self.neutral_fields())

    def neutral_fields(self) -> dict[str, Any]:
        """The arguments for a `Request`, but for its prompt."""
        fields = {name: getattr(self, name) for name in SHARED_FIELDS}
        fields["max_tokens_param"], fields["max_tokens"] = self.token_limit()
        fields["top_logprobs"] = self.alternatives()
        if self.extra_key:
            fields["cache_salt"] = f"{self.cache_salt}\0{self.extra_key}"
        return fields

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """The pipeline's released functions take a body in place of a `Request`."""
            return getattr(UNSET, name) if name in NEUTRAL_FIELDS else super().__getattr__(name)


NEUTRAL_FIELDS = {field.name for field in dataclasses.fields(Request)}
# The fields that mean the same to the pipeline, under the same names.
SHARED_FIELDS = GenerationRequest.model_fields.keys() & NEUTRAL_FIELDS


def template_options(stated: dict[str, Any], reasoning_effort: Effort | None) -> dict[str, Any]:
    """Only a chat template can act on an effort, and it knows it by one of two names."""
    if reasoning_effort is None:
        return stated
    thinking = reasoning_effort != "none"
    return {"reasoning_effort": reasoning_effort, "enable_thinking": thinking, **stated}
