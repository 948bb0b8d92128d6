"""What Chat Completions and Completions share: the request's fields, and how a choice ends."""

from typing import Any, Self

from pydantic import Field, model_validator

from beamsplit.api.openai.formats import FormatFields
from beamsplit.api.openai.wire import MAX_TOP_LOGPROBS, GenerationRequest, TokenId, Wire
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Repetition
from beamsplit.pipeline.reply import Choice, Update, new_id

MAX_PATTERN_TOKENS = 256


class RepetitionDetection(Wire):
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


class ChoicesRequest(FormatFields, GenerationRequest):
    """The fields of the routes whose replies are lists of choices."""

    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    # vLLM takes no more than this.
    logprob_token_ids: tuple[TokenId, ...] = Field(default=(), max_length=128)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    repetition_detection: RepetitionDetection | None = None
    request_id: str | None = Field(default=None, max_length=256)

    def neutral_fields(self) -> dict[str, Any]:
        if self.logprob_token_ids and self.alternatives() is None:
            raise InvalidRequest("logprob_token_ids needs logprobs too.", "logprob_token_ids")
        if self.prompt_logprobs is not None and self.stream:
            message = "prompt_logprobs are part of a whole reply, so they cannot be streamed."
            raise InvalidRequest(message, "prompt_logprobs")
        fields = super().neutral_fields()
        fields["prompt_logprobs"] = self.prompt_logprobs
        fields["logprob_token_ids"] = self.logprob_token_ids
        fields["return_token_ids"] = self.return_token_ids
        if self.repetition_detection:
            fields["repetition"] = self.repetition_detection.repetition()
        return fields

    def reply_id(self, prefix: str) -> str:
        return prefix + self.request_id if self.request_id else new_id(prefix)

    def stop_reason(self, ending: Choice | Update) -> str | int | None:
        """The client's own stop string or token that ended a choice, as vLLM reports it."""
        if ending.finish == "repetition":
            return "repetition_detected"
        last = ending.token_ids[-1] if ending.token_ids else None
        return ending.stop_string or (last if last in self.stop_token_ids else None)
