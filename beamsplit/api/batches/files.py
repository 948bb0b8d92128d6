"""`/v1/files`, in OpenAI's shapes or, for Anthropic's SDK, in its own."""

import math
import re
import time
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import AliasChoices, BaseModel, Field
from starlette.datastructures import FormData, UploadFile

from beamsplit.api.batches.common import DOWNLOAD, send_download, write_date
from beamsplit.api.http.body import validate_body
from beamsplit.api.http.context import Context
from beamsplit.errors import InvalidRequest
from beamsplit.jobs.batch import KEPT_S
from beamsplit.pipeline.resolution.files import FILE_PREFIX, UploadedFile
from beamsplit.store.records import Record, make_record_id

Purpose = Literal["assistants", "batch", "fine-tune", "vision", "user_data", "evals"]
AnthropicVersion = Annotated[str | None, Header(include_in_schema=False)]
FileId = Annotated[str, Field(max_length=256)]

MEDIA_TYPE = re.compile(r"[\w.+-]{1,100}/[\w.+-]{1,100}(; ?charset=[\w-]{1,40})?", re.ASCII)
PIECE_BYTES = 4 * 2**20
PAGE = 1000
FORM = {
    "type": "object",
    "required": ["file"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "example": "batch"},
    },
}

router = APIRouter(prefix="/v1/files")


class FileForm(BaseModel):
    purpose: Purpose = "user_data"
    filename: str = Field(max_length=1000)
    ttl_s: int | None = Field(
        default=None,
        ge=3600,
        le=90 * 24 * 3600,
        validation_alias=AliasChoices("expires_after[seconds]", "expires_in_seconds"),
    )


class FileObject(BaseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class FileMetadata(BaseModel):
    """The answer to a request that has the header `anthropic-version`."""

    id: str
    type: Literal["file"] = "file"
    size_bytes: int
    created_at: datetime | None
    expires_at: datetime | None
    filename: str
    mime_type: str
    downloadable: bool = True


class FileList(BaseModel):
    object: Literal["list"] = "list"
    data: list[FileObject | FileMetadata]
    first_id: str | None
    last_id: str | None
    has_more: bool
    next_page: str | None


class DeletedFile(BaseModel):
    id: str
    object: Literal["file"] = "file"
    type: Literal["file_deleted"] = "file_deleted"
    deleted: Literal[True] = True


@router.post(
    "", openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": FORM}}}}
)
async def upload_file(
    request: Request, context: Context, anthropic_version: AnthropicVersion = None
) -> FileObject | FileMetadata:
    """Store a batch's input, or an image, a clip or a document that requests name by its id."""
    form: FormData = request.scope.get("form") or FormData()
    if not isinstance(file := form.get("file"), UploadFile):
        message = "file is required. Send multipart/form-data, as `curl -F file=@PATH` does."
        raise InvalidRequest(message, "file")
    if not file.size:
        raise InvalidRequest("file is empty.", "file")
    name = re.split(r"[/\\]", file.filename or "")[-1] or "unnamed"
    fields = validate_body({**form, "filename": name}, FileForm)
    media_type = MEDIA_TYPE.fullmatch(file.content_type or "")
    data = UploadedFile(
        name,
        fields.purpose,
        time.time(),
        media_type[0] if media_type else "application/octet-stream",
    )
    ttl_s = fields.ttl_s or (KEPT_S if fields.purpose == "batch" else math.inf)
    gateway, owner, file_id = context.gateway, context.caller.owner, make_record_id(FILE_PREFIX)
    stored = await gateway.uploads.write(owner, _read_pieces(file))
    await gateway.uploads.records.create(file_id, owner, data, ttl_s, stored)
    return _describe(await gateway.uploads.get(file_id, owner), anthropic_version)


@router.get("")
async def list_files(
    context: Context,
    after: FileId | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
    page: Annotated[FileId | None, Query(include_in_schema=False)] = None,
    after_id: Annotated[FileId | None, Query(include_in_schema=False)] = None,
    ids: Annotated[list[str] | None, Query(alias="ids[]", include_in_schema=False)] = None,
    anthropic_version: AnthropicVersion = None,
) -> FileList:
    """List the key's or its team's files."""
    found: list[Record[UploadedFile]] = []
    after = page.removeprefix("page_") if page else after or after_id
    while len(found) <= limit:
        records = await context.gateway.uploads.records.list(
            context.caller.owner, PAGE, after, order == "desc"
        )
        wanted = (record for record in records if ids is None or record.id in ids)
        found += [record for record in wanted if purpose in (None, record.data.purpose)]
        if len(records) < PAGE:
            break
        after = records[-1].id
    data = [_describe(record, anthropic_version) for record in found[:limit]]
    first, last = (data[0].id, data[-1].id) if data else (None, None)
    has_more = len(found) > limit
    next_page = f"page_{last}" if has_more else None
    return FileList(data=data, first_id=first, last_id=last, has_more=has_more, next_page=next_page)


@router.get("/{file_id}")
async def retrieve_file(
    file_id: str, context: Context, anthropic_version: AnthropicVersion = None
) -> FileObject | FileMetadata:
    """Describe a file."""
    record = await context.gateway.uploads.get(file_id, context.caller.owner)
    return _describe(record, anthropic_version)


@router.get("/{file_id}/content", response_class=Response, responses=DOWNLOAD)
async def download_file(file_id: str, context: Context) -> Response:
    """Download a file, such as a batch's results."""
    file = (await context.gateway.uploads.get(file_id, context.caller.owner)).file
    assert file
    return await send_download(context.gateway.store.files.read(file), file.size)


@router.delete("/{file_id}")
async def delete_file(file_id: str, context: Context) -> DeletedFile:
    """Erase a file. A batch that was made from it goes on."""
    await context.gateway.uploads.get(file_id, context.caller.owner)
    await context.gateway.uploads.records.delete(file_id)
    return DeletedFile(id=file_id)


async def _read_pieces(file: UploadFile) -> AsyncIterator[bytes]:
    while piece := await file.read(PIECE_BYTES):
        yield piece


def _describe(record: Record[UploadedFile], is_anthropic: object) -> FileObject | FileMetadata:
    data, size = record.data, record.file.size if record.file else 0
    expires_at = record.expires_at if math.isfinite(record.expires_at) else None
    named: dict[str, Any] = {"id": record.id, "filename": data.filename}
    if is_anthropic:
        return FileMetadata(
            **named,
            size_bytes=size,
            created_at=write_date(data.created_at),
            expires_at=write_date(expires_at),
            mime_type=data.media_type,
        )
    return FileObject(
        **named,
        bytes=size,
        created_at=int(data.created_at),
        expires_at=expires_at and int(expires_at),
        purpose=data.purpose,
    )
