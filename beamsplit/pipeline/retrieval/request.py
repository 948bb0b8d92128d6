"""What a client asks of an embedding model or a cross-encoder, whichever protocol it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from beamsplit.capabilities import Task
from beamsplit.generation import MediaPart

ROLES = {
    **dict.fromkeys(("query", "search_query"), "query"),
    **dict.fromkeys(("document", "search_document", "passage"), "document"),
}


class Passage(NamedTuple):
    content: str | tuple[int, ...]
    param: str
    """Where the request holds it, for errors."""


@dataclass(frozen=True, slots=True)
class Truncation:
    allowed: bool | None = None
    """None leaves it to the model's config and, if that is silent too, to `by_default`."""
    max_tokens: int | None = None
    """None is the model's own limit."""
    side: Literal["left", "right"] | None = None
    """The end that is cut off. None is the tokenizer's."""
    by_default: bool = False


@dataclass(frozen=True, slots=True)
class EmbedRequest:
    task: ClassVar[Task] = "embed"

    model: str
    inputs: Sequence[Passage | MediaPart]
    truncation: Truncation
    dimensions: int | None = None
    normalize: bool | None = None
    """None leaves it to the checkpoint."""
    prompt_name: str | None = None
    input_type: str | None = None
    """Picks the checkpoint's prompt for that use, if it has one."""
    add_special_tokens: bool | None = None
    """None adds them to text, and expects them in token ids."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def media_parts(self) -> Sequence[MediaPart]:
        return [item for item in self.inputs if isinstance(item, MediaPart)]

    @property
    def role(self) -> str | None:
        return ROLES.get(self.input_type or "")


@dataclass(frozen=True, slots=True)
class RerankRequest:
    task: ClassVar[Task] = "rerank"
    media_parts: ClassVar[Sequence[MediaPart]] = ()

    model: str
    query: str
    documents: Sequence[str]
    truncation: Truncation
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    sigmoid: bool | None = None
    """Whether to give scores from 0 to 1, and not logits. None leaves it to the checkpoint."""
    prompt_name: str | None = None
    instruction: str = ""
    """A prompt of the client's own, for a model whose template can show one."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
