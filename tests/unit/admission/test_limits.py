"""Limits and fair shares, over two ingresses that share one ledger."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection
from types import SimpleNamespace

import openai
import pytest

from beamsplit.admission import ledger, link, reservation
from beamsplit.admission.queues import Admission
from beamsplit.admission.states import ModelState
from beamsplit.errors import Unavailable
from beamsplit.store.shared import SharedObjects
from tests.cluster.clients import CHAT, request
from tests.inprocess import serving
from tests.pictures import image_part, scene
from tests.scripted import say, scripted_model
from tests.servers import eventually
from tests.support.tiny_retrieval import on_transformers, tiny_embedder
from tests.teams import (
    QUEUE,
    SLOTS,
    SteeredBackend,
    early_keep_alives,
    shared_thread,
    small_queues,
    with_key,
)
from tests.tiny import tiny_checkpoint

TEAMS = """
teams:
  - {name: flood, keys: [flood]}
  - {name: quiet, keys: [quiet]}
  - {name: two, keys: [two, deux], max_concurrent: 2}
  - {name: metered, keys: [metered], tokens_per_minute: 1000}
"""
PROTOCOLS = {
    CHAT: {"messages": say("Hi")},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": say("Hi"), "max_tokens": 9},
    "/v1/embeddings": {"input": "Hi"},
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder, held_back = tmp_path_factory.mktemp("limits"), []
    (folder / "teams.yaml").write_text(TEAMS)
    slow = scripted_model("slow", engine_args={"delay_s": 0.01})
    args = {
        "models": [
            scripted_model("m"),
            slow,
            scripted_model("eyes", source=str(tiny_checkpoint("qwen2-vl"))),
            on_transformers("e", tiny_embedder(folder / "e")),
        ],
        "routes": [{"name": "spill", "targets": [{"model": "m"}], "fallbacks": ["eyes"]}],
        "ingress": {"teams_file": folder / "teams.yaml"},
    }
    with shared_thread() as shared, ExitStack() as servers, pytest.MonkeyPatch.context() as patch:
        # These servers load their engines on the event loop, which must not pass for an outage.
        patch.setattr(link, "ANSWER_S", 60)
        patch.setattr(ledger, "SILENT_S", 60)
        wiring = {"hang_ups": True, "shared": shared, "queue_of": small_queues(held_back)}
        a, b = (servers.enter_context(serving(args, SteeredBackend, **wiring)) for _ in "ab")
        yield SimpleNamespace(a=a, b=b, shared=shared, held_back=held_back, args=args)


@pytest.fixture(autouse=True)
def afresh(pair):
    yield
    pair.a.backend.reset(), pair.b.backend.reset()
    eventually(lambda: sum(pair.held_back) == 0, 5)
    pair.shared.objects, pair.shared.is_down = SharedObjects(), False


@pytest.fixture
def streams():
    """Opens a stream, which is hung up when the test ends or `streams.close` is called."""
    with ExitStack() as stack:

        def stream(server, key, model="slow", content="Count.", max_tokens=5000):
            body = request(model, content, max_tokens, stream=True)
            with early_keep_alives(server):
                return stack.enter_context(with_key(server, key).open(CHAT, body))

        stream.close = stack.close
        yield stream


def ask(server, key, **fields):
    return with_key(server, key).chat(**request("m", **fields))


def test_concurrency_is_limited_over_keys_and_ingresses_until_a_hang_up(pair, streams):
    first, second = streams(pair.a, "two"), streams(pair.b, "deux")
    left = [reply.headers["x-ratelimit-remaining-requests"] for reply in (first, second)]
    assert left == ["1", "0"]
    for path, body in PROTOCOLS.items():
        refusal = with_key(pair.a, "two").send(path, body | {"stream": "embed" not in path})
        assert (refusal.status, refusal.error["type"]) == (429, "rate_limit_error")
        assert "may have 2 requests open at once (max_concurrent)" in refusal.error["message"]
        assert (refusal.json.get("type") == "error") == (path == "/v1/messages")
        assert refusal.headers["retry-after"] == "1"
        assert refusal.headers["x-ratelimit-limit-requests"] == "2"
    assert with_key(pair.a, "two").send("/v1/models").status == 200
    first.close()
    eventually(lambda: ask(pair.b, "two").status == 200, 5)


def test_counting_tokens_is_limited_only_if_it_needs_the_media_tier(pair, streams):
    def count(content):
        body = {"model": "eyes", "messages": [{"role": "user", "content": content}]}
        return with_key(pair.a, "two").send("/tokenize", body).status

    picture = [image_part(scene(0, (56, 56)))]
    assert count(picture) == 200
    streams(pair.a, "two"), streams(pair.a, "two")
    assert (count("Hi"), count(picture)) == (200, 429)


def test_requests_that_a_limit_refuses_do_not_make_the_model_look_full(pair, streams, monkeypatch):
    """Each waits for the ledger before it is refused."""
    monkeypatch.setattr(reservation, "REPORT_LAG_S", 60)
    streams(pair.a, "two"), streams(pair.a, "two")
    asked, take = [], Admission.admit
    monkeypatch.setattr(Admission, "admit", lambda *call: asked.append(1) or take(*call))
    with ExitStack() as refused:
        for _ in range(SLOTS):
            client = HTTPConnection(pair.a.url.removeprefix("http://"))
            refused.callback(client.close)
            headers = {"x-api-key": "two", "content-type": "application/json"}
            client.request("POST", CHAT, json.dumps(request("m")), headers)
        eventually(lambda: len(asked) == SLOTS)
        assert with_key(pair.a, "quiet").chat(**request("spill")).json["model"] == "m"


def test_clients_that_keep_to_the_limit_are_never_refused(pair, monkeypatch):
    monkeypatch.setattr(reservation, "REPORT_LAG_S", 2)
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(lambda server: ask(server, "two"), [pair.a, pair.b, pair.b] * 15)
    assert {answer.status for answer in answers} == {200}


def test_a_token_limit_holds_over_two_ingresses(pair):
    with ThreadPoolExecutor(4) as pool:
        servers = [pair.a, pair.b] * 15
        answers = list(pool.map(lambda s: ask(s, "metered", max_tokens=50), servers))
    used = sum(answer.json["usage"]["total_tokens"] for answer in answers if answer.status == 200)
    assert 900 <= used <= 1000
    with pytest.raises(openai.RateLimitError) as refusal:
        with_key(pair.a, "metered").client.chat.completions.create(**request("m", max_tokens=50))
    headers = refusal.value.response.headers
    assert refusal.value.code == "rate_limit_exceeded"
    assert headers["x-ratelimit-limit-tokens"] == "1000"
    assert int(headers["x-ratelimit-remaining-tokens"]) == 1000 - used
    assert 30 < int(headers["retry-after"]) <= 61
    assert f"try again in {headers['retry-after']}s" in refusal.value.message
    tags = {"model": "m", "team": "metered", "limit": "tokens_per_minute"}
    assert (1, tags) in pair.a.metrics["beamsplit_team_refusals"]


def tokens_left(server):
    """Before the request that asks."""
    answer = ask(server, "metered", max_tokens=1)
    used = answer.json["usage"]["total_tokens"] if answer.status == 200 else 0
    return int(answer.headers["x-ratelimit-remaining-tokens"]) + used


def test_only_what_was_used_is_charged(pair):
    pair.a.backend.faults["m"] = Unavailable("It is down.")
    assert ask(pair.a, "metered", max_tokens=900).status == 503
    pair.a.backend.held.add("m")
    with ThreadPoolExecutor() as pool:
        two_choices = pool.submit(ask, pair.a, "metered", max_tokens=400, n=2)
        eventually(lambda: len(pair.a.backend.asked) == 3)
        pair.a.backend.held.clear()
        assert two_choices.result().status == 503
    pair.a.backend.faults.clear()
    reply = ask(pair.a, "metered", content="SAY(Hi)END", max_tokens=900)
    vectors = with_key(pair.a, "metered").send("/v1/embeddings", {"input": ["a b", "c"] * 40})
    used = sum(answer.json["usage"]["total_tokens"] for answer in (reply, vectors))
    assert tokens_left(pair.a) == 1000 - used


def test_a_model_that_a_route_gives_up_on_is_not_charged_for(pair):
    pair.a.backend.held.add("m")
    eventually(lambda: with_key(pair.a, "metered").states()["eyes"]["state"] == "ready")
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(with_key(pair.a, "metered").chat, **request("spill", "a " * 600, 1))
        eventually(lambda: pair.a.backend.asked == ["m"])
        pair.a.backend.reported["m"] = ModelState("starting")
        reply = asking.result()
    assert (reply.status, reply.json.get("model")) == (200, "eyes")
    pair.a.backend.held.clear()
    assert tokens_left(pair.a) == 1000 - reply.json["usage"]["total_tokens"]


def test_a_stream_holds_its_reservation_and_is_charged_when_it_is_hung_up(pair, streams):
    stream = streams(pair.a, "metered", max_tokens=900)
    for _ in range(100):
        stream.readline()
    assert ask(pair.b, "metered", max_tokens=100).status == 429
    stream.close()
    assert eventually(lambda: (left := tokens_left(pair.b)) > 200 and left, 5) < 1000 - 50


def test_a_request_that_could_never_fit_is_told_so(pair):
    refusal = ask(pair.a, "metered", max_tokens=2000)
    assert (refusal.status, refusal.error["param"]) == (400, "max_tokens")
    assert "may use 1,000 tokens a minute" in refusal.error["message"]
    assert "Shorten it" in ask(pair.a, "metered", content="word " * 1200).error["message"]


def test_a_reply_of_no_stated_length_ends_at_the_limit(pair):
    answer = ask(pair.a, "metered", max_tokens=None).json
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (
        1000,
        "length",
    )


def test_a_flood_fills_only_its_own_queue_and_the_quiet_team_goes_next(pair, streams):
    def began(server):
        return len(server.backend.generations)

    running = [streams(pair.a, "flood") for _ in range(SLOTS)]
    for server in [pair.a] * QUEUE + [pair.b] * QUEUE:
        assert streams(server, "flood").status == 200
    assert with_key(pair.a, "flood").chat(**request("slow", stream=True)).status == 429
    assert streams(pair.b, "quiet", content="Mine.").status == 200
    assert (began(pair.a), began(pair.b), sum(pair.held_back)) == (SLOTS, 0, 2 * QUEUE + 1)
    running[0].close()
    (generation,) = eventually(lambda: pair.b.backend.generations, 5)
    tokenizer = pair.b.backend.checkpoint("slow").tokenizer
    assert "Mine." in tokenizer.decode(list(generation.token_ids))
    assert began(pair.a) == SLOTS


def test_more_choices_than_slots_take_turns(pair):
    answer = ask(pair.a, "quiet", n=3 * SLOTS)
    assert [choice["finish_reason"] for choice in answer.json["choices"]] == ["length"] * 3 * SLOTS


def test_requests_go_on_without_the_ledger_which_is_rebuilt_when_it_returns(pair, streams):
    streams(pair.a, "two"), streams(pair.a, "two")
    pair.shared.is_down = True
    assert [ask(pair.a, key).status for key in ("quiet", "two")] == [200, 429]
    assert ask(pair.b, "two").status == 200
    pair.shared.objects, pair.shared.is_down = SharedObjects(), False
    eventually(lambda: ask(pair.b, "two").status == 429, 10)
    streams.close()
    eventually(lambda: ask(pair.b, "two").status == 200, 5)


def test_replies_on_a_draining_replica_leave_the_new_ones_slots_free(pair, streams):
    args, draining = pair.args | {"models": [scripted_model("m")], "routes": []}, set()
    with serving(
        args, SteeredBackend, hang_ups=True, queue_of=small_queues([], draining)
    ) as server:
        server.backend.held.add("m")
        for _ in range(SLOTS + 1):
            streams(server, "flood", "m")
        assert len(server.backend.asked) == SLOTS
        draining.add("m")
        eventually(lambda: len(server.backend.asked) == SLOTS + 1, 5)
        streams.close()


def test_a_wait_for_a_slot_ends_unless_a_replica_is_on_its_way(pair, streams):
    ingress = pair.args["ingress"] | {"replica_wait_s": 0.2}
    args = {"models": [scripted_model("m")], "ingress": ingress}
    held_back = []
    with serving(args, SteeredBackend, hang_ups=True, queue_of=small_queues(held_back)) as server:
        server.backend.held.add("m")
        for _ in range(SLOTS):
            streams(server, "flood", "m", max_tokens=1)
        assert "no free replica for 0.2 s. It is busy." in ask(server, "quiet").error["message"]
        server.backend.reported["m"] = ModelState("starting", is_on_its_way=True)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(ask, server, "quiet")
            eventually(lambda: sum(held_back) == 1)
            time.sleep(0.5)
            server.backend.held.clear()
            assert waiting.result().status == 200
