"""What another provider or a tool left in a history, and the notes that a model reads in its place.

A client sends its whole history on every turn, so to refuse one item would end the conversation.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, Discriminator, Field, GetPydanticSchema, Tag
from pydantic.json_schema import SkipJsonSchema

from beamsplit.conversation import Message, find_first_unanswered
from beamsplit.errors import InvalidRequest, quote
from beamsplit.generation import MediaPart
from beamsplit.pipeline.resolution.files import make_file_source, write_missing_note

OPAQUE_KEYS = frozenset(
    {
        *("id", "call_id", "tool_use_id", "container_id", "approval_request_id", "caller"),
        *("signature", "fingerprint", "cache_control", "prompt_cache_breakpoint"),
    }
)
"""An item's keys whose values mean something only to the server that made it."""
ENCRYPTED = "encrypted_content"
ENCODED = re.compile(r"data:[^,\s]{0,200};base64,\S*|gAAAA[\w=-]*|[\w+/=-]{256,}", re.ASCII)
"""A data URL, one of OpenAI's encrypted tokens, or other base64."""


class Unreadable(str):
    """A note in place of content that no model here can read. See `refuse_unread`."""

    refusal: InvalidRequest


def mark_unreadable(note: str, message: str, param: str) -> Unreadable:
    part = Unreadable(note)
    part.refusal = InvalidRequest(message, param)
    return part


def name_stored_file(file_id: object, part: MediaPart, field: str) -> MediaPart | Unreadable:
    """Gives the part an uploaded file as its source. Another provider's id becomes a note."""
    if source := make_file_source(file_id):
        return replace(part, source=source)
    message = f"{field}: {quote(file_id)} is no file of this server's. Upload it to /v1/files."
    return mark_unreadable(write_missing_note(part.name), message, field)


def refuse_unread(messages: Sequence[Message]) -> None:
    """Refuses unreadable content in the message that the model is about to answer.

    In an earlier turn or a tool's result, a note may stand for it."""
    for message in messages[find_first_unanswered([message.role for message in messages]) :]:
        for part in message.parts if message.role in ("user", "system") else ():
            if isinstance(part, Unreadable):
                raise part.refusal


class Foreign(BaseModel):
    """An item, a part or a block of a type that this server has no shape for."""

    model_config = ConfigDict(extra="allow")

    type: str

    @property
    def fields(self) -> dict[str, Any]:
        return self.model_extra or {}

    def note(self) -> str:
        return write_note(self.type, self.fields)

    def as_part(self, param: str) -> str:
        if isinstance(text := self.fields.get("text"), str):
            return text
        if isinstance(text := self.fields.get(ENCRYPTED), str) and self.type == ENCRYPTED:
            # Codex puts plain text here, unless one of OpenAI's models wrote it.
            return "[Encrypted text, which you cannot read.]" if ENCODED.fullmatch(text) else text
        if "audio" in self.type:
            text = "[A recording was here, but you cannot hear it.]"
        else:
            text = self.note()
        if self.type.endswith("_result"):
            return text
        message = f"{param}.type: this server cannot read {quote(self.type)} in this message."
        return mark_unreadable(text, message, f"{param}.type")


def write_note(kind: str, fields: Mapping[str, Any]) -> str:
    return f"[{kind}: {as_text(kept)}]" if (kept := keep_readable(fields)) else f"[{kind}]"


def keep_readable(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an item's fields without its ids, and without encoded or encrypted data."""
    kept = {key: value for key, value in fields.items() if key not in OPAQUE_KEYS}
    if kept.get("status") == "completed":
        del kept["status"]
    return dict(_drop_encoded(kept))


def _drop_encoded(value: Any) -> Any:
    if isinstance(value, dict):
        kept = (k for k, v in value.items() if v is not None and not k.startswith("encrypted_"))
        return {key: _drop_encoded(value[key]) for key in kept}
    if isinstance(value, list):
        return list(map(_drop_encoded, value))
    return "(encoded data)" if isinstance(value, str) and ENCODED.fullmatch(value) else value


def as_text(value: Any) -> str:
    """Returns text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _tag(union: Any) -> Any:
    *models, foreign = get_args(union)
    types = {kind for model in models for kind in get_args(model.model_fields["type"].annotation)}

    def tag_of(value: Any) -> str:
        # pydantic also asks this of a validated object, when it serialises one.
        kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        return "(foreign)" if isinstance(kind, str) and kind not in types else "(known)"

    known = reduce(or_, models)
    own: Any = Annotated[known, Field(discriminator="type")] if models[1:] else known
    undocumented: Any = SkipJsonSchema
    other: Any = Annotated[foreign, undocumented(), Tag("(foreign)")]
    members = Annotated[own, Tag("(known)")] | other
    return Annotated[members, Discriminator(tag_of)]


OR_FOREIGN = GetPydanticSchema(lambda union, handler: handler.generate_schema(_tag(union)))
"""Annotates a union of models that differ in `type`. Its last takes every type that is left."""
