"""What request bodies share: how null is read, and the fields that steer sampling."""

import dataclasses
from typing import Annotated, Any, Literal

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

from beamsplit.api.http.foreign import as_text
from beamsplit.api.http.spelling import SpellChecked
from beamsplit.api.openai.fields.unsupported import (
    REFUSED_WHEN_USED,
    refuse_unsupported,
    refuse_used,
)
from beamsplit.conversation import Conversation
from beamsplit.pipeline.request import RawPrompt, Request
from beamsplit.settings import ImageHistory, sampling
from beamsplit.settings.sampling import Count

MAX_CHOICES = 32
MAX_TOP_LOGPROBS = 20
# pydantic makes a deep copy of a default for each request, unless it is frozen.
SHARED_DEFAULT = ConfigDict(frozen=True)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Salt = Annotated[str, StringConstraints(max_length=1024)]
# A field of OpenAI's that is declared only to be refused, because ignoring it would mislead.
Unsupported = SkipJsonSchema[Any]
# Some providers and clients keep a call's arguments as an object, and not as its JSON.
JsonText = Annotated[str, BeforeValidator(as_text)]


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


class Options(Wire, SpellChecked):
    """An object of settings, where a slip in a name is refused. A history is never checked."""


class StreamOptions(Options):
    model_config = SHARED_DEFAULT

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Options):
    """The fields of every endpoint that generates."""

    model: str = Field(default="auto", description="A name, an alias, a source, or `auto`.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: Count | None = Field(default=None, description="Default: all the room left.")
    min_tokens: int = Field(default=0, ge=0)
    temperature: sampling.Temperature | None = None
    top_p: sampling.Share | None = None
    top_k: int | None = Field(default=None, ge=-1, description="0 and -1 keep every token.")
    seed: sampling.Seed | None = None
    presence_penalty: sampling.Penalty = 0
    frequency_penalty: sampling.Penalty = 0
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=10)
    logit_bias: sampling.LogitBias = {}
    stop: sampling.Stop = []
    stop_token_ids: sampling.StopTokenIds = []
    ignore_eos: bool = False
    image_history: ImageHistory | bool | None = None
    allow_unread_pages: bool = False
    best_of: Count = Field(default=1, description="Only on the TGI engine.")
    min_p: sampling.Share = 0
    allowed_token_ids: sampling.AllowedTokenIds | None = None
    bad_words: sampling.BadWords = ()
    thinking_token_budget: sampling.ThinkingBudget | None = None
    include_stop_str_in_output: bool = Field(
        default=False, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Count | Literal[-1] | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: Salt = ""
    extra_key: Salt = Field(default="", description="As `cache_salt`.")
    service_tier: str | None = Field(default=None, description="`flex` uses only idle capacity.")
    include_reasoning: Annotated[Unsupported, refuse("only chat takes it", unless=(True,))] = True
    moderation: Annotated[Unsupported, refuse("this server has no moderation model")] = None
    # These are refused only if the prompt gives them something to act on.
    guided_whitespace_pattern: Unsupported = None
    doc_split_options: Unsupported = None
    images_config: Unsupported = None
    min_dynamic_patch: Unsupported = None
    max_dynamic_patch: Unsupported = None
    video_config: Unsupported = None
    use_audio_in_video: Unsupported = None

    @model_validator(mode="before")
    @classmethod
    def _without_unsupported(cls, values: Any) -> Any:
        if isinstance(values, dict):
            refuse_unsupported(values, cls.model_fields)
        return values

    def token_limit(self) -> tuple[str, int | None]:
        """Returns the most tokens that the client wants, and the field that says so."""
        return "max_tokens", self.max_tokens

    def alternatives(self) -> int | None:
        """Returns how many alternatives to report beside each token, or None for no logprobs."""
        return None

    def to_request(self, prompt: Conversation | tuple[RawPrompt, ...]) -> Request:
        request = Request(prompt, **self.read_fields())
        if stated := self.model_fields_set & REFUSED_WHEN_USED.keys():
            refuse_used({name: getattr(self, name) for name in stated}, request)
        return request

    def read_fields(self) -> dict[str, Any]:
        """Returns the arguments for a `Request`, except its prompt."""
        fields = {name: getattr(self, name) for name in SHARED_FIELDS}
        fields["max_tokens_param"], fields["max_tokens"] = self.token_limit()
        fields["stated"] = self.model_fields_set
        fields["top_logprobs"] = self.alternatives()
        if self.service_tier == "flex":
            fields["tier"] = "flex"
        if self.extra_key:
            fields["cache_salt"] = f"{self.cache_salt}\0{self.extra_key}"
        return fields


NEUTRAL_FIELDS = {field.name for field in dataclasses.fields(Request)}
# The fields that mean the same to the pipeline, under the same names.
SHARED_FIELDS = GenerationRequest.model_fields.keys() & NEUTRAL_FIELDS


def read_template_options(
    stated: dict[str, Any], reasoning_effort: Effort | None, is_on: bool | None
) -> dict[str, Any]:
    """Gathers the chat template's options.

    Only a chat template can act on an effort, and it knows it by one of two names."""
    if is_on is not None:
        stated = {"enable_thinking": is_on, **stated}
    if reasoning_effort is None:
        return stated
    thinking = reasoning_effort != "none"
    return {"reasoning_effort": reasoning_effort, "enable_thinking": thinking, **stated}
