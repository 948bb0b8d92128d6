"""The shapes of whole replies, for the OpenAPI document. The writers build plain dicts."""

from typing import Literal

from pydantic import BaseModel


class CompletionDetails(BaseModel):
    reasoning_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    prompt_tokens_details: dict[str, int] = {}
    completion_tokens: int
    total_tokens: int
    completion_tokens_details: CompletionDetails


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[ScoredToken]


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ChatCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[ChatCall] = []
    function_call: CalledFunction | None = None


class RankedToken(BaseModel):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]


class ChatChoice(BaseModel):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls", "function_call", "repetition"]
    stop_reason: str | int | None
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    service_tier: Literal["default", "flex"] = "default"
    media_edits: dict[str, int] = {}
    prompt_text: str = ""
    prompt_token_ids: list[int] = []
    prompt_logprobs: PromptLogprobs = []


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(BaseModel):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "repetition"]
    stop_reason: str | int | None
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []
    prompt_logprobs: PromptLogprobs = []


class Completion(BaseModel):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage
    service_tier: Literal["default", "flex"] = "default"
