"""The Responses API's output items, and the events that open, extend and close each kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

import orjson

from beamsplit.api.http.sse import Json
from beamsplit.api.openai.logprobs import Logprobs, TokenText
from beamsplit.api.openai.responses.custom_input import InputReader
from beamsplit.api.openai.responses.ids import make_item_id
from beamsplit.generation import Logprob
from beamsplit.prompts.replay import encode_reasoning
from beamsplit.runtime.packed import PackedList

ResponseEvent = tuple[str, Json]


class StreamedItem(ABC):
    id_prefix: ClassVar[str]
    topic: ClassVar[str]
    """What its delta and done events are called."""

    def __init__(self, index: int, response_id: str) -> None:
        self.id = make_item_id(self.id_prefix, response_id, "output", index)
        self.index = index
        self.status = "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def open(self) -> Iterator[ResponseEvent]:
        yield "response.output_item.added", {"output_index": self.index, "item": self.snapshot()}

    def add(self, text: str, **fields: Any) -> ResponseEvent:
        self._pieces.append(text)
        return self._make_event(f"{self.topic}.delta", delta=text, **fields)

    def close(self, status: str) -> Iterator[ResponseEvent]:
        self.status = status
        yield from self._write_endings()
        yield "response.output_item.done", {"output_index": self.index, "item": self.snapshot()}

    def snapshot(self) -> Json:
        return {"id": self.id, "status": self.status, **self._write_fields()}

    def _make_event(self, kind: str, **fields: Any) -> ResponseEvent:
        return f"response.{kind}", {"item_id": self.id, "output_index": self.index, **fields}

    @abstractmethod
    def _write_fields(self) -> Json: ...

    @abstractmethod
    def _write_endings(self) -> Iterator[ResponseEvent]: ...


class StreamedCall(StreamedItem):
    id_prefix, topic = "fc_", "function_call_arguments"

    def __init__(
        self, index: int, name: str, response_id: str, namespace: str | None = None
    ) -> None:
        super().__init__(index, response_id)
        # A background reply's events may be written twice, and must come out the same.
        self._call = {"call_id": make_item_id("call_", response_id, "output", index), "name": name}
        if namespace:
            self._call["namespace"] = namespace

    def _write_fields(self) -> Json:
        return {"type": "function_call", **self._call, "arguments": self.text}

    def _write_endings(self) -> Iterator[ResponseEvent]:
        yield self._make_event(f"{self.topic}.done", name=self._call["name"], arguments=self.text)


class StreamedCustomCall(StreamedCall):
    """The model writes a function's arguments, and the client gets the one text inside them."""

    id_prefix, topic = "ctc_", "custom_tool_call_input"

    @cached_property
    def _reader(self) -> InputReader:
        return InputReader()

    def add(self, text: str, **fields: Any) -> ResponseEvent:
        return super().add(self._reader.feed(text))

    def _write_fields(self) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": self.text}

    def _write_endings(self) -> Iterator[ResponseEvent]:
        if self.status == "completed" and (rest := self._reader.finish()):
            yield super().add(rest)
        yield self._make_event(f"{self.topic}.done", input=self.text)


class StreamedSearchCall(StreamedCall):
    """A call that searches for tools.

    Its arguments are an object, and OpenAI has no events that stream them."""

    id_prefix = "tsc_"

    def _write_fields(self) -> Json:
        # Arguments that were cut short stay text, so that a history knows that they need no result.
        arguments: Any = self.text
        with suppress(orjson.JSONDecodeError):
            arguments = orjson.loads(self.text or "{}")
        call = {"call_id": self._call["call_id"], "execution": "client", "arguments": arguments}
        return {"type": "tool_search_call", **call}

    def _write_endings(self) -> Iterator[ResponseEvent]:
        return iter(())


class StreamedText(StreamedItem):
    """An item whose text is its one content part."""

    _has_part = False

    def open(self) -> Iterator[ResponseEvent]:
        yield from super().open()
        self._has_part = True
        yield self._make_event("content_part.added", part=self._write_part())

    def _write_content(self) -> list[Json]:
        # The SDKs append the part themselves when they are told that it was added.
        return [self._write_part()] if self._has_part else []

    def _write_part(self) -> Json:
        return {"type": self.topic, "text": self.text}

    def _write_endings(self) -> Iterator[ResponseEvent]:
        yield self._write_text_done()
        yield self._make_event("content_part.done", part=self._write_part())

    def _write_text_done(self) -> ResponseEvent:
        return self._make_event(f"{self.topic}.done", text=self.text)

    def _make_event(self, kind: str, **fields: Any) -> ResponseEvent:
        return super()._make_event(kind, content_index=0, **fields)


class StreamedReasoning(StreamedText):
    id_prefix, topic = "rs_", "reasoning_text"

    def __init__(self, index: int, response_id: str, summarised: bool) -> None:
        """Many clients show only a summary, so one that is asked for is the whole reasoning."""
        super().__init__(index, response_id)
        self._summarised = summarised
        self._summary: list[Json] = []

    def _write_fields(self) -> Json:
        fields: Json = {
            "type": "reasoning",
            "summary": self._summary,
            "content": self._write_content(),
        }
        if self.status != "in_progress":
            fields["encrypted_content"] = encode_reasoning(self.text)
        return fields

    def _write_endings(self) -> Iterator[ResponseEvent]:
        yield from super()._write_endings()
        if self._summarised:
            self._summary = [part := {"type": "summary_text", "text": self.text}]
            location = {"item_id": self.id, "output_index": self.index, "summary_index": 0}
            yield "response.reasoning_summary_part.added", location | {"part": part | {"text": ""}}
            yield "response.reasoning_summary_text.delta", location | {"delta": self.text}
            yield "response.reasoning_summary_text.done", location | {"text": self.text}
            yield "response.reasoning_summary_part.done", location | {"part": part}


class StreamedMessage(StreamedText):
    id_prefix, topic = "msg_", "output_text"

    def __init__(self, index: int, response_id: str, tokens: TokenText | None) -> None:
        super().__init__(index, response_id)
        self._tokens = tokens
        self._logprobs = PackedList(Logprob)

    def add_scored(self, text: str, logprobs: Logprobs) -> ResponseEvent:
        self._logprobs.extend(logprobs)
        return self.add(text, logprobs=self._write_logprobs(logprobs))

    def _write_logprobs(self, logprobs: Logprobs) -> Any:
        return self._tokens.write_entries(logprobs) if self._tokens else []

    def _write_fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._write_content()}

    def _write_part(self) -> Json:
        logprobs = self._write_logprobs(self._logprobs)
        return {**super()._write_part(), "annotations": [], "logprobs": logprobs}

    def _write_text_done(self) -> ResponseEvent:
        logprobs = self._write_logprobs(self._logprobs)
        return self._make_event(f"{self.topic}.done", text=self.text, logprobs=logprobs)
