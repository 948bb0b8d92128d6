"""Keeps something that is slow to read up to date, without holding requests up for long."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any


class Refresher:
    def __init__(self, read: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._read, self._began = read, -math.inf
        self._reading: asyncio.Task[None] | None = None

    async def refresh(self, period_s: float, wait_s: float) -> None:
        """Callers share one read in each period, and wait for it until it is `wait_s` old."""
        now = time.monotonic()
        if not self._reading or (self._reading.done() and now > self._began + period_s):
            self._reading, self._began = asyncio.create_task(self._read()), now
        if not self._reading.done() and (left_s := self._began + wait_s - now) > 0:
            await asyncio.wait([self._reading], timeout=left_s)
