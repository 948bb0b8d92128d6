"""What travels between an ingress and the ledger."""

from typing import Literal, NamedTuple

from beamsplit.generation import Tier

Limit = Literal["max_concurrent", "tokens_per_minute"]


class Terms(NamedTuple):
    """A team's limits and priority. The defaults are an operator's."""

    team: str = ""
    priority: float = 1
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None
    tier: Tier = "default"
    """The request's. Each tier has a `max_concurrent` of its own."""
    spared_tokens: int = 0
    """A flex request waits while the team has fewer tokens left than this."""


class Totals(NamedTuple):
    """A reservation's figures so far. They are totals, so sending them twice changes nothing."""

    terms: Terms
    model: str
    check: Limit | None = None
    """The limit that it waits to be checked against."""
    prompt: int = 0
    used: int = 0
    reserved: int = 0
    """The tokens that it is still expected to use."""
    written: int = 0
    asked: int = 0
    """It asks for one of the model's slots for each choice, or for each batch of inputs."""
    granted: int = 0
    freed: int = 0
    is_over: bool = False


class RateLimitStatus(NamedTuple):
    """What a team had left when one of its requests was checked."""

    terms: Terms
    requests_left: int
    tokens_left: int
    reset_s: float
    """Until it has all its tokens again."""
    retry_s: float | None
    """None if the request may go on."""


class LedgerReport(NamedTuple):
    ingress: str
    totals: dict[int, Totals]
    """By each reservation's number."""
    is_whole: bool
    """Whether these are all the ingress's reservations, rather than those that changed."""
    slots: dict[str, int | None]
    """How many replies each of their models makes at once, where that is known."""


class LedgerAnswer(NamedTuple):
    statuses: dict[int, RateLimitStatus]
    grants: dict[int, int]
    """How many slots each of these reservations has been granted in all."""
