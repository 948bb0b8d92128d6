"""The shortcuts that every request takes change the order of work, and never its result."""

import asyncio
from dataclasses import fields

import pytest

from beamsplit.api.http.admission import REQUESTS_IN_A_TURN, AdmissionMiddleware
from beamsplit.api.http.body import parsed
from beamsplit.generation import Delta, Logprob
from deployments.transport.channel import decode_frame, encode_frame

POST = {"type": "http", "method": "POST"}


async def test_a_stream_is_written_between_the_groups_of_a_burst():
    steps, end = [], asyncio.Event()

    async def app(scope, *_):
        steps.append(scope["number"])
        await end.wait()

    admission = AdmissionMiddleware(app)
    burst = [asyncio.create_task(admission(POST | {"number": n}, None, None)) for n in range(50)]
    while 49 not in steps:
        steps.append("written")
        await asyncio.sleep(0)
    end.set()
    await asyncio.gather(*burst)
    assert [step for step in steps if step != "written"] == list(range(50))
    after_a_write = [n for n in range(50) if steps[steps.index(n) - 1] == "written"]
    assert after_a_write == list(range(0, 50, REQUESTS_IN_A_TURN))


async def test_neither_a_hang_up_in_the_queue_nor_a_health_check_holds_anyone_up(monkeypatch):
    monkeypatch.setattr("beamsplit.api.http.admission.REQUESTS_IN_A_TURN", 1)
    served = []

    async def app(scope, *_):
        served.append(scope["number"])

    admission = AdmissionMiddleware(app)
    scopes = [*(POST | {"number": n} for n in range(4)), {"method": "GET", "number": "health"}]
    tasks = [asyncio.create_task(admission(scope, None, None)) for scope in scopes]
    await asyncio.sleep(0)
    tasks[1].cancel()
    await asyncio.wait(tasks, timeout=30)
    assert served == [0, "health", 2, 3]


def outcome(body):
    try:
        return repr(parsed(body)[0])
    except ValueError as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "value",
    [
        rb'"L\u00fcbeck \ud83c\udf0a \/ \u0000"',
        '"Lübeck 🌊"'.encode(),
        b'[0, -0, -0.0, 0.1, 1E2, 5e-324, 1e-999, true, null, {"a": 1, "b": 2, "a": 3}]',
        *(b"%d" % (2**power + step) for power in (63, 64, 200) for step in (-1, 0)),
        b"[-9223372036854775809]",
        b'{"deep": [1e999]}',
        b"NaN",
        rb'"\ud800"',
        b'"\xff"',
        b'"\n"',
        b"[1,]",
        b"[" * 300 + b"]" * 300,
        b"[" * 2000 + b"]" * 2000,
        b"[" + b"1," * 5000 + b"1" * 40 + b"]",
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_long_body_is_read_or_refused_as_a_short_one_is(value):
    short, long = (b'[%b, "%b"]' % (value, b"A" * size) for size in (1, 300_000))
    assert outcome(long) == outcome(short)


def test_a_delta_crosses_the_hop_with_every_field():
    logprobs = (Logprob(1, -0.5, ((1, -0.5),)),)
    delta = Delta("Hi", (1, 2), logprobs, "stop", 3, "END", logprobs)
    assert all(getattr(delta, field.name) != field.default for field in fields(Delta))
    assert decode_frame(encode_frame([(1, delta)])) == [(1, delta)]
