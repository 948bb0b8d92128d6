"""The form that a server's replies must have. Fields that no check reads are ignored."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from pydantic import BaseModel, Field, PositiveInt, ValidationError

Form = TypeVar("Form", bound=BaseModel)
FinishReason = Literal["stop", "length", "tool_calls"]


class CheckFailed(Exception):
    """Why a check failed, in words for the operator."""


def parse(form: type[Form], text: str | bytes, what: str) -> Form:
    try:
        return form.model_validate_json(text, strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        location = ".".join(map(str, fault["loc"]))
        reason = f"{location}: {fault['msg']}" if location else fault["msg"]
        start = text.decode(errors="replace") if isinstance(text, bytes) else text
        raise CheckFailed(f"{what} has the wrong form ({reason}): {start[:200]}") from None


class Card(BaseModel):
    id: str
    max_model_len: int | None = None
    input_modalities: list[str] | None = None
    task: str | None = None
    targets: dict[str, float] | None = None
    fallbacks: list[str] | None = None

    def require_own(self, model: str) -> None:
        """Fails unless the reply came from this model or, for a route, from one of its models."""
        if model not in (self.id, *(self.targets or ()), *(self.fallbacks or ())):
            raise CheckFailed(f"the reply came from the model {model!r}")


class Cards(BaseModel):
    data: list[Card]


class State(BaseModel):
    state: str
    phase: str | None = None
    detail: str | None = None
    last_failure: str | None = None

    def __str__(self) -> str:
        words = f"{self.state} ({self.phase.replace('_', ' ')})" if self.phase else self.state
        if self.detail:
            words += f": {self.detail}"
        if self.last_failure and self.last_failure not in words:
            words += f"; its last try failed: {self.last_failure}"
        return words


class ServerStatus(BaseModel):
    models: dict[str, State]
    serve_mode: str | None = None


class Error(BaseModel):
    message: str
    code: str | int | None = None


class WireUsage(BaseModel):
    prompt_tokens: PositiveInt
    completion_tokens: PositiveInt
    total_tokens: PositiveInt


class Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class WireCall(BaseModel):
    index: int
    id: str | None = None
    function: Function


class WireDelta(BaseModel):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[WireCall] | None = None


class ChunkChoice(BaseModel):
    delta: WireDelta
    finish_reason: FinishReason | None = None


class WireChunk(BaseModel):
    object: Literal["chat.completion.chunk"]
    model: str
    choices: list[ChunkChoice] = Field(max_length=1)
    usage: WireUsage | None = None


class WireMessage(BaseModel):
    role: Literal["assistant"]
    content: str
    reasoning_content: str | None = None


class WireChoice(BaseModel):
    message: WireMessage
    finish_reason: FinishReason


class WireCompletion(BaseModel):
    object: Literal["chat.completion"]
    model: str
    choices: list[WireChoice] = Field(min_length=1, max_length=1)
    usage: WireUsage


class ErrorReply(BaseModel):
    error: Error


def parse_error(text: str) -> Error | None:
    try:
        return ErrorReply.model_validate_json(text).error
    except ValueError:
        return None


@dataclass(frozen=True)
class ReceivedCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ReceivedReply:
    """One answer, whether it came whole or as a stream."""

    model: str
    text: str
    reasoning: str
    finish_reason: FinishReason
    usage: WireUsage
    calls: tuple[ReceivedCall, ...] = ()
    first_token_s: float | None = None
    tokens_per_s: float | None = None

    @classmethod
    def from_completion(cls, completion: WireCompletion) -> "ReceivedReply":
        choice = completion.choices[0]
        text, reasoning = choice.message.content, choice.message.reasoning_content or ""
        return cls(completion.model, text, reasoning, choice.finish_reason, completion.usage)

    @classmethod
    def from_chunks(cls, chunks: list[WireChunk], first_s: float, last_s: float) -> "ReceivedReply":
        choices = [choice for chunk in chunks for choice in chunk.choices]
        if not choices or choices[0].delta.role is None:
            raise CheckFailed("the stream does not open with the assistant's role")
        *earlier, finish_reason = (choice.finish_reason for choice in choices)
        if finish_reason is None or any(earlier):
            raise CheckFailed("the stream must have one finish_reason, on its last choice")
        if (usage := chunks[-1].usage) is None:
            raise CheckFailed("the stream does not end with its usage")
        deltas = [choice.delta for choice in choices]
        later_tokens, later_s = usage.completion_tokens - 1, last_s - first_s
        return cls(
            chunks[0].model,
            "".join(delta.content or "" for delta in deltas),
            "".join(delta.reasoning_content or "" for delta in deltas),
            finish_reason,
            usage,
            _join_calls([piece for delta in deltas for piece in delta.tool_calls or ()]),
            first_token_s=first_s,
            tokens_per_s=later_tokens / later_s if later_tokens and later_s else None,
        )


def _join_calls(pieces: list[WireCall]) -> tuple[ReceivedCall, ...]:
    calls: dict[int, list[WireCall]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return tuple(
        ReceivedCall(
            call[0].id or "",
            "".join(piece.function.name or "" for piece in call),
            "".join(piece.function.arguments or "" for piece in call),
        )
        for call in calls.values()
    )
