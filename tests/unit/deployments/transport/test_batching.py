"""Small embedding requests that share a Serve call."""

import asyncio
import contextvars
import random

import numpy as np
import pytest
from opentelemetry.sdk.trace import TracerProvider

from beamsplit.errors import InvalidRequest, Overloaded, ReplicaLost
from beamsplit.generation import Media, PoolingInput
from deployments.transport import batching
from deployments.transport.batching import Batcher, PoolResult

WRONG = 666
caller = contextvars.ContextVar("caller", default=None)


class Model:
    """Its vector for an input is that input's first token. A call lasts until `answer`."""

    def __init__(self, replicas=1):
        self.calls, self.callers, self.gates, self.held = [], [], [], 0
        self.batcher = Batcher(self._call, lambda: replicas, self._count_held)

    def _count_held(self, change):
        self.held += change

    async def _call(self, inputs, request_id):
        self.calls.append(numbers := [item.token_ids[0] for item in inputs])
        self.callers.append(caller.get())
        self.gates.append(gate := asyncio.get_running_loop().create_future())
        await gate
        if WRONG in numbers:
            raise InvalidRequest(f"Request {request_id} is wrong.")
        return PoolResult(np.array(numbers, np.float32)[:, None], "replica")

    async def ask(self, *numbers, tokens=1, image=None):
        inputs = [PoolingInput((number,) * tokens, image=image) for number in numbers]
        task = asyncio.create_task(self.batcher.pool(inputs, str(numbers[0])))
        await settled()
        return task

    async def answer(self, *calls):
        for index in calls or range(len(self.gates)):
            if not self.gates[index].done():
                self.gates[index].set_result(None)
        await settled()


async def settled():
    for _ in range(10):
        await asyncio.sleep(0)


def values(task):
    return task.result().vectors[:, 0].tolist()


@pytest.fixture
async def busy(monkeypatch):
    monkeypatch.setattr(batching, "LONGEST_WAIT_S", 60)
    monkeypatch.setattr(batching, "CALLS_FOR_A_REPLICA", 2)
    model = Model()
    model.first = [await model.ask(1), await model.ask(2)]
    return model


@pytest.mark.parametrize(("replicas", "sent"), [(0, 4), (1, 4), (3, 12)])
async def test_nothing_waits_until_every_replica_has_four_calls(replicas, sent, monkeypatch):
    monkeypatch.setattr(batching, "LONGEST_WAIT_S", 60)
    model = Model(replicas)
    for number in range(16):
        await model.ask(number)
    assert model.calls == [[number] for number in range(sent)]


async def test_requests_that_arrive_together_share_a_call_without_waiting(monkeypatch):
    monkeypatch.setattr(batching, "LONGEST_WAIT_S", 60)
    model = Model()
    tasks = await asyncio.gather(*map(model.ask, range(4)))
    assert model.calls == [[0], [1, 2, 3]]
    await model.answer()
    assert [values(task) for task in tasks] == [[0], [1], [2], [3]]


async def test_those_that_waited_leave_together_when_a_call_ends(busy):
    waiting = [await busy.ask(3, 4), await busy.ask(5), await busy.ask(6)]
    await busy.answer(0)
    assert (busy.calls[2:], busy.held) == ([[3, 4, 5, 6]], 2)
    await busy.answer()
    assert [values(task) for task in waiting] == [[3, 4], [5], [6]]
    assert (waiting[0].result().replica, busy.held) == ("replica", 0)


async def test_a_batch_does_not_wait_long_for_calls_that_are_stuck(busy, monkeypatch):
    monkeypatch.setattr(batching, "LONGEST_WAIT_S", 0)
    await busy.ask(3)
    assert busy.calls[2:] == [[3]]


@pytest.mark.parametrize(("count", "tokens"), [(20, 1), (1, 1500)])
async def test_a_batch_that_has_no_more_room_leaves_at_once(busy, count, tokens):
    for number in (3, 4):
        await busy.ask(*[number] * count, tokens=tokens)
    assert busy.calls[2:] == [[3] * count]


async def test_long_texts_images_and_traced_requests_go_alone(busy):
    await busy.ask(3, tokens=batching.MOST_TOKENS + 1)
    await busy.ask(4, image=Media("image", np.zeros((1, 1, 3), np.uint8), "digest", 1))
    with TracerProvider().get_tracer("test").start_as_current_span("request"):
        await busy.ask(5)
    assert busy.calls[2:] == [[3], [4], [5]]


async def test_a_hang_up_ends_the_call_only_when_nobody_else_needs_it(busy):
    caller.set("the first client")
    first, second = await busy.ask(3), await busy.ask(4)
    await busy.answer(0)
    first.cancel()
    await settled()
    assert (busy.gates[2].cancelled(), busy.callers[2]) == (False, None)
    second.cancel()
    await settled()
    assert (busy.gates[2].cancelled(), busy.held) == (True, 0)


async def test_a_batch_that_everyone_has_left_is_not_sent_or_joined(busy):
    (await busy.ask(3)).cancel()
    await settled()
    later = await busy.ask(4)
    await busy.answer()
    await busy.answer()
    assert (busy.calls[2:], values(later)) == ([[4]], [4])


async def test_a_wrong_input_fails_only_its_own_request(busy):
    right, wrong = await busy.ask(3), await busy.ask(WRONG)
    for _ in range(3):
        await busy.answer()
    assert (values(right), wrong.exception().message) == ([3], f"Request {WRONG} is wrong.")


@pytest.mark.parametrize("fault", [Overloaded("Full."), ReplicaLost("Lost.")])
async def test_a_fault_of_the_model_is_every_requests(busy, fault):
    waiting = [await busy.ask(3), await busy.ask(4)]
    await busy.answer(0)
    busy.gates[2].set_exception(fault)
    await settled()
    assert ([task.exception() for task in waiting], len(busy.calls)) == ([fault, fault], 3)


@pytest.mark.parametrize("seed", range(10))
async def test_each_request_gets_its_own_vectors_whatever_the_others_do(busy, seed):
    choose, asked = random.Random(seed), {}
    for step in range(100):
        numbers = [1000 + 20 * step + index for index in range(choose.randint(1, 12))]
        asked[await busy.ask(*numbers)] = numbers
        if choose.random() < 0.2:
            choose.choice(list(asked)).cancel()
        if choose.random() < 0.3:
            await busy.answer(choose.randrange(len(busy.gates)))
    await busy.answer()
    await busy.answer()
    assert all(task.cancelled() or values(task) == numbers for task, numbers in asked.items())
    assert len(busy.calls) < len(asked)
    assert busy.held == 0
