"""Sends requests through OpenAI's SDK, and turns all that can go wrong into a `CheckFailed`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

import httpx2
import openai

from graphs.clients.remote import KEY_VARIABLE, forget_openai_variables
from graphs.verify.replies import (
    Card,
    Cards,
    CheckFailed,
    Error,
    Form,
    ReceivedReply,
    ServerStatus,
    WireChunk,
    WireCompletion,
    parse,
    parse_error,
)

CHAT = "/v1/chat/completions"
CONNECT_S = 10
LOOKUP_S = 60


class Busy(CheckFailed):
    """The model is full or still starting, so the request is worth sending again."""


class Client:
    def __init__(self, url: str, key: str, timeout_s: float) -> None:
        self.url = url
        self.timeout_s = timeout_s
        forget_openai_variables()
        self.sdk = openai.AsyncOpenAI(
            base_url=url,
            api_key=key or "unsent",
            max_retries=0,
            timeout=httpx2.Timeout(None, connect=CONNECT_S),
            # One session keeps a route on one target, so that its replies can be compared.
            default_headers={"x-session-id": "verify"},
            http_client=httpx2.AsyncClient(trust_env=False),
        )
        self._options: openai.RequestOptions = (
            {} if key else {"headers": {"Authorization": openai.omit}}
        )

    async def fetch_cards(self) -> dict[str, Card]:
        async with self._request("/v1/models") as response:
            cards = parse(Cards, response.content, f"the reply from {self.url}/v1/models")
        return {card.id: card for card in cards.data}

    async def fetch_status(self) -> ServerStatus:
        """Returns an empty status if the server gives none, as a gateway may pass only `/v1`."""
        with suppress(CheckFailed):
            async with self._request("/status") as response:
                return parse(ServerStatus, response.content, "the status")
        return ServerStatus(models={})

    async def fetch_whole(self, body: dict[str, Any]) -> ReceivedReply:
        return ReceivedReply.from_completion(await self.post(CHAT, body, WireCompletion))

    async def post(self, path: str, body: dict[str, Any], form: type[Form]) -> Form:
        async with self._request(path, body) as response:
            return parse(form, response.content, "the reply")

    async def fetch_streamed(self, body: dict[str, Any]) -> ReceivedReply:
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        chunks: list[WireChunk] = []
        arrivals: list[float] = []
        sent = time.perf_counter()
        async with self._request(CHAT, body) as response:
            kind = response.headers.get("Content-Type", "").partition(";")[0]
            if kind != "text/event-stream":
                raise CheckFailed(f"the stream came as {kind}, not text/event-stream")
            # The SDK's own stream would hide whether [DONE] came.
            async for event in httpx2.EventSource(response):
                if event.data == "[DONE]" and chunks:
                    return ReceivedReply.from_chunks(chunks, arrivals[0], arrivals[-1])
                if error := parse_error(event.data):
                    raise CheckFailed(f"the stream ended with an error: {error.message}")
                arrivals.append(time.perf_counter() - sent)
                chunks.append(parse(WireChunk, event.data, "a chunk"))
        raise CheckFailed("the stream ended without [DONE]")

    @asynccontextmanager
    async def _request(
        self, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[httpx2.Response]:
        limit_s = self.timeout_s if body else min(self.timeout_s, LOOKUP_S)
        stream = bool(body and body.get("stream"))
        send = partial(self.sdk.post, body=body) if body else self.sdk.get
        try:
            async with asyncio.timeout(limit_s):
                response = await send(
                    path, cast_to=httpx2.Response, stream=stream, options=self._options
                )
                async with aclosing(response):
                    yield response
        except openai.APIStatusError as error:
            raise self._explain_refusal(error.response) from None
        except TimeoutError:
            raise CheckFailed(f"{self.url}{path} gave no full reply in {limit_s:g} s") from None
        except (openai.APIConnectionError, httpx2.HTTPError) as error:
            cause = error.__cause__ if isinstance(error, openai.APIError) else error
            if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise CheckFailed(f"cannot reach {self.url}: {str(cause) or error}") from None
            raise CheckFailed(f"the request to {self.url}{path} broke off: {cause}") from None

    def _explain_refusal(self, response: httpx2.Response) -> CheckFailed:
        if (status := response.status_code) == 401:
            fault = "needs an API key" if self._options else "refused the API key"
            return CheckFailed(
                f"the server {fault} (HTTP 401); give one with --key or {KEY_VARIABLE}"
            )
        if location := response.headers.get("Location"):
            return CheckFailed(f"{response.url} redirects to {location}; give that server's URL")
        error = parse_error(response.text) or Error(message=response.text[:200])
        message = f"HTTP {status} from {response.url.path}: {error.message}"
        busy = status in (429, 503, 504) and error.code != "model_failed"
        return Busy(message) if busy else CheckFailed(message)
