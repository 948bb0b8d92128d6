"""What a client asks for, whichever protocol it came by."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from beamsplit.capabilities import Task
from beamsplit.conversation import Conversation, OutputFormat
from beamsplit.generation import Ask, Generation, MediaPart, Repetition, Sink, Tier
from beamsplit.pipeline.preparation.clearing import Compaction, Edit
from beamsplit.settings import ImageHistory

RawPrompt = str | list[int]


@dataclass(frozen=True, slots=True)
class Request:
    """A request whose form has been checked, but which has not been checked against a model.

    None leaves a value to the model's default."""

    task: ClassVar[Task] = "generate"

    prompt: Conversation | tuple[RawPrompt, ...]
    model: str = "auto"
    stream: bool = False
    n: int = 1
    max_tokens: int | None = None
    max_tokens_param: str = "max_tokens"
    """The protocol's name for `max_tokens`, for errors."""
    token_ceiling: int | None = None
    """Stands in for `max_tokens`, but is lowered to the room in the context instead of refused."""
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    best_of: int = 1
    min_p: float = 0
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    logprob_token_ids: Sequence[int] = ()
    prompt_logprobs: int | None = None
    """How many alternatives to report beside each of the prompt's tokens."""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None
    return_token_ids: bool = False
    repetition: Repetition | None = None
    cache_salt: str = ""
    thinking_token_budget: int | None = None
    """The most tokens of reasoning. -1 sets no limit."""
    add_special_tokens: bool | None = None
    """None adds them to a raw prompt, and leaves a chat's to its template."""
    truncate_prompt_tokens: int | None = None
    """-1 keeps as many as leave room for the reply."""
    truncation_side: Literal["left", "right"] = "left"
    input_ids: Sequence[int] | None = None
    """The tokens to send in place of the conversation's own."""
    raw_output: OutputFormat | None = None
    """What the continuation of a raw prompt must match."""
    image_history: ImageHistory | bool | None = None
    allow_unread_pages: bool = False
    """Whether a model that takes no images may answer without a file's scanned pages."""
    stated: Collection[str] = ()
    """The fields that the client sent. Even 0 or an empty list then overrides a default."""
    truncation: Literal["auto", "disabled"] = "disabled"
    """With `auto`, the oldest turns are dropped if the prompt does not fit."""
    edits: Sequence[Edit] = ()
    compaction: Compaction | None = None
    last_model: str = ""
    """The model that answered the conversation's last turn, where that is known."""
    media_replaced: int = 0
    """How many of the history's images and clips the gateway has replaced with notes."""
    wrap_ask: Callable[[Ask, Generation, Sink], Awaitable[None]] | None = None
    """Stands between the model and the reply's reader, as a background reply's journal does."""
    tier: Tier = "default"
    """As the client asked. A team's tier, or a batch, may yet make it flex."""

    @property
    def edits_history(self) -> bool:
        return bool(
            self.truncation == "auto" or self.edits or self.compaction or self.media_replaced
        )

    @property
    def media_parts(self) -> Sequence[MediaPart]:
        return self.prompt.media_parts if isinstance(self.prompt, Conversation) else ()

    @property
    def choices(self) -> int:
        """How many replies it asks for, over all its prompts."""
        return self.n * (1 if isinstance(self.prompt, Conversation) else len(self.prompt))


UNSET = Request(prompt=())
