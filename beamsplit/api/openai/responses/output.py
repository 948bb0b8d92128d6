"""The Responses API's output items, and the events that open, extend and close each kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from beamsplit.pipeline.reply import new_id

Json = dict[str, Any]
ResponseEvent = tuple[str, Json]


class Item(ABC):
    id_prefix: ClassVar[str]
    topic: ClassVar[str]
    """What its delta and done events are called."""

    def __init__(self, index: int) -> None:
        self.id = new_id(self.id_prefix)
        self.index = index
        self.status = "in_progress"
        self.text = ""

    def open(self) -> Iterator[ResponseEvent]:
        yield "response.output_item.added", {"output_index": self.index, "item": self.snapshot()}

    def add(self, text: str, **fields: Any) -> ResponseEvent:
        self.text += text
        return self._event(f"{self.topic}.delta", delta=text, **fields)

    def close(self, status: str) -> Iterator[ResponseEvent]:
        self.status = status
        yield from self._endings()
        yield "response.output_item.done", {"output_index": self.index, "item": self.snapshot()}

    def snapshot(self) -> Json:
        return {"id": self.id, "status": self.status, **self._fields()}

    def _event(self, kind: str, **fields: Any) -> ResponseEvent:
        return f"response.{kind}", {"item_id": self.id, "output_index": self.index, **fields}

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _endings(self) -> Iterator[ResponseEvent]: ...


class OutputCall(Item):
    id_prefix, topic = "fc_", "function_call_arguments"

    def __init__(self, index: int, name: str) -> None:
        super().__init__(index)
        self._call = {"type": "function_call", "call_id": new_id("call_"), "name": name}

    def _fields(self) -> Json:
        return {**self._call, "arguments": self.text}

    def _endings(self) -> Iterator[ResponseEvent]:
        yield self._event(f"{self.topic}.done", name=self._call["name"], arguments=self.text)


class OutputText(Item):
    """An item whose text is its one content part."""

    def open(self) -> Iterator[ResponseEvent]:
        yield from super().open()
        yield self._event("content_part.added", part=self._part())

    def _content(self) -> list[Json]:
        # The SDKs append the part themselves when they are told that it was added.
        return [] if self.status == "in_progress" else [self._part()]

    def _part(self) -> Json:
        return {"type": self.topic, "text": self.text}

    def _endings(self) -> Iterator[ResponseEvent]:
        yield self._text_done()
        yield self._event("content_part.done", part=self._part())

    def _text_done(self) -> ResponseEvent:
        return self._event(f"{self.topic}.done", text=self.text)

    def _event(self, kind: str, **fields: Any) -> ResponseEvent:
        return super()._event(kind, content_index=0, **fields)


class OutputReasoning(OutputText):
    id_prefix, topic = "rs_", "reasoning_text"

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}


class OutputMessage(OutputText):
    id_prefix, topic = "msg_", "output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._logprobs: list[Json] = []

    def add_scored(self, text: str, logprobs: list[Json]) -> ResponseEvent:
        self._logprobs += logprobs
        return self.add(text, logprobs=logprobs)

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}

    def _part(self) -> Json:
        return {**super()._part(), "annotations": [], "logprobs": list(self._logprobs)}

    def _text_done(self) -> ResponseEvent:
        return self._event(f"{self.topic}.done", text=self.text, logprobs=self._logprobs)
