"""Runs the requests that have just lost a replica one at a time, to learn which one crashed it.

The replica records whose trial it is before the engine sees that request, because a crash leaves
no time for last words. `poison.quarantine` reads the record if the replica is lost.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from beamsplit.errors import ReplicaLost
from beamsplit.generation import Retry
from beamsplit.runtime.loops import start_loop

POLL_S = 0.02
RECORD_S = 2


class Trial:
    def __init__(self, retry: Retry) -> None:
        self.retry = retry
        self.tokens = 0
        """How many the engine has written for the suspect."""
        self.has_ended = False
        self.may_start = asyncio.Event()


class Trials:
    def __init__(
        self, record: Callable[[str], Awaitable[object]], probe: Callable[[], Awaitable[object]]
    ) -> None:
        """`record` publishes the key of the suspect on trial, or "" for none."""
        self._record, self._probe = record, probe
        self._line: list[Trial] = []
        self._longest_line = 0

    @asynccontextmanager
    async def wait_for_trial(self, retry: Retry) -> AsyncIterator[Trial]:
        """Run the suspect inside this. The next starts when this one has passed, not ended."""
        self._line.append(trial := Trial(retry))
        if not self._longest_line:
            start_loop(self._hold_trials)
        self._longest_line = max(self._longest_line, len(self._line))
        is_fatal = False
        try:
            await trial.may_start.wait()
            yield trial
        except ReplicaLost:
            # The replica is about to exit, and the record must still name the suspect then.
            is_fatal = True
            raise
        finally:
            trial.has_ended = not is_fatal

    async def _hold_trials(self) -> None:
        # An engine that fails on any request must not have that blamed on a suspect.
        await self._probe()
        can_record = True
        while self._line:
            if not (trial := self._line[0]).has_ended:
                # With the head node away there can be no verdict, so nobody waits for one.
                can_record = can_record and await self._try_to_record(trial.retry.suspect)
                trial.may_start.set()
                if can_record:
                    await self._wait_until_passed(trial)
                    can_record = await self._try_to_record("")
            self._line.pop(0)
        self._longest_line = 0

    async def _wait_until_passed(self, trial: Trial) -> None:
        """Waits for the suspect's tokens, or for its share of `trial_s` between two of them.

        Silence never passes a trial, since the suspect may have hung the engine."""
        retry, writing_s = trial.retry, 0.0
        while not trial.has_ended and (tokens := trial.tokens) < retry.trial_tokens:
            await asyncio.sleep(POLL_S)
            writing_s += POLL_S if tokens else 0
            if trial.tokens > tokens and writing_s >= retry.trial_s / self._longest_line:
                return

    async def _try_to_record(self, suspect: str) -> bool:
        with suppress(Exception):
            await asyncio.wait_for(self._record(suspect), RECORD_S)
            return True
        return False
