"""Merges a stream's deltas into fewer messages to the ingress when the replica is busy."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from beamsplit.generation import Delta, merge_deltas

# A message across the Serve hop costs far more than a token does, so a replica's streams share
# this many a second. One stream gets every token alone; sixty-four get one message in 80 ms.
MESSAGES_PER_S = 800
LONGEST_GAP_S = 0.18
# Nobody reads a whole reply until it ends. This only shows the ingress that the replica lives.
WHOLE_REPLY_GAP_S = 10.0
# Tokens with no text, such as half a character, wait for some, but only this many.
LONGEST_SILENCE = 8


class Coalescer:
    def __init__(
        self, clock: Callable[[], float] = time.monotonic, per_s: float = MESSAGES_PER_S
    ) -> None:
        self._clock = clock
        self._per_s = per_s
        self.active = 0

    async def pace(self, deltas: AsyncGenerator[Delta], *, stream: bool) -> AsyncGenerator[Delta]:
        """A stream's first text and any reply's end go at once."""
        held: list[Delta] = []
        due = self._clock() + (0 if stream else WHOLE_REPLY_GAP_S)
        self.active += 1
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    held.append(delta)
                    now = self._clock()
                    if delta.finish_reason or (
                        now >= due and (delta.text or len(held) > LONGEST_SILENCE)
                    ):
                        yield merge_deltas(held)
                        held.clear()
                        due = now + (self._gap_s() if stream else WHOLE_REPLY_GAP_S)
        finally:
            self.active -= 1

    def _gap_s(self) -> float:
        return min((self.active - 1) / self._per_s, LONGEST_GAP_S)
