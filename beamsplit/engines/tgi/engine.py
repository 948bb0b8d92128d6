"""The TGI engine: a client of Text Generation Inference 2.0 or 3.x.

TGI's own text drops tool-call markers and keeps stop strings, so only its token ids are read.
"""

import asyncio
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import aiohttp
import orjson

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.text import Detokenizer, ReplyText
from beamsplit.engines.tgi import server as tgi_server
from beamsplit.engines.tgi.request import build_request_body
from beamsplit.engines.tgi.spec import TgiArgs
from beamsplit.errors import (
    ApiError,
    ConfigError,
    InvalidRequest,
    Overloaded,
    TooLarge,
    Unavailable,
)
from beamsplit.generation import Delta, Generation, Logprob
from beamsplit.settings import MIB

Json = dict[str, Any]

FAULTS: dict[int | str, type[ApiError]] = {
    "validation": InvalidRequest,
    "overloaded": Overloaded,
    400: InvalidRequest,
    413: TooLarge,
    422: InvalidRequest,
    429: Overloaded,
}


class TgiEngine:
    is_remote = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._args = args = TgiArgs.model_validate(checkpoint.settings.engine_args)
        self._tokenizer = checkpoint.tokenizer
        self._detokenizer = Detokenizer(self._tokenizer)
        self._detokenizer.backend.no_truncation()
        self._headers = tgi_server.make_headers(args)
        self._timeout = aiohttp.ClientTimeout(
            sock_connect=tgi_server.TIMEOUT_S, sock_read=args.timeout_s
        )
        tgi_server.wait_until_healthy(args)
        self._server: tgi_server.Server | None = tgi_server.describe(args, self._tokenizer)

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta]:
        text = self._detokenizer.start(generation)
        try:
            body = await asyncio.to_thread(self._build_body, generation)
            async with aclosing(self._stream_events(body)) as events:
                async for event in events:
                    for delta in _read_deltas(event, text, generation.sampling.logprobs):
                        yield delta
                        if delta.finish_reason:
                            return
        except (aiohttp.ClientError, TimeoutError, ConfigError, orjson.JSONDecodeError) as error:
            self._server = None  # It may come back with other limits.
            raise Unavailable(
                f"The model's TGI server does not answer ({type(error).__name__})."
            ) from None
        raise Unavailable("The model's TGI server ended the reply without finishing it.")

    async def check_health(self) -> None:
        """Always passes. A new replica would not mend TGI, so this one stays and answers 503."""

    def _build_body(self, generation: Generation) -> Json:
        self._server = server = self._server or tgi_server.describe(self._args, self._tokenizer)
        return build_request_body(generation, server, self._tokenizer)

    async def _stream_events(self, body: Json) -> AsyncGenerator[Json]:
        """Streams TGI's events.

        Each reply has a connection of its own, because closing it is what cancels the work."""
        whole = "best_of" in body["parameters"]
        async with aiohttp.request(
            "POST",
            self._args.endpoint + ("/generate" if whole else "/generate_stream"),
            data=orjson.dumps(body),
            headers=self._headers,
            timeout=self._timeout,
            allow_redirects=False,
            read_bufsize=8 * MIB,  # The last event repeats the whole reply on one line.
        ) as response:
            if response.status != 200:
                raise _translate_error(response.status, await _read_reason(response))
            if whole:
                for event in _as_stream(orjson.loads(await response.read())["details"]):
                    yield event
                return
            async for line in response.content:
                if line.startswith(b"data:"):
                    yield orjson.loads(line[5:])


def _read_deltas(event: Json, text: ReplyText, alternatives: int | None) -> list[Delta]:
    # A stream's errors, validation and overload included, come with status 200.
    if "error" in event:
        raise _translate_error(event.get("error_type", ""), event["error"])
    token = event["token"]
    logprobs = []
    if alternatives is not None:
        # TGI lists more than it was asked for where chances are equal.
        rivals = tuple(map(_read_score, event.get("top_tokens", [])[:alternatives]))
        logprobs.append(Logprob(*_read_score(token), rivals))
    deltas = [text.feed([token["id"]], logprobs)]
    if details := event.get("details"):
        deltas.append(text.finish("length" if details["finish_reason"] == "length" else "stop"))
    return deltas


def _as_stream(details: Json) -> list[Json]:
    events = [{"token": token} for token in details["tokens"]]
    for event, rivals in zip(events, details.get("top_tokens", []), strict=False):
        event["top_tokens"] = rivals
    events[-1]["details"] = details
    return events


def _read_score(token: Json) -> tuple[int, float]:
    # TGI sends null for a chance of zero.
    return token["id"], -math.inf if token["logprob"] is None else token["logprob"]


async def _read_reason(response: aiohttp.ClientResponse) -> str:
    text = await response.text(errors="replace")
    try:
        return str(orjson.loads(text)["error"])
    except (ValueError, LookupError, TypeError):
        return f"status {response.status} {text}"


def _translate_error(kind: int | str, reason: str) -> ApiError:
    return FAULTS.get(kind, Unavailable)(f"The model's TGI server says: {reason[:300].strip()}")
