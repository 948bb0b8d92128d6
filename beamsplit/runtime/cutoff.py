"""Ends work in progress with an error of our choosing, wherever that work is waiting."""

import asyncio
import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from beamsplit.errors import ApiError

POLL_S = 0.05

# The tasks that have been cancelled by a cutoff, and have not raised its error yet.
_cut: dict[asyncio.Task[Any] | None, ApiError] = {}


class Cutoff:
    """The open requests of a process that may have to stop before they end."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._refusal: ApiError | None = None

    def __len__(self) -> int:
        return len(self._tasks)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Counts the current task as an open request, and raises the error that ends it."""
        if self._refusal:
            raise copy.copy(self._refusal)
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        try:
            yield
        except asyncio.CancelledError:
            _raise_reason()
            raise
        finally:
            self._tasks.discard(task)
            _cut.pop(task, None)

    def refuse(self, error: ApiError) -> None:
        """Gives this error to new requests, and lets the open ones go on."""
        self._refusal = error

    def cut(self, error: ApiError) -> None:
        """Gives this error to new and open requests."""
        self.refuse(error)
        for task in self._tasks - _cut.keys():
            _cut[task] = copy.copy(error)
            task.cancel()

    async def wait_until_idle(self, timeout_s: float) -> None:
        """Returns when no request is open, or after `timeout_s`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._tasks:  # noqa: ASYNC110 - an event would cost every request something.
                    await asyncio.sleep(POLL_S)


@contextmanager
def raise_if_cut() -> Iterator[None]:
    """Raises a cutoff's error here, for code inside a guard that reports errors in its own way."""
    try:
        yield
    except asyncio.CancelledError:
        _raise_reason()
        raise


def _raise_reason() -> None:
    """Raises the error that the task was cancelled for, unless someone else cancelled it too."""
    task = asyncio.current_task()
    if task and (error := _cut.pop(task, None)) and not task.uncancel():
        raise error from None
