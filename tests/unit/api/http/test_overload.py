"""An ingress that is behind sheds new requests, and serves the rest."""

import asyncio
from types import SimpleNamespace

import pytest

from beamsplit.api.http import overload
from beamsplit.errors import Overloaded

POST, GET = {"method": "POST"}, {"method": "GET"}


async def test_one_group_enters_while_turns_are_long_and_those_who_wait_are_refused(monkeypatch):
    clock, served = SimpleNamespace(now=0.0, step=2 * overload.LONG_ITERATION_S), []
    monkeypatch.setattr(overload, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def app(scope, *_):
        served.append(scope)

    async def streams():
        while True:
            clock.now += clock.step
            await asyncio.sleep(0)

    door = overload.OverloadMiddleware(app, wait_s=0.02)
    writing = asyncio.create_task(streams())
    group = [POST] * overload.REQUESTS_PER_ITERATION
    for scope in group:
        await door(scope, None, None)
    with pytest.raises(Overloaded, match=r"0\.02 s .*\(ingress\.admission_wait_s\)"):
        await door(POST, None, None)
    # The next is refused before it first waits, and a health check does not wait at all.
    with pytest.raises(Overloaded):
        door(POST, None, None).send(None)
    await door(GET, None, None)
    assert served == [*group, GET]

    clock.step = 0
    for _ in range(3):
        await asyncio.sleep(0)
    await door(POST, None, None)
    assert served == [*group, GET, POST]
    writing.cancel()
