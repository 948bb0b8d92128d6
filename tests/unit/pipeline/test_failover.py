"""A replica that dies mid-reply, played by a backend that drops its streams."""

import math
from contextlib import aclosing

import pytest

from beamsplit.errors import InvalidRequest, Overloaded, ReplicaLost, Unavailable
from beamsplit.pipeline import failover
from beamsplit.pipeline.runner import GAP_SAMPLING
from tests.inprocess import LocalBackend, serving
from tests.pictures import asking, image_part, scene
from tests.scripted import say, scripted_model
from tests.servers import eventually
from tests.tiny import tiny_checkpoint

TEXT = "潮汐 🌊 rise; the lighthouse keeper slept."


class FlakyBackend(LocalBackend):
    lifetimes = ()
    """How many deltas each of the next attempts yields before its replica is lost."""
    media_losses = 0
    error = ReplicaLost

    async def generate(self, model, generation, **options):
        left, *self.lifetimes = self.lifetimes or [-1]
        async with aclosing(super().generate(model, generation, **options)) as deltas:
            async for delta in deltas:
                if left == 0:
                    raise self.error("Lost.")
                left -= 1
                yield delta

    async def prepare(self, *arguments):
        if self.media_losses:
            self.media_losses -= 1
            raise ReplicaLost("Lost.")
        return await super().prepare(*arguments)


@pytest.fixture(scope="module")
def server():
    models = [scripted_model(source=str(tiny_checkpoint("qwen2-vl")))]
    with serving({"models": models}, FlakyBackend) as endpoint:
        yield endpoint


def streamed(server, lifetimes, **fields):
    server.backend.lifetimes = lifetimes
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last, _ = server.chat(messages=say(TEXT), **options, **fields).events
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks), last


@pytest.mark.parametrize("fields", [{}, {"stop": "house kee"}, {"max_tokens": 9}])
def test_a_stream_lost_at_any_token_carries_on_unbroken(server, fields):
    text, last = streamed(server, [], **fields)
    for lifetime in range(last["usage"]["completion_tokens"]):
        again, twin = streamed(server, [lifetime, 1], **fields)
        assert (again, twin["usage"]) == (text, last["usage"])


def test_a_reply_whose_engine_cannot_resume_restarts_or_ends_with_an_error(server, monkeypatch):
    resume = failover.Failover.resume
    monkeypatch.setattr(failover.Failover, "resume", lambda *call: resume(*call[:4], False))
    text, last = streamed(server, [12])
    assert TEXT.startswith(text)
    assert last["error"]["code"] == "replica_lost"
    server.backend.lifetimes = [12]
    whole = server.chat(messages=say(TEXT)).json
    assert whole["choices"][0]["message"]["content"] == TEXT
    assert whole["usage"] == streamed(server, [0])[1]["usage"]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (ReplicaLost, "replica_lost"),
        (Unavailable, "unavailable"),
        (Overloaded, "overloaded"),
        (InvalidRequest, "invalid_request"),
        (RuntimeError, "server_error"),
    ],
)
def test_every_error_in_a_stream_has_a_code(server, monkeypatch, error, code):
    monkeypatch.setattr(server.backend, "error", error)
    assert streamed(server, [12, 1, 1])[1]["error"]["code"] == code


def test_a_request_that_keeps_losing_replicas_is_tried_three_times_and_no_more(server):
    server.backend.generations.clear()
    answer = server.chat(messages=say("POISON"), stream=True)
    assert (answer.status, answer.headers["retry-after"]) == (503, "5")
    assert len(server.backend.generations) == 3


def test_media_work_is_retried_and_everything_is_measured(server):
    server.metrics.clear()
    server.backend.media_losses, server.backend.lifetimes = 1, [1]
    messages = asking("SAY(One two three)END", image_part(scene(1)))
    for _ in range(2):
        answer = server.chat(messages=messages, stream=True, stream_options={"include_usage": True})
    usage = answer.events[-2]["usage"]
    eventually(lambda: len(server.metrics["beamsplit_requests"]) == 2)

    def values(name):
        return [value for value, _ in server.metrics[f"beamsplit_{name}"]]

    assert server.metrics["beamsplit_requests"][0][1] == {"model": "scripted", "status": "200"}
    assert [tags["cache"] for _, tags in server.metrics["beamsplit_media_parts"]] == ["miss", "hit"]
    assert values("failovers") == [1, 1]
    assert values("prompt_tokens") == [usage["prompt_tokens"]] * 2
    assert values("completion_tokens") == [usage["completion_tokens"]] * 2
    assert len(values("time_to_first_token_seconds")) == len(values("media_seconds")) == 2
    gaps = usage["completion_tokens"] - 1
    assert len(values("token_gap_seconds")) == 2 * math.ceil(gaps / GAP_SAMPLING)


def test_reasoning_lost_at_any_token_stays_apart_from_the_answer(server):
    def parts(lifetimes):
        server.backend.lifetimes = lifetimes
        messages = say("<think>Tides; hmm.</think>High; then low.")
        *chunks, _ = server.chat(messages=messages, stream=True, stop="; ").events
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        return ["".join(d.get(key, "") for d in deltas) for key in ("reasoning_content", "content")]

    for lifetime in range(16):
        assert parts([lifetime]) == ["Tides; hmm.", "High"]


@pytest.mark.parametrize("excuse", [{"was_taken": False}, {"is_blameless": True}])
def test_a_dead_replica_or_anothers_crash_uses_up_no_moves(server, monkeypatch, excuse):
    monkeypatch.setattr(server.backend, "error", type("Excused", (ReplicaLost,), excuse))
    assert streamed(server, [2, 0, 0, 0, 0])[0] == TEXT
