"""A reply as the scheduler sees it, and the KV cache that several of them take together."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from beamsplit.generation import Blocks


@dataclass(eq=False, slots=True)
class ScheduledTurn:
    """It holds no prompt, because it may be remembered long after it has ended."""

    blocks: Blocks
    context: int
    """The tokens that the engine reads before it writes."""
    arrived: float
    """A time, or for a flex turn its number."""
    team: str = ""
    priority: float = 1
    is_running: bool = False
    on_change: Callable[[], None] | None = None
    """Called when the turn starts or is paused."""
    started: float = 0
    unread: int = 0
    """How much of the context is thought to need prefill. It is 0 from the first token on."""
    written: int = 0
    first_cached: int | None = None
    """How much of the context the engine had cached when it first read any."""

    # For the working set.
    previous: "ScheduledTurn | None" = None
    """Until it starts, the last turn of its conversation."""
    is_first: bool = True
    own: int = 0
    """The tokens that it shares with no other conversation."""
    ended: float | None = None
    gap_s: float | None = None
    """How long after its end the next turn came."""
    passed_before: tuple[int, int] = (0, 0)
    """The working set's two counts of passing tokens, when it ended."""

    # For the flex tier.
    can_pause: bool = False
    can_split: bool = False
    """Whether its context may be read a piece at a time."""
    read: int = 0
    """How much of its context those pieces have covered."""
    piece_end: int | None = None
    """Set while the engine only reads its context up to here."""

    @property
    def tokens(self) -> int:
        return self.context + self.written

    @property
    def tail(self) -> int:
        """The tokens after its last block."""
        return self.context + self.written - count_block_tokens(self.blocks)

    def set_running(self, is_running: bool) -> None:
        self.is_running = is_running
        if self.on_change:
            self.on_change()


class Footprint:
    """Counts the tokens in a set of prompts' blocks. A shared block counts once."""

    def __init__(self) -> None:
        self.tokens = 0
        self._holders = Counter[int]()

    def count_shared(self, blocks: Blocks, ignored: Blocks | None = None) -> int:
        """Counts the tokens of `blocks` that are here, other than as part of `ignored`."""
        for key in filter(self._holders.__contains__, reversed(blocks)):
            if not (ignored and key in ignored and self._holders[key] == 1):
                return blocks[key]
        return 0

    def add(self, blocks: Blocks) -> None:
        self.tokens += count_block_tokens(blocks) - self.count_shared(blocks)
        self._holders.update(blocks.keys())

    def remove(self, blocks: Blocks) -> None:
        for key in blocks:
            if (holders := self._holders.pop(key)) > 1:
                self._holders[key] = holders - 1
        self.tokens -= count_block_tokens(blocks) - self.count_shared(blocks)


def count_block_tokens(blocks: Blocks) -> int:
    return next(reversed(blocks.values()), 0)
