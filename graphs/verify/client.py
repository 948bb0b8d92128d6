"""Sends requests to the server, and turns every way that they can go wrong into a `Failure`."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError

from graphs.verify.replies import (
    Card,
    Cards,
    Chunk,
    Completion,
    Error,
    ErrorReply,
    Failure,
    Form,
    Reply,
    Status,
    parse,
)

KEY_VARIABLE = "BEAMSPLIT_API_KEY"
CHAT = "/v1/chat/completions"
CONNECT_S = 10
LOOKUP_S = 60


class Busy(Failure):
    """The model is full or still starting, so the request is worth sending again."""


class Client:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, key: str, timeout_s: float
    ) -> None:
        self.url = url
        self.timeout_s = timeout_s
        self._session = session
        # One session keeps a route on one target, so that its replies can be compared.
        self._headers = {"x-session-id": "verify"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    async def cards(self) -> dict[str, Card]:
        async with self._request("/v1/models") as response:
            cards = parse(Cards, await response.read(), f"the reply from {self.url}/v1/models")
        return {card.id: card for card in cards.data}

    async def status(self) -> Status:
        """A gateway may pass on only `/v1`, so a server that gives no status is still checked."""
        with suppress(Failure):
            async with self._request("/status") as response:
                return parse(Status, await response.read(), "the status")
        return Status(models={})

    async def whole(self, body: dict[str, Any]) -> Reply:
        async with self._request(CHAT, body) as response:
            return Reply.from_completion(parse(Completion, await response.read(), "the reply"))

    async def post(self, path: str, body: dict[str, Any], form: type[Form]) -> Form:
        async with self._request(path, body) as response:
            return parse(form, await response.read(), "the reply")

    async def streamed(self, body: dict[str, Any]) -> Reply:
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        chunks: list[Chunk] = []
        arrivals: list[float] = []
        sent = time.perf_counter()
        async with self._request(CHAT, body) as response:
            if response.content_type != "text/event-stream":
                raise Failure(f"the stream came as {response.content_type}, not text/event-stream")
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]" and chunks:
                    return Reply.from_chunks(chunks, arrivals[0], arrivals[-1])
                if error := _error(data):
                    raise Failure(f"the stream ended with an error: {error.message}")
                arrivals.append(time.perf_counter() - sent)
                chunks.append(parse(Chunk, data, "a chunk"))
        raise Failure("the stream ended without [DONE]")

    @asynccontextmanager
    async def _request(
        self, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        limit_s = self.timeout_s if body else min(self.timeout_s, LOOKUP_S)
        try:
            async with self._session.request(
                "POST" if body else "GET",
                self.url + path,
                json=body,
                headers=self._headers,
                timeout=aiohttp.ClientTimeout(total=limit_s, sock_connect=CONNECT_S),
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise await self._refusal(response)
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Failure(f"cannot reach {self.url}: {error}") from None
        except TimeoutError:
            raise Failure(f"{self.url}{path} gave no full reply in {limit_s:g} s") from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise Failure(f"the request to {self.url}{path} broke off: {error}") from None

    async def _refusal(self, response: aiohttp.ClientResponse) -> Failure:
        if response.status == 401:
            fault = (
                "refused the API key" if "Authorization" in self._headers else "needs an API key"
            )
            return Failure(f"the server {fault} (HTTP 401); give one with --key or {KEY_VARIABLE}")
        if location := response.headers.get("Location"):
            return Failure(f"{response.url} redirects to {location}; give that server's URL")
        body = await response.read()
        error = _error(body) or Error(message=body.decode(errors="replace")[:200])
        message = f"HTTP {response.status} from {response.url.path}: {error.message}"
        busy = response.status in (429, 503, 504) and error.code != "model_failed"
        return Busy(message) if busy else Failure(message)


def _error(data: bytes) -> Error | None:
    with suppress(ValueError):
        return ErrorReply.model_validate_json(data).error
    return None
