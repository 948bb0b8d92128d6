"""Makes one message of an assistant's turn, whose reasoning, text and calls are separate items."""

from collections.abc import Container, Iterator, Sequence

from beamsplit.conversation import Message
from beamsplit.generation import MediaPart


def whole_turn(pieces: Sequence[Message], unfinished: Container[str]) -> Message:
    """`unfinished` has the `param` of each piece that the next goes on from, with no gap."""
    thoughts = [
        text
        for piece in pieces
        if piece.reasoning
        for text in (piece.reasoning, "" if piece.param in unfinished else "\n")
    ]
    return Message(
        "assistant",
        tuple(_parts(pieces, unfinished)),
        tuple(call for piece in pieces for call in piece.calls),
        reasoning="".join(thoughts[:-1]) or None,
        param=pieces[0].param,
    )


def _parts(pieces: Sequence[Message], unfinished: Container[str]) -> Iterator[str | MediaPart]:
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
