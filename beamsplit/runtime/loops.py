"""Runs background loops under supervision: a failure is logged, and the loop starts again."""

import asyncio
import contextvars
import logging
import math
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)

RESTART_S = 1.0
# A loop that keeps failing in the same way logs it this often.
REPEAT_LOG_S = 60.0

# The event loop holds only weak references to its tasks.
_tasks: set[asyncio.Task[None]] = set()


class Loop:
    """Awaits `run(*arguments)` in the background, again after each failure, until it returns.

    A loop that is needed only under load returns when it is idle. Whatever gives it more work
    then calls `start` again."""

    def __init__(self, run: Callable[..., Awaitable[object]], *arguments: object) -> None:
        self._run, self._arguments = run, arguments
        self._name: str = getattr(run, "__qualname__", "a background loop")
        self._task: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self) -> None:
        """Starts the loop, unless it is running."""
        if not self.is_running:
            # It outlives the request that starts it, so it takes none of that request's context.
            context = contextvars.Context()
            self._task = asyncio.create_task(self._supervise(), name=self._name, context=context)
            _tasks.add(self._task)
            self._task.add_done_callback(_tasks.discard)

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None

    async def _supervise(self) -> None:
        logged, logged_at = "", -math.inf
        while True:
            try:
                await self._run(*self._arguments)
                return
            except Exception as error:
                now = asyncio.get_running_loop().time()
                if repr(error) != logged or now > logged_at + REPEAT_LOG_S:
                    logged, logged_at = repr(error), now
                    logger.exception("%s failed, and starts again.", self._name)
            await asyncio.sleep(RESTART_S)


def start_loop(run: Callable[..., Awaitable[object]], *arguments: object) -> Loop:
    loop = Loop(run, *arguments)
    loop.start()
    return loop
