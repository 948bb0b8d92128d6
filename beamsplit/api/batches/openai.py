"""`/v1/batches`: OpenAI's Batch API."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import orjson
from fastapi import APIRouter, Query
from pydantic import BaseModel, Field, StringConstraints

from beamsplit.api.batches.common import (
    LineHandler,
    cancel_batch,
    get_batch,
    parse_object,
    run_line,
    start_batch,
)
from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.context import Context, RequestContext
from beamsplit.api.http.errors import make_envelope
from beamsplit.api.openai.chat.handlers import chat
from beamsplit.api.openai.chat.request import ChatRequest
from beamsplit.api.openai.completions import CompletionRequest, complete
from beamsplit.api.openai.responses.handlers import create_response
from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.api.openai.retrieval.embeddings import EmbeddingBody, embeddings
from beamsplit.api.openai.wire import Options
from beamsplit.errors import ApiError, InvalidRequest, TooLarge, quote
from beamsplit.jobs.batch import KEPT_S, Batch, BatchFormat, BatchStatus, Outcome
from beamsplit.jobs.batch_run import run_batch
from beamsplit.jobs.lines import BatchLine, LineEntry
from beamsplit.jobs.worker import JobKind, Jobs
from beamsplit.pipeline.lifetime import Lifetime
from beamsplit.pipeline.resolution.files import FILE_KIND
from beamsplit.settings import MIB, IngressSettings

MOST_BYTES = 200 * MIB
HANDLERS = {
    "/v1/chat/completions": LineHandler(ChatRequest, chat),
    # Thousands of stored lines would push their team's conversations out of the store.
    "/v1/responses": LineHandler(ResponsesRequest, create_response, {"store": False}),
    "/v1/completions": LineHandler(CompletionRequest, complete),
    "/v1/embeddings": LineHandler(EmbeddingBody, embeddings),
}
BatchEndpoint = Literal[
    "/v1/chat/completions", "/v1/responses", "/v1/completions", "/v1/embeddings"
]
UNFINISHED = {
    "cancelled": "The batch was cancelled before this request had a reply.",
    "expired": "The batch expired before this request had a reply.",
}
LINE = '{"custom_id": "1", "method": "POST", "url": "%s", "body": {…}}'

router = APIRouter(prefix="/v1/batches", route_class=BodyRoute)


class _Reply(msgspec.Struct):
    usage: dict[str, Any] | None = None


class _Answer(msgspec.Struct):
    body: _Reply


class _Result(msgspec.Struct):
    """A line of results, of which only the usage is parsed."""

    response: _Answer


class OpenAiFormat(BatchFormat):
    most_lines = 50_000
    results_kind = FILE_KIND

    def parse_line(self, endpoint: str, limits: IngressSettings, data: bytes) -> BatchLine:
        line = parse_object(data, limits)
        custom_id, body = line.get("custom_id"), line.get("body")
        method, url = line.get("method", "POST"), line.get("url", endpoint)
        for field, is_right, wanted in (
            ("custom_id", type(custom_id) in (str, int), "a string"),
            ("method", str(method).upper() == "POST", "POST"),
            # Azure's files leave out the version.
            ("url", url in (endpoint, endpoint.removeprefix("/v1")), f"the batch's, {endpoint}"),
            ("body", isinstance(body, dict), "an object"),
        ):
            if not is_right:
                got = quote(line[field]) if field in line else "missing"
                shape = f"A line is {LINE % endpoint}."
                raise InvalidRequest(f"{field} is {got}; it must be {wanted}. {shape}", field)
        return BatchLine(str(custom_id), line["body"])

    async def answer(self, endpoint: str, data: bytes, jobs: Jobs, lifetime: Lifetime) -> bytes:
        context = RequestContext(jobs.gateway, lifetime, jobs)
        return await run_line(HANDLERS[endpoint], data, "body", context)

    def write_result(self, entry: LineEntry, request_id: str, outcome: Outcome) -> bytes:
        response = error = None
        if isinstance(outcome, bytes):
            response = {"status_code": 200, "body": orjson.Fragment(outcome)}
        elif isinstance(outcome, ApiError):
            response = {"status_code": outcome.status, "body": make_envelope(outcome)}
        else:
            error = {"code": f"batch_{outcome}", "message": UNFINISHED[outcome]}
        return orjson.dumps(
            {
                "id": request_id.replace("batch_", "batch_req_"),
                "custom_id": entry.custom_id,
                "line": entry.number,
                "response": response and {"request_id": request_id, **response},
                "error": error,
            }
        )

    def count_tokens(self, result: bytes) -> Mapping[str, int]:
        usage = msgspec.json.decode(result, type=_Result).response.body.usage or {}
        read, written = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
        return {
            "input": usage.get(f"{read}_tokens", 0),
            "output": usage.get(f"{written}_tokens", 0),
            "cached": (usage.get(f"{read}_tokens_details") or {}).get("cached_tokens", 0),
            "reasoning": (usage.get(f"{written}_tokens_details") or {}).get("reasoning_tokens", 0),
        }


BATCHES = JobKind("batch", Batch, partial(run_batch, OpenAiFormat()))


class OutputExpiry(Options):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=KEPT_S, ge=3600, le=KEPT_S)


class BatchRequest(Options):
    input_file_id: str = Field(max_length=256)
    endpoint: BatchEndpoint
    completion_window: Literal["24h"] = "24h"
    metadata: (
        dict[
            Annotated[str, StringConstraints(max_length=64)],
            Annotated[str, StringConstraints(max_length=512)],
        ]
        | None
    ) = Field(default=None, max_length=16)
    output_expires_after: OutputExpiry = OutputExpiry()


class RequestCounts(BaseModel):
    total: int
    completed: int
    failed: int


class BatchObject(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    model: str | None
    status: BatchStatus
    request_counts: RequestCounts
    errors: dict[str, Any] | None = Field(description="Why it failed, with the lines' numbers.")
    usage: dict[str, Any] | None
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    metadata: dict[str, str] | None
    completion_window: Literal["24h"] = "24h"
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None


class BatchList(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchObject]
    first_id: str | None
    last_id: str | None
    has_more: bool


@router.post("")
async def create_batch(request: BatchRequest, context: Context) -> BatchObject:
    """Run the requests of an uploaded JSONL file, on whatever capacity live requests leave."""
    gateway, param = context.gateway, "input_file_id"
    file = (await gateway.uploads.get(request.input_file_id, context.caller.owner, param)).file
    assert file
    if file.size > MOST_BYTES:
        problem = f"the file has {file.size:,} bytes; a batch may have {MOST_BYTES:,}"
        raise TooLarge(f"{param}: {problem}. Split it into several.", param)
    batch_id, batch = await start_batch(
        BATCHES,
        "batch_",
        context,
        file,
        request.endpoint,
        input_file_id=request.input_file_id,
        metadata=request.metadata,
        output_ttl_s=request.output_expires_after.seconds,
    )
    return _describe(batch_id, batch)


@router.get("")
async def list_batches(
    context: Context,
    after: Annotated[str | None, Query(max_length=256)] = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> BatchList:
    """List the key's or its team's batches, newest first."""
    found = await BATCHES.records(context.gateway).list(context.caller.owner, limit + 1, after)
    data = [_describe(record.id, record.data) for record in found[:limit]]
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    return BatchList(data=data, first_id=first, last_id=last, has_more=len(found) > limit)


@router.get("/{batch_id}")
async def retrieve_batch(batch_id: str, context: Context) -> BatchObject:
    """Give a batch's status and progress and, once it has ended, the ids of its results."""
    return _describe(batch_id, (await get_batch(BATCHES, batch_id, context)).data)


