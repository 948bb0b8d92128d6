"""The shapes of this API's replies, for the OpenAPI document. The handlers build plain dicts."""

from typing import Any, Literal

from pydantic import BaseModel

from beamsplit.api.openai.shapes import CalledFunction, ScoredToken


class OutputPart(BaseModel):
    type: Literal["output_text", "reasoning_text"]
    text: str
    logprobs: list[ScoredToken] = []


class OutputText(BaseModel):
    id: str
    type: Literal["message", "reasoning"]
    status: Literal["completed", "incomplete"]
    content: list[OutputPart]


class OutputCall(CalledFunction):
    id: str
    type: Literal["function_call"]
    status: Literal["completed", "incomplete"]
    call_id: str


class OutputCustomCall(BaseModel):
    id: str
    type: Literal["custom_tool_call"]
    status: Literal["completed", "incomplete"]
    call_id: str
    name: str
    input: str


class OutputSearchCall(BaseModel):
    id: str
    type: Literal["tool_search_call"]
    status: Literal["completed", "incomplete"]
    call_id: str
    execution: Literal["client"]
    arguments: Any


class IncompleteDetails(BaseModel):
    reason: Literal["max_output_tokens"]


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseObject(BaseModel):
    """It also repeats the request's instructions, tools, format and sampling fields."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    incomplete_details: IncompleteDetails | None
    output: list[OutputText | OutputCall | OutputCustomCall | OutputSearchCall]
    usage: ResponseUsage
    completed_at: int | None
    previous_response_id: str | None
    store: bool
    media_edits: dict[str, int] = {}


class InputTokenCount(BaseModel):
    object: Literal["response.input_tokens"]
    input_tokens: int


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class ItemList(BaseModel):
    object: Literal["list"]
    data: list[dict[str, Any]]
    first_id: str
    last_id: str
    has_more: bool
