"""What a client asks for, whichever protocol it came by."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Literal

from beamsplit.conversation import Conversation, OutputFormat
from beamsplit.errors import ApiError
from beamsplit.generation import Repetition
from beamsplit.settings import ImageHistory
from beamsplit.teams.claims import Standing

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
    streamed: bool = False
    status: int | None = None
    """The outcome, as an HTTP status. A stream that fails midway has its error's."""
    spellings: dict[str, str] = field(default_factory=dict)
    """The pipeline names fields as chat does. This maps those names to the protocol's own."""
    owner: str = "anyone"
    """Who may read what this request stores. `ResponseStore` describes it."""
    walk_s: float = 0
    """About how long Python takes to go through the body's values, for `offload`."""
    held: ExitStack = field(default_factory=ExitStack)
    """What the request gives back when it ends, such as its place in a model's queue."""
    route: str = ""
    """The method and the path."""
    team: str = ""
    """Empty for an operator's key, and on a server with no keys."""
    replicas: list[str] = field(default_factory=list)
    """The model replicas that took it: more than one after a failover, or for several choices."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    """So far."""
    queue_s: float | None = None
    fair_wait_s: float = 0
    """Its wait in the fair queue, which comes before Serve's."""
    first_token_s: float | None = None
    error: ApiError | None = None
    """What the client was told. Its message may quote the request, so it stays out of logs."""
    standing: Standing | None = None
    """How its team stood against its limits, if it has any."""
    session: str = ""
    """The client's own name for the conversation, which then decides a route's target."""
    last_model: str = ""
    """The model that answered the conversation's last turn, where that is known."""

    def protocol_param(self, param: str) -> str:
        return ".".join(self.spellings.get(step, step) for step in param.split("."))

    spelt = protocol_param  # The released name.
