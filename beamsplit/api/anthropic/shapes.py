"""The shapes of whole replies, for the OpenAPI document. The writer builds plain dicts."""

from typing import Any, Literal

from pydantic import BaseModel


class ReplyTextBlock(BaseModel):
    type: Literal["text"]
    text: str
    citations: None


class ReplyThinking(BaseModel):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ReplyToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: dict[str, str]
    toolset_name: None


class MessageUsage(BaseModel):
    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[str, int]
    cache_creation: None
    fallback_credit: None
    inference_geo: None
    iterations: None
    server_tool_use: None
    service_tier: Literal["batch"] | None
    speed: None


class AppliedEdits(BaseModel):
    applied_edits: list[dict[str, str | int]]


class MessageReply(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyTextBlock | ReplyThinking | ReplyToolUse]
    stop_reason: Literal[
        "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
    ]
    stop_sequence: str | None
    stop_details: None
    container: None
    diagnostics: None
    usage: MessageUsage
    context_management: AppliedEdits | None
    media_edits: dict[str, int] = {}


class OriginalCount(BaseModel):
    original_input_tokens: int


class TokenCount(BaseModel):
    input_tokens: int
    context_management: OriginalCount | None
