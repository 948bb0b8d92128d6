"""Writes a reply as the Responses API's events. A whole reply is what the last event holds."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator

from beamsplit.api.http.errors import make_envelope
from beamsplit.api.http.pieces import concatenate
from beamsplit.api.http.sse import Json, Write, encode_large_event, encode_named_event
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.api.openai.responses.history import History
from beamsplit.api.openai.responses.ids import RESPONSE_PREFIX
from beamsplit.api.openai.responses.output import (
    ResponseEvent,
    StreamedCall,
    StreamedCustomCall,
    StreamedItem,
    StreamedMessage,
    StreamedReasoning,
    StreamedSearchCall,
)
from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.errors import ApiError, InvalidRequest
from beamsplit.generation import Logprob
from beamsplit.pipeline.models import Model
from beamsplit.pipeline.reply import Reply, Update, make_id
from beamsplit.prompts.parsing.events import CallArguments, CallStart, Content, Reasoning
from beamsplit.runtime.packed import PackedList

OVERFLOW = "context_length_exceeded"
CALLS = {"function": StreamedCall, "custom": StreamedCustomCall, "tool_search": StreamedSearchCall}


class ResponseWriter:
    def __init__(
        self,
        request: ResponsesRequest,
        model: Model,
        tokens: TokenText | None,
        history: History | None = None,
    ) -> None:
        self._id = history.response_id if history else make_id(RESPONSE_PREFIX)
        self._response: Json = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "store": bool(history and history.is_kept),
            "background": False,
            "service_tier": "default",
            **request.echo(),
        }
        defaults = model.checkpoint.defaults.fields
        for field in ("temperature", "top_p"):
            if getattr(request, field) is None:
                self._response[field] = defaults.get(field, 1.0)
        self._request, self._tokens, self._history = request, tokens, history
        self._reply = Reply(model, (), ())
        self._items: list[StreamedItem] = []
        self._logprobs = PackedList(Logprob)
        self._sequence = itertools.count()
        self._is_announced = False

    async def write_whole(self, reply: Reply) -> Json:
        await self._report_events(reply, list)
        return self._take_snapshot()

    async def stream(self, reply: Reply, write: Write) -> None:
        def report(events: Iterable[ResponseEvent]) -> None:
            numbered = itertools.starmap(self._number, events)
            write(concatenate([encode_large_event(each, is_named=True) for each in numbered]))

        await self._report_events(reply, report)

    def keep_alive(self) -> bytes:
        """Writes a keep-alive as an event, since Codex's idle timer does not count a comment."""
        events = [self._write_milestone("in_progress")] if self._is_announced else self._announce()
        return self._encode_all(events)

    def write_failure(self, error: ApiError) -> bytes:
        opening = b"" if self._is_announced else self.keep_alive()
        self._leave_unfinished()
        self._response |= describe_failure(error) | {"store": False}
        events = [("error", describe_error(error)), self._write_milestone("failed")]
        return opening + self._encode_all(events)

    def _leave_unfinished(self) -> None:
        if self._items and self._items[-1].status == "in_progress":
            self._items[-1].status = "incomplete"

    async def _report_events(
        self, reply: Reply, report: Callable[[Iterable[ResponseEvent]], object]
    ) -> None:
        """Gives the reply's events to `report`, which must go through them all.

        Nothing comes before the first update, so that a failure until then has a status."""
        self._reply, status = reply, "completed"
        self._response |= reply.media_edits()
        self._response["service_tier"] = reply.tier

        def take(update: Update) -> None:
            nonlocal status
            if not self._is_announced:
                report(self._announce())
            report(self._advance(update))
            if update.finish == "length" and not self._request.prewarms:
                status = "incomplete"

        await reply.read(take)
        if not self._request.prewarms:
            report(self._close_last(status))
        ending: Json = {"status": status}
        if status == "completed":
            ending["completed_at"] = int(time.time())
        else:
            ending["incomplete_details"] = {"reason": "max_output_tokens"}
        # The client may use the id as soon as it hears of the end, so the record comes first.
        if self._history:
            ending["store"] = await self._history.save(self._take_snapshot() | ending)
        self._response |= ending
        report([self._write_milestone(status)])

    def _announce(self) -> list[ResponseEvent]:
        self._is_announced = True
        return [self._write_milestone("created"), self._write_milestone("in_progress")]

    def _advance(self, update: Update) -> Iterator[ResponseEvent]:
        if self._tokens:
            self._logprobs.extend(update.logprobs)
        for piece in update.events:
            if isinstance(piece, CallStart):
                yield from self._open(self._call(piece.name))
            elif piece.text and (type(piece) is not Reasoning or self._request.include_reasoning):
                last = type(self._items[-1]) if self._items else None
                if type(piece) is Content and last is not StreamedMessage:
                    yield from self._open(StreamedMessage(len(self._items), self._id, self._tokens))
                elif type(piece) is Reasoning and last is not StreamedReasoning:
                    summarised = bool(self._request.reasoning.wanted_summary)
                    yield from self._open(StreamedReasoning(len(self._items), self._id, summarised))
                delta = self._add(piece.text)
                if last is not StreamedSearchCall or type(piece) is not CallArguments:
                    yield delta

    def _call(self, name: str) -> StreamedCall:
        """Makes the item for a call.

        A function that only `tool_choice` defines is not in the toolbox."""
        if (offered := self._request.toolbox.by_name.get(name)) is None:
            return StreamedCall(len(self._items), name, self._id)
        kind = CALLS[offered.tool.type]
        namespace = offered.namespace.name if offered.namespace else None
        return kind(len(self._items), offered.tool.name, self._id, namespace)

    def _add(self, text: str) -> ResponseEvent:
        """Only a message can hold logprobs, so they wait for its next text."""
        if not isinstance(item := self._items[-1], StreamedMessage):
            return item.add(text)
        if logprobs := self._logprobs or ():
            self._logprobs = PackedList(Logprob)
        return item.add_scored(text, logprobs)

    def _open(self, item: StreamedItem) -> Iterator[ResponseEvent]:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(item)
        yield from item.open()

    def _close_last(self, status: str) -> Iterator[ResponseEvent]:
        if not self._items:
            yield from self._open(StreamedMessage(0, self._id, self._tokens))
        if self._logprobs and isinstance(self._items[-1], StreamedMessage):
            yield self._add("")
        yield from self._items[-1].close(status)

    def _write_usage(self) -> Json:
        """Writes the usage so far.

        Open Responses wants it in every response, and OpenAI's schema has no null."""
        reply = self._reply
        return {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }

    def _take_snapshot(self) -> Json:
        output = [item.snapshot() for item in self._items]
        return {**self._response, "usage": self._write_usage(), "output": output}

    def _write_milestone(self, name: str) -> ResponseEvent:
        response = self._take_snapshot()
        # These are written at once, so they leave out the logprobs that the deltas have carried.
        for item in response["output"] if name in ("in_progress", "failed") else ():
            for part in item["content"] if item["type"] == "message" else ():
                part["logprobs"] = []
        return f"response.{name}", {"response": response}

    def _encode_all(self, events: Iterable[ResponseEvent]) -> bytes:
        return b"".join(encode_named_event(self._number(*event)) for event in events)

    def _number(self, kind: str, fields: Json) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence), **fields}


def describe_failure(error: ApiError) -> Json:
    """Returns the fields that make a response a failed one."""
    return {"status": "failed", "error": {"code": _choose_code(error), "message": error.message}}


def describe_error(error: ApiError) -> Json:
    """Returns the fields of an `error` event.

    The documented event is flat, but the SDKs raise only for one that holds an envelope."""
    code = error.code or _choose_code(error)
    return {"code": code, "message": error.message, "param": error.param, **make_envelope(error)}


def _choose_code(error: ApiError) -> str:
    """Returns an error's code.

    Codex decides by this code whether to compact its history, try again or give up."""
    if error.code == OVERFLOW:
        return OVERFLOW
    if error.status == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if isinstance(error, InvalidRequest) else "server_error"
