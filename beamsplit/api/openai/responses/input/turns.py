"""Puts a request's items together as messages, and follows the tools that they change."""

from collections.abc import Container, Iterator, Sequence
from itertools import groupby

from beamsplit.api.openai.responses.input.foreign import BOOKKEEPING
from beamsplit.api.openai.responses.input.items import ConfigurationItem, InputItem, ToolsItem
from beamsplit.api.openai.responses.input.parts import (
    read_parts,
)
from beamsplit.api.openai.responses.toolbox import ToolChange, flatten
from beamsplit.conversation import Message
from beamsplit.generation import MediaPart

SILENT_TYPES = ("additional_tools", "configuration_update", *BOOKKEEPING)
"""The items that make no message."""


def messages_of(
    items: str | Sequence[InputItem], earlier: Sequence[InputItem] = ()
) -> list[Message]:
    """Returns the messages that the items stand for.

    `earlier` are the items that `previous_response_id` stands for."""
    located = list(_locate(items, earlier))
    unfinished = {param for param, item in located if item.is_unfinished}
    pieces = [item.message(param) for param, item in located if item.type not in SILENT_TYPES]
    if isinstance(items, str):
        pieces.append(Message("user", read_parts(items, "input"), param="input"))
    # Another provider's reasoning holds nothing to read, and must not make an empty turn.
    readable = (piece for piece in pieces if piece.reasoning != "")
    messages: list[Message] = []
    for role, run in groupby(readable, lambda piece: piece.role):
        together = list(run)
        messages += [merge_turn(together, unfinished)] if role == "assistant" else together
    return messages


def list_tool_changes(
    items: str | Sequence[InputItem], earlier: Sequence[InputItem]
) -> Iterator[ToolChange]:
    for param, item in _locate(items, earlier):
        if isinstance(item, ToolsItem):
            yield ToolChange(list(flatten(item.tools, f"{param}.tools")))
        elif isinstance(item, ConfigurationItem) and item.tools:
            yield item.tools.change(f"{param}.tools")


def _locate(
    items: str | Sequence[InputItem], earlier: Sequence[InputItem]
) -> Iterator[tuple[str, InputItem]]:
    yield from ((f"previous_response_id[{i}]", item) for i, item in enumerate(earlier))
    if not isinstance(items, str):
        yield from ((f"input[{i}]", item) for i, item in enumerate(items))


def merge_turn(pieces: Sequence[Message], unfinished: Container[str]) -> Message:
    """Makes one message of an assistant's turn, whose reasoning, text and calls are separate items.

    `unfinished` has the `param` of each piece that the next goes on from, with no gap."""
    thoughts = [
        text
        for piece in pieces
        if piece.reasoning
        for text in (piece.reasoning, "" if piece.param in unfinished else "\n")
    ]
    return Message(
        "assistant",
        tuple(_list_parts(pieces, unfinished)),
        tuple(call for piece in pieces for call in piece.calls),
        reasoning="".join(thoughts[:-1]) or None,
        param=pieces[0].param,
    )


def _list_parts(pieces: Sequence[Message], unfinished: Container[str]) -> Iterator[str | MediaPart]:
    held: list[str] = []
    for piece in pieces:
        for position, part in enumerate(piece.parts, 1):
            if isinstance(part, str):
                held.append(part)
                if piece.param in unfinished and position == len(piece.parts):
                    continue
            if held:
                yield "".join(held)
                held.clear()
            if isinstance(part, MediaPart):
                yield part
    if held:
        yield "".join(held)