@router.post("/{batch_id}/cancel")
async def cancel(batch_id: str, context: Context) -> BatchObject:
    """Stop a batch. It keeps the results that it has."""
    return _describe(batch_id, await cancel_batch(BATCHES, batch_id, context))


def _describe(batch_id: str, batch: Batch) -> BatchObject:
    problems = [problem._asdict() for problem in batch.problems]
    failed, tokens = batch.errored + batch.unfinished, batch.tokens.get
    usage = {
        "input_tokens": tokens("input", 0),
        "input_tokens_details": {"cached_tokens": tokens("cached", 0)},
        "output_tokens": tokens("output", 0),
        "output_tokens_details": {"reasoning_tokens": tokens("reasoning", 0)},
        "total_tokens": tokens("input", 0) + tokens("output", 0),
    }
    times: dict[str, Any] = {f"{status}_at": int(at) for status, at in batch.reached.items()}
    return BatchObject(
        id=batch_id,
        endpoint=batch.endpoint,
        model=batch.model or None,
        status=batch.status,
        request_counts=RequestCounts(total=batch.total, completed=batch.succeeded, failed=failed),
        errors={"object": "list", "data": problems} if problems else None,
        usage=usage if batch.has_ended else None,
        input_file_id=batch.input_file_id,
        output_file_id=batch.output_file_id,
        error_file_id=batch.error_file_id,
        metadata=batch.metadata,
        created_at=int(batch.created_at),
        expires_at=int(batch.expires_at),
        **times,
    )
