"""A reply as the model sees it: its tokens, and how many of them are in its KV cache."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Prefill is chunked, so that a long prompt does not stall the other replies.
PREFILL_TOKENS = 512


@dataclass
class MediaSpan:
    """Tokens that stand for media. The model reads them in one pass, with their pixels."""

    end: int
    digests: tuple[str, ...]
    inputs: dict[str, Any]


@dataclass(eq=False)
class Sequence:
    ids: list[int]
    """The prompt with its media expanded, then the reply so far."""
    spans: dict[int, MediaSpan] = field(default_factory=dict)
    """The media that the model has yet to read, by the index of their first token."""
    positions: list[int] = field(init=False)
    """Each token's position. Under M-RoPE, an image takes fewer positions than tokens."""
    cache: Any = None
    computed: int = 0
    """How many of `ids` are in `cache`."""
    is_scoring: bool = False
    """Whether the logits after every token are wanted, so that none may come from a cache."""

    def __post_init__(self) -> None:
        self.positions = list(range(len(self.ids)))

    @property
    def remaining(self) -> int:
        return len(self.ids) - self.computed

    @property
    def next_span(self) -> MediaSpan | None:
        """The media that starts at the next token, if any does."""
        return self.spans.get(self.computed)

    def take_chunk(self, limit: int) -> "Chunk":
        """Returns the next media span whole, or else up to `limit` tokens of text."""
        if span := self.next_span:
            return Chunk(self, self.computed, span.end)
        return Chunk(self, self.computed, min(self.computed + limit, len(self.ids), *self.spans))

    def advance(self, end: int) -> None:
        """Records that the cache holds `end` tokens, and releases the pixels among them."""
        self.computed = end
        self.spans = {start: span for start, span in self.spans.items() if start >= end}

    def append(self, token_id: int) -> None:
        self.positions.append(self.positions[-1] + 1)
        self.ids.append(token_id)


class Chunk(NamedTuple):
    """The tokens of one sequence that a forward pass reads."""

    sequence: Sequence
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def logit_rows(self) -> int:
        """How many of its last tokens' logits are wanted."""
        return self.size if self.sequence.is_scoring else 1

    @property
    def ids(self) -> list[int]:
        return self.sequence.ids[self.start : self.end]

    @property
    def positions(self) -> list[int]:
        return self.sequence.positions[self.start : self.end]
