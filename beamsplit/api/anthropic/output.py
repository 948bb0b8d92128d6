"""The content blocks of a reply. Each can be written as events, or whole."""

from typing import ClassVar

import orjson
from pydantic_core import from_json, to_json

from beamsplit.api.http.sse import Json
from beamsplit.pipeline.reply import make_id
from beamsplit.prompts.replay import encode_reasoning


class Block:
    delta_type: ClassVar[str]
    delta_field: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.index = index
        self.pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def write_whole(self) -> Json:
        raise NotImplementedError

    def start(self) -> list[Json]:
        return [
            {
                "type": "content_block_start",
                "index": self.index,
                "content_block": self.write_whole(),
            }
        ]

    def add(self, text: str) -> list[Json]:
        self.pieces.append(text)
        return self.write_piece(text)

    def write_piece(self, text: str) -> list[Json]:
        return [self._delta({"type": self.delta_type, self.delta_field: text})]

    def stop(self) -> list[Json]:
        return [{"type": "content_block_stop", "index": self.index}]

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self.index, "delta": delta}


class Text(Block):
    delta_type, delta_field = "text_delta", "text"

    def write_whole(self) -> Json:
        return {"type": "text", "text": self.text, "citations": None}


class Thinking(Block):
    delta_type = "thinking_delta"

    def __init__(self, index: int, is_hidden: bool) -> None:
        super().__init__(index)
        self._is_hidden = is_hidden
        self._signature = ""

    def write_whole(self) -> Json:
        shown = "" if self._is_hidden else self.text
        return {"type": "thinking", "thinking": shown, "signature": self._signature}

    def write_piece(self, text: str) -> list[Json]:
        delta = {"type": self.delta_type, "thinking": text, "estimated_tokens": None}
        return [] if self._is_hidden else [self._delta(delta)]

    def stop(self) -> list[Json]:
        self._signature = encode_reasoning(self.text if self._is_hidden else "")
        signature = self._delta({"type": "signature_delta", "signature": self._signature})
        return [signature, *super().stop()]


class ToolUse(Block):
    delta_type, delta_field = "input_json_delta", "partial_json"

    def __init__(self, index: int, name: str) -> None:
        super().__init__(index)
        self._head: Json = {"type": "tool_use", "id": make_id("toolu_"), "name": name}
        self._head |= {"caller": {"type": "direct"}, "toolset_name": None}

    def write_whole(self) -> Json:
        # orjson cannot write the integers of more than 64 bits that a model may.
        return {
            **self._head,
            "input": orjson.Fragment(to_json(self._parse_input(), inf_nan_mode="null")),
        }

    def _parse_input(self) -> Json:
        """Parses a call's arguments.

        A call that was cut short keeps the arguments that were complete, as in the SDKs."""
        try:
            value = from_json(self.text or "{}", allow_partial=True)
        except ValueError:
            value = None
        # Only an engine that takes no grammar lets a model write anything but an object.
        return value if isinstance(value, dict) else {"arguments": self.text}
