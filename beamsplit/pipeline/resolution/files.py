"""Uploaded files, and the parts of a request that name one by its id."""

import re
from collections.abc import AsyncIterable, Mapping
from dataclasses import replace
from typing import TypeVar

import pybase64
from msgspec import Struct

from beamsplit.conversation import Conversation, Message, find_first_unanswered
from beamsplit.errors import InvalidRequest, NotFound, Overloaded, TooLarge, quote
from beamsplit.generation import MediaPart
from beamsplit.pipeline.lifetime import Lifetime
from beamsplit.pipeline.request import Request
from beamsplit.pipeline.retrieval.request import EmbedRequest, RerankRequest
from beamsplit.runtime.memory import MemoryPool
from beamsplit.runtime.offload import offload
from beamsplit.settings import IngressSettings
from beamsplit.store.files import StoredFile
from beamsplit.store.records import Record
from beamsplit.store.store import Store

AnyRequest = TypeVar("AnyRequest", bound=Request | EmbedRequest | RerankRequest)

FILE_KIND = "file"
FILE_PREFIX = "file-"
FILE_ID = re.compile(rf"{FILE_PREFIX}[0-9a-f]{{24}}[a-z]?")
SCHEME = "upload:"
"""A part's `source` is this and a file's id, until `Uploads.insert` puts the file in its place."""
ENCODE_BYTE_S = 1e-9


class UploadedFile(Struct, frozen=True):
    filename: str
    purpose: str
    created_at: float
    media_type: str = "application/octet-stream"


class Uploads:
    def __init__(self, store: Store, limits: IngressSettings, memory: MemoryPool) -> None:
        self.records = store.records(FILE_KIND, UploadedFile, version=1)
        self._store, self._limits, self._memory = store, limits, memory

    async def write(self, owner: str, pieces: AsyncIterable[bytes]) -> StoredFile:
        """Stores a user's bytes, for a record to hold."""
        if not self._store.is_on:
            raise InvalidRequest(
                "This server keeps no files, batches or background responses, because its "
                "store.ttl_s or store.max_bytes is 0.",
                code="store_off",
            )
        return await self._store.files.write(owner, pieces)

    async def get(self, file_id: str, owner: str, param: str | None = None) -> Record[UploadedFile]:
        if FILE_ID.fullmatch(file_id) and (found := await self.records.get(file_id, owner)):
            return found
        raise explain_missing_file(file_id, param)

    async def insert(self, request: AnyRequest, lifetime: Lifetime) -> AnyRequest:
        """Gives the request as if it held its uploaded files itself."""
        named = [part for part in request.media_parts if _read_file_id(part)]
        if not named:
            return request
        params = {_read_file_id(part): part.param for part in named}
        found: dict[str, Record[UploadedFile]] = {}
        size, limit = 0, self._limits.max_body_bytes
        for file_id, param in params.items():
            record = await self.records.get(file_id, lifetime.caller.owner)
            if record and record.file:
                found[file_id] = record
                if (size := size + record.file.size * 4 // 3) > limit:
                    problem = f"in base64, the request's files have {size:,} bytes or more"
                    limit_is = f"the limit is {limit:,} (ingress.max_body_bytes)"
                    raise TooLarge(f"{param}: {problem}; {limit_is}.", param)
        if not self._memory.fits(size):
            raise Overloaded(
                f"There is no room now for files of {size:,} bytes: the requests in flight share "
                f"{self._memory.total:,} (ingress.body_memory_bytes).",
                code="overloaded",
            )
        self._memory.resize(size)
        lifetime.held.callback(self._memory.release, size)
        files = {file_id: await self._read(record) for file_id, record in found.items()}
        return _insert_files(request, files)

    async def _read(self, record: Record[UploadedFile]) -> tuple[str, str]:
        """Gives the file's name, and its content as a data URL."""
        assert record.file
        pieces = [piece async for piece in self._store.files.read(record.file)]
        head = f"data:{record.data.media_type};base64,"
        url = await offload(
            ENCODE_BYTE_S * record.file.size,
            lambda: head + pybase64.b64encode_as_string(b"".join(pieces)),
        )
        return record.data.filename, url


def make_file_source(file_id: object) -> str:
    """Gives the `source` of a part that names a file, or nothing if the id is another server's."""
    return SCHEME + file_id if isinstance(file_id, str) and FILE_ID.fullmatch(file_id) else ""


def explain_missing_file(file_id: str, param: str | None) -> NotFound:
    message = f"No file {quote(file_id)} is stored for this key. Upload it to /v1/files."
    return NotFound(f"{param}: {message}" if param else message, param, "file_not_found")


def write_missing_note(name: str | None) -> str:
    return f"[{f'The file {name}' if name else 'A file'} was here, but you cannot open it.]"


def _read_file_id(part: MediaPart) -> str:
    source = part.source
    is_named = isinstance(source, str) and source.startswith(SCHEME)
    return str(source[len(SCHEME) :][:256]) if is_named else ""


def _insert_files(request: AnyRequest, files: Mapping[str, tuple[str, str]]) -> AnyRequest:
    def fill(part: MediaPart) -> MediaPart:
        if not (file_id := _read_file_id(part)):
            return part
        if file_id not in files:
            raise explain_missing_file(file_id, part.param)
        name, url = files[file_id]
        return replace(part, source=url, name=part.name or name)

    def edit(message: Message, is_old: bool) -> Message:
        """A file that has gone from an earlier turn becomes a note, so the conversation goes on."""
        parts = list(message.parts)
        for index, part in enumerate(parts):
            if isinstance(part, MediaPart) and (file_id := _read_file_id(part)):
                is_noted = file_id not in files and (is_old or message.role == "tool")
                parts[index] = write_missing_note(part.name) if is_noted else fill(part)
        return replace(message, parts=tuple(parts))

    if isinstance(request, EmbedRequest):
        inputs = [fill(item) if isinstance(item, MediaPart) else item for item in request.inputs]
        return replace(request, inputs=inputs)
    assert isinstance(request, Request) and isinstance(request.prompt, Conversation)
    prompt = request.prompt
    new = find_first_unanswered([message.role for message in prompt.messages])
    messages = tuple(edit(message, at < new) for at, message in enumerate(prompt.messages))
    return replace(request, prompt=replace(prompt, messages=messages))
