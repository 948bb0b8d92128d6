"""Receives every request's body, within the limits on its size, structure, time and memory."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from starlette.datastructures import FormData, Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from beamsplit.api.http.compression import Decompressor, is_compressed
from beamsplit.api.http.errors import make_error_response
from beamsplit.api.http.structure import check_structure
from beamsplit.errors import (
    ApiError,
    InvalidRequest,
    Overloaded,
    RequestTimeout,
    TooLarge,
    Unavailable,
)
from beamsplit.runtime.memory import MemoryPool
from beamsplit.runtime.offload import offload
from beamsplit.settings import IngressSettings

# Rough times, which decide only where the work runs.
JOIN_BYTE_S = 5e-10
SCAN_BYTE_S = 1e-8
VALUE_S = 2e-7
CONTAINER_S = 5e-6
LINGER_S = 10
FORM_PATH = "/v1/files"
MAX_FORM_BYTES = 512 * 2**20 + 2**16
BATCH_PATH = "/v1/messages/batches"
"""Its body holds many requests, each of which has its structure checked by itself."""


class UploadMiddleware:
    """A body counts against the memory pool from its first byte until its reply ends.

    One that does not fit is refused. Waiting would save nothing, since Serve reads on regardless.
    """

    def __init__(self, app: ASGIApp, settings: IngressSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD"):
            return await self._app(scope, receive, send)
        upload = Upload(receive, self._settings, scope["context"].gateway.memory)
        headers, path = Headers(scope=scope), scope["path"]
        try:
            if path.endswith(FORM_PATH) and "multipart" in headers.get("content-type", "").lower():
                scope["form"] = await upload.read_form(headers)
            else:
                scope["context"].parse_cost_s = await upload.read(
                    headers, path.endswith(BATCH_PATH)
                )
        except ApiError as error:
            upload.release()
            await _refuse(error, upload, scope, send)
        except ClientDisconnect:
            pass
        else:
            await self._app(scope, upload.receive, send)
        finally:
            upload.release()
            if "form" in scope:
                await scope["form"].close()


class Upload:
    def __init__(self, receive: Receive, settings: IngressSettings, memory: MemoryPool) -> None:
        self._receive = receive
        self._settings = settings
        self._memory = memory
        self._chunks: list[bytes] = []
        self._size = 0
        self._has_more = True

    async def read(self, headers: Headers, is_batch: bool = False) -> float:
        """Takes in the whole body. Returns about how long Python needs to go through its values."""
        self._check(int(headers.get("content-length", 0)))
        while self._has_more:
            self._add(await self._read_chunk())
        body = await self._join()
        if is_compressed(body, encoding := headers.get("content-encoding", "").strip().lower()):
            decompressor = Decompressor(body, encoding)
            self.release()
            while chunk := await asyncio.to_thread(decompressor.step):
                self._add(chunk)
            body = await self._join()
        if is_batch or "json" not in headers.get("content-type", "").lower():
            return 0
        values, containers = await offload(
            SCAN_BYTE_S * len(body), check_structure, body, self._settings
        )
        return VALUE_S * values + CONTAINER_S * containers

    async def read_form(self, headers: Headers) -> FormData:
        """Takes in a form, whose file goes to a temporary file as it arrives."""

        def check(size: int) -> None:
            if size > MAX_FORM_BYTES:
                limit = f"the limit is {MAX_FORM_BYTES:,}"
                raise TooLarge(f"The form has {size:,} bytes or more; {limit}.", "file")
            self._require_memory(size)

        async def read_chunks() -> AsyncGenerator[bytes]:
            while self._has_more:
                check(size := self._size + len(chunk := await self._read_chunk()))
                # It is counted as if it were in memory, which also bounds the temporary files.
                self._memory.resize(size, self._size)
                self._size = size
                yield chunk

        check(int(headers.get("content-length", 0)))
        try:
            return await MultiPartParser(headers, read_chunks(), max_files=1, max_fields=16).parse()
        except MultiPartException as error:
            raise InvalidRequest(f"The body is not a form with one file. {error.message}") from None
        except OSError as error:
            raise Unavailable(f"The server cannot hold the file: {error.strerror}.") from None

    async def receive(self) -> Message:
        """Gives the application the decoded body in one message, then whatever follows it."""
        if self._chunks:
            return {"type": "http.request", "body": self._chunks.pop()}
        return await self._receive()

    def release(self) -> None:
        self._memory.release(self._size)
        self._chunks, self._size = [], 0

    async def discard_rest(self) -> None:
        with suppress(TimeoutError, RequestTimeout, ClientDisconnect):
            async with asyncio.timeout(LINGER_S):
                while self._has_more:
                    await self._read_chunk()

    async def _read_chunk(self) -> bytes:
        try:
            async with asyncio.timeout(wait_s := self._settings.body_timeout_s):
                message = await self._receive()
        except TimeoutError:
            self._has_more = False
            raise RequestTimeout(
                f"No more of the body arrived in {wait_s:g} s (ingress.body_timeout_s)."
            ) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self._has_more = message.get("more_body", False)
        chunk: bytes = message.get("body", b"")
        return chunk

    def _add(self, chunk: bytes) -> None:
        self._check(size := self._size + len(chunk))
        self._memory.resize(size, self._size)
        self._size = size
        self._chunks.append(chunk)

    async def _join(self) -> bytes:
        # A large join releases the GIL.
        self._chunks = [await offload(JOIN_BYTE_S * self._size, b"".join, self._chunks)]
        return self._chunks[0]

    def _check(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise TooLarge(
                f"The body has {size:,} bytes or more; the limit is {limit:,} "
                "(ingress.max_body_bytes). Send large images and video by URL."
            )
        self._require_memory(size)

    def _require_memory(self, size: int) -> None:
        if not self._memory.fits(size, self._size):
            raise Overloaded(
                f"There is no room now for a body of {size:,} bytes or more: the requests in "
                f"flight share {self._memory.total:,} (ingress.body_memory_bytes).",
                code="overloaded",
            )


async def _refuse(error: ApiError, upload: Upload, scope: Scope, send: Send) -> None:
    """Answers at once, but lets the upload end: most clients send it all before they read."""
    response = make_error_response(error, scope)
    await send(
        {"type": "http.response.start", "status": error.status, "headers": response.raw_headers}
    )
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    await upload.discard_rest()
    await send({"type": "http.response.body", "body": b""})
