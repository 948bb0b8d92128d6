"""When a replica that is stopping gives up its requests, by a clock that the test moves."""

import asyncio
import math
from types import SimpleNamespace

import pytest

from deployments.replica import notice


def never_answers(now):
    raise TimeoutError


@pytest.mark.parametrize(
    ("drain_s", "read_deadline", "moment"),
    [
        (60, lambda now: math.inf, 55),
        (4, lambda now: math.inf, 2),
        (600, lambda now: 10, 5),
        (600, lambda now: 2, 0),
        (600, lambda now: 30 if now >= 20 else math.inf, 25),
        (60, never_answers, 55),
    ],
)
async def test_it_keeps_its_requests_until_just_before_its_drain_or_its_node_ends(
    monkeypatch, drain_s, read_deadline, moment
):
    clock = SimpleNamespace(now=0, time=lambda: clock.now)

    async def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(notice, "time", clock)
    monkeypatch.setattr(notice, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    monkeypatch.setattr(notice, "read_node_deadline", lambda: read_deadline(clock.now))
    await notice.wait_for_last_moment(drain_s)
    assert clock.now == moment
