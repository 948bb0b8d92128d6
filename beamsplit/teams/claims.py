"""What travels between an ingress and the ledger."""

from typing import Literal, NamedTuple

Limit = Literal["max_concurrent", "tokens_per_minute"]


class Terms(NamedTuple):
    """A team's limits and priority. The defaults are an operator's."""

    team: str = ""
    priority: float = 1
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None


class Claim(NamedTuple):
    """One request on one model. Its counts are totals, so that to repeat it changes nothing."""

    terms: Terms
    model: str
    check: Limit | None = None
    """The limit that it waits to be checked against."""
    prompt: int = 0
    used: int = 0
    reserved: int = 0
    """The tokens that it is expected to use yet."""
    written: int = 0
    asked: int = 0
    """It asks for one of the model's slots for each choice, or for each batch of inputs."""
    granted: int = 0
    freed: int = 0
    is_over: bool = False


class Standing(NamedTuple):
    """How a team stood when one of its requests was checked."""

    terms: Terms
    requests_left: int
    tokens_left: int
    reset_s: float
    """Until it has all its tokens again."""
    retry_s: float | None
    """None if the request may go on."""


class Report(NamedTuple):
    ingress: str
    claims: dict[int, Claim]
    is_whole: bool
    """Whether these are all the ingress's claims, rather than those that changed."""
    slots: dict[str, int | None]
    """How many replies each of their models makes at once, where that is known."""


class Answer(NamedTuple):
    standings: dict[int, Standing]
    grants: dict[int, int]
    """How many slots each of these claims has been granted in all."""
