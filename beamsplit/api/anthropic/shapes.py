"""The shapes of whole replies, for the OpenAPI document. The writer builds plain dicts."""

from typing import Any, Literal

from pydantic import BaseModel


class ReplyText(BaseModel):
    type: Literal["text"]
    text: str


class ReplyThinking(BaseModel):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ReplyToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(BaseModel):
    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: dict[str, int]


class MessageReply(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyText | ReplyThinking | ReplyToolUse]
    stop_reason: Literal[
        "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
    ]
    stop_sequence: str | None
    usage: MessageUsage
    media_edits: dict[str, int] = {}


class TokenCount(BaseModel):
    input_tokens: int
