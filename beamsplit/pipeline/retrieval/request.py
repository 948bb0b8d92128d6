"""What a client asks of an embedding model or a cross-encoder, whichever protocol it came by."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from beamsplit.generation import MediaPart


class Passage(NamedTuple):
    content: str | tuple[int, ...]
    param: str
    """Where the request holds it, for errors."""


@dataclass(frozen=True, slots=True)
class Truncation:
    allowed: bool = False
    max_tokens: int | None = None
    """None is the model's own limit."""
    side: Literal["left", "right"] = "right"
    """The end that is cut off."""


@dataclass(frozen=True, slots=True)
class EmbedRequest:
    model: str
    inputs: Sequence[Passage | MediaPart]
    truncation: Truncation
    dimensions: int | None = None
    normalize: bool | None = None
    """None leaves it to the checkpoint."""
    prompt_name: str | None = None
    role: Literal["query", "document"] | None = None
    """Picks the checkpoint's prompt for that role, if it has one."""
    add_special_tokens: bool | None = None
    """None adds them to text, and expects them in token ids."""


@dataclass(frozen=True, slots=True)
class RerankRequest:
    model: str
    query: str
    documents: Sequence[str]
    truncation: Truncation
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    raw_scores: bool = False
    """Whether to give logits, even where the checkpoint takes their sigmoid."""
