"""An engine that costs nearly nothing, so that what is measured is the graph round it."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.text import Detokenizer
from beamsplit.generation import Delta, Generation

ENGINE = "benchmarks.clock:ClockEngine"
TICK_S = 0.01
WORDS = " the quick brown fox jumps over a lazy dog"
CALL_OPENS = '<tool_call>[{"name": "note", "arguments": {"text": "'
CALL_CLOSES = '"}}]</tool_call>'


class ClockEngine:
    """Token n of a reply is due n ticks after it starts. Like a GPU, it waits for nobody."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._detokenizer = Detokenizer(checkpoint.tokenizer)
        self._words, self._opens, self._closes = (
            checkpoint.tokenizer.encode(text, add_special_tokens=False)
            for text in (WORDS, CALL_OPENS, CALL_CLOSES)
        )

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta]:
        text, start = self._detokenizer.start(generation), time.monotonic()
        script, sent = self._script(generation), 0
        while sent < len(script):
            await asyncio.sleep(start + (sent + 1) * TICK_S - time.monotonic())
            # As from vLLM, a reader that is late gets every token that is due.
            due = max(sent + 1, int((time.monotonic() - start) / TICK_S))
            yield text.feed(script[sent:due])
            sent = due

    async def check_health(self) -> None:
        """It cannot fail."""

    def _script(self, generation: Generation) -> list[int]:
        """`max_tokens` tokens of words, inside a call if the request has tools."""
        opens, closes = (self._opens, self._closes) if generation.grammar else ([], [])
        room = generation.sampling.max_tokens - len(opens) - len(closes)
        return [*opens, *itertools.islice(itertools.cycle(self._words), room), *closes]
