"""A request from its arrival to its end. It needs no connection."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from beamsplit.admission.usage import HUNG_UP, Caller, UsageRecord
from beamsplit.errors import ApiError
from beamsplit.telemetry.observer import Observer


@dataclass(frozen=True, slots=True)
class Lifetime:
    caller: Caller
    usage: UsageRecord
    held: ExitStack
    """What the request gives back when it ends, such as its reservation."""


@contextmanager
def open_lifetime(usage: UsageRecord, observer: Observer) -> Iterator[Lifetime]:
    """Opens the lifetime of one request.

    On exit it settles the outcome, releases what the request holds, and reports the usage."""
    with observer.observe(usage), ExitStack() as held:
        try:
            yield Lifetime(usage.caller, usage, held)
            usage.end(200)
        except ApiError as error:
            usage.end(error.status, error)
            raise
        except Exception:
            usage.end(ApiError.status)
            raise
        finally:
            usage.end(HUNG_UP)
