"""Puts notes in place of a history's media, if the model takes none or they cannot be read.

A tool's screenshot, or a link that has since expired, would otherwise get a 400 on every later
turn. What a user is now asking about is still refused.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from beamsplit.conversation import Conversation, Message, find_first_unanswered
from beamsplit.errors import InvalidRequest, Unsuitable
from beamsplit.generation import MediaPart
from beamsplit.pipeline.backend import Backend
from beamsplit.pipeline.preparation.media import MediaTier
from beamsplit.runtime.streams import run_together

NAMES = {"image": "An image", "video": "A video", "document": "A file"}
# After one part has failed, this many of the newest are tried together.
MOST_TRIED = 64
# A round deals with one kind of part, and then the prompt is prepared again.
MOST_ROUNDS = len(NAMES)


async def replace_unseen(
    conversation: Conversation, pick: Callable[[list[MediaPart]], Awaitable[object]]
) -> tuple[Conversation, int]:
    """Replaces media that no model can take with notes.

    Returns the conversation and how many parts were replaced. `pick` raises if no model takes the
    parts that it is given."""
    old, notes = _list_replaceable(conversation), dict[str, str]()
    for kind in ("image", "video"):
        if parts := [part for part in old if part.kind == kind]:
            try:
                await pick(parts[:1])
            except Unsuitable:
                note = f"[{NAMES[kind]} was here, but you cannot see it.]"
                notes |= {part.param: note for part in parts}
    return _insert_notes(conversation, notes), len(notes)


async def replace_broken(
    conversation: Conversation, fault: InvalidRequest, tier: MediaTier, backend: Backend
) -> tuple[Conversation, int]:
    """Replaces the old part that `fault` names, and others that fail. Any other fault is raised."""
    old = _list_replaceable(conversation)
    failed = next((part for part in old if part.param == fault.param), None)
    if failed is None or isinstance(fault, Unsuitable):
        raise fault
    notes = {}

    async def try_part(part: MediaPart) -> None:
        try:
            await (backend.read(part) if part.kind == "document" else tier.each([part], 0))
        except InvalidRequest as error:
            cause = error.message.removeprefix(f"{part.param}: ")
            notes[part.param] = f"[{NAMES[part.kind]} was here, but it cannot be read: {cause}]"

    others = [part for part in old if part.kind == failed.kind and part is not failed]
    await run_together(map(try_part, [failed, *others[-MOST_TRIED:]]))
    if failed.param not in notes:  # It is only one too many.
        raise fault
    return _insert_notes(conversation, notes), len(notes)


def _list_replaceable(conversation: Conversation) -> list[MediaPart]:
    """Lists the media of tools' results, and of the messages that have been answered."""
    new = find_first_unanswered([message.role for message in conversation.messages])
    old = (m for at, m in enumerate(conversation.messages) if at < new or m.role == "tool")
    return [part for message in old for part in message.parts if isinstance(part, MediaPart)]


def _insert_notes(conversation: Conversation, notes: Mapping[str, str]) -> Conversation:
    """Replaces parts with `notes`, which are keyed by the parts' locations in the request."""

    def edit(message: Message) -> Message:
        parts = (p if isinstance(p, str) else notes.get(p.param, p) for p in message.parts)
        return replace(message, parts=tuple(parts))

    if not notes:
        return conversation
    return replace(conversation, messages=tuple(map(edit, conversation.messages)))
