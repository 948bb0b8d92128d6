"""Who made a request, and the one record of what it used."""

import math
import time
from dataclasses import dataclass, field

from beamsplit.admission.messages import RateLimitStatus
from beamsplit.errors import ApiError
from beamsplit.generation import Tier

ANYONE = "anyone"
HUNG_UP = 499


@dataclass(frozen=True, slots=True)
class Caller:
    request_id: str = ""
    team: str = ""
    """Empty for an operator's key, and on a server with no keys."""
    owner: str = ANYONE
    """Who may read what this request stores. `ResponseStore` describes it."""
    session: str = ""
    """The client's own name for the conversation, which then decides a route's target."""
    is_batch: bool = False
    """A batch's line runs in the flex tier, and waits however long the queue is."""


@dataclass(slots=True)
class Stay:
    """A period in which a replica worked on one of a request's replies."""

    replica: str
    model: str
    start: float
    stop: float = math.inf


@dataclass(slots=True, eq=False)
class UsageRecord:
    """The team's limits, the log, the metrics and the console all read this one record."""

    caller: Caller
    endpoint: str = ""
    """What was called, such as `POST /v1/responses`."""
    is_counted: bool = True
    """False for a request that runs no model, such as one that counts tokens."""
    arrived: float = field(default_factory=time.monotonic)
    model: str = ""
    tier: Tier = "default"
    replicas: list[str] = field(default_factory=list)
    """The model replicas that took it: more than one after a failover, or for several choices."""
    stays: list[Stay] = field(default_factory=list)
    """Those that have not yet been counted into GPU-seconds."""
    prompt_length: int = 0
    cached_tokens: int = 0
    """Of the prompt. It is set as the request ends."""
    completion_tokens: int = 0
    """So far."""
    is_taken: bool = False
    """Whether a replica has started on it."""
    held: int = 0
    """How many of its replies a replica holds or has paused now."""
    fair_wait_s: float = 0
    queue_s: float | None = None
    """The wait in the fair queue and then in Serve's."""
    first_token_s: float | None = None
    rate_limits: RateLimitStatus | None = None
    status: int | None = None
    """How it ended, as an HTTP status. A stream that fails midway has its error's."""
    error: ApiError | None = None
    """What the client was told. Its message may quote the request, so it stays out of logs."""

    @property
    def prompt_tokens(self) -> int:
        """The prompt tokens that are charged. This is the one charging rule.

        A prompt is charged once the model has answered any of it, or if the client hangs up while
        a replica is at work on it. It is free if the request is refused, or the model fails first.
        """
        is_abandoned = self.status == HUNG_UP and self.is_taken
        is_charged = self.completion_tokens or self.status == 200 or is_abandoned
        return self.prompt_length if is_charged else 0

    def record_replica(self, replica: str, queue_s: float | None = None) -> None:
        self.is_taken = True
        if replica not in self.replicas:
            self.replicas.append(replica)
        if self.queue_s is None and queue_s is not None:
            self.queue_s = queue_s + self.fair_wait_s

    def forget_attempt(self) -> None:
        """Makes a model's work free, because the request is going on to another model."""
        self.prompt_length = self.completion_tokens = 0
        self.is_taken, self.queue_s = False, None

    def end(self, status: int, error: ApiError | None = None) -> None:
        """Records the outcome. The first call decides it."""
        if self.status is None:
            self.status, self.error = status, error
