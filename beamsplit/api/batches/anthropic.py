"""`/v1/messages/batches`: Anthropic's Message Batches."""

import codecs
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import orjson
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from beamsplit.api.anthropic.errors import AnthropicError, make_envelope
from beamsplit.api.anthropic.handlers import create_message
from beamsplit.api.anthropic.request import MessagesRequest
from beamsplit.api.batches.common import (
    DOWNLOAD,
    LineHandler,
    cancel_batch,
    get_batch,
    parse_object,
    run_line,
    send_download,
    start_batch,
    write_date,
)
from beamsplit.api.http.body import LONE_SURROGATE, BoundedRequest, mend_surrogates
from beamsplit.api.http.context import Context, RequestContext
from beamsplit.errors import ApiError, InvalidRequest, NotFound, quote
from beamsplit.jobs.batch import Batch, BatchFormat, Outcome
from beamsplit.jobs.batch_run import run_batch
from beamsplit.jobs.lines import BatchLine, LineEntry, check_custom_id
from beamsplit.jobs.worker import JobKind, Jobs
from beamsplit.pipeline.lifetime import Lifetime
from beamsplit.pipeline.resolution.files import UploadedFile
from beamsplit.runtime.offload import offload
from beamsplit.settings import IngressSettings
from beamsplit.store.records import RecordStore

PATH = "/v1/messages/batches"
MESSAGES = LineHandler(MessagesRequest, create_message)
SPLIT_BYTE_S = 2e-8
Cursor = Annotated[str | None, Query(max_length=256)]
BODY = {
    "type": "object",
    "required": ["requests"],
    "properties": {
        "requests": {
            "type": "array",
            "items": {
                "type": "object",
                "required": ["custom_id", "params"],
                "properties": {
                    "custom_id": {"type": "string"},
                    "params": {"$ref": "#/components/schemas/MessagesRequest"},
                },
            },
        }
    },
}
ASK = {"model": "auto", "max_tokens": 16, "messages": [{"role": "user", "content": "Hello"}]}
EXAMPLE = {"value": {"requests": [{"custom_id": "1", "params": ASK}]}}
CONTENT = {"schema": BODY, "examples": {"One request": EXAMPLE}}

router = APIRouter(
    prefix=PATH, responses={"4XX": {"model": AnthropicError}, 503: {"model": AnthropicError}}
)


class AnthropicFormat(BatchFormat):
    most_lines = 100_000
    results_kind = "message_batch_results"

    def parse_line(self, endpoint: str, limits: IngressSettings, data: bytes) -> BatchLine:
        """Lets a bad request through, to be its own error: this API cannot fail a batch."""
        custom_id = msgspec.json.decode(data, type=_Named).custom_id
        try:
            return BatchLine(custom_id, parse_object(data, limits)["params"])
        except InvalidRequest:
            return BatchLine(custom_id, {})

    async def answer(self, endpoint: str, data: bytes, jobs: Jobs, lifetime: Lifetime) -> bytes:
        context = RequestContext(jobs.gateway, lifetime, jobs)
        return await run_line(MESSAGES, data, "params", context)

    def write_result(self, entry: LineEntry, request_id: str, outcome: Outcome) -> bytes:
        result: dict[str, Any]
        if isinstance(outcome, bytes):
            result = {"type": "succeeded", "message": orjson.Fragment(outcome)}
        elif isinstance(outcome, ApiError):
            error = make_envelope(outcome) | {"request_id": request_id}
            result = {"type": "errored", "error": error}
        else:
            result = {"type": "canceled" if outcome == "cancelled" else "expired"}
        return orjson.dumps({"custom_id": entry.custom_id, "result": result})


MESSAGE_BATCHES = JobKind("message_batch", Batch, partial(run_batch, AnthropicFormat()))


class _Named(msgspec.Struct):
    custom_id: str


class MessageCounts(BaseModel):
    processing: int
    succeeded: int
    errored: int
    canceled: int
    expired: int


class MessageBatch(BaseModel):
    id: str
    type: Literal["message_batch"] = "message_batch"
    processing_status: Literal["in_progress", "canceling", "ended"]
    request_counts: MessageCounts
    results_url: str | None
    created_at: datetime | None
    expires_at: datetime | None
    ended_at: datetime | None
    cancel_initiated_at: datetime | None
    archived_at: None = None


class MessageBatchList(BaseModel):
    data: list[MessageBatch]
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeletedMessageBatch(BaseModel):
    id: str
    message_batch_id: str
    type: Literal["message_batch_deleted"] = "message_batch_deleted"


@router.post("", openapi_extra={"requestBody": {"content": {"application/json": CONTENT}}})
async def create_message_batch(request: Request, context: Context) -> MessageBatch:
    """Run many requests for messages, on whatever capacity live requests leave."""
    body = await BoundedRequest(request.scope, request.receive).body()
    lines = await offload(SPLIT_BYTE_S * len(body), _split_requests, body)
    file = await context.gateway.uploads.write(context.caller.owner, _write_lines(lines))
    batch_id, batch = await start_batch(
        MESSAGE_BATCHES, "msgbatch_", context, file, "/v1/messages", total=len(lines)
    )
    return _describe(batch_id, batch)


