"""A request that is tried again is counted once, and a job is not taken over for ever."""

import asyncio

import pytest

from beamsplit.errors import Overloaded, ReplicaLost, Unavailable
from beamsplit.jobs import worker
from tests.servers import eventually
from tests.support.batches import make_sayings, start_batch, wait_for_batch

COUNT = {"model": "text", "input": "Count.", "max_output_tokens": 20, "background": True}


def read_usage(server):
    total = server.send("/usage?start=2020-01-01").json["total"]
    return total["requests"], total["failed_requests"], total["completion_tokens"]


def wait_for_reply(server, response):
    def poll():
        current = server.client.responses.retrieve(response.id)
        return current.status not in ("queued", "in_progress") and current

    return eventually(poll, pause_s=0.02)


@pytest.mark.parametrize("job", ["batch", "reply"])
def test_a_request_that_is_tried_again_is_counted_once(start_ingress, monkeypatch, job):
    monkeypatch.setattr(worker, "LEASE_S", 1000)
    for kind in (Overloaded, Unavailable):
        monkeypatch.setattr(kind, "retry_after_s", 0.01)
    with start_ingress() as server:
        server.backend.faults += [Unavailable("Down."), Overloaded("Full."), Unavailable("Down.")]
        if job == "batch":
            ended = wait_for_batch(server.client, start_batch(server.client, make_sayings(1)))
        else:
            ended = wait_for_reply(server, server.client.responses.create(**COUNT))
        assert server.backend.faults == []
        assert read_usage(server) == (1, 0, ended.usage.output_tokens)
        assert server.metrics["beamsplit_requests"] == [(1, {"model": "text", "status": "200"})]


def test_a_line_that_fails_every_try_is_one_failed_request(start_ingress, monkeypatch):
    monkeypatch.setattr(worker, "LEASE_S", 1000)
    monkeypatch.setattr(Unavailable, "retry_after_s", 0.01)
    with start_ingress() as server:
        server.backend.faults += [ReplicaLost("Gone.")] * 100
        wait_for_batch(server.client, start_batch(server.client, make_sayings(1)))
        assert read_usage(server) == (1, 1, 0)


def test_a_reply_that_is_handed_over_is_counted_once(start_ingress, monkeypatch):
    def read_console():
        rows = leaving.send("/console/data").json["usage"]
        return [(row["requests"], row["completion_tokens"]) for row in rows]

    monkeypatch.setattr(worker, "LEASE_S", 1000)
    with start_ingress() as leaving, start_ingress() as other:
        leaving.backend.allowed = 5
        made = leaving.client.responses.create(**COUNT)
        eventually(lambda: read_console() == [(0, 5)])
        asyncio.run_coroutine_threadsafe(leaving.app.state.jobs.hand_back(), leaving.loop)
        assert wait_for_reply(other, made).usage.output_tokens == 20
        eventually(lambda: read_console() != [(0, 5)])
        assert read_console() == [(0, 0)]
        read_usage(leaving)
        assert read_usage(other) == (1, 0, 20)
