"""A request that is tried again is counted once, and a job is not taken over for ever."""

import asyncio

import pytest

from beamsplit.errors import Overloaded, ReplicaLost, Unavailable
from beamsplit.jobs import worker
from beamsplit.jobs.journal import Journal
from beamsplit.jobs.lines import BatchInput
from tests.servers import eventually
from tests.support.batches import make_sayings, read_results, start_batch, wait_for_batch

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
    monkeypatch.setattr(Unavailable, "retry_after_s", 0.01)
    with start_ingress() as server:
        server.backend.faults += [ReplicaLost("Gone.")] * 100
        wait_for_batch(server.client, start_batch(server.client, make_sayings(1)))
        assert read_usage(server) == (1, 1, 0)


def test_a_reply_that_is_handed_over_is_counted_once(start_ingress, monkeypatch):
    def read_console():
        rows = leaving.send("/console/data").json["usage"]
        return [(row["requests"], row["completion_tokens"]) for row in rows]

    with start_ingress() as leaving, start_ingress() as other:
        leaving.backend.allowed = 5
        made = leaving.client.responses.create(**COUNT)
        eventually(lambda: read_console() == [(0, 5)])
        asyncio.run_coroutine_threadsafe(leaving.app.state.jobs.hand_back(), leaving.loop)
        assert wait_for_reply(other, made).usage.output_tokens == 20
        eventually(lambda: read_console() == [(0, 0)])
        read_usage(leaving)
        assert read_usage(other) == (1, 0, 20)


@pytest.fixture
def crashing(start_ingress, monkeypatch):
    """An ingress whose `crash()` drops its jobs as a death would, and lets their leases lapse."""
    monkeypatch.setattr(worker, "RENEW_S", 1000)
    monkeypatch.setattr(worker, "MOST_STALLS", 3)

    async def crash():
        for job in list(server.app.state.jobs.running.values()):
            job.loop.stop()
            await job.has_left.wait()
            await asyncio.to_thread(eventually, lambda: not server.backend.open)
            await job.records.renew(job.lease, 1e-9)

    with start_ingress() as server:
        server.crash = lambda: asyncio.run_coroutine_threadsafe(crash(), server.loop).result()
        yield server


def crash_in_each_try(server, tries):
    for _ in range(tries):
        eventually(lambda: server.backend.open, pause_s=0.01)
        server.crash()


def test_a_batch_that_keeps_crashing_its_ingress_ends_with_what_it_finished(crashing):
    client, crashing.backend.allowed = crashing.client, 1
    batch = start_batch(client, make_sayings(2, max_tokens=1))
    wait_for_batch(client, batch, lambda batch: batch.request_counts.completed == 1)
    crash_in_each_try(crashing, 3)
    ended = wait_for_batch(client, batch)
    (error,) = read_results(client, ended.error_file_id)
    assert ended.request_counts.to_dict() == {"total": 2, "completed": 1, "failed": 1}
    assert error["response"]["body"]["error"]["code"] == "job_interrupted"
    assert "interrupted 3 times" in error["response"]["body"]["error"]["message"]


def test_a_reply_that_keeps_crashing_its_ingress_fails(crashing):
    crashing.backend.allowed = 0
    made = crashing.client.responses.create(**COUNT)
    crash_in_each_try(crashing, 3)
    assert "interrupted 3 times" in wait_for_reply(crashing, made).error.message
    *_, error, _ = crashing.send(f"/v1/responses/{made.id}?stream=true").events
    assert error["code"] == "job_interrupted"


def test_a_job_that_makes_progress_between_crashes_gets_more_tries(crashing, monkeypatch):
    def has_seen_progress():
        return all(job.lease.stalls == 0 for job in list(crashing.app.state.jobs.running.values()))

    monkeypatch.setattr(worker, "MOST_LAPSES", 5)
    client, crashing.backend.allowed = crashing.client, 0
    batch = start_batch(client, make_sayings(10, max_tokens=1))
    for count in range(1, 6):
        eventually(lambda: crashing.backend.open, pause_s=0.01)
        crashing.backend.allowed = 1
        wait_for_batch(client, batch, lambda b, count=count: b.request_counts.completed == count)
        eventually(has_seen_progress, pause_s=0.01)
        crashing.crash()
    counts = wait_for_batch(client, batch).request_counts
    assert (counts.completed, counts.failed) == (5, 5)


@pytest.mark.parametrize("kind", [BatchInput, Journal])
def test_a_job_that_crashes_even_as_it_is_ended_is_dropped(crashing, monkeypatch, kind):
    async def hang(*_):
        loads.append(None)
        await asyncio.Future()

    client, loads, crashing.backend.allowed = crashing.client, [], 0
    if kind is Journal:
        made = client.responses.create(**COUNT)
    else:
        made = start_batch(client, make_sayings(1))
    eventually(lambda: crashing.backend.open)
    monkeypatch.setattr(kind, "load", hang)
    for count in range(1, 5):
        crashing.crash()
        eventually(lambda count=count: len(loads) == count, pause_s=0.01)
    crashing.crash()
    if kind is Journal:
        eventually(lambda: crashing.send(f"/v1/responses/{made.id}").status == 404)
    else:
        assert wait_for_batch(client, made).errors.data[0].code == "job_interrupted"
    assert len(loads) == 4