@router.get("")
async def list_message_batches(
    context: Context,
    after_id: Cursor = None,
    before_id: Cursor = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
) -> MessageBatchList:
    """List the key's or its team's batches of messages, newest first."""
    found = await MESSAGE_BATCHES.records(context.gateway).list(
        context.caller.owner, limit + 1, before_id or after_id, not before_id
    )
    page = [_describe(record.id, record.data) for record in found[:limit]]
    data = page[::-1] if before_id else page
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return MessageBatchList(data=data, first_id=first, last_id=last, has_more=len(found) > limit)


@router.get("/{batch_id}")
async def retrieve_message_batch(batch_id: str, context: Context) -> MessageBatch:
    """Give a batch's status and progress."""
    return _describe(batch_id, (await get_batch(MESSAGE_BATCHES, batch_id, context)).data)


@router.post("/{batch_id}/cancel")
async def cancel_message_batch(batch_id: str, context: Context) -> MessageBatch:
    """Stop a batch. It keeps the results that it has."""
    return _describe(batch_id, await cancel_batch(MESSAGE_BATCHES, batch_id, context))


@router.get("/{batch_id}/results", response_class=Response, responses=DOWNLOAD)
async def download_results(batch_id: str, context: Context) -> Response:
    """Download an ended batch's results, as one line of JSON for each request."""
    records = [
        await _get_results(context).get(file_id, None)
        for file_id in await _list_result_ids(batch_id, context)
    ]
    files = [record.file for record in records if record and record.file]
    if not files or len(files) < len(records):
        raise NotFound(f"The results of {quote(batch_id)} are no longer stored.")
    pieces = (piece for file in files async for piece in context.gateway.store.files.read(file))
    return await send_download(pieces, sum(file.size for file in files))


@router.delete("/{batch_id}")
async def delete_message_batch(batch_id: str, context: Context) -> DeletedMessageBatch:
    """Erase an ended batch and its results."""
    for file_id in await _list_result_ids(batch_id, context):
        await _get_results(context).delete(file_id)
    await MESSAGE_BATCHES.records(context.gateway).delete(batch_id)
    return DeletedMessageBatch(id=batch_id, message_batch_id=batch_id)


def _get_results(context: RequestContext) -> RecordStore[UploadedFile]:
    return context.gateway.store.records(AnthropicFormat.results_kind, UploadedFile, version=1)


async def _list_result_ids(batch_id: str, context: RequestContext) -> list[str]:
    batch = (await get_batch(MESSAGE_BATCHES, batch_id, context)).data
    if not batch.has_ended:
        raise InvalidRequest(f"Batch {quote(batch_id)} has not ended. Wait for it, or cancel it.")
    return list(filter(None, [batch.output_file_id, batch.error_file_id]))


def _split_requests(body: bytes) -> Sequence[Any]:
    """Finds each request in the body, without parsing or copying its `params`. This blocks."""
    places: dict[str, int] = {}

    class BatchItem(msgspec.Struct):
        custom_id: str
        params: msgspec.Raw

        def __post_init__(self) -> None:
            """Checks a request as it is found, so that a body with too many stops early."""
            param = f"requests[{(index := len(places))}]"
            if index == (most := AnthropicFormat.most_lines):
                raise InvalidRequest(f"requests has more than the limit of {most:,}.", "requests")
            check_custom_id(self.custom_id, f"{param}.custom_id")
            if (first := places.setdefault(self.custom_id, index)) != index:
                same = f"{quote(self.custom_id)} is that of requests[{first}] too"
                raise InvalidRequest(f"{param}.custom_id: {same}; each needs its own.", param)
            if not str(memoryview(self.params), "utf-8").startswith("{"):
                raise InvalidRequest(f"{param}.params must be an object.", f"{param}.params")

    class BatchItems(msgspec.Struct):
        requests: Annotated[list[BatchItem], msgspec.Meta(min_length=1)]

    if LONE_SURROGATE.search(body, concurrent=True):
        body = mend_surrogates(body)
    try:
        start = len(codecs.BOM_UTF8) * body.startswith(codecs.BOM_UTF8)
        return msgspec.json.decode(memoryview(body)[start:], type=BatchItems).requests
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"The body is not a batch of requests: {error}.") from None


async def _write_lines(items: Sequence[Any]) -> AsyncIterator[bytes]:
    for item in items:
        # In valid JSON, a line end can only be a space between values.
        yield msgspec.json.encode(item).translate(None, b"\r\n") + b"\n"


def _describe(batch_id: str, batch: Batch) -> MessageBatch:
    is_cancelled = "cancelling" in batch.reached
    return MessageBatch(
        id=batch_id,
        processing_status=(
            "ended" if batch.has_ended else "canceling" if is_cancelled else "in_progress"
        ),
        request_counts=MessageCounts(
            processing=0 if batch.has_ended else batch.total - batch.succeeded - batch.errored,
            succeeded=batch.succeeded,
            errored=batch.total if batch.status == "failed" else batch.errored,
            canceled=batch.unfinished if is_cancelled else 0,
            expired=0 if is_cancelled else batch.unfinished,
        ),
        # The SDK puts its base URL before a path, which is right behind any proxy or prefix.
        results_url=f"{PATH}/{batch_id}/results" if batch.has_ended else None,
        created_at=write_date(batch.created_at),
        expires_at=write_date(batch.expires_at),
        ended_at=write_date(batch.reached[batch.status]) if batch.has_ended else None,
        cancel_initiated_at=write_date(batch.reached.get("cancelling")),
    )
