"""What a client asks for, whichever protocol it came by."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from beamsplit.conversation import Conversation
from beamsplit.settings import ImageHistory

RawPrompt = str | list[int]


@dataclass(frozen=True, slots=True)
class Request:
    """Checked for form, but not yet against a model. None leaves a value to the model's default."""

    prompt: Conversation | tuple[RawPrompt, ...]
    model: str = "auto"
    stream: bool = False
    n: int = 1
    max_tokens: int | None = None
    max_tokens_param: str = "max_tokens"
    """The protocol's name for `max_tokens`, for errors."""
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
    image_history: ImageHistory | bool | None = None

    def token_limit(self) -> tuple[str, int | None]:
        return self.max_tokens_param, self.max_tokens

    def alternatives(self) -> int | None:
        """How many alternatives to report beside each token, or None for no logprobs."""
        return self.top_logprobs


@dataclass
class Exchange:
    """What is learnt about a request while it is served, for its errors and metrics."""

    request_id: str
    arrived: float = field(default_factory=time.monotonic)
    model: str = ""
    owner: str = "anyone"
    """Who may read what this request stores. With API keys it is `key:` and the key's digest."""
    streamed: bool = False
    status: int | None = None
    """Set where the HTTP status is not the outcome, as when a stream fails midway."""
    spellings: dict[str, str] = field(default_factory=dict)
    """The pipeline names fields as chat does. This maps those names to the protocol's own."""

    def protocol_param(self, param: str) -> str:
        return ".".join(self.spellings.get(step, step) for step in param.split("."))

    spelt = protocol_param  # The released name.
