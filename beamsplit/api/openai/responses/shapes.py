"""The shapes of this API's replies, for the OpenAPI document. The handlers build plain dicts."""

from typing import Any, Literal

from pydantic import BaseModel

from beamsplit.api.openai import shapes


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


OutputItem = shapes.OutputText | shapes.OutputCall | OutputCustomCall | OutputSearchCall


class ResponseObject(shapes.Response):
    """It also repeats the request's instructions, tools, format and sampling fields."""

    completed_at: int | None
    previous_response_id: str | None
    store: bool
    media_edits: dict[str, int] = {}
    output: list[OutputItem]  # type: ignore[assignment]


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
