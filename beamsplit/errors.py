"""Every fault that a client or an operator is told about, with its HTTP status."""

import logging
import traceback
from collections.abc import Iterator
from typing import ClassVar, Self


class ConfigError(ValueError):
    """The operator must change a setting or a checkpoint; trying again cannot help."""


class ApiError(Exception):
    """An error to report to the client. It can be pickled, to pass between deployments."""

    status: ClassVar[int] = 500
    type: ClassVar[str] = "server_error"
    retry_after_s: int | None = None
    general_code: ClassVar[str] = "server_error"
    """For an error with no code of its own in a stream, where no status says what it is."""
    origin = ""
    """For an operator: the exception behind a 500, and its place in the code, but not its text."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.message = message
        self.param = param
        self.code = code
        self.model = self.cause = ""

    def about(self, model: str, cause: str = "") -> Self:
        """Puts a model's name before a message such as "lost its replica.", and a cause after it.

        Both are kept as data, so that they can be changed for a caller who may not see them."""
        self.model, self.cause = model, cause
        subject = "The media tier" if model == "media" else f"Model {model!r}"
        self.message = f"{subject} {self.args[0]} {cause}".rstrip()
        return self

    def __str__(self) -> str:
        return self.message

    @property
    def any_code(self) -> str:
        return self.code or self.general_code


class InvalidRequest(ApiError):
    status = 400
    type = "invalid_request_error"
    general_code = "invalid_request"


class Unsuitable(InvalidRequest):
    """This model cannot take the request's content, though another might."""


class Unauthorized(InvalidRequest):
    status = 401


class Forbidden(InvalidRequest):
    status = 403


class NotFound(InvalidRequest):
    status = 404


class RequestTimeout(InvalidRequest):
    status = 408


class TooLarge(InvalidRequest):
    status = 413


class Overloaded(ApiError):
    status = 429
    type = "rate_limit_error"
    retry_after_s = 1
    general_code = "overloaded"


class RateLimited(Overloaded):
    """A team has reached one of its own limits, so no other model would take the request."""


class Unavailable(ApiError):
    status = 503
    retry_after_s = 5
    general_code = "unavailable"


class ReplicaLost(Unavailable):
    """The replica or its engine died, so another one may be able to carry on."""

    general_code = "replica_lost"
    replica = ""
    """The replica's id, once the error has reached the ingress."""
    was_taken = True
    """Whether the replica is known to have had the request."""
    is_blameless = False
    """Whether another request is known to have caused the loss."""


class HandedOver(ReplicaLost):
    """The replica is leaving as planned, so the request is not to blame and pays nothing for it."""


def context_overflow(limit: int, needs: str, param: str = "messages") -> InvalidRequest:
    """Makes the error for a prompt that does not fit the context.

    It opens with OpenAI's words, by which LiteLLM and others know it and read the limit."""
    return InvalidRequest(
        f"This model's maximum context length is {limit} tokens, the reply included. {needs}.",
        param,
        "context_length_exceeded",
    )


def to_api_error(error: Exception, request_id: str) -> ApiError:
    """Turns any exception into an error for the client.

    A traceback goes to the log, and the client gets the id to find it by."""
    if isinstance(error, ApiError):
        return error
    logging.getLogger(__name__).error("Request %r failed.", request_id, exc_info=error)
    fault = ApiError(f"The server failed on request {request_id!r}; its log has the cause.")
    places = [
        f" in {frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    fault.origin = f"{type(error).__name__}{''.join(places[-1:])}."
    return fault


def quote(value: object, limit: int = 80) -> str:
    """Returns a client's value, made short and inert enough to stand in a message."""
    text = ""
    for piece in _repr_pieces(value, limit):
        if len(text := text + piece) > limit:
            return f"{text[:limit]}…"
    return text


def _repr_pieces(value: object, limit: int) -> Iterator[str]:
    """Yields `repr` a piece at a time, since the whole of a large body's would take seconds.

    `reprlib` cannot replace this. It limits each list and dict but not the total, and it sorts all
    of a dict's keys, which is slow and changes the order that the client sent."""
    if type(value) is list:
        yield "["
        for position, item in enumerate(value):
            yield ", " if position else ""
            yield from _repr_pieces(item, limit)
        yield "]"
    elif type(value) is dict:
        yield "{"
        for position, (key, item) in enumerate(value.items()):
            yield ", " if position else ""
            yield from _repr_pieces(key, limit)
            yield ": "
            yield from _repr_pieces(item, limit)
        yield "}"
    else:
        yield repr(value[: limit + 1] if isinstance(value, str | bytes) else value)
