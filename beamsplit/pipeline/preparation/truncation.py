"""Drops the oldest turns of a conversation that does not fit the context.

The server keeps no state, yet each prompt should start with the one before it, or the prefix cache
is lost. So cuts lie on a coarse grid that is measured from the start of the conversation. The cut
then stays in place as turns are added, and moves a whole step when the context is full again.
"""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TypeVar

from beamsplit.conversation import Conversation, Message
from beamsplit.pipeline.preparation.clearing import EDIT_MESSAGE_S
from beamsplit.pipeline.preparation.length import USUAL_CHARACTERS_A_TOKEN, size_of
from beamsplit.prompts.history import sort_results
from beamsplit.runtime.offload import offload

T = TypeVar("T")

# The grid's step is at most this share of the history that is kept, which bounds what is wasted.
STEP_SHARE = 1 / 3
SMALLEST_FIRST_STEP = 4096


class Cuts:
    """Where a history may start: a user's message, or the next round of a tool loop."""

    def __init__(self, messages: Sequence[Message], context: int) -> None:
        self._context = context
        self._messages = ordered = sort_results(messages)
        self._opening = next((at for at, m in enumerate(ordered) if m.role != "system"), 0)
        self._starts = [self._opening]
        roles = [(at, m.role) for at, m in enumerate(ordered) if m.role != "system"]
        for (_, before), (at, role) in pairwise(roles):
            if role == "user" or (before, role) == ("tool", "assistant"):
                self._starts.append(at)
        sizes = list(accumulate(map(size_of, ordered[self._opening :]), initial=0))
        self.offsets = [sizes[at - self._opening] for at in self._starts]
        """For each cut, the size of what it drops."""

    def list_kept(self, cut: int) -> tuple[Message, ...]:
        messages, start = self._messages, self._starts[cut]
        positions = set(self._find_late_instructions(start))
        if cut and messages[start].role == "assistant":
            # A tool loop makes no sense without the task that began it.
            tasks = [at for at in range(start) if messages[at].role == "user"]
            positions.update(tasks[-1:])
        rescued = (messages[at] for at in sorted(positions))
        return (*messages[: self._opening], *rescued, *messages[start:])

    def _find_late_instructions(self, start: int) -> Iterator[int]:
        """Finds the newest system messages among the dropped turns, up to about an eighth of the
        context.

        Without a bound, a client that adds a reminder to every turn would fill the context."""
        room = self._context // 2
        for at in reversed(range(self._opening, start)):
            if (message := self._messages[at]).role == "system" and size_of(message) <= room:
                room -= size_of(message)
                yield at


async def truncate(
    conversation: Conversation,
    context: int,
    try_whole: Callable[[Conversation], Awaitable[T | None]],
    try_cut: Callable[[Conversation], Awaitable[T | None]],
) -> T | Conversation:
    """Drops old turns until the prompt fits, and returns the result of that attempt.

    If none fits, the shortest conversation is used. An attempt returns None if its prompt does not
    fit. Only a few are made, and each is about as long as the context, however long the
    conversation is."""
    messages = conversation.messages
    cuts = await offload(EDIT_MESSAGE_S * len(messages), Cuts, messages, context)
    last, end = len(cuts.offsets) - 1, cuts.offsets[-1]
    tried: dict[int, T | None] = {}

    async def cut_at(offset: int) -> Conversation:
        kept = await offload(EDIT_MESSAGE_S * len(messages), cuts.list_kept, cut_after(offset))
        return replace(conversation, messages=kept)

    def cut_after(offset: int) -> int:
        return min(bisect_left(cuts.offsets, offset), last)

    async def attempt(offset: int) -> T | None:
        if (cut := cut_after(offset)) not in tried:
            tried[cut] = await (try_cut(await cut_at(offset)) if cut else try_whole(conversation))
        return tried[cut]

    if end <= USUAL_CHARACTERS_A_TOKEN * context and (whole := await attempt(0)):
        return whole
    # Find two neighbouring points of the grid, of which only the later one fits.
    step = max(SMALLEST_FIRST_STEP, 1 << context.bit_length())
    offset = max(0, end - 2 * step) // step * step
    while not (best := await attempt(offset)):
        if offset >= end:
            return await cut_at(end)
        offset += step
    while offset and (longer := await attempt(offset - step)):
        best, offset = longer, offset - step
    # Then halve the gap between them, until it is small beside what is kept.
    while offset and step > max(1, STEP_SHARE * (end - offset)):
        step //= 2
        if longer := await attempt(offset - step):
            best, offset = longer, offset - step
    return best
