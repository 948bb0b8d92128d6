"""The shortcuts that every request takes change the order of work, and never its result."""

import asyncio
from dataclasses import fields

import httpx2
import pytest

from beamsplit.api.anthropic.handlers import ANTHROPIC
from beamsplit.api.http.body import ShortcutMiddleware
from beamsplit.api.http.overload import REQUESTS_PER_ITERATION, OverloadMiddleware
from beamsplit.api.openai.protocol import OPENAI
from beamsplit.generation import Delta, Logprob
from deployments.transport.channel import decode_frame, encode_frame
from tests.inprocess import serving
from tests.scripted import scripted_model

POST = {"type": "http", "method": "POST"}


async def test_a_stream_is_written_between_the_groups_of_a_burst():
    steps, end = [], asyncio.Event()

    async def app(scope, *_):
        steps.append(scope["number"])
        await end.wait()

    admission = OverloadMiddleware(app, wait_s=30)
    burst = [asyncio.create_task(admission(POST | {"number": n}, None, None)) for n in range(50)]
    while 49 not in steps:
        steps.append("written")
        await asyncio.sleep(0)
    end.set()
    await asyncio.gather(*burst)
    assert [step for step in steps if step != "written"] == list(range(50))
    after_a_write = [n for n in range(50) if steps[steps.index(n) - 1] == "written"]
    assert after_a_write == list(range(0, 50, REQUESTS_PER_ITERATION))


async def test_neither_a_hang_up_in_the_queue_nor_a_health_check_holds_anyone_up(monkeypatch):
    monkeypatch.setattr("beamsplit.api.http.overload.REQUESTS_PER_ITERATION", 1)
    served = []

    async def app(scope, *_):
        served.append(scope["number"])

    admission = OverloadMiddleware(app, wait_s=30)
    scopes = [*(POST | {"number": n} for n in range(4)), {"method": "GET", "number": "health"}]
    tasks = [asyncio.create_task(admission(scope, None, None)) for scope in scopes]
    await asyncio.sleep(0)
    tasks[1].cancel()
    await asyncio.wait(tasks, timeout=30)
    assert served == [0, "health", 2, 3]


def test_a_delta_crosses_the_hop_with_every_field():
    logprobs = (Logprob(1, -0.5, ((1, -0.5),)),)
    delta = Delta("Hi", (1, 2), logprobs, "stop", 3, "END", logprobs, True)
    assert all(getattr(delta, field.name) != field.default for field in fields(Delta))
    assert decode_frame(encode_frame([(1, delta)])) == [(1, delta)]


def test_the_endpoints_that_run_a_model_take_the_shortcut():
    shortcut = ShortcutMiddleware(None, [*OPENAI.routers, *ANTHROPIC.routers])
    names = ("chat/completions", "completions", "responses", "messages", "embeddings", "rerank")
    assert {f"/v1/{name}" for name in names} <= shortcut._routes.keys()
    # It returns a model, which only FastAPI knows how to write.
    assert "/v1/messages/count_tokens" not in shortcut._routes


@pytest.fixture(scope="module")
def scripted():
    with serving({"models": [scripted_model()]}) as server:
        yield server


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses", "/tokenize"])
@pytest.mark.parametrize("body", [b"", b"{", b"null", b"[]", b'{"messages": 1, "input": 1}'])
def test_the_shortcut_refuses_a_body_as_fastapis_way_does(scripted, path, body):
    short, long = (
        httpx2.post(scripted.url + path, content=body, headers={"content-type": kind})
        for kind in ("application/json", "application/JSON")
    )
    assert short.status_code == long.status_code == 400
    assert short.json() == long.json()
