"""Supervised loops, in virtual time."""

import asyncio
import contextvars

from beamsplit.runtime.loops import REPEAT_LOG_S, Loop, start_loop
from benchmarks.simulator import run_in_virtual_time


def test_a_loop_that_fails_is_logged_and_starts_again_until_it_returns(caplog):
    errors = [KeyError("first"), ValueError("second")]

    async def follow():
        if errors:
            raise errors.pop(0)

    async def story():
        loop = start_loop(follow)
        await asyncio.sleep(10)
        assert not errors and not loop.is_running

    run_in_virtual_time(story())
    assert [record.exc_info[0] for record in caplog.records] == [KeyError, ValueError]
    assert "follow failed" in caplog.text


def test_a_failure_that_repeats_is_logged_once_a_minute(caplog):
    async def fail():
        raise ConnectionError("The head node is down.")

    async def story():
        loop = start_loop(fail)
        await asyncio.sleep(2.5 * REPEAT_LOG_S)
        loop.stop()

    run_in_virtual_time(story())
    assert len(caplog.records) == 3


def test_a_loop_runs_once_at_a_time_and_outside_its_starters_context():
    request, seen = contextvars.ContextVar("request", default=None), []

    async def work():
        seen.append(request.get())
        await asyncio.sleep(5)

    async def story():
        request.set("a request")
        loop = Loop(work)
        for pause_s in (1, 10, 1):
            loop.start()
            await asyncio.sleep(pause_s)
        loop.stop()
        assert not loop.is_running

    run_in_virtual_time(story())
    assert seen == [None, None]
