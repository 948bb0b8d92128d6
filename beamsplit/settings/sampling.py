"""The values that each sampling field may have, in a request and among a model's defaults."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, PositiveFloat, StringConstraints, model_validator

from beamsplit.generation import Repetition
from beamsplit.settings.section import Section

MAX_PATTERN_TOKENS = 256
# On a GPU, vLLM can hold 64 words in two spellings each. More tokens would kill its worker.
MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS = 64, 1024
TOKEN_FIELDS = ("logit_bias", "stop_token_ids", "allowed_token_ids")

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Temperature = Annotated[float, Field(ge=0, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
LogitBias = Annotated[
    dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)
]
StopString = Annotated[str, StringConstraints(max_length=1000)]
Stop = StopString | Annotated[list[StopString], Field(max_length=32)]
# With the model's own, more than 128 would kill a vLLM worker.
StopTokenIds = Annotated[list[TokenId], Field(max_length=64)]
# On a GPU, vLLM can hold 1,024.
AllowedTokenIds = Annotated[list[TokenId], Field(min_length=1, max_length=1024)]
BadWord = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
BadWords = Annotated[tuple[BadWord, ...], Field(max_length=MAX_BAD_WORDS)]
ThinkingBudget = Annotated[int, Field(ge=-1, lt=2**31)]


class RepetitionLimits(BaseModel):
    max_pattern_size: int = Field(default=0, ge=0, le=MAX_PATTERN_TOKENS)
    min_pattern_size: int = Field(default=0, ge=0)
    min_count: int = Field(default=0, ge=0, lt=2**31)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size cannot exceed max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("min_count must be 2 or more")
        return self

    def repetition(self) -> Repetition | None:
        if not self.max_pattern_size:
            return None
        return Repetition(self.min_pattern_size or 1, self.max_pattern_size, self.min_count)


class RepetitionDefaults(Section, RepetitionLimits):
    pass


class SamplingDefaults(Section):
    """Used where a request is silent. They override the checkpoint's own."""

    max_tokens: Count | None = None
    min_tokens: int | None = Field(default=None, ge=0)
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: int | None = Field(default=None, ge=-1)
    min_p: Share | None = None
    repetition_penalty: PositiveFloat | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Seed | None = None
    logit_bias: LogitBias | None = None
    allowed_token_ids: AllowedTokenIds | None = None
    bad_words: BadWords | None = None
    thinking_token_budget: ThinkingBudget | None = None
    stop: Stop | None = None
    stop_token_ids: StopTokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    repetition_detection: RepetitionDefaults | None = None
    best_of: Count | None = None
